//! Tests that `lookback` on a replica is measured by replay progress, not by wall-clock time.

use std::time::{Duration, Instant};

use url::Url;

use super::{ALL_ROWS_QUERY, ID_SLIDER, SqlFixture, create_table, insert_rows_at};
use crate::support::database::{Database, Engine};
use crate::support::dedicated_server::DedicatedServer;
use crate::support::wait_until;

const LOOKBACK: Duration = Duration::from_secs(2);

/// Row 0 commits right after row 1 on the primary, but reaches the replica long after `lookback`.
fn assert_stalled_replay_loses_no_row(
    db: &Database,
    replica_url: &Url,
    logins: &[&str],
    [pause_statement, resume_statement]: [&str; 2],
) {
    create_table(db, "$STAMP");
    let mut replica = db.open_session_at(replica_url);
    let mut writer = db.open_session();
    writer.execute_sql("BEGIN; INSERT INTO t (n) VALUES (0)");
    insert_rows_at(db, 1..2, "NULL");
    let url = replica_url.join(&db.name).unwrap();
    let create_fixture = |login: &&str| {
        let connection = format!("connection {{ url = \"{url}\", {login} }}, lookback = {} s", LOOKBACK.as_secs());
        SqlFixture::new(db, &[ALL_ROWS_QUERY, ID_SLIDER, &connection])
    };
    let fixtures: Vec<SqlFixture> = logins.iter().map(create_fixture).collect();
    wait_until("row 1 is replicated", || fixtures[0].run_command("preview").stdout.contains("sessionId"));
    replica.execute_sql(pause_statement);
    writer.execute_sql("COMMIT");
    let _agents: Vec<_> = fixtures.iter().map(|fixture| fixture.environment.start_agent()).collect();
    fixtures.iter().for_each(|fixture| fixture.api.wait_for_events(1));
    let read_at = Instant::now();
    wait_until("`lookback` has elapsed on the local clock", || read_at.elapsed() > LOOKBACK);
    for fixture in &fixtures {
        fixture.wait_for_poll();
        assert_eq!(fixture.environment.get_listener_status()["position"], "id = 2, open to late rows");
    }
    replica.execute_sql(resume_statement);
    db.execute_sql("CREATE TABLE later_commit (id int)");
    for fixture in &fixtures {
        fixture.wait_for_low_watermark(2);
        fixture.assert_rows_sent(0..2);
    }
}

#[test]
fn postgres_standby_with_paused_replay_loses_no_row() {
    let (_primary, primary_url) = DedicatedServer::start_server("postgres.sh", &[]);
    let (_standby, standby_url) = DedicatedServer::start_server("postgres.sh", &[primary_url.as_str()]);
    let commands = ["SELECT pg_wal_replay_pause(), pg_sleep(0.3)", "SELECT pg_wal_replay_resume()"];
    assert_stalled_replay_loses_no_row(
        &Database::from_server(Engine::Postgres, primary_url),
        &standby_url,
        &[""],
        commands,
    );
}

#[test]
fn stopped_mariadb_replica_loses_no_row_with_or_without_status_privilege() {
    let (_primary, primary_url) = DedicatedServer::start_server("mariadb.sh", &["--log-bin", "--server-id=1"]);
    let (_replica, replica_url) = DedicatedServer::start_server("mariadb.sh", &["--server-id=2"]);
    let db = Database::from_server(Engine::MariaDb, primary_url.clone());
    db.execute_sql("CREATE USER reader IDENTIFIED BY 'only reads'; GRANT SELECT, PROCESS ON *.* TO reader");
    db.open_session_at(&replica_url).execute_sql(&format!(
        "CHANGE MASTER TO MASTER_HOST = '127.0.0.1', MASTER_PORT = {}, MASTER_USER = 'rowcast', MASTER_PASSWORD = 'rowcast';
         START SLAVE",
        primary_url.port().unwrap()
    ));
    let logins = ["user = reader, password = \"only reads\"", ""];
    assert_stalled_replay_loses_no_row(&db, &replica_url, &logins, ["STOP SLAVE", "START SLAVE"]);
}
