//! The passwords in posted URIs are encrypted in the state.

use std::path::Path;

use super::*;
use crate::shared_state::cluster::StateDatabase;
use crate::support::fixture::list_files;
use crate::support::ftp_login::FtpLoginRecorder;

pub const FTP_PASSWORD: &str = "ftp-password-of-the-partner";
const FIRST_KEY: &str = "first-encryption-key";

pub fn contains_text(directory: &Path, text: &str) -> bool {
    let has_text = |path| memchr::memmem::find(&std::fs::read(path).unwrap_or_default(), text.as_bytes()).is_some();
    list_files(directory).iter().any(has_text)
}

pub fn count_plaintext_rows(database: &StateDatabase) -> String {
    let condition = format!("position('{FTP_PASSWORD}'::bytea IN value) > 0");
    database.execute_sql(&format!("SELECT count(*) FROM {}.entries WHERE {condition}", database.schema))
}

/// Asserts that a new process can decrypt the password.
#[track_caller]
fn assert_ftp_login_after_restart(environment: &TestEnvironment, ftp: &FtpLoginRecorder) {
    ftp.take_passwords();
    let agent = environment.start_agent();
    ftp.assert_login_password(FTP_PASSWORD);
    agent.stop_process();
}

#[test]
fn default_settings_store_neither_password_nor_key_in_state() {
    let (unomi, ftp) = (Unomi::start_mock(), FtpLoginRecorder::start_server());
    let (environment, agent, client) = start_router(&unomi, &ftp.build_hosts_setting());
    client.save_config(IMPORTS_PATH, &build_import("a", Some(&ftp.build_uri(FTP_PASSWORD))));
    let destination = format!("ftp://partner:{FTP_PASSWORD}@{}/out?fileName=a.csv", ftp.address);
    client.save_config(EXPORTS_PATH, &with_field(build_export("b", "any", Some(&destination)), "active", false));
    ftp.assert_login_password(FTP_PASSWORD);
    agent.stop_process();
    assert!(contains_text(&environment.resolve_path("state"), "partner@"));
    assert!(
        !contains_text(&environment.resolve_path("state"), FTP_PASSWORD)
            && !contains_text(&environment.resolve_path("state"), PASSWORD)
    );
    assert_ftp_login_after_restart(&environment, &ftp);
}

#[test]
fn missing_or_wrong_key_is_reported_without_data_loss() {
    let (unomi, ftp) = (Unomi::start_mock(), FtpLoginRecorder::start_server());
    let build_keyed_config = |keys: &str| build_config(&unomi, &(ftp.build_hosts_setting() + keys));
    let environment = TestEnvironment::new(&build_keyed_config(&format!("encryptionKey = {FIRST_KEY}")));
    let (agent, client) = RouterClient::start_agent(&environment);
    client.save_config(IMPORTS_PATH, &build_import("a", Some(&ftp.build_uri(FTP_PASSWORD))));
    ftp.assert_login_password(FTP_PASSWORD);
    agent.stop_process();
    ftp.take_passwords();

    for keys in ["", "encryptionKey = second-encryption-key"] {
        environment.write_config(&build_keyed_config(keys));
        environment
            .run_command(&["check"])
            .assert_exit_code(1)
            .assert_output_contains("import:a")
            .assert_output_contains("router.previousEncryptionKey");
        let (agent, client) = RouterClient::start_agent(&environment);
        environment.wait_for_log("cannot be decrypted");
        wait_until("the status is ERRORS", || client.get_config(IMPORTS_PATH, "a")["status"] == "ERRORS");
        assert_response_contains(
            client.post_config(IMPORTS_PATH, &client.get_config(IMPORTS_PATH, "a")),
            400,
            "cannot be decrypted",
        );
        client.save_config(IMPORTS_PATH, &build_import("without-password", None));
        agent.stop_process();
        assert!(ftp.take_passwords().is_empty());
    }
    let rotation = format!("encryptionKey = second-encryption-key\n previousEncryptionKey = {FIRST_KEY}");
    for keys in [&rotation, "encryptionKey = second-encryption-key"] {
        environment.write_config(&build_keyed_config(keys));
        assert_ftp_login_after_restart(&environment, &ftp);
    }
}

#[test]
fn reload_with_new_router_password_reencrypts_passwords() {
    let (unomi, ftp) = (Unomi::start_mock(), FtpLoginRecorder::start_server());
    let (environment, agent, client) = start_router(&unomi, &ftp.build_hosts_setting());
    client.save_config(IMPORTS_PATH, &build_import("a", Some(&ftp.build_uri(FTP_PASSWORD))));
    environment
        .write_config(&build_config(&unomi, &ftp.build_hosts_setting()).replace(PASSWORD, "the-rotated-password"));
    agent.send_signal(rustix::process::Signal::HUP);
    wait_until("the old password is rejected", || client.send_resource_request("GET", IMPORTS_PATH, "a").status == 401);
    agent.stop_process();
    assert_ftp_login_after_restart(&environment, &ftp);
}

#[test]
fn all_agents_on_shared_state_decrypt_with_default_settings() {
    let (unomi, ftp, database) = (Unomi::start_mock(), FtpLoginRecorder::start_server(), StateDatabase::new());
    let settings = build_config(&unomi, &(ftp.build_hosts_setting() + "uploadPath = uploads"));
    let [first_environment, second_environment] = ["a", "b"].map(|name| database.create_node(name, &settings));
    let (agent, client) = RouterClient::start_agent(&first_environment);
    client.save_config(IMPORTS_PATH, &build_import("a", Some(&ftp.build_uri(FTP_PASSWORD))));
    agent.stop_process();
    assert_eq!(count_plaintext_rows(&database), "0");
    assert_ftp_login_after_restart(&second_environment, &ftp);
}
