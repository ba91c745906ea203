//! Selects one of two CSV dialects, if the step's `parser` allows both.

use std::collections::HashMap;

use super::content::CsvContent;
use crate::codecs::{CsvDialect, CsvParser, LineEnd, Record};
use crate::config::Setting;
use crate::diagnostics::Result;

/// Returns the alternative dialect that `parser` allows. If `parser` is unset, backslashes may be escapes, as in
/// OpenCSV's default parser. With `RFC4180`, CRLF may be the only record terminator.
pub fn create_alternative(dialect: &CsvDialect, parser: &Setting) -> Option<CsvDialect> {
    match dialect.parser {
        _ if !parser.is_set() => Some(CsvDialect { parser: CsvParser::OpenCsv, ..dialect.clone() }),
        CsvParser::Rfc4180 => Some(CsvDialect { line_end: LineEnd::Exactly(b"\r\n"[..].into()), ..dialect.clone() }),
        CsvParser::OpenCsv | CsvParser::Unquoted => None,
    }
}

/// True if `content` uses the syntax specific to `alternative`, and has fewer irregular records with it than with
/// `dialect`. `column_count` is the number of fields that the step's columns require.
pub fn is_better_dialect(
    content: &CsvContent,
    dialect: &CsvDialect,
    alternative: &CsvDialect,
    column_count: usize,
) -> Result<bool> {
    let default_statistics = measure_dialect(content, dialect, column_count)?;
    let Ok(alternative_statistics) = measure_dialect(content, alternative, column_count) else { return Ok(false) };
    let is_applicable = if alternative.parser == CsvParser::OpenCsv {
        default_statistics.has_backslash
    } else {
        alternative_statistics.has_line_end
    };
    Ok(is_applicable && alternative_statistics.irregular_count < default_statistics.irregular_count)
}

#[derive(Default)]
struct DialectStatistics {
    /// The number of records that cannot be parsed, or whose field count differs from the most common one.
    irregular_count: usize,
    has_backslash: bool,
    has_line_end: bool,
}

fn measure_dialect(content: &CsvContent, dialect: &CsvDialect, column_count: usize) -> Result<DialectStatistics> {
    let (mut splitter, mut record) = (content.create_splitter(dialect.clone())?, Record::default());
    let (mut statistics, mut counts_by_width) = (DialectStatistics::default(), HashMap::new());
    while splitter.parse_record(&mut record)? {
        if record.is_blank() {
            continue;
        }
        statistics.irregular_count += 1;
        statistics.has_backslash |= record.get_raw_text().contains('\\');
        statistics.has_line_end |= record.has_line_end();
        // Incorrectly joined lines produce a record that is wider than each of them.
        let has_joined_rows = dialect.line_end != LineEnd::Any
            && record
                .get_raw_text()
                .lines()
                .filter(|line| line.split(char::from(dialect.separator)).count() >= column_count.max(2))
                .count()
                > 1;
        if record.get_width() >= column_count && !has_joined_rows {
            *counts_by_width.entry(record.get_width()).or_insert(0) += 1;
        }
    }
    statistics.irregular_count -= counts_by_width.into_values().max().unwrap_or(0);
    Ok(statistics)
}
