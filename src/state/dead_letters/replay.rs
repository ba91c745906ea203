//! The stored progress and the summary of a replay.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::index::KeyRank;
use crate::diagnostics::text;
use crate::row::RowId;
use crate::state::write_batch::WriteBatch;

/// The high half of a replayed row's id. The low half is the dead letter number, so each replay has new
/// idempotency keys.
pub const REPLAYED_ID_PREFIX: RowId = RowId::MAX << 64;
pub const REPLAYED_CHILDREN_PREFIX: &[u8] = b"replay/children/";

/// True for a row that was read from a dead letter, and false for a source row or a child of a split.
pub fn is_replayed(id: RowId) -> bool {
    id >= REPLAYED_ID_PREFIX
}

/// The data that delivery requires to remove a dead letter. It precedes the dead letter's rows.
pub struct DeadLetterHeader {
    pub number: u64,
    pub byte_count: u64,
    pub ranks: Vec<KeyRank>,
    /// The ids of the children that have an outcome, if a replay was interrupted while it split this dead letter.
    pub completed_children: rangemap::RangeInclusiveSet<RowId>,
}

impl DeadLetterHeader {
    fn get_children_key(&self) -> Vec<u8> {
        [REPLAYED_CHILDREN_PREFIX, &self.number.to_be_bytes()].concat()
    }

    /// Stores `completed_children`, so that the next replay skips those rows.
    pub fn write_completed_children(&self, writes: &mut WriteBatch) {
        writes.put_json(self.get_children_key(), &Vec::from_iter(self.completed_children.iter()));
    }

    /// Appends nothing to `writes` if no child is completed.
    pub(super) fn delete_completed_children(&self, writes: &mut WriteBatch) {
        if !self.completed_children.is_empty() {
            writes.delete_key(self.get_children_key());
        }
    }
}

/// The committed outcomes of a replay. Each dead letter is counted once, even if a split produces several rows from it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct ReplaySummary {
    #[serde(rename = "delivered")]
    pub delivered_count: u64,
    #[serde(rename = "parked")]
    pub dead_lettered_count: u64,
    #[serde(rename = "filtered")]
    pub filtered_count: u64,
    /// The part of `delivered_count` that the target's settings skipped.
    #[serde(rename = "skipped")]
    pub skipped_count: u64,
    #[serde(rename = "superseded")]
    pub superseded_count: u64,
    /// The dead letters without an outcome, which are unchanged.
    #[serde(rename = "remaining")]
    pub remaining_count: u64,
}

impl fmt::Display for ReplaySummary {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{} sent", text::format_count(self.delivered_count, "row"))?;
        if self.skipped_count > 0 {
            write!(formatter, " ({} skipped)", text::format_number(self.skipped_count))?;
        }
        let outcomes = [
            (self.dead_lettered_count, "dead-lettered again"),
            (self.filtered_count, "filtered out and deleted"),
            (self.superseded_count, "superseded by a newer version and deleted"),
            (self.remaining_count, "remaining"),
        ];
        let mut outcomes = outcomes.into_iter().filter(|(count, _)| *count > 0);
        outcomes.try_for_each(|(count, label)| write!(formatter, ", {} {label}", text::format_number(count)))
    }
}
