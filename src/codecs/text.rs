//! Exposes a file as a UTF-8 stream: inflated if it is gzip, and decoded by its byte-order mark or by `encoding`.

use std::fmt::Write;
use std::fs::File;
use std::io::{self, Read};
use std::os::unix::fs::FileExt;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use encoding_rs::{Encoding, UTF_8};
use encoding_rs_io::DecodeReaderBytesBuilder;
use flate2::read::MultiGzDecoder;

use super::limits;
use super::window::{Window, convert_read_error};
use crate::diagnostics::{Error, Result};

/// A type-erased byte stream.
pub type Stream = Box<dyn Read>;

/// A text file that can be opened repeatedly, at any offset of its decoded content.
#[derive(Clone)]
pub struct TextFile {
    file_reader: BoundedFileReader,
    is_gzip: bool,
    bom_length: u64,
    pub decoding: Decoding,
}

impl TextFile {
    /// Detects gzip and a byte-order mark, which overrides `configured_encoding`. Only `length` bytes are ever read.
    pub fn new(file: File, length: u64, configured_encoding: &'static Encoding) -> Result<Self> {
        let file_reader =
            BoundedFileReader { file: Arc::new(file), offset: 0, length, progress_offset: Arc::default() };
        let mut text = Self { file_reader, is_gzip: false, bom_length: 0, decoding: Decoding(configured_encoding) };
        let mut prefix = text.read_prefix()?;
        if prefix.starts_with(&[0x1f, 0x8b]) {
            text.is_gzip = true;
            prefix = text.read_prefix()?;
        }
        if let Some((encoding, size)) = Encoding::for_bom(&prefix) {
            (text.decoding, text.bom_length) = (Decoding(encoding), size as u64);
        }
        Ok(text)
    }

    /// Uses the `encoding` that the content declares, unless the file has a byte-order mark.
    pub fn set_declared_encoding(&mut self, encoding: &'static Encoding) {
        if self.bom_length == 0 {
            self.decoding = Decoding(encoding);
        }
    }

    fn read_prefix(&self) -> Result<Vec<u8>> {
        let mut bytes = Vec::with_capacity(3);
        self.open_inflated_stream().take(3).read_to_end(&mut bytes).map_err(convert_read_error)?;
        Ok(bytes)
    }

    fn open_inflated_stream(&self) -> Stream {
        let file_reader = self.file_reader.clone();
        if self.is_gzip { Box::new(GzipReader::new(file_reader)) } else { Box::new(file_reader) }
    }

    /// Opens the text at `offset`. Only uncompressed UTF-8 is seekable; other streams are read and discarded up to it.
    pub fn open_window(&self, offset: u64) -> Result<Window<Stream>> {
        let (mut stream, skip_bytes): (Stream, u64) = match self.decoding.0 {
            encoding if encoding != UTF_8 => (
                Box::new(DecodeReaderBytesBuilder::new().encoding(Some(encoding)).build(self.open_inflated_stream())),
                offset,
            ),
            _ if self.is_gzip => (self.open_inflated_stream(), self.bom_length + offset),
            _ => (Box::new(BoundedFileReader { offset: self.bom_length + offset, ..self.file_reader.clone() }), 0),
        };
        io::copy(&mut stream.by_ref().take(skip_bytes), &mut io::sink()).map_err(convert_read_error)?;
        Ok(Window::new(stream, offset))
    }

    /// Returns the offset of the most recent read as a fraction of the file length, from 0 to 1.
    pub fn get_progress(&self) -> f64 {
        (self.file_reader.progress_offset.load(Ordering::Relaxed) as f64 / self.file_reader.length.max(1) as f64)
            .min(1.0)
    }

    /// Rejects a file whose first MiB is invalid in its encoding, which avoids dead-lettering many of its rows.
    /// A gzip file is inflated once and discarded, because only the checksum after the last row reveals corruption.
    pub fn validate_content(&self, window: &mut Window<Stream>) -> Result<()> {
        if self.is_gzip {
            let untracked_reader = BoundedFileReader { progress_offset: Arc::default(), ..self.file_reader.clone() };
            io::copy(&mut GzipReader::new(untracked_reader), &mut io::sink()).map_err(convert_read_error)?;
        }
        let prefix = window.peek_bytes(limits::MIB)?;
        let name = self.decoding.0.name();
        let first_line = prefix.split(|&byte| byte == b'\n').next().unwrap_or_default();
        if memchr::memchr(0, first_line).is_some() {
            return Err(Error::new(
                format!("the file is not {name} text: its first line contains zero bytes"),
                "set `encoding = UTF-16LE` if that is its encoding, or give a workbook the extension of its format",
            ));
        }
        let Some(offset) = self.decoding.find_invalid_offset(prefix) else { return Ok(()) };
        let line = memchr::memchr_iter(b'\n', &prefix[..offset]).count() + 1;
        Err(self.decoding.create_invalid_line_error(line as u64))
    }
}

