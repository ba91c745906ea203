//! Response classification: which statuses cause a retry, a hold or a dead letter.

use std::collections::{HashMap, HashSet};
use std::time::Duration;

use serde_json::json;

use crate::support::api::{MockApi, MockResponse};
use crate::support::rows::{self, assert_ids_delivered_once, assert_sessions_in_order, parse_event_ids};
use crate::support::{find_free_port, wait_until};

#[test]
fn request_matches_documented_format() {
    let api = MockApi::new();
    rows::create_rows_environment(&api.build_target_block("appId = shop, appSecret = \"open sesame\""), 1, 1)
        .run_once()
        .assert_exit_code(0);
    let [request] = &api.get_requests()[..] else { panic!("one request is expected") };
    assert_eq!((request.method.as_str(), request.path.as_str()), ("POST", "/event"));
    assert_eq!(request.get_header("content-type"), "application/json");
    assert_eq!(request.get_header("authorization"), "Basic c2hvcDpvcGVuIHNlc2FtZQ==");
    assert_eq!(request.get_header("idempotency-key").len(), 32);
    assert_eq!(
        request.get_body_text(),
        r#"{"sessionId":"u0","scenarioNames":["welcome"],"eventName":"signup","data":{"id":"0","user":"u0"}}"#
    );
}

#[test]
fn batches_are_encoded_as_json_array_or_ndjson() {
    for (format, content_type, body_prefix) in
        [("array", "application/json", "[{"), ("ndjson", "application/x-ndjson", "{")]
    {
        let api = MockApi::new();
        let target = api.build_target_block(&format!("batch {{ size = 100, format = {format} }}"));
        rows::create_rows_environment(&target, 250, 250).run_once().assert_exit_code(0);
        assert_ids_delivered_once(&api, 0..250);
        let mut sizes: Vec<usize> = api.get_requests().iter().map(|request| request.parse_events().len()).collect();
        sizes.sort();
        assert_eq!(sizes, [50, 100, 100]);
        assert!(
            api.get_requests()
                .iter()
                .all(|recorded_request| recorded_request.get_header("content-type") == content_type
                    && recorded_request.get_body_text().starts_with(body_prefix))
        );
    }
}

#[test]
fn transient_failures_are_retried_with_same_idempotency_key() {
    let mut failures = [408, 425, 429, 500, 502, 503, 504].map(MockResponse::from_status).to_vec();
    failures.extend([
        MockResponse::from_status(502).with_disconnect(),
        MockResponse::from_status(504).with_delay(Duration::from_secs(20)),
    ]);
    let row_count = failures.len();
    let mut attempted_ids = HashSet::new();
    let api = MockApi::with_handler(move |request| match parse_event_ids(request)[0] {
        id if attempted_ids.insert(id) => failures[id].clone(),
        _ => MockResponse::new_ok(),
    });
    let environment =
        rows::create_rows_environment(&api.build_target_block("timeout = 5 seconds"), row_count, row_count);
    environment.run_once().assert_exit_code(0);
    assert_ids_delivered_once(&api, 0..row_count);
    let keys: HashSet<(usize, String)> = api
        .get_requests()
        .iter()
        .map(|request| (parse_event_ids(request)[0], request.get_header("idempotency-key").to_owned()))
        .collect();
    assert_eq!(keys.len(), row_count, "each row must have one idempotency key");
    assert_eq!(keys.iter().map(|(_, key)| key).collect::<HashSet<_>>().len(), row_count, "keys must be unique");
}

#[test]
fn truncated_success_response_is_retried() {
    let mut is_first_request = true;
    let api = MockApi::with_handler(move |_| {
        if std::mem::take(&mut is_first_request) {
            MockResponse::new_ok().with_disconnect()
        } else {
            MockResponse::new_ok()
        }
    });
    rows::create_rows_environment(&api.build_target_block(""), 1, 1).run_once().assert_exit_code(0);
    assert_eq!(rows::get_accepted_ids(&api), [0, 0]);
}

#[test]
fn retry_after_header_delays_retry_and_is_logged() {
    let mut is_first_request = true;
    let api = MockApi::with_handler(move |_| match std::mem::take(&mut is_first_request) {
        true => MockResponse::from_status(429).with_header("retry-after", 2),
        false => MockResponse::new_ok(),
    });
    let environment = rows::create_rows_environment(&api.build_target_block(""), 1, 1);
    environment.run_once().assert_exit_code(0);
    let requests = api.get_requests();
    assert!(requests[1].received_at - requests[0].received_at >= Duration::from_secs(2));
    assert!(environment.read_log().contains("the requested retry delay is 2 s"));
}

