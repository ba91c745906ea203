//! The admin server: access control, API, health check and metrics.

use std::io::{Read, Write};
use std::os::unix::fs::PermissionsExt;
use std::process::Command;

use rustix::process::Signal;
use serde_json::json;

use crate::support::api::{MockApi, MockResponse, RecordedRequest, ResponseGate};
use crate::support::environment::{ChildProcess, TestEnvironment};
use crate::support::http::{self, AdminClient, HttpResponse, build_admin_block};
use crate::support::{rows, wait_until};

const API_ENDPOINTS: [&str; 8] = [
    "GET /api/listeners",
    "POST /api/listeners/rows/pause",
    "POST /api/listeners/rows/resume",
    "POST /api/listeners/rows/poll",
    "GET /api/listeners/rows/dead-letters",
    "POST /api/listeners/rows/dead-letters/replay",
    "DELETE /api/listeners/rows/dead-letters",
    "GET /api/anything-else",
];

fn start_agent(api: &MockApi, admin_settings: &str, row_count: usize) -> (TestEnvironment, ChildProcess, AdminClient) {
    let environment = rows::create_rows_environment(
        &(api.build_target_block("") + &build_admin_block(admin_settings)),
        row_count,
        10,
    );
    let agent = environment.start_agent();
    let admin = AdminClient::from_environment(&environment);
    (environment, agent, admin)
}

fn reject_every_fifth_row(request: &RecordedRequest) -> MockResponse {
    if rows::parse_event_ids(request)[0] % 5 == 4 {
        MockResponse::from_status(422).with_body("no such customer")
    } else {
        MockResponse::new_ok()
    }
}

fn run_promtool(args: &[&str], input: &str) {
    let program =
        std::env::var("ROWCAST_TEST_PROMTOOL").expect("ROWCAST_TEST_PROMTOOL is not set: run scripts/test.sh");
    let mut file = tempfile::NamedTempFile::new().unwrap();
    file.write_all(input.as_bytes()).unwrap();
    let mut command = Command::new(program);
    let output = command.args(args).current_dir(env!("CARGO_MANIFEST_DIR")).stdin(file.reopen().unwrap()).output();
    let output = output.unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&[output.stdout, output.stderr].concat()));
}

#[test]
fn generated_token_is_private_persistent_and_never_printed() {
    let api = MockApi::new();
    let (environment, agent, admin) = start_agent(&api, "", 1);
    let file = environment.resolve_path("state/admin-token");
    assert_eq!((file.metadata().unwrap().permissions().mode() & 0o777, admin.token.len()), (0o600, 32));
    let status = environment
        .run_command(&["status"])
        .assert_output_contains(&admin.get_url())
        .assert_output_contains("state/admin-token")
        .get_combined_output();
    let json = environment.run_command(&["status", "--json"]);
    assert_eq!(json.parse_json_lines()[0]["page"]["url"], admin.get_url());
    assert!(environment.read_log().contains("state/admin-token"));
    assert!(![status, json.get_combined_output(), environment.read_log()].concat().contains(&admin.token));
    agent.stop_process();

    let agent = environment.start_agent();
    AdminClient { token: admin.token, ..AdminClient::from_environment(&environment) }
        .send_request("GET /api/listeners")
        .assert_status(200);
    agent.stop_process();
    environment.write_file("state/admin-token", "\n");
    environment
        .run_command(&["run"])
        .assert_exit_code(1)
        .assert_output_contains("does not contain a valid token")
        .assert_output_contains("delete the file");
}

#[test]
fn every_api_endpoint_requires_configured_token() {
    let (api, token) = (MockApi::new(), "a-token-from-the-configuration");
    let (environment, _agent, admin) = start_agent(&api, &format!("token = {token}"), 1);
    assert!(!environment.resolve_path("state/admin-token").exists());
    assert!(environment.read_log().contains("`admin.token`") && !environment.read_log().contains(token));
    let invalid_headers =
        ["Bearer", &format!("Bearer {}", &token[..20]), &format!("Bearer {token}x"), &format!("Basic {token}")];
    for endpoint in API_ENDPOINTS {
        assert_eq!(
            admin.send_unauthenticated_request(endpoint, &[]).assert_status(401).get_header("www-authenticate"),
            "Bearer"
        );
        invalid_headers.iter().for_each(|value| {
            drop(admin.send_unauthenticated_request(endpoint, &[("Authorization", value)]).assert_status(401))
        });
    }
    admin
        .send_unauthenticated_request("GET /api/listeners", &[("Authorization", &format!("bearer {token}"))])
        .assert_status(200);
}

