//! The identity, version and origin of a row.

use std::num::NonZeroU64;

use serde::{Deserialize, Serialize};

/// Identifies a row uniquely within its listener, and is stable when the row is read again after a restart.
/// Consecutive ids are stored as ranges, so a source keeps its counter in the low bits.
pub type RowId = u128;

/// One version of a source row that can change. Dead letters and Kafka messages store it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct RowVersion {
    /// A hash of the row's key, shared by all of its versions.
    pub key: u64,
    /// Distinguishes this version from the others. The children of a split share their parent's.
    pub id: u64,
}

/// Passes unchanged through the steps, and from a split's parent to its children.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct RowMetadata {
    pub version: Option<RowVersion>,
    /// In a replay, the number of the dead letter that the row came from.
    pub dead_letter_number: Option<u64>,
    /// Set for a split's child or a replayed row, whose id does not encode it. See `Row::get_file_row_number`.
    pub file_row_number: Option<NonZeroU64>,
}

/// The file or table of a batch, used in locations such as `users.csv line 12`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Origin {
    /// A file's name, or a table's.
    pub name: String,
    pub numbering: Numbering,
}

/// How a row is identified in its location.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Numbering {
    /// A file's row is identified by its number after this unit, such as `line` or `sheet Sales row`.
    Counted(String),
    /// A row without a key is identified by its number in a query's result.
    Unkeyed,
    /// A row is identified by its values in the columns with these indexes.
    Keyed(Vec<usize>),
    /// A row's number is an index into these complete locations.
    Listed(Vec<String>),
}

#[derive(Clone, Copy, Debug)]
pub struct RowLabel {
    pub(super) id: RowId,
    pub(super) number: u64,
}

/// The reason why a row is excluded from mapping.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum ExclusionReason {
    /// The source could not parse the row. It is dead-lettered with its raw text, and a replay cannot fix it.
    Malformed { reason: String, raw_text: String },
    /// A step failed on the row. It is dead-lettered, and a replay retries it.
    Failed { reason: String },
    /// A filter dropped it.
    Filtered,
}
