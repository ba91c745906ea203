//! Preallocates disk blocks for sled's log.
//!
//! Another process can fill the file system between a check and a write. The log therefore grows only into blocks that
//! were allocated beforehand, so ENOSPC fails an `fallocate` call and leaves sled untouched.

use std::fs::File;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use rustix::fs::FallocateFlags;
use rustix::io::Errno;

/// The unit in which sled's log grows.
pub const SEGMENT_BYTES: u64 = 512 << 10;

/// The preallocation exceeds what a commit requires by one to two times this.
const PREALLOCATION_STEP_BYTES: u64 = 1 << 20;

/// The bytes that are allocated beyond the end of `log`.
pub fn get_preallocated_bytes(log: &File) -> io::Result<u64> {
    let metadata = log.metadata()?;
    Ok((metadata.blocks() * 512).saturating_sub(metadata.len()))
}

/// Allocates at least `required_bytes` beyond the end of `log`, taking at most `max_new_bytes` from the file system.
pub fn preallocate_blocks(log: &File, required_bytes: u64, max_new_bytes: u64) -> io::Result<()> {
    let preallocated_bytes = get_preallocated_bytes(log)?;
    if preallocated_bytes >= required_bytes + PREALLOCATION_STEP_BYTES {
        return Ok(());
    }
    let target_bytes =
        preallocated_bytes.saturating_add(max_new_bytes).min(required_bytes + 2 * PREALLOCATION_STEP_BYTES);
    if target_bytes < required_bytes {
        return Err(Errno::NOSPC.into());
    }
    match rustix::fs::fallocate(log, FallocateFlags::KEEP_SIZE, log.metadata()?.len(), target_bytes) {
        Err(error @ (Errno::NOSPC | Errno::DQUOT)) if preallocated_bytes < required_bytes => Err(error.into()),
        // Where the file system cannot preallocate, `max_new_bytes` is the only check.
        _ => Ok(()),
    }
}

/// Returns the preallocated blocks to the file system. No write to `log` may be in progress.
pub fn release_preallocation(log: &Path) -> io::Result<()> {
    let log = File::options().write(true).open(log)?;
    log.set_len(log.metadata()?.len())
}
