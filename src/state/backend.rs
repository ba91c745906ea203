//! The interface that each storage backend implements.

use std::sync::Arc;

use async_trait::async_trait;
use serde::de::DeserializeOwned;

use super::write_batch::{KeyRange, WriteBatch};
use crate::diagnostics::{Error, Result};

/// Incremented, with a migration, whenever the meaning of a stored key or value changes.
pub const FORMAT_VERSION: u32 = 2;

/// A key and its value.
pub type Entry = (Vec<u8>, Vec<u8>);

/// A compare-and-swap of the value of `key`.
pub struct Replacement {
    pub key: Vec<u8>,
    pub old_value: Vec<u8>,
    pub new_value: Vec<u8>,
}

/// The interface of a storage backend. Each `listener` is a separate key namespace.
#[async_trait]
pub trait StateStore: Send + Sync {
    /// Returns the first `limit` entries in `range`, in key order.
    async fn scan_range(&self, listener: &str, range: KeyRange, limit: usize) -> Result<Vec<Entry>>;

    /// Returns the first `limit` entries in `range` and removes their keys from it, or `None` if it has no entries.
    async fn scan_next_page(&self, listener: &str, range: &mut KeyRange, limit: usize) -> Result<Option<Vec<Entry>>> {
        let page = self.scan_range(listener, range.clone(), limit).await?;
        let Some((last_key, _)) = page.last() else { return Ok(None) };
        *range = range.clone().with_start_after(last_key);
        Ok(Some(page))
    }

    /// Applies `writes` atomically and in order. A failed commit may be retried.
    async fn commit_writes(&self, listener: &str, writes: Arc<WriteBatch>) -> Result<()>;

    /// Returns the name of every listener that has state.
    async fn list_listeners(&self) -> Result<Vec<String>>;

    /// Atomically moves all state of `old_name` to `new_name`, which must have none.
    async fn rename_listener(&self, old_name: &str, new_name: &str) -> Result<()>;

    /// Atomically replaces values that no lease guards, except those that another agent has changed from `old_value`.
    /// The local store also erases the old values from its files.
    async fn replace_values(&self, _listener: &str, _replacements: Vec<Replacement>) -> Result<()> {
        Err(Error::new("only the process that holds the store can replace values", "report this as a bug"))
    }

    /// An error is permanent: the store's files were deleted, renamed or replaced, or cannot be opened again.
    async fn verify_files(&self) -> Result<()> {
        Ok(())
    }
}

/// Parses a stored JSON `value`. A failure is reported as corruption of the entry `key`.
pub fn decode_json<T: DeserializeOwned>(key: &[u8], value: &[u8]) -> Result<T> {
    serde_json::from_slice(value)
        .map_err(|error| create_corruption_error(format!("the entry {}: {error}", key.escape_ascii())))
}

/// Returns the permanent error for unreadable state. `detail` names the affected file or entry.
pub fn create_corruption_error(detail: impl std::fmt::Display) -> Error {
    Error::new(
        format!("the stored state is corrupt ({detail})"),
        "restore `stateDir` from a backup, or move it away to start with empty state, which can resend or skip rows",
    )
}

/// Returns the error for state whose `format` exceeds `FORMAT_VERSION`. `location` is a path or a database address.
pub fn create_newer_format_error(location: impl std::fmt::Display, format: impl std::fmt::Display) -> Error {
    let message =
        format!("the state in {location} has format {format}, and this rowcast supports up to {FORMAT_VERSION}");
    Error::new(message, "use the newer rowcast that wrote it")
}
