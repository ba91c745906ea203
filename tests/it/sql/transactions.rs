//! Tests rows that commit long after `lookback`, and other cases in which `lookback` alone would lose rows.

use std::sync::mpsc;
use std::time::Duration;

use super::{ALL_ROWS_QUERY, DATE_SLIDER, ID_SLIDER, SHORT_LOOKBACK, SqlFixture, create_table, insert_rows_at};
use crate::support::database::{Database, Engine, decode_password};
use crate::support::wait_until;
use crate::{test_all_servers, test_mysql_variants};

test_all_servers!(
    late_commit_is_delivered_without_blocking_later_rows,
    late_commit_is_delivered_after_kill_and_run_once
);
test_mysql_variants!(
    stale_transaction_list_caused_by_frequent_reads_is_not_trusted,
    statement_started_before_its_transaction_is_listed_is_awaited,
    check_reports_guarantee_and_required_grant
);

/// Inserts and delivers rows 1 and 2 while row 0 is uncommitted. Returns after `lookback` has elapsed.
fn deliver_later_rows(db: &Database, fixture: &SqlFixture, insert_row: impl Fn(usize)) {
    for n in 1..3 {
        insert_row(n);
        fixture.api.wait_for_events(n);
    }
    let get_note =
        || fixture.environment.get_listener_status()["notes"]["transaction"].as_str().unwrap_or_default().to_owned();
    let expected_marker = match db.engine {
        Engine::Postgres => "transaction",
        Engine::SqlServer => "session ",
        _ => " on connection ",
    };
    wait_until("`status` reports the open transaction", || {
        get_note().split_once(expected_marker).is_some_and(|(_, suffix)| suffix.contains("is still open"))
    });
}

pub fn assert_late_commit_is_delivered(db: &Database, slider: &str, commit_transaction: impl FnOnce()) {
    let fixture = SqlFixture::new(db, &[ALL_ROWS_QUERY, slider, SHORT_LOOKBACK]);
    let _agent = fixture.environment.start_agent();
    deliver_later_rows(db, &fixture, |n| insert_rows_at(db, n..n + 1, "$NOW"));
    commit_transaction();
    fixture.wait_for_low_watermark(3);
    fixture.assert_rows_sent(0..3);
    assert!(fixture.environment.get_listener_status()["notes"]["transaction"].is_null());
}

fn late_commit_is_delivered_without_blocking_later_rows(db: &Database) {
    create_table(db, "$STAMP");
    for slider in [ID_SLIDER, DATE_SLIDER] {
        db.execute_sql("DELETE FROM t");
        let mut writer = db.open_session();
        writer.execute_sql("BEGIN; INSERT INTO t (n, created) VALUES (0, $NOW)");
        assert_late_commit_is_delivered(db, slider, || writer.execute_sql("COMMIT"));
    }
}

fn late_commit_is_delivered_after_kill_and_run_once(db: &Database) {
    create_table(db, "$STAMP");
    let mut writer = db.open_session();
    writer.execute_sql("BEGIN; INSERT INTO t (n) VALUES (0)");
    let fixture = SqlFixture::new(db, &[ALL_ROWS_QUERY, ID_SLIDER, SHORT_LOOKBACK]);
    let agent = fixture.environment.start_agent();
    deliver_later_rows(db, &fixture, |n| insert_rows_at(db, n..n + 1, "$NOW"));
    wait_until("the position is committed", || fixture.run_command("offsets show").stdout.contains("id = 3"));
    agent.kill_process();
    fixture.run_once();
    writer.execute_sql("COMMIT");
    wait_until("`run --once` advances the low watermark", || {
        // MariaDB refreshes its transaction list only if it has not been read for 100 ms.
        std::thread::sleep(std::time::Duration::from_millis(150));
        fixture.run_once();
        fixture.run_command("offsets show").stdout == "rows: id = 3\n"
    });
    fixture.assert_rows_sent(0..3);
}

fn transaction_that_reads_before_writing_is_awaited(db: &Database) {
    create_table(db, "$STAMP");
    let mut writer = db.open_session();
    writer.execute_sql("BEGIN; SELECT n FROM t");
    let now_expression = if db.engine == Engine::Postgres { "now()" } else { "@now" };
    if db.engine != Engine::Postgres {
        writer.execute_sql("SET @now = $NOW");
    }
    assert_late_commit_is_delivered(db, DATE_SLIDER, || {
        writer.execute_sql(&format!("INSERT INTO t (n, created) VALUES (0, {now_expression}); COMMIT"))
    });
}

