//! Stores rows in batches, and gives access to one row of a batch.

use std::num::NonZeroU64;
use std::ops::Range;
use std::sync::Arc;

use super::metadata::{ExclusionReason, Numbering, Origin, RowId, RowLabel, RowMetadata};
use super::schema::Schema;
use super::value::{Value, ValueKind};
use crate::diagnostics::{Result, text};

#[derive(Clone, Copy, Debug)]
struct Cell {
    end: u32,
    kind: ValueKind,
}

/// The transformation history of a batch, which lets a replay apply the steps to a dead letter again.
#[derive(Clone, Debug, Default)]
pub struct Lineage {
    /// The 1-based number of the split that produced the rows, or 0 for source rows.
    pub split_number: usize,
    /// The same rows as the source or that split produced them. `None` until a step changes them.
    pub original_batch: Option<Box<Batch>>,
    /// By row index. It ends at the last row that has metadata, so it is empty for most sources.
    pub metadata: Vec<RowMetadata>,
}

/// Rows with one schema and one origin. A row is built by pushing its values and then calling `end_row`.
#[derive(Clone, Debug)]
pub struct Batch {
    pub schema: Arc<Schema>,
    pub origin: Arc<Origin>,
    pub lineage: Lineage,
    text: String,
    cells: Vec<Cell>,
    labels: Vec<RowLabel>,
    /// Sorted by row, and nearly always empty.
    exclusions: Vec<(usize, ExclusionReason)>,
}

impl Batch {
    const MAX_ROWS: usize = 1000;
    const MAX_BYTES: usize = 256 * 1024;

    /// Creates an empty batch without allocating.
    pub fn new(schema: Arc<Schema>, origin: Arc<Origin>) -> Self {
        let (lineage, text, cells, labels, exclusions) = Default::default();
        Self { schema, origin, lineage, text, cells, labels, exclusions }
    }

    /// Returns the rows, and leaves an empty batch with capacity for the same number of rows.
    pub fn take_rows(&mut self) -> Self {
        std::mem::replace(self, self.allocate_next_batch(self.schema.clone()))
    }

    /// Returns an empty batch with capacity for the same number of rows, and for one eighth more text.
    pub fn allocate_next_batch(&self, schema: Arc<Schema>) -> Self {
        let mut next_batch = Self::new(schema, self.origin.clone());
        next_batch.text.reserve((self.text.len() + self.text.len() / 8).min(Self::MAX_BYTES));
        next_batch.cells.reserve(self.len() * next_batch.schema.columns.len());
        next_batch.labels.reserve(self.len());
        next_batch
    }

    /// Adds the next value of the row being built.
    #[inline]
    pub fn push(&mut self, kind: ValueKind, text: &str) {
        self.text.push_str(text);
        self.close_cell(kind);
    }

    /// Adds every value of another batch's row.
    #[inline]
    pub fn push_row_values(&mut self, row: Row) {
        self.push_column_range(row, 0..row.get_schema().columns.len());
    }

    /// Adds the values in `columns` of another batch's row, in one copy.
    #[inline]
    pub fn push_column_range(&mut self, row: Row, columns: Range<usize>) {
        let first_cell_index = row.index * row.get_schema().columns.len() + columns.start;
        let start = row.batch.get_cell_start(first_cell_index);
        let cells = &row.batch.cells[first_cell_index..first_cell_index + columns.len()];
        let old_end = cells.last().map_or(start, |cell| cell.end);
        self.text.push_str(&row.batch.text[start as usize..old_end as usize]);
        let new_end = self.get_text_end();
        self.cells.extend(cells.iter().map(|cell| Cell { end: new_end - (old_end - cell.end), ..*cell }));
    }

    #[inline(always)]
    fn get_cell_start(&self, cell: usize) -> u32 {
        cell.checked_sub(1).map_or(0, |previous_index| self.cells[previous_index].end)
    }

    #[inline]
    fn get_text_end(&self) -> u32 {
        u32::try_from(self.text.len()).expect("sources limit a row to far less than 4 GB")
    }

    /// Adds the next value by letting `write` append its text to the shared buffer.
    #[inline]
    pub fn push_formatted_value(&mut self, kind: ValueKind, write: impl FnOnce(&mut String)) {
        write(&mut self.text);
        self.close_cell(kind);
    }

    #[inline]
    fn close_cell(&mut self, kind: ValueKind) {
        self.cells.push(Cell { end: self.get_text_end(), kind });
    }

    /// Ends the row being built. Values not pushed are NULL, and any beyond the schema's column count are dropped.
    #[inline]
    pub fn end_row(&mut self, id: RowId, number: u64) {
        self.labels.push(RowLabel { id, number });
        let cell_count = self.labels.len() * self.schema.columns.len();
        if self.cells.len() != cell_count {
            self.truncate_cells(cell_count);
            self.cells
                .resize(cell_count, Cell { end: self.cells.last().map_or(0, |cell| cell.end), kind: ValueKind::Null });
        }
    }

