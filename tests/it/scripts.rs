//! start.sh, stop.sh and `rowcast receive`, run in a copy of the installation directory.

use std::io::{Read, Write};
use std::process::Command;

use crate::support::api::{MockApi, MockResponse, ResponseGate};
use crate::support::environment::{ChildProcess, CommandOutput, TestEnvironment};
use crate::support::{rows, wait_until};

/// Runs `command_line` in the environment's root. `$SOURCE` is the repository, `$ROWCAST_BIN` the binary under test.
pub fn run_shell(environment: &TestEnvironment, command_line: &str) -> CommandOutput {
    let mut bash = Command::new("bash");
    bash.args(["-euo", "pipefail", "-c", command_line])
        .current_dir(environment.get_root())
        .env_remove("ROWCAST_CONFIG");
    bash.env("SOURCE", env!("CARGO_MANIFEST_DIR")).env("ROWCAST_BIN", env!("CARGO_BIN_EXE_rowcast"));
    CommandOutput::from_command(&mut bash)
}

/// Runs `stop.sh` from the given subdirectory when dropped, to stop an agent that `start.sh` started.
pub struct StopGuard<'a>(pub &'a TestEnvironment, pub &'a str);

impl Drop for StopGuard<'_> {
    fn drop(&mut self) {
        run_shell(self.0, &format!("{}/stop.sh", self.1));
    }
}

pub fn add_scripts(environment: &TestEnvironment) -> StopGuard<'_> {
    run_shell(environment, r#"cp "$SOURCE"/st{art,op}.sh . && cp -r "$SOURCE/conf/demo" conf/"#).assert_exit_code(0);
    StopGuard(environment, ".")
}

#[test]
fn default_config_starts_single_agent_and_stops() {
    let environment = TestEnvironment::new(include_str!("../../conf/application.conf"));
    let _stop_guard = add_scripts(&environment);
    run_shell(&environment, "./stop.sh").assert_exit_code(0).assert_output_contains("not running");
    run_shell(&environment, "cd / && \"$OLDPWD/start.sh\"")
        .assert_exit_code(0)
        .assert_output_contains("/logs/application.log");
    let pid = environment.read_file("run/agent.pid");
    environment
        .run_command(&["status"])
        .assert_exit_code(0)
        .assert_output_contains(&format!("running (pid {})", pid.trim()));
    run_shell(&environment, "./start.sh").assert_exit_code(0).assert_output_contains("already running");
    run_shell(&environment, "./stop.sh").assert_exit_code(0).assert_output_contains("stopped rowcast");
    assert!(environment.read_log().contains("nothing to watch") && environment.read_log().ends_with(" stopped\n"));
    assert_eq!(environment.read_file("run/agent.err"), "");
    run_shell(&environment, "./start.sh")
        .assert_exit_code(0)
        .assert_output_contains("\n  ./stop.sh\n")
        .assert_output_contains("warning: there is nothing to watch");
    environment.run_command(&["preview"]).assert_exit_code(0).assert_output_contains("nothing to watch");
}

#[test]
fn failed_start_reports_cause() {
    let environment = TestEnvironment::new("stateDirr = x");
    let _stop_guard = add_scripts(&environment);
    run_shell(&environment, "./start.sh").assert_exit_code(2).assert_output_contains("did you mean `stateDir`?");
    run_shell(&environment, "./start.sh --demon").assert_exit_code(2).assert_output_contains("usage");
    environment.write_config("");
    let mut other_agent = environment.start_agent();
    run_shell(&environment, "./start.sh")
        .assert_exit_code(1)
        .assert_output_contains("already running on")
        .assert_output_contains("did not start");
    run_shell(&environment, "./stop.sh").assert_exit_code(0).assert_output_contains("not running");
    assert!(other_agent.is_alive());
}

