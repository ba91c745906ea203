//! A graceful shutdown causes no duplicates. A crash resends a bounded number of rows with the same idempotency keys.

use std::collections::HashSet;
use std::time::Duration;

use crate::support::api::{MockApi, MockResponse};
use crate::support::rows::{self, assert_ids_delivered_once, assert_sessions_in_order, parse_event_ids};
use crate::support::wait_until;

#[test]
fn graceful_shutdown_causes_no_duplicates_while_earlier_row_is_retried() {
    for batch in ["", "batch { size = 7 }"] {
        let delayed_response = MockResponse::new_ok().with_delay(Duration::from_millis(5));
        let api = MockApi::with_handler(move |request| {
            if parse_event_ids(request).contains(&3) {
                MockResponse::from_status(503)
            } else {
                delayed_response.clone()
            }
        });
        let environment = rows::create_rows_environment(&api.build_target_block(batch), 3000, 500);
        for accepted_count in [500, 1250, 2000] {
            let agent = environment.start_agent();
            api.wait_for_events(accepted_count);
            agent.stop_process();
        }
        api.set_handler(|_| MockResponse::new_ok());
        environment.run_once().assert_exit_code(0);
        assert_ids_delivered_once(&api, 0..3000);
        assert_sessions_in_order(&api);
    }
}

#[test]
fn kill_resends_at_most_1000_events_with_same_idempotency_keys() {
    let api = MockApi::new();
    let environment = rows::create_rows_environment(&api.build_target_block(""), 5000, 300);
    let agent = environment.start_agent();
    api.wait_for_events(2000);
    agent.kill_process();
    environment.run_once().assert_exit_code(0);
    let requests = api.get_requests();
    let id_key_pairs: HashSet<_> =
        requests.iter().map(|request| (parse_event_ids(request)[0], request.get_header("idempotency-key"))).collect();
    assert_eq!(id_key_pairs.iter().map(|(id, _)| id).collect::<HashSet<_>>().len(), 5000);
    assert_eq!(id_key_pairs.len(), 5000);
    assert!(requests.len() <= 6000);
    assert_sessions_in_order(&api);
}

#[test]
fn shutdown_aborts_request_after_stop_timeout_and_row_is_resent() {
    let api = MockApi::with_handler(|_| MockResponse::from_status(504).with_delay(Duration::from_secs(600)));
    let environment = rows::create_rows_environment(
        &format!("stopTimeout = 500 ms\n{}", api.build_target_block("timeout = 10 minutes")),
        1,
        1,
    );
    let agent = environment.start_agent();
    wait_until("the request is in flight", || !api.get_requests().is_empty());
    agent.stop_process();
    assert!(environment.read_log().contains("timed out waiting for 1 request"));
    api.set_handler(|_| MockResponse::new_ok());
    environment.run_once().assert_exit_code(0);
    assert_ids_delivered_once(&api, 0..1);
}
