//! Tests the detection of source rewinds (reused ids, clock corrections), and that maintenance does not trigger it.

use std::ops::Range;

use chrono::{TimeDelta, Utc};

use super::{
    ALL_ROWS_QUERY, DATE_SLIDER, ID_SLIDER, LAST_SCHEDULE_SLIDER, SHORT_LOOKBACK, SqlFixture, create_table,
    insert_rows_at,
};
use crate::support::database::{Database, Engine};
use crate::support::environment::TestEnvironment;
use crate::support::wait_until;
use crate::{test_all_databases, test_all_servers};

test_all_databases!(
    truncated_table_is_read_from_beginning,
    recreated_table_is_read_from_beginning,
    truncation_is_detected_while_running,
    restored_table_holds_until_suggested_command_runs,
    table_restored_with_identical_rows_causes_no_duplicates,
    deletes_updates_and_rewrites_do_not_hold,
    purged_outbox_does_not_hold,
    position_ahead_of_source_does_not_hold,
);
test_all_servers!(lock_wait_is_reported);

fn truncate_table(db: &Database) {
    db.execute_sql(match db.engine {
        Engine::Postgres => "TRUNCATE t RESTART IDENTITY",
        Engine::Sqlite => "DELETE FROM t",
        _ => "TRUNCATE TABLE t",
    });
}

fn insert_rows(db: &Database, rows: Range<usize>) {
    db.insert_rows("t (n, note)", rows, |n| format!("{n}, 'note {n}'"));
}

/// Delivers the rows 0 to 99, which have the ids 1 to 100.
fn deliver_first_rows(db: &Database, settings: &str) -> SqlFixture {
    create_table(db, "$STAMP");
    insert_rows(db, 0..100);
    let fixture = SqlFixture::new(db, &[ALL_ROWS_QUERY, ID_SLIDER, settings]);
    fixture.run_once();
    fixture
}

fn truncated_table_is_read_from_beginning(db: &Database) {
    let fixture = deliver_first_rows(db, "");
    for rows in [100..120, 120..270] {
        truncate_table(db);
        insert_rows(db, rows.clone());
        // In SQLite, repopulating the table past the position is indistinguishable from updating every row.
        if db.engine == Engine::Sqlite && rows.len() > 100 {
            fixture
                .environment
                .run_once()
                .assert_exit_code(1)
                .assert_output_contains("`rowcast offsets set rows beginning`");
            fixture.run_command("offsets set rows beginning").assert_exit_code(0);
        }
        fixture.run_once();
        fixture.run_once();
        fixture.assert_rows_sent(0..rows.end);
    }
}

fn recreated_table_is_read_from_beginning(db: &Database) {
    let fixture = deliver_first_rows(db, SHORT_LOOKBACK);
    for rows in [100..250, 250..251] {
        db.execute_sql("DROP TABLE t");
        create_table(db, "$STAMP");
        insert_rows(db, rows.clone());
        fixture.run_once();
        fixture.assert_rows_sent(0..rows.end);
    }
    assert!(fixture.environment.read_log().contains("the position is rewound from id = 150 to the beginning"));
}

fn truncation_is_detected_while_running(db: &Database) {
    let fixture = deliver_first_rows(db, SHORT_LOOKBACK);
    let _agent = fixture.environment.start_agent();
    fixture.wait_for_low_watermark(100);
    truncate_table(db);
    fixture.wait_for_poll();
    insert_rows(db, 100..250);
    fixture.wait_for_low_watermark(250);
    fixture.assert_rows_sent(0..250);
    fixture.run_command("status").assert_exit_code(0);
}

fn restored_table_holds_until_suggested_command_runs(db: &Database) {
    let fixture = deliver_first_rows(db, "");
    db.execute_sql("DROP TABLE t");
    create_table(db, "$STAMP");
    insert_rows(db, 0..36);
    insert_rows(db, 100..200);
    fixture
        .environment
        .run_once()
        .assert_exit_code(1)
        .assert_output_contains("truncated, recreated or restored")
        .assert_output_contains("`rowcast offsets set rows 36`");
    let _agent = fixture.environment.start_agent();
    wait_until("the listener holds", || fixture.environment.get_listener_status()["state"] == "holding");
    fixture.run_command("status").assert_exit_code(1).assert_output_contains("`rowcast offsets set rows 36`");
    fixture.assert_rows_sent(0..100);
    fixture.run_command("offsets set rows 36").assert_exit_code(0);
    fixture.api.wait_for_events(200);
    fixture.assert_rows_sent(0..200);
}

