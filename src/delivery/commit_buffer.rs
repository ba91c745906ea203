//! Groups acknowledgements, dead letters and checkpoints into commits.
//!
//! Invariant: at most one commit is in flight, so the stored state never moves backwards.

use std::sync::Arc;
use std::time::{Duration, Instant};

use chrono::Utc;

use super::tracker::{CheckpointTracker, RowOutcome};
use crate::contracts::Checkpoint;
use crate::diagnostics::{Monitor, Result, RowCounts, text};
use crate::row::Row;
use crate::state::{
    self, ACKNOWLEDGED_PREFIX, DEAD_LETTER_METADATA_KEY, DeadLetter, DeadLetterHeader, DeadLetterMetadata,
    DeadLetterUsage, KeyRange, KeyRank, ListenerState, RowKeys, Summary, VersionIndex, WriteBatch,
};

/// The maximum time for which progress remains uncommitted.
const MAX_COMMIT_INTERVAL: Duration = Duration::from_secs(1);
/// Each commit costs a sync, so commits are at least this far apart unless sending would have to pause.
const MIN_COMMIT_INTERVAL: Duration = Duration::from_millis(10);
/// Dead letters beyond this number per minute are not logged individually.
const MAX_LOGGED_DEAD_LETTERS: u32 = 10;

/// The final result of one row, with the data that is required to record it.
pub enum Acknowledgement<'a> {
    /// With `RowOutcome::Delivered` or `RowOutcome::Skipped`.
    Delivered(RowOutcome),
    /// `response` is `None` if the row failed before it was sent.
    DeadLettered {
        reason: &'a str,
        response: Option<String>,
    },
    Filtered,
    /// A replayed row of which a newer version was sent.
    Superseded,
    /// An earlier run recorded its outcome.
    Acknowledged,
}

type CommitCallback = Box<dyn FnOnce() + Send>;

/// One atomic write to the state store, and the callbacks to run after it.
pub struct Commit {
    pub writes: Arc<WriteBatch>,
    completed_checkpoints: Vec<(Checkpoint, RowCounts)>,
    acknowledgement_count: usize,
    summary: Summary,
    dead_letter_usage: DeadLetterUsage,
    callbacks: Vec<CommitCallback>,
}

/// Accumulates the uncommitted progress of one engine.
pub struct CommitBuffer {
    pub tracker: CheckpointTracker,
    monitor: Arc<Monitor>,
    dead_letter_metadata: DeadLetterMetadata,
    pub versions: VersionIndex,
    pub dead_letter_writes: WriteBatch,
    /// While there are any, the next commit is urgent.
    callbacks: Vec<CommitCallback>,
    summary: Summary,
    /// The acknowledgements since the last `take_commit`.
    acknowledgement_count: usize,
    /// Rows that are acknowledged but not yet durable, including those of the commit in flight.
    uncommitted_row_count: usize,
    last_commit_time: Instant,
    /// The outcomes since the last `publish_counts`.
    unpublished_counts: RowCounts,
    /// The start of the current minute, and the number of dead letters since then.
    dead_letter_log_window: (Instant, u32),
}

impl CommitBuffer {
    /// Restores the acknowledged rows and the dead letter metadata from `state`. Fails if they are corrupt.
    pub async fn load_state(state: &ListenerState, monitor: Arc<Monitor>) -> Result<Self> {
        let mut acknowledged_ranges = Vec::new();
        let collect_value = |_: &[u8], value: &[u8]| {
            acknowledged_ranges.push(value.to_vec());
            Ok(())
        };
        state.visit_entries(KeyRange::from_prefix(ACKNOWLEDGED_PREFIX), collect_value).await?;
        let (tracker, writes) = CheckpointTracker::from_stored_ranges(&acknowledged_ranges)
            .ok_or_else(|| state::create_corruption_error("the acknowledged rows"))?;
        if !writes.is_empty() {
            state.commit_writes(writes).await?;
        }
        let dead_letter_metadata = DeadLetterMetadata::load_metadata(state).await?;
        let summary = Summary::load_summary(state).await?;
        summary.update_status(&mut monitor.lock_status(), dead_letter_metadata.usage);
        let now = Instant::now();
        Ok(Self {
            tracker,
            monitor,
            dead_letter_metadata,
            versions: VersionIndex::load_index(state).await?,
            dead_letter_writes: WriteBatch::default(),
            callbacks: Vec::new(),
            summary,
            acknowledgement_count: 0,
            uncommitted_row_count: 0,
            last_commit_time: now,
            unpublished_counts: RowCounts::default(),
            dead_letter_log_window: (now, 0),
        })
    }

    /// Records the outcome of a live row.
    #[inline]
    pub fn acknowledge_row(&mut self, row: Row, keys: RowKeys, span: u64, acknowledgement: Acknowledgement) {
        let outcome = match acknowledgement {
            Acknowledgement::Delivered(outcome) => {
                if !self.versions.is_empty() {
                    self.versions.record_delivery(&self.versions.rank_live_row(keys));
                }
                outcome
            }
            Acknowledgement::DeadLettered { reason, response } => {
                if response.is_some() {
                    self.versions.record_rejection(&self.versions.rank_live_row(keys));
                }
                self.write_dead_letter(
                    row,
                    self.versions.rank_dead_letter(keys, self.dead_letter_metadata.next_number),
                    reason,
                    response,
                );
                RowOutcome::DeadLettered
            }
            Acknowledgement::Filtered => RowOutcome::Filtered,
            Acknowledgement::Superseded | Acknowledgement::Acknowledged => RowOutcome::AlreadyAcknowledged,
        };
        self.tracker.acknowledge_row(span, row.get_id(), outcome);
        self.count_outcome(outcome);
    }