    /// Sets the id of the last row, for a source that derives the id from the row's values.
    pub fn set_last_id(&mut self, id: RowId) {
        if let Some(label) = self.labels.last_mut() {
            label.id = id;
        }
    }

    /// Sets the metadata of the row `index`. Default `metadata` is ignored, so that it needs no memory.
    #[inline]
    pub fn set_metadata(&mut self, index: usize, metadata: RowMetadata) {
        if metadata != RowMetadata::default() {
            let all_metadata = &mut self.lineage.metadata;
            all_metadata.resize(all_metadata.len().max(index + 1), RowMetadata::default());
            all_metadata[index] = metadata;
        }
    }

    /// Adds `offset` to the id of every row, wrapping on overflow.
    pub fn offset_ids(&mut self, offset: RowId) {
        self.labels.iter_mut().for_each(|label| label.id = label.id.wrapping_add(offset));
    }

    /// Keeps the first `row_count` rows, and drops any row being built.
    pub fn truncate_rows(&mut self, row_count: usize) {
        self.labels.truncate(row_count);
        self.lineage.metadata.truncate(row_count);
        self.truncate_cells(self.labels.len() * self.schema.columns.len());
        self.exclusions.truncate(self.exclusions.partition_point(|(row, _)| *row < row_count));
    }

    fn truncate_cells(&mut self, cell_count: usize) {
        self.cells.truncate(cell_count);
        self.text.truncate(self.cells.last().map_or(0, |cell| cell.end as usize));
    }

    /// Has no effect if the row with index `row` is already excluded.
    pub fn exclude_row(&mut self, row: usize, reason: ExclusionReason) {
        if let Err(index) = self.exclusions.binary_search_by_key(&row, |(excluded_row, _)| *excluded_row) {
            self.exclusions.insert(index, (row, reason));
        }
    }

    /// Counts the completed rows, including excluded rows.
    pub fn len(&self) -> usize {
        self.labels.len()
    }

    /// A row that is still being built does not count.
    pub fn is_empty(&self) -> bool {
        self.labels.is_empty()
    }

    /// True if the batch has reached `MAX_ROWS` or `MAX_BYTES`, and should be sent.
    #[inline]
    pub fn is_full(&self) -> bool {
        self.len() >= Self::MAX_ROWS || self.get_byte_count() >= Self::MAX_BYTES
    }

    /// Returns the memory usage of the rows, including the original batch.
    #[inline]
    pub fn get_byte_count(&self) -> usize {
        let get_raw_length = |(_, reason): &(usize, ExclusionReason)| {
            if let ExclusionReason::Malformed { raw_text, .. } = reason { raw_text.len() } else { 0 }
        };
        let raw_text_bytes: usize = self.exclusions.iter().map(get_raw_length).sum();
        let original_bytes = self.lineage.original_batch.as_deref().map_or(0, Self::get_byte_count);
        self.text.len() + size_of_val(&self.cells[..]) + size_of_val(&self.labels[..]) + raw_text_bytes + original_bytes
    }

    /// `index` is not checked here. If it is out of range, accessing the row panics.
    #[inline]
    pub fn get_row(&self, index: usize) -> Row<'_> {
        Row { batch: self, index }
    }

    /// Yields the rows in order, including excluded rows.
    pub fn iter_rows(&self) -> impl Iterator<Item = Row<'_>> {
        (0..self.len()).map(|index| self.get_row(index))
    }
}

/// A borrowed view of one row of a batch.
#[derive(Clone, Copy)]
pub struct Row<'a> {
    batch: &'a Batch,
    index: usize,
}

