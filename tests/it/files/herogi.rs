//! The file example from Herogi's documentation, in Herogi's listener configuration format.

use serde_json::{Value, json};

use super::list_file_names;
use crate::support::api::MockApi;
use crate::support::environment::TestEnvironment;

const MAPPED_PARAMS: &str = "params {\n type = \"name\"\n values = {\n p1 = \"fullname\"\n p2 = \"age\"\n }\n }";

fn create_example_environment(api: &MockApi, params: &str, second_column: &str) -> TestEnvironment {
    let mapper = crate::support::rows::build_herogi_mapper(params);
    let environment = TestEnvironment::new("");
    let root = environment.get_root().display();
    environment.write_config(&format!(
        r#"
        name = "listener"
        interval = 5 seconds
        inputPath = {root}/file/path
        archivePath = {root}/tmp/
        {mapper}
        {}"#,
        api.build_target_block("concurrency = 1")
    ));
    environment.write_file(
        "file/path/users.csv",
        format!("username,{second_column},age\nfunkyeng,Chris,29\ntd,Tyler Durden,34\n"),
    );
    environment
}

#[track_caller]
fn assert_event_data(params: &str, first_data: Value, second_data: Value) {
    let api = MockApi::new();
    let environment = create_example_environment(&api, params, "fullname");
    let previewed_events = environment.run_command(&["preview"]).assert_exit_code(0).parse_json_lines();
    environment.run_once().assert_exit_code(0);
    let build_event = |session: &str, data: Value| json!({"sessionId": session, "scenarioNames": ["scenario1", "scenario2"], "eventName": "registerEvent", "data": data});
    assert_eq!(api.get_accepted_events(), [build_event("funkyeng", first_data), build_event("td", second_data)]);
    assert_eq!(previewed_events, api.get_accepted_events());
    assert_eq!(list_file_names(environment.resolve_path("tmp")), ["users.csv"]);
    assert!(environment.read_log().contains("listener: users.csv: 2 rows sent in "));
}

#[test]
fn mapped_params_select_and_rename_columns() {
    assert_event_data(MAPPED_PARAMS, json!({"p1": "Chris", "p2": "29"}), json!({"p1": "Tyler Durden", "p2": "34"}));
}

#[test]
fn empty_params_produce_empty_data() {
    assert_event_data("params {\n type = \"name\"\n values = {\n\n }\n }", json!({}), json!({}));
}

#[test]
fn absent_params_include_all_columns() {
    assert_event_data(
        "",
        json!({"username": "funkyeng", "fullname": "Chris", "age": "29"}),
        json!({"username": "td", "fullname": "Tyler Durden", "age": "34"}),
    );
}

#[test]
fn documented_sample_file_is_rejected_with_column_list() {
    let api = MockApi::new();
    let environment = create_example_environment(&api, MAPPED_PARAMS, "name");
    let expected_message = "there is no column \"fullname\"; the columns found are username, name, age";
    environment.run_command(&["check"]).assert_exit_code(1).assert_output_contains(expected_message);
    environment.run_once().assert_exit_code(3);
    assert_eq!(api.get_event_count(), 0);
    assert!(environment.read_log().contains(expected_message));
    assert_eq!(list_file_names(environment.resolve_path("tmp/failed")), ["users.csv", "users.csv.error.txt"]);
    assert!(environment.read_file("tmp/failed/users.csv.error.txt").contains(expected_message));
}
