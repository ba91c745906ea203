//! Queues the items that wait for lookup results.
//!
//! Invariant: requests complete in any order, but items are dequeued in input order.

use std::collections::VecDeque;
use std::sync::Arc;

use super::cache::{LookupResult, SharedResult};
use crate::contracts::{Item, Layout, layout};
use crate::row::{Batch, ExclusionReason, Value};

/// At this size, the queue accepts no input. If blocked results alone reach it, no new request starts.
const MAX_QUEUE_BYTES: usize = 4 << 20;

/// The lookup result on which a row depends.
pub enum PendingResult {
    /// The row is excluded, so it needs no result.
    Excluded,
    /// This row started the request.
    Owned(SharedResult),
    Shared(SharedResult),
}

impl PendingResult {
    fn get_result(&self) -> Option<&LookupResult> {
        match self {
            Self::Excluded => None,
            Self::Owned(shared_result) | Self::Shared(shared_result) => shared_result.get(),
        }
    }

    fn is_complete(&self) -> bool {
        matches!(self, Self::Excluded) || self.get_result().is_some()
    }
}

enum Entry {
    PassThrough(Item),
    /// `pending_results` corresponds to the rows that are not yet dequeued, which are the last rows of `batch`.
    Rows {
        batch: Batch,
        layout: Arc<Layout>,
        pending_results: VecDeque<PendingResult>,
    },
}

/// A FIFO queue that is bounded by the size of its items and results.
#[derive(Default)]
pub struct ReorderQueue {
    /// Each entry with its size in bytes.
    entries: VecDeque<(Entry, usize)>,
    item_bytes: usize,
    result_bytes: usize,
}

impl ReorderQueue {
    /// Appends an `item` that needs no lookup.
    pub fn push_item(&mut self, item: Item) {
        let bytes = match &item {
            Item::Rows(batch) => batch.get_byte_count(),
            Item::Checkpoint(checkpoint) => checkpoint.writes.get_byte_count(),
            Item::Flush => 0,
        };
        self.push_entry(Entry::PassThrough(item), bytes);
    }

    /// Appends `batch`. `pending_results` must have one element for each row.
    pub fn push_pending_rows(&mut self, batch: Batch, layout: Arc<Layout>, pending_results: VecDeque<PendingResult>) {
        let bytes =
            batch.get_byte_count() + pending_results.len() * (size_of::<PendingResult>() + size_of::<LookupResult>());
        self.push_entry(Entry::Rows { batch, layout, pending_results }, bytes);
    }

    fn push_entry(&mut self, entry: Entry, bytes: usize) {
        let entry_bytes = size_of::<Entry>() + bytes;
        self.item_bytes += entry_bytes;
        self.entries.push_back((entry, entry_bytes));
    }

    /// Counts the size of `result` until the row that requested it is dequeued.
    pub fn record_result(&mut self, result: &LookupResult) {
        self.result_bytes += result.get_byte_size();
    }

    /// True if no item is queued, whether ready or pending.
    pub fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    /// True while the items and results total less than `MAX_QUEUE_BYTES`.
    pub fn has_capacity(&self) -> bool {
        self.item_bytes + self.result_bytes < MAX_QUEUE_BYTES
    }

    /// True if further results would only accumulate because a later stage is blocked.
    pub fn has_backpressure(&self) -> bool {
        self.result_bytes >= MAX_QUEUE_BYTES && self.is_ready()
    }

    /// True if `pop_item` can return an item without waiting for a result.
    pub fn is_ready(&self) -> bool {
        self.entries.front().is_some_and(|(entry, _)| match entry {
            Entry::PassThrough(_) => true,
            Entry::Rows { pending_results, .. } => pending_results.front().is_none_or(PendingResult::is_complete),
        })
    }

    /// Returns the next item, or its leading rows whose results are complete. Requires `is_ready`.
    pub fn pop_item(&mut self) -> Item {
        let (entry, entry_bytes) = self.entries.pop_front().expect("the queue is ready");
        let (batch, layout, mut pending_results) = match entry {
            Entry::Rows { batch, layout, pending_results } => (batch, layout, pending_results),
            Entry::PassThrough(item) => {
                self.item_bytes -= entry_bytes;
                return item;
            }
        };
        let (first_row, mut bytes) = (batch.len() - pending_results.len(), 0);
        let mut completed_results = Vec::new();
        while bytes < MAX_QUEUE_BYTES / 16
            && let Some(pending_result) = pending_results.pop_front_if(|pending_result| pending_result.is_complete())
        {
            let result_bytes = pending_result.get_result().map_or(0, LookupResult::get_byte_size);
            self.result_bytes -= if matches!(pending_result, PendingResult::Owned(_)) { result_bytes } else { 0 };
            bytes += result_bytes;
            completed_results.push(pending_result);
        }
        let rows = apply_results(
            layout::select_rows(&batch, first_row..first_row + completed_results.len()),
            &layout,
            &completed_results,
        );
        if pending_results.is_empty() {
            self.item_bytes -= entry_bytes;
        } else {
            self.entries.push_front((Entry::Rows { batch, layout, pending_results }, entry_bytes));
        }
        Item::Rows(rows)
    }
}

fn apply_results(mut rows: Batch, layout: &Layout, pending_results: &[PendingResult]) -> Batch {
    let get_fields = |row: usize| pending_results[row].get_result().map(|result| &result.fields);
    for row in 0..pending_results.len() {
        if let Some(Err(reason)) = get_fields(row) {
            rows.exclude_row(row, ExclusionReason::Failed { reason: reason.clone() });
        }
    }
    layout.build_output_batch(rows, |row, field| match get_fields(row) {
        Some(Ok(cells)) => Value { kind: cells[field].0, text: &cells[field].1 },
        _ => Value::NULL,
    })
}