#[test]
fn outage_is_logged_once_and_loses_no_rows() {
    let port = find_free_port();
    let environment =
        rows::create_rows_environment(&format!("target {{ url = \"http://127.0.0.1:{port}/event\" }}"), 500, 50);
    let agent = environment.start_agent();
    wait_until("the retry count exceeds 18", || environment.get_listener_status()["retries"].as_u64() > Some(18));
    assert_eq!(environment.get_listener_status()["state"], "retrying");
    let api = MockApi::with_port(port, |_| MockResponse::new_ok());
    environment.wait_for_log("the target accepts rows again");
    api.wait_for_events(500);
    agent.stop_process();
    assert_ids_delivered_once(&api, 0..500);
    assert_sessions_in_order(&api);
    assert_eq!(environment.read_log().matches("cannot connect to").count(), 1);
}

#[test]
fn configuration_error_statuses_hold_listener_until_resolved() {
    let redirect_api = MockApi::new();
    let build_redirect = |status| MockResponse::from_status(status).with_header("location", redirect_api.get_url());
    let cases = [
        (MockResponse::from_status(401), "appSecret"),
        (MockResponse::from_status(403), "appSecret"),
        (MockResponse::from_status(404), "`url`"),
        (MockResponse::from_status(405), "`url`"),
        (build_redirect(302), "redirects are never followed"),
        (build_redirect(307), "redirects are never followed"),
    ];
    let run_case = |(response, expected_fix): (MockResponse, &str)| {
        let api = MockApi::with_handler(move |_| response.clone());
        let environment = rows::create_rows_environment(&api.build_target_block(""), 100, 10);
        let agent = environment.start_agent();
        environment.wait_for_log(expected_fix);
        assert_eq!(environment.get_listener_status()["state"], "holding");
        api.set_handler(|_| MockResponse::new_ok());
        api.wait_for_events(100);
        agent.stop_process();
        assert_ids_delivered_once(&api, 0..100);
        assert!(environment.list_dead_letters().is_empty());
    };
    std::thread::scope(|scope| cases.into_iter().for_each(|case| _ = scope.spawn(move || run_case(case))));
    assert!(redirect_api.get_requests().is_empty());
}

#[test]
fn only_rejected_rows_of_batch_are_dead_lettered() {
    let rejection_statuses = HashMap::from([(7, 400), (8, 409), (250, 413), (999, 422)]);
    let rejected_ids: Vec<usize> = rejection_statuses.keys().copied().collect();
    let api = MockApi::with_handler(move |request| {
        match parse_event_ids(request).iter().find_map(|id| rejection_statuses.get(id)) {
            Some(&status) => MockResponse::from_status(status).with_body("not this one"),
            None => MockResponse::new_ok(),
        }
    });
    let environment = rows::create_rows_environment(&api.build_target_block("batch { size = 200 }"), 1000, 3);
    environment.run_once().assert_exit_code(3);
    assert_ids_delivered_once(&api, (0..1000).filter(|id| !rejected_ids.contains(id)));
    assert_sessions_in_order(&api);
    let dead_letters = environment.list_dead_letters();
    assert_eq!(dead_letters.len(), 4);
    let dead_letter =
        dead_letters.iter().find(|dead_letter| dead_letter["row"] == json!({ "id": "7", "user": "u1" })).unwrap();
    assert_eq!(dead_letter["place"], "rows.csv line 9");
    assert_eq!(dead_letter["answer"], "400 Bad Request not this one");
}

#[test]
fn oversized_batch_is_split() {
    let api = MockApi::with_handler(|request| {
        if request.body.len() > 5000 { MockResponse::from_status(413) } else { MockResponse::new_ok() }
    });
    rows::create_rows_environment(&api.build_target_block("batch { size = 500 }"), 5000, 100)
        .run_once()
        .assert_exit_code(0);
    assert_ids_delivered_once(&api, 0..5000);
    assert_sessions_in_order(&api);
}

