//! Determines where a record ends when its quotes or line terminators contradict the header's field count.

use crate::codecs::feature::TEXT;
use crate::codecs::profile::Shape;

/// The record structure that the header implies.
#[derive(Clone, Copy, Debug)]
pub struct RecordLayout {
    pub field_count: usize,
    /// True if the header ends with CRLF, so that a bare LF may be part of a value.
    pub is_crlf: bool,
}

/// The interpretation of the quotes in a record that spans lines or cannot be parsed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum QuoteRole {
    Syntax,
    /// Literal characters, written by a program that does not quote values.
    Literal,
    Ambiguous,
}

/// Counts every occurrence of `separator`, including those inside quotes.
pub fn count_separators(line: &[u8], separator: u8) -> usize {
    memchr::memchr_iter(separator, line).count()
}

impl RecordLayout {
    /// Whether `line` has exactly `field_count` fields, ignoring quotes. Always false for a single column.
    pub fn is_complete_row(self, line: &[u8], separator: u8) -> bool {
        self.field_count > 1 && count_separators(line, separator) + 1 == self.field_count
    }

    /// Whether the invalid quotes in `line` are literal text. Values rarely contain tabs, so TSV is often unquoted.
    pub fn is_literal_line(self, line: &[u8], separator: u8) -> bool {
        separator == b'\t' && self.is_complete_row(line, separator) && memchr::memmem::find(line, b"\\\"").is_none()
    }

    /// Classifies the quotes of the valid multi-line record `text`, whose lines may instead be separate rows.
    pub fn classify_quotes(self, text: &str, separator: u8) -> QuoteRole {
        let iter_lines = || text.split(['\r', '\n']).filter(|line| !line.is_empty());
        if !iter_lines().all(|line| self.is_complete_row(line.as_bytes(), separator)) || iter_lines().count() < 2 {
            return QuoteRole::Syntax;
        }
        let get_type = |cell: &str| Shape::from_cell(cell.trim_matches('"')).get_types();
        let get_key_type = |line: &str| get_type(line.split(char::from(separator)).next().unwrap_or_default());
        let key_type = iter_lines().next().map_or(0, get_key_type);
        let has_uniform_key_type = key_type != 0 && iter_lines().all(|line| get_key_type(line) == key_type);
        match separator {
            b'\t' if has_uniform_key_type || self.field_count > 2 && iter_lines().count() > 2 => QuoteRole::Literal,
            _ if has_uniform_key_type && self.field_count > 2 && (key_type != TEXT || iter_lines().count() > 3) => {
                QuoteRole::Ambiguous
            }
            _ => QuoteRole::Syntax,
        }
    }
}
