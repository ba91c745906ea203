//! `send`, `preview`, `check` and `offsets` on files.

use rustix::process::Signal;

use super::*;
use crate::support::rows::{assert_ids_delivered_once, get_accepted_ids};

#[test]
fn send_preserves_file_and_listener_position_and_is_repeatable() {
    let (environment, api) = create_inbox_environment("");
    environment.write_file("in/own.csv", build_user_csv(9..10, 1));
    environment.write_file("elsewhere/a.csv", build_user_csv(0..2, 1));
    environment
        .run_command(&["send", "rows", "elsewhere/a.csv"])
        .assert_exit_code(0)
        .assert_output_contains("2 rows sent");
    environment
        .run_command(&["send", "rows", "elsewhere/a.csv"])
        .assert_exit_code(0)
        .assert_output_contains("2 rows sent");
    assert_eq!(get_accepted_ids(&api), [0, 1, 0, 1]);
    assert_eq!(list_file_names(environment.resolve_path("elsewhere")), ["a.csv"]);
    environment.run_command(&["offsets", "show"]).assert_output_contains("no position yet");
}

#[test]
fn send_resumes_after_interruption_while_agent_runs() {
    let (environment, api) = create_inbox_environment("");
    environment.write_file("a.csv", build_user_csv(0..3000, 50));
    let _agent = environment.start_agent();
    accept_ids_below(&api, 1500);
    let send_process = environment.spawn_command(&["send", "rows", "a.csv"]);
    api.wait_for_events(1500);
    send_process.send_signal(Signal::INT);
    assert_eq!(send_process.wait_for_exit(), 1);
    assert!(environment.read_file("stderr.txt").contains("run the same command"));
    api.set_handler(|_| MockResponse::new_ok());
    environment.write_file("in/own.csv", build_user_csv(3000..3001, 1));
    api.wait_for_events(1501);
    environment.run_command(&["send", "rows", "a.csv"]).assert_exit_code(0).assert_output_contains("1,500 rows sent");
    assert_ids_delivered_once(&api, 0..3001);
}

#[test]
fn send_reports_invalid_files() {
    let (environment, _api) = create_inbox_environment("");
    environment.write_file("wrong.csv", "x,y\n1,2\n");
    environment.write_file("scan.pdf", "%PDF");
    for _ in 0..2 {
        environment
            .run_command(&["send", "rows", "wrong.csv"])
            .assert_exit_code(3)
            .assert_output_contains("the columns found are x, y");
    }
    environment.run_command(&["send", "rows", "scan.pdf"]).assert_exit_code(3).assert_output_contains("`format`");
    environment.run_command(&["send", "rows", "missing.csv"]).assert_exit_code(2).assert_output_contains("missing.csv");
    environment.run_command(&["send", "rows", "in"]).assert_exit_code(2).assert_output_contains("not a regular file");
}

fn run_in_terminal(environment: &TestEnvironment, arguments: &str) -> String {
    let command = format!("stty cols 100; '{}' {arguments}", env!("CARGO_BIN_EXE_rowcast"));
    let mut script = std::process::Command::new("script");
    script.args(["-qec", &command, "/dev/null"]).current_dir(environment.get_root()).stdin(std::process::Stdio::null());
    let output = script.env("TERM", "xterm").env_remove("ROWCAST_CONFIG").output().unwrap();
    String::from_utf8_lossy(&output.stdout).into_owned()
}

#[test]
fn progress_is_displayed_only_in_terminal() {
    let (environment, api) = create_inbox_environment("");
    api.set_handler(|_| MockResponse::new_ok().with_delay(Duration::from_millis(100)));
    environment.write_file("a.csv", build_user_csv(0..5, 1));
    let terminal_output = run_in_terminal(&environment, "preview --file a.csv");
    assert!(terminal_output.contains("reading a.csv") && terminal_output.contains("signup"), "{terminal_output}");
    assert_eq!(environment.run_command(&["preview", "--file", "a.csv"]).assert_exit_code(0).stderr, "");
    let terminal_output = run_in_terminal(&environment, "send rows a.csv");
    assert!(terminal_output.contains("% a.csv") && terminal_output.contains("5 rows sent"), "{terminal_output}");
    assert!(
        !environment
            .run_command(&["send", "rows", "a.csv"])
            .assert_exit_code(0)
            .get_combined_output()
            .contains("% a.csv")
    );
}

#[test]
fn preview_and_check_have_no_side_effects() {
    let (environment, api) = create_inbox_environment("");
    environment.write_file("in/a.csv", build_user_csv(0..2, 1));
    environment.write_file("in/b.csv", build_user_csv(2..12_000, 1));
    environment.write_file("c.csv", build_user_csv(7..8, 1));
    assert_eq!(
        environment.run_command(&["preview", "-n", "3"]).assert_exit_code(0).parse_json_lines()[2]["data"]["id"],
        "2"
    );
    assert_eq!(
        environment.run_command(&["preview", "--file", "c.csv"]).assert_exit_code(0).parse_json_lines()[0]["data"]["id"],
        "7"
    );
    environment
        .run_command(&["check"])
        .assert_exit_code(0)
        .assert_output_contains("contains 2 files")
        .assert_output_contains("a.csv has the columns");
    assert_eq!(list_file_names(environment.get_root()), ["c.csv", "conf", "in"]);
    assert_eq!((list_file_names(environment.resolve_path("in")).len(), api.get_event_count()), (2, 0));
}

#[test]
fn offsets_commands_skip_and_resend_file_rows() {
    let (environment, api) = create_inbox_environment("");
    environment.write_config(&format!(
        "name = rows\nsource = \"file:in?noop=true\"\n{}{}",
        rows::MAPPER,
        api.build_target_block("")
    ));
    environment.write_file("in/a.csv", build_user_csv(0..1205, 50));
    environment
        .run_command(&["offsets", "set", "rows", "1200"])
        .assert_exit_code(1)
        .assert_output_contains("users.csv:1200");
    environment
        .run_command(&["offsets", "set", "rows", "a.csv:1200"])
        .assert_exit_code(0)
        .assert_output_contains("skips up to 1,200 rows of a.csv");
    environment.run_once().assert_exit_code(0);
    environment
        .run_command(&["offsets", "set", "rows", "a.csv:1203"])
        .assert_exit_code(0)
        .assert_output_contains("resends 2 rows of a.csv");
    environment.run_once().assert_exit_code(0);
    environment
        .run_command(&["offsets", "reset", "rows"])
        .assert_exit_code(0)
        .assert_output_contains("resends 1,205 rows of 1 file");
    environment.run_once().assert_exit_code(0);
    let mut sent_ids = get_accepted_ids(&api);
    [0..5, 5..7, 7..1212].into_iter().for_each(|index_range| sent_ids[index_range].sort_unstable());
    assert!(sent_ids.into_iter().eq((1200..1205).chain(1203..1205).chain(0..1205)));
}
