//! Retries that specifications prescribe: idempotency keys, `Retry-After`, repeated DELETEs and 413.

use std::collections::{HashMap, HashSet};
use std::time::Duration;

use super::create_environment;
use crate::support::api::{MockApi, MockResponse};
use crate::support::rows::{build_user_csv, list_dead_letter_ids};
use crate::support::{WAIT_TIMEOUT, wait_until};

#[test]
fn conflict_for_request_in_progress_is_retried_with_same_idempotency_key() {
    let in_progress_response =
        MockResponse::from_status(409).with_body(r#"{"title":"A request is outstanding for this Idempotency-Key"}"#);
    for responses in [
        [MockResponse::from_status(504), MockResponse::from_status(409), MockResponse::from_status(409)],
        [
            in_progress_response.clone(),
            in_progress_response,
            MockResponse::from_status(409).with_header("retry-after", 0),
        ],
    ] {
        let mut responses = responses.into_iter();
        let api = MockApi::with_handler(move |_| responses.next().unwrap_or_else(MockResponse::new_ok));
        create_environment(&api, "/rows", "batch.size = 10", &build_user_csv(0..10, 10)).run_once().assert_exit_code(0);
        let keys: HashSet<String> =
            api.get_requests().iter().map(|request| request.get_header("idempotency-key").to_owned()).collect();
        assert_eq!((api.get_requests().len(), keys.len(), api.get_event_count()), (4, 1, 10));
    }
}

#[test]
fn conflict_on_first_attempt_is_dead_lettered_without_retry() {
    let api = MockApi::with_handler(|_| MockResponse::from_status(409).with_body("the address is already in use"));
    let environment = create_environment(&api, "/rows", "", &build_user_csv(0..1, 1));
    environment.run_once().assert_exit_code(3);
    assert_eq!((api.get_requests().len(), list_dead_letter_ids(&environment)), (1, vec![0]));
}

#[test]
fn retry_after_delays_retry_for_any_status() {
    let responses = [200, 302, 400, 401, 403, 404, 409, 413, 422, 500]
        .map(|status| MockResponse::from_status(status).with_body(r#"{"ok":false}"#));
    let (row_count, mut attempted_paths) = (responses.len(), HashSet::new());
    let api = MockApi::with_handler(move |request| match attempted_paths.insert(request.path.clone()) {
        true => responses[request.path[1..].parse::<usize>().unwrap()].clone().with_header("retry-after", 2),
        false => MockResponse::new_ok(),
    });
    let environment = create_environment(&api, "/{id}", "concurrency = 10", &build_user_csv(0..row_count, 1));
    environment.run_once().assert_exit_code(0);
    assert_eq!(api.get_requests().len(), 2 * row_count);
    let mut first_attempts = HashMap::new();
    for request in api.get_requests() {
        // A lower bound, which a slow machine cannot violate.
        let delay = first_attempts
            .insert(request.path.clone(), request.received_at)
            .map(|first_attempt_time| request.received_at - first_attempt_time);
        assert!(
            delay.is_none_or(|delay| delay >= Duration::from_secs(2)),
            "{} was retried after {delay:?}",
            request.path
        );
    }
}

#[test]
fn not_found_completes_delete_only_after_unknown_outcome() {
    let first_statuses = HashMap::from([("/0", 504), ("/1", 500), ("/2", 404), ("/3", 503), ("/4", 429)]);
    let mut attempted_paths = HashSet::new();
    let api = MockApi::with_handler(move |request| {
        MockResponse::from_status(if attempted_paths.insert(request.path.clone()) {
            first_statuses[&*request.path]
        } else {
            404
        })
    });
    let environment = create_environment(&api, "/{id}", "method = DELETE", &build_user_csv(0..5, 1));
    environment.run_once().assert_exit_code(3);
    assert_eq!(list_dead_letter_ids(&environment), [2, 3, 4]);
}

#[test]
fn not_found_completes_delete_in_flight_during_crash() {
    let api = MockApi::with_handler(|_| MockResponse::from_status(204).with_delay(WAIT_TIMEOUT));
    let environment = create_environment(&api, "/{id}", "method = DELETE, concurrency = 2", &build_user_csv(0..4, 1));
    let agent = environment.start_agent();
    wait_until("two requests are in flight", || api.get_requests().len() == 2);
    agent.kill_process();
    api.set_handler(|_| MockResponse::from_status(404));
    environment.run_once().assert_exit_code(3);
    assert_eq!(list_dead_letter_ids(&environment), [2, 3]);
}

#[test]
fn batch_size_recovers_after_temporary_413() {
    let mut request_count = 0;
    let api = MockApi::with_handler(move |_| {
        request_count += 1;
        MockResponse::from_status(if request_count <= 4 { 413 } else { 200 })
    });
    create_environment(&api, "/rows", "batch.size = 100, concurrency = 1", &build_user_csv(0..3000, 1))
        .run_once()
        .assert_exit_code(0);
    let batch_sizes: Vec<usize> = api.get_requests().iter().map(|request| request.parse_events().len()).collect();
    assert_eq!(api.get_event_count(), 3000);
    assert!(batch_sizes[batch_sizes.len() - 5..].contains(&100), "{batch_sizes:?}");
}

#[test]
fn permanent_size_limit_is_rarely_exceeded_again() {
    let api =
        MockApi::with_handler(|request| MockResponse::from_status(if request.body.len() > 500 { 413 } else { 200 }));
    create_environment(&api, "/rows", "batch.size = 100, concurrency = 1", &build_user_csv(0..5000, 1))
        .run_once()
        .assert_exit_code(0);
    let rejected_count = api.get_requests().iter().filter(|request| request.status == 413).count();
    assert_eq!(api.get_event_count(), 5000);
    assert!(rejected_count < 25, "{rejected_count} of {} requests got 413", api.get_requests().len());
}
