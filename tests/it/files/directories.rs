//! Tests shared by a local directory, OpenSSH, vsftpd with and without TLS, Pure-FTPd and ProFTPD.

use rowcast::clients::directory::{Uri, open_directory};
use rowcast::runtime::run_blocking;

use super::fixtures::{
    DirectoryFixture, DirectoryKind, build_config, create_listener_environment, test_each_directory_kind,
};
use super::*;
use crate::support::rows::{assert_ids_delivered_once, get_accepted_ids};

test_each_directory_kind!(
    files_are_delivered_oldest_first_and_moved,
    unmoved_file_is_resent_only_when_content_changes,
    unmoved_rejected_file_is_retried_at_startup,
    recursive_scan_requires_marker_files_and_deletes_delivered_files,
    slow_upload_is_read_only_when_complete,
    shutdown_within_file_neither_loses_nor_duplicates_rows,
    file_name_and_charset_options_are_applied,
    directory_supports_upload_append_rename_and_delete,
);

fn files_are_delivered_oldest_first_and_moved(fixture: &DirectoryFixture) {
    let (environment, api) = create_listener_environment(&fixture.build_uri("move=done&moveFailed=.error"), "");
    set_file_age(fixture.write_file("z première [1].csv", build_user_csv(0..2, 1)), 400 * 86_400);
    set_file_age(fixture.write_file("-a.csv", build_user_csv(2..3, 1)), 100);
    fixture.write_file("a.csv.part", build_user_csv(8..9, 1));
    std::os::unix::fs::symlink("a.csv.part", fixture.resolve_path("link.csv")).unwrap();
    fixture.write_file("done/-a.csv", "older");
    environment.run_command(&["check"]).assert_exit_code(0).assert_output_contains("contains 2 files");
    assert_eq!(environment.run_command(&["preview"]).assert_exit_code(0).parse_json_lines().len(), 3);
    fixture.write_file("wrong.csv", "x,y\n1,2\n");
    fixture.write_file("empty.csv", "");
    environment.run_once().assert_exit_code(3);
    assert_eq!(get_accepted_ids(&api), [0, 1, 2]);
    assert_eq!(list_file_names(fixture.resolve_path("")), [".error", "a.csv.part", "done", "link.csv"]);
    assert_eq!(list_file_names(fixture.resolve_path("done")).len(), 4);
    assert_eq!(fs::read_to_string(fixture.resolve_path("done/-a.csv")).unwrap(), "older");
    assert!(
        fs::read_to_string(fixture.resolve_path(".error/wrong.csv.error.txt"))
            .unwrap()
            .contains("the columns found are x, y")
    );
}

fn unmoved_file_is_resent_only_when_content_changes(fixture: &DirectoryFixture) {
    let (environment, api) = create_listener_environment(
        &fixture.build_uri(if fixture.kind == DirectoryKind::Local { "noop=true" } else { "" }),
        "",
    );
    let versions = [
        (build_user_csv(0..2, 1), vec![0, 1]),
        (build_user_csv(0..2, 1), vec![]),
        (build_user_csv(0..3, 1), vec![2]),
        (build_user_csv(4..7, 1), vec![4, 5, 6]),
        ("user,id\nu0,1".to_owned(), vec![1]),
        ("user,id\nu0,17\n".to_owned(), vec![17]),
    ];
    for (version, (content, expected)) in versions.into_iter().enumerate() {
        let initial_count = api.get_event_count();
        set_file_age(fixture.write_file("a.csv", content), 1000 - 100 * version as u64);
        environment.run_once().assert_exit_code(0);
        assert_eq!(get_accepted_ids(&api)[initial_count..], expected, "version {version}");
    }
    // Simulates a network share that is temporarily unmounted.
    fs::rename(fixture.resolve_path("a.csv"), fixture.resolve_path(".away")).unwrap();
    environment.run_once().assert_exit_code(0);
    fs::rename(fixture.resolve_path(".away"), fixture.resolve_path("a.csv")).unwrap();
    environment.run_once().assert_exit_code(0);
    assert_eq!((api.get_event_count(), list_file_names(fixture.resolve_path(""))), (8, vec!["a.csv".to_owned()]));
}

fn unmoved_rejected_file_is_retried_at_startup(fixture: &DirectoryFixture) {
    let uri = fixture.build_uri("noop=true");
    let (environment, api) = create_listener_environment(&uri, "");
    fixture.write_file("a.csv", "id,login\n0,u0\n");
    let agent = environment.start_agent();
    environment.wait_for_log("a.csv is refused");
    wait_for_poll(&environment);
    agent.stop_process();
    assert_eq!(environment.read_log().matches("a.csv is refused").count(), 1);
    environment.write_config(&build_config(&uri, &api, "event-mapper.sessionId.value = login"));
    environment.run_once().assert_exit_code(0);
    assert_eq!(get_accepted_ids(&api), [0]);
}

fn recursive_scan_requires_marker_files_and_deletes_delivered_files(fixture: &DirectoryFixture) {
    let uri = fixture
        .build_uri("recursive=true&delete=true&doneFileName=${file:name}.done&include=.+[.]csv&consumer.delay=1m30s");
    let (environment, api) = create_listener_environment(&uri, "settle = 1 hour");
    fixture.write_file("one/two words/a.csv", build_user_csv(0..1, 1));
    fixture.write_file("one/two words/a.csv.done", "");
    fixture.write_file("one/b.csv", build_user_csv(1..2, 1));
    environment.run_once().assert_exit_code(0);
    assert_eq!(get_accepted_ids(&api), [0]);
    assert!(list_file_names(fixture.resolve_path("one/two words")).is_empty());
    assert!(
        environment
            .read_log()
            .contains("one/b.csv is deferred to the next run, since its marker one/b.csv.done does not exist")
    );
}

