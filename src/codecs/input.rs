//! The input and the interface of a file reader.

use std::fs::File;

use super::position::Position;
use crate::diagnostics::Result;
use crate::row::{Batch, RowId};

/// A file to decode, and the position at which to start.
pub struct Input {
    /// Open for reading. It may be a downloaded copy. While it is read, it can be appended to but not modified.
    pub file: File,
    /// Only this many bytes are read, so that a row that is being appended is not truncated.
    pub length: u64,
    /// Determines the format, and identifies the file in the origin of its rows.
    pub name: String,
    /// The upper 64 bits of each row id. The lower 64 bits are the row's index in the file.
    pub id: u64,
    pub start_position: Position,
    /// A private directory for temporary files.
    pub temp_directory: std::path::PathBuf,
}

/// Reads the rows of one file. An error that is not transient rejects the file. Errors omit the file name.
pub trait Reader {
    /// Returns the next rows, whose schema the transform chain has accepted, or `None` at the end of the file.
    fn read_batch(&mut self) -> Result<Option<Batch>>;

    /// Returns the position after the last row returned.
    fn get_position(&self) -> Position;

    /// Returns the fraction of the file that has been read, from 0 to 1.
    fn get_progress(&self) -> f64;

    /// Returns the cells of the header line. Empty for formats to which rows cannot be appended.
    fn get_header(&self) -> &[String] {
        &[]
    }
}

/// Combines `file_id` (upper 64 bits) and the zero-based `row_index` (lower 64 bits).
#[inline]
pub fn build_row_id(file_id: u64, row_index: u64) -> RowId {
    RowId::from(file_id) << 64 | RowId::from(row_index)
}
