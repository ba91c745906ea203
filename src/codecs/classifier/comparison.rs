//! Classifies one atypical row by comparing it with the profile of the table's other rows.

use super::row_class::{RowClass, RowContext};
use crate::codecs::feature::*;
use crate::codecs::labels::{self, TotalLabel};
use crate::codecs::position::TableSection;
use crate::codecs::profile::{Profile, Shape, parse_number};
use crate::codecs::record::{Record, trim_whitespace};

/// The properties of a table that its sampled rows determine.
#[derive(Clone, Copy)]
pub struct TableStatistics {
    pub column_count: usize,
    /// The number of fields in a complete record of delimited text. `None` for a sheet.
    pub field_count: Option<usize>,
    pub last_sample_number: u64,
    /// True if blank lines are so frequent that they do not indicate the end of the table.
    pub is_double_spaced: bool,
    /// True if at most half of the sampled rows have more than `field_count` fields.
    pub is_surplus_rare: bool,
}

/// One record, its context, and the profile of the other sampled rows.
pub struct Comparison<'a> {
    record: &'a Record,
    profile: &'a Profile,
    table: TableStatistics,
    context: RowContext<'a>,
    /// The first non-blank cell.
    label: &'a str,
    label_index: usize,
    shape: Shape,
}

impl<'a> Comparison<'a> {
    /// Returns `None` if `record` has no value.
    pub fn new(
        record: &'a Record,
        profile: &'a Profile,
        table: TableStatistics,
        context: RowContext<'a>,
    ) -> Option<Self> {
        let (label_index, label) = record.find_first_filled_cell()?;
        Some(Self { record, profile, table, context, label, label_index, shape: Shape::from_cell(label) })
    }

    /// Applies the heuristics in order of precedence. The default is `RowClass::Data`.
    pub fn classify_row(&self) -> RowClass {
        let (column_count, filled_count) = (self.table.column_count, self.record.count_filled_cells());
        let is_single_cell = filled_count == 1 || self.record.is_one_merged_cell();
        let is_bare_key = self.is_short() && is_single_cell && self.has_new_feature(SYMBOL | COLON);
        if self.has_confirmed_key() && !is_bare_key {
            return if self.is_shifted() { RowClass::Shifted } else { RowClass::Data };
        }
        match () {
            _ if self.is_divider() => RowClass::Divider,
            _ if self.is_total() => RowClass::Total,
            _ if self.is_units_row() => RowClass::Note,
            _ if column_count == 1 => {
                if self.is_note_in_single_column() {
                    RowClass::Note
                } else {
                    RowClass::Data
                }
            }
            _ if is_single_cell => {
                if self.is_single_cell_note() {
                    RowClass::Note
                } else {
                    RowClass::Data
                }
            }
            _ if self.is_other_header() => RowClass::OtherTable,
            _ if self.is_split_note() => RowClass::Note,
            _ if self.is_shifted() => RowClass::Shifted,
            _ => RowClass::Data,
        }
    }

    /// Whether the record differs from the `row_count` preceding rows in at least two features.
    pub fn is_footer(&self, row_count: u64) -> bool {
        let Self { record, profile, table, label, label_index, .. } = *self;
        let is_count = |cell: &str| trim_whitespace(cell).parse() == Ok(row_count);
        if self.has_confirmed_key() {
            return record.count_filled_cells() == 1 && table.column_count > 1 && is_count(label);
        }
        let is_label_anomalous = self.is_label_anomalous(true);
        let has_other_width = table.field_count.is_some_and(|count| record.get_width() > count) || self.is_short();
        let differences = [
            is_label_anomalous,
            is_label_anomalous && (table.column_count == 1 || self.has_missing_value()),
            has_other_width,
            has_other_width
                && record.get_width() == 1
                && (self.shape.word_count > 1 || !label.contains(char::is_lowercase)),
            (is_label_anomalous || has_other_width || self.has_missing_value()) && record.iter_cells().any(is_count),
            self.has_sum(),
            self.is_after_break(),
        ];
        let mismatch_count = profile.find_mismatches(record).filter(|&index| index != label_index).count();
        let is_only_row = profile.row_count == 0
            && (record.count_filled_cells() < table.column_count || record.iter_cells().any(is_count));
        is_only_row || differences.into_iter().filter(|&is_different| is_different).count() + mismatch_count >= 2
    }

    fn get_label_column(&self) -> Shape {
        self.profile.get_column(self.label_index)
    }

    /// Returns the shape of each cell after the label, paired with the shape of its column.
    fn list_other_cells(&self) -> impl Iterator<Item = (Shape, Shape)> {
        let cells = self.record.iter_cells().zip(&self.profile.columns).skip(self.label_index + 1);
        cells.map(|(cell, &column)| (Shape::from_cell(cell), column))
    }

