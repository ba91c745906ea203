//! The stored progress of a query without a slider.

use std::sync::Arc;

use super::runs::RunState;
use crate::contracts::{Checkpoint, SourceSender};
use crate::diagnostics::Result;
use crate::sources::sql::commits::CommitTracker;
use crate::sources::sql::deduplication::Entry;
use crate::sources::sql::page::Page;
use crate::sources::sql::seen_set::SeenSet;
use crate::sources::sql::settings::Settings;
use crate::sources::sql::slider_value::Span;

/// The state that checkpoints store.
pub struct Progress {
    pub settings: Arc<Settings>,
    pub runs: RunState,
    pub seen_set: SeenSet,
    pub commit_tracker: Arc<CommitTracker>,
    /// True once the current poll has sent a row.
    pub has_sent_rows: bool,
}

impl Progress {
    /// Sends the new rows of `page`. A checkpoint follows each batch, which bounds the stored acknowledged ids.
    pub async fn send_rows(&mut self, page: Page<'_>, row_statuses: Vec<u32>, output: &SourceSender) -> Result<()> {
        for chunk in page.into_chunks(row_statuses) {
            let chunk = chunk?;
            if chunk.batch.is_empty() {
                // All SQL listeners share this thread, and skipping rows has no other await point.
                tokio::task::yield_now().await;
                continue;
            }
            output.send_rows(chunk.batch).await?;
            self.has_sent_rows = true;
            self.seen_set.add_entries(&chunk.entries)?;
            if !chunk.is_last {
                output.send_checkpoint(self.create_checkpoint()).await?;
            }
        }
        Ok(())
    }

    /// Starts the next run, with `entries` as its seen set.
    pub fn start_run(&mut self, mut entries: Vec<Entry>) -> Result<()> {
        self.runs.run_count += u64::from(self.seen_set.estimate_count(Span::ALL) > 0);
        entries.iter_mut().for_each(|entry| entry.slider_value = self.runs.run_count.into());
        self.seen_set.replace_entries(&entries)
    }

    /// Returns a checkpoint with the run state and the seen set's pending writes.
    pub fn create_checkpoint(&mut self) -> Checkpoint {
        self.runs.add_to_checkpoint(self.commit_tracker.create_checkpoint(&mut self.seen_set), &self.settings)
    }
}
