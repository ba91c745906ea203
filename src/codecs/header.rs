//! Samples a table's first rows, and names its columns from the header among them.

use std::collections::VecDeque;

use super::expected_columns::{ExpectedColumns, count_columns, find_modal_width};
use super::options::Options;
use super::position::{Boundary, ParsingRules};
use super::record::{Record, RecordReader};
use super::{limits, titles};
use crate::contracts::TransformChain;
use crate::diagnostics::{Error, Result};
use crate::row::{Schema, normalize_name};

/// The maximum number of rows that are searched for the header.
pub const SAMPLE_ROWS: usize = 100;

/// Reads the first non-blank records: at most `max_rows`, and about 1 MiB unless that is fewer than two records.
pub fn read_sample(records: &mut impl RecordReader, max_rows: usize) -> Result<VecDeque<Record>> {
    let (mut sample, mut byte_count) = (VecDeque::new(), 0);
    while sample.len() < max_rows && (byte_count < limits::MIB || sample.len() < 2) {
        let mut record = Record::default();
        if !records.read_non_blank_record(&mut record)? {
            break;
        }
        byte_count += record.get_byte_size();
        sample.push_back(record);
    }
    Ok(sample)
}

/// The columns of a table, and the location of its header row.
pub struct Header {
    pub schema: Schema,
    /// The cells of the header row, trimmed. Empty when there is no such row.
    pub cells: Vec<String>,
    /// For each column, whether its header cell is empty.
    pub is_unnamed: Vec<bool>,
    /// The number of sampled rows that are titles or the header.
    pub row_count: usize,
    /// The number of cells in the header row, including trailing empty cells.
    pub width: usize,
    /// The start of the data rows, or the default if there is no header row.
    pub end: Boundary,
}

impl Header {
    /// `sample` must not be empty. Fails if the header is ambiguous or unreadable, or if `chain` rejects its columns.
    pub fn from_sample(
        sample: &VecDeque<Record>,
        options: &Options,
        chain: &TransformChain,
        rules: ParsingRules,
    ) -> Result<Self> {
        let expected_columns = ExpectedColumns::new(&chain.get_required_columns(), options);
        let (row_index, match_count) = expected_columns.find_best_match(sample);
        let (cells, row_count, width) = if options.has_header {
            let first_parse_error = sample
                .iter()
                .take(row_index + 1)
                .find_map(|record| Some((record.number, record.parse_error.as_ref()?)));
            if let Some((line, parse_error)) = first_parse_error.filter(|_| match_count == 0) {
                let message = format!("the header cannot be found, because line {line} cannot be read: {parse_error}");
                return Err(Error::new(message, "correct that line, or set `skipLines` if it is a title"));
            }
            let row_index = titles::find_header_index(sample, &expected_columns, options, rules)?;
            let cells =
                sample[row_index].iter_cells().take(sample[row_index].get_extent()).map(normalize_name).collect();
            (cells, row_index + 1, count_columns(sample, row_index))
        } else {
            (Vec::new(), 0, find_modal_width(sample.iter().map(Record::get_width)).max(sample[0].get_width()))
        };
        let max_width = sample.iter().map(Record::get_width).max().unwrap_or(0);
        let column_names = options.columns.as_ref().unwrap_or(&cells);
        let width = options.columns.as_ref().map_or(width.max(expected_columns.min_width.min(max_width)), Vec::len);
        let get_name = |index: usize| column_names.get(index).filter(|name| !name.is_empty());
        let names = (0..width).map(|index| get_name(index).cloned().unwrap_or_else(|| format!("column{index}")));
        let schema = Schema::from_names(names);
        chain.validate_schema(&schema).map_err(|mut error| {
            if column_names.is_empty() {
                error.fix = format!("{}; without a header, `columns` names the columns", error.fix);
            } else if match_count == 0 && expected_columns.get_name_count() > 0 {
                error.fix += &format!(
                    "; none of the first {SAMPLE_ROWS} rows contains a mapped name, so check `columnSeparator`, \
                     `skipLines` and `hasHeader` too"
                );
            }
            error
        })?;
        let is_unnamed = (0..width).map(|index| !column_names.is_empty() && get_name(index).is_none()).collect();
        let (width, end) = row_count
            .checked_sub(1)
            .map(|row_index| (sample[row_index].get_width(), sample[row_index].end_boundary))
            .unwrap_or_default();
        Ok(Self { schema, cells, is_unnamed, row_count, width, end })
    }
}