/// Each chunk is written after a poll has listed the previous one, and the modification time is kept in the past.
fn slow_upload_is_read_only_when_complete(fixture: &DirectoryFixture) {
    let (environment, api) = create_listener_environment(&fixture.build_uri("move=done"), "settle = 2 minutes");
    let environment = environment.with_fake_monotonic_clock();
    let path = fixture.write_file(".a.csv", "id,user\n0,u");
    let mut writer = File::options().append(true).open(&path).unwrap();
    let _agent = environment.start_agent();
    fs::rename(path, fixture.resolve_path("a.csv")).unwrap();
    for chunk in ["0\n1,u", "0\n2,u0\n"] {
        writer.set_modified(SystemTime::UNIX_EPOCH + Duration::from_secs(1_000_000_000)).unwrap();
        wait_for_poll(&environment);
        writer.write_all(chunk.as_bytes()).unwrap();
    }
    drop(writer);
    wait_for_poll(&environment);
    environment.write_file("clock-offset", "+120");
    wait_for_file(fixture.resolve_path("done/a.csv"));
    assert_eq!(get_accepted_ids(&api), [0, 1, 2]);
    assert_eq!(api.get_event_values("/sessionId"), ["u0"; 3]);
}

fn shutdown_within_file_neither_loses_nor_duplicates_rows(fixture: &DirectoryFixture) {
    let (environment, api) =
        create_listener_environment(&fixture.build_uri("move=old/${date:now:yyyy}/${file:name.noext}.bak"), "");
    fixture.write_file("a.csv", build_user_csv(0..1500, 50));
    accept_ids_below(&api, 1200);
    let agent = environment.start_agent();
    api.wait_for_events(1200);
    agent.stop_process();
    api.set_handler(|_| MockResponse::new_ok());
    environment.run_once().assert_exit_code(0);
    assert_ids_delivered_once(&api, 0..1500);
    assert_eq!(
        list_file_names(fixture.resolve_path("old").join(&list_file_names(fixture.resolve_path("old"))[0])),
        ["a.bak"]
    );
}

fn file_name_and_charset_options_are_applied(fixture: &DirectoryFixture) {
    let active_mode_options = if fixture.kind == DirectoryKind::Local { "" } else { "binary=false&passiveMode=false" };
    let (environment, api) = create_listener_environment(
        &fixture.build_uri(&format!("fileName=a.csv&charset=ISO-8859-9&{active_mode_options}")),
        "",
    );
    fixture.write_file("a.csv", b"id,user\r\n0,\xfe\r\n");
    fixture.write_file("b.csv", build_user_csv(1..2, 1));
    environment.run_once().assert_exit_code(0);
    assert_eq!(api.get_event_values("/sessionId"), ["ş"]);
}

fn directory_supports_upload_append_rename_and_delete(fixture: &DirectoryFixture) {
    let directory =
        open_directory(&Uri::parse(&fixture.build_uri(""), Path::new("/")).unwrap().into_location().unwrap());
    let (root, mut rng) = (fixture.resolve_path(""), fastrand::Rng::with_seed(7));
    let large_content: Vec<u8> = std::iter::repeat_with(|| rng.u8(..)).take(3_000_001).collect();
    let can_append = fixture.kind != DirectoryKind::ProFtpd;
    let operations = run_blocking(move || {
        directory.create_directory("x/y z")?;
        directory.create_directory("x/y z")?;
        directory.upload_file("x/y z/a", &mut &b"to be replaced, and longer"[..])?;
        directory.upload_file("x/y z/a", &mut &b"one\n"[..])?;
        assert_eq!(directory.append_to_file("x/y z/a", &mut &large_content[..])?, can_append);
        if !can_append {
            directory.upload_file("x/y z/a", &mut &[b"one\n", &large_content[..]].concat()[..])?;
        }
        directory.upload_file("b", &mut &b"new"[..])?;
        directory.upload_file("empty", &mut std::io::empty())?;
        assert_eq!(
            [directory.get_size("x/y z/a")?, directory.get_size("empty")?, directory.get_size("c")?],
            [Some(3_000_005), Some(0), None]
        );
        let mut downloaded_content = Vec::new();
        std::io::copy(&mut directory.fetch_file("x/y z/a", &std::env::temp_dir())?.unwrap(), &mut downloaded_content)
            .unwrap();
        assert!(
            downloaded_content == [b"one\n", &large_content[..]].concat()
                && downloaded_content == fs::read(root.join("x/y z/a")).unwrap()
        );
        assert!(!directory.rename_file("b", "x/y z/a", false)?);
        assert!(directory.rename_file("b", "x/y z/a", true)?);
        assert!(directory.rename_file("missing", "x/y z/a", true).is_err_and(|error| !error.is_transient));
        assert_eq!(fs::read(root.join("x/y z/a")).unwrap(), b"new");
        assert!(directory.upload_file("nowhere/a", &mut std::io::empty()).is_err_and(|error| !error.is_transient));
        directory.delete_file("x/y z/a")?;
        directory.delete_file("x/y z/a")?;
        assert!(
            directory.fetch_file("x/y z/a", &std::env::temp_dir())?.is_none()
                && directory.list_entries("nowhere", &|_| true)?.is_none()
        );
        directory.sync_entries()
    });
    tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap().block_on(operations).unwrap();
}
