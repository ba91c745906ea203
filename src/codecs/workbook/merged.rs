//! Fills merged cells. A workbook stores the value only in the first cell of a merged range.

use std::collections::BTreeMap;

use calamine::Dimensions;

use crate::codecs::limits;
use crate::codecs::record::Record;
use crate::row::ValueKind;

/// Tracks the merged ranges of a sheet while its rows are read in ascending order.
#[derive(Default)]
pub struct MergedCells<'a> {
    /// The ranges that start below the last row, sorted by their first row.
    pending_ranges: &'a [Dimensions],
    /// The ranges that cover the last row and have a value, by their first column.
    active_ranges: BTreeMap<u32, (Dimensions, ValueKind, String)>,
}

impl<'a> MergedCells<'a> {
    /// `sorted_ranges` must be sorted by first row.
    pub fn new(sorted_ranges: &'a [Dimensions]) -> Self {
        Self { pending_ranges: sorted_ranges, active_ranges: BTreeMap::new() }
    }

    /// Copies each range's value down into `record`, and records the columns that the range spans. A row without a
    /// value of its own stays blank, so a record that is merged over two rows is one row.
    #[inline]
    pub fn fill_record(&mut self, row: u32, record: &mut Record) {
        if self.pending_ranges.is_empty() && self.active_ranges.is_empty() || record.is_blank() {
            return;
        }
        self.active_ranges.retain(|_, (range, ..)| range.end.0 >= row);
        let started_ranges =
            self.pending_ranges.split_off(..self.pending_ranges.partition_point(|range| range.start.0 <= row));
        for range in started_ranges.unwrap_or_default().iter().filter(|range| range.start.0 == row) {
            if let Some(value) = record.iter_values().nth(range.start.1 as usize).filter(|value| !value.text.is_empty())
            {
                self.active_ranges.insert(range.start.1, (*range, value.kind, value.text.to_owned()));
            }
        }
        for (&column, (range, kind, text)) in &self.active_ranges {
            // The caller rejects a record that exceeds `MAX_RECORD_BYTES`.
            if record.get_cell(column as usize).is_none_or(str::is_empty)
                && record.get_byte_size() <= limits::MAX_RECORD_BYTES
            {
                record.set_cell(column as usize, *kind, text);
            }
            if range.end.1 > column {
                record.merged_columns.push(column as usize..range.end.1 as usize + 1);
            }
        }
    }
}
