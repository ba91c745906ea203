//! Tracks which checkpoints of a SQL source are committed, and their row counts.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Instant;

use super::seen_set::SeenSet;
use crate::contracts::Checkpoint;
use crate::diagnostics::{Monitor, RowCounts};

/// State that the commit callbacks of a source's checkpoints update.
#[derive(Default)]
pub struct CommitTracker {
    /// The highest committed checkpoint number of the seen set.
    latest_number: AtomicU64,
    unlogged_counts: Mutex<RowCounts>,
}

impl CommitTracker {
    /// Returns a checkpoint with the pending writes of `seen_set`, whose cache may evict them after the commit.
    pub fn create_checkpoint(self: &Arc<Self>, seen_set: &mut SeenSet) -> Checkpoint {
        let (writes, number) = seen_set.take_writes(self.latest_number.load(Ordering::Relaxed));
        let tracker = self.clone();
        Checkpoint::new(writes).with_commit_callback(move |counts| {
            tracker.latest_number.store(number, Ordering::Relaxed);
            *tracker.unlogged_counts.lock().unwrap_or_else(PoisonError::into_inner) += counts;
        })
    }

    /// Returns a checkpoint that logs the row counts since the previous summary, followed by `suffix`.
    pub fn create_summary(self: &Arc<Self>, monitor: &Arc<Monitor>, started_at: Instant, suffix: String) -> Checkpoint {
        let (tracker, monitor) = (self.clone(), monitor.clone());
        Checkpoint::default().with_commit_callback(move |mut counts| {
            counts += std::mem::take(&mut *tracker.unlogged_counts.lock().unwrap_or_else(PoisonError::into_inner));
            if counts.get_total() > 0 {
                monitor.log_info(format_args!("{}{suffix}", counts.format_summary(started_at.elapsed())));
            }
        })
    }
}
