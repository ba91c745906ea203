//! Orders rows within each ordering key. Ready rows are dequeued oldest first.
//!
//! Invariant: a row is ready only when every earlier row of its key has an outcome.

use std::cmp::Reverse;
use std::collections::hash_map::Entry;
use std::collections::{BinaryHeap, VecDeque};

use rustc_hash::FxHashMap;

/// A reference to a row in the window. The sort order is the source order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct QueuedRow {
    pub sequence: u64,
    /// The hash of the ordering key, or `sequence` for a row without one.
    pub key: u64,
    /// The hash of the encoded route. Only rows with equal routes share a request.
    pub route: u64,
    pub byte_count: u32,
}

/// A FIFO queue per ordering key. A key is locked from the removal of its first row until `release_keys`.
#[derive(Default)]
pub struct KeyedQueue {
    /// Each key with a row that is ready or in flight, and the rows that wait for that row.
    #[expect(clippy::box_collection, reason = "most keys have no second row, and small entries keep the map fast")]
    active_keys: FxHashMap<u64, Option<Box<VecDeque<QueuedRow>>>>,
    /// Rows that were ready when they were pushed, and are therefore already sorted.
    ready_rows: VecDeque<QueuedRow>,
    released_rows: BinaryHeap<Reverse<QueuedRow>>,
    waiting_row_count: usize,
    /// Rows that wait for an earlier version, by sequence. The value is `Some` once the row is the first of its key.
    blocked_rows: FxHashMap<u64, Option<QueuedRow>>,
}

impl KeyedQueue {
    /// Rows must be pushed in ascending order of `sequence`.
    pub fn push(&mut self, row: QueuedRow) {
        match self.active_keys.entry(row.key) {
            Entry::Vacant(entry) => {
                entry.insert(None);
                if !self.defer_blocked_row(row) {
                    self.ready_rows.push_back(row);
                }
            }
            Entry::Occupied(entry) => {
                entry.into_mut().get_or_insert_default().push_back(row);
                self.waiting_row_count += 1;
            }
        }
    }

    /// Keeps the row `sequence`, which is pushed next, and the later rows of its key unready until `unblock_row`.
    pub fn block_row(&mut self, sequence: u64) {
        self.blocked_rows.insert(sequence, None);
    }

    /// Has no effect if the row `sequence` is not blocked.
    pub fn unblock_row(&mut self, sequence: u64) {
        if let Some(Some(row)) = self.blocked_rows.remove(&sequence) {
            self.released_rows.push(Reverse(row));
            self.waiting_row_count -= 1;
        }
    }

    /// Returns true if `row`, the first of its key, is blocked.
    #[inline]
    fn defer_blocked_row(&mut self, row: QueuedRow) -> bool {
        let Some(slot) = self.blocked_rows.get_mut(&row.sequence) else { return false };
        *slot = Some(row);
        self.waiting_row_count += 1;
        true
    }

    /// Counts the rows that have not been dequeued, whether or not they are ready.
    pub fn get_queued_row_count(&self) -> usize {
        self.ready_rows.len() + self.released_rows.len() + self.waiting_row_count
    }

    /// True if `take_batch` would return at least one row.
    pub fn has_ready(&self) -> bool {
        !self.ready_rows.is_empty() || !self.released_rows.is_empty()
    }

    fn pop_oldest_ready_row(&mut self) -> Option<QueuedRow> {
        match (self.ready_rows.front(), self.released_rows.peek()) {
            (Some(ready_row), Some(Reverse(released_row))) if ready_row < released_row => self.ready_rows.pop_front(),
            (_, Some(_)) => self.released_rows.pop().map(|Reverse(row)| row),
            (_, None) => self.ready_rows.pop_front(),
        }
    }

    /// Dequeues the newest row that was ready when pushed, which takes constant time, or else the oldest ready row.
    pub fn take_recent_row(&mut self) -> Option<QueuedRow> {
        self.ready_rows.pop_back().or_else(|| self.pop_oldest_ready_row())
    }

    /// Dequeues rows of one route, with the rows of each key adjacent. Their keys stay locked until `release_keys`.
    pub fn take_batch(&mut self, max_rows: usize, max_bytes: usize, is_single_row_per_key: bool) -> Vec<QueuedRow> {
        let mut batch: Vec<QueuedRow> = Vec::with_capacity(max_rows.min(self.get_queued_row_count()));
        let mut skipped_rows = Vec::new();
        let mut byte_count = 0;
        // The search for rows of the same route is bounded, so that its cost is linear in the batch size.
        while batch.len() < max_rows && skipped_rows.len() < 64 + 32 * batch.len() {
            let Some(head) = self.pop_oldest_ready_row() else { break };
            let route = batch.first().unwrap_or(&head).route;
            if head.route != route {
                skipped_rows.push(Reverse(head));
                continue;
            }
            if !batch.is_empty() && byte_count + head.byte_count as usize > max_bytes {
                skipped_rows.push(Reverse(head));
                break;
            }
            byte_count += head.byte_count as usize;
            batch.push(head);
            if self.waiting_row_count > 0
                && !is_single_row_per_key
                && let Some(Some(waiting_rows)) = self.active_keys.get_mut(&head.key)
            {
                while batch.len() < max_rows
                    && let Some(next_row) = waiting_rows.pop_front_if(|next_row| {
                        next_row.route == route
                            && byte_count + next_row.byte_count as usize <= max_bytes
                            && !self.blocked_rows.contains_key(&next_row.sequence)
                    })
                {
                    byte_count += next_row.byte_count as usize;
                    batch.push(next_row);
                    self.waiting_row_count -= 1;
                }
            }
        }
        self.released_rows.extend(skipped_rows);
        batch
    }

    /// Returns `rows`, the later rows of one locked key, to the front of that key's queue.
    pub fn requeue_rows(&mut self, rows: &[QueuedRow]) {
        for row in rows.iter().rev() {
            self.active_keys.entry(row.key).or_default().get_or_insert_default().push_front(*row);
            self.waiting_row_count += 1;
        }
    }

    /// Unlocks the keys of `rows`, which have an outcome, so that the next row of each key becomes ready.
    pub fn release_keys(&mut self, rows: &[QueuedRow]) {
        for key_group in rows.chunk_by(|a, b| a.key == b.key) {
            let Entry::Occupied(mut entry) = self.active_keys.entry(key_group[0].key) else { continue };
            match entry.get_mut().as_mut().and_then(|waiting_rows| waiting_rows.pop_front()) {
                Some(next_row) => {
                    if !self.defer_blocked_row(next_row) {
                        self.released_rows.push(Reverse(next_row));
                    }
                    self.waiting_row_count -= 1;
                }
                None => _ = entry.remove(),
            }
        }
    }
}
