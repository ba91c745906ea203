//! Tests commands on a node that runs no agent, or whose agent does not own the listener.

use super::cluster::{SharedDirectories, StateDatabase, get_cluster_status, wait_for_listener_counts};
use crate::support::api::{MockApi, MockResponse};
use crate::support::environment::TestEnvironment;
use crate::support::rows::{assert_ids_delivered_once, build_rows_listener, build_user_csv, parse_event_ids};
use crate::support::wait_until;

#[test]
fn send_offsets_dead_letters_and_status_work_from_any_node() {
    let (database, directories) = (StateDatabase::new(), SharedDirectories::new(1));
    let api = MockApi::with_handler(|request| {
        if parse_event_ids(request) == [3] {
            MockResponse::from_status(400).with_body("no")
        } else {
            MockResponse::new_ok()
        }
    });
    let [node_a, workstation] = ["a", "workstation"]
        .map(|name| database.create_node(name, &(api.build_target_block("") + &directories.build_listeners_config())));
    workstation.run_command(&["status"]).assert_exit_code(1).assert_output_contains("rowcast is not running");
    let _agent = node_a.start_agent();
    let file = directories.write_input_file(0, "rows.csv", build_user_csv(0..10, 2));
    wait_until("the file is archived", || !file.exists());
    wait_until("the row counts are published", || workstation.get_listener_status()["delivered"] == 9);
    workstation
        .run_command(&["status"])
        .assert_exit_code(3)
        .assert_output_contains("agent         a")
        .assert_output_contains("dead letters  1 row");
    workstation.run_command(&["offsets", "show"]).assert_exit_code(0).assert_output_contains("rows.csv");
    assert_eq!(workstation.list_dead_letters()[0]["place"], "rows.csv line 5");

    api.set_handler(|_| MockResponse::new_ok());
    workstation.run_command(&["dead-letters", "replay"]).assert_exit_code(0).assert_output_contains("1 row sent");
    workstation.write_file("more.csv", build_user_csv(10..20, 2));
    workstation.run_command(&["send", "l0", "more.csv"]).assert_exit_code(0).assert_output_contains("10 rows sent");
    workstation.run_command(&["offsets", "reset", "l0"]).assert_exit_code(0);
    directories.write_input_file(0, "last.csv", build_user_csv(20..30, 2));
    api.wait_for_events(30);
    assert_ids_delivered_once(&api, 0..30);
    assert!(node_a.list_dead_letters().is_empty());
}

#[test]
fn renamed_listener_keeps_shared_state_written_by_run_once() {
    let (database, directories, api) =
        (StateDatabase::new(), SharedDirectories::new(1), MockApi::with_handler(|_| MockResponse::from_status(400)));
    let config = api.build_target_block("") + &directories.build_listeners_config();
    let [node_a, node_b] = ["a", "b"].map(|name| database.create_node(name, &config));
    directories.write_input_file(0, "rows.csv", build_user_csv(0..2, 2));
    node_a.run_once().assert_exit_code(3);
    node_b.write_config(&(database.build_state_block("b") + &config.replace("name = l0", "name = renamed")));
    node_b.run_once().assert_exit_code(1).assert_output_contains("rowcast offsets move l0 renamed");
    node_b.run_command(&["offsets", "move", "l0", "renamed"]).assert_exit_code(0);
    node_b.run_command(&["dead-letters", "drop"]).assert_exit_code(0).assert_output_contains("renamed: dropped 2 rows");
}

#[test]
fn status_needs_no_password_with_local_agent_and_output_omits_password() {
    let (database, api) = (StateDatabase::new(), MockApi::new());
    let mut url = database.url.clone();
    url.set_password(None).unwrap();
    let state = database.build_state_block_for_url(&url, "a").replace(" }", ", password = ${STATE_PASSWORD} }");
    let wrong_password_node = TestEnvironment::new(&build_rows_listener(&(api.build_target_block("") + &state)))
        .with_env("STATE_PASSWORD", "not-the-password");
    let check_output = wrong_password_node
        .run_command(&["check"])
        .assert_exit_code(1)
        .assert_output_contains("correct `state.user` and `state.password`");
    assert!(!check_output.get_combined_output().contains("not-the-password"));

    let node = wrong_password_node.with_env("STATE_PASSWORD", database.url.password().unwrap());
    node.write_file("in/rows.csv", build_user_csv(0..1, 1));
    node.run_command(&["check"]).assert_exit_code(0).assert_output_contains("the first start creates its tables");
    let run_without_password = |args: &[&str]| {
        let output = node.build_command(args).env_remove("STATE_PASSWORD").output().unwrap();
        String::from_utf8([output.stdout, output.stderr].concat()).unwrap()
    };
    assert!(run_without_password(&["status"]).contains("${STATE_PASSWORD} is not set"));
    let _agent = node.start_agent();
    wait_for_listener_counts(&node, &[("a", 1)]);
    assert!(run_without_password(&["status"]).contains("running as 1 agent"));
    assert!(run_without_password(&["dead-letters", "list"]).contains("there are no dead letters"));
    node.run_command(&["run"]).assert_exit_code(1).assert_output_contains("already running");
    assert_eq!(get_cluster_status(&node)["running"], true);
}

#[test]
fn invalid_state_settings_are_reported() {
    let check_config =
        |state: &str| TestEnvironment::new(state).run_command(&["check", "--offline"]).assert_exit_code(2);
    check_config("state { }").assert_output_contains("state.url: missing");
    check_config("state { url = \"mysql://127.0.0.1/x\" }").assert_output_contains("state.url");
    check_config("state { url = \"postgres://127.0.0.1/x\", schema = \"a\\\"; b\" }")
        .assert_output_contains("state.schema");
}

#[cfg(not(feature = "kafka"))]
#[test]
fn build_without_kafka_rejects_buffer_config() {
    let node = TestEnvironment::new("buffer.kafka.brokers = \"127.0.0.1:1\"");
    node.run_command(&["check", "--offline"])
        .assert_exit_code(2)
        .assert_output_contains("built without Kafka")
        .assert_output_contains("--features kafka");
}

#[test]
fn replay_from_another_node_runs_concurrently_with_delivery() {
    let (database, directories, api) =
        (StateDatabase::new(), SharedDirectories::new(1), MockApi::with_handler(|_| MockResponse::from_status(422)));
    let config = api.build_target_block("") + &directories.build_listeners_config();
    let [agent_node, workstation] = ["runner", "workstation"].map(|name| database.create_node(name, &config));
    let _agent = agent_node.start_agent();
    let file = directories.write_input_file(0, "rows.csv", build_user_csv(0..1, 1));
    wait_until("the file is archived", || !file.exists());
    api.set_handler(|request| MockResponse::from_status(if parse_event_ids(request) == [0] { 503 } else { 200 }));
    let replay = workstation.spawn_command(&["dead-letters", "replay"]);
    wait_until("the replay sends its row", || api.get_requests().len() > 1);
    directories.write_input_file(0, "live.csv", build_user_csv(1..2, 1));
    api.wait_for_events(1);
    replay.send_signal(rustix::process::Signal::INT);
    assert_eq!(replay.wait_for_exit(), 1);
    agent_node.wait_for_log("replay through the shared store: 0 rows sent, 1 remaining");

    api.set_handler(|_| MockResponse::new_ok());
    workstation.write_config(&workstation.read_file("conf/application.conf").replace("/event", "/corrected"));
    workstation.run_command(&["dead-letters", "replay"]).assert_exit_code(0).assert_output_contains("1 row sent");
    assert_eq!(api.get_requests().last().unwrap().path, "/corrected");
}
