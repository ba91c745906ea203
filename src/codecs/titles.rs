//! Distinguishes the header from the titles above it. A header that was selected by its width, or by too few names, is
//! moved only on strong evidence, because the rows above it are dropped. An ambiguous file is rejected.

use std::collections::{HashSet, VecDeque};

use super::expected_columns::{ExpectedColumns, find_modal_width};
use super::feature::*;
use super::labels::is_comment;
use super::options::Options;
use super::position::ParsingRules;
use super::profile::{Profile, SampleRow, Shape, is_representative};
use super::record::{Record, is_after_blank_line, trim_whitespace};
use crate::diagnostics::{Error, Result};
use crate::row::fold_name;

/// Limits both the rows after the first candidate that are tested as the header, and the rows in each profile.
const MAX_SEARCH_ROWS: usize = 20;

/// Returns the index of the header in `sample`, which must not be empty. Fails if several rows may be the header.
pub fn find_header_index(
    sample: &VecDeque<Record>,
    expected_columns: &ExpectedColumns,
    options: &Options,
    rules: ParsingRules,
) -> Result<usize> {
    let (row_index, match_count) = expected_columns.find_best_match(sample);
    if !options.has_header || match_count < expected_columns.get_name_count() {
        return Ok(row_index);
    }
    if rules == ParsingRules::Current {
        let verified_index = skip_titles(sample, row_index, expected_columns, options)?;
        if verified_index != row_index {
            return Ok(verified_index);
        }
    }
    if let Some(alternative) =
        find_alternative_header(sample, row_index).filter(|_| expected_columns.get_name_count() == 0)
    {
        let upper_line = sample[row_index].number.min(alternative.number);
        let lower_line = sample[row_index].number.max(alternative.number);
        return Err(create_narrow_header_error(upper_line, lower_line));
    }
    Ok(row_index)
}

/// Returns an adjacent record that may be the header instead of `row_index`, which was selected by width alone.
fn find_alternative_header(sample: &VecDeque<Record>, row_index: usize) -> Option<&Record> {
    let is_value =
        |cell: &str| cell.contains('@') || cell.trim_start().starts_with(|character: char| character.is_ascii_digit());
    let has_only_names = |record: &Record| record.get_extent() > 1 && !record.iter_cells().any(is_value);
    let (selected_record, width) = (&sample[row_index], find_modal_width(sample.iter().map(Record::get_width)));
    let previous_record = row_index
        .checked_sub(1)
        .map(|index| &sample[index])
        .filter(|previous_record| previous_record.number + 1 == selected_record.number);
    let next_record = sample
        .get(row_index + 1)
        .filter(|next_record| selected_record.get_width() < width && next_record.get_extent() == width);
    previous_record
        .filter(|_| selected_record.iter_cells().any(is_value))
        .into_iter()
        .chain(next_record)
        .find(|record| has_only_names(record))
}

/// Returns the index of the header in `sample`. `index` is the first candidate. Fails if the header is ambiguous.
fn skip_titles(
    sample: &VecDeque<Record>,
    index: usize,
    expected_columns: &ExpectedColumns,
    options: &Options,
) -> Result<usize> {
    if options.is_skip_lines_set {
        return Ok(index);
    }
    if expected_columns.get_name_count() == 0 && index > 0 && has_unnamed_last_column(sample, index)? {
        return Ok(index - 1);
    }
    let mapped_count = expected_columns.count_record_names(&sample[index]);
    for candidate_index in (index + 1..sample.len()).take(MAX_SEARCH_ROWS) {
        let record = &sample[candidate_index];
        let first_value = record.find_first_filled_cell().map_or("", |(_, value)| value);
        if record.count_filled_cells() > 1 && Shape::from_cell(first_value).has_any(NUMBER | DATE | CODE) {
            break;
        }
        if is_name_row(record)
            && expected_columns.count_record_names(record) == mapped_count
            && !has_same_names(record, &sample[index])
            && is_better_header(sample, index, candidate_index)?
        {
            return Ok(candidate_index);
        }
    }
    if expected_columns.get_name_count() == 0 && !options.is_has_header_set && is_data_row(sample, index) {
        return Err(Error::new(
            format!(
                "line {} should be the header, but it has values like those of the rows under it",
                sample[index].number
            ),
            "set `hasHeader = false` and `columns` if the file has no header, or else `hasHeader = true`",
        ));
    }
    Ok(index)
}

fn create_ambiguity_error(upper_record: &Record, lower_record: &Record) -> Error {
    Error::new(
        format!("either line {} or line {} may be the header", upper_record.number, lower_record.number),
        format!(
            "set `skipLines = {}` for the first or `skipLines = {}` for the second, or map the columns by name",
            upper_record.number - 1,
            lower_record.number - 1
        ),
    )
}

