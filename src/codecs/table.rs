//! Converts the records after a header into rows. CSV files and sheets share these rules.

use std::collections::VecDeque;
use std::sync::Arc;

use super::classifier::{Classifier, RowClass, RowContext};
use super::header::Header;
use super::input::build_row_id;
use super::options::Options;
use super::position::{Boundary, TableSection};
use super::record::{Record, RecordReader, trim_whitespace};
use crate::contracts::TransformChain;
use crate::diagnostics::{Error, Result, format_count, text};
use crate::row::{Batch, ExclusionReason, Origin, ValueKind};

/// Classifies the records of one table and groups them into batches.
pub struct Table<R> {
    records: R,
    classifier: Classifier,
    is_unnamed: Vec<bool>,
    /// The number of cells in the header row, including trailing empty cells.
    header_width: usize,
    should_trim: bool,
    sends_all_columns: bool,
    /// A record with fewer values is dead-lettered.
    min_width: usize,
    footer_row_count: usize,
    /// Whether the last `footer_row_count` rows are skipped even if they are classified as data.
    pub always_skips_footer: bool,
    comment_prefix: Option<String>,
    /// Records read in advance, to identify the footer and the last row.
    lookahead: VecDeque<Record>,
    spare_record: Record,
    is_at_end: bool,
    /// Returned after all rows that precede the error.
    deferred_error: Option<Error>,
    batch: Batch,
    file_id: u64,
    /// The number of the file's rows that have been returned.
    pub row_count: u64,
    /// The end of the last returned row.
    pub boundary: Boundary,
    /// The end of the last record, even if it was skipped as a footer.
    previous_boundary: Boundary,
    header_end: Boundary,
    /// The index of each header name in the most recent reordered header.
    column_order: Vec<usize>,
}

impl<R: RecordReader> Table<R> {
    /// `lookahead` contains the records after the header that have already been read from `records`.
    pub fn new(
        records: R,
        lookahead: VecDeque<Record>,
        header: Header,
        origin: Origin,
        file_id: u64,
        options: &Options,
        chain: &TransformChain,
    ) -> Self {
        let required_indexes = (R::CAN_SHIFT && chain.get_required_columns().requires_complete_records)
            .then(|| chain.validate_schema(&header.schema).unwrap_or_default());
        Self {
            min_width: required_indexes.into_iter().flatten().max().map_or(0, |max_index| max_index + 1),
            records,
            classifier: Classifier::new(&lookahead, &header, R::CAN_SHIFT, options),
            is_unnamed: header.is_unnamed,
            header_width: header.width,
            should_trim: options.should_trim,
            sends_all_columns: chain.get_required_columns().sends_all_columns,
            footer_row_count: options.skip_footer,
            always_skips_footer: false,
            comment_prefix: options.comment_prefix.clone(),
            lookahead,
            spare_record: Record::default(),
            is_at_end: false,
            deferred_error: None,
            batch: Batch::new(Arc::new(header.schema), Arc::new(origin)),
            file_id,
            row_count: 0,
            boundary: Boundary::default(),
            previous_boundary: header.end,
            header_end: header.end,
            column_order: Vec::new(),
        }
    }

    /// Continues with `records`, which start at `boundary`, after `row_count` rows.
    pub fn resume_reading(&mut self, records: R, row_count: u64, boundary: Boundary) {
        // `column_order` is not stored, so the header that sets it is read again.
        while boundary.section == TableSection::Reordered
            && self.previous_boundary.offset < boundary.offset
            && self.read_row()
        {
            self.batch.truncate_rows(0);
        }
        self.lookahead.clear();
        (self.is_at_end, self.deferred_error) = (false, None);
        self.records = records;
        self.row_count = row_count;
        self.boundary = boundary;
        self.previous_boundary = boundary;
    }

    /// Returns `None` at the end of the table. A read error is returned after the rows that precede it.
    pub fn read_batch(&mut self) -> Result<Option<Batch>> {
        while !self.batch.is_full() && self.read_row() {}
        if self.batch.is_empty() {
            self.deferred_error.clone().map_or(Ok(None), Err)
        } else {
            Ok(Some(self.batch.take_rows()))
        }
    }

