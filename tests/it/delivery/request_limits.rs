//! `concurrency` and `rateLimit` are upper bounds. The benchmark measures whether delivery reaches them.

use std::time::Duration;

use crate::support::api::{MockApi, MockResponse};
use crate::support::rows::{self, assert_ids_delivered_once};

/// Returns the maximum number of requests received within any interval of length `window`.
fn count_peak_requests(api: &MockApi, window: Duration) -> usize {
    let arrival_times: Vec<_> = api.get_requests().iter().map(|request| request.received_at).collect();
    (0..arrival_times.len())
        .map(|start_index| {
            arrival_times[start_index..]
                .partition_point(|arrival_time| *arrival_time - arrival_times[start_index] < window)
        })
        .max()
        .unwrap()
}

#[test]
fn fixed_concurrency_is_never_exceeded() {
    let delay = Duration::from_millis(200);
    let api = MockApi::with_handler(move |_| MockResponse::new_ok().with_delay(delay));
    rows::create_rows_environment(&api.build_target_block("concurrency = 5"), 40, 40).run_once().assert_exit_code(0);
    assert_ids_delivered_once(&api, 0..40);
    assert!((2..=5).contains(&count_peak_requests(&api, delay)));
}

#[test]
fn rate_limit_throttles_requests() {
    let api = MockApi::new();
    let environment = rows::create_rows_environment(&api.build_target_block("rateLimit = 50"), 101, 101);
    let start_time = std::time::Instant::now();
    environment.run_once().assert_exit_code(0);
    assert_ids_delivered_once(&api, 0..101);
    assert!(start_time.elapsed() >= Duration::from_secs(2));
}
