//! Tests that each URL parameter is applied, rejected or ignored by design, and that error codes select the hints.

use super::{ALL_ROWS_QUERY, ID_SLIDER, SqlFixture, create_table, insert_rows_at};
use crate::support::database::{Database, Engine};
use crate::support::dedicated_server::DedicatedServer;
use crate::support::environment::CommandOutput;
use crate::{test_engines, test_mysql_variants};

test_mysql_variants!(mysql_parameters_are_applied);
test_engines!(hint_is_selected_by_error_code: postgres Engine::Postgres, mariadb Engine::MariaDb, mysql Engine::MySql);

fn preview_expression(database: &Database, parameters: &str, expression: &str) -> CommandOutput {
    let query = format!("sliderType = none, query = \"SELECT 1 AS n, {expression} AS note\"");
    SqlFixture::new(database, &[&query, &format!("connection.url = \"{}?{parameters}\"", database.url)])
        .run_command("preview")
}

#[track_caller]
fn assert_expression_value(database: &Database, parameters: &str, expression: &str, expected: &str) {
    let events = preview_expression(database, parameters, expression).assert_exit_code(0).parse_json_lines();
    assert_eq!(events[0]["data"]["note"], expected, "{parameters}");
}

#[test]
fn postgres_parameters_are_applied() {
    let database = Database::new(Engine::Postgres);
    database.execute_sql(
        "CREATE SCHEMA tenant; CREATE VIEW tenant.origin AS SELECT 'tenant'; CREATE VIEW origin AS SELECT 'public'",
    );
    for (parameters, expression, expected) in [
        ("prepareThreshold=0&tcpKeepAlive=true&channel_binding=prefer&gssencmode=disable", "(TABLE origin)", "public"),
        ("search_path=absent,tenant", "(TABLE origin)", "tenant"),
        ("currentSchema=tenant", "(TABLE origin)", "tenant"),
        ("options=-csearch_path%3Dabsent,%5C%20tenant%20--work-mem%3D5MB", "(TABLE origin)", "tenant"),
        ("options=-c%20DateStyle%3DGerman", "date '01/02/2026'", "2026-02-01"),
        ("options=-c%20TimeZone%3DAsia/Tokyo", "to_timestamp(0)", "1970-01-01T09:00:00+09:00"),
        ("ApplicationName=shop&target_session_attrs=read-write", "current_setting('application_name')", "shop"),
        ("host=absent.invalid&hostaddr=127.0.0.1", "1", "1"),
    ] {
        assert_expression_value(&database, parameters, expression, expected);
    }
    preview_expression(&database, "timezone=Nowhere", "1")
        .assert_exit_code(1)
        .assert_output_contains("parameters in `connection.url`");
    preview_expression(&database, "target_session_attrs=standby", "1")
        .assert_exit_code(1)
        .assert_output_contains("target_session_attrs");
}

#[test]
fn postgres_default_time_zone_is_found_without_privileges() {
    let (server, url) = DedicatedServer::start_server("postgres.sh", &[]);
    let database = Database::from_server(Engine::Postgres, url);
    database.execute_sql("CREATE USER reader PASSWORD 'only reads' CONNECTION LIMIT 1");
    database.execute_sql("ALTER SYSTEM SET timezone = 'America/New_York'");
    database.execute_sql("ALTER SYSTEM SET log_timezone = 'Asia/Tokyo'");
    for action in ["stop", "start"] {
        server.control_server(action).assert_exit_code(0);
    }
    let query = "sliderType = none, query = \"SELECT 1 AS n, to_timestamp(0) AS note\"";
    let fixture = SqlFixture::new(&database, &[query, "connection { user = reader, password = \"only reads\" }"]);
    assert_eq!(
        fixture.run_command("preview").assert_exit_code(0).parse_json_lines()[0]["data"]["note"],
        "1969-12-31T19:00:00-05:00"
    );
}

fn mysql_parameters_are_applied(database: &Database) {
    for (parameters, expression, expected) in [
        ("useUnicode=true&characterEncoding=utf8&autoReconnect=true&zeroDateTimeBehavior=convertToNull", "'é'", "é"),
        ("serverTimezone=Asia/Tokyo", "CONCAT(@@time_zone = @@global.time_zone)", "1"),
        ("connectionTimeZone=%2B09:00&forceConnectionTimeZoneToSession=true", "@@time_zone", "+09:00"),
        ("sessionVariables=sql_mode='ANSI_QUOTES,PIPES_AS_CONCAT',@tenant='a;b'", "'a' || 'c'", "ac"),
        ("connectionCollation=utf8mb4_bin", "CONCAT('a' = 'A')", "0"),
    ] {
        assert_expression_value(database, parameters, expression, expected);
    }
    preview_expression(database, "sessionVariables=absent=1", "1")
        .assert_exit_code(1)
        .assert_output_contains("parameters in `connection.url`");
}

