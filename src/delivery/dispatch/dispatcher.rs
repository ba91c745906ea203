//! Batches queued rows into jobs, and schedules their attempts and retries. It performs no I/O.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use super::job::{DispatchDecision, Job, KeyHistory, RetryHistory, ServerErrorHistory};
use crate::contracts::{RequestLimits, RetryCause, SendOutcome};
use crate::delivery::backoff::Backoff;
use crate::delivery::batch_limit::BatchLimit;
use crate::delivery::concurrency::ConcurrencyLimit;
use crate::delivery::keyed_queue::{KeyedQueue, QueuedRow};
use crate::diagnostics::{Error, text};

/// This many consecutive failures of distinct requests indicate an outage of the target rather than invalid rows.
const OUTAGE_FAILURE_COUNT: u32 = 16;
const SPLIT_SERVER_ERROR_COUNT: u32 = 4;
const DEAD_LETTER_SERVER_ERROR_COUNT: u32 = 10;
const SERVER_ERROR_TIMEOUT: Duration = Duration::from_secs(600);
/// The reason that is stored in the dead letter of a row that caused server errors for `SERVER_ERROR_TIMEOUT`.
const SERVER_ERROR_REASON: &str = "the target kept failing on it while it accepted others";

/// While the target accepts no requests, one probe request at a time tests whether it has recovered.
#[derive(Debug)]
struct ProbeState {
    backoff: Backoff,
    failure_count: u32,
    next_probe_time: Instant,
    /// The target rejects the rows themselves, so each probe is a single row from later in the queue.
    is_rejecting_rows: bool,
}

/// The caller's current constraints on the next request.
#[derive(Clone, Copy, Debug)]
pub struct DispatchBudget {
    /// The number of additional rows that may be sent without a commit.
    pub max_row_count: usize,
    /// Whether to send a batch that is not full.
    pub can_send_partial_batch: bool,
}

/// The batching, retry and hold state of one input. Rows with the same key are never in two jobs at once.
pub struct Dispatcher {
    pub(super) queue: KeyedQueue,
    concurrency_limit: ConcurrencyLimit,
    max_batch_rows: usize,
    pub(super) batch_limit: BatchLimit,
    is_single_row_per_key: bool,
    in_flight_count: usize,
    /// Rows that are in flight, or that await a retry after an attempt that the target may have received.
    in_doubt_row_count: usize,
    failing_job_count: usize,
    /// Keyed by the sequence of the first row, so that the oldest job is sent first.
    ready_jobs: BTreeMap<u64, Job>,
    delayed_jobs: BTreeMap<(Instant, u64), Job>,
    probe_state: Option<ProbeState>,
    /// A requested retry delay pauses all requests, until a success shows that it applied to one request only.
    pause_end_time: Option<Instant>,
    success_count: u64,
    outage_count: u64,
    consecutive_failure_count: u32,
    pub(super) consecutive_rejection_count: u32,
    pub(super) should_hold_on_rejections: bool,
}

impl Dispatcher {
    /// Consecutive rejections put delivery on hold, unless `disable_rejection_hold` is called.
    pub fn new(limits: &RequestLimits) -> Self {
        Self {
            queue: KeyedQueue::default(),
            concurrency_limit: ConcurrencyLimit::new(limits.concurrency),
            max_batch_rows: limits.max_batch_rows,
            batch_limit: BatchLimit::new(limits.max_batch_bytes),
            is_single_row_per_key: limits.has_one_row_per_key,
            in_flight_count: 0,
            in_doubt_row_count: 0,
            failing_job_count: 0,
            ready_jobs: BTreeMap::new(),
            delayed_jobs: BTreeMap::new(),
            probe_state: None,
            pause_end_time: None,
            success_count: 0,
            outage_count: 0,
            consecutive_failure_count: 0,
            consecutive_rejection_count: 0,
            should_hold_on_rejections: true,
        }
    }

    /// Rows must be pushed in ascending order of `sequence`.
    pub fn push(&mut self, row: QueuedRow) {
        self.queue.push(row);
    }

    /// Makes consecutive rejections dead-letter their rows without putting delivery on hold.
    pub fn disable_rejection_hold(self) -> Self {
        Self { should_hold_on_rejections: false, ..self }
    }

    /// Withholds the row `sequence` until `unblock_row`. Call it before the row is pushed.
    pub fn block_row(&mut self, sequence: u64) {
        self.queue.block_row(sequence);
    }

    /// Has no effect if the row `sequence` is not blocked.
    pub fn unblock_row(&mut self, sequence: u64) {
        self.queue.unblock_row(sequence);
    }

