//! A sliding buffer over the part of a stream that has been read but not yet consumed.

use std::io::{self, Read};

use super::limits::MAX_RECORD_BYTES;
use crate::diagnostics::{Error, Result};

const CHUNK_BYTES: usize = 64 * 1024;

/// The line terminator of a text.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum LineEnd {
    /// LF, CRLF or CR.
    #[default]
    Any,
    /// A custom terminator. It is never empty.
    Exactly(Box<[u8]>),
}

impl LineEnd {
    /// Returns the index and the length of the first terminator in `bytes`.
    #[inline]
    pub(super) fn find_terminator(&self, bytes: &[u8]) -> Option<(usize, usize)> {
        match self {
            Self::Any => {
                let index = memchr::memchr2(b'\n', b'\r', bytes)?;
                Some((index, if bytes[index..].starts_with(b"\r\n") { 2 } else { 1 }))
            }
            Self::Exactly(terminator) => memchr::memmem::find(bytes, terminator).map(|index| (index, terminator.len())),
        }
    }

    /// Returns the bytes that represent the terminator inside a quoted cell.
    pub(super) fn get_normalized_bytes(&self) -> &[u8] {
        match self {
            Self::Any => b"\n",
            Self::Exactly(terminator) => terminator,
        }
    }
}

/// Indexes into a window. A last line without a terminator has `end == next_start`.
#[derive(Clone, Copy)]
pub struct Line {
    pub end: usize,
    pub next_start: usize,
}

/// Buffers unconsumed bytes contiguously, so that a record can be parsed as one slice.
pub struct Window<R> {
    reader: R,
    buffer: Vec<u8>,
    start: usize,
    stream_offset: u64,
    is_at_end: bool,
}

impl<R: Read> Window<R> {
    /// `offset` is the current position of `reader` in its stream.
    pub fn new(reader: R, offset: u64) -> Self {
        Self { reader, buffer: Vec::new(), start: 0, stream_offset: offset, is_at_end: false }
    }

    /// Returns the buffered bytes that have not been consumed.
    #[inline]
    pub fn get_bytes(&self) -> &[u8] {
        &self.buffer[self.start..]
    }

    /// Returns the stream offset of the first unconsumed byte.
    #[inline]
    pub fn get_offset(&self) -> u64 {
        self.stream_offset
    }

    /// True if the rest of the stream is buffered.
    pub fn is_at_end(&self) -> bool {
        self.is_at_end
    }

    /// Discards `byte_count` bytes, which must already be buffered.
    #[inline]
    pub fn consume_bytes(&mut self, byte_count: usize) {
        self.start += byte_count;
        self.stream_offset += byte_count as u64;
    }

    /// Reads more bytes, or returns false at the end of the stream. The buffer grows geometrically, so that rescanning
    /// a long record after each call takes linear time.
    pub fn fill_buffer(&mut self) -> Result<bool> {
        if self.is_at_end {
            return Ok(false);
        }
        self.buffer.drain(..std::mem::take(&mut self.start));
        if self.buffer.len() < CHUNK_BYTES {
            self.buffer.shrink_to(4 * CHUNK_BYTES);
        }
        let requested_bytes = CHUNK_BYTES.max(self.buffer.len() / 4);
        let byte_count = self
            .reader
            .by_ref()
            .take(requested_bytes as u64)
            .read_to_end(&mut self.buffer)
            .map_err(convert_read_error)?;
        self.is_at_end = byte_count < requested_bytes;
        Ok(byte_count > 0)
    }

    /// Returns at least `byte_count` bytes, or the rest of the stream, without consuming them.
    pub fn peek_bytes(&mut self, byte_count: usize) -> Result<&[u8]> {
        while self.get_bytes().len() < byte_count && self.fill_buffer()? {}
        Ok(self.get_bytes())
    }

    /// Returns the line that starts at `start_index`, or `None` if it ends beyond `MAX_RECORD_BYTES`.
    #[inline]
    pub fn find_line(&mut self, start_index: usize, line_end: &LineEnd) -> Result<Option<Line>> {
        loop {
            let length = self.get_bytes().len();
            let line = match line_end.find_terminator(&self.get_bytes()[start_index..]) {
                // A CR at the end of the buffer may be the first byte of a CRLF.
                Some((index, size)) if start_index + index + size < length || self.is_at_end => {
                    Line { end: start_index + index, next_start: start_index + index + size }
                }
                None if self.is_at_end || length > MAX_RECORD_BYTES + CHUNK_BYTES => {
                    Line { end: length, next_start: length }
                }
                _ => {
                    self.fill_buffer()?;
                    continue;
                }
            };
            return Ok((line.end <= MAX_RECORD_BYTES).then_some(line));
        }
    }
}

/// An OS error, such as a disk or network share failure, is transient. Any other error indicates invalid content.
pub fn convert_read_error(error: io::Error) -> Error {
    match error.downcast::<Error>() {
        Ok(inner_error) => inner_error,
        Err(error) if error.raw_os_error().is_some() => {
            Error::new_transient(format!("the file cannot be read: {error}"), "check its disk or network share")
        }
        Err(error) => Error::new(format!("the file is corrupt or truncated: {error}"), "supply a complete copy"),
    }
}
