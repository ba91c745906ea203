//! The contract of a parser for records that contain quotes.

use crate::codecs::record::Record;

/// The quoting state at the end of a line.
pub(super) enum QuoteState {
    Closed,
    Open,
    /// The quote at this index closes its cell, but more cell content follows it.
    Unexpected(usize),
}

/// Parses one record that contains quotes, line by line.
pub(super) trait QuotedRecordParser {
    /// Discards the state of the previous record.
    fn begin_record(&mut self);

    /// Parses `line`, which excludes its terminator.
    fn add_line(&mut self, line: &[u8]) -> QuoteState;

    /// Appends `line_end` to the open quoted cell.
    fn add_line_break(&mut self, line_end: &[u8]);

    /// Appends the cells to `record`, at most `MAX_COLUMNS` + 1. The added lines must be valid UTF-8.
    fn finish_record(&mut self, record: &mut Record);
}

/// Exports write `="007"` so that a spreadsheet keeps the zeros.
#[inline]
fn unwrap_text_formula(cell: &str) -> &str {
    let literal = cell.strip_prefix("=\"").and_then(|suffix| suffix.strip_suffix('"'));
    literal.filter(|text| !text.contains('"')).unwrap_or(cell)
}

/// Appends the cells of `text` to `record`. `cell_ends` contains their end offsets.
pub(super) fn push_cells(text: &[u8], cell_ends: &[usize], record: &mut Record) {
    let text = str::from_utf8(text).expect("removing ASCII bytes from valid UTF-8 leaves valid UTF-8");
    let mut start = 0;
    for &end in cell_ends {
        record.push_cell(unwrap_text_formula(&text[std::mem::replace(&mut start, end)..end]));
    }
}