#[test]
fn invalid_settings_and_port_conflict_are_reported() {
    let api = MockApi::new();
    let settings = "admin { listen = 8686, token = short, hosts = [\"https://a.example\"] }";
    let environment = rows::create_rows_environment(&(api.build_target_block("") + settings), 1, 1);
    environment
        .run_command(&["run"])
        .assert_exit_code(2)
        .assert_output_contains("admin.listen")
        .assert_output_contains("at least 16 characters")
        .assert_output_contains("admin.hosts[0]");

    environment.write_config(&rows::build_rows_listener(&format!(
        "{}admin.listen = \"localhost:{}\"",
        api.build_target_block(""),
        api.port
    )));
    environment
        .run_command(&["run"])
        .assert_exit_code(1)
        .assert_output_contains("the admin server cannot listen on")
        .assert_output_contains("set `admin.listen`");
    assert_eq!(api.get_event_count(), 0);
    environment.run_once().assert_exit_code(0);
    assert_eq!(api.get_event_count(), 1, "`run --once` must not bind the admin port");
}

#[test]
fn unknown_hosts_and_cross_origin_requests_are_rejected() {
    let api = MockApi::new();
    let (_environment, _agent, admin) = start_agent(&api, "hosts = [\"Rowcast.Example.com\"]", 1);
    for path in ["/", "/healthz", "/metrics", "/api/listeners"] {
        let request_with_host =
            |host| HttpResponse::from_stream(admin.start_request(&format!("GET {path}"), &[("Host", host)]));
        for host in ["rebound.example:8686", "127.0.0.1.rebound.example", "localhost.rebound.example", "example."] {
            assert!(request_with_host(host).assert_status(421).body.contains("admin.hosts"));
        }
        for host in ["localhost:8686", "[::1]:8686", "192.0.2.1", "rowcast:8686", "rowcast.example.COM:443"] {
            let response = request_with_host(host).assert_status(200);
            assert!(response.get_header("content-security-policy").contains("frame-ancestors 'none'"));
            assert_eq!(response.get_header("access-control-allow-origin"), "");
        }
    }
    let request_pause =
        |header| HttpResponse::from_stream(admin.start_request("POST /api/listeners/rows/pause", &[header]));
    request_pause(("Origin", "https://other.example")).assert_status(403);
    request_pause(("Origin", "null")).assert_status(403);
    request_pause(("Sec-Fetch-Site", "same-site")).assert_status(403);
    assert_ne!(admin.get_first_listener()["state"], "paused");
    admin.send_unauthenticated_request("GET /", &[("Sec-Fetch-Site", "cross-site")]).assert_status(200);
    request_pause(("Origin", admin.get_url().trim_end_matches('/'))).assert_status(200);
}

#[test]
fn oversized_requests_are_rejected_and_slow_clients_time_out() {
    let api = MockApi::new();
    let (environment, _agent, admin) = start_agent(&api, "", 1);
    HttpResponse::from_stream(
        admin.start_request("POST /api/listeners/rows/poll", &[("Content-Length", "1000000000")]),
    )
    .assert_status(413);
    admin.send_unauthenticated_request("GET /", &[("Cookie", &"x".repeat(70_000))]).assert_status(431);

    // More clients than the server's connection limit, each with an incomplete request.
    let mut slow_clients: Vec<_> = (0..150).map(|_| http::open_connection(admin.port)).collect();
    slow_clients.iter_mut().for_each(|stream| stream.write_all(b"GET /healthz HTTP/1.1\r\n").unwrap());
    environment.write_file("in/more.csv", rows::build_user_csv(1..20, 3));
    api.wait_for_events(20);
    admin.send_unauthenticated_request("GET /healthz", &[]).assert_status(200);
    slow_clients[0].read_to_end(&mut Vec::new()).expect("the server must close the connection");
}