#[test]
fn sqlite_parameters_are_applied() {
    let database = Database::new(Engine::Sqlite);
    database.execute_sql("CREATE TABLE t (id)");
    assert_expression_value(&database, "mode=ro&journal_mode=WAL&busy_timeout=100", "'a' LIKE 'A'", "1");
    assert_expression_value(&database, "case_sensitive_like=true", "'a' LIKE 'A'", "0");
}

#[test]
fn unsupported_parameters_are_rejected_by_name() {
    let database = Database::new(Engine::Sqlite);
    let check_url = |url: &str| {
        SqlFixture::new(&database, &[ALL_ROWS_QUERY, ID_SLIDER, &format!("connection.url = \"{url}\"")])
            .run_command("check")
    };
    for (url, expected_message) in [
        ("postgres://127.0.0.1:1/shop?channel_binding=require", "channel_binding=require"),
        ("jdbc:postgresql://127.0.0.1:1/shop?requireAuth=scram-sha-256", "requireAuth"),
        ("postgres://127.0.0.1:1/shop?gssencmode=require", "gssencmode"),
        ("postgres://127.0.0.1:1/shop?ssl_min_protocol_version=TLSv1.3", "ssl_min_protocol_version"),
        ("postgres://127.0.0.1:1/shop?sslfactory=com.example.PinningFactory", "sslfactory"),
        ("postgres://127.0.0.1:1/shop?sslcert=/dev/null", "sslkey"),
        ("postgres://127.0.0.1:1/shop?service=shop", "`service`"),
        ("postgres://127.0.0.1:1/shop?sslmod=require", "rename it to `sslmode`"),
        ("postgres://127.0.0.1:1/shop?tinyInt1isBit=false", "`tinyInt1isBit`"),
        ("jdbc:mysql://127.0.0.1:1/shop?useSSL=false&verifyServerCertificate=true", "disables TLS"),
        ("jdbc:mysql://127.0.0.1:1/shop?serverRSAPublicKeyFile=key.pem", "serverRSAPublicKeyFile"),
        ("jdbc:mysql://127.0.0.1:1/shop?maxRows=10", "maxRows"),
        ("jdbc:sqlite:shop.db?immutable=1", "immutable"),
        ("jdbc:sqlite:shop.db?cipher=sqlcipher", "cipher"),
    ] {
        check_url(url).assert_exit_code(2).assert_output_contains(expected_message);
    }
    let output = check_url("postgres://127.0.0.1:1/shop?password=first&second-half")
        .assert_exit_code(2)
        .assert_output_contains("after the password");
    assert!(!output.get_combined_output().contains("second-half"));
}

fn hint_is_selected_by_error_code(database: &Database) {
    create_table(database, "$STAMP");
    insert_rows_at(database, 0..2, "NULL");
    for (expression, expected_hint) in
        [("(SELECT n FROM t)", "or the row that it fails on"), ("certificate_PROCESS", "correct `query`")]
    {
        let output =
            preview_expression(database, "", expression).assert_exit_code(1).assert_output_contains(expected_hint);
        assert!(
            !output.get_combined_output().contains("grant") && !output.get_combined_output().contains("sslrootcert"),
            "{}",
            output.get_combined_output()
        );
    }
    let (name, is_postgres) = (&database.name, database.engine == Engine::Postgres);
    database.execute_sql(&match is_postgres {
        true => format!("CREATE USER {name} PASSWORD 'only reads'"),
        false => format!("CREATE USER {name} IDENTIFIED BY 'only reads'; GRANT INSERT ON t TO {name}"),
    });
    let login = format!("connection {{ user = {name}, password = \"only reads\" }}");
    SqlFixture::new(database, &[ALL_ROWS_QUERY, ID_SLIDER, &login])
        .run_command("preview")
        .assert_exit_code(1)
        .assert_output_contains("grant the user SELECT");
    database.execute_sql(&format!("DROP USER {name}"));
}