fn create_narrow_header_error(upper_line: u64, lower_line: u64) -> Error {
    Error::new(
        format!("line {upper_line} has fewer values than line {lower_line}, and either may be the header"),
        format!("name every column in line {upper_line}, or set `skipLines = {upper_line}` if it is a title"),
    )
}

fn list_shapes(record: &Record) -> impl Iterator<Item = Shape> {
    record.iter_cells().filter(|cell| !trim_whitespace(cell).is_empty()).map(Shape::from_cell)
}

fn is_name_row(record: &Record) -> bool {
    let mut names = HashSet::new();
    record.count_filled_cells() > 1
        && list_shapes(record).all(|shape| shape.has_any(TEXT | CODE))
        && record
            .iter_cells()
            .map(trim_whitespace)
            .all(|cell| cell.is_empty() || !cell.contains('@') && names.insert(cell))
}

fn has_same_names(first_record: &Record, second_record: &Record) -> bool {
    let collect_names = |record: &Record| record.iter_cells().map(fold_name).collect::<HashSet<_>>();
    collect_names(first_record) == collect_names(second_record)
}

/// Profiles the rows after `sample[index]`, up to a blank line.
fn profile_rows_below(sample: &VecDeque<Record>, index: usize) -> Profile {
    let block = (index + 1..sample.len()).take_while(|&row| row == index + 1 || !is_after_blank_line(sample, row));
    let records = block.take(MAX_SEARCH_ROWS).map(|row| &sample[row]).filter(|record| is_representative(record));
    Profile::from_rows(records.map(SampleRow::new).collect::<Vec<_>>().iter())
}

/// Returns the indexes of the typed columns in which `record` has another type, as is typical of a header.
fn find_type_contrasts(record: &Record, profile: &Profile) -> Vec<usize> {
    profile.find_mismatches(record).filter(|&index| profile.get_column(index).is_typed()).collect()
}

/// Counts the columns with values that `record` does not name. The first is excluded: an index is often unnamed.
fn count_unnamed_columns(record: &Record, profile: &Profile) -> usize {
    let is_unnamed = |index| trim_whitespace(record.get_cell(index).unwrap_or_default()).is_empty();
    (1..profile.columns.len()).filter(|&index| profile.columns[index].has_any(TYPES) && is_unnamed(index)).count()
}

/// Whether the row at `candidate_index` is the header and the row at `index` is a title. Fails if that is ambiguous.
fn is_better_header(sample: &VecDeque<Record>, index: usize, candidate_index: usize) -> Result<bool> {
    let first_record = &sample[index];
    let candidate_record = &sample[candidate_index];
    let profile = profile_rows_below(sample, candidate_index);
    let is_confirmed = profile.confirms_record(candidate_record);
    if profile.row_count == 0 || is_confirmed || count_unnamed_columns(candidate_record, &profile) > 0 {
        return Ok(false);
    }
    let is_row = |record: &&Record| record.count_filled_cells() > 1 && !record.get_cell(0).is_some_and(is_comment);
    let intervening_records: Vec<&Record> = sample.range(index + 1..candidate_index).filter(is_row).collect();
    let is_block_start =
        is_after_blank_line(sample, candidate_index) && !is_after_blank_line(sample, candidate_index + 1);
    let is_wider =
        candidate_record.get_extent() > first_record.get_extent() && profile.min_extent > first_record.get_extent();
    let matching_count =
        intervening_records.iter().filter(|record| profile.find_mismatches(record).next().is_none()).count();
    // The candidate is a data row if rows of the same table precede and follow it.
    if matching_count > 0 && !(is_block_start && (is_wider || matching_count < intervening_records.len())) {
        return Ok(false);
    }
    let contrasts = find_type_contrasts(candidate_record, &profile);
    // One word above codes is weak evidence: `admin` may be the first of `user1` and `user2`.
    let has_strong_contrast = contrasts.len() > 1
        || contrasts.contains(&profile.key_index) && !profile.get_column(profile.key_index).has_any(CODE);
    let unnamed_count = count_unnamed_columns(first_record, &profile);
    let has_label = list_shapes(first_record).any(|shape| shape.has_any(COLON))
        || list_shapes(first_record).filter(|shape| shape.has_any(DATE)).count() == 1;
    let is_title = unnamed_count > 0 || has_label || is_block_start && intervening_records.is_empty();
    // Matches a title such as `Page 1`, but also a column name such as `Address 1`.
    let has_numbered_phrase = first_record
        .iter_cells()
        .map(trim_whitespace)
        .any(|cell| cell.contains(' ') && cell.contains(char::is_numeric));
    let is_comment = first_record.get_cell(0).is_some_and(is_comment);
    let is_clear_title = has_strong_contrast && is_title || is_comment || unnamed_count > 0 && has_numbered_phrase;
    if !contrasts.is_empty()
        && (is_clear_title && intervening_records.is_empty()
            || is_block_start && is_preamble(first_record, &intervening_records, &profile))
    {
        return Ok(true);
    }
    let is_prose_comment = is_comment && first_record.iter_cells().skip(1).all(|cell| cell.starts_with(' '));
    let has_title_gaps =
        unnamed_count > 0 && (has_numbered_phrase || unnamed_count * 2 >= candidate_record.count_filled_cells());
    let is_ambiguous = has_strong_contrast
        || !contrasts.is_empty() && (is_title || has_numbered_phrase)
        || is_block_start && (has_label || is_wider || !intervening_records.is_empty())
        || intervening_records.is_empty() && (has_title_gaps || is_prose_comment);
    if is_ambiguous { Err(create_ambiguity_error(first_record, candidate_record)) } else { Ok(false) }
}

