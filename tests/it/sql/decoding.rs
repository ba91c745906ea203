//! Tests the decoding of `TINYINT(1)`, and values that cannot be decoded.

use serde_json::{Value, json};

use super::{ALL_ROWS_QUERY, ID_SLIDER, SqlFixture};
use crate::support::database::{Database, Engine};
use crate::test_mysql_variants;

test_mysql_variants!(tinyint1_preserves_type_and_values, tinyint1_row_identities_match_boolean_text);

/// Creates a fixture with an HTTP target, which preserves the JSON type of each value.
fn create_http_fixture(database: &Database, parameters: &str) -> SqlFixture {
    let fixture = SqlFixture::new(database, &[]);
    fixture.environment.write_config(&format!(
        "name = rows, target {{ type = http, url = \"{}\" }}\n{ALL_ROWS_QUERY}{ID_SLIDER}connection.url = \"{}?{parameters}\"",
        fixture.api.get_url(),
        database.url
    ));
    fixture
}

fn list_sent_values(fixture: &SqlFixture, column: &str) -> Vec<Value> {
    let mut events = fixture.api.get_accepted_events();
    events.sort_by_key(|event| event["id"].as_i64());
    events.iter().map(|event| event[column].clone()).collect()
}

fn tinyint1_preserves_type_and_values(database: &Database) {
    database.execute_sql(
        "CREATE TABLE t (id int PRIMARY KEY, level tinyint(1)); INSERT INTO t VALUES (1, 0), (2, 1), (3, -2)",
    );
    for parameters in ["", "tinyInt1isBit=false"] {
        let fixture = create_http_fixture(database, parameters);
        fixture.run_once();
        assert_eq!(list_sent_values(&fixture, "level"), [json!(0), json!(1), json!(-2)]);
    }
    let fixture = create_http_fixture(database, "tinyInt1isBit=true");
    fixture.environment.run_once();
    assert_eq!(list_sent_values(&fixture, "level"), [json!(false), json!(true)]);
    assert!(fixture.environment.list_dead_letters()[0].to_string().contains("-2 is not a boolean"));
}

/// Format 1 hashed a `TINYINT(1)` as the text `false`, `true` or its digits.
fn tinyint1_row_identities_match_boolean_text(database: &Database) {
    database.execute_sql("CREATE TABLE t (id int, n int, note varchar(5))");
    database.execute_sql("INSERT INTO t VALUES (1, 0, 'false'), (1, 1, 'true'), (1, 2, '2'), (1, 3, NULL)");
    let fixture = SqlFixture::new(database, &[ALL_ROWS_QUERY, ID_SLIDER]);
    fixture.run_once();
    database.execute_sql("UPDATE t SET note = n WHERE n < 3; ALTER TABLE t MODIFY note tinyint(1)");
    fixture.run_once();
    fixture.write_config(
        database,
        &[ALL_ROWS_QUERY, ID_SLIDER, &format!("connection.url = \"{}?tinyInt1isBit=true\"", database.url)],
    );
    fixture.run_once();
    fixture.assert_rows_sent(0..4);
    assert!(fixture.environment.list_dead_letters().is_empty());
}

/// Recreates the database with `encoding`, and fills `t` with the texts whose bytes are in `hex_values`.
fn create_encoded_table(encoding: &str, hex_values: &[&str]) -> Database {
    let (database, admin_database) = (Database::new(Engine::Postgres), Database::new(Engine::Postgres));
    admin_database.execute_sql(&format!("DROP DATABASE {}", database.name));
    admin_database
        .execute_sql(&format!("CREATE DATABASE {} ENCODING '{encoding}' LOCALE 'C' TEMPLATE template0", database.name));
    database.execute_sql("CREATE TABLE t (id int PRIMARY KEY, note text)");
    let format_row = |index: usize| format!("{index}, convert_from('\\x{}', '{encoding}')", hex_values[index]);
    database.insert_rows("t", 0..hex_values.len(), format_row);
    database
}

#[test]
fn postgres_row_without_utf8_equivalent_is_dead_lettered() {
    for (encoding, valid_hex, expected_text, invalid_hex) in [
        ("SQL_ASCII", "636166c3a9", "café", "636166e9"),
        ("WIN1252", "80e9", "€é", "6181"),
        ("EUC_JP", "c6fc618eb18fb0a1", "日aｱ丂", "a9a1"),
    ] {
        let database = create_encoded_table(encoding, &[valid_hex, invalid_hex, "746561"]);
        let fixture = create_http_fixture(&database, "");
        fixture.environment.run_once();
        assert_eq!(list_sent_values(&fixture, "note"), [expected_text, "tea"], "{encoding}");
        let dead_letters = fixture.environment.list_dead_letters();
        assert_eq!(dead_letters.len(), 1, "{encoding}");
        assert!(dead_letters[0].to_string().contains("UTF-8"));
    }
}

#[test]
fn client_encoding_sets_encoding_of_sql_ascii_database() {
    let database = create_encoded_table("SQL_ASCII", &["636166e9"]);
    let fixture = create_http_fixture(&database, "client_encoding=latin1");
    fixture.run_once();
    assert_eq!(list_sent_values(&fixture, "note"), ["café"]);
}

#[test]
fn transcoded_rows_match_utf8_database_rows() {
    let query = r#"query = """SELECT 1 AS "año", NULL AS a, '' AS b, 'é "x", \ (y) ' AS c, '"' AS d, true AS e,
        '\x00ff'::bytea AS f, ARRAY['a b', NULL] AS g, ROW(1, 'a,b') AS h, '{"k": "\\"}'::json AS i, 1.50 AS j,
        timestamptz '2026-05-01 10:00Z' AS k, 'x'::char(3) AS l, NULL AS m -- comment
        """"#;
    let [expected, actual] = ["UTF8", "WIN1252"].map(|encoding| {
        let database = create_encoded_table(encoding, &[]);
        let fixture = SqlFixture::new(&database, &[]);
        let target = format!("target {{ type = http, url = \"{}\" }}", fixture.api.get_url());
        fixture.environment.write_config(&format!(
            "name = rows, sliderType = none\n{target}\n{}{query}",
            database.build_connection_block()
        ));
        fixture.run_once();
        fixture.api.get_accepted_events()
    });
    assert_eq!(expected[0]["c"], r#"é "x", \ (y) "#);
    assert_eq!(actual, expected);
}

#[test]
fn invalid_utf8_is_dead_lettered_in_sqlite_and_mariadb() {
    for (engine, column_type, invalid_text) in [
        (Engine::Sqlite, "TEXT", "CAST(x'636166e9' AS TEXT)"),
        (Engine::MariaDb, "varchar(9) CHARACTER SET ucs2", "_ucs2 x'd800'"),
    ] {
        let database = Database::new(engine);
        database.execute_sql(&format!("CREATE TABLE t (id INTEGER PRIMARY KEY, note {column_type})"));
        database.insert_rows("t", 0..3, |index| format!("{index}, {}", ["'tea'", invalid_text, "'milk'"][index]));
        let fixture = create_http_fixture(&database, "");
        fixture.environment.run_once();
        assert_eq!(list_sent_values(&fixture, "note"), ["tea", "milk"], "{engine:?}");
        assert_eq!(fixture.environment.list_dead_letters().len(), 1, "{engine:?}");
    }
}