#[test]
fn api_pauses_resumes_and_polls_listener() {
    let api = MockApi::new();
    let settings = format!("{}{}interval = 1 hour\nwatch = false", api.build_target_block(""), build_admin_block(""));
    let environment = rows::create_rows_environment(&settings, 3, 1);
    let _agent = environment.start_agent();
    let admin = AdminClient::from_environment(&environment);
    wait_until("the first poll ends", || admin.get_first_listener()["lastPoll"].is_string());
    environment.write_file("in/second.csv", rows::build_user_csv(3..6, 1));
    admin.send_request("POST /api/listeners/rows/poll").assert_status(202);
    admin.wait_for_field("delivered", 6);

    admin.send_request("POST /api/listeners/rows/pause").assert_status(200);
    environment.write_file("in/third.csv", rows::build_user_csv(6..9, 1));
    assert_eq!(
        admin.send_request("POST /api/listeners/rows/poll").assert_status(409).parse_json()["fix"],
        "resume it first"
    );
    environment.run_command(&["status"]).assert_exit_code(0).assert_output_contains("rows: paused");
    admin.send_unauthenticated_request("GET /healthz", &[]).assert_status(200);
    assert_eq!(api.get_event_count(), 6);
    admin.send_request("POST /api/listeners/rows/resume").assert_status(200);
    api.wait_for_events(9);
    rows::assert_ids_delivered_once(&api, 0..9);
    assert!(admin.send_request("POST /api/listeners/nobody/pause").assert_status(404).body.contains("no listener"));
}

#[test]
fn api_lists_replays_and_drops_dead_letters() {
    let api = MockApi::with_handler(reject_every_fifth_row);
    let (environment, _agent, admin) = start_agent(&api, "", 25);
    admin.wait_for_field("deadLetters", 5);
    let list_dead_letters = |query: &str| admin.send_request(&format!("GET /api/listeners/rows/dead-letters{query}"));
    let first_page = list_dead_letters("?limit=3").assert_status(200).parse_json();
    let second_page =
        list_dead_letters(&format!("?limit=3&from={}", first_page["next"])).assert_status(200).parse_json();
    assert_eq!((&first_page["total"], &second_page["next"]), (&json!(5), &json!(null)));
    let pages = [&first_page, &second_page].map(|page| page["letters"].as_array().unwrap().clone());
    assert_eq!(pages.concat(), environment.list_dead_letters());
    ["?limit=0", "?limit=201", "?from=x", "?limt=3"]
        .iter()
        .for_each(|query| drop(list_dead_letters(query).assert_status(400)));

    api.set_handler(|request| {
        if rows::parse_event_ids(request) == [9] { MockResponse::from_status(422) } else { MockResponse::new_ok() }
    });
    let replay_summary =
        admin.send_request("POST /api/listeners/rows/dead-letters/replay").assert_status(200).parse_json();
    assert_eq!(
        replay_summary,
        json!({ "delivered": 4, "parked": 1, "filtered": 0, "skipped": 0, "superseded": 0, "remaining": 0 })
    );
    assert_eq!(
        admin.send_request("DELETE /api/listeners/rows/dead-letters").assert_status(200).parse_json(),
        json!({ "dropped": 1 })
    );
    assert_eq!((&admin.get_first_listener()["deadLetters"], environment.list_dead_letters().len()), (&json!(0), 0));

    environment.write_file("in/more.csv", rows::build_user_csv(25..30, 1));
    api.wait_for_events(29);
    rows::assert_ids_delivered_once(&api, (0..30).filter(|id| *id != 9));
}

#[test]
fn replay_survives_client_disconnect_and_commits_before_shutdown() {
    let api = MockApi::with_handler(reject_every_fifth_row);
    let (environment, agent, admin) = start_agent(&api, "", 5);
    admin.wait_for_field("deadLetters", 1);
    admin.wait_for_field("delivered", 4);
    let gate = ResponseGate::default();
    let gated_response = MockResponse::new_ok().with_gate(&gate);
    api.set_handler(move |_| gated_response.clone());
    let client = admin.start_request("POST /api/listeners/rows/dead-letters/replay", &[]);
    api.wait_for_events(5);
    drop(client);
    admin.send_request("DELETE /api/listeners/rows/dead-letters").assert_status(409);
    agent.send_signal(Signal::TERM);
    environment.wait_for_log("stopping, after the requests in flight");
    gate.release_responses();
    assert_eq!(agent.wait_for_exit(), 0);
    assert!(environment.read_log().contains("replay through the admin server: 1 row sent"));
    assert_eq!(environment.list_dead_letters().len(), 0);
}

