//! Crashes while input files are claimed, archived, rejected and deleted.

use std::fs;
use std::path::Path;

use super::sweep::{
    Failpoint, LOCAL_COMMIT_FAILPOINTS, REJECTED_ID, assert_delivered_across_crash, reject_one_row, resume_run,
    sweep_failpoints,
};
use crate::files::archive::create_directory_on_other_mount;
use crate::files::fixtures::{DirectoryFixture, DirectoryKind, create_listener_environment};
use crate::files::list_file_names;
use crate::support::api::{MockApi, MockResponse};
use crate::support::environment::TestEnvironment;
use crate::support::fixture::list_files;
use crate::support::rows::{build_user_csv, create_rows_environment};
use crate::support::wait_until;

const INVALID_CSV: &str = "x,y\n1,2\n";

#[track_caller]
fn assert_only_file(directory: impl AsRef<Path>, name: &str, expected_content: &str) {
    assert_eq!(list_file_names(&directory), [name]);
    assert!(fs::read_to_string(directory.as_ref().join(name)).unwrap() == expected_content);
}

#[track_caller]
fn assert_claims_released(environment: &TestEnvironment) {
    let claim_files = list_files(&environment.resolve_path("state/claims"));
    assert!(claim_files.is_empty(), "{claim_files:?}");
}

/// Returns two rows, in a file that is too large to share a claim file with others.
fn build_large_csv() -> String {
    format!("id,user,padding\n0,u0,{0}\n1,u0,{0}\n", "x".repeat(550_000))
}

/// Makes the listener claim its input files without delivering a row.
fn claim_input_files(environment: &TestEnvironment, api: &MockApi) {
    api.set_handler(|_| MockResponse::from_status(503));
    let agent = environment.start_agent();
    wait_until("a row is sent", || !api.get_requests().is_empty());
    agent.stop_process();
    api.set_handler(|_| MockResponse::new_ok());
}

fn archive_and_reject_files(kind: DirectoryKind, failpoint: &Failpoint) -> Option<()> {
    let fixture = DirectoryFixture::new(kind);
    let (environment, api) = create_listener_environment(&fixture.build_uri("move=done&moveFailed=bad"), "");
    api.set_handler(reject_one_row);
    fixture.write_file("a.csv", build_user_csv(0..4, 2));
    fixture.write_file("b.csv", INVALID_CSV);
    failpoint.crash_run(&environment)?;
    resume_run(&environment);
    assert_delivered_across_crash(&api, (0..4).filter(|id| *id != REJECTED_ID));
    assert_eq!(environment.list_dead_letters().len(), 1);
    assert_eq!(list_file_names(fixture.resolve_path("")), ["bad", "done"]);
    assert_only_file(fixture.resolve_path("done"), "a.csv", &build_user_csv(0..4, 2));
    assert_eq!(list_file_names(fixture.resolve_path("bad")), ["b.csv", "b.csv.error.txt"]);
    assert!(fs::read_to_string(fixture.resolve_path("bad/b.csv.error.txt")).unwrap().contains("No row was sent"));
    assert_claims_released(&environment);
    Some(())
}

#[test]
fn local_files_are_archived_or_rejected_once() {
    let names = ["claim.after_creation", "local_directory.after_write", "local_directory.after_rename"];
    sweep_failpoints(&[&names[..], &LOCAL_COMMIT_FAILPOINTS].concat(), |failpoint| {
        archive_and_reject_files(DirectoryKind::Local, failpoint)
    });
}

#[test]
fn remote_files_are_archived_or_rejected_once() {
    sweep_failpoints(&["remote_directory.after_upload", "remote_directory.after_rename"], |failpoint| {
        archive_and_reject_files(DirectoryKind::Sftp, failpoint)
    });
}

