//! The byte layout of an output file: separators, quoting, the character set, and the column order.

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom, Write};

use bytes::Bytes;
use encoding_rs::{Encoding, UTF_8};

use crate::row::fold_name;

const MAX_HEADER_BYTES: u64 = 1 << 20;

/// The CSV dialect and the encoding of an output file.
#[derive(Clone, Copy, Debug)]
pub struct Layout {
    pub separator: u8,
    pub line_end: &'static [u8],
    /// UTF-8 or a single-byte encoding, so that the separator byte never occurs inside a multibyte character.
    pub charset: &'static Encoding,
}

impl Default for Layout {
    fn default() -> Self {
        Self { separator: b',', line_end: b"\n", charset: UTF_8 }
    }
}

/// The mapping from the columns of a row to the columns of a file's header.
#[derive(Debug, PartialEq)]
pub enum ColumnMapping {
    Identity,
    /// For each column of the file, the index of the corresponding column of the row, if there is one.
    Reordered(Vec<Option<usize>>),
}

impl ColumnMapping {
    /// Returns `None` if a column of `row_header` is missing from `file_header`.
    pub fn from_headers(row_header: &[String], file_header: &[String]) -> Option<Self> {
        if row_header == file_header {
            return Some(Self::Identity);
        }
        let mut unmatched_columns: std::collections::HashMap<_, _> =
            row_header.iter().map(|name| fold_name(name)).zip(0..).collect();
        let order: Vec<Option<usize>> =
            file_header.iter().map(|name| unmatched_columns.remove(&fold_name(name))).collect();
        (!row_header.is_empty() && order.iter().flatten().count() == row_header.len()).then_some(Self::Reordered(order))
    }
}

impl Layout {
    /// Appends `cell`, quoted if necessary, and a separator. `column_count` is the number of cells in the row.
    #[inline]
    pub fn write_cell(&self, buffer: &mut Vec<u8>, cell: &[u8], column_count: usize) {
        let is_special = |&byte: &u8| byte == self.separator || matches!(byte, b'"' | b'\n' | b'\r');
        // A single empty cell is quoted, since readers skip empty lines.
        if cell.iter().any(is_special) || (cell.is_empty() && column_count == 1) {
            buffer.push(b'"');
            for &byte in cell {
                buffer.extend_from_slice(if byte == b'"' { b"\"\"" } else { std::slice::from_ref(&byte) });
            }
            buffer.push(b'"');
        } else {
            buffer.extend_from_slice(cell);
        }
        buffer.push(self.separator);
    }

    fn write_line<Cell: AsRef<[u8]>>(&self, buffer: &mut Vec<u8>, cells: impl ExactSizeIterator<Item = Cell>) {
        let column_count = cells.len();
        cells.for_each(|cell| self.write_cell(buffer, cell.as_ref(), column_count));
        if buffer.pop().is_some() {
            buffer.extend_from_slice(self.line_end);
        }
    }

    /// Returns the header line with its terminator, or no bytes if `names` is empty.
    pub fn encode_header(&self, names: &[String]) -> Vec<u8> {
        let mut line = Vec::new();
        self.write_line(&mut line, names.iter().map(|name| self.charset.encode(name).0));
        line
    }

    /// Concatenates `bodies`, each followed by `line_end`.
    pub fn join_lines(&self, bodies: &[Bytes]) -> Vec<u8> {
        bodies.iter().flat_map(|body| [body, self.line_end]).collect::<Vec<&[u8]>>().concat()
    }

    /// Decodes `bytes` from `charset`, replacing invalid sequences.
    pub fn decode_text(&self, bytes: &[u8]) -> String {
        self.charset.decode_without_bom_handling(bytes).0.into_owned()
    }

    fn build_csv_reader<R: Read>(&self, content: R) -> csv::Reader<R> {
        csv::ReaderBuilder::new().delimiter(self.separator).has_headers(false).flexible(true).from_reader(content)
    }

    /// Parses the first record from at most `MAX_HEADER_BYTES` of `file`. Returns no names for an empty file.
    pub fn read_header(&self, file: &mut File) -> io::Result<Vec<String>> {
        let header = self.build_csv_reader(file.take(MAX_HEADER_BYTES)).into_byte_records().next().transpose()?;
        Ok(header.iter().flatten().map(|name| self.decode_text(name)).collect())
    }

    /// Returns the terminator to append to the non-empty `file` before a new row, or no bytes if it ends with one.
    /// Rewinds `file`.
    pub fn get_missing_line_end(&self, file: &mut File) -> io::Result<Vec<u8>> {
        let mut last_byte = [0];
        file.seek(SeekFrom::End(-1))?;
        file.read_exact(&mut last_byte)?;
        file.rewind()?;
        Ok(if matches!(last_byte, [b'\n' | b'\r']) { Vec::new() } else { self.line_end.to_vec() })
    }

    /// Copies the CSV `rows` to `writer` with their columns in `order`. A `None` index yields an empty cell.
    pub fn reorder_columns(&self, rows: impl Read, order: &[Option<usize>], writer: &mut impl Write) -> io::Result<()> {
        let (mut reader, mut row, mut line) = (self.build_csv_reader(rows), csv::ByteRecord::new(), Vec::new());
        while reader.read_byte_record(&mut row)? {
            line.clear();
            self.write_line(
                &mut line,
                order.iter().map(|column| column.and_then(|index| row.get(index)).unwrap_or_default()),
            );
            writer.write_all(&line)?;
        }
        Ok(())
    }
}
