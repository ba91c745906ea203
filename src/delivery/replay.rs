//! Records the outcomes of a replay. A dead letter is removed in the commit that contains its outcome. If a step splits
//! it, each commit stores the ids of the children that have an outcome, and the last child's commit removes it.

use std::collections::BTreeMap;
use std::sync::Arc;

use tokio::sync::{mpsc, watch};
use tokio_util::sync::CancellationToken;

use super::commit_buffer::{Acknowledgement, CommitBuffer};
use super::tracker::RowOutcome;
use crate::contracts::Item;
use crate::diagnostics::Monitor;
use crate::row::{Batch, Row};
use crate::state::{DeadLetterHeader, KeyRank, ReplaySummary, RowKeys, is_replayed};

/// Deletions without a delivery are logged individually up to this count.
const MAX_LOGGED_DELETIONS: u64 = 100;

const AMBIGUOUS_OVERWRITE_REASON: &str = "a newer row for the same resource was sent, but it may have set other fields \
    or had other query or header values, so this row is neither replayed nor deleted; check the resource, and then \
    apply this row with `rowcast send` or drop it. If a query or header value selects another resource, as a tenant \
    does, list every column that identifies a resource in `orderingKey`";

/// A second input of a running engine.
pub struct ReplayInput {
    /// The output of `read_dead_letters`, after the steps.
    pub items: mpsc::Receiver<Item>,
    /// Ends the replay after its in-flight requests.
    pub cancellation: CancellationToken,
    /// Receives the replay's errors, which do not describe the listener's health.
    pub monitor: Arc<Monitor>,
    /// Updated after each commit that contains outcomes, and closed after the last one.
    pub summary: watch::Sender<ReplaySummary>,
    /// True if the pipeline has no live rows, so that the replay may use all of `concurrency`.
    pub is_exclusive: bool,
}

/// A dead letter's outcome is the greatest of its rows' outcomes.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum DeadLetterOutcome {
    Filtered,
    Skipped,
    Delivered,
    Superseded,
    DeadLettered,
}

struct OpenDeadLetter {
    header: DeadLetterHeader,
    open_row_count: usize,
    /// True once no further row of it can arrive.
    is_read: bool,
    has_uncommitted_children: bool,
    outcome: DeadLetterOutcome,
}

/// Tracks the dead letters of one replay until all of their rows have an outcome.
pub struct ReplayRecorder {
    monitor: Arc<Monitor>,
    dead_letters: BTreeMap<u64, OpenDeadLetter>,
    /// The numbers that the last checkpoint announced.
    announced_numbers: Vec<u64>,
    summary: ReplaySummary,
    committed_summary: watch::Sender<ReplaySummary>,
    has_uncommitted_outcomes: bool,
    deletion_count: u64,
}

fn get_number(row: Row) -> u64 {
    row.get_metadata().dead_letter_number.expect("steps preserve the metadata of a replayed row")
}

impl ReplayRecorder {
    /// Continues counting from the current value of `committed_summary`.
    pub fn new(monitor: Arc<Monitor>, committed_summary: watch::Sender<ReplaySummary>) -> Self {
        let summary = *committed_summary.borrow();
        Self {
            monitor,
            dead_letters: BTreeMap::new(),
            announced_numbers: Vec::new(),
            summary,
            committed_summary,
            has_uncommitted_outcomes: false,
            deletion_count: 0,
        }
    }

    /// Handles a checkpoint of the replay's input.
    pub fn announce_dead_letters(&mut self, headers: Vec<DeadLetterHeader>, commit_buffer: &mut CommitBuffer) {
        for number in std::mem::take(&mut self.announced_numbers) {
            if let Some(dead_letter) = self.dead_letters.get_mut(&number) {
                dead_letter.is_read = true;
                self.remove_if_complete(number, commit_buffer);
            }
        }
        for header in headers {
            self.announced_numbers.push(header.number);
            let outcome = DeadLetterOutcome::Filtered;
            let open_dead_letter =
                OpenDeadLetter { header, open_row_count: 0, is_read: false, has_uncommitted_children: false, outcome };
            self.dead_letters.insert(open_dead_letter.header.number, open_dead_letter);
        }
    }

    /// Registers the rows of `batch`. A checkpoint must already have announced their dead letters.
    pub fn open_rows(&mut self, batch: &Batch) {
        for row in batch.iter_rows() {
            let dead_letter = self.get_dead_letter(row);
            dead_letter.open_row_count += 1;
            dead_letter.is_read |= is_replayed(row.get_id());
        }
    }

    fn get_dead_letter(&mut self, row: Row) -> &mut OpenDeadLetter {
        self.dead_letters.get_mut(&get_number(row)).expect("a dead letter is open until its last row has an outcome")
    }

    /// True for a child that got its outcome in an earlier replay.
    pub fn is_completed(&self, row: Row) -> bool {
        self.dead_letters[&get_number(row)].header.completed_children.contains(&row.get_id())
    }

