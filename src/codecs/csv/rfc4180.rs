//! Splits quoted records with the `csv` crate's parser. That parser accepts any input, so one unbalanced quote would
//! consume the rest of the file. The quotes of each line are therefore validated first.

use csv_core::{ReaderBuilder, Terminator};

use super::quoted_record::{QuoteState, QuotedRecordParser, push_cells};
use crate::codecs::limits;
use crate::codecs::record::Record;

/// Never occurs in UTF-8, so the parser treats every line break as cell content.
const RECORD_TERMINATOR: u8 = 0xff;

/// Parses one record in which a quote inside a quoted cell is escaped by doubling it.
pub struct Rfc4180 {
    parser: csv_core::Reader,
    separator: u8,
    allows_padding: bool,
    is_in_quotes: bool,
    /// The lines of the current record, without the whitespace around quoted cells.
    validated_bytes: Vec<u8>,
    cells: Vec<u8>,
    cell_ends: Vec<usize>,
}

impl Rfc4180 {
    /// `allows_padding` permits spaces and tabs between a separator and a quoted cell.
    pub fn new(separator: u8, allows_padding: bool) -> Self {
        let parser = ReaderBuilder::new().delimiter(separator).terminator(Terminator::Any(RECORD_TERMINATOR)).build();
        Self {
            parser,
            separator,
            allows_padding,
            is_in_quotes: false,
            validated_bytes: Vec::new(),
            cells: Vec::new(),
            cell_ends: vec![0; 32],
        }
    }

    fn is_padding(&self, byte: u8) -> bool {
        self.allows_padding && matches!(byte, b' ' | b'\t') && byte != self.separator
    }

    /// The start of the cell, if the quote at `quote_index` opens a whole cell of the form `="text"`.
    fn find_formula_start(&self, line: &[u8], quote_index: usize) -> Option<usize> {
        let prefix = line[..quote_index].strip_suffix(b"=")?;
        let start = prefix.len() - prefix.iter().rev().take_while(|&&byte| self.is_padding(byte)).count();
        let suffix = &line[quote_index + 1..];
        let next_byte = suffix[memchr::memchr(b'"', suffix)? + 1..].iter().find(|&&byte| !self.is_padding(byte));
        let is_whole_cell = [line[..start].last(), next_byte].iter().flatten().all(|&&byte| byte == self.separator);
        is_whole_cell.then_some(start)
    }
}

impl QuotedRecordParser for Rfc4180 {
    fn begin_record(&mut self) {
        self.is_in_quotes = false;
        self.validated_bytes.clear();
    }

    fn add_line(&mut self, line: &[u8]) -> QuoteState {
        let (mut copied_length, mut search_start) = (0, 0);
        while let Some(quote_offset) = memchr::memchr(b'"', &line[search_start..]) {
            let quote_index = search_start + quote_offset;
            let is_doubled = line.get(quote_index + 1) == Some(&b'"');
            search_start = quote_index + 1;
            let mut skipped_range = search_start..search_start;
            if self.is_in_quotes && is_doubled {
                search_start += 1;
            } else if self.is_in_quotes {
                skipped_range.end += line[search_start..].iter().take_while(|&&byte| self.is_padding(byte)).count();
                if line.get(skipped_range.end).is_some_and(|&byte| byte != self.separator) {
                    return QuoteState::Unexpected(quote_index);
                }
                self.is_in_quotes = false;
            } else {
                let cell_start =
                    quote_index - line[..quote_index].iter().rev().take_while(|&&byte| self.is_padding(byte)).count();
                if cell_start == 0 || line[cell_start - 1] == self.separator {
                    (self.is_in_quotes, skipped_range) = (true, cell_start..quote_index);
                } else if let Some(formula_start) = self.find_formula_start(line, quote_index) {
                    (self.is_in_quotes, skipped_range) = (true, formula_start..quote_index);
                } else if is_doubled {
                    // Some writers double the quotes of a cell without quoting the cell.
                    search_start += 1;
                    skipped_range.end = search_start;
                }
            }
            if !skipped_range.is_empty() {
                self.validated_bytes.extend_from_slice(&line[copied_length..skipped_range.start]);
                copied_length = skipped_range.end;
            }
        }
        self.validated_bytes.extend_from_slice(&line[copied_length..]);
        if self.is_in_quotes { QuoteState::Open } else { QuoteState::Closed }
    }

    fn add_line_break(&mut self, line_end: &[u8]) {
        self.validated_bytes.extend_from_slice(line_end);
    }

    fn finish_record(&mut self, record: &mut Record) {
        self.validated_bytes.push(RECORD_TERMINATOR);
        self.cells.resize(self.cells.len().max(self.validated_bytes.len()), 0);
        loop {
            self.parser.reset();
            // The parser strips a byte-order mark from its first input, which would make a following quote syntactic.
            self.parser.read_record(&[RECORD_TERMINATOR], &mut self.cells, &mut self.cell_ends);
            let (outcome, _, _, field_count) =
                self.parser.read_record(&self.validated_bytes, &mut self.cells, &mut self.cell_ends);
            if outcome != csv_core::ReadRecordResult::OutputEndsFull || field_count > limits::MAX_COLUMNS {
                let cell_ends = &self.cell_ends[..field_count];
                return push_cells(&self.cells[..cell_ends.last().map_or(0, |&end| end)], cell_ends, record);
            }
            self.cell_ends.resize(self.cell_ends.len() * 2, 0);
        }
    }
}