#[test]
fn stop_script_waits_for_in_flight_requests_without_duplicates() {
    let gate = ResponseGate::default();
    let gated_response = MockResponse::new_ok().with_gate(&gate);
    let api = MockApi::with_handler(move |_| gated_response.clone());
    let environment = rows::create_rows_environment(&api.build_target_block(""), 100, 4);
    let _stop_guard = add_scripts(&environment);
    run_shell(&environment, "./start.sh").assert_exit_code(0);
    api.wait_for_events(4);
    std::thread::scope(|scope| {
        let stop_thread = scope.spawn(|| run_shell(&environment, "./stop.sh"));
        environment.wait_for_log("stopping, after the requests in flight");
        assert!(!stop_thread.is_finished());
        gate.release_responses();
        stop_thread.join().unwrap().assert_exit_code(0);
    });
    assert!(api.get_event_count() < 100);
    api.set_handler(|_| MockResponse::new_ok());
    run_shell(&environment, "./start.sh").assert_exit_code(0);
    wait_until("the file is archived", || !environment.resolve_path("in/rows.csv").exists());
    rows::assert_ids_delivered_once(&api, 0..100);
}

#[test]
fn process_with_reused_pid_is_never_signalled() {
    let environment = TestEnvironment::new("");
    let _stop_guard = add_scripts(&environment);
    let mut unrelated_process = ChildProcess(Command::new("sleep").arg("600").spawn().unwrap());
    environment.write_file("run/agent.pid", unrelated_process.0.id().to_string());
    run_shell(&environment, "./stop.sh").assert_exit_code(0).assert_output_contains("not running");
    run_shell(&environment, "./start.sh && ./stop.sh").assert_exit_code(0).assert_output_contains("stopped rowcast");
    assert!(unrelated_process.is_alive());
}

/// Starts `rowcast receive` with its stdout in `events.txt`. Returns the process and its address.
fn start_receiver(environment: &TestEnvironment, flags: &[&str]) -> (ChildProcess, String) {
    let create_file = |name| std::fs::File::create(environment.resolve_path(name)).unwrap();
    let mut command = environment.build_command(&["receive", "--listen", "127.0.0.1:0"]);
    let receiver_process = ChildProcess(
        command.args(flags).stdout(create_file("events.txt")).stderr(create_file("said.txt")).spawn().unwrap(),
    );
    wait_until("the receiver is listening", || environment.read_file("said.txt").contains("/event\n"));
    (receiver_process, environment.read_file("said.txt").split('/').nth(2).unwrap().to_owned())
}

fn send_rows(environment: &TestEnvironment, address: &str, settings: &str) {
    environment.write_config(&rows::build_rows_listener(&format!(
        "target {{ url = \"http://{address}/event\"\n{settings} }}"
    )));
    environment.write_file("in/rows.csv", rows::build_user_csv(0..10, 10));
    environment.run_once().assert_exit_code(0);
}

#[test]
fn receive_prints_one_line_per_event_for_any_batch_format() {
    let environment = TestEnvironment::new("");
    let (receiver_process, address) = start_receiver(&environment, &[]);
    environment
        .run_command(&["receive", "--listen", &address])
        .assert_exit_code(1)
        .assert_output_contains("is in use by another program");
    for batch in ["", "batch { size = 4, format = array }", "batch { size = 4, format = ndjson }"] {
        send_rows(&environment, &address, batch);
    }
    receiver_process.stop_process();
    let events = environment.read_file("events.txt");
    assert_eq!(events.lines().filter(|line| line.starts_with("{\"sessionId\"") && line.ends_with("}}")).count(), 30);
    assert!(environment.read_file("said.txt").contains("received 30 events in "));
}

#[test]
fn quiet_receive_only_counts_events() {
    let environment = TestEnvironment::new("");
    let (_receiver_process, address) = start_receiver(&environment, &["--quiet"]);
    send_rows(&environment, &address, "");
    let (mut stream, mut response) = (std::net::TcpStream::connect(address).unwrap(), String::new());
    stream.write_all(b"GET / HTTP/1.0\r\n\r\n").unwrap();
    stream.read_to_string(&mut response).unwrap();
    assert!(response.ends_with(r#"{"events":10,"requests":10}"#), "{response}");
    assert_eq!(environment.read_file("events.txt"), "");
}
