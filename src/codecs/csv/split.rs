//! Splits UTF-8 text into records. A malformed record invalidates one line, never the rest of the text.

use std::fs::File;
use std::io::Read;

use encoding_rs::Encoding;

use super::layout::{QuoteRole, RecordLayout, count_separators};
use super::opencsv::OpenCsv;
use super::quoted_record::{QuoteState, QuotedRecordParser};
use super::rfc4180::Rfc4180;
use crate::codecs::csv_dialect::{CsvDialect, CsvParser, is_valid_separator};
use crate::codecs::limits;
use crate::codecs::position::Boundary;
use crate::codecs::record::{Record, RecordReader};
use crate::codecs::text::{Decoding, TextFile, push_escaped_bytes};
use crate::codecs::window::{Line, Window};
use crate::diagnostics::Result;

/// A streaming record parser that buffers only the current record.
pub struct CsvSplitter<R> {
    window: Window<R>,
    dialect: CsvDialect,
    decoding: Decoding,
    /// Created when the first quote is read.
    quoted_parser: Option<Box<dyn QuotedRecordParser + Send>>,
    boundary: Boundary,
    /// `None` until the header has been located.
    pub(super) layout: Option<RecordLayout>,
}

impl<'a> CsvSplitter<Box<dyn Read + 'a>> {
    /// Reads the first `length` bytes of `file`. Fails if the start of the file is not valid in `encoding`.
    pub fn from_file(file: File, length: u64, encoding: &'static Encoding, dialect: CsvDialect) -> Result<Self> {
        let text = TextFile::new(file, length, encoding)?;
        let mut window = text.open_window(0)?;
        text.validate_content(&mut window)?;
        Ok(Self::from_window(window, dialect, text.decoding, Boundary::default()))
    }
}

impl<R: Read> CsvSplitter<R> {
    /// `reader` must yield UTF-8 without a byte-order mark.
    pub fn new(reader: R, dialect: CsvDialect) -> Self {
        Self::from_window(Window::new(reader, 0), dialect, Decoding(encoding_rs::UTF_8), Boundary::default())
    }

    pub(super) fn from_window(window: Window<R>, dialect: CsvDialect, decoding: Decoding, boundary: Boundary) -> Self {
        Self { window, dialect, decoding, quoted_parser: None, boundary, layout: None }
    }

    pub(super) fn into_parts(self) -> (Window<R>, Boundary) {
        (self.window, self.boundary)
    }

    /// Skips `line_count` physical lines, ignoring any quotes in them.
    pub fn skip_lines(&mut self, line_count: u64) -> Result<()> {
        for _ in 0..line_count {
            let Some(line) = self.peek_line()? else { break };
            self.consume_record(line, 0);
        }
        Ok(())
    }

    /// Consumes Excel's `sep=;` directive and returns its separator, if the text starts with one.
    pub(super) fn read_declared_separator(&mut self) -> Result<Option<u8>> {
        let Some(line) = self.peek_line()? else { return Ok(None) };
        let text = &self.window.get_bytes()[..line.end];
        let text = text.strip_prefix(b"\"").and_then(|inner_text| inner_text.strip_suffix(b"\"")).unwrap_or(text);
        let Some((prefix, &[separator, ref suffix @ ..])) = text.split_at_checked(4) else { return Ok(None) };
        let is_padding = suffix.iter().all(|&byte| byte == separator || byte == b' ');
        if !(prefix.eq_ignore_ascii_case(b"sep=") && is_padding && is_valid_separator(separator)) {
            return Ok(None);
        }
        self.consume_record(line, 0);
        Ok(Some(separator))
    }

    /// Fills `record`, or returns false at the end of the text. A blank line is a record too, and a malformed record
    /// has `parse_error` set. Fails if the text exceeds a limit or cannot be read.
    #[inline]
    pub fn parse_record(&mut self, record: &mut Record) -> Result<bool> {
        let Some(mut line) = self.peek_line()? else { return Ok(false) };
        let (start, text) = (self.boundary.offset, &self.window.get_bytes()[..line.end]);
        let escape = if self.dialect.parser == CsvParser::OpenCsv { b'\\' } else { b'"' };
        if self.boundary.is_mid_line && !text.is_empty() {
            let error = "this text was appended to a line that had already been read as a whole row";
            self.reject_line(line, error.into(), record);
        } else if memchr::memchr2(b'"', escape, text).is_some() && self.dialect.parser != CsvParser::Unquoted {
            self.read_quoted_record(line, record)?;
        } else {
            let mut line_break_count = 0;
            if let Some(layout) = self.layout.filter(|layout| layout.is_crlf && line.next_start == line.end + 1) {
                (line, line_break_count) = self.find_crlf_record(line, layout.field_count)?.unwrap_or((line, 0));
            }
            self.read_unquoted_record(line, line_break_count, record);
        }
        if record.get_width() > limits::MAX_COLUMNS {
            return Err(limits::create_column_count_error(format_args!("line {}", record.number)));
        }
        (record.is_possible_fragment, record.end_boundary) = (start < self.boundary.fragment_end_offset, self.boundary);
        Ok(true)
    }

