//! Detects the column separator by parsing the start of a file with each common separator.

use std::collections::{BTreeSet, VecDeque};
use std::io::Read;

use super::split::CsvSplitter;
use crate::codecs::csv_dialect::{CsvDialect, is_valid_separator};
use crate::codecs::expected_columns::{ExpectedColumns, find_modal_width};
use crate::codecs::header::{self, SAMPLE_ROWS};
use crate::codecs::limits;
use crate::codecs::record::Record;
use crate::codecs::window::{LineEnd, Window};
use crate::diagnostics::{Error, Result};

const COMMON_SEPARATORS: [u8; 4] = *b",;\t|";

/// These symbols occur inside names and values, so one is detected as the separator only if it yields mapped names.
const IN_VALUE_SYMBOLS: &str = " _-./\\'()[]{}<>&@+%=?\u{a0}’–—";

/// How well a separator matches a file. Scores are compared by field, in declaration order.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
struct SeparatorScore {
    mapped_name_count: usize,
    has_mapped_indexes: bool,
    /// The number of rows with exactly `width` fields, or 0 if `width` is less than 2.
    uniform_row_count: usize,
    width: usize,
}

struct Candidate {
    separator: u8,
    score: SeparatorScore,
    sample: VecDeque<Record>,
}

impl Candidate {
    fn new(prefix: &[u8], separator: u8, dialect: &CsvDialect, expected_columns: &ExpectedColumns) -> Self {
        let mut splitter = CsvSplitter::new(prefix, CsvDialect { separator, ..dialect.clone() });
        // If the correct separator also exceeds a limit, the error is reported when the file is read.
        let sample = header::read_sample(&mut splitter, SAMPLE_ROWS).unwrap_or_default();
        let (header_index, mapped_name_count) = expected_columns.find_best_match(&sample);
        let width = if mapped_name_count > 0 {
            sample[header_index].get_width()
        } else {
            find_modal_width(sample.iter().map(Record::get_width))
        };
        let uniform_row_count = sample.iter().filter(|record| width > 1 && record.get_width() == width).count();
        Self {
            separator,
            score: SeparatorScore {
                mapped_name_count,
                has_mapped_indexes: width >= expected_columns.min_width,
                uniform_row_count,
                width,
            },
            sample,
        }
    }

    /// Whether `is_match` accepts the text on both sides of every separator.
    fn is_always_between(&self, is_match: impl Fn(&str, &str) -> bool) -> bool {
        let mut rows = self.sample.iter().filter(|record| record.get_width() == self.score.width);
        rows.all(|record| {
            record.iter_cells().zip(record.iter_cells().skip(1)).all(|(left, right)| is_match(left, right))
        })
    }

    /// Whether the separator is punctuation if `other` is used: `Dock 1, Oslo`, or the decimal comma in `a;1,5;b`.
    fn is_punctuation(&self, other: &Self) -> bool {
        let is_spaced = |left: &str, right: &str| right.starts_with(' ') && !left.ends_with(' ');
        let is_digit = |symbol: char| symbol.is_ascii_digit();
        let is_decimal = |left: &str, right: &str| left.ends_with(is_digit) && right.starts_with(is_digit);
        self.is_always_between(is_spaced) && !other.is_always_between(is_spaced)
            || self.separator == b',' && self.score.width < other.score.width && self.is_always_between(is_decimal)
    }

    /// Returns a symbol that is on both sides of every separator and so is part of it, as in `a~|~b` or `'a','b'`.
    fn find_enclosing_symbol(&self) -> Option<char> {
        let record = self.sample.iter().find(|record| record.get_width() == self.score.width)?;
        let symbol = record.get_cell(1)?.chars().next().filter(char::is_ascii_punctuation)?;
        self.is_always_between(|left, right| left.ends_with(symbol) && right.starts_with(symbol)).then_some(symbol)
    }
}

