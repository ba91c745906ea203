//! Tests that each column type is delivered as its exact text.

use super::{ALL_ROWS_QUERY, DATE_SLIDER, ID_SLIDER, MAPPER, SqlFixture};
use crate::support::database::{Database, Engine};
use crate::test_mysql_variants;

test_mysql_variants!(
    mysql_types_are_exact,
    computed_bit_is_rejected_unless_cast_to_number,
    mysql_timestamp_slider_supports_any_session_time_zone,
    query_uses_same_time_zone_and_operators_as_native_client
);

/// Each entry of `cases` is a column type, a SQL literal and the expected text.
fn assert_exact_values(db: &Database, setup: &str, cases: &[(&str, &str, &str)]) {
    let columns: String =
        cases.iter().enumerate().map(|(index, (column_type, ..))| format!(", c{index} {column_type}")).collect();
    let literals: String = cases.iter().map(|(_, literal, _)| format!(", {literal}")).collect();
    db.execute_sql(&format!("{setup} CREATE TABLE t (id int, n int{columns}); INSERT INTO t VALUES (1, 1{literals})"));
    db.execute_sql("INSERT INTO t (id, n) VALUES (2, 2)");
    let mapper = MAPPER.replace("params { type = name, values { id = n, note = note } }", "");
    let fixture = SqlFixture::new(db, &[ALL_ROWS_QUERY, ID_SLIDER, &mapper]);
    fixture.run_once();
    let events = fixture.api.get_accepted_events();
    let actual: Vec<_> =
        (0..cases.len()).map(|index| (cases[index].0, events[0]["data"][format!("t_c{index}")].as_str())).collect();
    assert_eq!(actual, cases.iter().map(|(column_type, _, text)| (*column_type, Some(*text))).collect::<Vec<_>>());
    assert_eq!(events[1]["data"], serde_json::json!({"t_id": "2", "t_n": "2"}));
}

fn computed_bit_is_rejected_unless_cast_to_number(db: &Database) {
    db.execute_sql("CREATE TABLE t (id int PRIMARY KEY, flag bit(1)); INSERT INTO t VALUES (1, 0), (2, 1)");
    let build_query = |note| format!("query = \"SELECT id, id AS n, {note} AS note FROM t\"");
    let fixture = SqlFixture::new(db, &[ALL_ROWS_QUERY, ID_SLIDER, &build_query("COALESCE(flag, flag)")]);
    fixture.run_command("check").assert_output_contains("\"note\" is a computed BIT value");
    fixture.write_config(db, &[ALL_ROWS_QUERY, ID_SLIDER, &build_query("COALESCE(flag, flag) + 0")]);
    fixture.run_once();
    let mut notes = fixture.api.get_event_values("/data/note");
    notes.sort();
    assert_eq!(notes, ["0", "1"]);
}

const LONG_DECIMAL: &str = "12345678901234567890123456789012345.123456789012345678901234567890";
const UUID: &str = "a0eebc99-9c0b-4ef8-bb6d-6bb9bd380a11";

#[test]
fn postgres_types_are_exact() {
    assert_exact_values(
        &Database::new(Engine::Postgres),
        "CREATE TYPE mood AS ENUM ('glad');",
        &[
            ("numeric", LONG_DECIMAL, LONG_DECIMAL),
            ("numeric(9, 2)", "7.5", "7.50"),
            ("numeric", "'NaN'", "NaN"),
            ("float8", "0.1::float8 + 0.2", "0.30000000000000004"),
            ("bigint", "-9223372036854775807", "-9223372036854775807"),
            ("mood", "'glad'", "glad"),
            ("text[]", "ARRAY['a b', NULL]", "{\"a b\",NULL}"),
            ("json", "'{\"a\":  1.10}'", "{\"a\":  1.10}"),
            ("uuid", &format!("'{UUID}'"), UUID),
            ("bit(4)", "B'0101'", "0101"),
            ("bytea", "'\\x00ff10'", "AP8Q"),
            ("boolean", "false", "false"),
            ("text", "' Çağrı 😀 '", " Çağrı 😀 "),
            ("text", "''", ""),
            ("date", "'2026-05-01'", "2026-05-01"),
            ("timestamp", "'2026-05-01 10:00:00.250'", "2026-05-01T10:00:00.25"),
            ("timestamptz", "'2026-05-01 13:00:00+03'", "2026-05-01T10:00:00+00:00"),
            ("timestamp", "'infinity'", "infinity"),
            ("interval", "'26 hours'", "26:00:00"),
            ("inet", "'127.0.0.1'", "127.0.0.1"),
            ("int4range", "'[1,5)'", "[1,5)"),
        ],
    );
}

