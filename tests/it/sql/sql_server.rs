//! Tests the SQL Server protocol and types. If `ROWCAST_TEST_SQLSERVER` is not set, all tests use the mock server.

use std::net::UdpSocket;

use super::{DATE_SLIDER, ID_SLIDER, SHORT_LOOKBACK, SqlFixture};
use crate::support::database::{Database, Engine, decode_password};
use crate::support::environment::CommandOutput;
use crate::support::tcp_proxy::TcpProxy;
use crate::support::wait_until;

/// Names the table after `db.name`, because the mock server has a single database for all tests.
fn create_test_table(db: Database) -> (Database, String) {
    db.execute_sql(&format!("CREATE TABLE {} (id int, n int, note nvarchar(40), created datetime)", db.name));
    let query = format!("query = \"SELECT * FROM {}\", start = beginning\n", db.name);
    (db, query)
}

fn create_default_database() -> (Database, String) {
    create_test_table(Database::new(Engine::SqlServer))
}

/// Always uses the mock server, for tests that depend on its certificate, logins and settings.
fn create_mock_database() -> (Database, String) {
    create_test_table(Database::from_server(
        Engine::SqlServer,
        std::env::var("ROWCAST_TEST_TDS").unwrap().parse().unwrap(),
    ))
}

fn build_insert_statement(db: &Database, n: usize) -> String {
    format!("INSERT INTO {} VALUES ({n}, {n}, N'Işık', GETDATE())", db.name)
}

fn check_url(db: &Database, query: &str, url: &str) -> CommandOutput {
    SqlFixture::new(db, &[query, ID_SLIDER, &format!("connection.url = {url:?}")]).run_command("check")
}

#[test]
fn datetime_rounding_causes_no_loss_or_duplicates() {
    let (db, _) = create_default_database();
    let query =
        format!("query = \";SELECT TOP 4 * FROM {} WHERE created > '{{created}}' ORDER BY created DESC\"", db.name);
    let fixture = SqlFixture::new(
        &db,
        &[
            &query,
            DATE_SLIDER,
            "start = beginning, lookback = 0, event-mapper.params.values.at = created",
            super::MAPPER,
        ],
    );
    // Two rows share each `datetime` value, and the runs end both between and within those pairs.
    let format_timestamp = |n: usize| format!("2020-05-01T10:00:00.{:02}{}", 1 + n / 6, [0, 3, 7][n / 2 % 3]);
    for rows in [0..3, 3..4, 4..5, 5..30, 30..31] {
        db.insert_rows(&db.name, rows, |n| format!("{n}, {n}, NULL, '{}'", format_timestamp(n)));
        fixture.run_once();
    }
    fixture.run_once();
    fixture.assert_rows_sent(0..31);
    for event in fixture.api.get_accepted_events() {
        assert_eq!(
            event["data"]["at"],
            format_timestamp(event["data"]["id"].as_str().unwrap().parse().unwrap()).trim_end_matches('0')
        );
    }
}

#[test]
fn late_commit_is_delivered_without_blocking_later_rows() {
    for slider in [ID_SLIDER, DATE_SLIDER] {
        let (db, query) = create_default_database();
        let mut writer = db.open_session();
        writer.execute_sql("BEGIN TRANSACTION");
        writer.execute_sql(&build_insert_statement(&db, 0));
        let fixture = SqlFixture::new(&db, &[&query, slider, SHORT_LOOKBACK]);
        let _agent = fixture.environment.start_agent();
        for n in 1..3 {
            db.execute_sql(&build_insert_statement(&db, n));
            fixture.api.wait_for_events(n);
        }
        let get_note = || {
            fixture.environment.get_listener_status()["notes"]["transaction"].as_str().unwrap_or_default().to_owned()
        };
        wait_until("`status` reports the session", || get_note().contains("because session "));
        writer.execute_sql("COMMIT");
        fixture.wait_for_low_watermark(3);
        fixture.assert_rows_sent(0..3);
        assert_eq!(fixture.api.get_event_values("/data/note"), ["Işık"; 3]);
    }
}

