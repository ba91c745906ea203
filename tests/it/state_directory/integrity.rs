//! Detection of state files that were deleted, truncated or replaced.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::Command;

use super::*;
use crate::shared_state::cluster::StateDatabase;
use crate::support::environment::CommandOutput;
use crate::support::fixture::list_files;
use crate::support::rows::{assert_ids_delivered_once, build_rows_listener};
use crate::support::wait_until;

fn copy_directory(source: &Path, destination: &Path) {
    CommandOutput::from_command(Command::new("cp").arg("-aT").args([source, destination])).assert_exit_code(0);
}

/// Creates a state with 300 dead letters, which span several sled segments.
fn create_state(api: &MockApi) -> TestEnvironment {
    let environment = TestEnvironment::new(&build_rows_listener(&api.build_target_block("")));
    for row_ids in [0..300, 300..600] {
        write_large_rows(&environment, row_ids);
        environment.run_once().assert_exit_code(3);
    }
    environment
}

fn restore_backup(environment: &TestEnvironment) {
    _ = fs::remove_dir_all(environment.resolve_path("state"));
    copy_directory(&environment.resolve_path("backup"), &environment.resolve_path("state"));
}

fn truncate_file(path: &Path, length: u64) {
    File::options().write(true).open(path).unwrap().set_len(length).unwrap();
}

/// Opens the state twice, because the first attempt must not turn the remaining files into a valid empty state.
#[track_caller]
fn assert_state_rejected(environment: &TestEnvironment) {
    environment
        .run_command(&["dead-letters", "list"])
        .assert_exit_code(1)
        .assert_output_contains("the stored state is corrupt");
    environment.run_once().assert_exit_code(1).assert_output_contains("the stored state is corrupt");
}

#[test]
fn any_subset_of_deleted_or_emptied_files_is_rejected() {
    let environment = create_state(&start_api_rejecting_even_ids());
    copy_directory(&environment.resolve_path("state"), &environment.resolve_path("backup"));
    let files =
        [list_files(&environment.resolve_path("state/sled")), vec![environment.resolve_path("state/version")]].concat();
    assert_eq!(files.len(), 4, "{files:?}");
    let corruptions: [fn(&PathBuf); 2] = [|path| fs::remove_file(path).unwrap(), |path| truncate_file(path, 0)];
    for (subset, corrupt_file) in
        (1..1 << files.len()).flat_map(|subset| corruptions.map(|corrupt_file| (subset, corrupt_file)))
    {
        restore_backup(&environment);
        files.iter().enumerate().filter(|(index, _)| subset >> index & 1 == 1).for_each(|(_, path)| corrupt_file(path));
        assert_state_rejected(&environment);
    }
    restore_backup(&environment);
    fs::remove_dir_all(environment.resolve_path("state/sled")).unwrap();
    fs::remove_file(environment.resolve_path("state/version")).unwrap();
    assert_state_rejected(&environment);
    restore_backup(&environment);
    assert_eq!(environment.list_dead_letters().len(), 300);
}

#[test]
fn truncated_file_is_rejected_unless_no_data_is_lost() {
    let environment = create_state(&start_api_rejecting_even_ids());
    copy_directory(&environment.resolve_path("state"), &environment.resolve_path("backup"));
    let mut rejection_count = 0;
    for (path, eighths) in list_files(&environment.resolve_path("state"))
        .iter()
        .flat_map(|path| [1, 4, 7].map(|numerator| (path, numerator)))
    {
        restore_backup(&environment);
        truncate_file(path, path.metadata().unwrap().len() * eighths / 8);
        match environment.run_command(&["dead-letters", "list", "--json"]) {
            output if output.exit_code == 0 => {
                assert_eq!(output.parse_json_lines().len(), 300, "{path:?} at {eighths}/8")
            }
            _ => {
                assert_state_rejected(&environment);
                rejection_count += 1;
            }
        }
    }
    assert!(rejection_count >= 9, "{rejection_count}");
}

