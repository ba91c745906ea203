//! Classifies each row of a table by its context and by the profile of its columns.

use std::borrow::Cow;
use std::collections::VecDeque;
use std::sync::LazyLock;

use super::comparison::{Comparison, TableStatistics};
use super::row_class::{RowClass, RowContext};
use crate::codecs::expected_columns::find_modal_width;
use crate::codecs::header::Header;
use crate::codecs::labels::{self, PrefixFilter};
use crate::codecs::options::Options;
use crate::codecs::position::TableSection;
use crate::codecs::profile::{Profile, SampleRow, Shape, is_representative};
use crate::codecs::record::{Record, is_after_blank_line, trim_whitespace};
use crate::row::fold_name;

static TOTAL_PREFIXES: LazyLock<PrefixFilter> = LazyLock::new(PrefixFilter::from_total_words);

/// A final block of at most this many rows after a blank line may be notes, so it is excluded from the profile.
const MAX_TRAILER_ROWS: usize = 5;

/// Classifies the records of one table against a profile of its first rows.
pub struct Classifier {
    table: TableStatistics,
    /// Normalized by `fold_name`.
    header_names: Vec<String>,
    header_prefixes: PrefixFilter,
    total_prefixes: &'static PrefixFilter,
    sample_rows: Vec<SampleRow>,
    profile: Profile,
}

impl Classifier {
    /// `sample` contains the first rows after `header`.
    pub fn new(sample: &VecDeque<Record>, header: &Header, is_separated_text: bool, options: &Options) -> Self {
        let column_count = header.is_unnamed.len();
        let field_count =
            is_separated_text.then(|| find_modal_width(sample.iter().map(Record::get_width)).max(column_count));
        let is_block_start = |index: usize| is_after_blank_line(sample, index);
        let mut end = sample.len().saturating_sub(options.skip_footer);
        let last_block_start = (0..end).rfind(|&index| is_block_start(index));
        let block_count =
            (0..end).filter(|&index| is_block_start(index) && sample[index].count_filled_cells() > 1).count();
        let is_double_spaced = block_count > 1 && block_count * 2 >= end;
        if let Some(start) = last_block_start.filter(|start| !is_double_spaced && end - start <= MAX_TRAILER_ROWS) {
            end = start;
        }
        let has_surplus = |record: &Record| field_count.is_some_and(|count| record.get_width() > count);
        let mut classifier = Self {
            table: TableStatistics {
                column_count,
                field_count,
                last_sample_number: sample.back().map_or(0, |record| record.number),
                is_double_spaced,
                is_surplus_rare: sample.iter().filter(|record| has_surplus(record)).count() * 2 <= sample.len(),
            },
            header_names: header.cells.iter().map(|name| fold_name(name)).collect(),
            header_prefixes: PrefixFilter::new(header.cells.iter().map(String::as_str).chain([""])),
            total_prefixes: &TOTAL_PREFIXES,
            sample_rows: Vec::new(),
            profile: Profile::default(),
        };
        let is_sample_row = |record: &&Record| {
            let label = record.get_cell(0).unwrap_or_default();
            let is_short_prose =
                field_count.is_some_and(|count| record.get_width() < count) && Shape::from_cell(label).word_count > 2;
            let is_candidate = if column_count > 1 { is_representative(record) } else { !labels::is_comment(label) };
            is_candidate && !is_short_prose && !has_surplus(record) && classifier.match_header(record).is_none()
        };
        classifier.sample_rows = sample.range(..end).filter(is_sample_row).map(SampleRow::new).collect();
        classifier.profile = Profile::from_rows(classifier.sample_rows.iter());
        classifier
    }

    /// Returns the number of fields in a complete record of delimited text, or `None` for a sheet.
    pub fn get_field_count(&self) -> Option<usize> {
        self.table.field_count
    }

    /// Returns the class of `record` and the section of the next row.
    #[inline]
    pub fn classify_row(&self, record: &Record, context: RowContext) -> (RowClass, TableSection) {
        if self.is_typical_row(record, context) {
            return (RowClass::Data, TableSection::Rows);
        }
        self.classify_atypical_row(record, context)
    }

