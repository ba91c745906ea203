//! Tests common query forms and schema changes.

use super::{ALL_ROWS_QUERY, DATE_SLIDER, ID_SLIDER, SqlFixture, create_table, insert_rows_at};
use crate::support::database::{Database, Engine};
use crate::{test_all_databases, test_all_servers};

test_all_databases!(
    any_order_or_limit_delivers_each_row_once,
    placeholders_in_comments_and_longer_literals_are_not_substituted,
    check_reports_null_slider_values_and_missing_index,
    added_column_is_delivered_and_dropped_mapped_column_holds,
    data_modifying_query_is_rejected,
    last_schedule_and_none_sliders_send_full_results,
    slider_type_mismatch_is_reported,
    aliases_and_expressions_have_no_table_prefix,
);
test_all_servers!(data_modifying_function_is_rejected, volatile_column_requires_key_columns);

const ALL_COLUMNS_MAPPER: &str = "event-mapper {
    sessionId { type = name, value = n }, scenarios { type = static, values = [a] }, name { type = static, value = b }
}";

fn any_order_or_limit_delivers_each_row_once(db: &Database) {
    create_table(db, "$STAMP");
    db.insert_rows("t (n, created)", 0..500, |n| format!("{n}, '2020-05-01 10:00:0{}'", (n * 7 % 500) / 182));
    for query in [
        "SELECT * FROM t",
        "SELECT * FROM t WHERE created > {created} ORDER BY created DESC;",
        "select * from t where created >= {created} order by created limit 100",
        "SELECT * FROM t WHERE created > {created} LIMIT 1 -- newest",
        "SELECT t.* FROM t JOIN t u ON u.id = t.id WHERE t.created > {created} ORDER BY u.n LIMIT 300",
        "WITH fresh AS (SELECT * FROM t WHERE created > {created}) SELECT DISTINCT * FROM fresh",
        "SELECT * FROM t WHERE n < 9 UNION ALL SELECT * FROM t WHERE n >= 9 ORDER BY n",
    ] {
        let fixture = SqlFixture::new(db, &[ALL_ROWS_QUERY, DATE_SLIDER, &format!("query = \"{query}\"")]);
        fixture.run_once();
        fixture.run_once();
        assert_eq!(fixture.api.get_event_count(), 500, "{query}");
        fixture.assert_rows_sent(0..500);
    }
}

fn placeholders_in_comments_and_longer_literals_are_not_substituted(db: &Database) {
    create_table(db, "$STAMP");
    db.insert_rows("t (n, created)", 0..3, |n| format!("{n}, '2020-05-0{} 10:00:00'", n + 1));
    let query = "SELECT n, created, 'a {created} b' AS note /* {other} */ FROM t \
                 WHERE created > '{created}' AND created > {created}";
    let fixture = SqlFixture::new(db, &[DATE_SLIDER, &format!("query = \"{query}\", start = \"2020-05-01T10:00:00\"")]);
    fixture.run_once();
    assert_eq!(fixture.api.get_event_values("/data/note"), ["a {created} b"; 2]);
    fixture.write_config(db, &[DATE_SLIDER, "query = \"SELECT * FROM t WHERE created > {craeted}\""]);
    fixture
        .run_command("check --offline")
        .assert_exit_code(2)
        .assert_output_contains("the placeholder {craeted} has no value")
        .assert_output_contains("write {created}");
}

fn check_reports_null_slider_values_and_missing_index(db: &Database) {
    db.execute_sql("CREATE TABLE t (id $SERIAL, n int, note varchar(9), created $STAMP)");
    insert_rows_at(db, 0..2, "NULL");
    let fixture = SqlFixture::new(db, &[DATE_SLIDER, "query = \"SELECT * FROM t WHERE created > {created}\""]);
    let report = fixture
        .run_command("check")
        .assert_exit_code(0)
        .assert_output_contains("created is NULL in 2 rows of t")
        .assert_output_contains("guarantee: ")
        .stdout;
    let index = report.lines().find_map(|line| line.trim().strip_prefix("Fix: CREATE INDEX")).expect(&report);
    db.execute_sql(&format!("CREATE INDEX{index}"));
    assert!(!fixture.run_command("check").assert_exit_code(0).stdout.contains("CREATE INDEX"));
}

fn added_column_is_delivered_and_dropped_mapped_column_holds(db: &Database) {
    db.execute_sql("CREATE TABLE t (spare int, n int, created $STAMP)");
    insert_rows_at(db, 0..1, "$NOW");
    let fixture = SqlFixture::new(db, &[ALL_ROWS_QUERY, DATE_SLIDER, ALL_COLUMNS_MAPPER]);
    let _agent = fixture.environment.start_agent();
    fixture.api.wait_for_events(1);
    db.execute_sql("ALTER TABLE t ADD COLUMN extra int DEFAULT 5");
    insert_rows_at(db, 1..2, "$NOW");
    fixture.api.wait_for_events(2);
    fixture.wait_for_poll();
    assert_eq!(
        (fixture.api.get_event_values("/data/t_n"), fixture.api.get_event_values("/data/t_extra")),
        (vec!["0".into(), "1".into()], vec!["".into(), "5".into()])
    );
    assert!(!fixture.environment.read_log().contains("ERROR"));

    db.execute_sql("ALTER TABLE t DROP COLUMN n");
    fixture.environment.wait_for_log("there is no column \"n\"; the columns found are spare, created, extra");
    assert_eq!(fixture.environment.get_listener_status()["state"], "holding");
}

