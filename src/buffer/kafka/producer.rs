//! The reader's target. Rows count as delivered only when every in-sync replica has acknowledged them.
//!
//! Within one producer, Kafka keeps each partition's messages in order and without gaps. After an error, the producer
//! is dropped with its queued messages, so a resent row is never written after a later row with the same key.
//!
//! A timeout is not an error: the broker may still write those messages. They stay queued in the same producer, and the
//! next attempt for those rows waits for the same acknowledgements.

use std::collections::HashMap;
use std::ffi::CStr;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use async_trait::async_trait;
use rdkafka::ClientContext;
use rdkafka::error::{KafkaError, KafkaResult, RDKafkaErrorCode as Code};
use rdkafka::message::{Header, OwnedHeaders};
use rdkafka::producer::{BaseRecord, DeliveryResult, Producer as _, ProducerContext, PurgeConfig, ThreadedProducer};
use tokio::sync::Notify;
use xxhash_rust::xxh3::xxh3_128;

use super::client::{ClientGuard, ConnectionErrorRecorder, build_client_config};
use super::headers::{
    ID_HEADER, LOCATION_HEADER, ROUTE_HEADER, RUN_END_HEADER, RunMarker, SECRET_HEADER, SINGLE_PARTITION,
    STREAM_HEADER, VERSION_HEADER,
};
use crate::buffer::packet::Packet;
use crate::buffer::stream::{ReaderIdentity, Stream};
use crate::contracts::{Request, RetryCause, SendOutcome, Target};
use crate::diagnostics::Result;
use crate::runtime::lock_mutex;

const ACK_TIMEOUT: Duration = Duration::from_secs(10);
const ACK_TIMEOUT_ERROR: KafkaError = KafkaError::Flush(Code::OperationTimedOut);

const PROPERTIES: &[(&str, &str)] = &[
    ("enable.idempotence", "true"),
    ("enable.gapless.guarantee", "true"),
    ("acks", "all"),
    ("message.timeout.ms", "0"),
    ("partitioner", "murmur2_random"),
    ("compression.type", "lz4"),
    ("linger.ms", "2"),
];

/// The acknowledgements of one request.
struct PendingAcks {
    remaining_count: AtomicUsize,
    failure: Mutex<Option<KafkaError>>,
    completion: Notify,
}

impl PendingAcks {
    async fn wait_for_acks(&self) -> KafkaResult<()> {
        let is_complete = tokio::time::timeout(ACK_TIMEOUT, self.completion.notified()).await.is_ok();
        match lock_mutex(&self.failure).take() {
            None if is_complete => Ok(()),
            failure => Err(failure.unwrap_or(ACK_TIMEOUT_ERROR)),
        }
    }
}

#[derive(Default)]
struct ProducerCallbacks {
    connection_errors: ConnectionErrorRecorder,
    /// The pending acknowledgements of requests that timed out, by idempotency key.
    pending_acks: Mutex<HashMap<u128, Arc<PendingAcks>>>,
}

impl ClientContext for ProducerCallbacks {
    fn error(&self, error: KafkaError, reason: &str) {
        self.connection_errors.record_error(&error, reason);
    }
}

impl ProducerContext for ProducerCallbacks {
    type DeliveryOpaque = Arc<PendingAcks>;

    fn delivery(&self, result: &DeliveryResult, acks: Arc<PendingAcks>) {
        if let Err((error, _)) = result {
            // One failure purges the other messages, whose errors do not contain the cause.
            let is_purge = |error: &KafkaError| {
                matches!(error.rdkafka_error_code(), Some(Code::PurgeQueue | Code::PurgeInflight | Code::Fatal))
            };
            let mut failure = lock_mutex(&acks.failure);
            if failure.as_ref().is_none_or(is_purge) {
                *failure = Some(error.clone());
            }
        }
        if acks.remaining_count.fetch_sub(1, Ordering::AcqRel) == 1 {
            acks.completion.notify_one();
        }
    }
}

type Client = ClientGuard<ThreadedProducer<ProducerCallbacks>>;

fn purge_messages(client: &Client) {
    client.purge(PurgeConfig::default().queue().inflight().non_blocking());
}

/// A `Target` that writes each packet of a request as one Kafka message.
pub struct Producer {
    stream: Arc<Stream>,
    reader_identity: ReaderIdentity,
    client: Mutex<Option<Arc<Client>>>,
}

impl Producer {
    /// The librdkafka client is created at the first request.
    pub fn new(stream: Arc<Stream>, reader_identity: ReaderIdentity) -> Self {
        Self { stream, reader_identity, client: Mutex::default() }
    }

    fn get_or_create_client(&self) -> KafkaResult<Arc<Client>> {
        let mut current_client = lock_mutex(&self.client);
        if let Some(client) = &*current_client {
            return Ok(client.clone());
        }
        let client = build_client_config(&self.stream, PROPERTIES).create_with_context(ProducerCallbacks::default())?;
        Ok(current_client.insert(Arc::new(ClientGuard::new(client))).clone())
    }

