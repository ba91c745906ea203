//! The validated settings of one listener.

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use futures_util::future::BoxFuture;
use tokio_util::sync::CancellationToken;

use super::schedule::Schedule;
use crate::config::Section;
use crate::contracts::{Context, RunObserver, SourceConfig, TargetConfig, TransformChain};
use crate::delivery::DeliveryOptions;
use crate::diagnostics::Result;
use crate::state::{DeadLetterUsage, ListenerState};

/// The listener settings that can be read without secrets.
#[derive(Clone, Debug, Default)]
pub struct ListenerOutline {
    pub name: String,
    pub expected_row_interval: Option<Duration>,
}

/// The validated settings of one listener.
#[derive(Clone)]
pub struct ListenerConfig {
    pub outline: ListenerOutline,
    pub schedule: Schedule,
    /// The number of acknowledgements that triggers a commit (`offsetFlush`).
    pub commit_threshold: usize,
    /// Delivery is put on hold when the dead letters reach this count or size.
    pub dead_letter_limit: DeadLetterUsage,
    pub source: Arc<dyn SourceConfig>,
    pub chain: Arc<TransformChain>,
    pub target: Arc<dyn TargetConfig>,
    pub buffer_role: Arc<dyn BufferRole>,
    /// Equal across loads if no setting or tracked file of this listener changed.
    pub fingerprint: u64,
    /// Set only for a listener that was created through an API, which keeps a history of its runs.
    pub run_observer: Option<Arc<dyn RunObserver>>,
}

impl ListenerConfig {
    /// Returns the unique name under which the listener's state is stored.
    pub fn get_name(&self) -> &str {
        &self.outline.name
    }
}

impl ListenerOutline {
    /// Reads `name` and `expectEvery`. An invalid name is reported through `section`, and is empty in the result.
    pub fn parse(section: &Section) -> Self {
        let is_valid_name = |name: &str| !name.is_empty() && name.len() <= 100 && !name.contains(char::is_control);
        let name = section.get("name").require_value("name = signups");
        Self {
            name: name
                .parse("1 to 100 printable characters", |text| is_valid_name(text).then(|| text.to_owned()))
                .unwrap_or_default(),
            expected_row_interval: section.get("expectEvery").parse_nonzero_duration(),
        }
    }
}

/// The role of a pipeline relative to a buffer between the listener's source and its target.
#[async_trait]
pub trait BufferRole: Send + Sync {
    /// True if the pipeline delivers from a buffer to the target.
    fn is_sender(&self) -> bool;

    /// True if this agent leaves the listener's source to other agents.
    fn is_send_only(&self) -> bool;

    /// True if the target behind the buffer has an `OutputCommitter`.
    fn has_output_committer(&self) -> bool;

    /// Returns the state namespace of the sender that this agent runs for `listener`, if any. `agent_name` is set on a
    /// shared store.
    fn get_sender_namespace(&self, listener: &str, agent_name: Option<&str>) -> Option<String>;

    /// Returns the pipeline that owns the sender's `namespace`. `listener` is the pipeline that has this role.
    fn build_sender(&self, listener: &ListenerConfig, namespace: &str) -> ListenerConfig;

    /// Fails if starting in this role would strand rows in the buffer that `state` records.
    async fn verify_no_undelivered_rows(&self, state: &ListenerState) -> Result<()>;

    /// Verifies that no rows are stranded, and records the buffer in `state`. No earlier pipeline may be running.
    async fn record_buffer(&self, state: &ListenerState) -> Result<()>;

    /// Returns a task that replaces the polling pipeline, if the buffer assigns partitions to this sender.
    fn create_consumer<'a>(
        &'a self,
        sender: &'a SenderSettings,
        context: &'a Context,
        shutdown: &'a CancellationToken,
    ) -> Option<BoxFuture<'a, Result<()>>>;
}

/// What a buffer's consumer needs to run a delivery engine of its own.
pub struct SenderSettings {
    pub target: Arc<dyn TargetConfig>,
    pub delivery_options: DeliveryOptions,
    /// The maximum time for which a shutdown waits for in-flight requests.
    pub stop_timeout: Duration,
}
