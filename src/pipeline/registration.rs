//! Registers a listener in the store before it sends its first row.

use super::listener::Listener;
use crate::diagnostics::{Error, Result};
use crate::state::{ListenerRegistration, REGISTRATION_KEY, Store, WriteBatch};

/// Loads or creates the registration of `listener`.
pub async fn ensure_registration(listener: &Listener) -> Result<ListenerRegistration> {
    let Listener { store, config, configured_names, .. } = listener;
    let (name, source) = (config.get_name(), config.source.get_identity());
    let state = store.get_listener_state(name);
    let registration = match ListenerRegistration::load_registration(&state).await? {
        Some(stored_registration) if stored_registration.source == source => return Ok(stored_registration),
        Some(stored_registration) => ListenerRegistration { source, ..stored_registration },
        None => {
            // A listener with a run observer has a generated name, so a new name is never a rename.
            if config.run_observer.is_none() {
                reject_renamed_listener(store, name, &source, configured_names).await?;
            }
            ListenerRegistration::new(name, source)
        }
    };
    let mut writes = WriteBatch::default();
    writes.put_json(REGISTRATION_KEY, &registration);
    state.commit_writes(writes).await?;
    Ok(registration)
}

/// A new listener name for an existing source would skip or resend the rows after the old position.
async fn reject_renamed_listener(store: &Store, name: &str, source: &str, configured_names: &[String]) -> Result<()> {
    for old_name in store.backend.list_listeners().await?.iter().filter(|old_name| !configured_names.contains(old_name))
    {
        if ListenerRegistration::load_registration(&store.get_listener_state(old_name))
            .await?
            .is_some_and(|orphan| orphan.source == source)
        {
            return Err(Error::new(
                format!(
                    "the listener \"{old_name}\" is no longer in the configuration, but has a position in the same source"
                ),
                format!(
                    "if it was renamed, run `rowcast offsets move {old_name} {name}`; \
    to discard its position instead, run `rowcast offsets reset {old_name}`"
                ),
            ));
        }
    }
    Ok(())
}
