//! Archiving of delivered files, including across shutdowns and crashes.

use std::collections::HashSet;
use std::os::unix::fs::MetadataExt;

use super::*;
use crate::support::rows::{assert_ids_delivered_once, assert_sessions_in_order, get_accepted_ids};

/// Creates a temporary directory on a different file system from that of the test environment.
pub fn create_directory_on_other_mount() -> tempfile::TempDir {
    let get_device_id = |path: &Path| fs::metadata(path).unwrap().dev();
    let directory = ["/dev/shm", "/var/tmp"]
        .map(Path::new)
        .into_iter()
        .find(|candidate| get_device_id(candidate) != get_device_id(&std::env::temp_dir()));
    tempfile::tempdir_in(directory.expect("this test needs a second file system, such as /dev/shm")).unwrap()
}

#[test]
fn file_is_archived_only_after_last_row_is_acknowledged() {
    let (environment, api) = create_inbox_environment("");
    accept_ids_below(&api, 9);
    set_file_age(environment.write_file("in/a.csv", build_user_csv(0..10, 10)), 60);
    let _agent = environment.start_agent();
    api.wait_for_events(9);
    wait_for_poll(&environment);
    assert_eq!(list_file_names(environment.resolve_path("in")), ["a.csv"]);
    api.set_handler(|_| MockResponse::new_ok());
    wait_for_file(environment.resolve_path("archive/a.csv"));
    assert_ids_delivered_once(&api, 0..10);
    let status = environment.get_listener_status();
    assert_eq!(status["recentFiles"][0]["delivered"], 10);
    assert_eq!(status["position"], "a.csv, at its end (10 rows)");
}

#[test]
fn shutdown_within_file_neither_loses_nor_duplicates_rows() {
    let (environment, api) = create_inbox_environment("");
    environment.write_file("in/a.csv", build_user_csv(0..4000, 50));
    environment.write_file("in/b.csv", build_user_csv(4000..4100, 50));
    for limit in [700, 1000, 3333, 4050] {
        accept_ids_below(&api, limit);
        let agent = environment.start_agent();
        api.wait_for_events(limit);
        agent.stop_process();
    }
    api.set_handler(|_| MockResponse::new_ok());
    environment.run_once().assert_exit_code(0);
    assert_ids_delivered_once(&api, 0..4100);
    assert_sessions_in_order(&api);
    assert_eq!(list_file_names(environment.resolve_path("archive")), ["a.csv", "b.csv"]);
}

#[test]
fn files_delivered_after_retried_row_are_not_resent_after_shutdown() {
    let (environment, api) = create_inbox_environment("");
    api.set_handler(|request| {
        if rows::parse_event_ids(request) == [0] { MockResponse::from_status(503) } else { MockResponse::new_ok() }
    });
    (0..40).for_each(|id| _ = environment.write_file(&format!("in/{id:02}.csv"), build_user_csv(id..id + 1, 40)));
    let agent = environment.start_agent();
    api.wait_for_events(39);
    agent.stop_process();
    append_text(environment.resolve_path("in/39.csv"), &build_headerless_csv(40..41));
    api.set_handler(|_| MockResponse::new_ok());
    environment.run_once().assert_exit_code(0);
    assert_ids_delivered_once(&api, 0..41);
}

#[test]
fn crash_resumes_at_record_boundary_with_same_header_and_idempotency_keys() {
    let (environment, api) = create_inbox_environment("");
    let rows: String = (0..3000).map(|id| format!("\"two\nlines\";u{};{id}\n", id % 50)).collect();
    environment.write_file("in/a.csv", format!("note;USER;id\n{rows}"));
    accept_ids_below(&api, 2500);
    let agent = environment.start_agent();
    api.wait_for_events(2500);
    wait_until("the position is committed", || {
        environment.get_listener_status()["position"] == "a.csv, after row 2,000"
    });
    agent.kill_process();
    api.set_handler(|_| MockResponse::new_ok());
    environment.run_once().assert_exit_code(0);
    assert!(environment.read_log().contains("resumed from row 2,000"));
    let id_key_pairs: HashSet<_> = api
        .get_requests()
        .iter()
        .map(|recorded_request| {
            (rows::parse_event_ids(recorded_request)[0], recorded_request.get_header("idempotency-key").to_owned())
        })
        .collect();
    assert_eq!(id_key_pairs.len(), 3000);
    assert_eq!(get_accepted_ids(&api).into_iter().collect::<HashSet<_>>(), (0..3000).collect());
    assert!(api.get_event_values("/data/note").iter().all(|note| note == "two\nlines"));
}

#[test]
fn archive_never_overwrites_files_on_same_or_other_mount() {
    for archive in [tempfile::tempdir().unwrap(), create_directory_on_other_mount()] {
        let (environment, api) = create_inbox_environment(&format!("archivePath = {:?}", archive.path()));
        for id in 0..3 {
            set_file_age(environment.write_file("in/daily.csv", build_user_csv(id..id + 1, 1)), 3600);
            environment.run_once().assert_exit_code(0);
        }
        assert_eq!(get_accepted_ids(&api), [0, 1, 2]);
        let archived_names = list_file_names(&archive);
        assert!(
            archived_names.iter().all(|name| name.starts_with("daily.") && name.ends_with(".csv")),
            "{archived_names:?}"
        );
        let contents: Vec<_> =
            archived_names.iter().map(|name| fs::read_to_string(archive.path().join(name)).unwrap()).collect();
        assert_eq!(contents, [build_user_csv(1..2, 1), build_user_csv(2..3, 1), build_user_csv(0..1, 1)]);
        let age = fs::metadata(archive.path().join("daily.csv")).unwrap().modified().unwrap().elapsed().unwrap();
        assert!(age >= Duration::from_secs(3600));
        assert!(list_file_names(environment.resolve_path("in")).is_empty());
    }
}