    /// Removes `removed_rows` from a job that `take_next_job` has just returned. Returns `None` if no row remains.
    pub fn remove_rows(&mut self, mut job: Job, removed_rows: &[QueuedRow]) -> Option<Job> {
        job.rows.retain(|row| !removed_rows.contains(row));
        self.in_doubt_row_count -= removed_rows.len();
        let is_last_of_key = |row: &&QueuedRow| job.rows.iter().all(|remaining_row| remaining_row.key != row.key);
        self.queue.release_keys(&Vec::from_iter(removed_rows.iter().filter(is_last_of_key).copied()));
        if !job.rows.is_empty() {
            return Some(job);
        }
        self.in_flight_count -= 1;
        self.unregister_job(&mut job);
        None
    }

    /// True while a requested retry delay pauses all requests.
    pub fn is_paused(&self, now: Instant) -> bool {
        self.pause_end_time.is_some_and(|end_time| now < end_time)
    }

    /// Returns the current maximum number of in-flight requests.
    pub fn get_concurrency_limit(&self) -> usize {
        self.concurrency_limit.get()
    }

    /// Counts the rows without an outcome that the target may already have received.
    pub fn get_in_doubt_row_count(&self) -> usize {
        self.in_doubt_row_count
    }

    /// True when more rows would keep more requests in flight.
    pub fn should_read_rows(&self) -> bool {
        !self.queue.has_ready() || self.queue.get_queued_row_count() < 2 * self.max_batch_rows.max(500)
    }

    /// True when no reported error is still active.
    pub fn is_healthy(&self) -> bool {
        self.failing_job_count == 0 && (self.probe_state.is_none() || self.is_empty())
    }

    fn is_empty(&self) -> bool {
        self.in_flight_count + self.queue.get_queued_row_count() + self.ready_jobs.len() + self.delayed_jobs.len() == 0
    }

    /// Returns the next time after `now` at which `take_next_job` can yield a job without a new outcome.
    pub fn get_wakeup_time(&self, now: Instant) -> Option<Instant> {
        let retry_time = self.delayed_jobs.first_key_value().map(|((time, _), _)| *time);
        let probe_time = self.probe_state.as_ref().map(|probe_state| probe_state.next_probe_time);
        [retry_time, probe_time, self.pause_end_time].into_iter().flatten().filter(|time| *time > now).min()
    }

    /// Returns the next request, or `None` if the limits, a pause or `budget` allow none at `now`.
    pub fn take_next_job(&mut self, now: Instant, budget: DispatchBudget) -> Option<Job> {
        while let Some(entry) = self.delayed_jobs.first_entry().filter(|entry| entry.key().0 <= now) {
            let ((_, first_sequence), mut job) = entry.remove_entry();
            job.history.earliest_retry_time = None;
            self.ready_jobs.insert(first_sequence, job);
        }
        if self.in_flight_count >= self.concurrency_limit.get() || self.is_paused(now) {
            return None;
        }
        let mut job = match &self.probe_state {
            None => self.take_ready_job(budget).or_else(|| self.take_new_job(budget))?,
            Some(probe_state) if self.in_flight_count > 0 || now < probe_state.next_probe_time => return None,
            Some(ProbeState { is_rejecting_rows: true, .. }) => self.take_single_row_job(budget)?,
            // Prefer new rows: the rows that have failed may have errors that are unrelated to the outage.
            Some(_) => self.take_new_job(budget).or_else(|| self.take_ready_job(budget))?,
        };
        self.set_in_doubt(&mut job, true);
        self.in_flight_count += 1;
        self.concurrency_limit.record_send(self.in_flight_count);
        Some(job)
    }

    fn take_ready_job(&mut self, budget: DispatchBudget) -> Option<Job> {
        let is_allowed = |job: &Job| job.history.is_in_doubt || job.rows.len() <= budget.max_row_count;
        let first_sequence = *self.ready_jobs.iter().find(|(_, job)| is_allowed(job))?.0;
        self.ready_jobs.remove(&first_sequence)
    }

    fn take_new_job(&mut self, budget: DispatchBudget) -> Option<Job> {
        let has_enough_rows = budget.can_send_partial_batch || self.queue.get_queued_row_count() >= self.max_batch_rows;
        let is_allowed = has_enough_rows && self.queue.has_ready() && budget.max_row_count >= self.max_batch_rows;
        is_allowed.then(|| Job {
            rows: self.queue.take_batch(self.max_batch_rows, self.batch_limit.get_bytes(), self.is_single_row_per_key),
            history: RetryHistory::default(),
        })
    }

    fn take_single_row_job(&mut self, budget: DispatchBudget) -> Option<Job> {
        if budget.max_row_count == 0 {
            return self.take_ready_job(budget);
        }
        if let Some(row) = self.queue.take_recent_row() {
            return Some(Job { rows: vec![row], history: RetryHistory::default() });
        }
        loop {
            let (_, job) = self.ready_jobs.pop_last()?;
            if job.rows.len() == 1 {
                return Some(job);
            }
            self.split_job(job);
        }
    }

