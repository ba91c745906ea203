//! Implements `Reader` for the records of a JSON or XML document.

use std::sync::Arc;

use super::buffer::{BufferedRow, RowBuffer};
use super::columns::ColumnSet;
use crate::codecs::input::{Reader, build_row_id};
use crate::codecs::position::{Boundary, Position};
use crate::codecs::text::TextFile;
use crate::contracts::TransformChain;
use crate::diagnostics::{Error, Result, text};
use crate::row::{Batch, ExclusionReason, Origin, Schema, fold_name};

/// The columns of at least this many records are in the first schema.
const MIN_SAMPLE_RECORDS: u64 = 100;

/// The result of parsing one record.
pub enum ParsedRecord {
    NonBlank,
    /// The record has no value, so it is not a row.
    Blank,
    Malformed {
        line: u64,
        reason: String,
        raw: String,
    },
}

/// A format-specific source of records for `DocumentReader`.
pub trait RecordParser {
    /// The error of a cell whose field occurs several times in one record.
    const DUPLICATE_REASON: &str;

    /// Adds the next record's values to `buffer`, or returns `None` at the end of the file.
    fn parse_record(&mut self, columns: &mut ColumnSet, buffer: &mut RowBuffer) -> Result<Option<ParsedRecord>>;

    /// Returns the end of the last record. With the default, reading resumes by parsing the file from its start.
    fn get_boundary(&self) -> Boundary {
        Boundary::default()
    }

    /// Returns the line of the last record, or `None` if messages identify rows by their ordinal number.
    fn get_line(&self) -> Option<u64> {
        None
    }
}

/// Splits the path of a nested field into folded segments: `address.city`, `items[0].sku`, `items.0.sku` or the
/// pointer `/address/city`. Returns `None` for a plain name.
pub fn parse_field_path(name: &str) -> Option<Vec<String>> {
    let segments: Vec<String> = match name.trim().strip_prefix('/') {
        Some(pointer) => pointer.split('/').map(|segment| segment.replace("~1", "/").replace("~0", "~")).collect(),
        None if name.contains(['.', '[']) => name.replace(']', "").split(['.', '[']).map(String::from).collect(),
        None => return None,
    };
    Some(segments.iter().map(|segment| fold_name(segment)).collect())
}

/// Returns the error for a file in which each of `paths` could contain the rows. `paths` must not be empty.
pub fn create_ambiguity_error(paths: &[String]) -> Error {
    let quoted_paths: Vec<String> = paths.iter().map(|path| format!("\"{path}\"")).collect();
    Error::new(
        format!("the rows could be at any of {}", text::truncate_text(&quoted_paths.join(", "), 1000)),
        format!(
            "set `recordPath` to one of these, as in `recordPath = {}`",
            text::truncate_text(&quoted_paths[0], 200)
        ),
    )
}

/// The columns of a file's first records.
pub struct Sample {
    pub columns: ColumnSet,
    /// Does not count blank and malformed records.
    pub record_count: u64,
    /// The line and the reason of the first malformed record.
    pub first_error: Option<(u64, String)>,
    buffer: RowBuffer,
    parsed_count: u64,
    is_complete: bool,
}

impl Sample {
    /// Creates an empty sample for the columns that `chain` requires.
    pub fn new(chain: &TransformChain) -> Self {
        let (columns, buffer) = (ColumnSet::new(&chain.get_required_columns()), RowBuffer::default());
        Self { columns, record_count: 0, first_error: None, buffer, parsed_count: 0, is_complete: false }
    }

    /// Reads until every mapped column has been found, because any record may omit a column.
    pub fn from_parser(mut parser: impl RecordParser, chain: &TransformChain) -> Result<Self> {
        let mut sample = Self::new(chain);
        while sample.add_record(chain, |columns, buffer| parser.parse_record(columns, buffer))? {}
        Ok(sample)
    }

    /// Calls `parse` unless the sample is complete, and returns whether it yielded a record.
    pub fn add_record(
        &mut self,
        chain: &TransformChain,
        parse: impl FnOnce(&mut ColumnSet, &mut RowBuffer) -> Result<Option<ParsedRecord>>,
    ) -> Result<bool> {
        if self.is_complete {
            return Ok(false);
        }
        match parse(&mut self.columns, &mut self.buffer)? {
            None => return Ok(false),
            Some(ParsedRecord::NonBlank) => self.record_count += 1,
            Some(ParsedRecord::Blank) => {}
            Some(ParsedRecord::Malformed { line, reason, .. }) => _ = self.first_error.get_or_insert((line, reason)),
        }
        self.columns.check_limit()?;
        self.buffer.discard_row();
        self.parsed_count += 1;
        let is_check_due = self.parsed_count.is_multiple_of(MIN_SAMPLE_RECORDS)
            && (self.parsed_count / MIN_SAMPLE_RECORDS).is_power_of_two();
        self.is_complete = is_check_due && self.record_count > 0 && self.check_columns(chain).is_ok();
        Ok(true)
    }