    /// Reads an unquoted record that ends with `last_line`.
    #[inline]
    fn read_unquoted_record(&mut self, last_line: Line, line_break_count: u64, record: &mut Record) {
        if let Some(text) = self.decoding.decode_text(&self.window.get_bytes()[..last_line.end]) {
            record.reset_record(self.boundary.line_count + 1, text);
            split_unquoted_line(text, self.dialect.separator, record);
            self.consume_record(last_line, line_break_count);
        } else {
            self.reject_line(last_line, self.decoding.format_invalid_row_reason(), record);
            self.boundary.line_count += line_break_count;
        }
    }

    /// Returns the last line and the line break count of the record that starts with `first_line`, if the text up to
    /// the next CRLF is exactly one complete row. Its bare line breaks are then part of its values.
    fn find_crlf_record(&mut self, first_line: Line, field_count: usize) -> Result<Option<(Line, u64)>> {
        let separator = self.dialect.separator;
        let mut separator_count = count_separators(&self.window.get_bytes()[..first_line.end], separator);
        let (mut line, mut line_break_count) = (first_line, 0);
        while (1..field_count).contains(&separator_count) && line.next_start == line.end + 1 {
            let start = line.next_start;
            let Some(next_line) = self.window.find_line(start, &self.dialect.line_end)? else { return Ok(None) };
            let text = &self.window.get_bytes()[start..next_line.end];
            if text.contains(&b'"') || text.is_empty() && next_line.next_start != next_line.end + 1 {
                return Ok(None);
            }
            separator_count += count_separators(text, separator);
            (line, line_break_count) = (next_line, line_break_count + 1);
        }
        Ok((line.next_start == line.end + 2 && separator_count + 1 == field_count).then_some((line, line_break_count)))
    }

    #[inline]
    fn peek_line(&mut self) -> Result<Option<Line>> {
        let line = self.window.find_line(0, &self.dialect.line_end)?;
        let line = line.ok_or_else(|| limits::create_record_size_error(self.boundary.line_count + 1))?;
        Ok((line.next_start > 0).then_some(line))
    }

    /// Advances past a record that ends with `last_line` and contains `line_break_count` line breaks.
    #[inline]
    fn consume_record(&mut self, last_line: Line, line_break_count: u64) {
        self.window.consume_bytes(last_line.next_start);
        self.boundary.offset = self.window.get_offset();
        self.boundary.is_mid_line = last_line.end == last_line.next_start;
        self.boundary.line_count += line_break_count + u64::from(!self.boundary.is_mid_line);
    }

    fn reject_line(&mut self, line: Line, error: String, record: &mut Record) {
        let mut raw_text = String::new();
        push_escaped_bytes(&mut raw_text, &self.window.get_bytes()[..line.end]);
        record.reset_record(self.boundary.line_count + 1, &raw_text);
        record.parse_error = Some(error);
        self.consume_record(line, 0);
    }

