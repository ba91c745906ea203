//! The `lookup` step: ordering, concurrency, caching and error handling.

use std::collections::HashSet;
use std::time::Duration;

use serde_json::json;

use super::*;
use crate::support::wait_until;

#[test]
fn session_order_is_preserved_with_slow_and_failing_lookups() {
    let (api, mut rng, mut failed_paths) = (MockApi::new(), fastrand::Rng::with_seed(1), HashSet::new());
    let lookup_api = MockApi::with_handler(move |request| match rng.u32(..100) {
        failure_index @ 0..3 if failed_paths.insert(request.path.clone()) => [
            MockResponse::from_status(500),
            MockResponse::from_status(429),
            build_product_response(request).with_disconnect(),
        ][failure_index as usize]
            .clone(),
        _ => build_product_response(request).with_delay(Duration::from_millis(rng.u64(..10))),
    });
    let environment = create_environment(
        &api,
        &build_lookup_step(&lookup_api, "id", "concurrency = 32"),
        "a.csv",
        rows::build_user_csv(0..2500, 7),
    );
    environment.run_once().assert_exit_code(0);
    rows::assert_ids_delivered_once(&api, 0..2500);
    rows::assert_sessions_in_order(&api);
    assert!(
        list_event_data(&api)
            .iter()
            .all(|data| data["seller"] == format!("seller of {}", data["id"].as_str().unwrap()))
    );
}

#[test]
fn lookups_continue_into_next_batch_during_retry_and_shutdown_loses_no_rows() {
    let api = MockApi::new();
    let lookup_api = MockApi::with_handler(|request| {
        if get_product_id(request) == "5" { MockResponse::from_status(502) } else { build_product_response(request) }
    });
    let environment =
        create_environment(&api, &build_lookup_step(&lookup_api, "id", ""), "a.csv", rows::build_user_csv(0..1500, 7));
    let agent = environment.start_agent();
    wait_until("the last row is looked up", || {
        lookup_api.get_requests().iter().any(|request| get_product_id(request) == "1499")
    });
    environment.wait_for_log("returned 502");
    api.wait_for_events(5);
    agent.stop_process();
    rows::assert_ids_delivered_once(&api, 0..5);
    assert!(environment.resolve_path("in/a.csv").exists());

    lookup_api.set_handler(build_product_response);
    environment.run_once().assert_exit_code(0);
    rows::assert_ids_delivered_once(&api, 0..1500);
}

#[test]
fn in_flight_lookups_never_exceed_concurrency() {
    const RESPONSE_DELAY: Duration = Duration::from_millis(200);
    let (api, lookup_api) =
        (MockApi::new(), MockApi::with_handler(|request| build_product_response(request).with_delay(RESPONSE_DELAY)));
    create_environment(
        &api,
        &build_lookup_step(&lookup_api, "id", "concurrency = 4"),
        "a.csv",
        rows::build_user_csv(0..16, 1),
    )
    .run_once()
    .assert_exit_code(0);
    let requests = lookup_api.get_requests();
    assert_eq!(requests.len(), 16);
    assert!(requests.windows(5).all(|window| window[4].received_at - window[0].received_at >= RESPONSE_DELAY));
}

#[test]
fn identical_lookups_share_request_unless_cache_is_disabled() {
    for (settings, expected_request_count) in [("", 3), ("cache { size = 0 }", 60)] {
        let (api, lookup_api) = (MockApi::new(), MockApi::with_handler(build_product_response));
        create_environment(
            &api,
            &build_lookup_step(&lookup_api, "user", settings),
            "a.csv",
            rows::build_user_csv(0..60, 3),
        )
        .run_once()
        .assert_exit_code(0);
        assert_eq!((lookup_api.get_requests().len(), api.get_event_count()), (expected_request_count, 60));
        assert!(
            list_event_data(&api)
                .iter()
                .all(|data| data["seller"] == format!("seller of {}", data["user"].as_str().unwrap()))
        );
    }
}

#[test]
fn failed_lookup_dead_letters_row_and_default_replaces_missing_value() {
    let api = MockApi::new();
    let lookup_api = MockApi::with_handler(|request| match get_product_id(request) {
        "1" => MockResponse::from_status(404),
        "2" => MockResponse::new_ok().with_body("{}"),
        "3" => MockResponse::new_ok().with_body("plain text"),
        "4" => MockResponse::from_status(400).with_body("bad id"),
        "5" => MockResponse::new_ok().with_body(format!("\"{}\"", "x".repeat(1 << 20))),
        "6" => MockResponse::from_status(414),
        _ => build_product_response(request),
    });
    let environment =
        create_environment(&api, &build_lookup_step(&lookup_api, "id", ""), "a.csv", rows::build_user_csv(0..7, 1));
    environment.run_once().assert_exit_code(3);
    let permanent_failures = [
        ("a.csv line 5", "not JSON"),
        ("a.csv line 6", "400 Bad Request bad id"),
        ("a.csv line 7", "1 MiB"),
        ("a.csv line 8", "414"),
    ];
    let recoverable_failures = [("a.csv line 3", "404 Not Found"), ("a.csv line 4", "no value at /seller/name")];
    assert_dead_letters(&environment, &[&recoverable_failures[..], &permanent_failures].concat());

    environment.write_config(&build_config(&api, &build_lookup_step(&lookup_api, "id", "default { seller = nobody }")));
    environment.run_command(&["dead-letters", "replay"]).assert_exit_code(3);
    assert_eq!(api.get_event_values("/data/seller"), ["seller of 0", "nobody", "nobody"]);
    assert_dead_letters(&environment, &permanent_failures);
}

