//! Compatibility with the configurations, passwords, history and profile ids stored by each state format.

use std::fs;

use super::encryption::{FTP_PASSWORD, contains_text, count_plaintext_rows};
use super::*;
use crate::shared_state::cluster::StateDatabase;
use crate::support::fixture;
use crate::support::ftp_login::FtpLoginRecorder;

const FIXTURE_SUFFIX: &str = "-router";
const DELETED_PASSWORD: &str = "password-of-a-deleted-configuration";

fn configure_router(environment: &TestEnvironment, unomi: &Unomi, ftp: &FtpLoginRecorder, state_block: &str) {
    environment
        .write_config(&(build_config(unomi, &(ftp.build_hosts_setting() + "uploadPath = uploads")) + state_block));
}

/// Profile ids derive from the email address, so its domain must be the same in every run.
fn start_unomi() -> Unomi {
    let mut unomi = Unomi::start_mock();
    unomi.domain = "example.com".into();
    unomi
}

fn start_recorded_ftp(environment: &TestEnvironment) -> FtpLoginRecorder {
    FtpLoginRecorder::start_server_at(environment.read_file("ftp-address").parse().unwrap())
}

fn create_state(environment: &TestEnvironment) {
    let (unomi, ftp) = (start_unomi(), FtpLoginRecorder::start_server());
    unomi.register_property_type("age", "integer", false);
    configure_router(environment, &unomi, &ftp, "");
    let (agent, client) = RouterClient::start_agent(environment);
    let deleted_config = build_import("deleted", Some(&ftp.build_uri(DELETED_PASSWORD)));
    client.save_config(IMPORTS_PATH, &with_field(deleted_config, "active", false));
    client.send_resource_request("DELETE", IMPORTS_PATH, "deleted").assert_status(204);
    client.save_config(IMPORTS_PATH, &build_import("remote", Some(&ftp.build_uri(FTP_PASSWORD))));
    // With `noop`, only the stored state prevents the file from being imported again.
    client.save_config(IMPORTS_PATH, &build_import("local", Some("file:files?delay=50&noop=true")));
    environment.write_file("files/1.csv", "ann@example.com,1\nbob@example.com,many\n");
    let executions = client.wait_for_executions(1, IMPORTS_PATH, "local")["executions"].clone();
    assert_eq!(extract_row_counts(&executions[0]), [2, 1, 1]);
    agent.stop_process();
    environment.write_file(
        "expected.json",
        json!({ "executions": executions, "profile": unomi.list_profiles()[0] }).to_string(),
    );
    environment.write_file("ftp-address", ftp.address.to_string());
}

#[track_caller]
fn assert_resumes(environment: &TestEnvironment, state_block: &str) {
    let (unomi, ftp) = (start_unomi(), start_recorded_ftp(environment));
    let expected: Value = serde_json::from_str(&environment.read_file("expected.json")).unwrap();
    configure_router(environment, &unomi, &ftp, state_block);
    let (agent, client) = RouterClient::start_agent(environment);
    ftp.assert_login_password(FTP_PASSWORD);
    environment.write_file("files/2.csv", "ann@example.com,2\n");
    let executions = client.wait_for_executions(2, IMPORTS_PATH, "local")["executions"].clone();
    assert_eq!((&executions[0], extract_row_counts(&executions[1])), (&expected["executions"][0], [1, 1, 0]));
    let profile_ids: Vec<Value> = unomi.list_profiles().iter().map(|profile| profile["itemId"].clone()).collect();
    assert_eq!(profile_ids, [expected["profile"]["itemId"].clone()]);
    for password in [FTP_PASSWORD, DELETED_PASSWORD] {
        assert!(!contains_text(&environment.resolve_path("state"), password), "the state contains {password}");
    }
    agent.stop_process();
    assert_eq!(environment.list_dead_letters().len(), 1);
}

#[test]
fn router_resumes_from_every_format() {
    let members = ["state", "files", "expected.json", "ftp-address"];
    fixture::test_every_format(FIXTURE_SUFFIX, &members, create_state, |environment| assert_resumes(environment, ""));
}

#[test]
fn state_move_from_format_1_leaves_no_plaintext_in_either_store() {
    let (environment, database) = (fixture::extract_fixture(1, FIXTURE_SUFFIX), StateDatabase::new());
    assert!(
        [FTP_PASSWORD, DELETED_PASSWORD]
            .iter()
            .all(|password| contains_text(&environment.resolve_path("state"), password))
    );
    configure_router(
        &environment,
        &Unomi::start_mock(),
        &start_recorded_ftp(&environment),
        &database.build_state_block("a"),
    );
    environment.run_command(&["state", "move", "postgres"]).assert_exit_code(0);
    assert_eq!(count_plaintext_rows(&database), "0");
    assert_resumes(&environment, &database.build_state_block("a"));
}

#[test]
fn plaintext_in_format_1_shared_state_is_encrypted() {
    let (environment, database) = (fixture::extract_fixture(1, FIXTURE_SUFFIX), StateDatabase::new());
    // Without a `router` block there is no key, so the move copies the format 1 entries unchanged.
    environment.write_config(&database.build_state_block("a"));
    environment.run_command(&["state", "move", "postgres"]).assert_exit_code(0);
    fs::remove_dir_all(environment.resolve_path("state")).unwrap();
    database.execute_sql(&format!("UPDATE {}.store SET format = 1", database.schema));
    assert_eq!(count_plaintext_rows(&database), "1");
    assert_resumes(&environment, &database.build_state_block("a"));
    assert_eq!(count_plaintext_rows(&database), "0");
}
