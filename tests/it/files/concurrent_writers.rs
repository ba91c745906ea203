//! Input files that are open for writing or that change during delivery.

use std::fs::{self, File};
use std::io::Write;
use std::os::unix::fs::PermissionsExt;
use std::time::Instant;

use super::*;
use crate::support::rows::{assert_ids_delivered_once, get_accepted_ids};

#[test]
fn file_is_not_read_while_writer_pauses_mid_row() {
    // The writer pauses much longer than `settle`, and the file has an old modification time.
    let (environment, api) = create_inbox_environment("settle = 1 ms");
    let mut writer = File::create(environment.resolve_path("in/slow.csv")).unwrap();
    writer.write_all(b"id,user\n0,u0\n1,u").unwrap();
    set_file_age(environment.resolve_path("in/slow.csv"), 86_400);
    let _agent = environment.start_agent();
    environment.write_file("in/other.csv", build_user_csv(3..4, 1));
    wait_for_file(environment.resolve_path("archive/other.csv"));
    assert_eq!(get_accepted_ids(&api), [3]);
    assert_eq!(environment.get_listener_status()["filesWaiting"], 1);
    writer.write_all(b"0\n2,u0\n").unwrap();
    drop(writer);
    wait_for_file(environment.resolve_path("archive/slow.csv"));
    assert_eq!(get_accepted_ids(&api), [3, 0, 1, 2]);
    assert_eq!(api.get_event_values("/sessionId"), ["u0"; 4]);
}

#[test]
fn run_once_skips_and_logs_file_open_for_writing() {
    let (environment, api) = create_inbox_environment("");
    let mut writer = File::create(environment.resolve_path("in/slow.csv")).unwrap();
    writer.write_all(b"id,user\n0,u").unwrap();
    environment.run_once().assert_exit_code(0);
    assert!(environment.read_log().contains("slow.csv is deferred to the next run, since it is still being written"));
    assert_eq!(api.get_event_count(), 0);
}

/// As root, tests writer detection on another user's file with and without `CAP_LEASE`. As an unprivileged user,
/// tests only the case without `CAP_LEASE`, on `/etc/passwd`.
#[test]
fn other_user_writer_is_detected_with_cap_lease_and_settle_applies_without_it() {
    if !rustix::process::geteuid().is_root() {
        use rowcast::clients::directory::{Directory, LocalDirectory, WriterStatus};
        return assert!(matches!(
            LocalDirectory::new("/etc").get_writer_status("passwd"),
            WriterStatus::PermissionDenied(_)
        ));
    }
    let (environment, api) = create_inbox_environment("settle = 1 hour");
    let build_service_command = |capabilities: &str, command: &str| {
        let mut setpriv = std::process::Command::new("setpriv");
        setpriv.args(["--reuid=65534", "--regid=65534", "--clear-groups", "--no-new-privs"]);
        setpriv.args([format!("--inh-caps={capabilities}"), format!("--ambient-caps={capabilities}")]);
        setpriv.args(["./rowcast", command]).current_dir(environment.get_root()).env_remove("ROWCAST_CONFIG");
        setpriv.stderr(std::process::Stdio::null());
        setpriv
    };
    fs::copy(env!("CARGO_BIN_EXE_rowcast"), environment.resolve_path("rowcast")).unwrap();
    for directory in ["", "in"] {
        fs::set_permissions(environment.resolve_path(directory), fs::Permissions::from_mode(0o777)).unwrap();
    }
    let mut writer = File::create(environment.resolve_path("in/open.csv")).unwrap();
    writer.write_all(b"id,user\n0,u").unwrap();
    environment.write_file("in/closed.csv", build_user_csv(1..2, 1));

    let check_output = build_service_command("-all", "check").output().unwrap();
    assert!(String::from_utf8_lossy(&check_output.stdout).contains("CAP_LEASE"));
    let agent = crate::support::environment::ChildProcess(build_service_command("-all", "run").spawn().unwrap());
    environment.wait_for_log("waiting for 2 files to stay unchanged");
    agent.stop_process();
    assert!(environment.read_log().contains("CAP_LEASE"));
    assert_eq!(api.get_event_count(), 0);

    let _agent = crate::support::environment::ChildProcess(build_service_command("+lease", "run").spawn().unwrap());
    wait_for_file(environment.resolve_path("archive/closed.csv"));
    assert_eq!(get_accepted_ids(&api), [1]);
    writer.write_all(b"0\n").unwrap();
    drop(writer);
    api.wait_for_events(2);
    assert_eq!(api.get_event_values("/sessionId"), ["u0", "u0"]);
}

#[test]
fn closed_file_is_read_before_interval_unless_watch_is_disabled() {
    let api = MockApi::new();
    let build_listener = |name: &str, extra_settings: &str| {
        let directories = format!("inputPath = {name}, archivePath = {name}-done");
        format!("{{ name = {name}, interval = 1 hour, {directories}, {extra_settings}\n{} }}\n", rows::MAPPER)
    };
    let listeners = build_listener("off", "watch = false") + &build_listener("on", "recursive = true");
    let environment = TestEnvironment::new(&format!("{}listeners = [{listeners}]", api.build_target_block("")));
    environment.write_file("off/first.csv", build_user_csv(0..1, 1));
    environment.write_file("on/deep/first.csv", build_user_csv(1..2, 1));
    let _agent = environment.start_agent();
    wait_for_file(environment.resolve_path("off-done/first.csv"));
    wait_for_file(environment.resolve_path("on-done/deep/first.csv"));
    environment.write_file("off/ignored.csv", build_user_csv(9..10, 1));
    environment.write_file("on/moved.csv", build_user_csv(2..3, 1));
    wait_for_file(environment.resolve_path("on-done/moved.csv"));
    fs::write(environment.resolve_path("on/deep/written.csv"), build_user_csv(3..4, 1)).unwrap();
    wait_for_file(environment.resolve_path("on-done/deep/written.csv"));
    assert_ids_delivered_once(&api, 0..4);
}