    /// Whether the label is in the key column and has that column's type.
    fn has_confirmed_key(&self) -> bool {
        self.label_index == self.profile.key_index && self.get_label_column().confirms_cell(self.shape)
    }

    fn has_confirmed_value(&self) -> bool {
        self.list_other_cells().any(|(cell, column)| column.confirms_cell(cell))
    }

    /// Whether every value after the label is a number.
    fn has_only_numbers(&self) -> bool {
        self.record.iter_cells().skip(self.label_index + 1).all(|cell| Shape::from_cell(cell).has_any(NUMBER | EMPTY))
    }

    fn has_new_feature(&self, features: u8) -> bool {
        self.shape.has_any(features) && !self.get_label_column().has_any(features)
    }

    /// Whether the record is empty in a column in which every sampled row has a value.
    fn has_missing_value(&self) -> bool {
        let is_empty = |index| Shape::from_cell(self.record.get_cell(index).unwrap_or_default()).has_any(EMPTY);
        self.profile.columns.iter().enumerate().any(|(index, column)| !column.has_any(EMPTY) && is_empty(index))
    }

    /// Whether the record has fewer fields than every sampled row.
    fn is_short(&self) -> bool {
        self.table.field_count.is_some() && self.record.get_width() < self.profile.min_field_count
    }

    /// Whether the record follows a blank line or is in the `Notes` section.
    pub fn is_after_break(&self) -> bool {
        self.context.is_after_blank_line || self.context.section == TableSection::Notes
    }

    /// Whether the record may be the last row of the table.
    fn is_terminal(&self) -> bool {
        self.context.next_record.is_none_or(|next_record| {
            next_record.count_filled_cells() < self.table.column_count.min(2)
                || next_record.is_after_blank_line(self.record.get_last_line()) && !self.table.is_double_spaced
        })
    }

    /// Whether the label differs in shape from the values of its column. `is_strict` lowers the thresholds.
    fn is_label_anomalous(&self, is_strict: bool) -> bool {
        let (column, word_count) = (self.get_label_column(), self.shape.word_count);
        // `admin` is a valid id in a column of codes such as `user1` and `user2`.
        let is_plain_id =
            !is_strict && word_count == 1 && column.has_any(CODE) && !self.has_new_feature(SYMBOL | COLON);
        column.has_any(TYPES)
            && !self.shape.has_any(EMPTY)
            && (column.contradicts_cell(self.shape) && !is_plain_id
                || word_count >= column.word_count.saturating_add(if is_strict { 2 } else { 3 })
                || is_strict && word_count > column.word_count.max(2) && labels::is_sentence(self.label)
                || self.has_new_feature(SYMBOL)
                || self.has_new_feature(COLON))
    }

    fn is_divider(&self) -> bool {
        let is_end_of_file_marker = self.record.count_filled_cells() == 1 && self.label == "\x1a";
        is_end_of_file_marker
            || labels::is_divider(self.record)
                && (self.table.column_count > 1 || self.context.is_first || self.context.next_record.is_none())
    }

    /// Whether a number equals the sum of its column. Only the sample is summed, so after it any larger number matches.
    fn has_sum(&self) -> bool {
        let is_in_sample = self.record.number <= self.table.last_sample_number;
        let is_sum = |(cell, &sum): (&str, &f64)| {
            sum > 0.0 && Shape::from_cell(cell).has_any(NUMBER) && {
                let excess = parse_number(cell) - sum;
                excess > -0.01 && (excess < 0.01 || !is_in_sample)
            }
        };
        self.profile.row_count > 1 && self.record.iter_cells().zip(&self.profile.sums).any(is_sum)
    }

    fn is_total(&self) -> bool {
        let is_numeric = || self.has_only_numbers();
        let has_mismatch = || self.profile.find_mismatches(self.record).next().is_some();
        let is_irregular = || has_mismatch() || self.has_missing_value();
        let has_final_sum = || self.is_terminal() && self.has_sum();
        match labels::find_total_label(self.label) {
            Some(TotalLabel::Qualified) if is_numeric() => true,
            Some(TotalLabel::Qualified | TotalLabel::Exact) => {
                is_irregular() || has_final_sum() || (self.is_terminal() || self.is_after_break()) && is_numeric()
            }
            Some(TotalLabel::Partial) => {
                self.record.count_filled_cells() > 1 && is_numeric() && (is_irregular() || has_final_sum())
            }
            None => has_final_sum() && is_numeric() && is_irregular(),
        }
    }

    fn is_note_in_single_column(&self) -> bool {
        let (column, is_last) = (self.get_label_column(), self.context.next_record.is_none());
        let is_separated =
            self.is_after_break() || labels::is_comment(self.label) || is_last && self.shape.word_count > 3;
        column.is_typed() && self.shape.word_count > 1 && is_separated
            || is_last && column.word_count == 1 && labels::is_row_count(self.label)
    }