    /// Discards rows until `row_count` rows of the file have been consumed, or the table ends.
    pub fn skip_rows(&mut self, row_count: u64) {
        while self.row_count < row_count && self.read_row() {
            self.batch.truncate_rows(0);
        }
    }

    /// Adds the next record to the batch, unless it is a footer. Returns false at the end of the table.
    #[inline]
    fn read_row(&mut self) -> bool {
        while !self.is_at_end && self.lookahead.len() < self.footer_row_count + 2 {
            match self.records.read_non_blank_record(&mut self.spare_record) {
                Ok(true) => self.lookahead.push_back(std::mem::take(&mut self.spare_record)),
                outcome => (self.is_at_end, self.deferred_error) = (true, outcome.err()),
            }
        }
        let is_in_footer = self.lookahead.len() <= self.footer_row_count;
        let Some(record) = self.lookahead.front() else { return false };
        let context = RowContext {
            is_first: self.previous_boundary.line_count == self.header_end.line_count
                && self.previous_boundary.offset == self.header_end.offset,
            is_after_blank_line: record.is_after_blank_line(self.previous_boundary.get_last_line()),
            next_record: self.lookahead.get(1).filter(|_| self.lookahead.len() > self.footer_row_count + 1),
            section: self.previous_boundary.section,
        };
        let (class, section) = self.classifier.classify_row(record, context);
        self.previous_boundary = Boundary { section, ..record.end_boundary };
        if class == RowClass::ReorderedHeader {
            self.column_order = self.classifier.find_column_order(record);
        }
        if is_in_footer && self.is_footer(record, class, context) {
            let (name, content) = (&self.batch.origin.name, record.get_raw_text());
            let message =
                format!("{name}: skipped footer line {}: {}", record.number, text::truncate_text(&content, 80));
            tracing::info!("{}", text::escape_control_characters(&message));
        } else {
            let exclusion_reason = self.find_exclusion_reason(record, class, is_in_footer);
            if class == RowClass::UnderReorderedHeader
                && matches!(exclusion_reason, Some(ExclusionReason::Failed { .. }))
            {
                self.lookahead[0].reorder_cells(&self.column_order);
            }
            self.add_row(exclusion_reason);
        }
        self.spare_record = self.lookahead.pop_front().unwrap_or_default();
        true
    }

    fn is_footer(&self, record: &Record, class: RowClass, context: RowContext) -> bool {
        match class {
            _ if self.always_skips_footer => true,
            RowClass::Note | RowClass::Total | RowClass::Divider | RowClass::Header => true,
            RowClass::UnderReorderedHeader => false,
            _ => self.classifier.is_footer(record, context, self.row_count),
        }
    }

    #[inline]
    fn add_row(&mut self, mut exclusion_reason: Option<ExclusionReason>) {
        let record = &mut self.lookahead[0];
        if !record.merged_columns.is_empty()
            && exclusion_reason.is_none()
            && let Err(reason) = record.fill_merged_columns(&self.is_unnamed)
        {
            exclusion_reason = Some(ExclusionReason::Failed { reason });
        }
        let get_empty_kind = |is_unnamed: bool| if is_unnamed { ValueKind::Null } else { ValueKind::Text };
        for (value, &is_unnamed) in record.iter_values().zip(&self.is_unnamed) {
            let text = if self.should_trim { trim_whitespace(value.text) } else { value.text };
            self.batch.push(if text.is_empty() { get_empty_kind(is_unnamed) } else { value.kind }, text);
        }
        self.is_unnamed
            .iter()
            .skip(record.get_width())
            .for_each(|&is_unnamed| self.batch.push(get_empty_kind(is_unnamed), ""));
        self.batch.end_row(build_row_id(self.file_id, self.row_count), record.number);
        if let Some(exclusion_reason) = exclusion_reason {
            self.batch.exclude_row(self.batch.len() - 1, exclusion_reason);
        }
        (self.row_count, self.boundary) = (self.row_count + 1, self.previous_boundary);
    }