fn delete_file_and_marker(kind: DirectoryKind, failpoint: &Failpoint) -> Option<()> {
    let fixture = DirectoryFixture::new(kind);
    let uri = fixture.build_uri("delete=true&doneFileName=${file:name}.done");
    let (environment, api) = create_listener_environment(&uri, "");
    fixture.write_file("a.csv", build_user_csv(0..3, 2));
    fixture.write_file("a.csv.done", "");
    failpoint.crash_run(&environment)?;
    environment.run_once().assert_exit_code(0);
    assert_delivered_across_crash(&api, 0..3);
    assert_eq!(list_file_names(fixture.resolve_path("")), [""; 0]);
    assert_claims_released(&environment);
    Some(())
}

#[test]
fn deletion_leaves_neither_file_nor_marker() {
    sweep_failpoints(&["local_directory.after_rename", "local_directory.after_delete"], |failpoint| {
        delete_file_and_marker(DirectoryKind::Local, failpoint)
    });
    sweep_failpoints(&["remote_directory.after_rename", "remote_directory.after_delete"], |failpoint| {
        delete_file_and_marker(DirectoryKind::Ftp, failpoint)
    });
}

#[test]
fn file_is_archived_once_across_mounts() {
    let names = ["local_directory.after_copy", "local_directory.after_copy_rename", "local_directory.after_delete"];
    sweep_failpoints(&names, |failpoint| {
        let (archive, api) = (create_directory_on_other_mount(), MockApi::new());
        let settings = format!("{}archivePath = {:?}", api.build_target_block(""), archive.path());
        let environment = create_rows_environment(&settings, 3, 2);
        failpoint.crash_run(&environment)?;
        environment.run_once().assert_exit_code(0);
        assert_delivered_across_crash(&api, 0..3);
        assert_eq!(list_file_names(environment.resolve_path("in")), [""; 0]);
        assert_only_file(&archive, "rows.csv", &build_user_csv(0..3, 2));
        Some(())
    });
}

#[test]
fn deleted_input_file_is_archived_once_from_its_claim() {
    sweep_failpoints(&["local_directory.after_write", "local_directory.after_rename"], |failpoint| {
        let api = MockApi::new();
        let environment = create_rows_environment(&api.build_target_block(""), 3, 2);
        claim_input_files(&environment, &api);
        fs::remove_file(environment.resolve_path("in/rows.csv")).unwrap();
        failpoint.crash_run(&environment)?;
        environment.run_once().assert_exit_code(0);
        assert_delivered_across_crash(&api, 0..3);
        assert_only_file(environment.resolve_path("archive"), "rows.csv", &build_user_csv(0..3, 2));
        assert_claims_released(&environment);
        Some(())
    });
}

#[test]
fn uncommitted_link_to_download_is_released() {
    sweep_failpoints(&["claim.after_link"], |failpoint| {
        let fixture = DirectoryFixture::new(DirectoryKind::Ftp);
        let (environment, api) = create_listener_environment(&fixture.build_uri("move=done"), "");
        fixture.write_file("a.csv", build_large_csv());
        failpoint.crash_run(&environment)?;
        environment.run_once().assert_exit_code(0);
        assert_delivered_across_crash(&api, 0..2);
        assert_only_file(fixture.resolve_path("done"), "a.csv", &build_large_csv());
        assert_claims_released(&environment);
        Some(())
    });
}

#[test]
fn rows_appended_to_claimed_file_are_delivered() {
    sweep_failpoints(&["claim.after_extension"], |failpoint| {
        let fixture = DirectoryFixture::new(DirectoryKind::Local);
        let (environment, api) = create_listener_environment(&fixture.build_uri("move=done"), "");
        let (path, extended_content) = (fixture.write_file("a.csv", build_large_csv()), build_large_csv() + "2,u0,x\n");
        claim_input_files(&environment, &api);
        fs::write(path, &extended_content).unwrap();
        failpoint.crash_run(&environment)?;
        environment.run_once().assert_exit_code(0);
        assert_delivered_across_crash(&api, 0..3);
        assert_only_file(fixture.resolve_path("done"), "a.csv", &extended_content);
        assert_claims_released(&environment);
        Some(())
    });
}