#[test]
fn closed_connection_is_replaced() {
    let (db, query) = create_default_database();
    let proxy = TcpProxy::from_upstream(&db.url);
    let fixture = SqlFixture::new(&db, &[&query, ID_SLIDER, &format!("connection.url = \"{}\"", proxy.url)]);
    let _agent = fixture.environment.start_agent();
    for n in 0..3 {
        db.execute_sql(&build_insert_statement(&db, n));
        fixture.api.wait_for_events(n + 1);
        proxy.close_connections();
    }
    fixture.assert_rows_sent(0..3);
}

#[test]
fn errors_report_cause_and_nolock_hint_is_rejected() {
    let (db, query) = create_default_database();
    let run_check =
        |setting: &str| SqlFixture::new(&db, &[&query, ID_SLIDER, setting]).run_command("check").assert_exit_code(1);
    let output = run_check("connection.password = n0t-the-one")
        .assert_output_contains("(error 18456)")
        .assert_output_contains("`password`");
    assert!(!output.get_combined_output().contains("n0t-the-one"));
    run_check("query = \"SELECT * FROM absent\"")
        .assert_output_contains("(error 208)")
        .assert_output_contains("correct `query`");
    db.execute_sql(&build_insert_statement(&db, 0));
    let output = run_check(&format!("query = \"SELECT id, 1 / n AS n, note FROM {}\"", db.name))
        .assert_output_contains("(error 8134)");
    assert!(!output.assert_output_contains("NULLIF").get_combined_output().contains("grant"));
    run_check(&format!("query = \"SELECT * FROM {} WITH (nolock)\"", db.name))
        .assert_output_contains("the hint NOLOCK");
}

#[test]
fn check_reports_blocking_polls_and_missing_grant() {
    let (db, query) = create_mock_database();
    let run_check = |user: &str| {
        SqlFixture::new(&db, &[&query, ID_SLIDER, &format!("connection.user = {user}")])
            .run_command("check")
            .assert_exit_code(0)
    };
    run_check("rowcast")
        .assert_output_contains("a poll may wait")
        .assert_output_contains("SET ALLOW_SNAPSHOT_ISOLATION ON")
        .assert_output_contains("however late it commits");
    run_check("reader")
        .assert_output_contains("if it commits within 60 min")
        .assert_output_contains("GRANT VIEW SERVER STATE TO [reader]");
}

#[test]
fn top_and_option_clauses_become_valid_t_sql() {
    let (db, _) = create_default_database();
    (0..9).for_each(|n| db.execute_sql(&build_insert_statement(&db, n)));
    for (top, option) in [("TOP 100 PERCENT", ""), ("TOP (2) WITH TIES", ""), ("TOP 3", "OPTION (RECOMPILE, MAXDOP 1)")]
    {
        let query = format!("query = \"SELECT {top} * FROM {} WHERE id > {{id}} ORDER BY id {option}\"", db.name);
        let fixture = SqlFixture::new(&db, &[&query, ID_SLIDER, "start = beginning"]);
        fixture.run_once();
        fixture.assert_rows_sent(0..9);
    }
    let query = format!("query = \"SELECT TOP 10 PERCENT * FROM {} ORDER BY id\"", db.name);
    let expected_fix = format!("write `SELECT * FROM {}`", db.name);
    SqlFixture::new(&db, &[&query, ID_SLIDER])
        .run_command("check")
        .assert_exit_code(2)
        .assert_output_contains("PERCENT")
        .assert_output_contains(&expected_fix);
}