fn table_restored_with_identical_rows_causes_no_duplicates(db: &Database) {
    let fixture = deliver_first_rows(db, SHORT_LOOKBACK);
    for (row_count, should_poll_empty_table) in [(101, false), (102, true)] {
        db.execute_sql("DROP TABLE t");
        create_table(db, "$STAMP");
        if should_poll_empty_table {
            fixture.run_once();
        }
        insert_rows(db, 0..row_count);
        fixture.run_once();
        fixture.assert_rows_sent(0..row_count);
    }
}

fn deletes_updates_and_rewrites_do_not_hold(db: &Database) {
    let fixture = deliver_first_rows(db, SHORT_LOOKBACK);
    let rewrite_statement = match db.engine {
        Engine::Postgres => "VACUUM FULL t",
        Engine::Sqlite => "VACUUM",
        Engine::SqlServer => "ALTER TABLE t REBUILD",
        _ => "OPTIMIZE TABLE t",
    };
    let changes: [&[&str]; 6] = [
        &[rewrite_statement],
        &["UPDATE t SET note = 'edited'"],
        &["DELETE FROM t WHERE id < 20", "UPDATE t SET note = 'again' WHERE id > 90", rewrite_statement],
        &["ALTER TABLE t ADD COLUMN flag int DEFAULT 1", rewrite_statement],
        &["DELETE FROM t WHERE id > 80", rewrite_statement],
        &["DELETE FROM t"],
    ];
    for (index, statements) in changes.into_iter().enumerate() {
        statements.iter().for_each(|statement| db.execute_sql(statement));
        fixture.run_once();
        insert_rows(db, 100 + index..101 + index);
        fixture.run_once();
        fixture.assert_rows_sent(0..101 + index);
    }
}

fn purged_outbox_does_not_hold(db: &Database) {
    let fixture = deliver_first_rows(db, SHORT_LOOKBACK);
    let _agent = fixture.environment.start_agent();
    for round in 0..4 {
        if round % 2 == 0 {
            db.execute_sql("DELETE FROM t")
        } else {
            truncate_table(db)
        }
        fixture.wait_for_poll();
        insert_rows(db, 100 + 2 * round..102 + 2 * round);
        fixture.api.wait_for_events(102 + 2 * round);
        fixture.wait_for_poll();
    }
    fixture.assert_rows_sent(0..108);
    fixture.run_command("status").assert_exit_code(0);
}

fn position_ahead_of_source_does_not_hold(db: &Database) {
    create_table(db, "$STAMP");
    let fixtures = [(ID_SLIDER, "start = 3"), (DATE_SLIDER, "start = \"2099-01-01\"")]
        .map(|(slider, start)| SqlFixture::new(db, &[ALL_ROWS_QUERY, slider, start]));
    for n in 0..5 {
        insert_rows_at(db, n..n + 1, "$NOW");
        fixtures.iter().for_each(|fixture| drop(fixture.run_once()));
    }
    fixtures[0].assert_rows_sent(3..5);
    fixtures[1].assert_rows_sent(0..0);
}

#[test]
fn table_repopulated_with_identical_rows_holds() {
    let db = Database::new(Engine::Postgres);
    create_table(&db, "$STAMP");
    db.insert_rows("t (n)", 0..10, |_| "7".into());
    let fixture = SqlFixture::new(&db, &[ALL_ROWS_QUERY, ID_SLIDER]);
    fixture.run_once();
    truncate_table(&db);
    db.insert_rows("t (n)", 0..15, |_| "7".into());
    fixture.environment.run_once().assert_exit_code(1).assert_output_contains("`rowcast offsets set rows beginning`");
}

