//! The stored metadata of a listener, apart from its source's position: registration, summary and last error.

use chrono::{DateTime, Utc};
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::dead_letters::{DeadLetterMetadata, DeadLetterUsage};
use super::listener_state::ListenerState;
use super::write_batch::WriteBatch;
use crate::diagnostics::{ActiveError, Result, Status};

pub const REGISTRATION_KEY: &str = "listener";
const SUMMARY_KEY: &str = "summary";
const LAST_ERROR_KEY: &str = "lastError";

/// The identity of a listener, which is committed before the listener sends any row.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct ListenerRegistration {
    /// The source's identity.
    pub source: String,
    /// Identifies the listener and its generation in idempotency keys. A rename preserves it.
    #[serde(rename = "seed")]
    pub idempotency_seed: u64,
    #[serde(rename = "firstStart")]
    pub first_start_time: DateTime<Utc>,
}

impl ListenerRegistration {
    /// Returns `None` if the listener has never started.
    pub async fn load_registration(state: &ListenerState) -> Result<Option<Self>> {
        state.get_json(REGISTRATION_KEY).await
    }

    /// Creates the registration of a listener that has never started.
    pub fn new(name: &str, source: String) -> Self {
        Self { source, idempotency_seed: generate_seed(name), first_start_time: Utc::now() }
    }

    /// Gives resent rows new idempotency keys, so that the API does not discard them as duplicates.
    pub fn start_generation(self, name: &str, writes: &mut WriteBatch) {
        writes.put_json(REGISTRATION_KEY, &Self { idempotency_seed: generate_seed(name), ..self });
    }
}

fn generate_seed(name: &str) -> u64 {
    xxh3_64_with_seed(name.as_bytes(), fastrand::u64(..) ^ Utc::now().timestamp_micros().cast_unsigned())
}

/// The values that `rowcast status` prints while the agent is stopped. Delivery does not depend on them.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Summary {
    pub position: Option<String>,
    #[serde(rename = "lastRow")]
    pub last_row_time: Option<DateTime<Utc>>,
    #[serde(rename = "lastSuccess")]
    pub last_success_time: Option<DateTime<Utc>>,
}

impl Summary {
    /// Returns an empty summary if none is stored.
    pub async fn load_summary(state: &ListenerState) -> Result<Self> {
        Ok(state.get_json(SUMMARY_KEY).await?.unwrap_or_default())
    }

    /// Appends the summary to `writes`, so that it is committed together with the progress that it describes.
    pub fn write_summary(&self, writes: &mut WriteBatch) {
        writes.put_json(SUMMARY_KEY, self);
    }

    /// Overwrites the position, the row times and the dead letter count in `status`.
    pub fn update_status(&self, status: &mut Status, dead_letter_usage: DeadLetterUsage) {
        status.position.clone_from(&self.position);
        status.last_row_time = self.last_row_time;
        status.last_success_time = self.last_success_time;
        status.dead_letter_count = dead_letter_usage.row_count;
    }
}

/// Commits `active_error`, so that `rowcast status` can report it after the agent has stopped.
pub async fn store_last_error(state: &ListenerState, active_error: &ActiveError) -> Result<()> {
    let mut writes = WriteBatch::default();
    writes.put_json(LAST_ERROR_KEY, active_error);
    state.commit_writes(writes).await
}

/// Returns `status` with the stored values from `state`. A `last_error` that is already set is preserved.
pub async fn load_stored_status(state: &ListenerState, mut status: Status) -> Result<Status> {
    Summary::load_summary(state)
        .await?
        .update_status(&mut status, DeadLetterMetadata::load_metadata(state).await?.usage);
    status.first_start_time =
        ListenerRegistration::load_registration(state).await?.map(|registration| registration.first_start_time);
    if status.last_error.is_none() {
        status.last_error = state.get_json(LAST_ERROR_KEY).await?;
    }
    Ok(status)
}