#[test]
fn maximum_length_file_name_is_archived_twice_and_rejected() {
    let (environment, _api) = create_inbox_environment("");
    let path = format!("in/{}a.csv", "é".repeat(125));
    for (content, exit_code) in
        [(build_user_csv(0..1, 1), 0), (build_user_csv(1..2, 1), 0), ("x,y\n1,2\n".to_owned(), 3)]
    {
        environment.write_file(&path, content);
        environment.run_once().assert_exit_code(exit_code);
    }
    assert_eq!(
        (
            list_file_names(environment.resolve_path("archive")).len(),
            list_file_names(environment.resolve_path("archive/failed")).len()
        ),
        (3, 2)
    );
}

#[test]
fn failed_archive_move_is_retried_without_resending_rows() {
    let (environment, api) = create_inbox_environment("");
    environment.write_file("archive", "a file in the way");
    environment.write_file("in/a.csv", build_user_csv(0..3, 1));
    environment.run_command(&["check"]).assert_exit_code(1).assert_output_contains("cannot write to");
    environment.run_once().assert_exit_code(1);
    let _agent = environment.start_agent();
    environment.write_file("in/b.csv", build_user_csv(3..4, 1));
    api.wait_for_events(4);
    wait_until("the status reports an archive error", || {
        environment.get_listener_status()["problems"][0]["part"] == "archive"
    });
    fs::remove_file(environment.resolve_path("archive")).unwrap();
    environment.wait_for_log("archiving works again");
    assert_eq!(list_file_names(environment.resolve_path("archive")), ["a.csv", "b.csv"]);
    assert_eq!(get_accepted_ids(&api), [0, 1, 2, 3]);
}

#[test]
fn startup_completes_archive_move_interrupted_at_any_stage() {
    let mount = create_directory_on_other_mount();
    let archive = mount.path().join("archive");
    let (environment, api) = create_inbox_environment(&format!("archivePath = {archive:?}"));
    fs::write(&archive, "holds the files between their delivery and their move").unwrap();
    for (id, name) in ["copied", "moved", "redropped", "untouched"].iter().enumerate() {
        environment.write_file(&format!("in/{name}.csv"), build_user_csv(id..id + 1, 1));
    }
    environment.run_once().assert_exit_code(1);
    fs::remove_file(&archive).unwrap();
    fs::create_dir(&archive).unwrap();
    for name in ["copied.csv", "moved.csv", "redropped.csv"] {
        let original = environment.resolve_path("in").join(name);
        fs::copy(&original, archive.join(name)).unwrap();
        File::open(archive.join(name)).unwrap().set_modified(original.metadata().unwrap().modified().unwrap()).unwrap();
    }
    fs::remove_file(environment.resolve_path("in/moved.csv")).unwrap();
    environment.write_file("in/redropped.csv", build_user_csv(2..3, 1));
    environment.run_once().assert_exit_code(0);
    assert_eq!(get_accepted_ids(&api), [0, 1, 2, 3, 2]);
    assert!(list_file_names(environment.resolve_path("in")).is_empty());
    assert_eq!(list_file_names(&archive).len(), 5, "{:?}", list_file_names(&archive));
}

#[test]
fn empty_and_header_only_files_are_archived_and_rejected_file_blocks_no_other() {
    let (environment, api) = create_inbox_environment("errorPath = bad");
    environment.write_file("in/1-empty.csv", "");
    environment.write_file("in/2-header.csv", "id,user\n");
    environment.write_file("in/3-twice.csv", "id,user,user\n7,a,b\n");
    environment.write_file("in/4-good.csv", build_user_csv(0..1, 1));
    environment.run_once().assert_exit_code(3);
    assert_eq!(get_accepted_ids(&api), [0]);
    assert_eq!(list_file_names(environment.resolve_path("archive")), ["1-empty.csv", "2-header.csv", "4-good.csv"]);
    let error_report = environment.read_file("bad/3-twice.csv.error.txt");
    assert!(error_report.contains("ambiguous") && error_report.contains("No row was sent"), "{error_report}");

    environment.write_file("in/3-twice.csv", "x,y\n1,2\n");
    environment.run_once().assert_exit_code(3);
    assert_eq!(
        (list_file_names(environment.resolve_path("bad")).len(), environment.read_file("bad/3-twice.csv.error.txt")),
        (4, error_report)
    );
}

#[test]
fn retention_deletes_only_expired_files_archived_by_rowcast() {
    let (environment, api) = create_inbox_environment("archiveRetention = 1 hour");
    set_file_age(environment.write_file("archive/theirs.csv", "x"), 86_400);
    set_file_age(environment.write_file("in/ours.csv", build_user_csv(0..1, 1)), 86_400);
    environment.write_file("in/replaced.csv", build_user_csv(1..2, 1));
    environment.run_once().assert_exit_code(0);
    assert_eq!(list_file_names(environment.resolve_path("archive")), ["ours.csv", "replaced.csv", "theirs.csv"]);
    environment.write_file("archive/replaced.csv", "someone else's");
    environment
        .write_config(&rows::build_rows_listener(&format!("{}archiveRetention = 1 ms", api.build_target_block(""))));
    environment.run_once().assert_exit_code(0);
    assert_eq!(list_file_names(environment.resolve_path("archive")), ["replaced.csv", "theirs.csv"]);
}
