//! Implements `archiveRetention`.
//!
//! Invariant: only files that rowcast archived are deleted, since the archive may be a shared directory such as /tmp.

use std::time::Duration;

use chrono::Utc;
use serde::{Deserialize, Serialize};

use super::registry::ARCHIVE_PREFIX;
use super::source_state::FileSourceState;
use crate::clients::directory::FileMetadata;
use crate::diagnostics::{Result, text};
use crate::state::{KeyRange, WriteBatch, decode_json};

const PAGE_SIZE: usize = 512;

#[derive(Serialize, Deserialize)]
struct ArchivedFile {
    path: String,
    size: u64,
    #[serde(rename = "modified")]
    modified_at: i64,
}

/// Returns the key prefix for the time `age` before now. Keys sort by archiving time.
fn build_key_prefix(age: Duration) -> String {
    let milliseconds = u128::from(Utc::now().timestamp_millis().unsigned_abs()).saturating_sub(age.as_millis());
    format!("{ARCHIVE_PREFIX}{milliseconds:016x}/")
}

/// Adds an entry to `writes` that starts the retention period of `path` at the current time.
pub fn record_archived_file(writes: &mut WriteBatch, id: u64, metadata: FileMetadata, path: &str) {
    let archived_file = ArchivedFile { path: path.to_owned(), size: metadata.size, modified_at: metadata.modified_at };
    writes.put_json(format!("{}{id:016x}", build_key_prefix(Duration::ZERO)), &archived_file);
}

/// Deletes the files archived more than `retention` ago. Skips a file that has since been modified or replaced.
pub fn delete_expired_files(source: &FileSourceState, retention: Duration) -> Result<()> {
    let mut range = KeyRange { start: ARCHIVE_PREFIX.into(), end: build_key_prefix(retention).into() };
    let (mut deleted_count, mut outcome) = (0, Ok(()));
    while !source.is_stopping() {
        let page = source.runtime.block_on(source.context.state.scan_range(range.clone(), PAGE_SIZE))?;
        let Some((last_key, _)) = page.last() else { break };
        range = range.with_start_after(last_key);
        let mut writes = WriteBatch::default();
        for (key, value) in page {
            match delete_unchanged_file(source, &decode_json(&key, &value)?) {
                Ok(is_deleted) => {
                    deleted_count += u64::from(is_deleted);
                    writes.delete_key(key);
                }
                Err(error) if error.is_transient => return Err(error),
                Err(error) => outcome = Err(error),
            }
        }
        source.commit_writes(writes)?;
    }
    if deleted_count > 0 {
        let (file_count_text, age) = (text::format_count(deleted_count, "file"), text::format_duration(retention));
        source.context.monitor.log_info(format_args!("deleted {file_count_text} archived more than {age} ago"));
    }
    outcome
}

fn delete_unchanged_file(source: &FileSourceState, archived_file: &ArchivedFile) -> Result<bool> {
    // A copy to another file system may have its mtime rounded, by at most two seconds.
    let metadata = source.directory.get_metadata(&archived_file.path)?;
    let is_unchanged = metadata.is_some_and(|current_metadata| {
        current_metadata.size == archived_file.size
            && current_metadata.modified_at.abs_diff(archived_file.modified_at) <= 2_000_000_000
    });
    if is_unchanged {
        source.context.state.get_lease().check_validity()?;
        source.directory.delete_file(&archived_file.path)?;
    }
    Ok(is_unchanged)
}