    fn set_in_doubt(&mut self, job: &mut Job, is_in_doubt: bool) {
        match (std::mem::replace(&mut job.history.is_in_doubt, is_in_doubt), is_in_doubt) {
            (false, true) => self.in_doubt_row_count += job.rows.len(),
            (true, false) => self.in_doubt_row_count -= job.rows.len(),
            _ => {}
        }
    }

    /// Removes `job` from `in_doubt_row_count` and `failing_job_count`.
    pub(super) fn unregister_job(&mut self, job: &mut Job) {
        self.set_in_doubt(job, false);
        self.failing_job_count -= usize::from(std::mem::take(&mut job.history.has_reported_error));
    }

    /// Completes, splits or reschedules `job`. Call it exactly once for each job that was sent.
    pub fn apply_outcome(
        &mut self,
        mut job: Job,
        outcome: SendOutcome,
        latency: Duration,
        now: Instant,
    ) -> DispatchDecision {
        self.in_flight_count -= 1;
        match outcome {
            SendOutcome::Delivered | SendOutcome::Skipped => {
                self.record_success(latency);
                self.batch_limit.record_accepted(&job.rows);
                self.unregister_job(&mut job);
                self.queue.release_keys(&job.rows);
                DispatchDecision::Delivered(job.rows)
            }
            SendOutcome::Rejected { response, is_too_large } => {
                if is_too_large && job.rows.len() > 1 {
                    self.batch_limit.record_too_large(&job.rows);
                }
                self.reject_job(job, response, now)
            }
            SendOutcome::Hold(error) => {
                self.set_in_doubt(&mut job, false);
                if job.history.failure_count == 0 || self.probe_state.is_some() {
                    self.schedule_probe(Backoff::HOLD, false, now);
                }
                self.delay_job(job, Backoff::HOLD, error, true, now)
            }
            SendOutcome::Retry { cause, error, retry_after: retry_delay } => {
                if matches!(cause, RetryCause::Unknown | RetryCause::ServerError) {
                    job.history.key_history.record_unknown_outcome(latency);
                }
                self.retry_job(job, cause, error, retry_delay, now)
            }
            SendOutcome::Conflict { response, is_transient, retry_after: retry_delay } => {
                self.resolve_conflict(job, response, is_transient, retry_delay, now)
            }
            SendOutcome::PerRow(outcomes) => self.apply_item_outcomes(job, outcomes, latency, now),
        }
    }

    /// Returns the error to report while consecutive rejections keep delivery on hold, and otherwise `None`.
    pub fn get_rejection_hold_error(&self, response: &str) -> Option<Error> {
        self.probe_state.as_ref().filter(|probe_state| probe_state.is_rejecting_rows)?;
        Some(Error::new(
            format!(
                "{} consecutive requests were rejected, so delivery is on hold except for periodic probe rows; \
                the last response was {}",
                self.consecutive_rejection_count,
                text::truncate_text(response, 300)
            ),
            "the mapping is likely wrong: correct it, reload or restart, and run `rowcast dead-letters replay`",
        ))
    }

    pub(super) fn record_success(&mut self, latency: Duration) {
        self.success_count += 1;
        self.consecutive_failure_count = 0;
        self.consecutive_rejection_count = 0;
        self.pause_end_time = None;
        if self.probe_state.take().is_some() {
            self.concurrency_limit.reset_limit();
            let resumable_jobs = self.delayed_jobs.extract_if(.., |_, job| job.history.earliest_retry_time.is_none());
            self.ready_jobs.extend(resumable_jobs.map(|((_, first_sequence), job)| (first_sequence, job)));
        }
        self.concurrency_limit.record_success(latency);
    }

