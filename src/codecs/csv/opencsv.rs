//! Reproduces OpenCSV's default parser, including its edge cases, for files that were written for it.

use super::quoted_record::{QuoteState, QuotedRecordParser, push_cells};
use crate::codecs::limits;
use crate::codecs::record::Record;

/// Parses one record in which a backslash escapes a quote, a backslash or the separator.
#[derive(Default)]
pub struct OpenCsv {
    separator: u8,
    is_in_quotes: bool,
    /// Determines how `""` outside quotes is parsed.
    is_cell_started: bool,
    /// True if the cell contains a non-whitespace byte.
    has_cell_content: bool,
    cells: Vec<u8>,
    cell_ends: Vec<usize>,
}

impl OpenCsv {
    /// `separator` must be an ASCII character.
    pub fn new(separator: u8) -> Self {
        Self { separator, ..Self::default() }
    }

    fn push_byte(&mut self, byte: u8) {
        self.cells.push(byte);
        self.has_cell_content |= !byte.is_ascii_whitespace();
    }

    fn end_cell(&mut self) {
        if self.cell_ends.len() <= limits::MAX_COLUMNS {
            self.cell_ends.push(self.cells.len());
        }
        (self.is_cell_started, self.has_cell_content) = (false, false);
    }

    /// A quote not adjacent to a separator or a line boundary is kept, unless only whitespace precedes it in the cell.
    fn handle_unpaired_quote(&mut self, line: &[u8], index: usize) {
        self.is_in_quotes = !self.is_in_quotes;
        let is_in_first_three_characters =
            index < 12 && line[..index].iter().filter(|&&byte| byte & 0xc0 != 0x80).count() < 3;
        if is_in_first_three_characters
            || line[index - 1] == self.separator
            || line.get(index + 1).is_none_or(|&next_byte| next_byte == self.separator)
        {
            return;
        }
        let start = self.cell_ends.last().map_or(0, |&end| end);
        if self.has_cell_content || self.cells.len() == start {
            self.push_byte(b'"')
        } else {
            self.cells.truncate(start)
        }
    }
}

impl QuotedRecordParser for OpenCsv {
    fn begin_record(&mut self) {
        (self.is_in_quotes, self.is_cell_started, self.has_cell_content) = (false, false, false);
        self.cells.clear();
        self.cell_ends.clear();
    }

    fn add_line(&mut self, line: &[u8]) -> QuoteState {
        let separator = self.separator;
        let mut bytes = line.iter().copied().enumerate().peekable();
        while let Some((index, byte)) = bytes.next() {
            match byte {
                _ if byte == separator && !self.is_in_quotes => self.end_cell(),
                b'\\' => {
                    self.is_cell_started = true;
                    if let Some((_, escaped_byte)) =
                        bytes.next_if(|(_, next_byte)| [b'"', b'\\', separator].contains(next_byte))
                    {
                        self.push_byte(escaped_byte);
                    }
                }
                b'"' => {
                    match bytes
                        .next_if(|&(_, next_byte)| next_byte == b'"' && (self.is_in_quotes || self.is_cell_started))
                    {
                        Some(_) => self.push_byte(b'"'),
                        None => self.handle_unpaired_quote(line, index),
                    }
                    self.is_cell_started = !self.is_cell_started;
                }
                _ => {
                    self.push_byte(byte);
                    self.is_cell_started = true;
                }
            }
        }
        if self.is_in_quotes { QuoteState::Open } else { QuoteState::Closed }
    }

    fn add_line_break(&mut self, line_end: &[u8]) {
        line_end.iter().for_each(|&byte| self.push_byte(byte));
    }

    fn finish_record(&mut self, record: &mut Record) {
        self.end_cell();
        push_cells(&self.cells, &self.cell_ends, record);
    }
}
