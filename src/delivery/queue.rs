//! The rows of one input, live or replayed, from encoding to their outcome. Each input has its own retry state, so
//! that a replay's failures neither delay live rows nor count as an outage of the target.

use std::sync::Arc;
use std::time::{Duration, Instant};

use rustc_hash::FxHashMap;
use xxhash_rust::xxh3::xxh3_64;

use super::commit_buffer::{Acknowledgement, CommitBuffer};
use super::dispatch::{DispatchBudget, Dispatcher, Job};
use super::keyed_queue::QueuedRow;
use super::replay::ReplayRecorder;
use super::versions::VersionQueue;
use super::window::{Chunk, Extent, Window};
use crate::contracts::{EncoderCache, Field, Item, Resource, TransformChain};
use crate::diagnostics::Result;
use crate::row::{Batch, ExclusionReason, Row};
use crate::state::{KeyRank, ResourceKeys, RowKeys};

/// Selects where the outcomes of an input are recorded.
pub enum Recorder {
    Live,
    Replay(Box<ReplayRecorder>),
}

impl Recorder {
    #[inline]
    fn record_outcome(
        &mut self,
        row: Row,
        keys: RowKeys,
        span: u64,
        acknowledgement: Acknowledgement,
        commit_buffer: &mut CommitBuffer,
    ) {
        match self {
            Self::Live => commit_buffer.acknowledge_row(row, keys, span, acknowledgement),
            Self::Replay(replay) => replay.record_outcome(row, keys, acknowledgement, commit_buffer),
        }
    }

    /// Returns the acknowledgement of a row that must not be sent, or `None` for any other row.
    #[inline]
    fn find_known_outcome(
        &self,
        row: Row,
        keys: RowKeys,
        commit_buffer: &mut CommitBuffer,
    ) -> Option<Acknowledgement<'static>> {
        match self {
            Self::Live => commit_buffer
                .tracker
                .take_restored_acknowledgement(row.get_id())
                .then_some(Acknowledgement::Acknowledged),
            Self::Replay(replay) if replay.is_completed(row) => Some(Acknowledgement::Acknowledged),
            Self::Replay(replay) => replay.find_outdated_outcome(row, keys, commit_buffer),
        }
    }
}

/// Encodes, orders and buffers the rows of one input until each has an outcome.
pub struct InputQueue {
    pub window: Window,
    pub dispatcher: Dispatcher,
    pub recorder: Recorder,
    pub in_flight_count: usize,
    /// From this time on, a batch need not be full.
    pub linger_deadline: Instant,
    chain: Arc<TransformChain>,
    binding: EncoderCache,
    resource: Option<Resource>,
    versions: VersionQueue,
    /// The errors of rows that failed before sending, by sequence. Such a row is dead-lettered only after the earlier
    /// versions have an outcome, or their delivery would supersede it.
    blocked_failures: FxHashMap<u64, String>,
    body_bytes_per_row: usize,
}

impl InputQueue {
    /// Creates an empty queue that encodes rows with the mapper of `chain`.
    pub fn new(chain: &Arc<TransformChain>, dispatcher: Dispatcher, recorder: Recorder) -> Self {
        Self {
            window: Window::default(),
            dispatcher,
            recorder,
            in_flight_count: 0,
            linger_deadline: Instant::now(),
            chain: chain.clone(),
            binding: EncoderCache::default(),
            resource: chain.mapper.get_resource(),
            versions: VersionQueue::default(),
            blocked_failures: FxHashMap::default(),
            body_bytes_per_row: 0,
        }
    }

    /// True if the buffered rows have reached `MAX_WINDOW_BYTES` or `MAX_WINDOW_ROWS`.
    pub fn is_full(&self) -> bool {
        self.window.get_byte_count() >= MAX_WINDOW_BYTES || self.window.get_open_row_count() >= MAX_WINDOW_ROWS
    }

    /// Fails if the mapping cannot be bound to the schema of a batch. An error in one row dead-letters that row.
    pub fn push_item(&mut self, item: Item, commit_buffer: &mut CommitBuffer) -> Result<()> {
        match (item, &mut self.recorder) {
            (Item::Rows(batch), _) => {
                self.linger_deadline = Instant::now() + LINGER_TIMEOUT;
                self.push_batch(batch, commit_buffer)?;
            }
            (Item::Checkpoint(checkpoint), Recorder::Live) => commit_buffer.tracker.push_checkpoint(checkpoint),
            (Item::Checkpoint(checkpoint), Recorder::Replay(replay)) => {
                replay.announce_dead_letters(checkpoint.dead_letters, commit_buffer);
            }
            (Item::Flush, _) => self.linger_deadline = Instant::now(),
        }
        Ok(())
    }