    #[inline]
    fn is_typical_row(&self, record: &Record, context: RowContext) -> bool {
        let label = trim_whitespace(record.get_cell(self.profile.key_index).unwrap_or_default());
        let is_sparse = record.count_filled_cells() < self.profile.min_filled_count.max(self.table.column_count.min(2));
        // A sampled row may itself have set `min_field_count`, so that bound applies only after the sample.
        let is_typical_width = |field_count| {
            record.get_width() == field_count
                || record.number > self.table.last_sample_number
                    && (self.profile.min_field_count..field_count).contains(&record.get_width())
        };
        let is_adjacent = |next_record: &Record| {
            self.table.is_double_spaced
                || !context.is_after_blank_line && !next_record.is_after_blank_line(record.get_last_line())
        };
        let is_interior_row =
            !context.is_first && context.section == TableSection::Rows && context.next_record.is_some_and(is_adjacent);
        is_interior_row
            && !is_sparse
            && self.table.field_count.is_none_or(is_typical_width)
            && label.bytes().next().is_some_and(|first_byte| !first_byte.is_ascii_punctuation())
            && !self.total_prefixes.may_contain(label)
            && !self.may_be_header(record)
    }

    fn classify_atypical_row(&self, record: &Record, mut context: RowContext) -> (RowClass, TableSection) {
        context.is_after_blank_line &= !self.table.is_double_spaced && !context.is_first;
        let profile = self.get_profile_excluding_record(record);
        let Some(comparison) = Comparison::new(record, &profile, self.table, context) else {
            return (RowClass::Data, context.section);
        };
        let is_data_column = self.table.column_count == 1 && !profile.get_column(0).is_typed();
        match (self.match_header(record).filter(|_| !is_data_column), context.section) {
            (Some(RowClass::Header), _) => return (RowClass::Header, TableSection::Rows),
            (Some(class), _) => return (class, TableSection::Reordered),
            (_, TableSection::Reordered) => return (RowClass::UnderReorderedHeader, context.section),
            (_, TableSection::OtherTable(width))
                if !context.is_after_blank_line && record.get_extent() <= width.into() =>
            {
                return (RowClass::OtherTable, context.section);
            }
            _ => {}
        }
        let class = comparison.classify_row();
        let section = match class {
            RowClass::OtherTable => TableSection::OtherTable(record.get_extent() as u16),
            RowClass::Total => TableSection::Notes,
            RowClass::Note | RowClass::Divider if comparison.is_after_break() => TableSection::Notes,
            _ => TableSection::Rows,
        };
        (class, section)
    }

    /// Whether `record`, one of the last `skipFooter` rows that `classify_row` classified as data, is a footer.
    /// `row_count` is the number of preceding rows.
    pub fn is_footer(&self, record: &Record, context: RowContext, row_count: u64) -> bool {
        let profile = self.get_profile_excluding_record(record);
        Comparison::new(record, &profile, self.table, context).is_some_and(|comparison| comparison.is_footer(row_count))
    }

    /// Excludes `record` from the profile, so that it is not compared with itself.
    fn get_profile_excluding_record(&self, record: &Record) -> Cow<'_, Profile> {
        if record.number > self.table.last_sample_number {
            return Cow::Borrowed(&self.profile);
        }
        Cow::Owned(Profile::from_rows(self.sample_rows.iter().filter(|row| row.number != record.number)))
    }

    /// Each of several concatenated files has a header, and possibly a byte-order mark that prevents unquoting.
    #[inline]
    fn list_names<'a>(&self, record: &'a Record) -> impl Iterator<Item = &'a str> {
        let strip_bom = |cell: &'a str| cell.strip_prefix('\u{feff}').map_or(cell, |text| text.trim_matches('"'));
        record.iter_cells().take(self.header_names.len()).map(move |cell| trim_whitespace(strip_bom(cell)))
    }

    #[inline]
    fn may_be_header(&self, record: &Record) -> bool {
        (1..=record.get_width()).contains(&self.header_names.len())
            && self.list_names(record).all(|name| self.header_prefixes.may_contain(name))
    }

    /// Returns the index in `record`, which is a `ReorderedHeader`, of each name in the original header.
    pub fn find_column_order(&self, record: &Record) -> Vec<usize> {
        let mut names: Vec<(String, usize)> = self.list_names(record).map(fold_name).zip(0..).collect();
        let mut header_names: Vec<(&String, usize)> = self.header_names.iter().zip(0..).collect();
        names.sort_unstable();
        header_names.sort_unstable();
        let mut column_order = vec![0; header_names.len()];
        for ((_, header_index), (_, index)) in header_names.into_iter().zip(names) {
            column_order[header_index] = index;
        }
        column_order
    }

    fn match_header(&self, record: &Record) -> Option<RowClass> {
        if !self.may_be_header(record) {
            return None;
        }
        let mut names: Vec<String> = self.list_names(record).map(fold_name).collect();
        if names == self.header_names {
            return Some(RowClass::Header);
        }
        let mut header_names: Vec<&String> = self.header_names.iter().collect();
        header_names.sort_unstable();
        names.sort_unstable();
        names.iter().eq(header_names).then_some(RowClass::ReorderedHeader)
    }
}
