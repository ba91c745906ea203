//! Generates the random secret that a target stores in its listener's state.

use super::listener_state::ListenerState;
use super::write_batch::WriteBatch;
use crate::diagnostics::{Error, Result};

/// Returns the secret under `key`. A new secret of 32 bytes is committed before it is returned.
pub async fn load_or_create_secret(state: &ListenerState, key: &str) -> Result<Vec<u8>> {
    // The `send` command can open a listener's target concurrently with the listener.
    static CREATION_LOCK: tokio::sync::Mutex<()> = tokio::sync::Mutex::const_new(());
    let _guard = CREATION_LOCK.lock().await;
    if let Some(secret) = state.get(key).await? {
        return Ok(secret);
    }
    let mut secret = vec![0; 32];
    let convert_error = |error| Error::new(format!("cannot generate random bytes: {error}"), "allow getrandom");
    getrandom::fill(&mut secret).map_err(convert_error)?;
    let mut writes = WriteBatch::default();
    writes.put_value(key, secret.clone());
    state.commit_writes(writes).await.map(|()| secret)
}