    fn is_single_cell_note(&self) -> bool {
        let is_last = self.context.next_record.is_none();
        if self.record.is_one_merged_cell() || is_last && labels::is_row_count(self.label) {
            return true;
        }
        if self.profile.row_count == 0 {
            // A message such as `No rows were found` as the only row after the header.
            let is_sentence = self.shape.word_count > 2 && self.label.starts_with(char::is_alphabetic);
            let is_only_cell = self.context.is_first && is_last && self.record.get_width() == 1;
            return labels::is_comment(self.label) || is_sentence && is_only_cell;
        }
        let is_heading =
            self.is_after_break() && self.shape.has_any(TEXT) && self.label_index <= self.profile.key_index;
        let is_in_empty_column = !self.get_label_column().has_any(TYPES) && self.shape.word_count > 3;
        is_heading || is_in_empty_column || self.is_label_anomalous(self.is_short() || self.is_after_break())
    }

    fn is_all_text(&self) -> bool {
        self.record.iter_cells().all(|cell| Shape::from_cell(cell).has_any(TEXT | EMPTY))
    }

    fn is_other_header(&self) -> bool {
        self.context.is_after_blank_line
            && self.is_all_text()
            && !self.record.iter_cells().any(|cell| cell.contains(char::is_numeric))
            && self.profile.find_mismatches(self.record).any(|index| index > self.label_index)
            && !self.list_other_cells().any(|(cell, _)| cell.has_any(LEADING_SPACE))
    }

    /// Whether the record is a row of units or types directly after the header, such as `,kg,$` or `text,date,number`.
    fn is_units_row(&self) -> bool {
        let is_unit = |(cell, column): (&str, &Shape)| trim_whitespace(cell).is_empty() || column.is_typed();
        let lacks_key = || {
            !self.profile.get_column(self.profile.key_index).has_any(EMPTY) && self.label_index > self.profile.key_index
        };
        self.context.is_first
            && self.profile.row_count > 0
            && self.is_all_text()
            && (self.profile.find_mismatches(self.record).count() > 1
                || lacks_key() && self.record.iter_cells().zip(&self.profile.columns).all(is_unit))
    }

    /// Whether the record is a note that contains the separator, or a label followed by its value.
    fn is_split_note(&self) -> bool {
        if !self.shape.has_any(TEXT) {
            return false;
        }
        let column = self.get_label_column();
        let is_confirmed = self.has_confirmed_value();
        let has_missing_value = self.has_missing_value();
        let is_complete_row = is_confirmed && !has_missing_value && self.table.column_count > 2;
        let (is_anomalous, is_mismatch) = (self.is_label_anomalous(false), column.contradicts_cell(self.shape));
        let is_comment =
            labels::is_comment(self.label) && (!is_confirmed || self.is_short()) && !column.has_any(SYMBOL);
        // For example, `Printed on May 1, 2026`.
        let is_prose = self.is_short()
            || self
                .list_other_cells()
                .any(|(cell, column)| cell.has_any(LEADING_SPACE) && !column.has_any(LEADING_SPACE));
        // For example, `Average,,5.5`.
        let is_summary =
            is_mismatch && has_missing_value && self.has_only_numbers() && !self.label.starts_with(char::is_lowercase);
        is_comment
            || self.is_after_break() && !is_complete_row && (is_anomalous || is_mismatch)
            || is_prose && is_anomalous && self.shape.word_count > 1
            || is_summary && self.is_terminal()
    }

    fn is_shifted(&self) -> bool {
        let Some(field_count) = self.table.field_count else { return false };
        let (width, extent, profile) = (self.record.get_width(), self.record.get_extent(), self.profile);
        let is_uniform = profile.min_field_count == field_count;
        if width < field_count {
            // The record is shifted if its last value matches the column `field_count - width` further right.
            let last_shape = Shape::from_cell(self.record.get_cell(extent - 1).unwrap_or_default());
            return is_uniform
                && profile.get_column(extent - 1).contradicts_cell(last_shape)
                && profile.get_column(extent - 1 + field_count - width).confirms_cell(last_shape);
        }
        // The surplus fields are empty. They are padding, unless the cells indicate a value split at a separator.
        let is_split = |(cell, column): (Shape, Shape)| {
            column.contradicts_cell(cell) || cell.has_any(LEADING_SPACE) && !column.has_any(LEADING_SPACE)
        };
        width > field_count
            && (self.list_other_cells().any(is_split)
                || is_uniform && self.table.is_surplus_rare && extent >= profile.min_extent + width - field_count)
    }
}