/// `dialect.separator` is the default that the file extension implies. Fails if the separator is ambiguous.
pub fn detect_separator(
    window: &mut Window<impl Read>,
    dialect: &CsvDialect,
    expected_columns: &ExpectedColumns,
    has_header: bool,
) -> Result<u8> {
    let prefix = window.peek_bytes(limits::MIB)?;
    let is_present = |&separator: &u8| separator == dialect.separator || memchr::memchr(separator, prefix).is_some();
    let mut candidates: Vec<Candidate> = COMMON_SEPARATORS
        .into_iter()
        .filter(is_present)
        .map(|separator| Candidate::new(prefix, separator, dialect, expected_columns))
        .collect();
    let get_rank = |candidate: &Candidate| (candidate.score, candidate.separator == dialect.separator);
    let best_candidate =
        candidates.iter().max_by_key(|candidate| get_rank(candidate)).expect("`dialect.separator` is a candidate");
    if (expected_columns.get_name_count() == 0
        || best_candidate.score.mapped_name_count < expected_columns.get_name_count())
        && let Some(separator) = find_uncommon_separator(best_candidate, expected_columns, has_header)?
    {
        candidates.push(Candidate::new(prefix, separator, dialect, expected_columns));
    }
    candidates.sort_by_key(|candidate| std::cmp::Reverse(get_rank(candidate)));
    let best_candidate = &candidates[0];
    if best_candidate.score.mapped_name_count > 0 || best_candidate.score.width < 2 {
        return Ok(best_candidate.separator);
    }
    // `1,5;2` is ambiguous. Only mapped names, the extension `tsv` or the spacing can resolve that.
    let is_tied = |other: &&Candidate| {
        other.score.width > 1
            && SeparatorScore { width: best_candidate.score.width, ..other.score } == best_candidate.score
    };
    let tied_candidates: Vec<&Candidate> = candidates.iter().filter(is_tied).collect();
    let is_eliminated = |candidate: &Candidate| {
        let is_tsv = |candidate: &Candidate| candidate.separator == b'\t' && dialect.separator == b'\t';
        !is_tsv(candidate) && tied_candidates.iter().any(|other| is_tsv(other) || candidate.is_punctuation(other))
    };
    let mut remaining_candidates = tied_candidates.iter().copied().filter(|candidate| !is_eliminated(candidate));
    let (first, second) = match (remaining_candidates.next(), remaining_candidates.next()) {
        (Some(sole_candidate), None) => return check_enclosing_symbol(sole_candidate),
        (Some(first), Some(second)) => (first, second),
        _ => (tied_candidates[0], tied_candidates[1]),
    };
    let subject = if has_header { "header and rows" } else { "rows" };
    let [first, second] = [first, second].map(|candidate| char::from(candidate.separator));
    Err(Error::new(
        format!("the {subject} can be split at {first:?} as well as at {second:?}"),
        "set `columnSeparator`",
    ))
}

fn check_enclosing_symbol(candidate: &Candidate) -> Result<u8> {
    let Some(symbol) = candidate.find_enclosing_symbol() else { return Ok(candidate.separator) };
    let separator = format!("{symbol}{}{symbol}", char::from(candidate.separator));
    Err(Error::new(format!("the values are separated by {separator:?}"), UNSUPPORTED_SEPARATOR_FIX))
}

const UNSUPPORTED_SEPARATOR_FIX: &str =
    "export the file with one ASCII character as its separator and \" as its quote, or set `columnSeparator`";