    /// Calls `write_messages` unless the messages of `key` are already queued, then waits for `message_count` acks.
    async fn produce_messages(
        &self,
        key: u128,
        message_count: usize,
        write_messages: impl FnOnce(&MessageWriter) -> KafkaResult<()>,
    ) -> SendOutcome {
        let client = match self.get_or_create_client() {
            Ok(client) => client,
            Err(kafka_error) => {
                return SendOutcome::Hold(ConnectionErrorRecorder::default().convert_error(&self.stream, &kafka_error));
            }
        };
        let pending_acks = lock_mutex(&client.context().pending_acks).remove(&key);
        let is_queued = pending_acks.is_some();
        let acks = pending_acks.unwrap_or_else(|| {
            Arc::new(PendingAcks {
                remaining_count: message_count.into(),
                failure: Mutex::default(),
                completion: Notify::new(),
            })
        });
        let enqueue_result = if is_queued {
            Ok(())
        } else {
            write_messages(&MessageWriter { stream: &self.stream, client: &client, acks: &acks })
        };
        let ack_result = if enqueue_result.is_ok() { acks.wait_for_acks().await } else { enqueue_result };
        crate::runtime::check_failpoint!("kafka.after_produce");
        let Err(kafka_error) = ack_result else { return SendOutcome::Delivered };
        let error = client.context().connection_errors.convert_error(&self.stream, &kafka_error);
        if kafka_error == ACK_TIMEOUT_ERROR && error.is_transient {
            lock_mutex(&client.context().pending_acks).insert(key, acks);
        } else {
            lock_mutex(&self.client).take_if(|current_client| Arc::ptr_eq(current_client, &client));
            purge_messages(&client);
        }
        match kafka_error.rdkafka_error_code() {
            Some(code @ (Code::MessageSizeTooLarge | Code::MessageBatchTooLarge)) => {
                SendOutcome::Rejected { response: format!("Kafka: {code}"), is_too_large: true }
            }
            _ if error.is_transient => SendOutcome::Retry { cause: RetryCause::Unknown, error, retry_after: None },
            _ => SendOutcome::Hold(error),
        }
    }

    /// Writes `marker` to `SINGLE_PARTITION`, and waits for its acknowledgement.
    pub async fn write_run_marker(&self, marker: &RunMarker) -> Result<()> {
        let marker = serde_json::to_vec(marker).expect("a run marker is serializable");
        self.produce_messages(xxh3_128(&marker), 1, |writer| {
            writer.enqueue_message(None, true, &[(RUN_END_HEADER, &marker)], b"")
        })
        .await
        .into_error()
        .map_or(Ok(()), Err)
    }
}

struct MessageWriter<'a> {
    stream: &'a Stream,
    client: &'a Client,
    acks: &'a Arc<PendingAcks>,
}

impl MessageWriter<'_> {
    fn enqueue_message(
        &self,
        key: Option<u64>,
        needs_total_order: bool,
        headers: &[(&CStr, &[u8])],
        body: &[u8],
    ) -> KafkaResult<()> {
        let headers = [(STREAM_HEADER, self.stream.name.as_bytes())]
            .iter()
            .chain(headers.iter().filter(|(_, value)| !value.is_empty()))
            .fold(OwnedHeaders::new(), |headers, &(name, value)| {
                headers.insert(Header { key: &name.to_string_lossy(), value: Some(value) })
            });
        let key = key.map(|key| format!("{key:016x}"));
        let partition = (self.stream.has_output_committer || needs_total_order).then_some(SINGLE_PARTITION);
        let record = BaseRecord::with_opaque_to(&self.stream.topic, self.acks.clone()).payload(body).headers(headers);
        self.client.send(BaseRecord { key: key.as_ref(), partition, ..record }).map_err(|(error, _)| error)
    }
}

impl Drop for Producer {
    /// Purges queued messages, which must not be written after the listener has moved to another agent.
    fn drop(&mut self) {
        lock_mutex(&self.client).iter().for_each(|client| purge_messages(client));
    }
}

#[async_trait]
impl Target for Producer {
    async fn send_request(&self, request: Request) -> SendOutcome {
        let write_messages = |writer: &MessageWriter| {
            request.bodies.iter().try_for_each(|packet_bytes| {
                let Packet { id, key, version, needs_total_order, location, route, body } =
                    Packet::from_bytes(packet_bytes);
                let version =
                    version.map_or(String::new(), |version| format!("{:016x}{:016x}", version.key, version.id));
                let id = format!("{:032x}", crate::buffer::packet::compute_message_id(id, self.reader_identity.seed));
                let headers = [
                    (ID_HEADER, id.as_bytes()),
                    (LOCATION_HEADER, location.as_bytes()),
                    (ROUTE_HEADER, route),
                    (VERSION_HEADER, version.as_bytes()),
                    (SECRET_HEADER, &self.reader_identity.secret),
                ];
                writer.enqueue_message(key, needs_total_order, &headers, body)
            })
        };
        self.produce_messages(request.idempotency_key, request.bodies.len(), write_messages).await
    }
}