fn data_modifying_query_is_rejected(db: &Database) {
    create_table(db, "$STAMP");
    insert_rows_at(db, 0..1, "$NOW");
    for (query, exit_code) in [
        ("DELETE FROM t RETURNING *", 2),
        ("SELECT * FROM t; DELETE FROM t", 2),
        ("WITH gone AS (DELETE FROM t RETURNING *) SELECT * FROM gone", 1),
        ("WITH one AS (SELECT 1) DELETE FROM t RETURNING *", 1),
    ] {
        SqlFixture::new(db, &[&format!("sliderType = none, query = \"{query}\"")])
            .environment
            .run_once()
            .assert_exit_code(exit_code);
    }
    assert_eq!(db.query_column("SELECT n FROM t"), ["0"]);
}

fn data_modifying_function_is_rejected(db: &Database) {
    create_table(db, "$STAMP");
    db.execute_sql("CREATE TABLE victim (n int); INSERT INTO victim VALUES (1)");
    if db.engine == Engine::SqlServer {
        // In SQL Server, a function cannot modify data, but a second statement requires no semicolon.
        SqlFixture::new(db, &["sliderType = none, query = \"SELECT n, note FROM t DELETE FROM victim\""]).run_once();
        return assert_eq!(db.query_column("SELECT n FROM victim"), ["1"]);
    }
    db.execute_sql(match db.engine {
        Engine::Postgres => "CREATE FUNCTION wipe() RETURNS int LANGUAGE sql AS 'DELETE FROM victim RETURNING 1'",
        _ => "CREATE FUNCTION wipe() RETURNS int DETERMINISTIC BEGIN DELETE FROM victim; RETURN 1; END",
    });
    insert_rows_at(db, 0..1, "$NOW");
    let fixture = SqlFixture::new(db, &[ALL_ROWS_QUERY, ID_SLIDER, "query = \"SELECT id, n, wipe() AS note FROM t\""]);
    fixture.environment.run_once().assert_exit_code(1).assert_output_contains("rowcast only reads");
    assert_eq!(db.query_column("SELECT n FROM victim"), ["1"]);
}

fn last_schedule_and_none_sliders_send_full_results(db: &Database) {
    create_table(db, "$STAMP");
    insert_rows_at(db, 0..1, "'2020-05-01 10:00:00'");
    let last_schedule_settings =
        "sliderType = lastSchedule, query = \"SELECT * FROM t WHERE created > {lastSchedule}\"";
    let [last_schedule_fixture, slider_column_fixture, full_query_fixture] = [
        SqlFixture::new(db, &[last_schedule_settings]),
        SqlFixture::new(db, &[last_schedule_settings, "sliderColumn = created"]),
        SqlFixture::new(db, &["sliderType = none, query = \"SELECT * FROM t\""]),
    ];
    for n in 1..4 {
        [&last_schedule_fixture, &slider_column_fixture, &full_query_fixture]
            .iter()
            .for_each(|fixture| drop(fixture.run_once()));
        insert_rows_at(db, n..n + 1, "$NOW");
    }
    last_schedule_fixture.assert_rows_sent(1..3);
    slider_column_fixture.assert_rows_sent(1..3);
    assert_eq!(full_query_fixture.api.get_event_count(), 1 + 2 + 3);
    let keys = full_query_fixture
        .api
        .get_requests()
        .iter()
        .map(|request| request.get_header("idempotency-key").to_owned())
        .collect::<Vec<_>>();
    assert!(keys.iter().all(|key| keys.iter().filter(|other_key| *other_key == key).count() == 1));
    last_schedule_fixture
        .run_command("check")
        .assert_exit_code(0)
        .assert_output_contains("a row that is read twice is sent once");
    last_schedule_fixture
        .run_command("offsets set rows beginning")
        .assert_exit_code(0)
        .assert_output_contains("would send 4 rows");
    assert_eq!(full_query_fixture.run_command("preview").assert_exit_code(0).parse_json_lines().len(), 4);
}

fn slider_type_mismatch_is_reported(db: &Database) {
    create_table(db, "$STAMP");
    let fixture = SqlFixture::new(
        db,
        &["query = \"SELECT * FROM t WHERE id > {id}\", sliderType = dateColumn, sliderColumn = id"],
    );
    fixture
        .run_command("check")
        .assert_exit_code(1)
        .assert_output_contains("\"id\" is not a date or a timestamp")
        .assert_output_contains("sliderType = numericColumn");
}

fn aliases_and_expressions_have_no_table_prefix(db: &Database) {
    create_table(db, "$STAMP");
    insert_rows_at(db, 7..8, "NULL");
    let fixture = SqlFixture::new(
        db,
        &[
            ALL_ROWS_QUERY,
            ID_SLIDER,
            ALL_COLUMNS_MAPPER,
            "query = \"SELECT x.id, n, n AS same, n + 1 AS more FROM t x\"",
        ],
    );
    let event = fixture.run_command("preview").assert_exit_code(0).parse_json_lines().remove(0);
    assert_eq!(event["data"], serde_json::json!({"t_id": "1", "t_n": "7", "same": "7", "more": "8"}));
}

fn volatile_column_requires_key_columns(db: &Database) {
    create_table(db, "$STAMP");
    insert_rows_at(db, 0..2, "$NOW");
    let query = "query = \"SELECT n, created, now() AS note FROM t\"";
    let fixture = SqlFixture::new(db, &[ALL_ROWS_QUERY, DATE_SLIDER, query]);
    fixture
        .environment
        .run_once()
        .assert_exit_code(1)
        .assert_output_contains("changes on every read")
        .assert_output_contains("`keyColumns`");
    fixture.write_config(db, &[ALL_ROWS_QUERY, DATE_SLIDER, query, "keyColumns = [n]"]);
    fixture.run_once();
    fixture.run_once();
    fixture.assert_rows_sent(0..2);
}
