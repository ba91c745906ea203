//! Model-based tests of the dispatcher and the tracker, with random target failures and process crashes.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::time::{Duration, Instant};

use super::dispatch::{DispatchBudget, DispatchDecision, Dispatcher, Job};
use super::keyed_queue::QueuedRow;
use super::tracker::{CheckpointTracker, RowOutcome};
use crate::contracts::{Checkpoint, Concurrency, ItemOutcome, RequestLimits, RetryCause, SendOutcome};
use crate::diagnostics::Error;
use crate::state::{ACKNOWLEDGED_PREFIX, WriteBatch, WriteOperation};

const ROW_COUNT: u64 = 400;
const POSITION_KEY: &[u8] = b"position";
const UNLIMITED_BUDGET: DispatchBudget = DispatchBudget { max_row_count: usize::MAX, can_send_partial_batch: true };

#[derive(Default)]
struct MemoryStore(BTreeMap<Vec<u8>, Vec<u8>>);

impl MemoryStore {
    fn commit_writes(&mut self, writes: &WriteBatch) {
        for operation in writes.iter().cloned() {
            match operation {
                WriteOperation::Put(key, value) => _ = self.0.insert(key, value),
                WriteOperation::Delete(key) => _ = self.0.remove(&key),
                WriteOperation::DeleteRange(range) => {
                    self.0.retain(|key, _| !(&range.start..&range.end).contains(&key))
                }
            }
        }
    }

    fn get_position(&self) -> u64 {
        self.0.get(POSITION_KEY).map_or(0, |value| u64::from_be_bytes(value[..].try_into().unwrap()))
    }

    fn get_acknowledged_ranges(&self) -> Vec<Vec<u8>> {
        self.0.iter().filter(|(key, _)| key.starts_with(ACKNOWLEDGED_PREFIX)).map(|(_, value)| value.clone()).collect()
    }
}

struct Simulation {
    random: fastrand::Rng,
    limits: RequestLimits,
    /// Each row's key and route, and whether the target rejects it.
    rows: Vec<(u64, u64, bool)>,
    store: MemoryStore,
    /// Rows that the target has accepted or permanently rejected.
    completed_rows: HashSet<u64>,
    /// The subset of `completed_rows` whose outcome is in `store`.
    committed_rows: HashSet<u64>,
    now: Instant,
}

impl Simulation {
    fn new(seed: u64) -> Self {
        let mut random = fastrand::Rng::with_seed(seed);
        let (key_count, route_count) = (random.choice([1, 5, 1000]).unwrap(), random.u64(1..3));
        let concurrency = random.choice([Concurrency::Auto, Concurrency::Fixed(1), Concurrency::Fixed(9)]).unwrap();
        let max_batch_rows = random.choice([1, 4, 50]).unwrap();
        let is_single_row_per_key = random.bool();
        let limits = RequestLimits {
            concurrency,
            max_batch_rows,
            has_one_row_per_key: is_single_row_per_key,
            ..RequestLimits::default()
        };
        let rows = (0..ROW_COUNT)
            .map(|_| (random.u64(..key_count), random.u64(..route_count), random.u8(..25) == 0))
            .collect();
        let (completed_rows, committed_rows) = Default::default();
        Self {
            random,
            limits,
            rows,
            store: MemoryStore::default(),
            completed_rows,
            committed_rows,
            now: Instant::now(),
        }
    }

