//! The health and metrics of one listener: the single source for its log lines, `status`, the admin page and metrics.

use std::fmt::Display;
use std::sync::{Arc, Mutex, MutexGuard};

use chrono::Utc;

use super::error::Error;
use super::row_counts::RowCounts;
use super::secret;
use super::status::{ActiveError, Component, FileOutcome, MAX_RECENT_FILES, Status, format_elapsed_time};

/// The interval at which a persistent error is logged again.
const ERROR_LOG_INTERVAL: chrono::TimeDelta = chrono::TimeDelta::minutes(5);

const MAX_NOTES: usize = 100;

/// The thread-safe owner of a listener's `Status`. Its log lines start with the listener's name.
pub struct Monitor {
    name: String,
    shared_status: Mutex<Status>,
}

impl Monitor {
    /// The initial state is `State::Stopped`.
    pub fn new(name: &str) -> Arc<Self> {
        Arc::new(Self {
            name: name.to_owned(),
            shared_status: Mutex::new(Status { name: name.to_owned(), ..Status::default() }),
        })
    }

    /// Locks the live status. The guard must never be held across an await.
    pub fn lock_status(&self) -> MutexGuard<'_, Status> {
        self.shared_status.lock().unwrap_or_else(|error| error.into_inner())
    }

    /// Logs `message` at level INFO, prefixed with the listener's name.
    pub fn log_info(&self, message: impl Display) {
        tracing::info!("{}: {message}", self.name);
    }

    /// Logs `message` at level WARN, without changing the status.
    pub fn log_warning(&self, message: impl Display) {
        tracing::warn!("{}: {message}", self.name);
    }

    /// Logs `message` at level ERROR, without changing the status; see `report_error`.
    pub fn log_error(&self, message: impl Display) {
        tracing::error!("{}: {message}", self.name);
    }

    /// Sets the active error of `component`. It is logged when it starts or its fix changes, and then once per
    /// `ERROR_LOG_INTERVAL`.
    pub fn report_error(&self, component: Component, error: Error) {
        let now = Utc::now();
        let mut status = self.lock_status();
        let previous_error = status
            .active_errors
            .iter()
            .position(|entry| entry.component == component)
            .map(|index| status.active_errors.remove(index));
        let mut active_error = ActiveError {
            component,
            error,
            start_time: previous_error.as_ref().map_or(now, |entry| entry.start_time),
            last_log_time: now,
        };
        let line = match previous_error.filter(|previous_error| previous_error.error.fix == active_error.error.fix) {
            None => Some(active_error.error.to_string()),
            Some(previous_error) if now - previous_error.last_log_time >= ERROR_LOG_INTERVAL => Some(format!(
                "still failing after {}: {}",
                format_elapsed_time(active_error.start_time),
                active_error.error
            )),
            Some(previous_error) => {
                active_error.last_log_time = previous_error.last_log_time;
                None
            }
        };
        match line {
            Some(line) if active_error.error.is_transient => self.log_warning(line),
            Some(line) => self.log_error(line),
            None => {}
        }
        status.last_error = Some(active_error.clone());
        status.active_errors.push(active_error);
    }

    /// Removes the active error of `component`, if there is one, and logs the recovery.
    pub fn clear_error(&self, component: Component) {
        let mut status = self.lock_status();
        let Some(index) = status.active_errors.iter().position(|active_error| active_error.component == component)
        else {
            return;
        };
        let message = match component {
            Component::Store => "commits succeed again",
            Component::Source => "the source works again",
            Component::Archive => "archiving works again",
            Component::Steps => "the steps work again",
            Component::Mapping => "the mapping works again",
            Component::Target => "the target accepts rows again",
            Component::Output => "the file can be written again",
            Component::DeadLetters => "the dead letters are below their limit again",
        };
        self.log_info(format_args!(
            "{message}, after {}",
            format_elapsed_time(status.active_errors.remove(index).start_time)
        ));
    }

    /// Returns the most recently reported of the active errors.
    pub fn get_latest_active_error(&self) -> Option<Error> {
        self.lock_status().active_errors.last().map(|active_error| active_error.error.clone())
    }

    /// Reports the error in `result`, or clears the active error of `component` if `result` is `Ok`.
    pub fn report_result(&self, component: Component, result: Result<(), Error>) {
        result.map_or_else(|error| self.report_error(component, error), |()| self.clear_error(component));
    }

    /// Shows `message` in the status until `remove_note`. It is logged only if `subject` is new.
    pub fn set_note(&self, subject: &str, message: impl Display) {
        let notes = &mut self.lock_status().notes;
        let message = secret::redact_secrets(message.to_string());
        if let Some(existing_message) = notes.get_mut(subject) {
            *existing_message = message;
        } else if notes.len() < MAX_NOTES {
            self.log_warning(&message);
            notes.insert(subject.to_owned(), message);
        }
    }

    /// Has no effect if there is no note for `subject`.
    pub fn remove_note(&self, subject: &str) {
        self.lock_status().notes.remove(subject);
    }

    /// Adds a file to `recent_files`. A `rejection` also makes `run --once` exit with code 3.
    pub fn record_file_outcome(&self, name: &str, counts: RowCounts, rejection: Option<Error>) {
        let mut status = self.lock_status();
        let completion_time = Utc::now();
        if let Some(error) = &rejection {
            status.rejected_file_count += 1;
            status.last_error = Some(ActiveError {
                component: Component::Source,
                error: error.clone(),
                start_time: completion_time,
                last_log_time: completion_time,
            });
        }
        status.recent_files.truncate(MAX_RECENT_FILES - 1);
        status.recent_files.push_front(FileOutcome { name: name.to_owned(), counts, completion_time, rejection });
    }
}