#[test]
fn consecutive_rejections_hold_listener_and_bound_dead_letter_count() {
    let api = MockApi::with_handler(|_| MockResponse::from_status(422).with_body("unknown scenario"));
    let environment = rows::create_rows_environment(&api.build_target_block(""), 2000, 2000);
    let agent = environment.start_agent();
    environment.wait_for_log("the mapping is likely wrong");
    api.set_handler(|_| MockResponse::new_ok());
    wait_until("the file is archived", || environment.resolve_path("archive/rows.csv").exists());
    agent.stop_process();
    let dead_letter_count = environment.list_dead_letters().len();
    assert!((20..100).contains(&dead_letter_count), "dead letter count {dead_letter_count} is outside 20..100");
    environment.run_command(&["dead-letters", "replay"]).assert_exit_code(0);
    assert_ids_delivered_once(&api, 0..2000);
}

#[test]
fn retried_event_blocks_only_its_session() {
    let api = MockApi::with_handler(|request| {
        if parse_event_ids(request) == [0] { MockResponse::from_status(502) } else { MockResponse::new_ok() }
    });
    let environment = rows::create_rows_environment(&api.build_target_block(""), 3000, 10);
    let agent = environment.start_agent();
    api.wait_for_events(2700);
    assert!(!api.get_event_values("/sessionId").contains(&"u0".to_owned()));
    api.set_handler(|_| MockResponse::new_ok());
    api.wait_for_events(3000);
    agent.stop_process();
    assert_ids_delivered_once(&api, 0..3000);
    assert_sessions_in_order(&api);
}

#[test]
fn failing_listener_does_not_block_other_listeners() {
    let (failing_api, healthy_api) = (MockApi::with_handler(|_| MockResponse::from_status(401)), MockApi::new());
    let build_listener = |name: &str, api: &MockApi| {
        format!(
            "{{ name = {name}, inputPath = {name}, archivePath = done\n{}{} }}",
            rows::MAPPER,
            api.build_target_block("")
        )
    };
    let config = format!("listeners = [{}, {}]", build_listener("a", &failing_api), build_listener("b", &healthy_api));
    let environment = crate::support::environment::TestEnvironment::new(&config);
    environment.write_file("a/1.csv", rows::build_user_csv(0..10, 10));
    environment.write_file("b/1.csv", rows::build_user_csv(0..10, 10));
    let agent = environment.start_agent();
    environment.wait_for_log("returned 401");
    environment.write_file("b/2.csv", rows::build_user_csv(10..20, 10));
    healthy_api.wait_for_events(20);
    agent.stop_process();
    assert_ids_delivered_once(&healthy_api, 0..20);
}

#[test]
fn run_once_exits_after_one_minute_without_progress_and_loses_no_rows() {
    let api = MockApi::with_handler(|_| MockResponse::from_status(503));
    let environment = rows::create_rows_environment(&api.build_target_block(""), 10, 10).with_fake_monotonic_clock();
    let run = environment.spawn_command(&["run", "--once"]);
    environment.wait_for_log("returned 503");
    environment.write_file("clock-offset", "+60");
    assert_eq!(run.wait_for_exit(), 1);
    assert!(environment.read_log().contains("stopping the run after 60 s without progress"));
    api.set_handler(|_| MockResponse::new_ok());
    environment.run_once().assert_exit_code(0);
    assert_ids_delivered_once(&api, 0..10);
}

#[test]
fn session_id_is_optional_only_on_v2_endpoint() {
    let api = MockApi::new();
    let environment = rows::create_rows_environment(&api.build_target_block(""), 0, 1);
    let v1_config = rows::build_rows_listener(&api.build_target_block(""));
    let v2_config = v1_config.replace("/event\"", "/v2/event\"");
    let remove_session = |config: &str| config.replace("sessionId { type = name, value = user }", "");
    environment.write_config(&remove_session(&v1_config));
    environment.run_command(&["check", "--offline"]).assert_exit_code(2).assert_output_contains("sessionId: missing");
    for (config, row) in [(&v2_config, "0,ann"), (&v2_config, "1,"), (&remove_session(&v2_config), "2,bob")] {
        environment.write_config(config);
        environment.write_file("in/rows.csv", format!("id,user\n{row}\n"));
        environment.run_once().assert_exit_code(0);
    }
    let session_ids: Vec<_> = api.get_accepted_events().iter().map(|event| event.get("sessionId").cloned()).collect();
    assert_eq!(session_ids, [Some(json!("ann")), None, None]);
}
