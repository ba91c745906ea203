//! Transfers result rows from the blocking thread that runs SQLite, in chunks, to avoid a wake-up for each row.

use std::fmt::Write;

use rusqlite::types::ValueRef;
use tokio::sync::mpsc;

use crate::diagnostics::Result;
use crate::sources::sql::dialect::contract::RowSink;
use crate::sources::sql::value::RawValue;

const CHUNK_BYTES: usize = 64 * 1024;
const PROGRESS_HANDLER_INSTRUCTIONS: i32 = 1000;

enum Cell {
    Null,
    Integer(i64),
    Real(f64),
    /// `Text` and `Blob` contain the length of their value in `RowChunk::bytes`.
    Text(usize),
    Blob(usize),
    EndOfRow,
}

/// Complete rows, with the bytes of their text and blob values concatenated.
pub struct RowChunk {
    cells: Vec<Cell>,
    bytes: Vec<u8>,
}

impl RowChunk {
    fn with_same_capacity(other: &Self) -> Self {
        Self { cells: Vec::with_capacity(other.cells.len()), bytes: Vec::with_capacity(other.bytes.len()) }
    }

    fn is_full(&self) -> bool {
        self.bytes.len() + size_of_val(&self.cells[..]) >= CHUNK_BYTES
    }

    fn push_row(&mut self, row: &rusqlite::Row) {
        for index in 0..row.as_ref().column_count() {
            let mut append_bytes = |bytes: &[u8]| {
                self.bytes.extend_from_slice(bytes);
                bytes.len()
            };
            self.cells.push(match row.get_ref_unwrap(index) {
                ValueRef::Null => Cell::Null,
                ValueRef::Integer(number) => Cell::Integer(number),
                ValueRef::Real(number) => Cell::Real(number),
                ValueRef::Text(bytes) => Cell::Text(append_bytes(bytes)),
                ValueRef::Blob(bytes) => Cell::Blob(append_bytes(bytes)),
            });
        }
        self.cells.push(Cell::EndOfRow);
    }

    /// Passes each row to `sink`, and stops at its first error.
    pub fn write_rows(&self, sink: &mut dyn RowSink) -> Result<()> {
        let (mut remainder, mut digits) = (&self.bytes[..], String::new());
        let mut take_bytes = |length| remainder.split_off(..length).expect("`bytes` contains the value of each cell");
        for cell in &self.cells {
            match *cell {
                Cell::Null => sink.push_cell(RawValue::Null),
                Cell::Integer(number) => sink.push_cell(RawValue::Number(itoa::Buffer::new().format(number))),
                Cell::Real(number) => {
                    digits.clear();
                    write!(digits, "{number}").expect("writing to memory cannot fail");
                    sink.push_cell(RawValue::Number(&digits));
                }
                Cell::Text(length) => sink.push_cell(RawValue::Text(take_bytes(length))),
                Cell::Blob(length) => sink.push_cell(RawValue::Binary(take_bytes(length))),
                Cell::EndOfRow => sink.end_row()?,
            }
        }
        Ok(())
    }
}

/// Runs `sql` and sends its rows to `output`. The query is interrupted when the receiver is dropped, because an
/// abandoned query would block writers until it ended.
pub fn read_rows(
    database: &mut rusqlite::Connection,
    sql: &str,
    output: mpsc::Sender<RowChunk>,
) -> rusqlite::Result<()> {
    let weak_output = output.downgrade();
    let is_abandoned = move || weak_output.upgrade().is_some_and(|output| output.is_closed());
    database.progress_handler(PROGRESS_HANDLER_INSTRUCTIONS, Some(is_abandoned))?;
    let mut statement = database.prepare(sql)?;
    let mut rows = statement.raw_query();
    let mut chunk = RowChunk { cells: Vec::new(), bytes: Vec::new() };
    while let Some(row) = rows.next()? {
        chunk.push_row(row);
        if chunk.is_full() {
            let next_chunk = RowChunk::with_same_capacity(&chunk);
            if output.blocking_send(std::mem::replace(&mut chunk, next_chunk)).is_err() {
                return Ok(());
            }
        }
    }
    _ = output.blocking_send(chunk);
    Ok(())
}
