//! The local store's migration from format 1, which includes a compaction.

use std::process::Command;

use super::*;
use crate::support::environment::CommandOutput;

/// strace kills the process on entering the system call, and counts each thread's calls separately.
fn kill_at_system_call(environment: &TestEnvironment, system_call: &str, call_number: usize) -> bool {
    let mut strace = Command::new("strace");
    strace.args(["-f", "-o", "/dev/null", &format!("--trace={system_call}")]);
    strace.arg(format!("--inject={system_call}:signal=KILL:when={call_number}"));
    let output = CommandOutput::from_command(
        strace.arg(&environment.binary).args(["offsets", "show"]).current_dir(environment.get_root()),
    );
    assert!([0, -1].contains(&output.exit_code), "{}", output.get_combined_output());
    output.exit_code != 0
}

fn read_state(environment: &TestEnvironment) -> (String, Vec<serde_json::Value>) {
    (environment.run_command(&["offsets", "show"]).assert_exit_code(0).stdout, environment.list_dead_letters())
}

#[test]
fn kill_at_any_migration_write_loses_no_state() {
    let api = MockApi::new();
    let extract_format_1 = || {
        let environment = fixture::extract_fixture(1, "");
        configure_listeners(&environment, &api, "");
        environment
    };
    let expected_state = read_state(&extract_format_1());
    assert_eq!(expected_state.1.len(), LISTENER_COUNT);
    for system_call in ["/^rename", "/^unlink", "pwrite64"] {
        let mut last_killed_environment = None;
        for call_number in 1.. {
            let environment = extract_format_1();
            if !kill_at_system_call(&environment, system_call, call_number) {
                break;
            }
            assert_eq!(read_state(&environment), expected_state, "after a kill at {system_call} {call_number}");
            assert!(environment.read_file("state/version").starts_with("format 2\n"));
            assert!(
                !environment.resolve_path("state/sled.old").exists()
                    && !environment.resolve_path("state/sled.new").exists()
            );
            last_killed_environment = Some(environment);
        }
        assert_resumes(&last_killed_environment.expect("the migration makes this system call"), "");
    }
}

#[test]
fn state_with_incomplete_snapshot_is_migrated() {
    let environment = fixture::extract_fixture(1, "");
    environment.write_file("state/sled/snap.00000000000FFFFF.generating", "");
    assert_resumes(&environment, "");
}