#[test]
fn agent_exits_when_state_is_deleted_renamed_or_replaced() {
    type Removal = fn(&TestEnvironment);
    let removals: [(Removal, &str); 5] = [
        (|environment| fs::remove_dir_all(environment.resolve_path("state")).unwrap(), "was deleted"),
        (
            |environment| fs::rename(environment.resolve_path("state"), environment.resolve_path("renamed")).unwrap(),
            "or renamed",
        ),
        (|environment| fs::remove_file(environment.resolve_path("state/sled/db")).unwrap(), "db was deleted"),
        (|environment| truncate_file(&environment.resolve_path("state/sled/db"), 0), "was truncated"),
        (
            |environment| {
                copy_directory(&environment.resolve_path("state"), &environment.resolve_path("copy"));
                let (copy, state, cwd) =
                    (environment.resolve_path("copy"), environment.resolve_path("state"), rustix::fs::CWD);
                rustix::fs::renameat_with(cwd, copy, cwd, state, rustix::fs::RenameFlags::EXCHANGE).unwrap();
            },
            "was replaced",
        ),
    ];
    for (remove_state, expected_message) in removals {
        let api = MockApi::new();
        let environment = TestEnvironment::new(&build_rows_listener(&api.build_target_block("")));
        write_large_rows(&environment, 0..3);
        environment.run_once().assert_exit_code(0);
        let agent = environment.start_agent();
        remove_state(&environment);
        let (has_directory, files) =
            (environment.resolve_path("state").exists(), list_files(&environment.resolve_path("state")));
        write_large_rows(&environment, 3..6);
        assert_eq!(agent.wait_for_exit(), 1);
        assert!(environment.read_log().contains(expected_message), "expected {expected_message:?}");
        assert_eq!(
            (environment.resolve_path("state").exists(), list_files(&environment.resolve_path("state"))),
            (has_directory, files)
        );
    }
}

#[test]
fn restart_after_state_removal_fails_until_state_is_restored_or_marker_is_deleted() {
    let api = MockApi::new();
    let environment = TestEnvironment::new(&build_rows_listener(&api.build_target_block("")));
    let remove_state_while_running = || {
        let agent = environment.start_agent();
        fs::rename(environment.resolve_path("state"), environment.resolve_path("renamed")).unwrap();
        // A shutdown must detect the removal even before the periodic check runs.
        agent.send_signal(rustix::process::Signal::TERM);
        assert_eq!(agent.wait_for_exit(), 1);
    };
    write_large_rows(&environment, 0..3);
    environment.run_once().assert_exit_code(0);
    remove_state_while_running();
    write_large_rows(&environment, 3..6);
    environment.run_once().assert_exit_code(1).assert_output_contains("was removed while an agent was using it");
    environment
        .run_command(&["check"])
        .assert_exit_code(1)
        .assert_output_contains("was removed while an agent was using it");
    assert!(!environment.resolve_path("state").exists());
    fs::rename(environment.resolve_path("renamed"), environment.resolve_path("state")).unwrap();
    environment.run_once().assert_exit_code(0);
    assert_ids_delivered_once(&api, 0..6);

    remove_state_while_running();
    // systemd creates the empty directory before each start.
    fs::create_dir(environment.resolve_path("state")).unwrap();
    let error_output = environment.run_once().assert_exit_code(1).stderr;
    fs::remove_file(error_output.trim_end().rsplit_once("delete ").unwrap().1).unwrap();
    environment.run_once().assert_exit_code(0);
}

#[test]
fn agent_on_shared_state_exits_when_state_directory_is_removed() {
    let environment = StateDatabase::new().create_node("a", "");
    let agent = environment.start_agent();
    wait_until("the agent has joined", || environment.resolve_path("state/shared").exists());
    fs::remove_dir_all(environment.resolve_path("state")).unwrap();
    assert_eq!(agent.wait_for_exit(), 1);
    assert!(environment.read_log().contains("was deleted") && !environment.resolve_path("state").exists());
}
