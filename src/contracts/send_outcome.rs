//! Classifies the outcome of a send attempt. Only an explicit acceptance counts as a delivery.

use std::time::Duration;

use crate::diagnostics::Error;

/// The result of one attempt, which determines how delivery handles the request's rows.
#[derive(Clone, Debug, PartialEq)]
pub enum SendOutcome {
    Delivered,
    /// The target completed the rows without applying them, because of its settings.
    Skipped,
    /// Retry indefinitely.
    Retry {
        cause: RetryCause,
        error: Error,
        retry_after: Option<Duration>,
    },
    /// The target or its settings are wrong, not the rows: retry at a low rate, and dead-letter nothing.
    Hold(Error),
    /// A row is invalid: bisect the batch to isolate it, and dead-letter it with `response`.
    Rejected {
        response: String,
        is_too_large: bool,
    },
    /// Either a rejection, or an earlier attempt with the same idempotency key that is still in progress.
    Conflict {
        response: String,
        /// True if the response indicates that the conflict is temporary.
        is_transient: bool,
        retry_after: Option<Duration>,
    },
    /// One outcome for each of the request's bodies, in their order.
    PerRow(Vec<ItemOutcome>),
}

/// The outcome of one row in a response that reports each row separately.
#[derive(Clone, Debug, PartialEq)]
pub enum ItemOutcome {
    Delivered,
    /// Contains the row's part of the response.
    Rejected(String),
    /// Requires `RequestLimits::has_one_row_per_key`, or a later row with the same key could be delivered first.
    Retry {
        response: String,
        retry_after: Option<Duration>,
    },
}

/// The reason for a retry, which also indicates whether the rows may have been applied.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RetryCause {
    /// The rows did not reach the target, or were rejected without being processed.
    Unavailable,
    /// The target requests a lower request rate.
    Overloaded,
    /// There was no conclusive response, so the rows may have been applied.
    Unknown,
    /// The target failed while processing this request, possibly because of a row.
    ServerError,
    /// The target rejected this request with a retry delay, so the rejection may be temporary.
    Deferred,
}

/// The fix text of a transient error of a request.
pub const RETRY_FIX: &str = "no data is lost and rowcast retries; if the error persists, check the API and the network";

impl SendOutcome {
    /// True if at least one row requires another attempt.
    pub fn is_retry(&self) -> bool {
        match self {
            Self::Delivered | Self::Skipped | Self::Rejected { .. } => false,
            Self::Retry { .. } | Self::Hold(_) => true,
            Self::Conflict { is_transient, .. } => *is_transient,
            Self::PerRow(outcomes) => outcomes.iter().any(|outcome| matches!(outcome, ItemOutcome::Retry { .. })),
        }
    }

    /// Returns the error to report, or `None` if the target accepted the request.
    pub fn into_error(self) -> Option<Error> {
        match self {
            Self::Delivered | Self::Skipped | Self::PerRow(_) => None,
            Self::Retry { error, .. } | Self::Hold(error) => Some(error),
            Self::Rejected { response, .. } | Self::Conflict { response, .. } => {
                Some(Error::new(format!("rejected: {response}"), "correct the target"))
            }
        }
    }
}
