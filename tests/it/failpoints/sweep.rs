//! Runs a scenario once for each occurrence of a failpoint, and asserts the delivery guarantee after a crash.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io::Read;
use std::net::TcpStream;
use std::os::unix::process::ExitStatusExt;
use std::process::Stdio;
use std::thread;

use rustix::process::Signal;

use crate::support::api::{MockApi, MockResponse, RecordedRequest};
use crate::support::environment::{ChildProcess, TestEnvironment};
use crate::support::rows::{assert_sessions_in_order, parse_event_ids};
use crate::support::wait_until;

/// Every commit to the local store passes these, so their occurrences cover each caller's commits.
pub const LOCAL_COMMIT_FAILPOINTS: [&str; 2] = ["local_store.before_commit", "local_store.after_commit"];
/// The row that `reject_one_row` rejects.
pub const REJECTED_ID: usize = 1;
const CONCURRENT_OCCURRENCE_COUNT: usize = 5;
const STDERR_FILE: &str = "crash-stderr.txt";

/// Returns `None` if the failpoint did not fire, which ends the sweep.
type Scenario<'a> = dyn Fn(&Failpoint) -> Option<()> + Sync + 'a;

/// One occurrence of a failpoint, as `NAME:N`.
pub struct Failpoint(String);

impl Failpoint {
    pub fn new(name: &str, occurrence: usize) -> Self {
        Self(format!("{name}:{occurrence}"))
    }

    /// Returns `None` if the command completes before the failpoint fires.
    pub fn crash_command(&self, environment: &TestEnvironment, args: &[&str]) -> Option<()> {
        self.wait_for_crash(environment, self.spawn_command(environment, args))
    }

    pub fn crash_run(&self, environment: &TestEnvironment) -> Option<()> {
        self.crash_command(environment, &["run", "--once"])
    }

    /// Starts the agent and calls `start_request`. Returns `None` if the agent responds before the failpoint fires.
    pub fn crash_agent(&self, environment: &TestEnvironment, start_request: impl FnOnce() -> TcpStream) -> Option<()> {
        let count_starts = || environment.read_log().matches(" started, with ").count();
        let (initial_start_count, mut agent) = (count_starts(), self.spawn_command(environment, &["run"]));
        wait_until("the agent starts or exits", || count_starts() > initial_start_count || !agent.is_alive());
        if agent.is_alive() && start_request().read_exact(&mut [0]).is_ok() {
            agent.send_signal(Signal::TERM);
        }
        self.wait_for_crash(environment, agent)
    }

    fn spawn_command(&self, environment: &TestEnvironment, args: &[&str]) -> ChildProcess {
        let (mut command, stderr) =
            (environment.build_command(args), File::create(environment.resolve_path(STDERR_FILE)).unwrap());
        ChildProcess(command.env("ROWCAST_FAILPOINT", &self.0).stdout(Stdio::null()).stderr(stderr).spawn().unwrap())
    }

    fn wait_for_crash(&self, environment: &TestEnvironment, mut process: ChildProcess) -> Option<()> {
        wait_until("the process exits", || !process.is_alive());
        let (status, stderr) = (process.0.wait().unwrap(), environment.read_file(STDERR_FILE));
        if matches!(status.code(), Some(0 | 3)) {
            return None;
        }
        let has_fired = stderr.contains(&format!("failpoint {} fired", self.0));
        assert!(has_fired && status.signal() == Some(Signal::KILL.as_raw()), "{status}: {stderr}");
        Some(())
    }
}

/// Runs `scenario` for every occurrence of each of `names`. Each of them must fire at least once.
pub fn sweep_failpoints(names: &[&str], scenario: impl Fn(&Failpoint) -> Option<()> + Sync) {
    names.iter().for_each(|name| sweep_occurrences(name, 1, &scenario));
}

/// Like `sweep_failpoints`, for a scenario whose restart waits for a lease to expire or for a rebalance.
pub fn sweep_failpoints_concurrently(names: &[&str], scenario: impl Fn(&Failpoint) -> Option<()> + Sync) {
    thread::scope(|scope| {
        for name in names {
            scope.spawn(|| sweep_occurrences(name, CONCURRENT_OCCURRENCE_COUNT, &scenario));
        }
    });
}

fn sweep_occurrences(name: &str, thread_count: usize, scenario: &Scenario) {
    for first_occurrence in (1..).step_by(thread_count) {
        let outcomes: Vec<Option<()>> = thread::scope(|scope| {
            // A panic message contains the thread's name, which thus identifies the failpoint.
            let spawn_scenario = |occurrence| {
                let failpoint = Failpoint::new(name, occurrence);
                let builder = thread::Builder::new().name(failpoint.0.clone());
                builder.spawn_scoped(scope, move || scenario(&failpoint)).unwrap()
            };
            let threads: Vec<_> = (first_occurrence..first_occurrence + thread_count).map(spawn_scenario).collect();
            threads.into_iter().map(|thread| thread.join().expect("the scenario failed")).collect()
        });
        assert!(first_occurrence > 1 || outcomes[0].is_some(), "the scenario does not reach {name}");
        if outcomes.contains(&None) {
            return;
        }
    }
}

/// Runs the listeners to completion. The exit code 3 means that this run rejected a row or a file.
#[track_caller]
pub fn resume_run(environment: &TestEnvironment) {
    let output = environment.run_once();
    assert!([0, 3].contains(&output.exit_code), "{}", output.get_combined_output());
}

pub fn reject_one_row(request: &RecordedRequest) -> MockResponse {
    MockResponse::from_status(if parse_event_ids(request) == [REJECTED_ID] { 422 } else { 200 })
}

/// Asserts that the accepted rows are `expected_ids` in order, and that one crash resent each at most once, with the
/// same idempotency key.
#[track_caller]
pub fn assert_delivered_across_crash(api: &MockApi, expected_ids: impl IntoIterator<Item = usize>) {
    let mut keys_by_id = BTreeMap::<usize, Vec<String>>::new();
    for request in api.get_requests().iter().filter(|request| request.status == 200) {
        keys_by_id.entry(parse_event_ids(request)[0]).or_default().push(request.get_header("idempotency-key").into());
    }
    assert_eq!(BTreeSet::from_iter(keys_by_id.keys().copied()), BTreeSet::from_iter(expected_ids));
    for (id, keys) in keys_by_id {
        assert!(keys.len() <= 2 && keys.first() == keys.last(), "row {id} was sent with the keys {keys:?}");
    }
    assert_sessions_in_order(api);
}
