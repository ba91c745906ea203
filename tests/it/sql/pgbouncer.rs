//! Tests SQL sources and the state store through a real PgBouncer.

use super::transactions::assert_late_commit_is_delivered;
use super::{ALL_ROWS_QUERY, ID_SLIDER, SqlFixture, create_table, insert_rows_at};
use crate::support::database::{Database, Engine};
use crate::support::pgbouncer::PgBouncer;

const TRANSACTION_MODE: &str = "pool_mode = transaction\nserver_round_robin = 1";
const POOL_SIZE: usize = 3;

/// Returns the session state of `POOL_SIZE` server connections, which are opened if necessary.
fn read_session_state(pooler: &PgBouncer) -> Vec<String> {
    let mut sessions: Vec<_> = (0..POOL_SIZE).map(|_| pooler.open_session()).collect();
    let query = "BEGIN; SELECT concat_ws(' ', (SELECT count(*) FROM pg_prepared_statements),
        (SELECT count(*) FROM pg_locks WHERE locktype = 'advisory' AND pid = pg_backend_pid()),
        current_setting('search_path'), current_setting('enable_seqscan'), current_setting('extra_float_digits'),
        current_setting('transaction_read_only'), current_setting('TimeZone'), current_setting('work_mem'))";
    let state = sessions.iter_mut().flat_map(|session| session.query_column(query)).collect();
    sessions.iter_mut().for_each(|session| session.execute_sql("COMMIT"));
    state
}

#[test]
fn source_applies_its_settings_and_leaves_no_session_state() {
    for settings in ["", TRANSACTION_MODE] {
        let database = Database::new(Engine::Postgres);
        database.execute_sql(&format!("ALTER DATABASE {} SET timezone = 'Asia/Kolkata'", database.name));
        database.execute_sql(
            "CREATE SCHEMA tenant; CREATE TABLE tenant.t AS SELECT n AS id, n FROM generate_series(0, 2) n",
        );
        let pooler = PgBouncer::start_server(&database, settings);
        let expected_state = read_session_state(&pooler);
        let query = "query = \"SELECT *, concat_ws(' ', to_timestamp(0), current_setting('work_mem'), \
                     current_setting('transaction_read_only')) AS note FROM t\"";
        let url = format!("connection.url = \"{}?currentSchema=tenant&options=-c%20work_mem%3D7MB\"", pooler.url);
        let fixture = SqlFixture::new(&database, &[ALL_ROWS_QUERY, ID_SLIDER, query, &url]);
        fixture.run_command("check").assert_exit_code(0).assert_output_contains("however late it commits");
        fixture.run_once();
        fixture.assert_rows_sent(0..3);
        assert_eq!(fixture.api.get_event_values("/data/note"), ["1970-01-01 05:30:00+05:30 7MB on"; 3]);
        assert_eq!(read_session_state(&pooler), expected_state);
    }
}

#[test]
fn transaction_probe_works_in_transaction_mode() {
    let database = Database::new(Engine::Postgres);
    create_table(&database, "$STAMP");
    let pooler = PgBouncer::start_server(&database, TRANSACTION_MODE);
    let mut writer = pooler.open_session();
    writer.execute_sql("BEGIN; INSERT INTO t (n) VALUES (0)");
    assert_late_commit_is_delivered(&database, &format!("{ID_SLIDER}connection.url = \"{}\"", pooler.url), || {
        writer.execute_sql("COMMIT")
    });
}

#[test]
fn slow_query_completes_with_pool_size_one() {
    let database = Database::new(Engine::Postgres);
    let pooler = PgBouncer::start_server(&database, "pool_mode = transaction\ndefault_pool_size = 1");
    let query = "sliderType = none, query = \"SELECT 1 AS n, pg_sleep(13) AS note\"";
    let fixture = SqlFixture::new(&database, &[query, &format!("connection.url = \"{}\"", pooler.url)]);
    assert_eq!(fixture.run_command("preview").assert_exit_code(0).parse_json_lines().len(), 1);
}

#[test]
fn state_store_supports_session_mode_and_rejects_transaction_mode_without_side_effects() {
    let database = Database::new(Engine::Postgres);
    create_table(&database, "$STAMP");
    insert_rows_at(&database, 0..2, "NULL");
    let create_fixture = |pooler: &PgBouncer| {
        SqlFixture::new(&database, &[ALL_ROWS_QUERY, ID_SLIDER, &format!("state.url = \"{}\"", pooler.url)])
    };
    for settings in ["pool_mode = transaction", TRANSACTION_MODE] {
        let pooler = PgBouncer::start_server(&database, settings);
        let (expected_state, fixture) = (read_session_state(&pooler), create_fixture(&pooler));
        fixture.run_command("check").assert_exit_code(1).assert_output_contains("pooler in session mode");
        fixture.environment.run_once().assert_exit_code(1).assert_output_contains("pooler in session mode");
        assert_eq!(read_session_state(&pooler), expected_state);
        assert_eq!(database.query_column("SELECT count(*) FROM pg_namespace WHERE nspname = 'rowcast'"), ["0"]);
    }
    let pooler = PgBouncer::start_server(&database, "");
    let fixture = create_fixture(&pooler);
    fixture.run_once();
    fixture.run_once();
    fixture.assert_rows_sent(0..2);
}
