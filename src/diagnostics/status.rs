//! The status of one listener, as `rowcast status`, the admin API and the metrics report it.
//!
//! Invariant: serialized field names are part of the public interface.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use chrono::{DateTime, Utc};
use serde::{Deserialize, Serialize};

use super::error::Error;
use super::row_counts::RowCounts;
use super::text;

pub const MAX_RECENT_FILES: usize = 20;

/// Upper bounds, in seconds, of the request time histogram.
pub const LATENCY_BOUNDS: [f64; 12] = [0.001, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 10.0, 30.0];

/// The activity of a listener.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum State {
    #[default]
    Stopped,
    Idle,
    Sending,
    /// Retrying after a transient error.
    Retrying,
    /// On hold until an operator corrects an error.
    Holding,
    Paused,
    /// Running on another agent, or awaiting assignment to an agent.
    Standby,
}

impl State {
    /// Returns the name that `rowcast status` prints, and that is the value of the metric label `state`.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Stopped => "stopped",
            Self::Idle => "idle",
            Self::Sending => "sending",
            Self::Retrying => "retrying",
            Self::Holding => "holding",
            Self::Paused => "paused",
            Self::Standby => "standby",
        }
    }
}

/// The component of a pipeline in which an error occurred. Each has at most one active error.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Component {
    Store,
    Source,
    Archive,
    Steps,
    Mapping,
    Target,
    Output,
    DeadLetters,
}

/// An error of one component. `start_time` is the start of the component's uninterrupted failure.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ActiveError {
    #[serde(rename = "part")]
    pub component: Component,
    #[serde(flatten)]
    pub error: Error,
    #[serde(rename = "since")]
    pub start_time: DateTime<Utc>,
    #[serde(skip)]
    pub(super) last_log_time: DateTime<Utc>,
}

impl ActiveError {
    /// Treats the error as last logged at `start_time`.
    pub fn new(component: Component, error: Error, start_time: DateTime<Utc>) -> Self {
        Self { component, error, start_time, last_log_time: start_time }
    }
}

/// The result of one input file. `rejection` is present if the file was rejected.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct FileOutcome {
    pub name: String,
    #[serde(flatten)]
    pub counts: RowCounts,
    #[serde(rename = "at")]
    pub completion_time: DateTime<Utc>,
    #[serde(rename = "refused")]
    pub rejection: Option<Error>,
}

/// The progress of a long-running operation, such as reading a file or a backfill.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Progress {
    pub label: String,
    /// From 0 to 1, or `None` if the total is unknown.
    pub fraction: Option<f64>,
}

/// A snapshot of one listener. The counters are cumulative since the start of the agent.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Status {
    pub name: String,
    pub state: State,
    /// The agent that runs it, when the state is shared.
    pub agent: Option<String>,
    pub source: String,
    pub steps: Vec<String>,
    pub target: String,
    pub schedule: String,
    pub position: Option<String>,
    /// Rows that have been read and have no outcome yet.
    #[serde(rename = "backlog")]
    pub backlog_row_count: u64,
    /// Files that are queued for reading.
    #[serde(rename = "filesWaiting")]
    pub pending_file_count: u64,
    /// Files in the input directory that will not be read without operator action. `notes` lists them.
    #[serde(default)]
    #[serde(rename = "filesUnread")]
    pub unread_file_count: u64,
    /// An estimate of the table rows that have not been read yet.
    #[serde(default)]
    #[serde(rename = "rowsWaiting")]
    pub pending_row_count: u64,
    pub progress: Option<Progress>,
    /// The average over the last few seconds.
    #[serde(rename = "rate")]
    pub rows_per_second: f64,
    #[serde(flatten)]
    pub counts: RowCounts,
    #[serde(rename = "retries")]
    pub retry_count: u64,
    #[serde(rename = "filesRefused")]
    pub rejected_file_count: u64,
    /// The dead letters that are currently stored.
    #[serde(rename = "deadLetters")]
    pub dead_letter_count: u64,
    pub concurrency: usize,
    /// The request count for each of `LATENCY_BOUNDS`, followed by the count of slower requests.
    pub latency_buckets: [u64; LATENCY_BOUNDS.len() + 1],
    pub latency_seconds: f64,
    #[serde(rename = "firstStart")]
    pub first_start_time: Option<DateTime<Utc>>,
    #[serde(rename = "lastPoll")]
    pub last_poll_time: Option<DateTime<Utc>>,
    #[serde(rename = "lastRow")]
    pub last_row_time: Option<DateTime<Utc>>,
    #[serde(rename = "lastSuccess")]
    pub last_success_time: Option<DateTime<Utc>>,
    /// True when `expectEvery` has passed without a row.
    #[serde(rename = "overdue")]
    pub is_overdue: bool,
    #[serde(rename = "problems")]
    pub active_errors: Vec<ActiveError>,
    /// The most recent error, even if it is no longer active.
    pub last_error: Option<ActiveError>,
    /// Persistent warnings, such as one for an ignored file, keyed by subject.
    pub notes: BTreeMap<String, String>,
    pub recent_files: VecDeque<FileOutcome>,
}

impl Status {
    /// Resets the fields that are valid only while this agent runs the listener.
    pub fn enter_standby(&mut self) {
        (self.state, self.progress, self.rows_per_second) = (State::Standby, None, 0.0);
        self.backlog_row_count = 0;
        self.pending_file_count = 0;
        self.dead_letter_count = 0;
        self.concurrency = 0;
        (self.first_start_time, self.last_row_time, self.last_success_time) = (None, None, None);
        self.unread_file_count = 0;
        self.pending_row_count = 0;
        self.active_errors.clear();
        self.notes.clear();
    }

    /// Adds an error that originates outside the listener and prevents it from running, and updates `state`.
    pub fn set_external_error(&mut self, active_error: ActiveError) {
        self.state = if active_error.error.is_transient { State::Retrying } else { State::Holding };
        self.active_errors.retain(|existing_error| existing_error.component != active_error.component);
        self.active_errors.push(active_error);
    }

    /// Derives `is_overdue` and `state` from the other fields, the current time and `expected_interval`.
    pub fn update_derived_fields(&mut self, expected_interval: Option<Duration>) {
        let idle_duration = self
            .last_row_time
            .or(self.first_start_time)
            .and_then(|last_activity_time| (Utc::now() - last_activity_time).to_std().ok());
        self.is_overdue =
            expected_interval.zip(idle_duration).is_some_and(|(limit, idle_duration)| idle_duration > limit);
        if self.state == State::Idle {
            self.state = match &self.active_errors[..] {
                [] if self.backlog_row_count > 0 || self.progress.is_some() => State::Sending,
                [] => State::Idle,
                active_errors if active_errors.iter().all(|active_error| active_error.error.is_transient) => {
                    State::Retrying
                }
                _ => State::Holding,
            };
        }
    }
}

/// Formats the duration since `time`, or zero if `time` is in the future.
pub fn format_elapsed_time(time: DateTime<Utc>) -> String {
    text::format_duration((Utc::now() - time).to_std().unwrap_or_default())
}
