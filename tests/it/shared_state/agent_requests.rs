//! Attributes the requests of one mock API to the agents that sent them.

use std::collections::HashSet;
use std::time::{Duration, Instant};

use crate::support::api::{MockApi, MockResponse, RecordedRequest};
use crate::support::rows::{assert_sessions_in_order, get_accepted_ids};
use crate::support::wait_until;

/// Returns a `target` block with `concurrency = 1`, whose query string identifies `agent`.
pub fn build_agent_target(api: &MockApi, agent: &str) -> String {
    format!("target {{ url = \"{}?{agent}\", concurrency = 1 }}\n", api.get_url())
}

pub fn get_agent_requests(api: &MockApi, agent: &str) -> Vec<RecordedRequest> {
    api.get_requests().into_iter().filter(|request| request.path.ends_with(&format!("?{agent}"))).collect()
}

pub fn start_delayed_api() -> MockApi {
    MockApi::with_handler(|_| MockResponse::new_ok().with_delay(Duration::from_millis(20)))
}

#[track_caller]
pub fn wait_for_agent_request(api: &MockApi, agent: &str) -> Instant {
    wait_until(&format!("agent {agent} sends a request"), || !get_agent_requests(api, agent).is_empty());
    get_agent_requests(api, agent)[0].received_at
}

#[track_caller]
pub fn wait_for_all_rows(api: &MockApi, row_count: usize) {
    api.set_handler(|_| MockResponse::new_ok());
    wait_until("every row arrives", || {
        api.get_event_count() >= row_count && HashSet::<usize>::from_iter(get_accepted_ids(api)).len() == row_count
    });
    assert_sessions_in_order(api);
}
