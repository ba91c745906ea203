//! Identifies file content by hash, and detects overwrites by sampling.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::time::{Duration, Instant};
use std::{fmt, io};

use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::Xxh3Default;

use crate::clients::directory::FileMetadata;
use crate::diagnostics::Error;

const CHUNK_BYTES: u64 = 128 * 1024;
const SAMPLE_BYTES: u64 = 4096;
const SAMPLE_COUNT: u64 = 16;
/// A smaller file is hashed from its start whenever it changes.
const MIN_FINGERPRINT_BYTES: u64 = 8 << 20;
const FINGERPRINT_LIFETIME: Duration = Duration::from_secs(600);

/// The XXH3 hash of a file's first bytes, 128 bits in hexadecimal.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Digest(pub String);

/// Hashes prefixes of a file, in one pass for any number of prefix lengths.
pub struct Hasher<'a> {
    file: &'a File,
    state: Xxh3Default,
    hashed_bytes: u64,
    /// The time at which hashing started at offset 0.
    started_at: Instant,
    is_stopping: &'a dyn Fn() -> bool,
}

impl<'a> Hasher<'a> {
    /// Hashing fails with `Interrupted` once `is_stopping` returns true.
    pub fn new(file: &'a File, is_stopping: &'a dyn Fn() -> bool) -> Self {
        Self { file, state: Xxh3Default::new(), hashed_bytes: 0, started_at: Instant::now(), is_stopping }
    }

    /// Skips the bytes that `fingerprint` covers.
    pub fn resume_from_fingerprint(&mut self, fingerprint: &Fingerprint) {
        (self.state, self.hashed_bytes) = (fingerprint.state.clone(), fingerprint.metadata.size);
        self.started_at = fingerprint.verified_at;
    }

    /// Returns the digest of the first `length` bytes. `length` must not decrease between calls.
    pub fn hash_prefix(&mut self, length: u64) -> io::Result<Digest> {
        let mut buffer = vec![0; (length - self.hashed_bytes).min(CHUNK_BYTES) as usize];
        while self.hashed_bytes < length {
            if (self.is_stopping)() {
                return Err(io::ErrorKind::Interrupted.into());
            }
            let chunk = &mut buffer[..(length - self.hashed_bytes).min(CHUNK_BYTES) as usize];
            self.file.read_exact_at(chunk, self.hashed_bytes)?;
            self.state.update(chunk);
            self.hashed_bytes += chunk.len() as u64;
        }
        Ok(Digest(format!("{:032x}", self.state.digest128())))
    }

    /// Requires that `metadata.size` bytes have been hashed. Returns `None` for a file smaller than
    /// `MIN_FINGERPRINT_BYTES`.
    pub fn into_fingerprint(self, metadata: FileMetadata) -> io::Result<Option<Fingerprint>> {
        if metadata.size < MIN_FINGERPRINT_BYTES {
            return Ok(None);
        }
        let sample_hash = hash_samples(self.file, metadata.size)?;
        Ok(Some(Fingerprint { state: self.state, metadata, sample_hash, verified_at: self.started_at }))
    }
}

/// The saved hash state of a large file, from which hashing resumes after an append. Samples cannot prove that the
/// earlier bytes are unchanged, so those are hashed again when the fingerprint expires, and before the file is moved or
/// deleted.
pub struct Fingerprint {
    state: Xxh3Default,
    metadata: FileMetadata,
    sample_hash: u64,
    verified_at: Instant,
}

impl Fingerprint {
    /// Whether `FINGERPRINT_LIFETIME` has elapsed since the file was last hashed from offset 0.
    pub fn is_expired(&self) -> bool {
        self.verified_at.elapsed() >= FINGERPRINT_LIFETIME
    }

    /// Whether `file`, with `metadata`, appears to be the same file, either unchanged or appended to.
    pub fn matches_file(&self, file: &File, metadata: FileMetadata) -> bool {
        metadata.file_id == self.metadata.file_id
            && (metadata.size > self.metadata.size || metadata.has_same_size_and_mtime(&self.metadata))
            && hash_samples(file, self.metadata.size).is_ok_and(|hash| hash == self.sample_hash)
    }
}

impl fmt::Debug for Fingerprint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Fingerprint").field("metadata", &self.metadata).finish_non_exhaustive()
    }
}

/// Detects that an open file is overwritten. Appends are permitted, since reading stops at the original size.
pub struct OverwriteGuard {
    metadata: FileMetadata,
    /// The length of the guarded prefix, in bytes.
    length: u64,
    sample_hash: u64,
}

impl OverwriteGuard {
    /// `metadata` must have been read from `file` before any of its content.
    pub fn new(file: &File, metadata: FileMetadata, length: u64) -> io::Result<Self> {
        Ok(Self { metadata, length, sample_hash: hash_samples(file, length)? })
    }

    /// Whether `file` has its original size and mtime, or has grown with unchanged samples. False after an I/O error.
    pub fn is_intact(&self, file: &File) -> bool {
        let has_grown = |current_metadata: FileMetadata| {
            current_metadata.size > self.metadata.size
                && hash_samples(file, self.length).is_ok_and(|hash| hash == self.sample_hash)
        };
        read_metadata(file).is_ok_and(|current_metadata| {
            current_metadata.has_same_size_and_mtime(&self.metadata) || has_grown(current_metadata)
        })
    }
}

/// Reads the metadata from the descriptor, so a concurrent rename does not affect it.
pub fn read_metadata(file: &File) -> io::Result<FileMetadata> {
    file.metadata().map(|metadata| FileMetadata::from(&metadata))
}

/// Hashes evenly spaced blocks of the first `length` bytes, the first and the last block included.
fn hash_samples(file: &File, length: u64) -> io::Result<u64> {
    let (mut block, mut state) = (vec![0; length.min(SAMPLE_BYTES) as usize], Xxh3Default::new());
    let (last_offset, block_count) = (length - block.len() as u64, length.div_ceil(SAMPLE_BYTES).min(SAMPLE_COUNT));
    for index in 0..block_count {
        file.read_exact_at(&mut block, last_offset * index / (block_count - 1).max(1))?;
        state.update(&block);
    }
    Ok(state.digest())
}

/// Whether a UTF-8 or UTF-16 line terminator is adjacent to `offset`, so that the following bytes start a new row.
pub fn is_line_boundary(file: &File, offset: u64) -> bool {
    let mut window = [0; 4];
    let is_readable = offset >= 2 && file.read_at(&mut window, offset - 2).is_ok();
    is_readable
        && matches!(
            window,
            [_, b'\n' | b'\r', ..] | [b'\n' | b'\r', 0, ..] | [_, _, b'\n' | b'\r', _] | [.., 0, b'\n' | b'\r']
        )
}

/// Returns a non-transient error that names `path`.
pub fn convert_read_error(path: &str, error: &io::Error) -> Error {
    Error::new(format!("cannot read {path}: {error}"), "check the disk and its mount")
}
