//! `rowcast status`: its output, and its exit code for monitoring tools.

use crate::support::api::{MockApi, MockResponse};
use crate::support::environment::TestEnvironment;
use crate::support::http::{AdminClient, build_admin_block};
use crate::support::{rows, wait_until};

#[track_caller]
fn wait_for_status_exit_code(environment: &TestEnvironment, expected_code: i32) {
    wait_until(&format!("status exits with {expected_code}"), || {
        environment.run_command(&["status"]).exit_code == expected_code
    });
}

#[test]
fn status_reflects_agent_before_during_and_after_run() {
    let api = MockApi::new();
    let environment = rows::create_rows_environment(&api.build_target_block(""), 1200, 50);
    environment
        .run_command(&["status"])
        .assert_exit_code(1)
        .assert_output_contains("rowcast is not running")
        .assert_output_contains("rows: stopped")
        .assert_output_contains("never");
    assert!(!environment.resolve_path("state").exists());

    let agent = environment.start_agent();
    wait_until("all rows are delivered", || environment.get_listener_status()["recentFiles"][0]["delivered"] == 1200);
    wait_until("the listener is idle", || environment.get_listener_status()["state"] == "idle");
    let output = environment
        .run_command(&["status"])
        .assert_exit_code(0)
        .assert_output_contains(&format!("running (pid {})", agent.0.id()));
    assert!(
        !output
            .assert_output_contains("1,200 sent since the start")
            .assert_output_contains("backlog       0 rows")
            .get_combined_output()
            .contains("status page")
    );
    let document = environment.run_command(&["status", "--json"]).assert_exit_code(0).parse_json_lines().remove(0);
    assert!(document["running"] == true && document["healthy"] == true && document["page"].is_null(), "{document}");
    agent.stop_process();

    let document = environment.run_command(&["status", "--json"]).assert_exit_code(1).parse_json_lines().remove(0);
    assert!(document["running"] == false && document["healthy"] == false, "{document}");
    assert!(document["listeners"][0]["lastSuccess"].is_string(), "{document}");
}

#[test]
fn dead_letters_and_rejected_files_exit_with_3() {
    let api = MockApi::with_handler(|request| {
        if rows::parse_event_ids(request) == [2] { MockResponse::from_status(422) } else { MockResponse::new_ok() }
    });
    let environment = rows::create_rows_environment(&api.build_target_block(""), 5, 5);
    let _agent = environment.start_agent();
    wait_for_status_exit_code(&environment, 3);
    environment.run_command(&["status"]).assert_output_contains("1 row; see `rowcast dead-letters list`");
    environment.run_command(&["dead-letters", "drop"]).assert_exit_code(0);
    wait_for_status_exit_code(&environment, 0);

    environment.write_file("in/other.csv", "colour,size\nred,9\n");
    wait_for_status_exit_code(&environment, 3);
    environment
        .run_command(&["status"])
        .assert_output_contains("1 file since the start")
        .assert_output_contains("other.csv");
}

#[test]
fn status_exits_with_1_until_target_recovers() {
    let api = MockApi::with_handler(|_| MockResponse::from_status(503).with_body("down for repairs"));
    let environment = rows::create_rows_environment(&api.build_target_block(""), 3, 1);
    let _agent = environment.start_agent();
    wait_for_status_exit_code(&environment, 1);
    environment
        .run_command(&["status"])
        .assert_output_contains("rows: retrying")
        .assert_output_contains("down for repairs")
        .assert_output_contains("no data is lost");
    api.set_handler(|_| MockResponse::new_ok());
    wait_for_status_exit_code(&environment, 0);
    environment
        .run_command(&["status"])
        .assert_output_contains("last error")
        .assert_output_contains("down for repairs");
}

#[test]
fn source_without_rows_within_expect_every_is_overdue() {
    let api = MockApi::new();
    let settings = api.build_target_block("") + &build_admin_block("");
    let environment = TestEnvironment::new(&rows::build_rows_listener(&format!("{settings}expectEvery = 4 seconds")));
    std::fs::create_dir(environment.resolve_path("in")).unwrap();
    let agent = environment.start_agent();
    let admin = AdminClient::from_environment(&environment);
    wait_for_status_exit_code(&environment, 1);
    environment.run_command(&["status"]).assert_output_contains("no row within `expectEvery`; there has been none");
    assert!(
        admin.send_unauthenticated_request("GET /metrics", &[]).body.contains("rowcast_overdue{listener=\"rows\"} 1\n")
    );
    admin.send_unauthenticated_request("GET /healthz", &[]).assert_status(200);

    environment.write_file("in/late.csv", rows::build_user_csv(0..1, 1));
    admin.wait_for_field("overdue", false);
    admin.wait_for_field("overdue", true);
    agent.stop_process();
    environment.run_command(&["status"]).assert_output_contains("no row within `expectEvery`; the last came");
}
