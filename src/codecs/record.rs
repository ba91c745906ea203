//! One record of a CSV file or a sheet, before it is classified as a title, the header or data.

use std::borrow::Cow;
use std::collections::VecDeque;
use std::ops::Range;

use super::limits;
use super::position::Boundary;
use crate::diagnostics::Result;
use crate::row::{Value, ValueKind};

#[derive(Clone, Copy, Debug)]
struct Span {
    start: u32,
    end: u32,
    kind: ValueKind,
}

/// A reusable buffer for one record, so that reading does not allocate per row.
#[derive(Clone, Debug, Default)]
pub struct Record {
    /// The raw record, followed by the text of each cell that is not a slice of it.
    text: String,
    raw_length: usize,
    spans: Vec<Span>,
    /// The one-based number of its first line, or of its row in a sheet.
    pub number: u64,
    /// The reason why the record could not be split. If set, the record has no cells.
    pub parse_error: Option<String>,
    /// True if the record may be a fragment of a row, in which case it is accepted only if it has every column.
    pub is_possible_fragment: bool,
    /// The reason why the cells may be incorrect although they were parsed.
    pub(super) warning: Option<&'static str>,
    /// The column range of each cell that is merged across several columns.
    pub(super) merged_columns: Vec<Range<usize>>,
    pub(super) end_boundary: Boundary,
}

impl Record {
    /// Removes all cells and errors, and starts the record `number` with `raw_text`.
    #[inline]
    pub(super) fn reset_record(&mut self, number: u64, raw_text: &str) {
        self.text.clear();
        self.text.push_str(raw_text);
        self.spans.clear();
        self.merged_columns.clear();
        self.warning = None;
        self.raw_length = raw_text.len();
        self.number = number;
        self.parse_error = None;
        self.is_possible_fragment = false;
    }

    /// Appends a cell that is the slice `start..end` of the raw text.
    #[inline]
    pub(super) fn push_raw_cell(&mut self, start: usize, end: usize) {
        self.spans.push(Span { start: start as u32, end: end as u32, kind: ValueKind::Text });
    }

    /// Appends a cell. `write` appends its text and returns its kind.
    #[inline]
    pub(super) fn push_cell_with(&mut self, write: impl FnOnce(&mut String) -> ValueKind) {
        let start = self.text.len() as u32;
        let kind = write(&mut self.text);
        self.spans.push(Span { start, end: self.text.len() as u32, kind });
    }

    /// Appends a cell with a copy of `text`.
    #[inline]
    pub(super) fn push_cell(&mut self, text: &str) {
        self.push_cell_with(|output| {
            output.push_str(text);
            ValueKind::Text
        });
    }

    /// Replaces the cell at `index`, and first pads the record with empty cells if it is shorter.
    pub(super) fn set_cell(&mut self, index: usize, kind: ValueKind, text: &str) {
        let start = self.text.len() as u32;
        self.text.push_str(text);
        self.set_span(index, Span { start, end: self.text.len() as u32, kind });
    }

    fn set_span(&mut self, index: usize, span: Span) {
        self.spans.resize(self.spans.len().max(index + 1), Span { start: 0, end: 0, kind: ValueKind::Text });
        self.spans[index] = span;
    }

    /// Copies the value of each merged cell to the other columns that it covers, except where `is_unnamed` is true.
    pub(super) fn fill_merged_columns(&mut self, is_unnamed: &[bool]) -> Result<(), String> {
        let mut copied_bytes = 0;
        for columns in std::mem::take(&mut self.merged_columns) {
            let span = self.spans[columns.start];
            for index in (columns.start + 1..columns.end.min(is_unnamed.len())).filter(|&index| !is_unnamed[index]) {
                copied_bytes += span.end - span.start;
                if copied_bytes as usize > limits::MAX_RECORD_BYTES {
                    return Err(format!(
                        "the row's merged cells exceed the limit of {} MiB; unmerge them",
                        limits::MAX_RECORD_MIB
                    ));
                }
                if self.get_cell(index).is_none_or(str::is_empty) {
                    self.set_span(index, span);
                }
            }
        }
        Ok(())
    }

    /// Moves the cell at `column_order[index]` to `index`. A missing cell is empty.
    pub(super) fn reorder_cells(&mut self, column_order: &[usize]) {
        let spans = self.spans.clone();
        for (index, &source_index) in column_order.iter().enumerate() {
            let span = spans.get(source_index).copied().unwrap_or(Span { start: 0, end: 0, kind: ValueKind::Text });
            self.set_span(index, span);
        }
    }

    /// Whether the record's only value is merged across columns, which is typical of a heading.
    pub(super) fn is_one_merged_cell(&self) -> bool {
        self.merged_columns.len() == 1 && self.count_filled_cells() == 1
    }