#[test]
fn full_guarantee_is_reported_only_for_local_tables() {
    let (db, _) = create_mock_database();
    for definition in [
        "SYNONYM $_linked FOR [link].[shop].[dbo].[$]",
        "SYNONYM $_local FOR [dbo].[$]",
        "EXTERNAL TABLE $_external",
        "VIEW $_local_view AS WITH a AS (SELECT * FROM dbo.$_local) SELECT * FROM a CROSS APPLY OPENJSON(note) j",
        "VIEW $_inner AS SELECT * FROM $ UNION ALL SELECT * FROM $_linked",
        "VIEW $_outer AS SELECT * FROM $ a, (SELECT * FROM $_inner) b",
        "VIEW $_openquery AS SELECT * FROM OPENQUERY(link, 'SELECT 1')",
        "VIEW $_hidden WITH ENCRYPTION AS SELECT * FROM $",
    ] {
        db.execute_sql(&format!("CREATE {}", definition.replace('$', &db.name)));
    }
    for (table, expected_warning) in [
        ("$_local_view", None),
        ("legacy.dbo.$", None),
        ("link.shop.dbo.$", Some("link.shop.dbo.$ is on another server")),
        ("OPENQUERY(link, 'SELECT * FROM $')", Some("OPENQUERY reads is on another server")),
        ("$_external", Some("$_external is on another server")),
        ("$_outer", Some("link.shop.dbo.$ is on another server")),
        ("$_openquery", Some("OPENQUERY reads is on another server")),
        ("$_hidden", Some("GRANT VIEW DEFINITION TO [rowcast]")),
    ] {
        let query = format!("query = \"SELECT * FROM {}\"", table.replace('$', &db.name));
        let output = SqlFixture::new(&db, &[&query, ID_SLIDER]).run_command("check").assert_exit_code(0);
        assert_eq!(output.stdout.contains("however late it commits"), expected_warning.is_none(), "{}", output.stdout);
        if let Some(warning) = expected_warning {
            output
                .assert_output_contains(&warning.replace('$', &db.name))
                .assert_output_contains("if it commits within 60 min");
        }
    }
}

#[test]
fn table_without_snapshot_support_is_read_with_weaker_isolation() {
    let (db, _) = create_mock_database();
    let memory_table = format!("{}_memory", db.name);
    db.execute_sql(&format!(
        "CREATE TABLE {memory_table} (id int, n int, note nvarchar(40)) WITH (MEMORY_OPTIMIZED = ON)"
    ));
    db.execute_sql(&format!("INSERT INTO {memory_table} VALUES (1, 1, NULL)"));
    db.execute_sql(&build_insert_statement(&db, 1));
    for table in [format!("legacy.dbo.{}", db.name), format!("link.shop.dbo.{}", db.name), memory_table.clone()] {
        let query = format!("query = \"SELECT * FROM {table}\", start = beginning");
        let fixture = SqlFixture::new(&db, &[&query, ID_SLIDER, "connection.user = snapshot"]);
        fixture.run_once();
        fixture.assert_rows_sent([1]);
    }
    // Only a transaction could roll back this DELETE.
    let query = format!("sliderType = none, query = \"SELECT * FROM {memory_table} DELETE FROM {}\"", db.name);
    SqlFixture::new(&db, &[&query])
        .environment
        .run_once()
        .assert_exit_code(1)
        .assert_output_contains("(error 41368)")
        .assert_output_contains("WITH (SNAPSHOT)");
}

#[test]
fn last_schedule_uses_type_of_compared_column() {
    let (db, _) = create_mock_database();
    let table = format!("{}_times", db.name);
    db.execute_sql(&format!("CREATE TABLE {table} (n int, note nvarchar(9), instant datetime, created datetime)"));
    // The server is at UTC+3, and row `n` is from 09:30 + n hours UTC.
    db.insert_rows(&table, 0..6, |n| {
        format!("{n}, NULL, '2020-05-01T{:02}:30:00', '2020-05-01T{}:30:00'", 9 + n, 12 + n)
    });
    let create_fixture = |condition: &str| {
        let query = format!("query = \"SELECT n, note FROM {table} WHERE {condition}\"");
        SqlFixture::new(
            &db,
            &[&query, "sliderType = lastSchedule, start = \"2020-05-01T10:00:00Z\", connection.user = istanbul"],
        )
    };
    for condition in
        ["instant > {lastSchedule}", "created > {lastSchedule}", "DATEDIFF(minute, {lastSchedule}, instant) > 0"]
    {
        let fixture = create_fixture(condition);
        fixture.run_once();
        fixture.run_once();
        fixture.assert_rows_sent(1..6);
    }
    create_fixture("instant > {lastSchedule} OR created > {lastSchedule}")
        .run_command("check")
        .assert_exit_code(1)
        .assert_output_contains("AT TIME ZONE");
}