fn lock_wait_is_reported(db: &Database) {
    let fixture = deliver_first_rows(db, "");
    let _agent = fixture.environment.start_agent();
    fixture.wait_for_poll();
    let mut session = db.open_session();
    session.execute_sql(match db.engine {
        Engine::Postgres => "BEGIN; LOCK TABLE t",
        Engine::SqlServer => "BEGIN; ALTER TABLE t ADD COLUMN flag int",
        _ => "LOCK TABLES t WRITE",
    });
    fixture.environment.wait_for_log("end the transaction that holds the lock");
    fixture.run_command("status").assert_exit_code(1).assert_output_contains("end the transaction that holds the lock");
    drop(session);
    insert_rows(db, 100..101);
    fixture.api.wait_for_events(101);
    wait_until("`status` succeeds", || fixture.run_command("status").exit_code == 0);
}

/// SQLite's clock is the agent's wall clock.
fn create_fixture_with_fake_clock(db: &Database, settings: &str) -> SqlFixture {
    let fixture =
        SqlFixture { environment: TestEnvironment::new("").with_fake_clock("+0"), ..SqlFixture::new(db, &[]) };
    fixture.write_config(db, &[ALL_ROWS_QUERY, settings, "lookback = 1 second"]);
    fixture
}

/// Sets the clock's offset, and inserts row `n` with that clock's time.
fn insert_at_offset(db: &Database, fixture: &SqlFixture, offset_seconds: i64, n: usize) {
    fixture.environment.write_file("clock-offset", format!("{offset_seconds:+}"));
    insert_rows_at(db, n..n + 1, &(Utc::now() + TimeDelta::seconds(offset_seconds)).format("'%F %T%.6f'").to_string());
}

const YEAR_SECONDS: i64 = 365 * 86_400;

/// Waits until every row that was inserted so far is below the position.
fn wait_for_position_past_newest_row(db: &Database, fixture: &SqlFixture) {
    let newest_timestamp =
        db.query_column("SELECT replace(created, ' ', 'T') FROM t ORDER BY id DESC LIMIT 1").remove(0);
    wait_until("the position passes the newest row", || {
        let position = fixture.environment.get_listener_status()["position"].as_str().unwrap_or_default().to_owned();
        !position.contains("late rows")
            && position.split_once(" = ").is_some_and(|(_, time)| time >= &newest_timestamp[..23])
    });
}

fn assert_clock_correction_loses_no_row(settings: &str, offset_seconds: i64, should_restart: bool) {
    let db = Database::new(Engine::Sqlite);
    create_table(&db, "$STAMP");
    let fixture = create_fixture_with_fake_clock(&db, settings);
    let mut agent = fixture.environment.start_agent();
    for (n, offset_seconds) in [0, offset_seconds, offset_seconds].into_iter().enumerate() {
        insert_at_offset(&db, &fixture, offset_seconds, n);
        wait_for_position_past_newest_row(&db, &fixture);
    }
    if should_restart {
        agent.stop_process();
        insert_at_offset(&db, &fixture, 0, 3);
        agent = fixture.environment.start_agent();
    } else {
        insert_at_offset(&db, &fixture, 0, 3);
    }
    fixture.environment.wait_for_log("the database's clock was set back");
    insert_at_offset(&db, &fixture, 0, 4);
    wait_for_position_past_newest_row(&db, &fixture);
    fixture.api.wait_for_events(5);
    agent.stop_process();
    fixture.assert_rows_sent(0..5);
}

#[test]
fn date_slider_continues_after_clock_correction() {
    assert_clock_correction_loses_no_row(DATE_SLIDER, 600, false);
    assert_clock_correction_loses_no_row(DATE_SLIDER, YEAR_SECONDS, true);
}

#[test]
fn last_schedule_continues_after_clock_correction() {
    assert_clock_correction_loses_no_row(LAST_SCHEDULE_SLIDER, YEAR_SECONDS, true);
}

#[test]
fn clock_ahead_since_first_run_holds_after_restart() {
    let db = Database::new(Engine::Sqlite);
    create_table(&db, "$STAMP");
    let fixture = create_fixture_with_fake_clock(&db, &format!("{DATE_SLIDER}start = null"));
    insert_at_offset(&db, &fixture, YEAR_SECONDS, 0);
    fixture.run_once();
    insert_at_offset(&db, &fixture, 0, 1);
    fixture
        .environment
        .run_once()
        .assert_exit_code(1)
        .assert_output_contains("is ahead of the database's clock")
        .assert_output_contains("`rowcast offsets set rows TIME`");
    fixture.run_command("offsets set rows 2020-01-01").assert_exit_code(0);
    fixture.run_once();
    fixture.assert_rows_sent(0..2);
}