#[test]
fn lookup_preserves_number_precision_and_sends_credentials_and_headers() {
    let body = r#"{"n":12345678901234567890123,"a/b":[1.50,{"ok":true}],"none":null}"#;
    let (api, lookup_api) = (MockApi::new(), MockApi::with_handler(move |_| MockResponse::new_ok().with_body(body)));
    let settings = r#"fields { seller = "/none", n = "/n", price = "/a~1b/0", ok = "/a~1b/1/ok" }
        auth { bearer = "sesame-street" }
        headers { X-User = "{user}" }"#;
    create_environment(&api, &build_lookup_step(&lookup_api, "id", settings), "a.csv", "id,user\n1,a\n")
        .run_once()
        .assert_exit_code(0);
    assert_eq!(
        list_event_data(&api),
        [json!({"id": "1", "user": "a", "n": "12345678901234567890123", "price": "1.50", "ok": "true"})]
    );
    let request = &lookup_api.get_requests()[0];
    assert_eq!(
        [&request.method, request.get_header("authorization"), request.get_header("x-user")],
        ["GET", "Bearer sesame-street", "a"]
    );
}

#[test]
fn column_value_is_encoded_as_single_path_segment() {
    let (api, lookup_api) = (MockApi::new(), MockApi::with_handler(build_product_response));
    let environment = create_environment(
        &api,
        &build_lookup_step(&lookup_api, "id", ""),
        "a.csv",
        "id,user\n..,a\n,a\n../x,a\na/b?c#d,a\n",
    );
    environment.run_once().assert_exit_code(3);
    assert_eq!(lookup_api.get_requests().iter().map(get_product_id).collect::<Vec<_>>(), ["a%2Fb%3Fc%23d"]);
    assert_dead_letters(
        &environment,
        &[("a.csv line 2", ". or .."), ("a.csv line 3", "is empty"), ("a.csv line 4", ". or ..")],
    );
}

#[test]
fn wrong_credentials_hold_listener_and_fail_preview() {
    let (api, lookup_api) = (MockApi::new(), MockApi::with_handler(|_| MockResponse::from_status(401)));
    let environment =
        create_environment(&api, &build_lookup_step(&lookup_api, "id", ""), "a.csv", rows::build_user_csv(0..30, 3));
    environment
        .run_command(&["preview"])
        .assert_exit_code(1)
        .assert_output_contains("returned 401")
        .assert_output_contains("correct the credentials, such as `auth`");
    let agent = environment.start_agent();
    wait_until("the listener holds", || environment.get_listener_status()["state"] == "holding");
    assert_eq!(environment.get_listener_status()["problems"][0]["part"], "steps");
    lookup_api.set_handler(build_product_response);
    api.wait_for_events(30);
    environment.wait_for_log("the steps work again");
    agent.stop_process();
    rows::assert_ids_delivered_once(&api, 0..30);
    assert_dead_letters(&environment, &[]);
}

#[test]
fn retry_after_is_respected() {
    let (api, mut is_first_request) = (MockApi::new(), true);
    let lookup_api = MockApi::with_handler(move |request| match std::mem::take(&mut is_first_request) {
        true => MockResponse::from_status(429).with_header("Retry-After", 1),
        false => build_product_response(request),
    });
    create_environment(&api, &build_lookup_step(&lookup_api, "id", ""), "a.csv", rows::build_user_csv(0..1, 1))
        .run_once()
        .assert_exit_code(0);
    let requests = lookup_api.get_requests();
    assert!(requests[1].received_at - requests[0].received_at >= Duration::from_secs(1));
}

#[test]
fn failing_row_blocking_full_queue_is_distinguished_from_outage() {
    let api = MockApi::new();
    let lookup_api = MockApi::with_handler(|request| {
        if get_product_id(request) == "bad" { MockResponse::from_status(500) } else { build_product_response(request) }
    });
    let content = format!("id,user\n0,bad\n{}", format!("{},good\n", "9".repeat(1000)).repeat(8000));
    let environment = create_environment(&api, &build_lookup_step(&lookup_api, "user", ""), "a.csv", content);
    let _agent = environment.start_agent();
    wait_until("a lookup is repeated", || {
        lookup_api.get_requests().iter().filter(|request| get_product_id(request) == "good").count() > 2
    });
    assert_eq!(api.get_event_count(), 0);
}

#[test]
fn check_connects_to_server_without_sending_lookup() {
    let (api, lookup_api) = (MockApi::new(), MockApi::with_handler(build_product_response));
    let environment =
        create_environment(&api, &build_lookup_step(&lookup_api, "id", ""), "a.csv", rows::build_user_csv(0..1, 1));
    environment
        .run_command(&["check"])
        .assert_exit_code(0)
        .assert_output_contains("/products/{id}")
        .assert_output_contains("the lookup's server");
    assert!(lookup_api.get_requests().is_empty());
}

#[test]
fn html_response_holds_lookup_and_reported_failure_ignores_default() {
    let (api, lookup_api) =
        (MockApi::new(), MockApi::with_handler(|_| MockResponse::new_ok().with_body("<html>Sign in</html>")));
    let environment = create_environment(
        &api,
        &build_lookup_step(&lookup_api, "id", "default { seller = nobody }"),
        "a.csv",
        rows::build_user_csv(0..3, 1),
    );
    let agent = environment.start_agent();
    environment.wait_for_log("with an HTML page");
    agent.stop_process();
    lookup_api.set_handler(|request| {
        if get_product_id(request) == "1" {
            MockResponse::new_ok().with_body(r#"{"ok":false}"#)
        } else {
            build_product_response(request)
        }
    });
    environment.run_once().assert_exit_code(3);
    assert_dead_letters(&environment, &[("a.csv line 3", "the response reports a failure")]);
    rows::assert_ids_delivered_once(&api, [0, 2]);
}