/// Finds a symbol outside `COMMON_SEPARATORS` that yields the mapped names or occurs equally often in every line.
fn find_uncommon_separator(
    best_candidate: &Candidate,
    expected_columns: &ExpectedColumns,
    has_header: bool,
) -> Result<Option<u8>> {
    // 20 lines suffice for detection, and keep the cost of testing every symbol low.
    let lines: Vec<_> = best_candidate.sample.iter().take(20).map(Record::get_raw_text).collect();
    let is_symbol = |symbol: &char| {
        let is_excluded = u8::try_from(*symbol)
            .is_ok_and(|byte| byte.is_ascii() && (COMMON_SEPARATORS.contains(&byte) || !is_valid_separator(byte)));
        (!symbol.is_alphanumeric() || *symbol == 'þ')
            && !is_excluded
            && !unicode_normalization::char::is_combining_mark(*symbol)
    };
    let symbols: BTreeSet<char> = lines.iter().flat_map(|line| line.chars().take(1000)).filter(is_symbol).collect();
    for symbol in symbols.into_iter().take(64) {
        let count_fields =
            |line: &str| 1 + line.split('"').step_by(2).map(|text| text.matches(symbol).count()).sum::<usize>();
        let field_count = find_modal_width(lines.iter().map(|line| count_fields(line)));
        let uniform_lines: Vec<&str> =
            lines.iter().map(AsRef::as_ref).filter(|line| count_fields(line) == field_count).collect();
        let split_names =
            |line: &str| line.split(symbol).map(|name| name.trim_matches('"').to_owned()).collect::<Vec<_>>();
        let is_rare = symbol.is_ascii_control() || matches!(symbol, '^' | '~');
        if expected_columns.get_name_count() > 0 {
            let has_names = |line: &str| {
                expected_columns.count_names(split_names(line).iter().map(String::as_str))
                    == expected_columns.get_name_count()
            };
            if field_count < 2 || !uniform_lines.iter().any(|line| has_names(line)) {
                continue;
            }
        } else {
            let is_uniform = uniform_lines.len() == lines.len()
                || field_count > 2 && uniform_lines.len() > best_candidate.score.uniform_row_count.max(1);
            let is_between_names = |line: &&str| split_names(line).iter().take(2).all(|name| !name.is_empty());
            let is_in_value_symbol =
                IN_VALUE_SYMBOLS.contains(symbol) && !(symbol == ' ' && field_count > 2 && lines.len() > 2);
            let is_plausible = is_rare
                || has_header && best_candidate.score.uniform_row_count < uniform_lines.len() && !is_in_value_symbol;
            if field_count < 2 || !is_uniform || !is_plausible || !uniform_lines.first().is_some_and(is_between_names) {
                continue;
            }
            // A symbol that the header lacks is part of the values, such as the colon in a time.
            if !is_rare && (uniform_lines.len() < lines.len() || lines.len() < 2) {
                continue;
            }
        }
        return match u8::try_from(symbol) {
            Ok(byte) if byte.is_ascii() && (is_rare || expected_columns.get_name_count() > 0) => Ok(Some(byte)),
            Ok(byte) if byte.is_ascii() => Err(Error::new(
                format!("every line has {symbol:?} equally often, so that may be the separator"),
                format!(
                    "set `columnSeparator = \"{symbol}\"`, or `columnSeparator = \",\"` if the file has one column"
                ),
            )),
            _ => Err(Error::new(format!("the values seem to be separated by {symbol:?}"), UNSUPPORTED_SEPARATOR_FIX)),
        };
    }
    Ok(None)
}

/// Fails if the file has standard line ends but not `line_end`, since it would be parsed as a single header record.
pub fn check_line_end(window: &mut Window<impl Read>, line_end: &LineEnd) -> Result<()> {
    let LineEnd::Exactly(terminator) = line_end else { return Ok(()) };
    let prefix = window.peek_bytes(limits::MIB)?.trim_ascii();
    let has_lines = LineEnd::Any.find_terminator(prefix).is_some();
    if has_lines && line_end.find_terminator(window.get_bytes()).is_none() {
        return Err(Error::new(
            format!("the file has ordinary line ends, and no {:?}", String::from_utf8_lossy(terminator)),
            "remove `lineSeparator`, or set it to the row terminator of this file",
        ));
    }
    Ok(())
}
