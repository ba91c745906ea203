//! Selection of the input files that a listener reads.

use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::symlink;

use rustix::fs::{CWD, FileType, Mode, mknodat};

use super::*;
use crate::support::rows::{assert_ids_delivered_once, get_accepted_ids};

#[test]
fn temporary_hidden_and_special_files_are_ignored() {
    let (environment, api) = create_inbox_environment("format = csv");
    for name in
        ["~$book.xlsx", ".hidden.csv", "a.csv.part", "a.TMP", "a.csv.crdownload", "a.csv.camelLock", "sub.csv/a.csv"]
    {
        environment.write_file(&format!("in/{name}"), build_user_csv(1..2, 1));
    }
    mknodat(CWD, environment.resolve_path("in/pipe.csv"), FileType::Fifo, Mode::from(0o644), 0).unwrap();
    let initial_names = list_file_names(environment.resolve_path("in"));
    environment.write_file("in/REAL.CSV", build_user_csv(0..1, 1));
    environment.run_once().assert_exit_code(0);
    assert_eq!(get_accepted_ids(&api), [0]);
    assert_eq!(list_file_names(environment.resolve_path("in")), initial_names);
}

#[test]
fn symlinks_are_not_followed() {
    let (environment, api) = create_inbox_environment("recursive = true");
    symlink(
        environment.write_file("private/secret.csv", build_user_csv(0..1, 1)),
        environment.resolve_path("in/file.csv"),
    )
    .unwrap();
    symlink(environment.resolve_path("private"), environment.resolve_path("in/folder")).unwrap();
    environment.run_once().assert_exit_code(0);
    assert_eq!(api.get_event_count(), 0);
    assert!(environment.read_log().contains("file.csv is skipped: it is a link"));
    assert_eq!(environment.run_command(&["preview"]).assert_exit_code(0).stdout, "");
}

#[test]
fn unsupported_file_is_logged_once_and_shown_in_status() {
    let (environment, _api) = create_inbox_environment("");
    environment.write_file("in/scan.pdf", "%PDF");
    fs::write(
        environment.resolve_path("in").join(std::ffi::OsStr::from_bytes(b"caf\xe9.csv")),
        build_user_csv(0..1, 1),
    )
    .unwrap();
    let _agent = environment.start_agent();
    wait_for_poll(&environment);
    assert_eq!(environment.read_log().matches("scan.pdf is skipped").count(), 1);
    assert_eq!(environment.read_log().matches("its name is not plain UTF-8").count(), 1);
    environment.run_command(&["status"]).assert_exit_code(3).assert_output_contains("scan.pdf");
    fs::remove_file(environment.resolve_path("in/scan.pdf")).unwrap();
    wait_until("the status note is removed", || environment.get_listener_status()["notes"].get("scan.pdf").is_none());
    environment.run_command(&["status"]).assert_exit_code(0);
}

#[test]
fn temporary_excluded_and_marker_files_keep_status_healthy() {
    let (environment, _api) = create_inbox_environment("exclude = \".*[.]pdf\"\ndoneFileName = \"${file:name}.ok\"");
    for name in [".hidden.bin", "a.bin.part", "a.tmp", "scan.pdf", "a.csv.ok", "b.csv.done", "_SUCCESS"] {
        environment.write_file(&format!("in/{name}"), "x");
    }
    let _agent = environment.start_agent();
    wait_for_poll(&environment);
    environment.run_command(&["status"]).assert_exit_code(0);
}

#[test]
fn include_and_exclude_match_full_names_case_insensitively() {
    let (environment, api) =
        create_inbox_environment("include = \"orders.*|returns[.]csv\"\nexclude = \".*_test[.]csv\"");
    for (id, name) in
        ["ORDERS_1.csv", "returns.csv", "orders_TEST.csv", "old_orders.csv", "returns.csv.csv"].iter().enumerate()
    {
        environment.write_file(&format!("in/{name}"), build_user_csv(id..id + 1, 1));
    }
    environment.run_once().assert_exit_code(0);
    assert_ids_delivered_once(&api, 0..2);
}

#[test]
fn subdirectory_paths_are_preserved_and_nested_archive_is_not_rescanned() {
    let (environment, api) =
        create_inbox_environment("recursive = true\narchivePath = in/done\nerrorPath = in/a/../bad");
    environment.write_file("in/a/rows.csv", build_user_csv(0..1, 1));
    environment.write_file("in/b/done/rows.csv", build_user_csv(1..2, 1));
    environment.write_file("in/b/wrong.csv", "x,y\n1,2\n");
    environment.run_once().assert_exit_code(3);
    environment.run_once().assert_exit_code(0);
    assert_ids_delivered_once(&api, 0..2);
    for path in ["in/done/a/rows.csv", "in/done/b/done/rows.csv", "in/bad/b/wrong.csv"] {
        assert!(environment.resolve_path(path).exists(), "{path}");
    }
}

#[test]
fn file_moved_within_input_directory_is_not_reread() {
    let (environment, api) = create_inbox_environment("");
    let source = "source = \"file:in?move=${file:name.noext}-old.csv\"";
    environment.write_config(&format!("name = rows\n{source}\n{}{}", rows::MAPPER, api.build_target_block("")));
    environment.write_file("in/a.csv", build_user_csv(0..1, 1));
    for _ in 0..3 {
        environment.run_once().assert_exit_code(0);
    }
    assert_eq!(get_accepted_ids(&api), [0]);
    assert_eq!(list_file_names(environment.resolve_path("in")), ["a-old.csv"]);
}

#[test]
fn duplicate_files_are_sent_as_new_events_unless_skip_is_configured() {
    for (setting, expected_count) in [("", 3), ("duplicateFiles = skip", 1)] {
        let (environment, api) = create_inbox_environment(setting);
        environment.write_file("in/a.csv", build_user_csv(0..1, 1));
        environment.write_file("in/b.csv", build_user_csv(0..1, 1));
        environment.run_once().assert_exit_code(0);
        // Restore the archived file, with identical content and modification time.
        fs::rename(environment.resolve_path("archive/a.csv"), environment.resolve_path("in/a.csv")).unwrap();
        environment.run_once().assert_exit_code(0);
        let keys: std::collections::HashSet<_> = api
            .get_requests()
            .iter()
            .map(|recorded_request| recorded_request.get_header("idempotency-key").to_owned())
            .collect();
        assert_eq!((api.get_event_count(), keys.len()), (expected_count, expected_count));
        assert_eq!(list_file_names(environment.resolve_path("archive")), ["a.csv", "b.csv"]);
        assert_eq!(
            environment.read_log().contains("b.csv: skipped, as it is a duplicate of a.csv"),
            expected_count == 1
        );
    }
}

#[test]
fn invalid_settings_are_reported() {
    let (environment, _api) =
        create_inbox_environment("include = \"*.csv\"\narchivePath = \"in/\"\ndoneFileName = \"${file:nam}.ok\"");
    let output = environment
        .run_command(&["check", "--offline"])
        .assert_exit_code(2)
        .assert_output_contains("\"*.csv\" is not a regular expression");
    output
        .assert_output_contains("archivePath: is the same directory as inputPath")
        .assert_output_contains("${file:nam} is not a known placeholder");
}
