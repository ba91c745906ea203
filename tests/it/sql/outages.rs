//! Tests outages of the API, the database and the network.

use super::{ALL_ROWS_QUERY, ID_SLIDER, SqlFixture, create_table, insert_rows_at};
use crate::support::api::MockResponse;
use crate::support::database::{Database, Engine};
use crate::support::dedicated_server::DedicatedServer;
use crate::support::tcp_proxy::TcpProxy;
use crate::support::wait_until;
use crate::test_all_servers;

test_all_servers!(
    database_connections_stay_idle_during_api_outage,
    closed_or_unresponsive_connection_is_replaced,
    wrong_password_is_reported_without_its_value,
    slow_query_does_not_trigger_connection_timeout,
);

fn database_connections_stay_idle_during_api_outage(db: &Database) {
    create_table(db, "$STAMP");
    insert_rows_at(db, 0..300, "NULL");
    db.execute_sql("INSERT INTO t (n, note) SELECT a.n, repeat('x', 200) FROM t a, t b");
    let fixture = SqlFixture::new(db, &[ALL_ROWS_QUERY, ID_SLIDER]);
    fixture.api.set_handler(|_| MockResponse::from_status(503));
    let agent = fixture.environment.start_agent();
    fixture.environment.wait_for_log("returned 503");
    let active_sessions_query = match db.engine {
        Engine::Postgres => {
            "SELECT pid FROM pg_stat_activity WHERE datname = current_database() AND application_name = 'rowcast'
             AND (state <> 'idle' OR state_change > now() - interval '500 ms')"
        }
        Engine::SqlServer => {
            "SELECT session_id FROM sys.dm_exec_sessions WHERE database_id = DB_ID() AND program_name = 'rowcast'
             AND (open_transaction_count > 0 OR last_request_start_time > DATEADD(second, -1, GETDATE()))"
        }
        _ => {
            "SELECT id FROM information_schema.processlist
             WHERE db = DATABASE() AND id <> CONNECTION_ID() AND (command <> 'Sleep' OR time < 1)"
        }
    };
    wait_until("the agent's connections are idle", || db.query_column(active_sessions_query).is_empty());
    let status = fixture.environment.get_listener_status();
    let pending_row_count = status["rowsWaiting"].as_u64().unwrap();
    assert!((20_000..120_000).contains(&pending_row_count), "{status}");
    assert!(agent.get_peak_memory_kb() < 80_000);
}

#[test]
fn cancelled_sqlite_query_releases_its_lock() {
    let db = Database::new(Engine::Sqlite);
    create_table(&db, "$STAMP");
    insert_rows_at(&db, 0..1, "NULL");
    let infinite_subquery = "(WITH RECURSIVE c(x) AS (SELECT n UNION ALL SELECT x + 1 FROM c) SELECT max(x) FROM c)";
    let fixture = SqlFixture::new(
        &db,
        &[ALL_ROWS_QUERY, ID_SLIDER, &format!("query = \"SELECT id, n, {infinite_subquery} AS note FROM t\"")],
    );
    let writer = rusqlite::Connection::open(db.url.path()).unwrap();
    writer.execute_batch("PRAGMA journal_mode = DELETE").unwrap();
    writer.busy_timeout(std::time::Duration::from_secs(1)).unwrap();
    let can_write = || writer.execute_batch("BEGIN EXCLUSIVE; COMMIT").is_ok();
    let agent = fixture.environment.start_agent();
    wait_until("the query locks the database file", || !can_write());
    fixture.write_config(&db, &[ALL_ROWS_QUERY, ID_SLIDER]);
    agent.send_signal(rustix::process::Signal::HUP);
    wait_until("the database file is unlocked", can_write);
    fixture.api.wait_for_events(1);
    agent.stop_process();
}

fn closed_or_unresponsive_connection_is_replaced(db: &Database) {
    create_table(db, "$STAMP");
    insert_rows_at(db, 0..1, "NULL");
    let proxy = TcpProxy::from_upstream(&db.url);
    let fixture = SqlFixture::new(db, &[ALL_ROWS_QUERY, ID_SLIDER, &format!("connection.url = \"{}\"", proxy.url)]);
    let _agent = fixture.environment.start_agent();
    fixture.api.wait_for_events(1);
    proxy.close_connections();
    insert_rows_at(db, 1..2, "NULL");
    fixture.api.wait_for_events(2);

    proxy.set_paused(true);
    insert_rows_at(db, 2..3, "NULL");
    fixture.environment.wait_for_log("timed out waiting for a response");
    proxy.set_paused(false);
    fixture.api.wait_for_events(3);
    fixture.wait_for_poll();
    fixture.assert_rows_sent(0..3);
    assert_eq!(fixture.environment.get_listener_status()["problems"], serde_json::json!([]));
}

fn wrong_password_is_reported_without_its_value(db: &Database) {
    let mut url = db.url.clone();
    url.set_password(Some("n0t-the-one")).unwrap();
    let fixture = SqlFixture::new(
        db,
        &[ALL_ROWS_QUERY, ID_SLIDER, &format!("connection {{ url = \"{url}\", password = null }}")],
    );
    let output =
        fixture.run_command("check").assert_exit_code(1).assert_output_contains("correct `url`, `user` or `password`");
    assert!(!output.get_combined_output().contains("n0t-the-one"));
}

fn slow_query_does_not_trigger_connection_timeout(db: &Database) {
    let sleep_function = if db.engine == Engine::Postgres { "pg_sleep" } else { "SLEEP" };
    let fixture =
        SqlFixture::new(db, &[&format!("sliderType = none, query = \"SELECT 1 AS n, {sleep_function}(7) AS note\"")]);
    assert_eq!(fixture.run_command("preview").assert_exit_code(0).parse_json_lines().len(), 1);
}

#[test]
fn listener_resumes_after_database_restart() {
    for (engine, script) in [(Engine::Postgres, "postgres.sh"), (Engine::MariaDb, "mariadb.sh")] {
        let (server, url) = DedicatedServer::start_server(script, &[]);
        let db = Database::from_server(engine, url);
        create_table(&db, "$STAMP");
        insert_rows_at(&db, 0..2, "NULL");
        let fixture = SqlFixture::new(&db, &[ALL_ROWS_QUERY, ID_SLIDER]);
        let _agent = fixture.environment.start_agent();
        fixture.api.wait_for_events(2);
        server.control_server("stop").assert_exit_code(0);
        fixture.environment.wait_for_log("rowcast retries automatically");
        server.control_server("start").assert_exit_code(0);
        insert_rows_at(&db, 2..4, "NULL");
        fixture.environment.wait_for_log("the source works again");
        fixture.api.wait_for_events(4);
        fixture.assert_rows_sent(0..4);
    }
}
