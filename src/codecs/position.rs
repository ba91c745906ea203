//! The position at which reading a file resumes. These types are stored, so their serialized names must not change.

use serde::{Deserialize, Serialize};

/// A stored record boundary. It remains valid when rows are appended to a text file.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Position {
    /// The number of preceding rows. The default position is the start of the file.
    #[serde(rename = "rows")]
    pub row_count: u64,
    /// The location in a text file. A workbook is read again from its start, so it uses only `row_count`.
    pub boundary: Boundary,
    /// The column separator. It is reused after the file has grown.
    pub separator: u8,
    /// The number of records sampled to locate the header. It is reused after the file has grown.
    #[serde(rename = "sampled")]
    pub sampled_row_count: u32,
    /// In a zip archive, `row_count` covers all members, and the other fields refer to this member.
    #[serde(skip_serializing_if = "MemberPosition::is_first")]
    pub member: MemberPosition,
    #[serde(default = "get_original_rules")]
    pub rules: ParsingRules,
}

/// The version of the rules that divide a file into a header and rows. They determine the row ids, so a file keeps
/// the version with which it was first read.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum ParsingRules {
    /// State format 1: the header is located by names and width alone, only quotes and line terminators delimit a
    /// record, and merged cells are not filled.
    Original,
    #[default]
    #[serde(rename = "profiled")]
    Current,
}

/// The default for a stored position without `rules`, which state format 1 wrote.
fn get_original_rules() -> ParsingRules {
    ParsingRules::Original
}

/// Identifies the zip archive member that is being read.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct MemberPosition {
    /// The index among the readable members, in name order.
    pub index: usize,
    /// The total row count of the preceding members.
    #[serde(rename = "rows_before")]
    pub preceding_row_count: u64,
}

impl MemberPosition {
    fn is_first(&self) -> bool {
        self.index == 0
    }
}

/// The location between two records. Offsets count UTF-8 bytes, after decompression and decoding.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Boundary {
    pub offset: u64,
    /// The number of preceding line terminators.
    #[serde(rename = "lines")]
    pub line_count: u64,
    /// True if the preceding record ended at the end of the file, without a line terminator.
    #[serde(rename = "mid_line")]
    pub is_mid_line: bool,
    /// An unbalanced quote extended to the line at this offset, so no record that starts before it may span lines.
    #[serde(rename = "stray_until")]
    pub single_line_end_offset: u64,
    /// Lines that start before this offset may be fragments of a malformed quoted cell.
    #[serde(rename = "doubt_until")]
    pub fragment_end_offset: u64,
    pub section: TableSection,
}

impl Boundary {
    /// Returns the one-based number of the last line of the preceding record.
    #[inline]
    pub fn get_last_line(&self) -> u64 {
        self.line_count + u64::from(self.is_mid_line)
    }
}

/// The classifier state that the preceding rows determine for the next row. It is stored with the position.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum TableSection {
    #[default]
    Rows,
    /// After a total, or a note that follows a blank line.
    Notes,
    /// After a second header with this many columns, until a blank line.
    OtherTable(u16),
    /// After a `ReorderedHeader`, until the original header is repeated.
    Reordered,
}