    /// Returns an empty list if no row has a key.
    fn compute_keys(&self, batch: &Batch) -> Vec<RowKeys> {
        if self.resource.is_none() && batch.lineage.metadata.is_empty() {
            return Vec::new();
        }
        let source_batch = batch.lineage.original_batch.as_deref().unwrap_or(batch);
        let bound_resources = self.resource.as_ref().map(|resource| {
            // A row on which a step failed has only its source values.
            let is_preserved = |fields: &[Field]| self.chain.preserves_fields(fields);
            (resource.bind_schema(&batch.schema, &|_| true), resource.bind_schema(&source_batch.schema, &is_preserved))
        });
        let compute_row_keys = |row: Row| {
            let resource = match (&bound_resources, row.get_exclusion_reason()) {
                (Some((resource, _)), None) => resource.compute_keys(row),
                (Some((_, source_resource)), Some(ExclusionReason::Failed { .. })) => {
                    source_resource.compute_keys(row.get_original_row().0)
                }
                _ => ResourceKeys::default(),
            };
            RowKeys { version: row.get_metadata().version, resource }
        };
        batch.iter_rows().map(compute_row_keys).collect()
    }

    fn push_batch(&mut self, batch: Batch, commit_buffer: &mut CommitBuffer) -> Result<()> {
        let keys = self.compute_keys(&batch);
        // A batch that has only excluded rows, such as malformed rows in a replay, need not have the mapped columns.
        let encoder = match batch.iter_rows().any(|row| row.get_exclusion_reason().is_none()) {
            true => Some(self.binding.get_encoder(self.chain.mapper.as_ref(), &batch)?),
            false => None,
        };
        let span = match &mut self.recorder {
            Recorder::Live => commit_buffer.tracker.register_rows(batch.len()),
            Recorder::Replay(replay) => {
                replay.open_rows(&batch);
                0
            }
        };
        // Replayed versions never share a batch, or a rejected newer one would supersede the older one on a split.
        let is_resource_ordered = matches!(self.recorder, Recorder::Live)
            && self.resource.as_ref().is_some_and(|resource| resource.is_ordered);
        let first_sequence = self.window.get_next_sequence();
        let mut buffer = Vec::with_capacity((batch.len() * self.body_bytes_per_row).min(4 * batch.get_byte_count()));
        let mut extents = vec![Extent::default(); batch.len()];
        let mut open_row_count = 0;
        for (index, row) in batch.iter_rows().enumerate() {
            let (sequence, row_keys) = (first_sequence + index as u64, keys.get(index).copied().unwrap_or_default());
            let start = buffer.len();
            let encoding =
                match (self.recorder.find_known_outcome(row, row_keys, commit_buffer), row.get_exclusion_reason()) {
                    (acknowledgement @ Some(_), _) | (acknowledgement, Some(ExclusionReason::Filtered)) => {
                        self.recorder.record_outcome(
                            row,
                            row_keys,
                            span,
                            acknowledgement.unwrap_or(Acknowledgement::Filtered),
                            commit_buffer,
                        );
                        continue;
                    }
                    (None, Some(ExclusionReason::Malformed { reason, .. } | ExclusionReason::Failed { reason })) => {
                        Err(reason.clone())
                    }
                    (None, None) => encoder.expect("bound for rows that are not excluded").encode_row(row, &mut buffer),
                };
            // Rows that their ordering key already orders count as one version, so they can share a batch.
            let resource_version = if is_resource_ordered && encoding.is_ok() { u64::MAX } else { sequence };
            let versions = row_keys.iter().map(|(key, version)| (key, version.unwrap_or(resource_version)));
            let is_blocked = !keys.is_empty() && self.versions.push_row(sequence, versions);
            match encoding {
                Ok(encoding) => {
                    let body_start = start + encoding.route_length;
                    extents[index] = Extent { start, body_start, end: buffer.len() };
                    let route = if body_start == start { 0 } else { xxh3_64(&buffer[start..body_start]) };
                    let byte_count = u32::try_from(buffer.len() - body_start + 1).unwrap_or(u32::MAX);
                    if is_blocked {
                        self.dispatcher.block_row(sequence);
                    }
                    self.dispatcher.push(QueuedRow {
                        sequence,
                        key: encoding.key.unwrap_or(sequence),
                        route,
                        byte_count,
                    });
                    open_row_count += 1;
                }
                Err(reason) if is_blocked => {
                    buffer.truncate(start);
                    self.blocked_failures.insert(sequence, reason);
                    open_row_count += 1;
                }
                Err(reason) => {
                    buffer.truncate(start);
                    // It is the newest row of its keys, so it blocks no other.
                    self.versions.remove_row(row_keys.iter().map(|(key, _)| key), &mut Vec::new());
                    let acknowledgement = Acknowledgement::DeadLettered { reason: &reason, response: None };
                    self.recorder.record_outcome(row, row_keys, span, acknowledgement, commit_buffer);
                }
            }
        }
        self.body_bytes_per_row = buffer.len() / open_row_count.max(1) * 17 / 16;
        self.window.push(Chunk { batch, buffer: buffer.into(), extents, keys, open_row_count, span });
        Ok(())
    }

