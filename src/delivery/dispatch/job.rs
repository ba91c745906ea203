//! The rows of one request, their retry history, and the effect of an outcome on them.

use std::time::{Duration, Instant};

use crate::delivery::keyed_queue::QueuedRow;
use crate::diagnostics::Error;

/// The rows of one request. Their keys stay locked through every retry.
#[derive(Debug)]
pub struct Job {
    pub rows: Vec<QueuedRow>,
    pub(super) history: RetryHistory,
}

impl Job {
    /// Returns how often per-row results have requested a retry of these rows.
    pub fn get_item_retry_count(&self) -> u32 {
        self.history.item_retry_count
    }
}

/// The earlier attempts of a job.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct RetryHistory {
    pub(super) failure_count: u32,
    /// The target may have received the rows, so a crash of this process would duplicate them.
    pub(super) is_in_doubt: bool,
    /// True if the job counts in `failing_job_count`.
    pub(super) has_reported_error: bool,
    /// Set from the delay that the target requested, which is never shortened.
    pub(super) earliest_retry_time: Option<Instant>,
    pub(super) server_errors: Option<ServerErrorHistory>,
    pub(super) item_retry_count: u32,
    pub(super) key_history: KeyHistory,
}

/// The consecutive server errors of one job.
#[derive(Clone, Copy, Debug)]
pub(super) struct ServerErrorHistory {
    pub(super) error_count: u32,
    pub(super) start_time: Instant,
    pub(super) initial_success_count: u64,
    pub(super) initial_outage_count: u64,
}

/// The effect of a request's outcome on its rows, which the caller must record.
pub enum DispatchDecision {
    Delivered(Vec<QueuedRow>),
    DeadLettered {
        row: QueuedRow,
        reason: &'static str,
        response: String,
    },
    /// Rows that are not in `completed_rows` will be sent again.
    PerRow {
        /// In source order, each with the response that rejected it, if any.
        completed_rows: Vec<(QueuedRow, Option<String>)>,
        error: Option<Error>,
    },
    /// The rows will be sent again. The error is present only if it should be reported.
    Retry(Option<Error>),
}

/// The reason that is stored in the dead letter of a row that the target rejected.
pub const REJECTION_REASON: &str = "the target refused it";

/// A conflict that is not marked as temporary is retried only after an attempt with an unknown outcome, which may still
/// be in progress: for this multiple of that attempt's latency, and at least for `MIN_CONFLICT_TIMEOUT`.
const CONFLICT_LATENCY_FACTOR: u32 = 4;
const MIN_CONFLICT_TIMEOUT: Duration = Duration::from_secs(15);

/// The attempt history of the job's idempotency key. It is reset when the key changes.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct KeyHistory {
    /// Zero until an attempt has an unknown outcome.
    pub(super) conflict_timeout: Duration,
    pub(super) first_conflict_time: Option<Instant>,
}

impl KeyHistory {
    /// Extends the conflict timeout after an attempt of duration `latency` that the target may still be processing.
    pub fn record_unknown_outcome(&mut self, latency: Duration) {
        self.conflict_timeout = self.conflict_timeout.max(MIN_CONFLICT_TIMEOUT).max(latency * CONFLICT_LATENCY_FACTOR);
    }
}