/// The encoding that a stream was decoded from.
#[derive(Clone, Copy, Debug)]
pub struct Decoding(pub &'static Encoding);

impl Decoding {
    const ENCODING_FIX: &str = "set `encoding` to the file's encoding, such as windows-1252, or save the file as UTF-8";

    /// Returns `bytes` as text, or `None` if they are invalid UTF-8 or contain a decoding error.
    #[inline]
    pub fn decode_text(self, bytes: &[u8]) -> Option<&str> {
        str::from_utf8(bytes).ok().filter(|_| self.find_replacement_character(bytes).is_none())
    }

    /// The decoder substitutes U+FFFD for invalid input. UTF-8 bypasses the decoder, so there U+FFFD is content.
    #[inline]
    fn find_replacement_character(self, bytes: &[u8]) -> Option<usize> {
        if self.0 == UTF_8 { None } else { memchr::memmem::find(bytes, "\u{fffd}".as_bytes()) }
    }

    /// A character that is truncated at the end of `bytes` is not an error.
    fn find_invalid_offset(self, bytes: &[u8]) -> Option<usize> {
        let utf8_error = str::from_utf8(bytes).err().filter(|error| error.error_len().is_some());
        utf8_error.map(|error| error.valid_up_to()).or_else(|| self.find_replacement_character(bytes))
    }

    /// Returns the error that rejects a file whose `line` is invalid in this encoding.
    pub fn create_invalid_line_error(self, line: u64) -> Error {
        Error::new(format!("line {line} is not valid {}", self.0.name()), Self::ENCODING_FIX)
    }

    /// Returns the dead letter reason for a row that is invalid in this encoding.
    pub fn format_invalid_row_reason(self) -> String {
        format!("the row is not valid {}; {}", self.0.name(), Self::ENCODING_FIX)
    }
}

/// Appends `bytes` with invalid UTF-8 escaped as `\xE9`, so that a dead-lettered row remains legible.
pub fn push_escaped_bytes(output: &mut String, bytes: &[u8]) {
    for chunk in bytes.utf8_chunks() {
        output.push_str(chunk.valid());
        chunk.invalid().iter().for_each(|byte| _ = write!(output, "\\x{byte:02X}"));
    }
}

/// Reads the first `length` bytes of a file, with an offset that is independent of other readers.
#[derive(Clone)]
struct BoundedFileReader {
    file: Arc<File>,
    offset: u64,
    length: u64,
    progress_offset: Arc<AtomicU64>,
}

impl Read for BoundedFileReader {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let requested_bytes = self.length.saturating_sub(self.offset).min(buffer.len() as u64) as usize;
        if requested_bytes == 0 {
            return Ok(0);
        }
        let byte_count = self.file.read_at(&mut buffer[..requested_bytes], self.offset)?;
        if byte_count == 0 {
            let error = Error::new_transient("the file became shorter while it was read", "leave it unchanged");
            return Err(io::Error::other(error));
        }
        self.offset += byte_count as u64;
        self.progress_offset.store(self.offset, Ordering::Relaxed);
        Ok(byte_count)
    }
}

struct GzipReader {
    decoder: MultiGzDecoder<BoundedFileReader>,
    inflated_bytes: u64,
}

impl GzipReader {
    fn new(file_reader: BoundedFileReader) -> Self {
        Self { decoder: MultiGzDecoder::new(file_reader), inflated_bytes: 0 }
    }
}

impl Read for GzipReader {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let byte_count = self.decoder.read(buffer)?;
        self.inflated_bytes += byte_count as u64;
        limits::check_inflation(self.decoder.get_ref().offset, self.inflated_bytes).map_err(io::Error::other)?;
        Ok(byte_count)
    }
}
