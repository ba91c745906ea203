//! The operations that local, FTP and SFTP directories share.

use std::fs::File;
use std::io::Read;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::diagnostics::{Error, Result};

/// The attributes of a file that are available without reading its content. Part of the stored format.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct FileMetadata {
    pub size: u64,
    /// The mtime, in nanoseconds since the Unix epoch.
    #[serde(rename = "modified")]
    pub modified_at: i64,
    /// The ctime, which a copy cannot preserve. Zero for a remote file.
    #[serde(rename = "changed")]
    pub changed_at: i64,
    /// Distinguishes a file from an earlier file with the same name. Zero for a remote file.
    #[serde(rename = "node")]
    pub file_id: u64,
}

impl FileMetadata {
    /// Compares only the attributes that a move preserves.
    pub fn has_same_size_and_mtime(&self, other: &Self) -> bool {
        (self.size, self.modified_at) == (other.size, other.modified_at)
    }
}

/// The type of a directory entry.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum EntryKind {
    File(FileMetadata),
    Directory,
    /// A symbolic link, which is never followed.
    Link,
    /// An entry whose name cannot be used in a path, for example because it is not UTF-8.
    InvalidName,
    /// A placeholder for files that the server's listing omits, or lists in an unparsable format.
    Omitted(Error),
}

/// One item of a directory listing. `name` does not include the directory.
#[derive(Clone, Debug)]
pub struct Entry {
    pub name: String,
    pub kind: EntryKind,
}

/// Whether any process has a file open for writing.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum WriterStatus {
    Closed,
    Open,
    /// The file belongs to another user and `CAP_LEASE` is missing. Contains the time since the file last changed.
    PermissionDenied(Duration),
    /// Writers cannot be detected, since they may run on another machine.
    Unknown,
}

/// The result of moving or deleting a file conditionally.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RemoveOutcome {
    Removed,
    /// The file differs from the expected metadata or is open for writing, and was not removed.
    Changed,
    /// Another file exists at the destination path.
    DestinationExists,
}

/// The blocking file operations that the file source and the file target use.
pub trait Directory: Send + Sync {
    /// Returns the unordered direct children of `directory` whose names satisfy `is_selected`, or `None` if it does not
    /// exist. Omits devices, sockets and FIFOs.
    fn list_entries(&self, directory: &str, is_selected: &dyn Fn(&str) -> bool) -> Result<Option<Vec<Entry>>>;

    /// Returns `None` if no regular file exists at `path`.
    fn get_metadata(&self, path: &str) -> Result<Option<FileMetadata>>;

    /// Opens the file, or an anonymous copy of it in `temp_directory`, at offset 0. Returns `None` if it does not
    /// exist.
    fn fetch_file(&self, path: &str, temp_directory: &Path) -> Result<Option<File>>;

    /// Creates `directory` and its missing ancestors. The empty path denotes the root directory.
    fn create_directory(&self, directory: &str) -> Result<()>;

    /// Creates the file or replaces its content. The parent directory must exist. After an error, the file may be
    /// partially written.
    fn upload_file(&self, path: &str, content: &mut dyn Read) -> Result<()>;

    /// Appends to an existing file. Returns false, without reading `content`, if the server does not permit appending.
    /// After an error, part of `content` may have been appended.
    fn append_to_file(&self, path: &str, content: &mut dyn Read) -> Result<bool>;

    /// Writes a new file at `path` that is no more readable than `reference_path`. An existing file is deleted first,
    /// since an interrupted writer may still have it open.
    fn create_file(&self, path: &str, reference_path: &str, content: &mut dyn Read) -> Result<()> {
        self.delete_file(path)?;
        if self.has_permissions() {
            self.upload_file(path, &mut std::io::empty())?;
            self.copy_permissions(reference_path, path)?;
        }
        self.upload_file(path, content)
    }

    /// Whether `copy_permissions` has any effect.
    fn has_permissions(&self) -> bool {
        true
    }

    /// Moves a file into an existing directory. Returns false, and changes nothing, if `destination_path` exists and
    /// `should_replace` is false.
    fn rename_file(&self, source_path: &str, destination_path: &str, should_replace: bool) -> Result<bool>;

    /// Succeeds if the file does not exist.
    fn delete_file(&self, path: &str) -> Result<()>;

    /// Applies the permissions of `source_path`, if it exists and the protocol supports them, to `destination_path`.
    /// The owner retains write access.
    fn copy_permissions(&self, source_path: &str, destination_path: &str) -> Result<()>;

    /// Makes all earlier creations, renames and deletions durable, if the protocol supports that.
    fn sync_entries(&self) -> Result<()> {
        Ok(())
    }

    /// Reports whether a process has the file open for writing. Remote directories return `Unknown`.
    fn get_writer_status(&self, _path: &str) -> WriterStatus {
        WriterStatus::Unknown
    }

    /// Moves the file to `destination_path`, or deletes it if that is `None`, provided that it still matches
    /// `metadata`.
    fn remove_unchanged_file(
        &self,
        path: &str,
        metadata: &FileMetadata,
        destination_path: Option<&str>,
    ) -> Result<RemoveOutcome> {
        if self.get_metadata(path)?.as_ref() != Some(metadata) {
            return Ok(RemoveOutcome::Changed);
        }
        match destination_path {
            Some(destination_path) => Ok(if self.rename_file(path, destination_path, false)? {
                RemoveOutcome::Removed
            } else {
                RemoveOutcome::DestinationExists
            }),
            None => self.delete_file(path).map(|()| RemoveOutcome::Removed),
        }
    }

    /// Aborts the transfers in progress with a transient error. Later calls are not affected.
    fn interrupt_transfers(&self) {}

    /// Closes the connection if the URI has `disconnect=true`. The next call reconnects.
    fn release_connection(&self) {}

    /// Returns the size in bytes, or `None` if the file does not exist.
    fn get_size(&self, path: &str) -> Result<Option<u64>> {
        Ok(self.get_metadata(path)?.map(|metadata| metadata.size))
    }
}

/// A guard that a future holds while it awaits a transfer, so that dropping the future aborts the transfer.
pub struct InterruptOnDrop(pub Arc<dyn Directory>);

impl Drop for InterruptOnDrop {
    fn drop(&mut self) {
        self.0.interrupt_transfers();
    }
}
