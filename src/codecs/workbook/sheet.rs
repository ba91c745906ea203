//! Groups the cells of a sheet into records.

use calamine::{DataRef, Dimensions};
use rustc_hash::FxHashMap;

use super::errors;
use super::merged::MergedCells;
use super::number_format::{NumberFormat, NumberFormatMap};
use super::value::{self, Cell};
use crate::codecs::limits;
use crate::codecs::record::{Record, RecordReader};
use crate::diagnostics::{Error, Result};

/// The properties of a sheet that calamine's cells do not include.
#[derive(Default)]
pub struct SheetMetadata {
    pub number_formats: NumberFormatMap,
    pub merged_ranges: Vec<Dimensions>,
    /// The digits of the integers in an ods sheet that a float cannot represent, keyed by row and column.
    pub digits: FxHashMap<(u32, u32), Box<str>>,
}

/// A record reader that yields one record per non-empty row.
pub struct Sheet<'a> {
    /// Yields cells in row-major order. It is not called again after it returns `None`.
    cell_reader: Box<dyn FnMut() -> Result<Option<Cell<'a>>> + 'a>,
    is_at_end: bool,
    /// The first cell of the next record.
    pending_cell: Option<Cell<'a>>,
    /// Rows before this zero-based index are skipped.
    pub first_row: u64,
    /// The row count that the sheet declares.
    pub height: u64,
    pub is_1904: bool,
    pub merged_cells: MergedCells<'a>,
}

impl<'a> Sheet<'a> {
    /// `last_row` is the declared zero-based index of the last row, and is used only to report progress.
    pub fn new(last_row: u32, cell_reader: impl FnMut() -> Result<Option<Cell<'a>>> + 'a) -> Self {
        Self {
            cell_reader: Box::new(cell_reader),
            is_at_end: false,
            pending_cell: None,
            first_row: 0,
            height: u64::from(last_row) + 1,
            is_1904: false,
            merged_cells: MergedCells::default(),
        }
    }

    #[inline]
    fn read_cell(&mut self) -> Result<Option<Cell<'a>>> {
        while !self.is_at_end {
            match (self.cell_reader)()? {
                Some(Cell { value: DataRef::Empty, number_format, .. })
                    if number_format != NumberFormat::Uncalculated => {}
                Some(cell) if u64::from(cell.row) < self.first_row => {}
                Some(cell) => return Ok(Some(cell)),
                None => self.is_at_end = true,
            }
        }
        Ok(None)
    }
}

impl RecordReader for Sheet<'_> {
    const CAN_SHIFT: bool = false;

    fn read_record(&mut self, record: &mut Record) -> Result<bool> {
        if self.pending_cell.is_none() {
            self.pending_cell = self.read_cell()?;
        }
        let Some(row) = self.pending_cell.as_ref().map(|cell| cell.row) else { return Ok(false) };
        record.reset_record(u64::from(row) + 1, "");
        while let Some(cell) = self.pending_cell.as_ref().filter(|cell| cell.row == row) {
            let column = cell.column as usize;
            if column >= limits::MAX_COLUMNS {
                return Err(limits::create_column_count_error(format_args!("row {}", record.number)));
            }
            if column < record.get_width() {
                return Err(errors::create_corruption_error(format_args!(
                    "the cells of row {} are out of order",
                    record.number
                )));
            }
            (record.get_width()..column).for_each(|_| record.push_cell(""));
            record.push_cell_with(|output| value::write_cell(cell, self.is_1904, output));
            check_size(record)?;
            self.pending_cell = self.read_cell()?;
        }
        self.merged_cells.fill_record(row, record);
        record.end_boundary.line_count = record.number;
        check_size(record).map(|()| true)
    }
}

#[inline]
fn check_size(record: &Record) -> Result<()> {
    if record.get_byte_size() <= limits::MAX_RECORD_BYTES {
        return Ok(());
    }
    Err(Error::new(
        format!("row {} is longer than the limit of {} MiB", record.number, limits::MAX_RECORD_MIB),
        "shorten its cells",
    ))
}