#[test]
fn watch_detects_files_in_auto_created_directory() {
    let api = MockApi::new();
    let environment =
        TestEnvironment::new(&rows::build_rows_listener(&format!("{}interval = 1 hour", api.build_target_block(""))));
    let _agent = environment.start_agent();
    wait_until("the first poll ends", || environment.get_listener_status()["lastPoll"].is_string());
    environment.write_file("in/a.csv", build_user_csv(0..1, 1));
    api.wait_for_events(1);
}

#[test]
fn rows_appended_during_read_are_delivered_before_archiving() {
    let (environment, api) = create_inbox_environment("");
    environment.write_config(&rows::build_rows_listener(&api.build_target_block("batch { size = 500 }")));
    accept_ids_below(&api, 1000);
    let path = environment.write_file("in/log.csv", build_user_csv(0..120_000, 1));
    let _agent = environment.start_agent();
    api.wait_for_events(500);
    append_text(&path, &build_headerless_csv(120_000..120_010));
    api.set_handler(|_| MockResponse::new_ok());
    wait_for_file(environment.resolve_path("archive/log.csv"));
    assert_ids_delivered_once(&api, 0..120_010);
}

#[test]
fn rows_appended_between_last_read_and_archiving_are_delivered() {
    let (environment, api) = create_inbox_environment("");
    accept_ids_below(&api, 1);
    let path = environment.write_file("in/log.csv", build_user_csv(0..2, 1));
    let _agent = environment.start_agent();
    api.wait_for_events(1);
    append_text(&path, &build_headerless_csv(2..4));
    api.set_handler(|_| MockResponse::new_ok());
    wait_for_file(environment.resolve_path("archive/log.csv"));
    assert_eq!(get_accepted_ids(&api), [0, 1, 2, 3]);
}

#[test]
fn delivered_file_is_not_archived_while_reopened_for_writing() {
    let (environment, api) = create_inbox_environment("");
    accept_ids_below(&api, 1);
    let path = environment.write_file("in/log.csv", build_user_csv(0..2, 1));
    let _agent = environment.start_agent();
    api.wait_for_events(1);
    let mut writer = File::options().append(true).open(&path).unwrap();
    api.set_handler(|_| MockResponse::new_ok());
    wait_until("the open file is deferred", || {
        api.get_event_count() == 2 && environment.get_listener_status()["filesWaiting"] == 1
    });
    writer.write_all(build_headerless_csv(2..3).as_bytes()).unwrap();
    drop(writer);
    wait_for_file(environment.resolve_path("archive/log.csv"));
    assert_eq!(get_accepted_ids(&api), [0, 1, 2]);
}

#[test]
fn overwriting_file_during_read_delivers_both_versions() {
    let (environment, api) = create_inbox_environment("");
    environment.write_config(&rows::build_rows_listener(&api.build_target_block("batch { size = 500 }")));
    accept_ids_below(&api, 1000);
    let path = environment.write_file("in/export.csv", build_user_csv(0..120_000, 1));
    let _agent = environment.start_agent();
    api.wait_for_events(500);
    fs::write(&path, build_user_csv(1_000_000..1_010_000, 1)).unwrap();
    api.set_handler(|_| MockResponse::new_ok());
    wait_for_file(environment.resolve_path("archive/export.csv"));
    api.wait_for_events(130_000);
    assert_ids_delivered_once(&api, (0..120_000).chain(1_000_000..1_010_000));
    assert!(environment.list_dead_letters().is_empty());
}

#[test]
fn read_lock_applies_settle_delay_to_closed_local_file() {
    let (environment, api) = create_inbox_environment("");
    let source = "source = \"file:in?readLock=changed\"\nsettle = 2 s";
    environment.write_config(&format!("name = rows\n{source}\n{}{}", rows::MAPPER, api.build_target_block("")));
    set_file_age(environment.write_file("in/a.csv", build_user_csv(0..1, 1)), 86_400);
    let start_time = Instant::now();
    environment.run_once().assert_exit_code(0);
    assert!(api.get_requests()[0].received_at - start_time >= Duration::from_secs(2));
    assert_eq!(list_file_names(environment.resolve_path("in/.camel")), ["a.csv"]);
}

#[test]
fn file_requires_marker_and_marker_is_deleted_after_last_dependent_file() {
    let (environment, api) = create_inbox_environment("doneFileName = \"${file:name.noext}.ready.txt\"");
    environment.write_file("in/a.csv", build_user_csv(0..1, 1));
    environment.write_file("in/a.tsv", build_user_csv(1..2, 1).replace(',', "\t"));
    environment.write_file("in/b.csv", build_user_csv(2..3, 1));
    environment.write_file("in/a.ready.txt", "");
    accept_ids_below(&api, 1);
    let _agent = environment.start_agent();
    wait_for_file(environment.resolve_path("archive/a.csv"));
    assert_eq!(list_file_names(environment.resolve_path("in")), ["a.ready.txt", "a.tsv", "b.csv"]);
    api.set_handler(|_| MockResponse::new_ok());
    wait_until("the marker file is deleted", || list_file_names(environment.resolve_path("in")) == ["b.csv"]);
    assert_eq!(get_accepted_ids(&api), [0, 1]);
}
