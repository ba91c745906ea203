//! Prevents the removal of a buffer whose topic still contains the listener's rows: the source's position has passed
//! them, so they would never be sent. The listener's state records the buffer, for a check after it is unconfigured.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::adapters::STREAM_NAME_KEY;
use super::role::PipelineRole;
use super::settings::SETTINGS_BY_BROKERS;
use super::stream::{BufferSettings, Stream};
use crate::diagnostics::{Error, Result};
use crate::pipeline::ListenerConfig;
use crate::runtime::lock_mutex;
use crate::state::{ListenerState, Store, WriteBatch};

const LOCATION_KEY: &str = "target/buffer";
/// The client properties that are stored. Any other may be a secret.
const STORED_PROPERTIES: [&str; 4] =
    ["security.protocol", "ssl.ca.location", "ssl.certificate.location", "ssl.key.location"];
const BACKLOG_FIX: &str = "restore the `buffer` until its senders have emptied the topic (`rowcast run --once` does that), \
                           then change it; to discard those rows instead, start once with `buffer = abandon`";
const UNKNOWN_BACKLOG_FIX: &str = "restore the `buffer`, start the agent, and change it by a reload when the topic is empty; \
                                   if the topic is already empty or gone, start once with `buffer = abandon`";

#[derive(PartialEq, Serialize, Deserialize)]
struct BufferLocation {
    brokers: String,
    topic: String,
    group: String,
    name: String,
    properties: BTreeMap<String, String>,
}

impl BufferLocation {
    fn from_stream(stream: &Stream) -> Self {
        let mut properties = stream.settings.properties.clone();
        properties.retain(|name, _| STORED_PROPERTIES.contains(&name.as_str()));
        let Stream { name, topic, group, .. } = stream;
        Self {
            brokers: stream.settings.brokers.clone(),
            topic: topic.clone(),
            group: group.clone(),
            name: name.clone(),
            properties,
        }
    }

    async fn has_backlog(&self) -> Result<bool, String> {
        let loaded_settings = lock_mutex(&SETTINGS_BY_BROKERS).get(&self.brokers).cloned();
        let settings = match loaded_settings {
            Some(settings) => settings,
            None if self.properties.get("security.protocol").is_some_and(|protocol| protocol.starts_with("sasl")) => {
                return Err("the SASL password that is needed to check is not stored".into());
            }
            None => BufferSettings::from_connection(self.brokers.clone(), self.properties.clone())
                .ok_or("this rowcast was built without Kafka")?,
        };
        let broker = settings.broker;
        let name = self.name.clone();
        let topic = self.topic.clone();
        let group = self.group.clone();
        broker
            .has_backlog(Stream { settings, name, topic, group, has_output_committer: false })
            .await
            .map_err(|error| error.message)
    }
}

/// Fails if running with `role` would leave undelivered rows in the listener's previous buffer.
pub async fn verify_no_undelivered_rows(role: &PipelineRole, state: &ListenerState) -> Result<()> {
    let new_location = match role {
        PipelineRole::Unbuffered => None,
        PipelineRole::Reader { stream, .. } => Some(BufferLocation::from_stream(stream)),
        PipelineRole::Sender(_) | PipelineRole::BufferAbandoned => return Ok(()),
    };
    let Some(previous_location) = state.get_json::<BufferLocation>(LOCATION_KEY).await? else {
        if new_location.is_none() && state.get(STREAM_NAME_KEY).await?.is_some() {
            let message = "it had a Kafka buffer that may still hold rows, and its state does not record which topic";
            return Err(Error::new(message, UNKNOWN_BACKLOG_FIX));
        }
        return Ok(());
    };
    let has_undelivered_rows = match new_location.filter(|new_location| new_location.topic == previous_location.topic) {
        None => previous_location.has_backlog().await,
        Some(new_location) if new_location.brokers == previous_location.brokers => return Ok(()),
        // New addresses of the same cluster show the same backlog, and its old addresses may no longer respond.
        Some(new_location) => {
            Ok(previous_location.has_backlog().await == Ok(true) && new_location.has_backlog().await != Ok(true))
        }
    };
    let description =
        format!("its previous buffer, the Kafka topic {} at {},", previous_location.topic, previous_location.brokers);
    match has_undelivered_rows {
        Ok(false) => Ok(()),
        Ok(true) => Err(Error::new(format!("{description} still holds rows that were not sent"), BACKLOG_FIX)),
        Err(cause) => Err(Error::new(format!("{description} may still hold rows: {cause}"), UNKNOWN_BACKLOG_FIX)),
    }
}

/// Verifies and stores the buffer location. Call before the listener's pipeline starts, while no earlier one runs.
pub async fn record_buffer(role: &PipelineRole, state: &ListenerState) -> Result<()> {
    verify_no_undelivered_rows(role, state).await?;
    let previous_location = state.get_json::<BufferLocation>(LOCATION_KEY).await?;
    let mut writes = WriteBatch::default();
    match role {
        PipelineRole::Reader { stream, .. } => {
            let location = BufferLocation::from_stream(stream);
            if previous_location.as_ref() != Some(&location) {
                writes.put_json(LOCATION_KEY, &location);
            }
        }
        PipelineRole::Unbuffered | PipelineRole::BufferAbandoned
            if previous_location.is_some() || state.get(STREAM_NAME_KEY).await?.is_some() =>
        {
            [LOCATION_KEY, STREAM_NAME_KEY].into_iter().for_each(|key| writes.delete_key(key));
        }
        _ => {}
    }
    if writes.is_empty() { Ok(()) } else { state.commit_writes(writes).await }
}

/// Rejects a reload that would leave undelivered rows, while the running senders can still empty the topic.
pub async fn verify_buffer_changes(listeners: &[Arc<ListenerConfig>], store: &Store) -> Result<()> {
    for listener in listeners {
        listener
            .buffer_role
            .verify_no_undelivered_rows(&store.get_listener_state(listener.get_name()))
            .await
            .map_err(|error| error.with_location(listener.get_name()))?;
    }
    Ok(())
}
