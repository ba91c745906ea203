//! The state directory: exclusive ownership, and no implicit reset of positions.

use std::fs;
use std::os::unix::fs::PermissionsExt;

use rustix::process::{Pid, Resource, Rlimit, prlimit};

use crate::support::api::{MockApi, MockResponse};
use crate::support::environment::{ChildProcess, TestEnvironment};
use crate::support::rows::{self, accept_ids_below, assert_ids_delivered_once};
use crate::support::wait_until;

/// Returns an environment whose agent was stopped after delivering 1,000 of 2,000 rows.
fn create_half_delivered_environment(api: &MockApi) -> TestEnvironment {
    accept_ids_below(api, 1000);
    let environment = rows::create_rows_environment(&api.build_target_block("batch.size = 100"), 2000, 1);
    let agent = environment.start_agent();
    api.wait_for_events(1000);
    agent.stop_process();
    api.set_handler(|_| MockResponse::new_ok());
    environment
}

#[test]
fn second_agent_on_same_state_directory_fails_to_start() {
    let api = MockApi::new();
    let environment = rows::create_rows_environment(&api.build_target_block(""), 10, 10);
    let agent = environment.start_agent();
    environment.run_command(&["run"]).assert_exit_code(1).assert_output_contains(&format!("(pid {})", agent.0.id()));
    api.wait_for_events(10);
    agent.stop_process();
    assert_ids_delivered_once(&api, 0..10);
}

#[test]
fn corrupt_state_is_rejected() {
    let corruptions: [fn(&TestEnvironment); 4] = [
        |environment| fs::remove_dir_all(environment.resolve_path("state/sled")).unwrap(),
        |environment| _ = environment.write_file("state/sled/db", ""),
        |environment| _ = environment.write_file("state/sled/db", vec![0x5a; 600_000]),
        |environment| _ = environment.write_file("state/version", "?"),
    ];
    for corrupt_state in corruptions {
        let api = MockApi::new();
        let environment = create_half_delivered_environment(&api);
        corrupt_state(&environment);
        for _ in 0..2 {
            environment.run_once().assert_exit_code(1).assert_output_contains("the stored state is corrupt");
        }
        assert_eq!(api.get_event_count(), 1000);
    }
}

#[test]
fn state_with_newer_format_is_rejected_and_unmodified() {
    let api = MockApi::new();
    let environment = create_half_delivered_environment(&api);
    let version = environment.read_file("state/version");
    environment.write_file(
        "state/version",
        version.replace(&format!("format {}", rowcast::state::FORMAT_VERSION), "format 9"),
    );
    environment.run_once().assert_exit_code(1).assert_output_contains("use the newer rowcast");
    environment.write_file("state/version", version);
    environment.run_once().assert_exit_code(0);
    assert_ids_delivered_once(&api, 0..2000);
}

#[test]
fn state_files_are_accessible_only_to_owner() {
    let api = MockApi::new();
    let environment = rows::create_rows_environment(&api.build_target_block(""), 1, 1);
    fs::create_dir(environment.resolve_path("state")).unwrap();
    environment.run_once().assert_exit_code(0);
    for entry in fs::read_dir(environment.resolve_path("state")).unwrap().map(Result::unwrap) {
        assert_eq!(entry.metadata().unwrap().permissions().mode() & 0o077, 0, "{:?}", entry.path());
    }
}

/// A file size limit makes sled's writes fail, like a full disk on a file system without preallocation.
#[test]
fn commit_failure_suspends_delivery_and_is_reported() {
    let api = MockApi::new();
    let environment = TestEnvironment::new(&rows::build_rows_listener(&api.build_target_block("")));
    fs::create_dir(environment.resolve_path("in")).unwrap();
    let mut command = std::process::Command::new("sh");
    command.args(["-c", "trap '' XFSZ; exec \"$0\" run 2>/dev/null", env!("CARGO_BIN_EXE_rowcast")]);
    let agent = ChildProcess(command.current_dir(environment.get_root()).spawn().unwrap());
    let set_file_size_limit = |soft_limit| {
        prlimit(Some(Pid::from_child(&agent.0)), Resource::Fsize, Rlimit { current: soft_limit, maximum: None })
            .unwrap();
    };
    accept_ids_below(&api, 100);
    environment.write_file("in/rows.csv", rows::build_user_csv(0..2000, 100));
    api.wait_for_events(100);
    set_file_size_limit(Some(1));
    api.set_handler(|_| MockResponse::new_ok());
    wait_until("the status names the store", || {
        environment.get_listener_status()["problems"].to_string().contains("the state in")
    });
    wait_until("the uncommitted row limit is reached", || api.get_event_count() >= 900);
    std::thread::sleep(std::time::Duration::from_secs(1));
    assert!(api.get_event_count() <= 1100);
    set_file_size_limit(None);
    wait_until("the file is archived", || environment.resolve_path("archive/rows.csv").exists());
    agent.stop_process();
    assert_ids_delivered_once(&api, 0..2000);
}

#[test]
fn renamed_listener_fails_to_start_until_position_is_moved() {
    let api = MockApi::new();
    let environment = create_half_delivered_environment(&api);
    environment
        .write_config(&rows::build_rows_listener(&api.build_target_block("")).replace("name = rows", "name = renamed"));
    environment.run_once().assert_exit_code(1);
    assert!(environment.read_log().contains("rowcast offsets move rows renamed"));
    environment
        .run_command(&["offsets", "show"])
        .assert_exit_code(0)
        .assert_output_contains("rows (not in the configuration)");
    environment.run_command(&["offsets", "move", "rows", "renamed"]).assert_exit_code(0);
    environment.run_once().assert_exit_code(0);
    assert_ids_delivered_once(&api, 0..2000);
}

#[test]
fn read_only_commands_require_no_secrets_and_create_no_state() {
    let environment =
        TestEnvironment::new(&rows::build_rows_listener("target { url = ${API}, appId = a, appSecret = ${SECRET} }"));
    environment.run_command(&["check", "--offline"]).assert_exit_code(2);
    let status_output = environment.run_command(&["status"]).assert_exit_code(1);
    status_output.assert_output_contains("rowcast is not running").assert_output_contains("rows: stopped");
    environment.run_command(&["offsets", "show"]).assert_exit_code(0).assert_output_contains("no position yet");
    environment
        .run_command(&["dead-letters", "list"])
        .assert_exit_code(0)
        .assert_output_contains("there are no dead letters");
    assert!(!environment.resolve_path("state").exists());
}