fn mysql_types_are_exact(db: &Database) {
    // MySQL normalizes JSON values, and has no `uuid` type.
    let (expected_json, uuid_type) =
        if db.engine == Engine::MySql { ("{\"a\": 1.1}", "char(36)") } else { ("{\"a\":  1.10}", "uuid") };
    assert_exact_values(
        db,
        "SET sql_mode = '';",
        &[
            ("decimal(65, 30)", LONG_DECIMAL, LONG_DECIMAL),
            ("bigint unsigned", "18446744073709551615", "18446744073709551615"),
            ("double", "0.1e0 + 0.2e0", "0.30000000000000004"),
            ("enum('glad')", "'glad'", "glad"),
            ("set('a', 'b')", "'a,b'", "a,b"),
            ("json", "'{\"a\":  1.10}'", expected_json),
            (uuid_type, &format!("'{UUID}'"), UUID),
            ("bit(12)", "b'100000001'", "257"),
            ("varbinary(9)", "x'00ff10'", "AP8Q"),
            ("blob", "'text'", "dGV4dA=="),
            ("boolean", "false", "0"),
            ("tinyint(1)", "7", "7"),
            ("varchar(20)", "' Çağrı 😀 '", " Çağrı 😀 "),
            ("varchar(20) CHARACTER SET latin1", "'café'", "café"),
            ("varchar(20) COLLATE utf8mb4_bin", "'Exact'", "Exact"),
            ("date", "'0000-00-00'", "0000-00-00"),
            ("datetime", "'0000-00-00 00:00:00'", "0000-00-00T00:00:00"),
            ("datetime(6)", "'2026-05-01 10:00:00'", "2026-05-01T10:00:00"),
            ("timestamp(3) NULL", "'2026-05-01 10:00:00.250'", "2026-05-01T10:00:00.25"),
            ("time", "'-26:00:00'", "-26:00:00"),
            ("year", "2026", "2026"),
        ],
    );
}

#[test]
fn sqlite_values_are_exact() {
    assert_exact_values(
        &Database::new(Engine::Sqlite),
        "",
        &[
            ("TEXT", &format!("'{LONG_DECIMAL}'"), LONG_DECIMAL),
            ("INTEGER", "9223372036854775807", "9223372036854775807"),
            ("INTEGER", "'not a number'", "not a number"),
            ("REAL", "0.1 + 0.2", "0.30000000000000004"),
            ("DECIMAL(9, 2)", "7.25", "7.25"),
            ("BLOB", "x'00ff10'", "AP8Q"),
            ("BOOLEAN", "1", "true"),
            ("TEXT", "''", ""),
            ("", "' Çağrı 😀 '", " Çağrı 😀 "),
            ("DATETIME", "'2026-05-01 10:00:00.250'", "2026-05-01T10:00:00.25"),
        ],
    );
}

