//! Tests listeners without a slider column.

use super::{LAST_SCHEDULE_SLIDER, SHORT_LOOKBACK, SqlFixture, create_table, insert_rows_at};
use crate::support::api::MockResponse;
use crate::support::database::{Database, Engine};
use crate::support::wait_until;
use crate::{test_all_databases, test_all_servers};

test_all_servers!(transaction_that_spans_several_runs_is_delivered_once);
test_all_databases!(identical_rows_are_each_delivered_while_bound_advances, update_to_previous_value_is_delivered);

fn wait_until_bound_advances(fixture: &SqlFixture) {
    let initial_position = fixture.environment.get_listener_status()["position"].clone();
    wait_until("the bound advances", || fixture.environment.get_listener_status()["position"] != initial_position);
}

fn transaction_that_spans_several_runs_is_delivered_once(db: &Database) {
    create_table(db, "$STAMP");
    insert_rows_at(db, 9..10, "$NOW");
    let fixture = SqlFixture::new(db, &[LAST_SCHEDULE_SLIDER, SHORT_LOOKBACK]);
    // The first transaction is already open at the first run.
    for n in [0, 2] {
        let mut session = db.open_session();
        session.execute_sql(&format!("BEGIN; INSERT INTO t (n, created) VALUES ({n}, $NOW)"));
        fixture.run_once();
        insert_rows_at(db, n + 1..n + 2, "$NOW");
        let agent = fixture.environment.start_agent();
        wait_until("`status` reports the transaction", || {
            fixture.run_command("status").stdout.contains("is still open")
        });
        fixture.api.wait_for_events(n + 1);
        session.execute_sql("COMMIT");
        fixture.api.wait_for_events(n + 2);
        wait_until_bound_advances(&fixture);
        agent.stop_process();
        fixture.run_once();
        fixture.assert_rows_sent(0..n + 2);
    }
}

fn identical_rows_are_each_delivered_while_bound_advances(db: &Database) {
    create_table(db, "$STAMP");
    let query = "query = \"SELECT n, note FROM t WHERE created > {lastSchedule}\"";
    let fixture = SqlFixture::new(db, &[LAST_SCHEDULE_SLIDER, query, "lookback = 1 second"]);
    let _agent = fixture.environment.start_agent();
    fixture.wait_for_poll();
    for row_count in 1..5 {
        insert_rows_at(db, 7..8, "$NOW");
        fixture.api.wait_for_events(row_count);
        wait_until_bound_advances(&fixture);
    }
    fixture.wait_for_poll();
    assert_eq!(fixture.api.get_event_values("/data/id"), ["7"; 4]);
}

fn update_to_previous_value_is_delivered(db: &Database) {
    create_table(db, "$STAMP");
    let fixture = SqlFixture::new(db, &[LAST_SCHEDULE_SLIDER]);
    fixture.run_once();
    insert_rows_at(db, 0..1, "$NOW");
    for assignment in ["note = 'a'", "note = 'b'", "note = 'a'", "note = 'a'", "created = $NOW"] {
        db.execute_sql(&format!("UPDATE t SET {assignment}"));
        fixture.run_once();
    }
    assert_eq!(fixture.api.get_event_values("/data/note"), ["a", "b", "a", "a"]);
}

#[test]
fn aggregate_counts_each_row_in_one_run() {
    let db = Database::new(Engine::Postgres);
    create_table(&db, "$STAMP");
    let query = "query = \"SELECT count(*) AS n, '' AS note FROM t WHERE created > {lastSchedule}\"";
    let fixture = SqlFixture::new(&db, &[LAST_SCHEDULE_SLIDER, query]);
    fixture.run_once();
    for row_count in [2, 2, 1] {
        insert_rows_at(&db, 0..row_count, "$NOW");
        fixture.run_once();
    }
    assert_eq!(fixture.api.get_event_values("/data/id"), ["0", "2", "2", "1"]);
    fixture.run_command("check").assert_exit_code(0).assert_output_contains("a weaker guarantee");
}

#[test]
fn resumed_full_query_uses_no_more_memory_than_first_run() {
    const ROW_COUNT: usize = 150_000;
    let db = Database::new(Engine::Sqlite);
    db.execute_sql(&format!(
        "CREATE TABLE t AS WITH RECURSIVE c(n) AS (SELECT 0 UNION ALL SELECT n + 1 FROM c LIMIT {ROW_COUNT})
         SELECT n, NULL AS note FROM c"
    ));
    let fixture = SqlFixture::new(&db, &["sliderType = none, query = \"SELECT * FROM t\", interval = 1 hour"]);
    fixture.fail_after_events(ROW_COUNT * 9 / 10);
    let agent = fixture.environment.start_agent();
    fixture.environment.wait_for_log("returned 503");
    let first_peak_kb = agent.get_peak_memory_kb();
    agent.stop_process();
    fixture.api.set_handler(|_| MockResponse::new_ok());
    let agent = fixture.environment.start_agent();
    fixture.api.wait_for_events(ROW_COUNT);
    let resumed_peak_kb = agent.get_peak_memory_kb();
    agent.stop_process();
    assert!(resumed_peak_kb < first_peak_kb + 12_000, "{resumed_peak_kb} kB after {first_peak_kb} kB");
    fixture.assert_rows_sent(0..ROW_COUNT);
}