    fn read_quoted_record(&mut self, first_line: Line, record: &mut Record) -> Result<()> {
        let CsvDialect { separator, ref line_end, parser, allows_quote_padding } = self.dialect;
        let quoted_parser = self.quoted_parser.get_or_insert_with(|| match parser {
            CsvParser::OpenCsv => Box::new(OpenCsv::new(separator)),
            _ => Box::new(Rfc4180::new(separator, allows_quote_padding)),
        });
        quoted_parser.begin_record();
        let (mut start, mut line, mut line_break_count) = (0, first_line, 0);
        // This bound prevents quadratic time: each of many unclosed quotes would rescan the same following lines.
        let can_span_lines = self.boundary.offset >= self.boundary.single_line_end_offset;
        let fragment_end_offset = self.boundary.fragment_end_offset;
        let error = loop {
            let text = &self.window.get_bytes()[start..line.end];
            match quoted_parser.add_line(text) {
                QuoteState::Closed => break None,
                QuoteState::Unexpected(_) if line_break_count == 0 => break Some(QuoteError::TextAfterQuote),
                QuoteState::Unexpected(quote_index) => {
                    // A quote at the start of a cell opens that cell. Any other may close the cell of `first_line`.
                    if text[..quote_index]
                        .iter()
                        .rfind(|byte| !b" \"".contains(byte))
                        .is_some_and(|&byte| byte != separator)
                    {
                        self.boundary.fragment_end_offset = self.boundary.offset + line.next_start as u64;
                    }
                    break Some(QuoteError::Unclosed);
                }
                QuoteState::Open if !can_span_lines => break Some(QuoteError::Unclosed),
                QuoteState::Open => quoted_parser.add_line_break(line_end.get_normalized_bytes()),
            }
            start = line.next_start;
            match self.window.find_line(start, line_end)? {
                Some(next_line) if next_line.next_start > start => {
                    (line, line_break_count) = (next_line, line_break_count + 1)
                }
                Some(_) => break Some(QuoteError::Unclosed),
                None => break Some(QuoteError::UnclosedAtLimit),
            }
        };
        if let Some(error) = error {
            self.boundary.single_line_end_offset =
                self.boundary.single_line_end_offset.max(self.boundary.offset + start as u64);
            if start > limits::MIB {
                self.quoted_parser = None;
            }
            let first_text = &self.window.get_bytes()[..first_line.end];
            let is_literal = self.layout.is_some_and(|layout| layout.is_literal_line(first_text, separator));
            if is_literal && (error == QuoteError::TextAfterQuote || self.is_before_complete_row(first_line)?) {
                self.boundary.fragment_end_offset = fragment_end_offset;
                self.read_unquoted_record(first_line, 0, record);
            } else {
                self.reject_line(first_line, error.to_string(), record);
            }
        } else if let Some(text) = self.decoding.decode_text(&self.window.get_bytes()[..line.end]) {
            let layout = self.layout.filter(|_| line_break_count > 0);
            let role = layout.map_or(QuoteRole::Syntax, |layout| layout.classify_quotes(text, separator));
            if role == QuoteRole::Literal {
                self.boundary.single_line_end_offset = self.boundary.offset + line.next_start as u64;
                self.read_unquoted_record(first_line, 0, record);
                return Ok(());
            }
            record.reset_record(self.boundary.line_count + 1, text);
            quoted_parser.finish_record(record);
            record.warning = (role == QuoteRole::Ambiguous).then_some(MERGED_LINES_WARNING);
            self.consume_record(line, line_break_count);
        } else {
            self.reject_line(line, self.decoding.format_invalid_row_reason(), record);
            self.boundary.line_count += line_break_count;
        }
        Ok(())
    }

    /// Whether `line` is terminated and is followed by an empty line or a complete row. In any other case, an unclosed
    /// quote indicates a truncated value.
    fn is_before_complete_row(&mut self, line: Line) -> Result<bool> {
        let Some(next_line) = self.window.find_line(line.next_start, &self.dialect.line_end)? else { return Ok(false) };
        let text = &self.window.get_bytes()[line.next_start..next_line.end];
        let is_complete_row = self.layout.is_some_and(|layout| layout.is_complete_row(text, self.dialect.separator));
        Ok(line.next_start > line.end && (text.is_empty() || is_complete_row))
    }
}

const MERGED_LINES_WARNING: &str = "two quotes join lines that each look like a whole row; set `parser = unquoted` if quotes \
                                    in this file are text, or replay the row if it is one";

/// The reason why a record with quotes cannot be parsed.
#[derive(Clone, Copy, Debug, PartialEq, thiserror::Error)]
enum QuoteError {
    #[error("a quote opens a cell and is never closed; close it, or write a quote in a quoted cell twice")]
    Unclosed,
    #[error("a quote opens a cell and is not closed within {} MiB, the limit of a record", limits::MAX_RECORD_MIB)]
    UnclosedAtLimit,
    #[error(
        "a quoted cell continues after its closing quote; write a quote in a quoted cell twice, or set \
         `parser = opencsv` if the file escapes it as \\\""
    )]
    TextAfterQuote,
}

/// Splits a line without quotes. Each cell is a slice of `text`, so nothing is copied.
#[inline]
fn split_unquoted_line(text: &str, separator: u8, record: &mut Record) {
    let mut start = 0;
    for end in memchr::memchr_iter(separator, text.as_bytes()).take(limits::MAX_COLUMNS) {
        record.push_raw_cell(start, end);
        start = end + 1;
    }
    record.push_raw_cell(start, text.len());
}

impl<R: Read> RecordReader for CsvSplitter<R> {
    const CAN_SHIFT: bool = true;

    #[inline]
    fn read_record(&mut self, record: &mut Record) -> Result<bool> {
        self.parse_record(record)
    }
}