    /// Counts `outcome` towards the next commit, without recording the row in the tracker.
    #[inline]
    pub fn count_outcome(&mut self, outcome: RowOutcome) {
        outcome.increment_counts(&mut self.unpublished_counts);
        self.acknowledgement_count += 1;
        self.uncommitted_row_count += 1;
    }

    /// The dead letter is part of the commit that contains the row's outcome.
    pub fn write_dead_letter(&mut self, row: Row, ranks: Vec<KeyRank>, reason: &str, response: Option<String>) {
        let dead_letter = DeadLetter::from_row(row, ranks, reason, response);
        let (window_start, logged_count) = &mut self.dead_letter_log_window;
        if window_start.elapsed() > Duration::from_secs(60) {
            (*window_start, *logged_count) = (Instant::now(), 0);
        }
        *logged_count += 1;
        if *logged_count <= MAX_LOGGED_DEAD_LETTERS {
            let hint = if *logged_count == MAX_LOGGED_DEAD_LETTERS { "; for further rows, see" } else { "; see" };
            let description = dead_letter.format_reason();
            let description = text::truncate_text(&description, 400);
            self.monitor.log_warning(format_args!(
                "dead-lettered {}: {description}{hint} `rowcast dead-letters list`",
                dead_letter.location
            ));
        }
        self.versions.add_dead_letter(&dead_letter.ranks, dead_letter.version);
        self.dead_letter_metadata.add_dead_letter(&dead_letter, &mut self.dead_letter_writes);
    }

    /// Deletes the dead letter of `header` in the next commit.
    pub fn remove_dead_letter(&mut self, header: &DeadLetterHeader) {
        self.versions.remove_dead_letter(&header.ranks);
        self.dead_letter_metadata.remove_dead_letter(header, &mut self.dead_letter_writes);
    }

    /// Requests a commit now. `callback` is dropped uncalled if the engine stops first.
    pub fn call_after_commit(&mut self, callback: impl FnOnce() + Send + 'static) {
        self.callbacks.push(Box::new(callback));
    }

    /// Includes the dead letters that are not committed yet.
    pub fn get_dead_letter_usage(&self) -> DeadLetterUsage {
        self.dead_letter_metadata.usage
    }

    /// Counts the acknowledged rows that a crash would send again.
    pub fn get_uncommitted_row_count(&self) -> usize {
        self.uncommitted_row_count
    }

    /// Returns when the next commit should start, or `None` if there is nothing to commit.
    /// If `is_urgent` is true, that time has already passed.
    pub fn get_commit_time(&self, offset_flush: usize, is_urgent: bool) -> Option<Instant> {
        let interval = match self.acknowledgement_count >= offset_flush || self.tracker.can_advance() {
            _ if is_urgent || !self.callbacks.is_empty() => Duration::ZERO,
            true => MIN_COMMIT_INTERVAL,
            false => MAX_COMMIT_INTERVAL,
        };
        let has_writes =
            self.acknowledgement_count > 0 || !self.dead_letter_writes.is_empty() || !self.callbacks.is_empty();
        (has_writes || self.tracker.has_progress()).then(|| self.last_commit_time + interval)
    }

    /// `target_writes` is the target's state, which must be committed atomically with the acknowledgements.
    pub fn take_commit(&mut self, now: Instant, target_writes: WriteBatch) -> Commit {
        self.publish_counts();
        self.last_commit_time = now;
        let progress = self.tracker.take_progress();
        let has_dead_letter_writes = !self.dead_letter_writes.is_empty();
        let mut is_summary_changed = self.acknowledgement_count > 0;
        let mut writes = std::mem::take(&mut self.dead_letter_writes);
        self.versions.write_changes(&mut writes);
        writes.append_writes(progress.writes);
        writes.append_writes(target_writes);
        for (checkpoint, _) in &progress.completed_checkpoints {
            if checkpoint.position.is_some() && checkpoint.position != self.summary.position {
                self.summary.position.clone_from(&checkpoint.position);
                is_summary_changed = true;
            }
        }
        if has_dead_letter_writes {
            writes.put_json(DEAD_LETTER_METADATA_KEY, &self.dead_letter_metadata);
        }
        if is_summary_changed {
            self.summary.write_summary(&mut writes);
        }
        let acknowledgement_count = std::mem::take(&mut self.acknowledgement_count);
        Commit {
            writes: writes.into(),
            completed_checkpoints: progress.completed_checkpoints,
            acknowledgement_count,
            summary: self.summary.clone(),
            dead_letter_usage: self.get_dead_letter_usage(),
            callbacks: std::mem::take(&mut self.callbacks),
        }
    }

    /// Call once `commit` is durable. Updates the status, and runs the callbacks of the commit and its checkpoints.
    pub fn complete_commit(&mut self, commit: Commit) {
        self.uncommitted_row_count -= commit.acknowledgement_count;
        commit.summary.update_status(&mut self.monitor.lock_status(), commit.dead_letter_usage);
        commit.callbacks.into_iter().for_each(|callback| callback());
        for (checkpoint, counts) in commit.completed_checkpoints {
            if let Some(on_commit) = checkpoint.on_commit {
                on_commit(counts);
            }
            if let Some(commit_sender) = checkpoint.commit_notifier {
                _ = commit_sender.send(());
            }
        }
    }

    /// Adds the outcomes since the last call to the monitor's counters.
    pub fn publish_counts(&mut self) {
        let counts = std::mem::take(&mut self.unpublished_counts);
        if counts.get_total() > 0 {
            self.summary.last_row_time = Some(Utc::now());
            if counts.delivered_count > 0 {
                self.summary.last_success_time = self.summary.last_row_time;
            }
            self.monitor.lock_status().counts += counts;
        }
    }
}
