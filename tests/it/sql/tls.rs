//! Tests TLS connections to real servers, with certificates from a private CA.

use std::fs;
use std::os::unix::fs::{MetadataExt, PermissionsExt, chown};
use std::path::Path;

use super::SqlFixture;
use crate::support::database::{Database, Engine};
use crate::support::dedicated_server::DedicatedServer;
use crate::support::environment::CommandOutput;
use crate::support::tls::CertificateAuthority;

/// Returns one row, whose `note` column is true if the connection is encrypted.
const QUERY: &str = "query = \"SELECT 1 AS n, ssl AS note FROM pg_stat_ssl WHERE pid = pg_backend_pid()\"
                     sliderType = none";

#[test]
fn postgres_tls_verification_follows_url_parameters() {
    let (server, url) = DedicatedServer::start_server("postgres.sh", &[]);
    let (db, authority) = (Database::from_server(Engine::Postgres, url), CertificateAuthority::new());
    let create_fixture = |host: &str, parameters: &str| {
        let url = format!("jdbc:postgresql://{host}:{}/{}?{parameters}", db.url.port().unwrap(), db.name);
        let fixture = SqlFixture::new(&db, &[QUERY, &format!("connection.url = \"{url}\"")]);
        let (certificate, key) = authority.issue_certificate("postgres");
        fixture.environment.write_file("ca.pem", authority.to_pem());
        fixture.environment.write_file("other.pem", CertificateAuthority::new().to_pem());
        fixture.environment.write_file("client.pem", certificate.pem());
        fixture.environment.write_file("client.key", key.serialize_pem());
        fixture
    };
    let is_encrypted = |host, parameters| {
        let fixture = create_fixture(host, parameters);
        fixture.run_once();
        fixture.api.get_event_values("/data/note") == ["true"]
    };
    let assert_connection_fails = |host, parameters, cause| {
        let output = create_fixture(host, parameters).run_command("preview").assert_output_contains(cause);
        assert!(!output.stdout.contains("signup"), "{parameters}");
    };
    assert!(!is_encrypted("localhost", ""));
    assert_connection_fails("localhost", "sslmode=require", "does not support TLS");
    assert_connection_fails("localhost", "sslrootcert=ca.pem", "does not support TLS");

    let data_directory = server.1.path().join("server/data");
    let install_file = |name: &str, text: String| {
        fs::write(data_directory.join(name), text).unwrap();
        fs::set_permissions(data_directory.join(name), fs::Permissions::from_mode(0o600)).unwrap();
        chown(data_directory.join(name), Some(data_directory.metadata().unwrap().uid()), None).unwrap();
    };
    let restart_server = || ["stop", "start"].map(|action| server.control_server(action).assert_exit_code(0));
    let (certificate, key) = authority.issue_certificate("localhost");
    install_file("server.crt", certificate.pem());
    install_file("server.key", key.serialize_pem());
    install_file("clients.crt", authority.to_pem());
    install_file("postgresql.auto.conf", "ssl = on\nssl_ca_file = 'clients.crt'\n".into());
    restart_server();
    assert!(!is_encrypted("localhost", "sslmode=disable"));
    for (host, parameters) in [
        ("localhost", ""),
        ("localhost", "sslmode=require"),
        ("localhost", "sslrootcert=ca.pem"),
        ("localhost", "sslmode=verify-full&sslrootcert=ca.pem"),
        ("127.0.0.1", "sslmode=verify-ca&sslrootcert=ca.pem"),
    ] {
        assert!(is_encrypted(host, parameters), "{parameters}");
    }
    for (host, parameters, cause) in [
        ("localhost", "ssl=true", "sslrootcert=FILE"),
        ("localhost", "sslmode=verify-full", "sslrootcert=FILE"),
        ("localhost", "sslmode=verify-ca&sslrootcert=other.pem", "invalid peer certificate"),
        ("localhost", "sslmode=require&sslrootcert=other.pem", "invalid peer certificate"),
        ("127.0.0.1", "sslrootcert=ca.pem", "not valid for name"),
        ("localhost", "sslrootcert=missing.pem", "missing.pem, which cannot be read"),
    ] {
        assert_connection_fails(host, parameters, cause);
    }

    let client_certificate_rule = format!("hostssl {} all 127.0.0.1/32 password clientcert=verify-ca", db.name);
    install_file("pg_hba.conf", format!("{client_certificate_rule}\nhost all all 127.0.0.1/32 password\n"));
    restart_server();
    assert_connection_fails("localhost", "sslrootcert=ca.pem", "requires a valid client certificate");
    assert!(is_encrypted("localhost", "sslrootcert=ca.pem&sslcert=client.pem&sslkey=client.key"));
}