    fn generate_outcome(&mut self, job: &Job) -> SendOutcome {
        let mut rows: Vec<u64> = job.rows.iter().map(|queued_row| queued_row.sequence).collect();
        rows.sort();
        let error = Error::new("", "");
        let causes = [RetryCause::Unavailable, RetryCause::Overloaded, RetryCause::Unknown];
        let is_rejected = rows.iter().any(|&row| self.rows[row as usize].2);
        let outcome = match self.random.usize(..16) {
            cause @ ..3 => return SendOutcome::Retry { cause: causes[cause], error, retry_after: None },
            3 => return SendOutcome::Hold(error),
            4..10 => {
                let mut outcomes = Vec::new();
                rows.retain(|&row| {
                    let is_retried = self.limits.has_one_row_per_key && self.random.u8(..4) == 0;
                    outcomes.push(match self.rows[row as usize].2 {
                        _ if is_retried => ItemOutcome::Retry { response: String::new(), retry_after: None },
                        true => ItemOutcome::Rejected(String::new()),
                        false => ItemOutcome::Delivered,
                    });
                    !is_retried
                });
                SendOutcome::PerRow(outcomes)
            }
            _ if is_rejected => SendOutcome::Rejected { response: String::new(), is_too_large: false },
            _ => SendOutcome::Delivered,
        };
        let is_split = matches!(outcome, SendOutcome::Rejected { .. }) && rows.len() > 1;
        for &row in rows.iter().filter(|_| !is_split) {
            let (key, route, _) = self.rows[row as usize];
            let pending_predecessor = (0..row).find(|&earlier_row| {
                self.rows[earlier_row as usize].0 == key && !self.completed_rows.contains(&earlier_row)
            });
            assert_eq!(pending_predecessor, None, "row {row} was sent before an earlier row of its key");
            assert_eq!(route, job.rows[0].route);
            assert!(!self.committed_rows.contains(&row), "row {row} was sent again after its outcome was committed");
            self.completed_rows.insert(row);
        }
        outcome
    }

    /// Simulates one process, from the committed state until a crash or the end of the rows.
    fn run_process(&mut self) {
        let (mut tracker, writes) =
            CheckpointTracker::from_stored_ranges(&self.store.get_acknowledged_ranges()).unwrap();
        self.store.commit_writes(&writes);
        let mut dispatcher = Dispatcher::new(&self.limits);
        let (mut next_sequence, mut spans) = (self.store.get_position(), HashMap::new());
        let (mut in_flight_jobs, mut uncommitted_rows) = (Vec::new(), Vec::new());
        for _ in 0..self.random.usize(..3000) {
            self.now += Duration::from_millis(self.random.u64(..300));
            match self.random.u8(..10) {
                0 if next_sequence < ROW_COUNT => {
                    let rows = next_sequence..ROW_COUNT.min(next_sequence + self.random.u64(1..40));
                    let span = tracker.register_rows(rows.clone().count());
                    next_sequence = rows.end;
                    for sequence in rows {
                        let (key, route, _) = self.rows[sequence as usize];
                        spans.insert(sequence, span);
                        match tracker.take_restored_acknowledgement(sequence.into()) {
                            true => tracker.acknowledge_row(span, sequence.into(), RowOutcome::AlreadyAcknowledged),
                            false => dispatcher.push(QueuedRow { sequence, key, route, byte_count: 1 }),
                        }
                    }
                    if next_sequence == ROW_COUNT || self.random.bool() {
                        let mut writes = WriteBatch::default();
                        writes.put_value(POSITION_KEY, next_sequence.to_be_bytes());
                        tracker.push_checkpoint(Checkpoint::new(writes));
                    }
                }
                1 => {
                    self.store.commit_writes(&tracker.take_progress().writes);
                    self.committed_rows.extend(uncommitted_rows.drain(..));
                    assert!(
                        (0..self.store.get_position()).all(|row| self.committed_rows.contains(&row)),
                        "the committed position is past an uncommitted row"
                    );
                }
                2..6 => in_flight_jobs.extend(dispatcher.take_next_job(self.now, UNLIMITED_BUDGET)),
                _ if !in_flight_jobs.is_empty() => {
                    let job = in_flight_jobs.swap_remove(self.random.usize(..in_flight_jobs.len()));
                    let outcome = self.generate_outcome(&job);
                    let acknowledged_rows =
                        match dispatcher.apply_outcome(job, outcome, Duration::from_millis(5), self.now) {
                            DispatchDecision::Delivered(queued_rows) => queued_rows,
                            DispatchDecision::DeadLettered { row: queued_row, .. } => vec![queued_row],
                            DispatchDecision::PerRow { completed_rows: completed, .. } => {
                                completed.into_iter().map(|(queued_row, _)| queued_row).collect()
                            }
                            DispatchDecision::Retry(_) => Vec::new(),
                        };
                    for QueuedRow { sequence, .. } in acknowledged_rows {
                        assert!(self.completed_rows.contains(&sequence));
                        tracker.acknowledge_row(spans[&sequence], sequence.into(), RowOutcome::Delivered);
                        uncommitted_rows.push(sequence);
                    }
                }
                _ => {}
            }
        }
    }
}

