//! The log file and the log output on stderr.

use std::fs::{self, File};
use std::os::unix::fs::MetadataExt;
use std::process::Command;

use crate::support::api::{MockApi, MockResponse};
use crate::support::environment::{ChildProcess, TestEnvironment};
use crate::support::{rows, wait_until};

#[test]
fn log_lines_have_local_time_and_level_and_are_copied_to_stderr() {
    let api = MockApi::new();
    let environment = rows::create_rows_environment(&api.build_target_block(""), 3, 1).with_env("TZ", "Asia/Kolkata");
    let output = environment.run_once().assert_exit_code(0).assert_output_contains("3 rows sent");
    assert_eq!(output.stderr, environment.read_log());
    let line_pattern = regex::Regex::new(r"^\d{4}-\d\d-\d\d \d\d:\d\d:\d\d\.\d{3}\+05:30 INFO  \S").unwrap();
    assert!(environment.read_log().lines().all(|line| line_pattern.is_match(line)), "{}", environment.read_log());
    assert!(environment.read_log().ends_with(" stopped\n"));
}

#[test]
fn response_body_cannot_leak_secret_or_inject_log_line_at_debug_level() {
    let api = MockApi::with_handler(|_| MockResponse::from_status(401).with_body("bad key s3cr3t-value\nFORGED line"));
    let settings = api.build_target_block("appId = id, appSecret = s3cr3t-value") + "log { level = debug }";
    let environment = rows::create_rows_environment(&settings, 1, 1);
    let agent = environment.start_agent();
    environment.wait_for_log("bad key ***");
    agent.stop_process();
    assert!(
        environment.read_log().lines().all(|line| line.starts_with("20")) && !environment.read_log().contains("s3cr3t")
    );
    assert!(
        !environment.read_log().contains("sled") && !environment.read_log().contains("connecting to"),
        "{}",
        environment.read_log()
    );
}

#[test]
fn log_level_filters_lower_severity_lines() {
    let api = MockApi::new();
    let environment =
        rows::create_rows_environment(&(api.build_target_block("") + "log { level = warn, dir = elsewhere }"), 1, 1);
    environment.write_file("in/notes.pdf", "left alone");
    environment.run_once().assert_exit_code(0);
    let log = environment.read_file("elsewhere/application.log");
    assert!(log.contains(" WARN ") && !log.contains(" INFO "), "{log}");
}

#[test]
fn rotation_deletes_old_logs_and_preserves_unrelated_files() {
    let environment = TestEnvironment::new("log { maxFiles = 3 }");
    environment.write_file("logs/application.log", "another program's log");
    environment.write_file("logs/application-notes.log", "notes");
    (1..=9).for_each(|day| _ = environment.write_file(&format!("logs/application.log.2020-01-0{day}"), "old"));
    environment.run_once().assert_exit_code(0);
    let names: Vec<String> = fs::read_dir(environment.resolve_path("logs"))
        .unwrap()
        .map(|entry| entry.unwrap().file_name().into_string().unwrap())
        .collect();
    assert_eq!(names.iter().filter(|name| name.starts_with("application.log.")).count(), 3, "{names:?}");
    assert!(names.iter().any(|name| environment.read_file(&format!("logs/{name}")) == "another program's log"));
    assert_eq!(environment.read_file("logs/application-notes.log"), "notes");
}

#[test]
fn tail_follows_symlink_across_daily_rotation() {
    let environment = TestEnvironment::new("");
    let previous_log = environment.write_file("logs/application.log.2020-01-01", "yesterday\n");
    std::os::unix::fs::symlink(previous_log, environment.resolve_path("logs/application.log")).unwrap();
    let tail_output = File::create(environment.resolve_path("tail.txt")).unwrap();
    let mut tail = Command::new("tail");
    tail.args(["-F", "-s", "0.05"]).arg(environment.resolve_path("logs/application.log"));
    let _tail = ChildProcess(tail.stderr(tail_output.try_clone().unwrap()).stdout(tail_output).spawn().unwrap());
    wait_until("tail has started", || environment.read_file("tail.txt").contains("yesterday"));
    environment.run_once().assert_exit_code(0);
    wait_until("tail shows the new file", || environment.read_file("tail.txt").contains(" started, with "));
}

#[test]
fn journal_receives_only_warnings_and_errors_with_priority() {
    let api = MockApi::with_handler(|_| MockResponse::from_status(401));
    let environment = rows::create_rows_environment(&api.build_target_block(""), 1, 1);
    let stream_metadata = environment.write_file("stderr.txt", "").metadata().unwrap();
    let environment =
        environment.with_env("JOURNAL_STREAM", &format!("{}:{}", stream_metadata.dev(), stream_metadata.ino()));
    let agent = environment.start_agent();
    environment.wait_for_log("returned 401");
    agent.stop_process();
    let journal = environment.read_file("stderr.txt");
    assert!(journal.starts_with("<3>rows: ") && journal.lines().all(|line| line.starts_with('<')), "{journal}");
    // `JOURNAL_STREAM` is also inherited by processes whose stderr is not the journal.
    environment.write_config("");
    environment.run_once().assert_exit_code(0).assert_output_contains(" started, with ");
}

#[test]
fn log_directory_creation_error_names_setting() {
    let environment = TestEnvironment::new("log { dir = conf/application.conf/logs }");
    environment
        .run_once()
        .assert_exit_code(1)
        .assert_output_contains("cannot write the log in")
        .assert_output_contains("log { dir");
}

#[test]
fn unread_stderr_pipe_blocks_neither_log_file_nor_shutdown() {
    let api = MockApi::new();
    let environment = TestEnvironment::new(&rows::build_rows_listener(&api.build_target_block("")));
    // The log lines for these file names exceed the 64 KiB pipe buffer.
    let get_name = |id: usize| format!("{id:0200}.csv");
    (0..400).for_each(|id| {
        _ = environment.write_file(&format!("in/{}", get_name(id)), rows::build_user_csv(id..id + 1, 1))
    });
    let agent = ChildProcess(environment.build_command(&["run"]).stderr(std::process::Stdio::piped()).spawn().unwrap());
    wait_until("the log file has a line for each file", || {
        environment.read_log().matches(".csv: 1 row sent").count() == 400
    });
    agent.stop_process();
    assert!(environment.read_log().ends_with(" stopped\n"));
}
