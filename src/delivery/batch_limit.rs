//! The byte limit of a batch. A rejection for size lowers it, and accepted batches raise it again.

use super::keyed_queue::QueuedRow;

/// The number of accepted batches before the limit doubles. It grows while each increase is rejected again.
const MIN_GROWTH_INTERVAL: u32 = 4;
const MAX_GROWTH_INTERVAL: u32 = 256;

/// Adapts the batch size to a request size limit of the target that is lower than the configured one.
pub struct BatchLimit {
    bytes: usize,
    max_bytes: usize,
    accepted_count: u32,
    growth_interval: u32,
    is_last_change_increase: bool,
}

fn sum_bytes(rows: &[QueuedRow]) -> usize {
    rows.iter().map(|row| row.byte_count as usize).sum()
}

impl BatchLimit {
    /// The limit starts at `max_bytes`, and never exceeds it.
    pub fn new(max_bytes: usize) -> Self {
        Self {
            bytes: max_bytes,
            max_bytes,
            accepted_count: 0,
            growth_interval: MIN_GROWTH_INTERVAL,
            is_last_change_increase: false,
        }
    }

    /// Returns the current limit for the sum of the row sizes in a batch.
    pub fn get_bytes(&self) -> usize {
        self.bytes
    }

    /// Lowers the limit to at most half of the size of `batch`.
    pub fn record_too_large(&mut self, batch: &[QueuedRow]) {
        self.bytes = self.bytes.min(sum_bytes(batch) / 2);
        self.accepted_count = 0;
        if std::mem::take(&mut self.is_last_change_increase) {
            self.growth_interval = MAX_GROWTH_INTERVAL.min(2 * self.growth_interval);
        }
    }

    /// Doubles the limit after `growth_interval` accepted batches that exceed half of it.
    pub fn record_accepted(&mut self, batch: &[QueuedRow]) {
        // A batch that also fits the previous limit is no evidence for the current one.
        if self.bytes == self.max_bytes || sum_bytes(batch) <= self.bytes / 2 {
            return;
        }
        self.accepted_count += 1;
        if self.accepted_count >= self.growth_interval {
            self.bytes = self.max_bytes.min(2 * self.bytes);
            self.accepted_count = 0;
            if std::mem::replace(&mut self.is_last_change_increase, true) {
                self.growth_interval = MIN_GROWTH_INTERVAL;
            }
        }
    }
}