    pub(super) fn retry_job(
        &mut self,
        mut job: Job,
        cause: RetryCause,
        mut error: Error,
        retry_delay: Option<Duration>,
        now: Instant,
    ) -> DispatchDecision {
        if matches!(cause, RetryCause::Unavailable | RetryCause::Overloaded | RetryCause::Deferred) {
            self.set_in_doubt(&mut job, false);
        }
        if cause == RetryCause::Overloaded {
            self.concurrency_limit.record_overload();
        }
        job.history.earliest_retry_time = retry_delay.map(|retry_delay| now + retry_delay);
        self.pause_end_time = self.pause_end_time.max(job.history.earliest_retry_time);
        self.consecutive_failure_count += u32::from(job.history.failure_count == 0);
        // A burst of fast failures is not an outage while requests are in flight, since those may still succeed.
        if self.probe_state.is_some()
            || self.consecutive_failure_count >= OUTAGE_FAILURE_COUNT.max(2 * self.in_flight_count as u32)
        {
            self.schedule_probe(Backoff::RETRY, false, now);
        }
        if matches!(cause, RetryCause::ServerError | RetryCause::Deferred) {
            let server_errors = self.record_server_error(&mut job, now);
            let has_other_successes =
                self.success_count > server_errors.initial_success_count && self.consecutive_failure_count == 0;
            if job.rows.len() > 1 && server_errors.error_count >= SPLIT_SERVER_ERROR_COUNT && self.probe_state.is_none()
            {
                self.split_job(job);
                return DispatchDecision::Retry(Some(error));
            }
            if has_other_successes
                && server_errors.error_count >= DEAD_LETTER_SERVER_ERROR_COUNT
                && now - server_errors.start_time >= SERVER_ERROR_TIMEOUT
            {
                return self.dead_letter_job(job, SERVER_ERROR_REASON, error.message);
            }
        }
        let has_long_delay =
            retry_delay.is_some_and(|retry_delay| retry_delay >= Duration::from_secs(1)) && self.in_flight_count == 0;
        let should_report = job.history.failure_count > 0 || self.probe_state.is_some() || has_long_delay;
        if let Some(retry_delay) = retry_delay {
            error.message += &format!("; the requested retry delay is {}", text::format_duration(retry_delay));
        }
        self.delay_job(job, Backoff::RETRY, error, should_report, now)
    }

    /// The count restarts after an outage, since failures during an outage are no evidence against the row.
    fn record_server_error(&self, job: &mut Job, now: Instant) -> ServerErrorHistory {
        let new_history = ServerErrorHistory {
            error_count: 0,
            start_time: now,
            initial_success_count: self.success_count,
            initial_outage_count: self.outage_count,
        };
        let previous_history = job
            .history
            .server_errors
            .filter(|history| history.initial_outage_count == self.outage_count && self.probe_state.is_none());
        let server_errors = previous_history.unwrap_or(new_history);
        *job.history
            .server_errors
            .insert(ServerErrorHistory { error_count: server_errors.error_count + 1, ..server_errors })
    }

    fn delay_job(
        &mut self,
        mut job: Job,
        backoff: Backoff,
        error: Error,
        should_report: bool,
        now: Instant,
    ) -> DispatchDecision {
        job.history.failure_count += 1;
        if should_report && !std::mem::replace(&mut job.history.has_reported_error, true) {
            self.failing_job_count += 1;
        }
        let time = (now + backoff.compute_delay(job.history.failure_count))
            .max(job.history.earliest_retry_time.unwrap_or(now));
        self.delayed_jobs.insert((time, job.rows[0].sequence), job);
        DispatchDecision::Retry(should_report.then_some(error))
    }

    pub(super) fn schedule_probe(&mut self, backoff: Backoff, is_rejecting_rows: bool, now: Instant) {
        self.outage_count += u64::from(self.probe_state.is_none());
        let probe_state = self.probe_state.get_or_insert(ProbeState {
            backoff,
            failure_count: 0,
            next_probe_time: now,
            is_rejecting_rows,
        });
        (probe_state.backoff, probe_state.is_rejecting_rows) = (backoff, is_rejecting_rows);
        // The failures of concurrent requests count as one failure.
        if self.in_flight_count == 0 {
            probe_state.failure_count += 1;
            probe_state.next_probe_time = now + probe_state.backoff.compute_delay(probe_state.failure_count);
        }
    }

    pub(super) fn dead_letter_job(&mut self, mut job: Job, reason: &'static str, response: String) -> DispatchDecision {
        self.unregister_job(&mut job);
        self.queue.release_keys(&job.rows);
        DispatchDecision::DeadLettered { row: job.rows[0], reason, response }
    }

    /// Bisects a batch at a key boundary, so the halves are independent. With one key, the second half is requeued.
    pub(super) fn split_job(&mut self, mut job: Job) {
        self.unregister_job(&mut job);
        let mut rows = job.rows;
        let history = RetryHistory { key_history: KeyHistory::default(), ..job.history };
        let middle_index = rows.len() / 2;
        let boundaries = (1..rows.len()).filter(|&index| rows[index - 1].key != rows[index].key);
        match boundaries.min_by_key(|index| index.abs_diff(middle_index)) {
            Some(boundary) => {
                let second_half = rows.split_off(boundary);
                self.enqueue_job(Job { rows: second_half, history });
            }
            None => self.queue.requeue_rows(&rows.split_off(middle_index)),
        }
        self.enqueue_job(Job { rows, history });
    }

    fn enqueue_job(&mut self, job: Job) {
        match job.history.earliest_retry_time {
            Some(time) => self.delayed_jobs.insert((time, job.rows[0].sequence), job),
            None => self.ready_jobs.insert(job.rows[0].sequence, job),
        };
    }
}