/// The server certificate is issued by `system_authority` for `localhost`. `url_key` is the setting for the URL.
fn assert_only_configured_authority_is_trusted(
    database: &Database,
    system_authority: &CertificateAuthority,
    url_key: &str,
) {
    let check_url = |host: &str, parameters: &str| {
        let url = format!("{url_key} = \"{}?{parameters}\"", database.url.as_str().replace("127.0.0.1", host));
        let fixture = SqlFixture::new(database, &["sliderType = none, query = \"SELECT 1 AS n, 1 AS note\"", &url]);
        fixture.environment.write_file("private.pem", CertificateAuthority::new().to_pem());
        let system_roots = fixture.environment.write_file("system.pem", system_authority.to_pem());
        CommandOutput::from_command(fixture.environment.build_command(&["check"]).env("SSL_CERT_FILE", system_roots))
    };
    check_url("localhost", "sslmode=verify-full").assert_exit_code(0);
    check_url("localhost", "verifyServerCertificate=true").assert_exit_code(0);
    check_url("127.0.0.1", "sslmode=verify-ca&sslrootcert=system.pem").assert_exit_code(0);
    check_url("127.0.0.1", "verifyServerCertificate=true")
        .assert_exit_code(1)
        .assert_output_contains("not valid for name");
    for parameters in [
        "sslmode=verify-ca&sslrootcert=private.pem",
        "sslmode=verify-ca&sslrootcert=private.pem&timezone=UTC",
        "ssl-mode=VERIFY_IDENTITY&ssl-ca=private.pem",
        "sslMode=REQUIRED&serverSslCert=private.pem",
    ] {
        check_url("localhost", parameters)
            .assert_exit_code(1)
            .assert_output_contains("invalid peer certificate")
            .assert_output_contains("sslrootcert");
    }
}

/// Starts a server with a certificate for `localhost`. `enable_tls` receives the directory of the certificate and key.
fn start_tls_server(
    script: &'static str,
    engine: Engine,
    authority: &CertificateAuthority,
    enable_tls: fn(&Path),
) -> (DedicatedServer, Database) {
    let (server, url) = DedicatedServer::start_server(script, &[]);
    server.control_server("stop").assert_exit_code(0);
    let (data_directory, (certificate, key)) =
        (server.1.path().join("server/data"), authority.issue_certificate("localhost"));
    for (name, pem) in [("server.crt", certificate.pem()), ("server.key", key.serialize_pem())] {
        let path = data_directory.join(name);
        fs::write(&path, pem).unwrap();
        fs::set_permissions(&path, fs::Permissions::from_mode(0o600)).unwrap();
        chown(&path, Some(data_directory.metadata().unwrap().uid()), None).unwrap();
    }
    enable_tls(&data_directory);
    server.control_server("start").assert_exit_code(0);
    (server, Database::from_server(engine, url))
}

#[test]
fn postgres_source_and_state_store_trust_only_configured_authority() {
    let authority = CertificateAuthority::new();
    let enable_tls = |directory: &Path| fs::write(directory.join("postgresql.auto.conf"), "ssl = on\n").unwrap();
    let (_server, database) = start_tls_server("postgres.sh", Engine::Postgres, &authority, enable_tls);
    assert_only_configured_authority_is_trusted(&database, &authority, "connection.url");
    assert_only_configured_authority_is_trusted(&database, &authority, "state.url");
}

#[test]
fn mariadb_source_trusts_only_configured_authority() {
    let authority = CertificateAuthority::new();
    let (_server, database) = start_tls_server("mariadb.sh", Engine::MariaDb, &authority, |_| {});
    assert_only_configured_authority_is_trusted(&database, &authority, "connection.url");
}
