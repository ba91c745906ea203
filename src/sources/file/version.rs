//! Identifies the version of a file, and opens the content of a version.

use std::fs::File;
use std::io;
use std::sync::Arc;

use super::claim::MAX_EAGER_COPY_BYTES;
use super::content::{self, Hasher, OverwriteGuard, read_metadata};
use super::listing::ListedFile;
use super::registry::{Record, Stage, Storage, Verification};
use super::replica;
use super::settings::CompletionAction;
use super::source_state::FileSourceState;
use crate::clients::directory::has_suffix_ignore_case;
use crate::diagnostics::{Error, Result};

/// Returns an updated copy of `existing_record` if `file` is that version, possibly with appended rows, and otherwise a
/// new record.
pub fn identify_version(
    source: &FileSourceState,
    listed_file: &ListedFile,
    file: &File,
    existing_record: Option<&Record>,
) -> io::Result<Record> {
    let (metadata, is_stopping) = (listed_file.metadata, || source.is_stopping());
    let mut hasher = Hasher::new(file, &is_stopping);
    let fingerprint = existing_record
        .filter(|existing_record| !existing_record.needs_verification())
        .and_then(|existing_record| existing_record.fingerprint.as_ref());
    let fingerprint =
        fingerprint.filter(|fingerprint| !fingerprint.is_expired() && fingerprint.matches_file(file, metadata));
    if let Some(fingerprint) = fingerprint {
        hasher.resume_from_fingerprint(fingerprint);
    }
    let has_same_prefix = match existing_record {
        Some(existing_record) if existing_record.metadata.size <= metadata.size => {
            hasher.hash_prefix(existing_record.metadata.size)? == existing_record.digest
        }
        _ => false,
    };
    let digest = hasher.hash_prefix(metadata.size)?;
    let mut record = match existing_record
        .filter(|existing_record| has_same_prefix && is_same_version(source, existing_record, listed_file, file))
    {
        Some(existing_record) => {
            Record { metadata, digest, missing_since: None, is_awaiting_scan: false, ..existing_record.clone() }
        }
        None => Record::new(source.lock_registry().generate_id(), listed_file.path.clone(), metadata, digest),
    };
    record.verification = if fingerprint.is_some() { Verification::Deferred } else { Verification::Complete };
    record.fingerprint = hasher.into_fingerprint(metadata)?.filter(|_| source.is_local()).map(Arc::new);
    Ok(record)
}

/// Requires that `file` starts with the content of `existing_record`.
fn is_same_version(source: &FileSourceState, existing_record: &Record, listed_file: &ListedFile, file: &File) -> bool {
    let (old_metadata, new_metadata) = (existing_record.metadata, listed_file.metadata);
    match existing_record.stage {
        // The same content may have been uploaded again, after a move whose commit a crash prevented.
        Stage::Delivered if new_metadata.size == old_metadata.size => {
            matches!(source.settings.completion_action, CompletionAction::Retain)
                || existing_record.is_awaiting_scan
                || new_metadata == old_metadata
                || (new_metadata.file_id != 0 && new_metadata.file_id == old_metadata.file_id)
        }
        Stage::Rejected(_) => true,
        _ if new_metadata.size == old_metadata.size || old_metadata.size == 0 => true,
        _ if has_suffix_ignore_case(&existing_record.path, ".gz")
            || content::is_line_boundary(file, old_metadata.size) =>
        {
            true
        }
        _ => {
            let path = &existing_record.path;
            source
                .context
                .monitor
                .log_warning(format_args!("{path} had its last row extended, so it is read from its start"));
            false
        }
    }
}

/// An open file whose first `metadata.size` bytes are the content of a version.
pub struct Content {
    pub file: File,
    /// Present if other programs can write to `file`.
    guard: Option<OverwriteGuard>,
}

impl Content {
    /// Returns false if the file was overwritten after it was opened. Always true for a private copy.
    pub fn is_intact(&self) -> bool {
        self.guard.as_ref().is_none_or(|guard| guard.is_intact(&self.file))
    }
}

/// Tries the claim, its replica and the input directory, in that order. Returns `None` if none contains the version.
pub fn open_version(source: &FileSourceState, record: &Record) -> Result<Option<Content>> {
    let Record { claim, metadata, .. } = record;
    let content = match source.claims.open_content(claim.storage, metadata.size) {
        Ok(file) if matches!(claim.storage, Storage::Link(_)) => guard_shared_file(source, record, file),
        // A power loss can damage a copy that was not yet synced.
        Ok(file) if record.is_recovered && metadata.size <= MAX_EAGER_COPY_BYTES => verify_copy(source, record, file),
        Ok(file) => Some(Content { file, guard: None }),
        Err(error) if matches!(error.kind(), io::ErrorKind::NotFound | io::ErrorKind::UnexpectedEof) => None,
        Err(error) => return Err(Error { is_transient: true, ..content::convert_read_error(&record.path, &error) }),
    };
    if content.is_some() {
        return Ok(content);
    }
    if let Some(content) = replica::download_replica(source, record)?.and_then(|file| verify_copy(source, record, file))
    {
        return Ok(Some(content));
    }
    let is_in_directory = record.missing_since.is_none() && source.lock_registry().is_current(record);
    let file = if is_in_directory { source.fetch_file(&record.path, metadata.size)? } else { None };
    let verify_file = if source.is_local() { guard_shared_file } else { verify_copy };
    let content = file.and_then(|file| verify_file(source, record, file));
    // A stop interrupts hashing, which must not be reported as a digest mismatch.
    source.ensure_running().map(|()| content)
}

fn has_digest(source: &FileSourceState, record: &Record, file: &File) -> bool {
    Hasher::new(file, &|| source.is_stopping())
        .hash_prefix(record.metadata.size)
        .is_ok_and(|digest| digest == record.digest)
}

fn verify_copy(source: &FileSourceState, record: &Record, file: File) -> Option<Content> {
    has_digest(source, record, &file).then_some(Content { file, guard: None })
}

fn guard_shared_file(source: &FileSourceState, record: &Record, file: File) -> Option<Content> {
    let metadata = read_metadata(&file).ok()?;
    let guard = OverwriteGuard::new(&file, metadata, record.metadata.size).ok()?;
    let is_same_content = metadata == record.metadata
        || record.fingerprint.as_ref().is_some_and(|fingerprint| fingerprint.matches_file(&file, metadata))
        || has_digest(source, record, &file);
    is_same_content.then_some(Content { file, guard: Some(guard) })
}