    /// Counts the cells that are neither empty nor a single space. This is faster than trimming each cell.
    #[inline]
    pub(super) fn count_filled_cells(&self) -> usize {
        let is_filled = |span: &&Span| match span.end - span.start {
            1 => self.text.as_bytes()[span.start as usize] != b' ',
            length => length > 0,
        };
        self.spans.iter().filter(is_filled).count()
    }

    /// Returns the index and the trimmed text of the first non-blank cell.
    pub(super) fn find_first_filled_cell(&self) -> Option<(usize, &str)> {
        self.iter_cells().map(trim_whitespace).enumerate().find(|(_, cell)| !cell.is_empty())
    }

    /// Exceeds `number` if the record spans lines.
    #[inline]
    pub(super) fn get_last_line(&self) -> u64 {
        self.end_boundary.get_last_line()
    }

    /// `previous_line` is the last line of the preceding non-blank record.
    #[inline]
    pub(super) fn is_after_blank_line(&self, previous_line: u64) -> bool {
        self.number > previous_line + 1
    }

    /// Returns the number of cells, including empty cells.
    #[inline]
    pub fn get_width(&self) -> usize {
        self.spans.len()
    }

    /// Returns the memory used by the text and the spans.
    pub(super) fn get_byte_size(&self) -> usize {
        self.text.len() + size_of_val(&self.spans[..])
    }

    /// Yields the kind and the untrimmed text of each cell.
    #[inline]
    pub(super) fn iter_values(&self) -> impl DoubleEndedIterator<Item = Value<'_>> + ExactSizeIterator {
        self.spans
            .iter()
            .map(|span| Value { kind: span.kind, text: &self.text[span.start as usize..span.end as usize] })
    }

    /// Yields the text of each cell, unquoted but not trimmed.
    #[inline]
    pub fn iter_cells(&self) -> impl DoubleEndedIterator<Item = &str> + ExactSizeIterator {
        self.iter_values().map(|value| value.text)
    }

    /// Returns the untrimmed text, or `None` if `index` is out of range.
    #[inline]
    pub fn get_cell(&self, index: usize) -> Option<&str> {
        self.spans.get(index).map(|span| &self.text[span.start as usize..span.end as usize])
    }

    /// Returns the width without trailing blank cells.
    #[inline]
    pub fn get_extent(&self) -> usize {
        self.iter_cells().rposition(|cell| !trim_whitespace(cell).is_empty()).map_or(0, |last_index| last_index + 1)
    }

    /// True if the record was parsed and all cells are blank. Such a record is not a row.
    #[inline]
    pub fn is_blank(&self) -> bool {
        self.parse_error.is_none() && self.iter_cells().all(|cell| trim_whitespace(cell).is_empty())
    }

    /// False if the record ended at the end of the file without a line terminator.
    pub fn has_line_end(&self) -> bool {
        !self.end_boundary.is_mid_line
    }

    /// A sheet row is identified by having no raw text.
    pub(super) fn is_sheet_row(&self) -> bool {
        self.raw_length == 0
    }

    /// Returns the source text without its line terminator. The cells of a sheet row are joined with tabs.
    pub fn get_raw_text(&self) -> Cow<'_, str> {
        match self.raw_length {
            0 => Cow::Owned(self.iter_cells().collect::<Vec<_>>().join("\t")),
            length => Cow::Borrowed(&self.text[..length]),
        }
    }
}

/// Whether a blank line separates `sample[index]` from the previous record. False if either does not exist.
pub fn is_after_blank_line(sample: &VecDeque<Record>, index: usize) -> bool {
    index > 0 && sample.get(index).is_some_and(|record| record.is_after_blank_line(sample[index - 1].get_last_line()))
}

/// `str::trim` with a fast path for text that has no surrounding whitespace.
#[inline]
pub fn trim_whitespace(text: &str) -> &str {
    match text.as_bytes() {
        [first, .., last] if first.is_ascii_graphic() && last.is_ascii_graphic() => text,
        _ => text.trim(),
    }
}

/// A sequential source of records: delimited text or a sheet.
pub trait RecordReader {
    /// True if an extra separator moves the subsequent values into the wrong columns.
    const CAN_SHIFT: bool;

    /// Fills `record`, or returns false at the end of the input.
    fn read_record(&mut self, record: &mut Record) -> Result<bool>;

    /// Like `read_record`, but skips blank records.
    #[inline]
    fn read_non_blank_record(&mut self, record: &mut Record) -> Result<bool> {
        while self.read_record(record)? {
            if !record.is_blank() {
                return Ok(true);
            }
        }
        Ok(false)
    }
}