crate::test_engines!(transaction_that_reads_before_writing_is_awaited:
    postgres Engine::Postgres, mariadb Engine::MariaDb, mysql Engine::MySql
);
crate::test_engines!(read_only_transaction_does_not_block_numeric_slider:
    postgres Engine::Postgres, mariadb Engine::MariaDb, mysql Engine::MySql
);

fn read_only_transaction_does_not_block_numeric_slider(db: &Database) {
    create_table(db, "$STAMP");
    insert_rows_at(db, 0..2, "$NOW");
    let mut reader = db.open_session();
    reader.execute_sql("BEGIN; SELECT n FROM t");
    let fixture = SqlFixture::new(db, &[ALL_ROWS_QUERY, ID_SLIDER, SHORT_LOOKBACK]);
    let _agent = fixture.environment.start_agent();
    fixture.wait_for_low_watermark(2);
}

#[test]
fn prepared_transaction_is_treated_as_open() {
    let db = Database::new(Engine::Postgres);
    create_table(&db, "$STAMP");
    let mut writer = db.open_session();
    writer.execute_sql("BEGIN; INSERT INTO t (n) VALUES (0)");
    let fixture = SqlFixture::new(&db, &[ALL_ROWS_QUERY, ID_SLIDER, SHORT_LOOKBACK]);
    let _agent = fixture.environment.start_agent();
    deliver_later_rows(&db, &fixture, |n| insert_rows_at(&db, n..n + 1, "$NOW"));
    writer.execute_sql(&format!("PREPARE TRANSACTION '{}'", db.name));
    wait_until("`status` reports the prepared transaction", || {
        fixture.run_command("status").stdout.contains("a prepared transaction is still open")
    });
    writer.execute_sql(&format!("COMMIT PREPARED '{}'", db.name));
    fixture.wait_for_low_watermark(3);
    fixture.assert_rows_sent(0..3);
}

fn statement_started_before_its_transaction_is_listed_is_awaited(db: &Database) {
    create_table(db, "$STAMP");
    let (mut lock_holder, mut writer, lock_name) = (db.open_session(), db.open_session(), &db.name);
    lock_holder.execute_sql(&format!("SELECT GET_LOCK('{lock_name}', 0)"));
    std::thread::scope(|scope| {
        scope.spawn(|| {
            writer.execute_sql(&format!("INSERT INTO t (n, created) VALUES (GET_LOCK('{lock_name}', 90) - 1, now(6))"))
        });
        let blocked_sessions_query =
            "SELECT id FROM information_schema.processlist WHERE state = 'User lock' AND db = DATABASE()";
        wait_until("the statement is blocked on the lock", || !db.query_column(blocked_sessions_query).is_empty());
        assert_late_commit_is_delivered(db, DATE_SLIDER, || drop(lock_holder));
    });
}

#[test]
fn cached_sequence_is_rejected() {
    let db = Database::new(Engine::Postgres);
    create_table(&db, "$STAMP");
    db.execute_sql("ALTER SEQUENCE t_id_seq CACHE 20");
    let fixture = SqlFixture::new(&db, &[ALL_ROWS_QUERY, ID_SLIDER]);
    fixture.run_command("check").assert_exit_code(1).assert_output_contains("ALTER SEQUENCE t_id_seq CACHE 1");
    fixture.environment.run_once().assert_exit_code(1).assert_output_contains("ALTER SEQUENCE t_id_seq CACHE 1");
}

fn check_reports_guarantee_and_required_grant(db: &Database) {
    create_table(db, "$STAMP");
    let user = format!("'{}'@'%'", db.name);
    db.execute_sql(&format!("CREATE USER {user} IDENTIFIED BY 'only reads'; GRANT SELECT ON t TO {user}"));
    let login = format!("connection {{ user = {}, password = \"only reads\" }}", db.name);
    let fixture = SqlFixture::new(db, &[ALL_ROWS_QUERY, ID_SLIDER, &login]);
    let grant = format!("GRANT PROCESS ON *.* TO {user}");
    fixture
        .run_command("check")
        .assert_exit_code(0)
        .assert_output_contains("no row is lost if it commits within 60 min")
        .assert_output_contains(&grant);
    db.execute_sql(&grant);
    fixture.run_command("check").assert_exit_code(0).assert_output_contains("no row is lost, however late it commits");
    db.execute_sql(&format!("DROP USER {user}"));
}

