//! One listener's stream of messages, and the contract of the broker that stores it.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use tokio_util::sync::CancellationToken;

use crate::contracts::{Context, Source, Target};
use crate::diagnostics::{Report, Result};
use crate::pipeline::SenderSettings;
use crate::state::ListenerState;

/// The reader's values that are included in its messages.
#[cfg_attr(not(feature = "kafka"), expect(dead_code, reason = "only a broker reads it"))]
pub struct ReaderIdentity {
    /// Identifies the listener's generation.
    pub seed: u64,
    /// The target's secret, which must be the same for every sender. It is empty for most targets.
    pub secret: Vec<u8>,
}

/// A message broker that stores rows between a reader and its senders.
#[async_trait]
pub trait Broker: Send + Sync {
    /// Verifies that the topic is reachable, without reading or writing a message.
    async fn check_stream(&self, stream: &Arc<Stream>, report: &mut Report) -> Result<()>;

    /// Returns true if the topic contains a row of `stream` that its senders have not completed.
    async fn has_backlog(&self, stream: Stream) -> Result<bool>;

    /// Returns a target that accepts packets, and reports delivery once the broker has acknowledged them.
    fn create_producer(
        &self,
        stream: &Arc<Stream>,
        reader_identity: ReaderIdentity,
        state: &ListenerState,
    ) -> Arc<dyn Target>;

    /// Opens the whole `stream` as a source, for a single-sender pipeline.
    async fn open_source(&self, stream: &Arc<Stream>, context: Context) -> Result<Box<dyn Source>>;

    /// Runs the pipeline of `sender` on the partitions of `stream` that are assigned to it, until `shutdown`.
    async fn run_sender(
        &self,
        stream: &Arc<Stream>,
        sender: &SenderSettings,
        context: &Context,
        shutdown: &CancellationToken,
    ) -> Result<()>;
}

/// In `topic` and `groupId`, it is replaced by the name of the stream.
pub const LISTENER_PLACEHOLDER: &str = "{listener}";

/// Selects which pipelines of a buffered listener this agent runs: the reader, the sender or both.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    Read,
    Send,
    Both,
}

/// The validated `buffer.kafka` block, which several listeners may share.
pub struct BufferSettings {
    pub broker: &'static dyn Broker,
    pub brokers: String,
    pub(super) topic: String,
    pub(super) group: String,
    pub role: Role,
    #[cfg_attr(not(feature = "kafka"), expect(dead_code, reason = "only a broker reads it"))]
    pub session_timeout: Duration,
    pub max_message_bytes: usize,
    /// librdkafka client properties, including secrets.
    pub properties: BTreeMap<String, String>,
    pub fingerprint: u64,
}

/// The topic, consumer group and name that identify one listener's messages.
pub struct Stream {
    pub settings: Arc<BufferSettings>,
    pub name: String,
    pub topic: String,
    /// Each listener has its own group, so that an unavailable target blocks no other listener.
    pub group: String,
    /// True if the target publishes its output, as a file target does. The listener then has one sender.
    pub has_output_committer: bool,
}

/// True if Kafka allows `character` in a topic name.
pub fn is_topic_char(character: char) -> bool {
    character.is_ascii_alphanumeric() || matches!(character, '.' | '_' | '-')
}

impl Stream {
    /// Substitutes `name` for `{listener}` in the topic and group. A group without the placeholder gets it as a suffix.
    pub fn new(settings: &Arc<BufferSettings>, name: String, has_output_committer: bool) -> Self {
        let topic = settings.topic.replace(LISTENER_PLACEHOLDER, &name.replace(|c| !is_topic_char(c), "_"));
        let group = match settings.group.contains(LISTENER_PLACEHOLDER) {
            true => settings.group.replace(LISTENER_PLACEHOLDER, &name),
            false => format!("{}.{name}", settings.group),
        };
        Self { settings: settings.clone(), name, topic, group, has_output_committer }
    }

    /// Returns the topic and the broker addresses, for messages.
    pub fn get_description(&self) -> String {
        format!("the Kafka topic {} at {}", self.topic, self.settings.brokers)
    }
}