    /// Fails if the sample has records and they lack a column that `chain` requires.
    pub fn check_columns(&self, chain: &TransformChain) -> Result<()> {
        if self.record_count > 0 {
            chain.validate_schema(&self.columns.build_schema(0..self.columns.len()))?;
        }
        Ok(())
    }
}

/// Groups the records of a `RecordParser` into batches. The schema can change between batches.
pub struct DocumentReader<P> {
    parser: P,
    text: TextFile,
    chain: Arc<TransformChain>,
    file_id: u64,
    columns: ColumnSet,
    buffer: RowBuffer,
    /// Empty, with the schema of the last batch.
    batch: Batch,
    batch_columns: Option<Vec<usize>>,
    /// The number of rows parsed from the start of the file. Rows before `position` are discarded.
    parsed_row_count: u64,
    position: Position,
    /// Returned after all rows that precede the error.
    deferred_error: Option<Error>,
}

impl<P: RecordParser> DocumentReader<P> {
    /// `parser` must be positioned at `position.boundary`.
    pub fn new(
        parser: P,
        text: TextFile,
        sample: Sample,
        chain: Arc<TransformChain>,
        origin: Origin,
        file_id: u64,
        position: Position,
    ) -> Self {
        let mut columns = sample.columns;
        columns.finish_sampling();
        Self {
            parser,
            text,
            chain,
            file_id,
            columns,
            buffer: RowBuffer::default(),
            batch: Batch::new(Arc::new(Schema::default()), Arc::new(origin)),
            batch_columns: None,
            parsed_row_count: if position.boundary.offset == 0 { 0 } else { position.row_count },
            position,
            deferred_error: None,
        }
    }

    fn fill_buffer(&mut self) -> Result<()> {
        while !self.buffer.is_full()
            && let Some(record) = self.parser.parse_record(&mut self.columns, &mut self.buffer)?
        {
            self.columns.check_limit()?;
            let exclusion_reason = match record {
                ParsedRecord::NonBlank => None,
                ParsedRecord::Malformed { reason, raw, .. } => {
                    Some(ExclusionReason::Malformed { reason, raw_text: raw })
                }
                ParsedRecord::Blank => {
                    self.buffer.discard_row();
                    continue;
                }
            };
            let index = self.parsed_row_count;
            self.parsed_row_count += 1;
            if index < self.position.row_count {
                self.buffer.discard_row();
                continue;
            }
            self.buffer.finish_row(BufferedRow {
                id: build_row_id(self.file_id, index),
                number: self.parser.get_line().unwrap_or(index + 1),
                exclusion_reason,
                boundary: self.parser.get_boundary(),
                column_count: self.columns.len(),
            });
        }
        Ok(())
    }
}

impl<P: RecordParser> Reader for DocumentReader<P> {
    fn read_batch(&mut self) -> Result<Option<Batch>> {
        if self.buffer.is_empty() && self.deferred_error.is_none() {
            self.deferred_error = self.fill_buffer().err();
        }
        if self.buffer.is_empty() {
            return self.deferred_error.clone().map_or(Ok(None), Err);
        }
        let (row_count, columns) = self.buffer.plan_batch(&self.columns);
        if self.batch_columns.as_ref() != Some(&columns) {
            let schema = self.columns.build_schema(columns.iter().copied());
            self.chain.validate_schema(&schema)?;
            self.batch = Batch::new(Arc::new(schema), self.batch.origin.clone());
        }
        self.position.boundary = self.buffer.drain_rows_into(&mut self.batch, row_count, &columns, P::DUPLICATE_REASON);
        self.position.row_count += row_count as u64;
        self.batch_columns = Some(columns);
        Ok(Some(self.batch.take_rows()))
    }

    fn get_position(&self) -> Position {
        self.position.clone()
    }

    fn get_progress(&self) -> f64 {
        self.text.get_progress()
    }
}