#[test]
fn subscriber_or_foreign_table_has_limited_guarantee() {
    let db = Database::new(Engine::Postgres);
    create_table(&db, "$STAMP");
    db.execute_sql(&format!(
        "CREATE EXTENSION postgres_fdw;
         CREATE SERVER other FOREIGN DATA WRAPPER postgres_fdw OPTIONS (host '{}', port '{}', dbname '{}');
         CREATE USER MAPPING FOR CURRENT_USER SERVER other OPTIONS (password '{}');
         CREATE FOREIGN TABLE far (id bigint, n int, note text) SERVER other OPTIONS (table_name 't')",
        db.url.host_str().unwrap(),
        db.url.port().unwrap(),
        db.name,
        decode_password(&db.url)
    ));
    let check_query =
        |query| SqlFixture::new(&db, &[ALL_ROWS_QUERY, ID_SLIDER, query]).run_command("check").assert_exit_code(0);
    check_query("").assert_output_contains("however late it commits");
    check_query("query = \"SELECT * FROM far\"")
        .assert_output_contains("commits within 60 min")
        .assert_output_contains("on another server");
    db.execute_sql(
        "CREATE SUBSCRIPTION copy CONNECTION '' PUBLICATION everything WITH (connect = false, slot_name = NONE)",
    );
    check_query("").assert_output_contains("commits within 60 min").assert_output_contains("is a replica");
    db.execute_sql("DROP SUBSCRIPTION copy");
}

#[test]
fn postgres_user_needs_no_grant_to_list_other_transactions() {
    let db = Database::new(Engine::Postgres);
    create_table(&db, "$STAMP");
    db.execute_sql(&format!("CREATE USER {0} PASSWORD 'only reads'; GRANT SELECT ON t TO {0}", db.name));
    let mut writer = db.open_session();
    writer.execute_sql("BEGIN; INSERT INTO t (n) VALUES (0)");
    let login = format!("{ID_SLIDER}connection {{ user = {}, password = \"only reads\" }}", db.name);
    assert_late_commit_is_delivered(&db, &login, || writer.execute_sql("COMMIT"));
    db.execute_sql(&format!("DROP OWNED BY {0}; DROP USER {0}", db.name));
}

fn stale_transaction_list_caused_by_frequent_reads_is_not_trusted(db: &Database) {
    create_table(db, "$STAMP");
    let fixture = SqlFixture::new(db, &[ALL_ROWS_QUERY, ID_SLIDER, SHORT_LOOKBACK]);
    let (mut monitor, mut writer) = (db.open_session(), db.open_session());
    let _agent = std::thread::scope(|scope| {
        let (_shutdown_sender, shutdown_receiver) = mpsc::channel::<()>();
        scope.spawn(move || {
            while shutdown_receiver.recv_timeout(Duration::from_millis(5)) == Err(mpsc::RecvTimeoutError::Timeout) {
                monitor.execute_sql("SELECT trx_id FROM information_schema.innodb_trx");
            }
        });
        insert_rows_at(db, 0..1, "NULL");
        writer.execute_sql("BEGIN; INSERT INTO t (n) VALUES (1)");
        insert_rows_at(db, 2..3, "NULL");
        let agent = fixture.environment.start_agent();
        wait_until("`status` reports the stale transaction list", || {
            fixture.run_command("status").stdout.contains("never refreshes")
        });
        writer.execute_sql("COMMIT");
        agent
    });
    fixture.wait_for_low_watermark(3);
    fixture.assert_rows_sent(0..3);
}

#[test]
fn deduplication_keys_spill_to_disk_during_open_transaction_without_duplicates() {
    let db = Database::new(Engine::Postgres);
    create_table(&db, "timestamptz");
    let mut writer = db.open_session();
    writer.execute_sql("BEGIN; INSERT INTO t (n, created) VALUES (0, now())");
    let fixture = SqlFixture::new(
        &db,
        &[ALL_ROWS_QUERY, DATE_SLIDER, SHORT_LOOKBACK, "query = \"SELECT n, note, created FROM t\""],
    );
    let _agent = fixture.environment.start_agent();
    deliver_later_rows(&db, &fixture, |n| insert_rows_at(&db, n..n + 1, "$NOW"));
    db.execute_sql("INSERT INTO t (n, created) SELECT n, clock_timestamp() FROM generate_series(3, 49999) n");
    fixture.api.wait_for_events(49_999);
    writer.execute_sql("COMMIT");
    fixture.wait_for_low_watermark(50_000);
    fixture.assert_rows_sent(0..50_000);
}
