//! Buffers parsed rows as (column, value) pairs until the columns of their batch are known.

use std::ops::Range;

use super::columns::ColumnSet;
use crate::codecs::position::Boundary;
use crate::row::{Batch, ExclusionReason, RowId, ValueKind};

const MAX_ROWS: usize = 1000;
const MAX_BYTES: usize = 256 * 1024;
/// A sparse batch ends when it has more cells than this for each value, plus `EXTRA_CELLS`. The cost of a row then
/// does not depend on how many keys the other rows have.
const MAX_CELLS_PER_VALUE: usize = 8;
const EXTRA_CELLS: usize = 4096;

struct BufferedValue {
    column: u32,
    kind: ValueKind,
    text: Range<usize>,
}

/// The metadata of a row whose values are in a `RowBuffer`.
pub struct BufferedRow {
    pub id: RowId,
    /// The line or item number shown in messages.
    pub number: u64,
    pub exclusion_reason: Option<ExclusionReason>,
    /// The end of the row in the file.
    pub boundary: Boundary,
    /// The number of known columns after this row was parsed.
    pub column_count: usize,
}

#[derive(Clone, Copy)]
enum CellSource {
    Absent,
    Value(usize),
    Duplicate,
}

/// Parsed rows that are not yet in a batch. Values are added to the current row until it is finished or discarded.
#[derive(Default)]
pub struct RowBuffer {
    text: String,
    values: Vec<BufferedValue>,
    /// Each row's metadata and its range in `values`.
    rows: Vec<(BufferedRow, Range<usize>)>,
    /// The rows before this index have been moved to batches.
    next_row_index: usize,
    malformed_bytes: usize,
}

impl RowBuffer {
    /// Adds a value to the current row. `write` appends its text and returns its kind.
    #[inline]
    pub fn push_value(&mut self, column: usize, write: impl FnOnce(&mut String) -> ValueKind) {
        let start = self.text.len();
        let kind = write(&mut self.text);
        self.values.push(BufferedValue { column: column as u32, kind, text: start..self.text.len() });
    }

    #[inline]
    fn get_row_start(&self) -> usize {
        self.rows.last().map_or(0, |(_, values)| values.end)
    }

    /// True if the current row has a value for `column`.
    pub fn has_value(&self, column: usize) -> bool {
        self.values[self.get_row_start()..].iter().any(|value| value.column as usize == column)
    }

    /// Removes the values added since the last `finish_row`.
    pub fn discard_row(&mut self) {
        self.values.truncate(self.get_row_start());
        self.text.truncate(self.values.last().map_or(0, |value| value.text.end));
    }

    /// Completes the current row. Later values belong to the next row.
    #[inline]
    pub fn finish_row(&mut self, metadata: BufferedRow) {
        if let Some(ExclusionReason::Malformed { raw_text: raw, .. }) = &metadata.exclusion_reason {
            self.malformed_bytes += raw.len();
        }
        self.rows.push((metadata, self.get_row_start()..self.values.len()));
    }

    /// True once the buffer reaches `MAX_ROWS` or approximately `MAX_BYTES`.
    #[inline]
    pub fn is_full(&self) -> bool {
        let byte_count = self.text.len() + self.malformed_bytes + size_of_val(&self.values[..]) / 4;
        self.rows.len() >= MAX_ROWS || byte_count >= MAX_BYTES
    }

    /// Ignores the values of an unfinished row.
    pub fn is_empty(&self) -> bool {
        self.rows.is_empty()
    }

    /// Returns the row count of the next batch, and its columns in schema order. The buffer must not be empty.
    pub fn plan_batch(&self, column_set: &ColumnSet) -> (usize, Vec<usize>) {
        let rows = &self.rows[self.next_row_index..];
        let (row_count, mut columns) = if column_set.is_sparse() {
            self.plan_sparse_batch(column_set)
        } else {
            let column_count = rows[0].0.column_count;
            (rows.partition_point(|(row, _)| row.column_count == column_count), (0..column_count).collect())
        };
        column_set.sort_columns(&mut columns);
        (row_count, columns)
    }

    fn plan_sparse_batch(&self, column_set: &ColumnSet) -> (usize, Vec<usize>) {
        let (mut columns, mut is_included) = (Vec::new(), vec![false; column_set.len()]);
        let mut is_new = |column: &usize| !std::mem::replace(&mut is_included[*column], true);
        columns.extend(column_set.get_mapped_columns().filter(&mut is_new));
        let (mut row_count, mut value_count) = (0, 0);
        for (_, values) in &self.rows[self.next_row_index..] {
            columns.extend(self.values[values.clone()].iter().map(|value| value.column as usize).filter(&mut is_new));
            (row_count, value_count) = (row_count + 1, value_count + values.len());
            if row_count * columns.len() > MAX_CELLS_PER_VALUE * value_count + EXTRA_CELLS {
                break;
            }
        }
        (row_count, columns)
    }

    /// Moves `row_count` rows to `batch`, whose schema has `columns`, and returns the boundary after the last one.
    /// A column with several values in one row gets an error cell with `duplicate_reason`.
    pub fn drain_rows_into(
        &mut self,
        batch: &mut Batch,
        row_count: usize,
        columns: &[usize],
        duplicate_reason: &str,
    ) -> Boundary {
        let mut index_by_column = vec![0; columns.iter().max().map_or(0, |column| column + 1)];
        columns.iter().enumerate().for_each(|(index, &column)| index_by_column[column] = index);
        let (mut sources, mut boundary) = (vec![CellSource::Absent; columns.len()], Boundary::default());
        for (row, values) in &mut self.rows[self.next_row_index..self.next_row_index + row_count] {
            for index in values.clone() {
                let source = &mut sources[index_by_column[self.values[index].column as usize]];
                *source =
                    if let CellSource::Absent = source { CellSource::Value(index) } else { CellSource::Duplicate };
            }
            for source in &mut sources {
                match std::mem::replace(source, CellSource::Absent) {
                    CellSource::Absent => batch.push(ValueKind::Null, ""),
                    CellSource::Value(index) => {
                        batch.push(self.values[index].kind, &self.text[self.values[index].text.clone()]);
                    }
                    CellSource::Duplicate => batch.push(ValueKind::Error, duplicate_reason),
                }
            }
            batch.end_row(row.id, row.number);
            if let Some(exclusion_reason) = row.exclusion_reason.take() {
                batch.exclude_row(batch.len() - 1, exclusion_reason);
            }
            boundary = row.boundary;
        }
        self.next_row_index += row_count;
        if self.next_row_index == self.rows.len() {
            self.text.clear();
            self.values.clear();
            self.rows.clear();
            (self.next_row_index, self.malformed_bytes) = (0, 0);
        }
        boundary
    }
}