    /// The stored ranks of the row's dead letter, and its number as the rank under any key that it lacks.
    pub fn rank_row(&self, row: Row, keys: RowKeys) -> Vec<KeyRank> {
        let DeadLetterHeader { number, ranks, .. } = &self.dead_letters[&get_number(row)].header;
        let new_keys = keys.iter_indexed().filter(|(key, _)| ranks.iter().all(|stored_rank| stored_rank.key != *key));
        ranks.iter().copied().chain(new_keys.map(|(key, _)| KeyRank { key, rank: *number })).collect()
    }

    /// The outcome of a row that must not be sent because it could overwrite a newer one. Its dead letter is deleted
    /// only if the newer row replaces all of it.
    pub fn find_outdated_outcome(
        &self,
        row: Row,
        keys: RowKeys,
        commit_buffer: &CommitBuffer,
    ) -> Option<Acknowledgement<'static>> {
        let mut ranks = self.rank_row(row, keys);
        ranks.retain(|rank| commit_buffer.versions.has_newer_row(*rank));
        if ranks.iter().any(|rank| keys.is_replaced_under(rank.key)) {
            return Some(Acknowledgement::Superseded);
        }
        (!ranks.is_empty())
            .then_some(Acknowledgement::DeadLettered { reason: AMBIGUOUS_OVERWRITE_REASON, response: None })
    }

    /// Records the outcome of a replayed row, and removes its dead letter if that has no other open row.
    pub fn record_outcome(
        &mut self,
        row: Row,
        keys: RowKeys,
        outcome: Acknowledgement,
        commit_buffer: &mut CommitBuffer,
    ) {
        let ranks = self.rank_row(row, keys);
        let (row_outcome, outcome) = match outcome {
            Acknowledgement::Delivered(row_outcome) => {
                commit_buffer.versions.record_delivery(&ranks);
                (
                    row_outcome,
                    if row_outcome == RowOutcome::Skipped {
                        DeadLetterOutcome::Skipped
                    } else {
                        DeadLetterOutcome::Delivered
                    },
                )
            }
            Acknowledgement::DeadLettered { reason, response } => {
                if response.is_some() {
                    commit_buffer.versions.record_rejection(&ranks);
                }
                commit_buffer.write_dead_letter(row, ranks, reason, response);
                (RowOutcome::DeadLettered, DeadLetterOutcome::DeadLettered)
            }
            Acknowledgement::Filtered => {
                self.log_deletion(row, "a filter excludes it");
                (RowOutcome::Filtered, DeadLetterOutcome::Filtered)
            }
            Acknowledgement::Superseded => {
                self.log_deletion(row, "a newer version supersedes it");
                (RowOutcome::AlreadyAcknowledged, DeadLetterOutcome::Superseded)
            }
            Acknowledgement::Acknowledged => (RowOutcome::AlreadyAcknowledged, DeadLetterOutcome::Delivered),
        };
        commit_buffer.count_outcome(row_outcome);
        self.has_uncommitted_outcomes = true;
        let dead_letter = self.get_dead_letter(row);
        dead_letter.open_row_count -= 1;
        dead_letter.outcome = dead_letter.outcome.max(outcome);
        if !is_replayed(row.get_id()) {
            dead_letter.header.completed_children.insert(row.get_id()..=row.get_id());
            dead_letter.has_uncommitted_children = true;
        }
        self.remove_if_complete(get_number(row), commit_buffer);
    }

    fn log_deletion(&mut self, row: Row, cause: &str) {
        self.deletion_count += 1;
        if self.deletion_count <= MAX_LOGGED_DELETIONS {
            self.monitor.log_info(format_args!("deleted the dead letter of {}: {cause}", row.format_location()));
        }
    }

    fn remove_if_complete(&mut self, number: u64, commit_buffer: &mut CommitBuffer) {
        let dead_letter = &self.dead_letters[&number];
        if !dead_letter.is_read || dead_letter.open_row_count > 0 {
            return;
        }
        commit_buffer.remove_dead_letter(&dead_letter.header);
        let summary = &mut self.summary;
        summary.remaining_count = summary.remaining_count.saturating_sub(1);
        summary.skipped_count += u64::from(dead_letter.outcome == DeadLetterOutcome::Skipped);
        match dead_letter.outcome {
            DeadLetterOutcome::Filtered => summary.filtered_count += 1,
            DeadLetterOutcome::Skipped | DeadLetterOutcome::Delivered => summary.delivered_count += 1,
            DeadLetterOutcome::Superseded => summary.superseded_count += 1,
            DeadLetterOutcome::DeadLettered => summary.dead_lettered_count += 1,
        }
        self.has_uncommitted_outcomes = true;
        self.dead_letters.remove(&number);
    }

    /// Adds the progress of split dead letters to the next commit, and publishes the summary after that commit.
    pub fn prepare_commit(&mut self, commit_buffer: &mut CommitBuffer) {
        if !std::mem::take(&mut self.has_uncommitted_outcomes) {
            return;
        }
        for dead_letter in self.dead_letters.values_mut() {
            if std::mem::take(&mut dead_letter.has_uncommitted_children) {
                dead_letter.header.write_completed_children(&mut commit_buffer.dead_letter_writes);
            }
        }
        let (summary, committed_summary) = (self.summary, self.committed_summary.clone());
        commit_buffer.call_after_commit(move || _ = committed_summary.send_replace(summary));
    }
}
