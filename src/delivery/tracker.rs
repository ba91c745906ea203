//! Tracks which checkpoints can be committed. Outcomes after the last committed checkpoint are stored as ranges of
//! row ids, so that a restart can skip those rows.
//!
//! Invariant: a checkpoint is committed only when every earlier row has an outcome.

use std::collections::VecDeque;

use rangemap::RangeInclusiveSet;

use crate::contracts::Checkpoint;
use crate::diagnostics::RowCounts;
use crate::row::RowId;
use crate::state::{ACKNOWLEDGED_PREFIX, KeyRange, WriteBatch, decode_acknowledged_ranges, encode_acknowledged_ranges};

/// Stores the ranges from earlier runs that no row has matched yet. It sorts after the key of every span.
const RESTORED_RANGES_KEY: &[u8] = b"acked/~";

/// The category in which an acknowledged row is counted.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum RowOutcome {
    Delivered,
    Skipped,
    DeadLettered,
    Filtered,
    /// An earlier run recorded the row's outcome.
    AlreadyAcknowledged,
}

impl RowOutcome {
    /// `Skipped` also counts as delivered, and `AlreadyAcknowledged` is not counted.
    pub fn increment_counts(self, counts: &mut RowCounts) {
        match self {
            Self::Delivered => counts.delivered_count += 1,
            Self::Skipped => {
                counts.delivered_count += 1;
                counts.skipped_count += 1;
            }
            Self::DeadLettered => counts.dead_letter_count += 1,
            Self::Filtered => counts.filtered_count += 1,
            Self::AlreadyAcknowledged => {}
        }
    }
}

/// The rows between two checkpoints.
#[derive(Default)]
struct Span {
    open_row_count: usize,
    /// The first and the last id of each range of rows that were acknowledged since the last commit.
    uncommitted_ranges: Vec<(RowId, RowId)>,
    committed_bytes: usize,
    counts: RowCounts,
    /// `None` for the newest span, which still accepts rows.
    checkpoint: Option<Checkpoint>,
}

impl Span {
    fn is_finished(&self) -> bool {
        self.open_row_count == 0 && self.checkpoint.is_some()
    }
}

/// The progress that one commit makes durable.
#[derive(Default)]
pub struct CommitProgress {
    pub writes: WriteBatch,
    /// Each with its row counts. Their writes have been moved to `writes`.
    pub completed_checkpoints: Vec<(Checkpoint, RowCounts)>,
}

/// Counts the open rows between consecutive checkpoints. `spans` is never empty.
pub struct CheckpointTracker {
    spans: VecDeque<Span>,
    first_span_number: u64,
    /// The numbers of the spans with uncommitted acknowledgements.
    dirty_spans: Vec<u64>,
    restored_ranges: RangeInclusiveSet<RowId>,
    has_restored_range_changes: bool,
    commit_count: u64,
    retained_bytes: usize,
    unreported_counts: RowCounts,
}

impl CheckpointTracker {
    /// `stored_values` are the values under `ACKNOWLEDGED_PREFIX`. Returns `None` if one is corrupt. The returned
    /// writes must be committed before any others.
    pub fn from_stored_ranges(stored_values: &[Vec<u8>]) -> Option<(Self, WriteBatch)> {
        let mut restored_ranges = RangeInclusiveSet::new();
        for value in stored_values {
            restored_ranges.extend(decode_acknowledged_ranges(value)?);
        }
        let mut tracker = Self {
            spans: VecDeque::from([Span::default()]),
            first_span_number: 0,
            dirty_spans: Vec::new(),
            restored_ranges,
            has_restored_range_changes: false,
            commit_count: 0,
            retained_bytes: 0,
            unreported_counts: RowCounts::default(),
        };
        let mut writes = WriteBatch::default();
        if !stored_values.is_empty() {
            writes.delete_range(KeyRange::from_prefix(ACKNOWLEDGED_PREFIX));
            tracker.write_restored_ranges(&mut writes);
        }
        Some((tracker, writes))
    }

    /// Adds `row_count` open rows to the newest span, and returns the number of that span.
    pub fn register_rows(&mut self, row_count: usize) -> u64 {
        let newest_index = self.spans.len() - 1;
        self.spans[newest_index].open_row_count += row_count;
        self.first_span_number + newest_index as u64
    }

    /// Ends the newest span with `checkpoint`, and starts a new span.
    pub fn push_checkpoint(&mut self, checkpoint: Checkpoint) {
        self.retained_bytes += estimate_checkpoint_bytes(&checkpoint);
        let newest_index = self.spans.len() - 1;
        self.spans[newest_index].checkpoint = Some(checkpoint);
        self.spans.push_back(Span::default());
    }

