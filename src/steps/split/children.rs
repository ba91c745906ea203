//! Collects child rows into batches, and sends each batch when it is full.

use std::sync::Arc;

use tokio::sync::mpsc::Sender;

use crate::contracts::Item;
use crate::row::{Batch, ExclusionReason, Numbering, Origin, RowId, Schema};

/// The output channel is closed, because the listener is stopping.
pub struct ChannelClosed;

/// Sends with blocking calls, so it must run outside the async runtime.
pub struct ChildBatchWriter<'a> {
    pub batch: Batch,
    locations: Vec<String>,
    /// The 1-based number of the split step among the listener's splits.
    split_number: usize,
    output: &'a Sender<Item>,
}

impl<'a> ChildBatchWriter<'a> {
    /// `split_number` is recorded in the lineage of each batch.
    pub fn new(schema: Arc<Schema>, origin: Arc<Origin>, split_number: usize, output: &'a Sender<Item>) -> Self {
        Self { batch: Batch::new(schema, origin), locations: Vec::new(), split_number, output }
    }

    /// Ends the row whose values were pushed to `batch`, and sends the batch if it is full.
    pub fn end_row(
        &mut self,
        id: RowId,
        location: String,
        exclusion: Option<ExclusionReason>,
    ) -> Result<(), ChannelClosed> {
        if let Some(exclusion) = exclusion {
            self.batch.exclude_row(self.locations.len(), exclusion);
        }
        self.batch.end_row(id, self.locations.len() as u64);
        self.locations.push(location);
        if self.batch.is_full() { self.flush_batch() } else { Ok(()) }
    }

    /// Sends the current batch, unless it is empty. Blocks while the channel is full.
    pub fn flush_batch(&mut self) -> Result<(), ChannelClosed> {
        if self.batch.is_empty() {
            return Ok(());
        }
        let mut batch = self.batch.take_rows();
        let numbering = Numbering::Listed(std::mem::take(&mut self.locations));
        batch.origin = Arc::new(Origin { name: batch.origin.name.clone(), numbering });
        batch.lineage.split_number = self.split_number;
        self.output.blocking_send(Item::Rows(batch)).map_err(|_| ChannelClosed)
    }
}