#[test]
fn health_check_fails_while_listener_is_stuck() {
    let unauthorized_response = MockResponse::from_status(401).with_body("about u3");
    let unavailable_response = MockResponse::from_status(503).with_body("about u3");
    let gate = ResponseGate::default();
    let gated_response = MockResponse::new_ok().with_gate(&gate);
    for (response, stuck_after) in
        [(gated_response, "1 second"), (unauthorized_response, "1 hour"), (unavailable_response, "1 second")]
    {
        let api = MockApi::with_handler(move |_| response.clone());
        let (_environment, _agent, admin) = start_agent(&api, &format!("stuckAfter = {stuck_after}"), 1);
        wait_until("the health check fails", || admin.send_unauthenticated_request("GET /healthz", &[]).status == 503);
        assert_eq!(
            admin.send_unauthenticated_request("GET /healthz", &[]).parse_json(),
            json!({ "healthy": false, "stuck": ["rows"] })
        );
        let metrics = admin.send_unauthenticated_request("GET /metrics", &[]).body;
        assert!(metrics.contains("rowcast_stuck{listener=\"rows\"} 1\n") && !metrics.contains("u3"), "{metrics}");
        api.set_handler(|_| MockResponse::new_ok());
        gate.release_responses();
        wait_until("the health check passes", || admin.send_unauthenticated_request("GET /healthz", &[]).status == 200);
    }
}

#[test]
fn health_check_passes_during_outage_shorter_than_stuck_after() {
    let api = MockApi::with_handler(|_| MockResponse::from_status(503));
    let (_environment, _agent, admin) = start_agent(&api, "stuckAfter = 1 hour", 1);
    admin.wait_for_field("state", "retrying");
    admin.send_unauthenticated_request("GET /healthz", &[]).assert_status(200);
}

#[test]
fn metrics_have_expected_values_and_pass_promtool() {
    let mut is_first_request = true;
    let api = MockApi::with_handler(move |request| {
        if std::mem::take(&mut is_first_request) {
            MockResponse::from_status(503)
        } else {
            reject_every_fifth_row(request)
        }
    });
    let name = r#""say \"hi\" \\ ü/?""#;
    let environment = rows::create_rows_environment(
        &format!("{}{}name = {name}", api.build_target_block(""), build_admin_block("")),
        20,
        10,
    );
    let _agent = environment.start_agent();
    let admin = AdminClient::from_environment(&environment);
    admin.wait_for_field("deadLetters", 4);
    admin.wait_for_field("delivered", 16);
    admin.send_request("POST /api/listeners/say%20%22hi%22%20%5C%20%C3%BC%2F%3F/pause").assert_status(200);

    let metrics = admin.send_unauthenticated_request("GET /metrics", &[]).assert_status(200).body;
    run_promtool(&["check", "metrics"], &metrics);
    let get_metric_value = |family: &str, labels: &str| -> f64 {
        let series = format!("rowcast_{family}{{listener={name}{labels}}} ");
        metrics.lines().find_map(|line| line.strip_prefix(&series)).expect(&series).parse().unwrap()
    };
    let request_count = api.get_requests().len() as f64;
    assert_eq!(get_metric_value("rows_delivered_total", ""), 16.0);
    assert_eq!((get_metric_value("rows_parked_total", ""), get_metric_value("dead_letters", "")), (4.0, 4.0));
    assert_eq!((get_metric_value("retries_total", ""), get_metric_value("backlog_rows", "")), (1.0, 0.0));
    assert_eq!(get_metric_value("backlog_unread_rows", ""), 0.0);
    assert_eq!(get_metric_value("request_duration_seconds_count", ""), request_count);
    assert_eq!(get_metric_value("request_duration_seconds_bucket", ",le=\"+Inf\""), request_count);
    assert_eq!(
        (get_metric_value("state", ",state=\"paused\""), get_metric_value("state", ",state=\"idle\"")),
        (1.0, 0.0)
    );
    assert!((0.0..600.0).contains(&get_metric_value("last_success_age_seconds", "")));

    let documents = [include_str!("../../conf/alerts.yml"), include_str!("../../docs/reference/metrics.md")];
    let metric_pattern = regex::Regex::new("rowcast_[a-z_]+").unwrap();
    for document in documents {
        for metric_name in metric_pattern.find_iter(document) {
            assert!(
                metrics.contains(&format!("\n{}", metric_name.as_str())),
                "there is no metric {}",
                metric_name.as_str()
            );
        }
    }
}

#[test]
fn alert_rules_pass_promtool_check_and_unit_tests() {
    run_promtool(&["check", "rules", "conf/alerts.yml"], "");
    run_promtool(&["test", "rules", "tests/alerts.test.yml"], "");
}
