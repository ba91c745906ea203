//! Soak tests that inject `kill -9` at random times, and other faults. `scripts/soak.sh` raises the kill count.

mod entities;
mod operations;
mod steps;
mod table;

use std::collections::HashMap;
use std::time::{Duration, Instant};

use fastrand::Rng;

use crate::support::api::{MockApi, MockResponse, RecordedRequest};
use crate::support::environment::TestEnvironment;
use crate::support::read_setting;
use crate::support::rows::{assert_sessions_in_order, parse_event_ids};

fn get_kill_count() -> usize {
    read_setting("ROWCAST_SOAK_KILLS", 8)
}

fn create_rng() -> Rng {
    Rng::with_seed(read_setting("ROWCAST_SOAK_SEED", 1) as u64)
}

/// Fails 1% of requests, with one of the retryable statuses 429, 500, 503 and 504.
fn create_fault_injector() -> impl FnMut(&RecordedRequest) -> Option<MockResponse> + Send + 'static {
    let mut random = create_rng();
    move |_| match random.u16(..400) {
        0 => Some(MockResponse::from_status(500)),
        1 => Some(MockResponse::from_status(503)),
        2 => Some(MockResponse::from_status(429).with_header("Retry-After", 0)),
        3 => Some(MockResponse::from_status(504).with_delay(Duration::from_millis(200))),
        _ => None,
    }
}

/// Starts an API with `create_fault_injector`. It also accepts some events and then disconnects during the response.
fn start_flaky_api() -> MockApi {
    let (mut inject_fault, mut random) = (create_fault_injector(), create_rng().fork());
    MockApi::with_handler(move |request| {
        inject_fault(request).unwrap_or(if random.u16(..400) == 0 {
            MockResponse::new_ok().with_disconnect()
        } else {
            MockResponse::new_ok()
        })
    })
}

/// Starts and kills the agent `get_kill_count()` times, and returns the end time of each run.
///
/// `prepare_run` is called after each spawn, to add input or inject a fault. Three of four runs end when `get_progress`
/// has increased by a random amount below `max_progress`. The others end during or shortly after startup.
fn run_kill_loop(
    environment: &TestEnvironment,
    max_progress: usize,
    get_progress: impl Fn() -> usize,
    mut prepare_run: impl FnMut(usize),
) -> Vec<Instant> {
    let mut random = create_rng();
    let run_agent = |run_index| {
        let mut agent = environment.spawn_command(&["run"]);
        prepare_run(run_index);
        let expected_progress = get_progress() + random.usize(1..max_progress);
        let deadline =
            Instant::now() + Duration::from_millis(if run_index % 4 == 3 { random.u64(..150) } else { 5000 });
        while get_progress() < expected_progress && Instant::now() < deadline {
            std::thread::sleep(Duration::from_millis(2));
        }
        assert!(agent.is_alive(), "the agent exited unexpectedly: {}", environment.read_file("stderr.txt"));
        agent.kill_process();
        // Requests that are still buffered in the API's sockets count towards this run.
        let mut previous_progress = usize::MAX;
        while std::mem::replace(&mut previous_progress, get_progress()) != previous_progress {
            std::thread::sleep(Duration::from_millis(40));
        }
        Instant::now()
    };
    (0..get_kill_count()).map(run_agent).collect()
}

/// Asserts that exactly `expected_ids` arrived, in order within each session, that no kill caused more than 1,000
/// duplicates, and that no idempotency key changed.
#[track_caller]
fn assert_delivery_guarantee(
    api: &MockApi,
    environment: &TestEnvironment,
    kill_times: &[Instant],
    expected_ids: Vec<usize>,
) {
    let mut last_deliveries: HashMap<usize, (usize, String)> = HashMap::new();
    let mut duplicate_counts = vec![0; kill_times.len() + 1];
    for request in api.get_requests().iter().filter(|request| request.status == 200) {
        let (run_index, key) = (
            kill_times.partition_point(|kill_time| *kill_time < request.received_at),
            request.get_header("idempotency-key"),
        );
        if let Some((previous_run_index, previous_key)) =
            last_deliveries.insert(parse_event_ids(request)[0], (run_index, key.to_owned()))
        {
            assert_eq!(key, previous_key, "the idempotency key of {} changed", request.get_body_text());
            duplicate_counts[previous_run_index] += usize::from(previous_run_index < run_index);
        }
    }
    let lost_ids: Vec<_> = expected_ids.iter().filter(|id| !last_deliveries.contains_key(id)).collect();
    assert!(lost_ids.is_empty(), "{} rows were lost; the first lost id is {}", lost_ids.len(), lost_ids[0]);
    assert_eq!(last_deliveries.len(), expected_ids.len());
    assert_sessions_in_order(api);
    assert!(environment.list_dead_letters().is_empty());
    let (max_duplicate_count, total_duplicate_count) =
        (duplicate_counts.iter().max().unwrap(), duplicate_counts.iter().sum::<usize>());
    assert!(
        (1..=1000).contains(max_duplicate_count),
        "expected a maximum of 1 to 1000 duplicates per kill, got {duplicate_counts:?}"
    );
    println!(
        "{} kills, {} rows, 0 lost, {total_duplicate_count} duplicates, at most {max_duplicate_count} per kill",
        kill_times.len(),
        expected_ids.len()
    );
}
