//! Configuration, error conversion and shutdown of librdkafka clients, shared by producers and consumers.

use std::ops::Deref;
use std::sync::Mutex;
use std::time::Duration;

use rdkafka::consumer::{BaseConsumer, Consumer, ConsumerContext};
use rdkafka::error::{KafkaError, KafkaResult, RDKafkaErrorCode as Code};
use rdkafka::{ClientConfig, ClientContext};

use crate::buffer::shutdown::OPEN_CLIENTS;
use crate::buffer::stream::Stream;
use crate::diagnostics::{Error, Result};
use crate::runtime::lock_mutex;

/// The timeout of blocking metadata, offset and commit requests.
pub const REQUEST_TIMEOUT: Duration = Duration::from_secs(5);

/// The user's properties are applied after `defaults`, so they override them.
pub fn build_client_config(stream: &Stream, defaults: &[(&str, &str)]) -> ClientConfig {
    let mut config = ClientConfig::new();
    config.set("bootstrap.servers", &stream.settings.brokers).set("client.id", "rowcast");
    config.set("message.max.bytes", stream.settings.max_message_bytes.to_string());
    config.set("topic.metadata.propagation.max.ms", "3000").set("topic.metadata.refresh.interval.ms", "10000");
    config.set("reconnect.backoff.max.ms", "2000").set("socket.keepalive.enable", "true");
    config.set("socket.nagle.disable", "true").set("log.connection.close", "false");
    defaults.iter().for_each(|(name, value)| _ = config.set(*name, *value));
    stream.settings.properties.iter().for_each(|(name, value)| _ = config.set(name, value));
    config
}

/// Stores librdkafka's last connection error, because its request errors omit that cause.
#[derive(Default)]
pub struct ConnectionErrorRecorder(Mutex<Option<(Code, String)>>);

impl ConnectionErrorRecorder {
    /// Ignores `AllBrokersDown` and `PartitionEOF`, which would overwrite a more specific error.
    pub fn record_error(&self, error: &KafkaError, reason: &str) {
        if let Some(code) =
            error.rdkafka_error_code().filter(|code| !matches!(code, Code::AllBrokersDown | Code::PartitionEOF))
        {
            // A failed TLS handshake can be reported as a generic transport failure.
            let code = if reason.contains("SSL routines") && reason.contains("HANDSHAKE") { Code::SSL } else { code };
            *lock_mutex(&self.0) = Some((code, reason.to_owned()));
        }
    }

    /// Reports the recorded connection error instead of `error` if the latter is generic or has the same code.
    pub fn convert_error(&self, stream: &Stream, error: &KafkaError) -> Error {
        let is_generic_code = |code| {
            matches!(code, Code::AllBrokersDown | Code::BrokerTransportFailure | Code::OperationTimedOut | Code::Fatal)
        };
        let last_error = lock_mutex(&self.0).clone();
        let (code, cause) = match (error.rdkafka_error_code(), last_error) {
            (Some(code), Some(last_error)) if is_generic_code(code) || code == last_error.0 => last_error,
            (Some(code), _) => (code, code.to_string()),
            (None, _) => (Code::InvalidArgument, error.to_string()),
        };
        let message = format!("cannot use {}: {cause}", stream.get_description());
        match code {
            Code::Authentication | Code::SaslAuthenticationFailed | Code::UnsupportedSASLMechanism => {
                Error::new(message, "correct `mechanism`, `user` and `password` in `buffer.kafka.sasl`")
            }
            Code::SSL => Error::new(message, "check `buffer.kafka.tls`; for a private CA, set its `caFile`"),
            Code::TopicAuthorizationFailed | Code::GroupAuthorizationFailed | Code::ClusterAuthorizationFailed => {
                Error::new(
                    message,
                    format!("grant this user read and write access to the topic and the group {}", stream.group),
                )
            }
            Code::UnknownTopic | Code::UnknownTopicOrPartition => {
                Error::new(message, "create the topic, with at least as many partitions as there will be senders")
            }
            Code::InvalidArgument | Code::InvalidSessionTimeout => Error::new(message, "correct `buffer.kafka`"),
            _ => Error::new_transient(
                message,
                "no data is lost and rowcast retries; if this persists, check the brokers",
            ),
        }
    }
}

impl ClientContext for ConnectionErrorRecorder {
    fn error(&self, error: KafkaError, reason: &str) {
        self.record_error(&error, reason);
    }
}

impl ConsumerContext for ConnectionErrorRecorder {}

/// A consumer for blocking requests, which joins no group.
pub type BlockingConsumer = BaseConsumer<ConnectionErrorRecorder>;

/// Connects lazily. `defaults` is passed to `build_client_config`.
pub fn create_blocking_consumer(stream: &Stream, defaults: &[(&str, &str)]) -> Result<BlockingConsumer> {
    build_client_config(stream, defaults)
        .create_with_context(ConnectionErrorRecorder::default())
        .map_err(|error| ConnectionErrorRecorder::default().convert_error(stream, &error))
}

/// Returns the partition ids of `topic`. It takes a consumer, because a producer's request would create the topic.
pub fn fetch_partition_ids(consumer: &BlockingConsumer, topic: &str) -> KafkaResult<Vec<i32>> {
    let metadata = consumer.fetch_metadata(Some(topic), REQUEST_TIMEOUT)?;
    let topic = metadata.topics().first().ok_or(KafkaError::MetadataFetch(Code::UnknownTopic))?;
    match topic.error() {
        Some(error) => Err(KafkaError::MetadataFetch(error.into())),
        None => Ok(topic.partitions().iter().map(|partition| partition.id()).collect()),
    }
}

/// Drops a client on another thread, because closing it blocks. The process waits for that thread before it exits.
pub struct ClientGuard<T: Send + 'static> {
    client: Option<(T, Option<tokio::sync::RwLockReadGuard<'static, ()>>)>,
}

impl<T: Send> ClientGuard<T> {
    /// Holds a read lock on `OPEN_CLIENTS` until `client` has closed.
    pub fn new(client: T) -> Self {
        Self { client: Some((client, OPEN_CLIENTS.try_read().ok())) }
    }
}

impl<T: Send> Deref for ClientGuard<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.client.as_ref().expect("`client` is taken only in `drop`").0
    }
}

impl<T: Send> Drop for ClientGuard<T> {
    fn drop(&mut self) {
        let client = self.client.take();
        _ = std::thread::Builder::new().spawn(move || drop(client));
    }
}