impl<'a> Row<'a> {
    /// Returns the value at index `column`, even if its kind is `ValueKind::Error`; see `read_value`.
    #[inline(always)]
    pub fn get(&self, column: usize) -> Value<'a> {
        let batch = self.batch;
        let cell_index = self.index * batch.schema.columns.len() + column;
        let Cell { end, kind } = batch.cells[cell_index];
        Value { kind, text: &batch.text[batch.get_cell_start(cell_index) as usize..end as usize] }
    }

    /// Returns a value for use in the output. For an unreadable value, the error is the dead letter reason.
    #[inline(always)]
    pub fn read_value(&self, column: usize) -> Result<Value<'a>, String> {
        match self.get(column) {
            Value { kind: ValueKind::Error, text } => Err(self.format_read_error(column, text)),
            value => Ok(value),
        }
    }

    #[cold]
    fn format_read_error(&self, column: usize, reason: &str) -> String {
        format!("the column \"{}\" cannot be read: {reason}", self.get_schema().columns[column].name)
    }

    /// Yields one value per column, in schema order.
    pub fn iter_values(&self) -> impl Iterator<Item = Value<'a>> + use<'a> {
        let row = *self;
        (0..self.get_schema().columns.len()).map(move |column| row.get(column))
    }

    /// Returns the schema that all rows of the batch share.
    pub fn get_schema(&self) -> &'a Schema {
        &self.batch.schema
    }

    /// Returns the file or table that all rows of the batch share.
    pub fn get_origin(&self) -> &'a Origin {
        &self.batch.origin
    }

    /// The id is stable across restarts; see `RowId`.
    #[inline]
    pub fn get_id(&self) -> RowId {
        self.batch.labels[self.index].id
    }

    /// Returns the default metadata if the source set none.
    #[inline]
    pub fn get_metadata(&self) -> RowMetadata {
        self.batch.lineage.metadata.get(self.index).copied().unwrap_or_default()
    }

    /// Returns the 1-based number of the row in its file, or `None` for a row of another source.
    pub fn get_file_row_number(&self) -> Option<NonZeroU64> {
        match self.get_origin().numbering {
            // The low half of a file row's id is its index.
            Numbering::Counted(_) => NonZeroU64::MIN.checked_add(self.get_id() as u64),
            _ => self.get_metadata().file_row_number,
        }
    }

    /// Returns the row's line number or position in its origin.
    pub fn get_number(&self) -> u64 {
        self.batch.labels[self.index].number
    }

    /// Returns `None` for a row that is to be mapped and sent.
    #[inline]
    pub fn get_exclusion_reason(&self) -> Option<&'a ExclusionReason> {
        let exclusions = &self.batch.exclusions;
        exclusions.binary_search_by_key(&self.index, |(row, _)| *row).ok().map(|index| &exclusions[index].1)
    }

    /// Returns the row before any step changed it, and the number of the split that produced it, or 0.
    pub fn get_original_row(&self) -> (Row<'a>, usize) {
        let Lineage { split_number, original_batch, .. } = &self.batch.lineage;
        (original_batch.as_ref().map_or(*self, |original_batch| original_batch.get_row(self.index)), *split_number)
    }

    /// Returns a location such as `users.csv line 12` or `orders id = 7`.
    pub fn format_location(&self) -> String {
        let (original_row, _) = self.get_original_row();
        let origin = self.get_origin();
        match &origin.numbering {
            Numbering::Counted(unit) => format!("{} {unit} {}", origin.name, self.get_number()),
            Numbering::Unkeyed => format!("{} row {}", origin.name, self.get_number()),
            Numbering::Listed(locations) => locations[self.get_number() as usize].clone(),
            Numbering::Keyed(columns) => {
                let format_key_column = |&column: &usize| {
                    format!(
                        "{} = {}",
                        original_row.get_schema().columns[column].name,
                        text::truncate_text(original_row.get(column).text, 80)
                    )
                };
                format!("{} {}", origin.name, columns.iter().map(format_key_column).collect::<Vec<_>>().join(", "))
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::row::schema::Column;

    #[test]
    fn end_row_pads_short_rows_with_null_and_truncates_long_rows() {
        let origin = Origin { name: "a.csv".into(), numbering: Numbering::Counted("line".into()) };
        let mut batch = Batch::new(Arc::new(Schema::from_names(["a", "b"])), Arc::new(origin));
        for (number, cells) in [&["1"][..], &["2", "3", "4"], &["5", "6"]].into_iter().enumerate() {
            cells.iter().for_each(|cell| batch.push(ValueKind::Text, cell));
            batch.end_row(0, number as u64);
        }
        let rows: Vec<Vec<&str>> =
            batch.iter_rows().map(|row| row.iter_values().map(|value| value.text).collect()).collect();
        assert_eq!(rows, [["1", ""], ["2", "3"], ["5", "6"]]);
        assert_eq!(batch.get_row(0).get(1), Value::NULL);
    }

    #[test]
    fn push_column_range_copies_any_range_of_values() {
        let origin = Origin { name: "a.csv".into(), numbering: Numbering::Counted("line".into()) };
        let mut input = Batch::new(Arc::new(Schema::from_names(["a", "b", "c"])), Arc::new(origin));
        for row in [["1", "", "é3"], ["", "five", "6"]] {
            row.iter()
                .for_each(|text| input.push(if text.is_empty() { ValueKind::Null } else { ValueKind::Text }, text));
            input.end_row(0, 0);
        }
        let mut output = input.allocate_next_batch(input.schema.clone());
        for (row, split_index) in input.iter_rows().flat_map(|row| (0..=3).map(move |split_index| (row, split_index))) {
            [split_index..3, 0..split_index].into_iter().for_each(|columns| output.push_column_range(row, columns));
            output.end_row(0, 0);
            assert!(
                output
                    .get_row(output.len() - 1)
                    .iter_values()
                    .eq(row.iter_values().skip(split_index).chain(row.iter_values().take(split_index)))
            );
        }
    }

    #[test]
    fn column_names_match_case_insensitively_and_by_table_prefix() {
        let column = |table: &str, name: &str| Column { name: name.into(), table: Some(table.into()) };
        let schema = Schema::new(vec![column("users", "id"), column("orders", "id"), Column::from_name(" İSİM ")]);
        assert_eq!(schema.find_column("Orders_ID"), Ok(1));
        assert_eq!(schema.find_column("isim"), Ok(2));
        assert!(schema.find_column("id").unwrap_err().message.contains("users_id (index 0) and orders_id (index 1)"));
    }
}
