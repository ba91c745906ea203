//! Deletes the state of a listener that is no longer configured.

use crate::diagnostics::{Error, Result, text};
use crate::sources::file::find_claim_directory;
use crate::state::{DeadLetterMetadata, KeyRange, Store, WriteBatch};

/// Deletes the state of a listener that was removed from the configuration. Fails if it has dead letters.
pub async fn delete_listener_state(store: &Store, name: &str) -> Result<()> {
    let state = store.get_listener_state(name);
    let dead_letter_count = DeadLetterMetadata::load_metadata(&state).await?.usage.row_count;
    if dead_letter_count > 0 {
        return Err(Error::new(
            format!("\"{name}\" still has {}", text::format_count(dead_letter_count, "dead letter")),
            format!("inspect them with `rowcast dead-letters list {name}`, and then `drop` them"),
        ));
    }
    let claim_directory = find_claim_directory(store.get_directory(), &state).await?;
    let mut writes = WriteBatch::default();
    writes.delete_range(KeyRange::new_unbounded());
    state.commit_writes(writes).await?;
    if let Some(directory) = claim_directory {
        _ = tokio::fs::remove_dir_all(directory).await;
    }
    Ok(())
}
