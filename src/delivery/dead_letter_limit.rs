//! Puts delivery on hold while the dead letters are at `deadLetters.maxRows` or `deadLetters.maxSize`.

use std::sync::Arc;

use crate::diagnostics::{Component, Error, Monitor, text};
use crate::state::DeadLetterUsage;

/// Reports and clears the active error of `Component::DeadLetters`.
pub struct DeadLetterLimit {
    limit: DeadLetterUsage,
    monitor: Arc<Monitor>,
    is_reached: bool,
}

impl DeadLetterLimit {
    /// Clears the error that an earlier engine of the listener reported.
    pub fn new(limit: DeadLetterUsage, monitor: Arc<Monitor>) -> Self {
        monitor.clear_error(Component::DeadLetters);
        Self { limit, monitor, is_reached: false }
    }

    /// Returns false, and reports a hold, if `usage` has reached the limit.
    pub fn check_capacity(&mut self, usage: DeadLetterUsage) -> bool {
        let message = if usage.row_count >= self.limit.row_count {
            let [count, limit] = [usage.row_count, self.limit.row_count].map(text::format_number);
            format!("delivery is on hold: the dead letter count ({count}) reached `deadLetters.maxRows` ({limit})")
        } else if usage.byte_count >= self.limit.byte_count {
            let [size, limit] = [usage.byte_count, self.limit.byte_count].map(|size| text::format_count(size, "byte"));
            format!("delivery is on hold: the dead letter size ({size}) reached `deadLetters.maxSize` ({limit})")
        } else {
            if std::mem::take(&mut self.is_reached) {
                self.monitor.clear_error(Component::DeadLetters);
            }
            return true;
        };
        let fix = "run `rowcast dead-letters replay` or `drop`, or raise `deadLetters { maxRows, maxSize }`";
        self.monitor.report_error(Component::DeadLetters, Error::new(message, fix));
        self.is_reached = true;
        false
    }
}
