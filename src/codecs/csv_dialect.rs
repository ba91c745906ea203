//! The separator, the line terminator and the quoting rules of a CSV file, and their settings.

use super::window::LineEnd;
use crate::config::Setting;

/// Returns the text of `setting` with literal `\t`, `\n` and `\r` decoded, since config quoting may preserve them.
fn parse_escaped_text(setting: &Setting) -> Option<String> {
    Some(setting.get_text()?.replace("\\t", "\t").replace("\\n", "\n").replace("\\r", "\r"))
}

/// Parses `columnSeparator`. Returns `None` if it is absent or invalid.
pub fn parse_separator(setting: &Setting) -> Option<u8> {
    let text = parse_escaped_text(setting)?;
    match text.as_bytes() {
        &[byte] if is_valid_separator(byte) => Some(byte),
        _ if text.eq_ignore_ascii_case("tab") => Some(b'\t'),
        _ => {
            setting.report_error(format!("{text:?} is not valid"), r#"use one ASCII character, such as ";" or "\t""#);
            None
        }
    }
}

/// Parses `lineSeparator`. LF, CRLF and CR each select all three, because with the wrong terminator a whole file
/// would be parsed as one row.
pub fn parse_line_end(setting: &Setting) -> LineEnd {
    let Some(text) = parse_escaped_text(setting) else { return LineEnd::Any };
    if ["\n", "\r\n", "\r", "LF", "CRLF", "CR"].iter().any(|terminator| terminator.eq_ignore_ascii_case(&text)) {
        return LineEnd::Any;
    }
    if text.is_empty() || text.len() > 16 || text.contains('"') {
        setting.report_error(format!("{text:?} is not valid"), r#"use "\n", or up to 16 characters without a quote"#);
        return LineEnd::Any;
    }
    LineEnd::Exactly(text.as_bytes().into())
}

/// Whether `byte` is ASCII and has no other meaning in CSV.
pub fn is_valid_separator(byte: u8) -> bool {
    byte.is_ascii() && !matches!(byte, b'"' | b'\n' | b'\r' | 0)
}

/// The quoting rules that the `parser` setting selects.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum CsvParser {
    #[default]
    Rfc4180,
    /// OpenCSV's default parser, in which a backslash is the escape character.
    OpenCsv,
    /// Quotes are literal text, and each line is a record.
    Unquoted,
}

impl CsvParser {
    /// Parses the `parser` setting. The default is `Rfc4180`.
    pub fn parse(setting: &Setting) -> Self {
        setting
            .parse_choice(&[("RFC4180", Self::Rfc4180), ("opencsv", Self::OpenCsv), ("unquoted", Self::Unquoted)])
            .unwrap_or_default()
    }
}

/// The syntax of delimited text. The default is comma-separated RFC 4180.
#[derive(Clone, Debug)]
pub struct CsvDialect {
    /// An ASCII character.
    pub separator: u8,
    pub line_end: LineEnd,
    pub parser: CsvParser,
    /// Whether whitespace is allowed between a separator and a quoted cell, as in `a, "b"`.
    pub allows_quote_padding: bool,
}

impl Default for CsvDialect {
    fn default() -> Self {
        Self { separator: b',', line_end: LineEnd::Any, parser: CsvParser::Rfc4180, allows_quote_padding: true }
    }
}