/// Whether `first_record` and `other_records` are label-value pairs. The values of a table would share one type.
fn is_preamble(first_record: &Record, other_records: &[&Record], table: &Profile) -> bool {
    let get_value_type = |record: &Record| list_shapes(record).nth(1).map_or(0, Shape::get_types);
    let types = other_records.iter().fold(0, |types, record| types | get_value_type(record));
    let has_mixed_values =
        types.count_ones() > 1 || other_records.len() == 1 && types != TEXT || get_value_type(first_record) != TEXT;
    other_records.iter().chain([&first_record]).all(|record| record.count_filled_cells() == 2)
        && has_mixed_values
        && table.row_count >= other_records.len().min(2)
}

/// Whether the header is the row before `sample[index]`, which was not selected because it is narrower.
fn has_unnamed_last_column(sample: &VecDeque<Record>, index: usize) -> Result<bool> {
    let previous_record = &sample[index - 1];
    let selected_record = &sample[index];
    let profile = profile_rows_below(sample, index);
    if is_after_blank_line(sample, index) || !find_type_contrasts(selected_record, &profile).is_empty() {
        return Ok(false);
    }
    let is_wide_name_row = is_name_row(previous_record) && previous_record.get_width() >= selected_record.get_extent();
    let is_confirmed = profile.confirms_record(selected_record);
    if is_wide_name_row && is_confirmed {
        return Ok(true);
    }
    // `Doe, Jo` under `Name` is one value, and so is `a|b` under `tags`.
    let name = previous_record.get_cell(0).unwrap_or_default();
    let is_single_name = (previous_record.number, previous_record.get_width()) == (1, 1)
        && selected_record.get_width() > 1
        && Shape::from_cell(name).word_count <= 2;
    let is_split_value = is_single_name
        && (name.starts_with(char::is_lowercase)
            || selected_record.iter_cells().skip(1).all(|cell| cell.starts_with(' ')));
    // `selected_record` does not differ from the following rows, so names in the first line may be the header.
    let is_above_data = index == 1 && is_name_row(previous_record)
        || is_single_name && (is_data_row(sample, index) || has_values_of_rows_below(sample, index));
    if is_split_value
        || is_above_data
        || is_wide_name_row && previous_record.get_extent() + 1 == selected_record.get_extent()
    {
        let mut error = create_narrow_header_error(previous_record.number, selected_record.number);
        error.fix += "; if the file has one column, set `columnSeparator` to a character that no value contains";
        return Err(error);
    }
    Ok(false)
}

/// Whether a cell of `sample[index]` recurs in its column, or the first cell of every row starts with a digit.
fn has_values_of_rows_below(sample: &VecDeque<Record>, index: usize) -> bool {
    let record = &sample[index];
    let has_equal_cell = |row: &Record| {
        row.iter_cells().zip(record.iter_cells()).any(|(cell, name)| cell == name && !trim_whitespace(name).is_empty())
            && !has_same_names(row, record)
    };
    let starts_with_digit = |row: &Record| row.get_cell(0).is_some_and(|cell| cell.starts_with(char::is_numeric));
    sample.range(index + 1..).take(MAX_SEARCH_ROWS).any(has_equal_cell)
        || sample.range(index..).take(MAX_SEARCH_ROWS).all(starts_with_digit)
}

/// Whether `sample[index]` is the first row of a file without a header. Years or dates may name columns.
fn is_data_row(sample: &VecDeque<Record>, index: usize) -> bool {
    let (record, profile) = (&sample[index], profile_rows_below(sample, index));
    let is_year = |cell: &str| trim_whitespace(cell).parse().is_ok_and(|year: u16| (1900..2200).contains(&year));
    let is_value = |(cell, column): (&str, &Shape)| {
        let shape = Shape::from_cell(cell);
        column.confirms_cell(shape) && !is_year(cell) && (!shape.has_any(CODE) || cell.contains('@'))
    };
    profile.find_mismatches(record).next().is_none() && record.iter_cells().zip(&profile.columns).any(is_value)
}
