//! Matches the columns that a mapping reads against a file's records.

use std::cmp::Reverse;
use std::collections::{BTreeMap, HashSet, VecDeque};

use super::options::Options;
use super::record::Record;
use crate::contracts::RequiredColumns;
use crate::row::fold_name;

/// The column names and indexes that the mapping expects in a file.
pub struct ExpectedColumns {
    /// Empty if the file's header does not name the columns.
    folded_names: HashSet<String>,
    /// The minimum width that the mapping's column indexes require.
    pub min_width: usize,
}

impl ExpectedColumns {
    /// Ignores the mapped names if `hasHeader` is false or `columns` is set.
    pub fn new(required_columns: &RequiredColumns, options: &Options) -> Self {
        let uses_header_names = options.has_header && options.columns.is_none();
        Self {
            folded_names: required_columns
                .names
                .iter()
                .filter(|_| uses_header_names)
                .map(|name| fold_name(name))
                .collect(),
            min_width: required_columns.indexes.iter().max().map_or(0, |max_index| max_index + 1),
        }
    }

    /// Returns the index of the first row with the most mapped names, and their count. The first full-width row wins
    /// a tie, because a title such as `User,admin` can contain a name.
    pub fn find_best_match(&self, sample: &VecDeque<Record>) -> (usize, usize) {
        let mut best_match = (0, 0);
        for (row_index, record) in sample.iter().enumerate() {
            if best_match.1 == self.folded_names.len() {
                break;
            }
            let match_count = self.count_record_names(record);
            if match_count > best_match.1 {
                best_match = (row_index, match_count);
            }
        }
        let width = find_modal_width(sample.iter().map(Record::get_extent));
        let full_width_index = sample.iter().position(|record| record.get_extent() >= width);
        (
            full_width_index
                .filter(|&row_index| self.count_record_names(&sample[row_index]) == best_match.1)
                .unwrap_or(best_match.0),
            best_match.1,
        )
    }

    /// Returns the number of distinct mapped names among the cells of `record`.
    pub fn count_record_names(&self, record: &Record) -> usize {
        self.count_names(record.iter_cells())
    }

    /// Returns the number of distinct mapped names among `cells`.
    pub fn count_names<'a>(&self, cells: impl Iterator<Item = &'a str>) -> usize {
        cells.map(fold_name).filter(|name| self.folded_names.contains(name)).collect::<HashSet<_>>().len()
    }

    /// Returns 0 if the header cannot be located by name.
    pub fn get_name_count(&self) -> usize {
        self.folded_names.len()
    }
}

/// Returns the most frequent non-zero width. In a tie, width 1 ranks last because titles have one cell. Otherwise the
/// smaller width ranks first, because skipping a real header would lose a row.
pub fn find_modal_width(widths: impl Iterator<Item = usize>) -> usize {
    let mut counts = BTreeMap::new();
    widths.filter(|&width| width > 0).for_each(|width| *counts.entry(width).or_insert(0) += 1);
    counts.into_iter().max_by_key(|&(width, count)| (count, width > 1, Reverse(width))).map_or(0, |(width, _)| width)
}

/// Counts the named columns of the header at `index`, and any following unnamed columns that have values.
pub fn count_columns(sample: &VecDeque<Record>, index: usize) -> usize {
    let (header, rows) = (&sample[index], sample.range(index + 1..));
    let row_width = find_modal_width(rows.clone().map(Record::get_width));
    let value_extent = if header.is_sheet_row() {
        find_modal_width(rows.map(Record::get_extent))
    } else {
        // A value beyond the header's field count is a shifted value, not a column.
        let complete_rows = rows.filter(|row| row.get_width() == row_width && row_width <= header.get_width());
        complete_rows.map(Record::get_extent).max().unwrap_or(0)
    };
    header.get_extent().max(value_extent)
}