    /// Returns the reason not to send `record`. The row can be replayed unless its values cannot be matched to columns.
    #[inline]
    fn find_exclusion_reason(&self, record: &Record, class: RowClass, is_in_footer: bool) -> Option<ExclusionReason> {
        let width = self.is_unnamed.len();
        let is_comment = self.comment_prefix.as_ref().is_some_and(|prefix| record.get_raw_text().starts_with(prefix));
        let is_valid = class == RowClass::Data && record.get_width() == width && record.warning.is_none();
        match () {
            _ if is_comment => Some(ExclusionReason::Filtered),
            _ if is_valid && !is_in_footer => None,
            _ => self.diagnose_record(record, class, is_in_footer),
        }
    }

    fn diagnose_record(&self, record: &Record, class: RowClass, is_in_footer: bool) -> Option<ExclusionReason> {
        let (width, field_count) = (self.is_unnamed.len(), record.get_width());
        let describe_size = |value_count: usize| {
            format!(
                "the row has {} for {}",
                format_count(value_count as u64, "value"),
                format_count(width as u64, "column")
            )
        };
        let exclude_as_malformed =
            |reason| Some(ExclusionReason::Malformed { reason, raw_text: record.get_raw_text().into_owned() });
        if let Some(parse_error) = &record.parse_error {
            return exclude_as_malformed(parse_error.clone());
        }
        // A replay would send the missing values as empty values, which would erase data at the target.
        if field_count < self.min_width.min(width) {
            let size = describe_size(field_count);
            return exclude_as_malformed(format!("{size}; give every mapped column a value, even an empty one"));
        }
        let extent = if field_count > width { record.get_extent() } else { 0 };
        let is_within_header =
            field_count <= self.header_width && self.classifier.get_field_count() == Some(self.header_width);
        let is_short = field_count < width;
        let reason = match class {
            RowClass::Note => {
                format!("the row looks like a note or a comment; {NOT_DATA_FIX}, or `commentPrefix` for comments")
            }
            RowClass::Total => format!("the row looks like a total; {NOT_DATA_FIX}"),
            RowClass::Divider => format!("the row is a line of dashes or other symbols; {NOT_DATA_FIX}"),
            RowClass::Header => "the row repeats the header".to_owned(),
            RowClass::ReorderedHeader => "the row repeats the header, with its columns in another order".to_owned(),
            RowClass::UnderReorderedHeader
                if extent <= width && record.merged_columns.is_empty() && !(is_short && self.min_width > 0) =>
            {
                "the row follows a header with another column order; a replay sends its values under that header's names"
                    .to_owned()
            }
            RowClass::UnderReorderedHeader => {
                return exclude_as_malformed(
                    "the row follows a header with another column order; move it to its own file".into(),
                );
            }
            RowClass::OtherTable => {
                "the row looks like part of a second table, with another header; replay it if it is data".to_owned()
            }
            _ if extent > width && R::CAN_SHIFT && !is_within_header => {
                let size = describe_size(extent);
                return exclude_as_malformed(format!("{size}; quote any value that contains the separator"));
            }
            _ if extent > width && self.sends_all_columns => {
                format!("{}; give column {} a name in the header", describe_size(extent), extent - 1)
            }
            _ if let Some(warning) = record.warning => warning.to_owned(),
            _ if is_short && record.end_boundary.is_mid_line => {
                format!("{} and no line end, so the file may be truncated", describe_size(field_count))
            }
            _ if is_short && record.is_possible_fragment => {
                format!("{} and follows a stray quote, so it may be a fragment of that row", describe_size(field_count))
            }
            RowClass::Shifted => format!(
                "{}, and they look shifted; quote values that contain the separator, and delimit each empty value",
                describe_size(field_count)
            ),
            RowClass::Data if is_in_footer => format!(
                "`skipFooter = {}` would skip the row, but it looks like data, so the footer may be absent; replay it if it is data",
                self.footer_row_count
            ),
            RowClass::Data => return None,
        };
        Some(ExclusionReason::Failed { reason })
    }
}

const NOT_DATA_FIX: &str = "replay it if it is data, or else set `skipFooter = 1` for a last row";