    /// Returns the next request, without the replayed rows that a newer row outdated while they were queued.
    pub fn take_job(&mut self, now: Instant, budget: DispatchBudget, commit_buffer: &mut CommitBuffer) -> Option<Job> {
        loop {
            let job = self.dispatcher.take_next_job(now, budget)?;
            let Recorder::Replay(replay) = &self.recorder else { return Some(job) };
            let (mut outdated_rows, mut acknowledgements) = (Vec::new(), Vec::new());
            for queued_row in &job.rows {
                let (row, keys) = self.window.get_row(queued_row.sequence);
                if let Some(acknowledgement) = replay.find_outdated_outcome(row, keys, commit_buffer) {
                    outdated_rows.push(*queued_row);
                    acknowledgements.push(acknowledgement);
                }
            }
            let job = self.dispatcher.remove_rows(job, &outdated_rows);
            for (queued_row, acknowledgement) in outdated_rows.into_iter().zip(acknowledgements) {
                self.complete_row(queued_row, acknowledgement, commit_buffer);
            }
            if job.is_some() {
                return job;
            }
        }
    }

    /// Returns the ranks of `queued_row` in the version index of the dead letters.
    pub fn rank_row(&self, queued_row: &QueuedRow, commit_buffer: &CommitBuffer) -> Vec<KeyRank> {
        let (row, keys) = self.window.get_row(queued_row.sequence);
        match &self.recorder {
            Recorder::Live => commit_buffer.versions.rank_live_row(keys),
            Recorder::Replay(replay) => replay.rank_row(row, keys),
        }
    }

    /// Records the outcome of a row that the dispatcher has released, and unblocks the next versions.
    #[inline]
    pub fn complete_row(
        &mut self,
        queued_row: QueuedRow,
        acknowledgement: Acknowledgement,
        commit_buffer: &mut CommitBuffer,
    ) {
        let mut unblocked_sequences = Vec::new();
        self.close_row(queued_row.sequence, acknowledgement, &mut unblocked_sequences, commit_buffer);
        while let Some(sequence) = unblocked_sequences.pop() {
            match self.blocked_failures.remove(&sequence) {
                Some(reason) => {
                    let acknowledgement = Acknowledgement::DeadLettered { reason: &reason, response: None };
                    self.close_row(sequence, acknowledgement, &mut unblocked_sequences, commit_buffer);
                }
                None => self.dispatcher.unblock_row(sequence),
            }
        }
    }

    #[inline]
    fn close_row(
        &mut self,
        sequence: u64,
        acknowledgement: Acknowledgement,
        unblocked_sequences: &mut Vec<u64>,
        commit_buffer: &mut CommitBuffer,
    ) {
        self.window.remove_row(sequence, |row, keys, span| {
            self.versions.remove_row(keys.iter().map(|(key, _)| key), unblocked_sequences);
            self.recorder.record_outcome(row, keys, span, acknowledgement, commit_buffer);
        });
    }
}

/// The memory limit for read-ahead rows, and separately for the progress that a row without an outcome blocks.
pub const MAX_WINDOW_BYTES: usize = 8 << 20;
const MAX_WINDOW_ROWS: usize = 50_000;

/// The maximum time for which a partial batch waits for more rows.
pub const LINGER_TIMEOUT: Duration = Duration::from_millis(50);
