//! Free space on the file system of `stateDir`.

use std::io;
use std::path::Path;

use rustix::fs::StatVfs;

use super::io_error;
use crate::diagnostics::{Error, Result, text};

const MAX_MARGIN_BYTES: u64 = 16 << 20;

/// The space that an unprivileged process can use on one file system.
#[derive(Clone, Copy)]
pub struct FreeSpace {
    pub available_bytes: u64,
    /// Left free by commits that grow the state, so that it can still be opened, and dead letters dropped.
    pub margin_bytes: u64,
}

impl From<StatVfs> for FreeSpace {
    fn from(statistics: StatVfs) -> Self {
        let total_bytes = statistics.f_blocks.saturating_mul(statistics.f_frsize);
        // A file system without a size, such as ramfs, reports zero blocks.
        let available_blocks = if total_bytes == 0 { u64::MAX } else { statistics.f_bavail };
        Self {
            available_bytes: available_blocks.saturating_mul(statistics.f_frsize),
            margin_bytes: MAX_MARGIN_BYTES.min(total_bytes / 8),
        }
    }
}

impl FreeSpace {
    /// Measures the file system that contains `directory`.
    pub fn from_directory(directory: &Path) -> io::Result<Self> {
        Ok(rustix::fs::statvfs(directory)?.into())
    }

    /// True if `available_bytes` is below `margin_bytes`.
    pub fn is_low(self) -> bool {
        self.available_bytes < self.margin_bytes
    }
}

/// Fails unless `byte_count` more bytes fit in `directory` and leave enough space for commits. Call it before writing a
/// file of any size under `stateDir`. The write can still fail with ENOSPC, which does not harm the state.
pub fn ensure_free_space(directory: &Path, byte_count: u64) -> Result<()> {
    let space = FreeSpace::from_directory(directory).map_err(|error| io_error::convert_io_error(directory, error))?;
    let required_bytes = byte_count.saturating_add(2 * space.margin_bytes);
    if space.available_bytes >= required_bytes {
        return Ok(());
    }
    Err(Error::new_transient(
        format!(
            "the disk of {} is too full: {} are available, and {} are required",
            directory.display(),
            text::format_count(space.available_bytes, "byte"),
            text::format_count(required_bytes, "byte"),
        ),
        "free some disk space; no data is lost",
    ))
}
