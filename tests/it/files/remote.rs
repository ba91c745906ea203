//! Remote directories: server verification, authentication and connection failures.

use super::fault_proxy::FaultProxy;
use super::fixtures::{DirectoryFixture, DirectoryKind, build_config, create_listener_environment};
use super::*;
use crate::support::environment::CommandOutput;
use crate::support::rows::assert_ids_delivered_once;

const SERVER_KINDS: [DirectoryKind; 3] = [DirectoryKind::Sftp, DirectoryKind::Ftp, DirectoryKind::Ftps];

fn run_check(uri: &str) -> CommandOutput {
    let (environment, _api) = create_listener_environment(uri, "");
    let home_directory = environment.get_root().to_str().unwrap().to_owned();
    environment.with_env("HOME", &home_directory).run_command(&["check"])
}

/// Returns the `fingerprint=` URI option suggested by the error in `check_output`.
fn extract_fingerprint(check_output: &CommandOutput) -> String {
    let output_text = check_output.get_combined_output();
    output_text[output_text.find("fingerprint=").unwrap()..].split('`').next().unwrap().to_owned()
}

#[test]
fn untrusted_server_is_rejected_with_suggested_fingerprint() {
    for (kind, expected_message) in
        [(DirectoryKind::Sftp, "is not known"), (DirectoryKind::Ftps, "server's certificate is not trusted")]
    {
        let fixture = DirectoryFixture::new(kind);
        let build_uri = |trust_options: &str| {
            fixture.build_uri_without_credentials(&format!(
                "password={}&{trust_options}",
                fixture.read_server_setting("password")
            ))
        };
        let fingerprint = extract_fingerprint(
            &run_check(&build_uri("")).assert_exit_code(1).assert_output_contains(expected_message),
        );
        run_check(&build_uri(&fingerprint)).assert_exit_code(0);
        run_check(&build_uri(&fingerprint.replace("SHA256:", "SHA256:0")))
            .assert_exit_code(1)
            .assert_output_contains("may be another server");
    }
}

#[test]
fn certificate_must_match_host_name() {
    let uri = DirectoryFixture::new(DirectoryKind::Ftps).build_uri("").replace("127.0.0.1", "localhost");
    run_check(&uri).assert_exit_code(1).assert_output_contains("not valid for name");
}

#[test]
fn changed_or_revoked_host_key_is_rejected_unless_checking_is_disabled() {
    let fixture = DirectoryFixture::new(DirectoryKind::Sftp);
    let build_uri = |trust_options: &str| {
        fixture.build_uri_without_credentials(&format!(
            "password={}&{trust_options}",
            fixture.read_server_setting("password")
        ))
    };
    let build_known_hosts_uri =
        |lines: String| build_uri(&format!("knownHostsFile={}", fixture.write_file(".known", lines).display()));
    run_check(&build_known_hosts_uri(format!(
        "[127.0.0.1]:{} {}\n",
        fixture.get_port(),
        fixture.read_server_setting("key.pub")
    )))
    .assert_exit_code(1)
    .assert_output_contains("may be another");
    run_check(&build_known_hosts_uri(format!("{0}\n@revoked {0}\n", fixture.read_server_setting("known_hosts"))))
        .assert_exit_code(1)
        .assert_output_contains("is revoked");
    run_check(&build_uri("knownHostsFile=missing")).assert_exit_code(1).assert_output_contains("cannot read");
    run_check(&build_uri("strictHostKeyChecking=no"))
        .assert_exit_code(0)
        .assert_output_contains("the server's identity is not checked");
}

#[test]
fn private_keys_authenticate_with_and_without_passphrase() {
    let fixture = DirectoryFixture::new(DirectoryKind::Sftp);
    let server_directory = fixture.server_directory.display();
    let build_uri = |key: &str| {
        fixture.build_uri_without_credentials(&format!(
            "knownHostsFile={server_directory}/known_hosts&privateKeyFile={server_directory}/{key}"
        ))
    };
    run_check(&build_uri("key")).assert_exit_code(0);
    run_check(&build_uri("locked_key&privateKeyPassphrase=open%20sesame")).assert_exit_code(0);
    run_check(&build_uri("locked_key")).assert_exit_code(1).assert_output_contains("privateKeyPassphrase");
    run_check(&build_uri("host_ed25519")).assert_exit_code(1).assert_output_contains("the login was refused");
}

#[test]
fn wrong_password_or_directory_is_reported_without_printing_password() {
    for fixture in SERVER_KINDS.map(DirectoryFixture::new) {
        let (environment, _api) = create_listener_environment(
            &fixture.build_uri("").replace(&fixture.read_server_setting("password"), "x&y+z"),
            "",
        );
        let all_output = environment.run_once().assert_exit_code(1).get_combined_output()
            + &environment.read_log()
            + &environment.run_command(&["status"]).get_combined_output();
        assert!(all_output.contains("the login was refused") && !all_output.contains("x&y"), "{all_output}");
        run_check(&fixture.build_uri("").replace('?', "/typo?"))
            .assert_exit_code(1)
            .assert_output_contains("typo does not exist");
    }
}

#[test]
fn invalid_uri_is_reported_as_configuration_error() {
    for (uri, expected_message) in [
        ("sftp://127.0.0.1/in?inclde=a", "did you mean `include`?"),
        ("file:in?fileExist=Append", "the option \"fileExist\" is unknown"),
        ("file:in?noop=true&delete=true", "keep one of them"),
        ("ftp://127.0.0.1/in?delay=soon", "the option delay: \"soon\" is not valid"),
        ("http://127.0.0.1/in", "does not begin with file:"),
    ] {
        create_listener_environment(uri, "")
            .0
            .run_command(&["check", "--offline"])
            .assert_exit_code(2)
            .assert_output_contains(expected_message);
    }
}

#[test]
fn aborted_or_stalled_download_is_retried_without_partial_delivery() {
    let run_scenario = |fixture: DirectoryFixture| {
        let proxy = FaultProxy::start_proxy(&fixture, 2);
        let (environment, api) = create_listener_environment("file:in", "");
        let configure_source = |proxy: &FaultProxy, options: &str| {
            environment.write_config(&build_config(
                &proxy.build_uri(&fixture, options),
                &api,
                "target.batch.size = 500",
            ));
        };
        configure_source(&proxy, "move=done");
        fixture.write_file("a.csv", build_user_csv(0..15_000, 50));
        environment.run_once().assert_exit_code(0);
        assert_eq!(proxy.get_remaining_fault_count(), 0);
        assert!(environment.read_log().contains("cannot download"));
        assert_ids_delivered_once(&api, 0..15_000);

        fixture.write_file("b.csv", build_user_csv(15_000..30_000, 50));
        proxy.stall_connections(2);
        configure_source(&proxy, "move=done&timeout=1h");
        let agent = environment.start_agent();
        wait_until("the download stalls", || proxy.get_remaining_fault_count() == 1);
        let start_time = std::time::Instant::now();
        agent.stop_process();
        assert!(start_time.elapsed() < Duration::from_secs(25), "the shutdown waited for the server");
        configure_source(&proxy, "move=done&timeout=5s");
        environment.run_once().assert_exit_code(0);
        assert!(environment.read_log().contains("no response for 5 s"));
        assert_ids_delivered_once(&api, 0..30_000);
        assert_eq!(list_file_names(fixture.resolve_path("done")), ["a.csv", "b.csv"]);
    };
    std::thread::scope(|scope| {
        SERVER_KINDS.into_iter().for_each(|kind| _ = scope.spawn(move || run_scenario(DirectoryFixture::new(kind))))
    });
}
