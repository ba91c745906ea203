//! Listing, replaying and dropping dead letters, with the agent running or stopped.

use crate::support::api::{MockApi, MockResponse, RecordedRequest};
use crate::support::environment::TestEnvironment;
use crate::support::rows::{self, assert_ids_delivered_once, parse_event_ids};
use crate::support::wait_until;

fn reject_every_tenth_row(request: &RecordedRequest) -> MockResponse {
    if parse_event_ids(request)[0].is_multiple_of(10) {
        MockResponse::from_status(400).with_body("no tens")
    } else {
        MockResponse::new_ok()
    }
}

#[test]
fn replay_applies_current_mapping() {
    let api = MockApi::new();
    let environment = TestEnvironment::new(&rows::build_rows_listener(&api.build_target_block("")));
    environment.write_file("in/a.csv", "id,user,email\n1,,one@example.org\n2,u2,two@example.org\n");
    environment.run_once().assert_exit_code(3);
    environment
        .run_command(&["dead-letters", "list"])
        .assert_exit_code(0)
        .assert_output_contains("a.csv line 2: the sessionId is empty");

    environment.run_command(&["dead-letters", "replay"]).assert_exit_code(3);
    assert_eq!(
        environment.list_dead_letters()[0]["place"],
        "a.csv line 2",
        "a row that fails again keeps one dead letter"
    );
    assert_eq!(environment.list_dead_letters().len(), 1);

    environment
        .write_config(&rows::build_rows_listener(&api.build_target_block("")).replace("value = user", "value = email"));
    environment
        .run_command(&["dead-letters", "replay", "rows"])
        .assert_exit_code(0)
        .assert_output_contains("1 row sent");
    assert_eq!(api.get_event_values("/sessionId"), ["u2", "one@example.org"]);
    environment
        .run_command(&["dead-letters", "list"])
        .assert_exit_code(0)
        .assert_output_contains("there are no dead letters");
}

#[test]
fn replay_in_running_agent_uses_new_idempotency_keys_and_listener_continues() {
    let api = MockApi::with_handler(reject_every_tenth_row);
    let environment = rows::create_rows_environment(&api.build_target_block(""), 100, 100);
    let agent = environment.start_agent();
    wait_until("the file is archived", || environment.resolve_path("archive/rows.csv").exists());
    assert_eq!(environment.get_listener_status()["deadLetters"], 10);
    api.set_handler(|_| MockResponse::new_ok());
    environment.run_command(&["dead-letters", "replay"]).assert_exit_code(0).assert_output_contains("10 rows sent");
    environment.write_file("in/more.csv", rows::build_user_csv(100..110, 100));
    api.wait_for_events(110);
    assert_eq!(environment.get_listener_status()["deadLetters"], 0);
    agent.stop_process();
    assert_ids_delivered_once(&api, 0..110);
    let keys: Vec<String> = api
        .get_requests()
        .iter()
        .filter(|request| parse_event_ids(request) == [0])
        .map(|request| request.get_header("idempotency-key").into())
        .collect();
    assert_ne!(keys[0], keys[1]);
}

#[test]
fn listener_holds_at_max_rows_until_dead_letters_are_dropped() {
    let api = MockApi::with_handler(reject_every_tenth_row);
    let settings = format!("deadLetters {{ maxRows = 5 }}\n{}", api.build_target_block("concurrency = 1"));
    let environment = rows::create_rows_environment(&settings, 80, 80);
    let agent = environment.start_agent();
    environment.wait_for_log("the dead letter count (5) reached `deadLetters.maxRows` (5)");
    assert_eq!(api.get_requests().len(), 41);
    environment.run_command(&["dead-letters", "drop"]).assert_exit_code(0).assert_output_contains("dropped 5 rows");
    wait_until("the file is archived", || environment.resolve_path("archive/rows.csv").exists());
    agent.stop_process();
    assert_ids_delivered_once(&api, (0..80).filter(|id| id % 10 != 0));
    assert_eq!(environment.list_dead_letters().len(), 3);
}

#[test]
fn response_text_is_escaped_and_secrets_are_redacted() {
    let api = MockApi::with_handler(|request| {
        let response_body =
            format!("bad\nINFO forged \x1b[2J hunter2hunter2 {} {}", request.get_header("authorization"), request.path);
        MockResponse::from_status(400).with_body(response_body)
    });
    let target = format!("target {{ url = \"{}?apiKey=k3y-k3y-k3y\", appId = a, appSecret = ${{S}} }}", api.get_url());
    let environment = rows::create_rows_environment(&target, 1, 1).with_env("S", "hunter2hunter2");
    let commands: [&[&str]; 5] =
        [&["run", "--once"], &["check"], &["status"], &["dead-letters", "list"], &["dead-letters", "list", "--json"]];
    let all_output = commands.map(|command| environment.run_command(command).get_combined_output()).concat()
        + &environment.read_log();
    assert!(all_output.contains("forged"));
    let encoded_credentials = api.get_requests()[0].get_header("authorization").replace("Basic ", "");
    for forbidden_text in ["hunter2", "k3y-k3y", &encoded_credentials, "\nINFO forged", "\x1b[2J"] {
        assert!(!all_output.contains(forbidden_text), "the output contains {forbidden_text:?}:\n{all_output}");
    }
}
