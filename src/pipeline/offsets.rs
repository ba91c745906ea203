//! Manual changes to a listener's position. The listener must not be running during a change.

use super::listener::Listener;
use super::registration::ensure_registration;
use crate::contracts::PositionChange;
use crate::diagnostics::{Error, Result};
use crate::state::{ACKNOWLEDGED_PREFIX, KeyRange, ListenerRegistration, Store, Summary};

/// Returns a description of the rows that `requested_position` resends or skips. Resent rows get new idempotency keys.
pub async fn set_position(listener: &Listener, requested_position: PositionChange) -> Result<String> {
    let registration = ensure_registration(listener).await?;
    let context = listener.create_context(true);
    let state = context.state.clone();
    let (checkpoint, effect_description) =
        listener.config.source.prepare_position_change(context, requested_position).await?;
    let mut writes = checkpoint.writes;
    writes.delete_range(KeyRange::from_prefix(ACKNOWLEDGED_PREFIX));
    registration.start_generation(state.get_listener_name(), &mut writes);
    Summary { position: checkpoint.position, ..Summary::load_summary(&state).await? }.write_summary(&mut writes);
    state.commit_writes(writes).await?;
    Ok(effect_description)
}

/// Moves the state of `old_name` to `new_name`. Fails if `new_name` already has state.
pub async fn rename_listener(store: &Store, old_name: &str, new_name: &str) -> Result<()> {
    if ListenerRegistration::load_registration(&store.get_listener_state(new_name)).await?.is_some() {
        return Err(Error::new(
            format!("\"{new_name}\" already has a position, which the move would overwrite"),
            "give the listener an unused name, and move the position to that name",
        ));
    }
    store.backend.rename_listener(old_name, new_name).await
}