#[test]
fn sqlite_rows_of_mixed_types_and_sizes_preserve_values() {
    let db = Database::new(Engine::Sqlite);
    db.execute_sql("CREATE TABLE t (id INTEGER PRIMARY KEY, n int, note)");
    let build_note = |n: usize| match n % 5 {
        0 => ("NULL".to_owned(), String::new()),
        1 => (format!("{n}.5"), format!("{n}.5")),
        2 => (format!("zeroblob({})", n % 7 * 3), "A".repeat(n % 7 * 4)),
        3 if n % 1000 == 3 => ("hex(zeroblob(50000))".to_owned(), "0".repeat(100_000)),
        _ => (format!("'é{n}'"), format!("é{n}")),
    };
    db.insert_rows("t (n, note)", 0..8000, |n| format!("{n}, {}", build_note(n).0));
    let fixture = SqlFixture::new(&db, &[ALL_ROWS_QUERY, ID_SLIDER]);
    fixture.run_once();
    fixture.assert_rows_sent(0..8000);
    for (n, text) in fixture.api.get_event_values("/data/id").iter().zip(fixture.api.get_event_values("/data/note")) {
        assert!(text == build_note(n.parse().unwrap()).1, "row {n}");
    }
}

#[test]
fn sqlite_error_during_iteration_is_reported_and_loses_no_rows() {
    let db = Database::new(Engine::Sqlite);
    db.execute_sql("CREATE TABLE t (id INTEGER PRIMARY KEY, n int, note)");
    db.insert_rows("t (n, note)", 0..4000, |n| format!("{n}, '{}'", if n == 3500 { "[" } else { "[]" }));
    let fixture =
        SqlFixture::new(&db, &[ALL_ROWS_QUERY, ID_SLIDER, "query = \"SELECT id, n, json(note) AS note FROM t\""]);
    fixture
        .environment
        .run_once()
        .assert_exit_code(1)
        .assert_output_contains("malformed JSON")
        .assert_output_contains("correct `query`");
    db.execute_sql("UPDATE t SET note = '[]'");
    fixture.run_once();
    fixture.assert_rows_sent(0..4000);
}

#[test]
fn infinite_slider_values_are_delivered_once() {
    let db = Database::new(Engine::Postgres);
    super::create_table(&db, "timestamptz");
    db.insert_rows("t (n, created)", 0..9, |n| format!("{n}, '{}'", ["infinity", "-infinity", "2020-05-01"][n % 3]));
    let fixture =
        SqlFixture::new(&db, &[ALL_ROWS_QUERY, DATE_SLIDER, "lookback = 0, query = \"SELECT * FROM t LIMIT 2\""]);
    fixture.run_once();
    super::insert_rows_at(&db, 9..10, "$NOW");
    fixture.run_once();
    fixture.run_once();
    fixture.assert_rows_sent(0..10);
}

fn evaluate_expression(db: &Database, expression: &str) -> serde_json::Value {
    let fixture =
        SqlFixture::new(db, &[&format!("sliderType = none, query = \"SELECT 1 AS n, {expression} AS note\"")]);
    fixture.run_command("preview").assert_exit_code(0).parse_json_lines()[0]["data"]["note"].take()
}

#[test]
fn query_uses_same_time_zone_as_psql() {
    let db = Database::new(Engine::Postgres);
    db.execute_sql(&format!("ALTER DATABASE {} SET timezone = 'Asia/Kolkata'", db.name));
    assert_eq!(evaluate_expression(&db, "to_timestamp(0)"), "1970-01-01T05:30:00+05:30");
}

fn query_uses_same_time_zone_and_operators_as_native_client(db: &Database) {
    assert_eq!(evaluate_expression(db, "CONCAT(0 || 1, @@time_zone = @@global.time_zone)"), "11");
}

fn mysql_timestamp_slider_supports_any_session_time_zone(db: &Database) {
    super::create_table(db, "timestamp(6) NULL");
    db.insert_rows("t (n, created)", 0..9, |n| format!("{n}, '2020-05-01 10:00:00.00000{}'", n / 3));
    let query = "query = \"SELECT * FROM t WHERE created > {created} LIMIT 2\", start = \"2020-05-01T13:00:00\"";
    let fixture = SqlFixture::new(
        db,
        &[DATE_SLIDER, query, &format!("lookback = 0, connection.url = \"{}?timezone=%2B03:00\"", db.url)],
    );
    fixture.run_once();
    super::insert_rows_at(db, 9..10, "$NOW");
    fixture.run_once();
    fixture.run_once();
    fixture.assert_rows_sent(3..10);
}