#[test]
fn single_statement_transaction_in_azure_is_awaited() {
    let (db, query) = create_mock_database();
    let mut writer = db.open_session();
    writer.execute_sql("BEGIN TRANSACTION");
    writer.execute_sql(&build_insert_statement(&db, 0));
    db.execute_sql(&build_insert_statement(&db, 1));
    let fixture = SqlFixture::new(&db, &[&query, ID_SLIDER, SHORT_LOOKBACK, "connection.user = azure"]);
    let _agent = fixture.environment.start_agent();
    fixture.api.wait_for_events(1);
    let get_note =
        || fixture.environment.get_listener_status()["notes"]["transaction"].as_str().unwrap_or_default().to_owned();
    wait_until("`status` reports the transaction", || get_note().contains("because transaction "));
    writer.execute_sql("COMMIT");
    fixture.wait_for_low_watermark(2);
    fixture.assert_rows_sent(0..2);
}

#[test]
fn certificate_issuer_and_hostname_are_verified() {
    let (db, query) = create_mock_database();
    let (port, certificate) = (db.url.port().unwrap(), std::env::var("ROWCAST_TEST_TDS_CERTIFICATE").unwrap());
    let run_check = |settings: &str| check_url(&db, &query, &format!("Server=tcp:127.0.0.1,{port};{settings}"));
    run_check("Encrypt=True")
        .assert_exit_code(1)
        .assert_output_contains("certificate")
        .assert_output_contains("sslrootcert=FILE");
    run_check(&format!("sslrootcert={certificate};HostNameInCertificate=other.test"))
        .assert_exit_code(1)
        .assert_output_contains("other.test");
    run_check(&format!("sslrootcert={certificate};HostNameInCertificate=sql.test")).assert_exit_code(0);
    run_check("Encrypt=True;TrustServerCertificate=True").assert_exit_code(0);
    run_check("Encrypt=False").assert_exit_code(0);
}

#[test]
fn named_instance_is_resolved_through_sql_server_browser() {
    let (db, query) = create_mock_database();
    // The SQL Server Browser port is fixed, so concurrent test runs on one host wait for each other.
    let mut socket = None;
    wait_until("UDP port 1434 is free", || {
        socket = UdpSocket::bind("127.0.0.1:1434").ok();
        socket.is_some()
    });
    let (socket, port) = (socket.unwrap(), db.url.port().unwrap());
    socket.set_read_timeout(Some(std::time::Duration::from_millis(20))).unwrap();
    let run_check = |instance: &str| {
        std::thread::scope(|scope| {
            let check_thread =
                scope.spawn(|| check_url(&db, &query, &format!("jdbc:sqlserver://127.0.0.1\\{instance}")));
            let mut request = [0; 64];
            while !check_thread.is_finished() {
                let Ok((length, client)) = socket.recv_from(&mut request) else { continue };
                // Like the real service, this mock sends no response for an unknown instance.
                if request[..length].starts_with(b"\x04SALES") {
                    let text =
                        format!("ServerName;DB;InstanceName;SALES;IsClustered;No;Version;16.0.1000.6;tcp;{port};;");
                    socket.send_to(&[&[5, text.len() as u8, 0], text.as_bytes()].concat(), client).unwrap();
                }
            }
            check_thread.join().unwrap()
        })
    };
    run_check("SALES").assert_exit_code(0).assert_output_contains("SQL Server at 127.0.0.1\\SALES");
    run_check("OTHER").assert_exit_code(1).assert_output_contains("start SQL Server Browser");
}

#[test]
fn init_accepts_ado_string_and_omits_password_from_config() {
    let (db, _) = create_default_database();
    db.execute_sql(&build_insert_statement(&db, 7));
    let (url, fixture) = (&db.url, SqlFixture::new(&db, &[]));
    let (host, port, user, password) =
        (url.host_str().unwrap(), url.port().unwrap(), url.username(), decode_password(url));
    let ado_string = format!(
        "Server={host},{port};Database={};User ID={user};Password={password};TrustServerCertificate=yes",
        db.name
    );
    let args = [
        "init",
        "--force",
        "--url",
        &ado_string,
        "--table",
        &db.name,
        "--start",
        "beginning",
        "--target",
        &fixture.api.get_url(),
    ];
    fixture.environment.run_command(&args).assert_exit_code(0);
    let config = fixture.environment.read_file("conf/application.conf");
    assert!(config.contains("sliderColumn = created") && !config.contains(&password), "{config}");
    fixture.run_once();
    assert_eq!(fixture.api.get_event_values("/data/n"), ["7"]);
}
