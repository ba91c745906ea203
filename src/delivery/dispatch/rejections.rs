//! Handles row-specific failures: a rejected request, a conflict, and a batch's per-row results.

use std::time::{Duration, Instant};

use super::dispatcher::Dispatcher;
use super::job::{DispatchDecision, Job, KeyHistory, REJECTION_REASON, RetryHistory};
use crate::contracts::{ItemOutcome, RETRY_FIX, RetryCause};
use crate::delivery::backoff::Backoff;
use crate::diagnostics::{Error, text};

const HOLD_REJECTION_COUNT: u32 = 20;
/// The maximum time for which a conflict that is marked as temporary is retried under the same idempotency key.
const TRANSIENT_CONFLICT_TIMEOUT: Duration = Duration::from_secs(600);

impl Dispatcher {
    /// Retries a conflict until its timeout has elapsed, and then treats it as a rejection.
    pub(super) fn resolve_conflict(
        &mut self,
        mut job: Job,
        response: String,
        is_transient: bool,
        retry_delay: Option<Duration>,
        now: Instant,
    ) -> DispatchDecision {
        let KeyHistory { conflict_timeout, first_conflict_time } = &mut job.history.key_history;
        let timeout = if is_transient { TRANSIENT_CONFLICT_TIMEOUT } else { *conflict_timeout };
        if now - *first_conflict_time.get_or_insert(now) >= timeout {
            return self.reject_job(job, response, now);
        }
        let response = text::truncate_text(&response, 300);
        let message = format!("an earlier attempt may still be in progress: the target responded {response}");
        self.retry_job(job, RetryCause::Unknown, Error::new_transient(message, RETRY_FIX), retry_delay, now)
    }

    /// Splits a batch to isolate the rejected row, or dead-letters a single row.
    pub(super) fn reject_job(&mut self, mut job: Job, response: String, now: Instant) -> DispatchDecision {
        if job.rows.len() > 1 {
            job.history.server_errors = None;
            self.split_job(job);
            return DispatchDecision::Retry(None);
        }
        self.count_rejection(now);
        self.dead_letter_job(job, REJECTION_REASON, response)
    }

    fn count_rejection(&mut self, now: Instant) {
        self.consecutive_rejection_count += 1;
        if self.should_hold_on_rejections && self.consecutive_rejection_count >= HOLD_REJECTION_COUNT {
            self.schedule_probe(Backoff::HOLD, true, now);
        }
    }

    /// `outcomes` has one element per row, in source order. The rows to retry form a new job.
    pub(super) fn apply_item_outcomes(
        &mut self,
        mut job: Job,
        outcomes: Vec<ItemOutcome>,
        latency: Duration,
        now: Instant,
    ) -> DispatchDecision {
        assert_eq!(outcomes.len(), job.rows.len(), "a target returns one outcome per row");
        self.unregister_job(&mut job);
        self.batch_limit.record_accepted(&job.rows);
        let mut sorted_rows = job.rows.clone();
        sorted_rows.sort();
        let mut completed_rows = Vec::with_capacity(outcomes.len());
        let mut retry_rows = Vec::new();
        let mut first_retry = None;
        for (row, outcome) in sorted_rows.into_iter().zip(outcomes) {
            match outcome {
                ItemOutcome::Delivered => completed_rows.push((row, None)),
                ItemOutcome::Rejected(response) => completed_rows.push((row, Some(response))),
                ItemOutcome::Retry { response, retry_after: retry_delay } => {
                    retry_rows.push(row);
                    first_retry.get_or_insert((response, retry_delay));
                }
            }
        }
        job.rows.retain(|row| retry_rows.binary_search(row).is_err());
        self.queue.release_keys(&job.rows);

        let mut error = None;
        if completed_rows.iter().any(|(_, rejection)| rejection.is_none()) {
            self.record_success(latency);
            job.history.failure_count = 0;
        } else if let Some((_, Some(response))) = completed_rows.last() {
            self.count_rejection(now);
            error = self.get_rejection_hold_error(response);
        }
        if let Some((response, retry_delay)) = first_retry {
            let item_retry_count = job.history.item_retry_count + 1;
            let history =
                RetryHistory { item_retry_count, failure_count: job.history.failure_count, ..RetryHistory::default() };
            let message = format!("the target lists rows to retry: {}", text::truncate_text(&response, 300));
            let job = Job { rows: retry_rows, history };
            let cause = Error::new_transient(message, RETRY_FIX);
            if let DispatchDecision::Retry(Some(reported_error)) =
                self.retry_job(job, RetryCause::Overloaded, cause, retry_delay, now)
            {
                error = Some(reported_error);
            }
        }
        DispatchDecision::PerRow { completed_rows, error }
    }
}
