//! Provides the CSV that a parent row contains or references by file name.

use std::fs::File;
use std::io::{ErrorKind, Read};
use std::path::{Component, Path, PathBuf};
use std::time::Duration;

use encoding_rs::Encoding;

use crate::clients::directory::{WriterStatus, get_writer_status};
use crate::codecs::{CsvDialect, CsvSplitter};
use crate::diagnostics::{Error, Result, text};

/// A CSV that can be read repeatedly.
pub enum CsvContent<'a> {
    Text(&'a str),
    File { file: File, length: u64, encoding: &'static Encoding },
}

impl<'a> CsvContent<'a> {
    /// Each splitter starts at the beginning of the content.
    pub fn create_splitter(&self, dialect: CsvDialect) -> Result<CsvSplitter<Box<dyn Read + 'a>>> {
        match self {
            Self::Text(text) => Ok(CsvSplitter::new(Box::new(text.trim_start_matches('\u{feff}').as_bytes()), dialect)),
            Self::File { file, length, encoding } => {
                let file =
                    file.try_clone().map_err(|error| Error::new_transient(error, "raise the limit on open files"))?;
                CsvSplitter::from_file(file, *length, encoding, dialect)
            }
        }
    }
}

/// The directory of a step's `folder` setting. Files outside it cannot be opened.
pub struct CsvDirectory {
    /// The canonical path, without symbolic links.
    root: PathBuf,
    encoding: &'static Encoding,
}

impl CsvDirectory {
    /// A missing directory is not a row error, so it stops the listener instead of dead-lettering every row.
    pub fn open_directory(path: &Path, encoding: &'static Encoding) -> Result<Self> {
        let root = path.join(".").canonicalize().map_err(|error| {
            Error::new(format!("cannot open {}: {error}", path.display()), "create it, or correct split-csv's `folder`")
        })?;
        Ok(Self { root, encoding })
    }

    /// Opens `name` in this directory. A non-transient error is the row's dead letter reason.
    pub fn open_file(&self, name: &str) -> Result<CsvContent<'static>> {
        let create_error = |cause: &str| Error::new(format!("\"{}\" {cause}", text::truncate_text(name, 200)), "");
        let convert_io_error = |error: std::io::Error| match error.kind() {
            ErrorKind::NotFound => create_error(&format!("is not in {}", self.root.display())),
            kind => Error {
                is_transient: kind == ErrorKind::StaleNetworkFileHandle,
                ..create_error(&format!("cannot be opened: {error}"))
            },
        };
        let create_traversal_error = || create_error("resolves to a path outside the step's `folder`");
        if Path::new(name).components().any(|component| component == Component::ParentDir) {
            return Err(create_traversal_error());
        }
        let path = self.root.join(name).canonicalize().map_err(convert_io_error)?;
        if !path.starts_with(&self.root) {
            return Err(create_traversal_error());
        }
        // Opening a FIFO would wait for a writer.
        if !path.is_file() {
            return Err(create_error("is not a file"));
        }
        let file = File::open(&path).map_err(convert_io_error)?;
        if !wait_for_writers(&file) {
            let message = format!("{} is still being written", path.display());
            return Err(Error::new_transient(message, "no data is lost; the file is read after its writer closes it"));
        }
        Ok(CsvContent::File { length: file.metadata().map_err(convert_io_error)?.len(), file, encoding: self.encoding })
    }
}

/// Returns false if a writer still has `file` open after 2 seconds. A row often arrives just before its file is closed.
fn wait_for_writers(file: &File) -> bool {
    (0..40).any(|_| {
        let is_closed = get_writer_status(file) != WriterStatus::Open;
        if !is_closed {
            std::thread::sleep(Duration::from_millis(50));
        }
        is_closed
    })
}
