//! Replicas of claims in a shared store, from which another agent reads a replaced file after a failover.

use std::fs::File;
use std::io::{self, Seek, Write};
use std::os::unix::fs::FileExt;

use super::content::convert_read_error;
use super::registry::{Record, get_replica_prefix};
use super::source_state::FileSourceState;
use crate::diagnostics::Result;
use crate::state::{KeyRange, WriteBatch, ensure_free_space};

/// The maximum total size of the replicas of one listener.
pub const MAX_REPLICA_BYTES: u64 = 1_000_000_000;
const CHUNK_BYTES: u64 = 1 << 20;

/// Adds the chunk at offset `record.claim.replica_size` to `writes`, and advances that offset.
pub fn write_next_chunk(record: &mut Record, content: &File, writes: &mut WriteBatch) -> io::Result<()> {
    let offset = record.claim.replica_size;
    let mut chunk = vec![0; (record.metadata.size - offset).min(CHUNK_BYTES) as usize];
    content.read_exact_at(&mut chunk, offset)?;
    record.claim.replica_size += chunk.len() as u64;
    writes.put_value(format!("{}{offset:016x}", get_replica_prefix(record.id)), chunk);
    Ok(())
}

/// Returns a temporary file with the content, unless the replica is incomplete.
pub fn download_replica(source: &FileSourceState, record: &Record) -> Result<Option<File>> {
    if record.claim.replica_size != record.metadata.size || record.metadata.size == 0 {
        return Ok(None);
    }
    ensure_free_space(&source.context.temp_directory, record.metadata.size)?;
    let convert_error = |error| convert_read_error(&record.path, &error);
    let mut file = tempfile::tempfile_in(&source.context.temp_directory).map_err(convert_error)?;
    let mut range = KeyRange::from_prefix(get_replica_prefix(record.id));
    while let Some((key, chunk)) = source.runtime.block_on(source.context.state.scan_range(range.clone(), 1))?.pop() {
        file.write_all(&chunk).map_err(convert_error)?;
        range = range.with_start_after(&key);
    }
    file.rewind().map_err(convert_error)?;
    Ok(Some(file))
}