    /// Returns true, once, if an earlier run acknowledged the row `id`. The caller must then pass it to
    /// `acknowledge_row` as `AlreadyAcknowledged`.
    #[inline]
    pub fn take_restored_acknowledgement(&mut self, id: RowId) -> bool {
        let is_acknowledged = !self.restored_ranges.is_empty() && self.restored_ranges.contains(&id);
        if is_acknowledged {
            self.restored_ranges.remove(id..=id);
            self.has_restored_range_changes = true;
        }
        is_acknowledged
    }

    /// `span_number` is the value that `register_rows` returned for the row.
    #[inline]
    pub fn acknowledge_row(&mut self, span_number: u64, id: RowId, outcome: RowOutcome) {
        let span = &mut self.spans[(span_number - self.first_span_number) as usize];
        span.open_row_count -= 1;
        outcome.increment_counts(&mut span.counts);
        match span.uncommitted_ranges.last_mut() {
            Some((_, last_id)) if last_id.checked_add(1) == Some(id) => *last_id = id,
            Some(_) => span.uncommitted_ranges.push((id, id)),
            None => {
                span.uncommitted_ranges.push((id, id));
                self.dirty_spans.push(span_number);
            }
        }
    }

    /// Returns the size of the checkpoints and stored ranges that are blocked by rows without an outcome.
    pub fn get_retained_bytes(&self) -> usize {
        self.retained_bytes
    }

    /// True if there are uncommitted acknowledgements, or a checkpoint can be committed.
    pub fn has_progress(&self) -> bool {
        !self.dirty_spans.is_empty() || self.spans[0].is_finished()
    }

    /// True if every row before the oldest checkpoint has an outcome.
    pub fn can_advance(&self) -> bool {
        self.spans[0].is_finished()
    }

    /// Removes the completed checkpoints, and returns their writes together with the newly acknowledged ranges.
    pub fn take_progress(&mut self) -> CommitProgress {
        let mut progress = CommitProgress::default();
        let mut has_stored_ranges = false;
        while let Some(Span { checkpoint: Some(mut checkpoint), committed_bytes, counts, .. }) =
            self.spans.pop_front_if(|span| span.is_finished())
        {
            self.first_span_number += 1;
            self.retained_bytes -= estimate_checkpoint_bytes(&checkpoint) + committed_bytes;
            has_stored_ranges |= committed_bytes > 0;
            self.unreported_counts += counts;
            progress.writes.append_writes(std::mem::take(&mut checkpoint.writes));
            let counts = if checkpoint.on_commit.is_some() {
                std::mem::take(&mut self.unreported_counts)
            } else {
                RowCounts::default()
            };
            progress.completed_checkpoints.push((checkpoint, counts));
        }
        if has_stored_ranges {
            progress.writes.delete_range(KeyRange {
                start: ACKNOWLEDGED_PREFIX.to_vec(),
                end: build_span_key(self.first_span_number, 0),
            });
        }
        self.commit_count += 1;
        for span_number in self.dirty_spans.drain(..).filter(|span_number| *span_number >= self.first_span_number) {
            let span = &mut self.spans[(span_number - self.first_span_number) as usize];
            let ranges = std::mem::take(&mut span.uncommitted_ranges).into_iter();
            let value = encode_acknowledged_ranges(&ranges.map(|(first_id, last_id)| first_id..=last_id).collect());
            span.committed_bytes += value.len();
            self.retained_bytes += value.len();
            progress.writes.put_value(build_span_key(span_number, self.commit_count), value);
        }
        if std::mem::take(&mut self.has_restored_range_changes) {
            self.write_restored_ranges(&mut progress.writes);
        }
        progress
    }

    fn write_restored_ranges(&mut self, writes: &mut WriteBatch) {
        if self.restored_ranges.is_empty() {
            writes.delete_key(RESTORED_RANGES_KEY);
        } else {
            writes.put_value(RESTORED_RANGES_KEY, encode_acknowledged_ranges(&self.restored_ranges));
        }
    }
}

fn estimate_checkpoint_bytes(checkpoint: &Checkpoint) -> usize {
    size_of::<Span>() + checkpoint.writes.get_byte_count()
}

fn build_span_key(span: u64, commit_number: u64) -> Vec<u8> {
    [ACKNOWLEDGED_PREFIX, &span.to_be_bytes(), &commit_number.to_be_bytes()].concat()
}
