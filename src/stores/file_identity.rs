//! Detects that a file in use was deleted, renamed or replaced. Writes to its descriptor would still succeed.

use std::io::{self, ErrorKind};
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;

use crate::diagnostics::{Error, Result};

/// A path, and the device and inode that it referred to when it was recorded.
#[derive(Clone)]
pub struct FileIdentity {
    path: PathBuf,
    device_and_inode: (u64, u64),
}

impl FileIdentity {
    /// Records the current device and inode of `path`. Fails if `path` does not exist.
    pub fn from_path(path: PathBuf) -> io::Result<Self> {
        let metadata = path.metadata()?;
        Ok(Self { path, device_and_inode: (metadata.dev(), metadata.ino()) })
    }

    /// Fails if the file was deleted, renamed, replaced or emptied. Other I/O errors are inconclusive and ignored.
    pub fn verify_identity(&self) -> Result<()> {
        let change = match self.path.metadata() {
            Ok(metadata) if (metadata.dev(), metadata.ino()) != self.device_and_inode => "replaced",
            Ok(metadata) if metadata.is_file() && metadata.len() == 0 => "truncated",
            Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) => {
                "deleted or renamed"
            }
            _ => return Ok(()),
        };
        Err(self.build_error(change))
    }

    /// `change` is a participle for the message, such as "replaced".
    pub fn build_error(&self, change: &str) -> Error {
        Error::new(
            format!("the state cannot be used any longer: {} was {change}", self.path.display()),
            "restore `stateDir`, and start rowcast again",
        )
    }
}