#[test]
fn rows_are_never_lost_reordered_or_resent_after_commit() {
    for seed in 0..60 {
        let mut simulation = Simulation::new(seed);
        for restart_count in 0.. {
            assert!(restart_count < 200, "seed {seed} makes no progress");
            simulation.run_process();
            if simulation.store.get_position() == ROW_COUNT {
                break;
            }
        }
        assert_eq!(
            simulation.store.get_acknowledged_ranges(),
            Vec::<Vec<u8>>::new(),
            "seed {seed}: acknowledged ranges were not deleted"
        );
    }
}

/// Simulates one hour in which row 0 always gets status 500 and the other rows get `other_outcome`.
/// Returns the time until a row is dead-lettered.
fn measure_dead_letter_delay(other_outcome: &SendOutcome) -> Option<Duration> {
    let (mut dispatcher, start_time) = (Dispatcher::new(&RequestLimits::default()), Instant::now());
    let server_error =
        SendOutcome::Retry { cause: RetryCause::ServerError, error: Error::new("", ""), retry_after: None };
    for second in 0..3600 {
        dispatcher.push(QueuedRow { sequence: second, key: second, route: 0, byte_count: 1 });
        let now = start_time + Duration::from_secs(second);
        while let Some(job) = dispatcher.take_next_job(now, UNLIMITED_BUDGET) {
            let outcome = if job.rows[0].sequence == 0 { &server_error } else { other_outcome };
            if let DispatchDecision::DeadLettered { .. } =
                dispatcher.apply_outcome(job, outcome.clone(), Duration::ZERO, now)
            {
                return Some(now - start_time);
            }
        }
    }
    None
}

#[test]
fn row_with_status_500_is_dead_lettered_after_ten_minutes_only_while_other_rows_succeed() {
    assert!((600..=631).contains(&measure_dead_letter_delay(&SendOutcome::Delivered).unwrap().as_secs()));
    let server_error =
        SendOutcome::Retry { cause: RetryCause::ServerError, error: Error::new("", ""), retry_after: None };
    assert_eq!(measure_dead_letter_delay(&server_error), None);
}

/// Sends one row whose first attempt gets `first_outcome` after `latency`, and whose retries get `later_outcome`.
/// Returns the seconds until it is dead-lettered.
fn measure_seconds_until_rejection(
    first_outcome: &SendOutcome,
    latency: Duration,
    later_outcome: &SendOutcome,
) -> Option<u64> {
    let (mut dispatcher, start_time) = (Dispatcher::new(&RequestLimits::default()), Instant::now());
    dispatcher.push(QueuedRow { sequence: 0, key: 0, route: 0, byte_count: 1 });
    (0..3600).find(|&second| {
        let now = start_time + Duration::from_secs(second);
        let outcome = if second == 0 { first_outcome } else { later_outcome };
        let decision = dispatcher
            .take_next_job(now, UNLIMITED_BUDGET)
            .map(|job| dispatcher.apply_outcome(job, outcome.clone(), latency, now));
        matches!(decision, Some(DispatchDecision::DeadLettered { .. }))
    })
}

#[test]
fn conflict_is_retried_only_while_earlier_attempt_can_be_in_progress() {
    let create_conflict =
        |is_transient| SendOutcome::Conflict { response: String::new(), is_transient, retry_after: None };
    let create_retry = |cause| SendOutcome::Retry { cause, error: Error::new("", ""), retry_after: None };
    for (first_outcome, latency_seconds, later_outcome, expected_seconds) in [
        (create_conflict(false), 0, create_conflict(false), 0..=0),
        (create_retry(RetryCause::Overloaded), 0, create_conflict(false), 1..=1),
        (create_retry(RetryCause::Unknown), 0, create_conflict(false), 16..=47),
        (create_retry(RetryCause::Unknown), 30, create_conflict(false), 121..=152),
        (create_conflict(true), 0, create_conflict(true), 600..=631),
    ] {
        let seconds =
            measure_seconds_until_rejection(&first_outcome, Duration::from_secs(latency_seconds), &later_outcome)
                .unwrap();
        assert!(
            expected_seconds.contains(&seconds),
            "{first_outcome:?}, then {later_outcome:?}: rejected after {seconds} s"
        );
    }
}
