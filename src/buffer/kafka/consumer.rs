//! A sender's consumer group membership. A rebalance is not completed in librdkafka's callback but returned as an
//! event, so that partitions are unassigned only after the in-flight requests have completed and been committed.

use std::pin::pin;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::task::Poll;

use rdkafka::consumer::{BaseConsumer, CommitMode, Consumer, ConsumerContext, StreamConsumer};
use rdkafka::error::{KafkaError, KafkaResult, RDKafkaErrorCode as Code};
use rdkafka::message::BorrowedMessage;
use rdkafka::types::RDKafkaRespErr;
use rdkafka::{ClientContext, Offset, TopicPartitionList};
use serde_json::Value;

use super::client::{ClientGuard, ConnectionErrorRecorder, REQUEST_TIMEOUT, build_client_config};
use super::offset_tracker::OffsetTracker;
use crate::buffer::stream::Stream;
use crate::diagnostics::{self, Error, Monitor, Result, text};
use crate::runtime::lock_mutex;

const PROPERTIES: &[(&str, &str)] = &[
    ("enable.auto.commit", "false"),
    ("enable.partition.eof", "true"),
    ("auto.offset.reset", "earliest"),
    ("partition.assignment.strategy", "range"),
    ("allow.auto.create.topics", "true"),
    ("check.crcs", "true"),
    ("queued.min.messages", "20000"),
    ("queued.max.messages.kbytes", "4096"),
    ("fetch.queue.backoff.ms", "10"),
    ("statistics.interval.ms", "1000"),
];

/// A result of polling the consumer.
pub enum ConsumerEvent<'a> {
    Message(BorrowedMessage<'a>),
    /// The partition currently has no more messages.
    PartitionEof(i32),
    /// The caller must respond with `assign_partitions`.
    Assigned(Vec<i32>),
    /// The caller must respond with `unassign_partitions`.
    Revoked,
    Error(KafkaError),
}

/// True for errors from which librdkafka recovers. After any other, it may have skipped messages and must be replaced.
pub fn is_connection_error(error: &KafkaError) -> bool {
    use Code::*;
    let codes = [AllBrokersDown, BrokerTransportFailure, Resolve, OperationTimedOut, SSL, Authentication];
    error.rdkafka_error_code().is_some_and(|code| codes.contains(&code))
}

struct ConsumerCallbacks {
    connection_errors: ConnectionErrorRecorder,
    monitor: Arc<Monitor>,
    /// Always `Assigned` or `Revoked`. The next rebalance event occurs only after this one is handled.
    pending_rebalance: Mutex<Option<ConsumerEvent<'static>>>,
    is_closing: AtomicBool,
}

impl ClientContext for ConsumerCallbacks {
    fn error(&self, error: KafkaError, reason: &str) {
        self.connection_errors.record_error(&error, reason);
    }

    fn stats_raw(&self, statistics: &[u8]) {
        fn iter_values(object: &Value) -> impl Iterator<Item = &Value> {
            object.as_object().into_iter().flat_map(|object| object.values())
        }
        if self.is_closing.load(Ordering::Relaxed) {
            return;
        }
        let statistics: Value = serde_json::from_slice(statistics).unwrap_or_default();
        let partitions = iter_values(&statistics["topics"]).flat_map(|topic| iter_values(&topic["partitions"]));
        let lag: u64 = partitions
            .filter(|element| element["desired"] == true)
            .flat_map(|element| element["consumer_lag"].as_u64())
            .sum();
        let label = format!("{} in Kafka", text::format_count(lag, "message"));
        self.monitor.lock_status().progress = (lag > 0).then_some(diagnostics::Progress { label, fraction: None });
    }
}

impl ConsumerContext for ConsumerCallbacks {
    fn rebalance(&self, consumer: &BaseConsumer<Self>, kind: RDKafkaRespErr, partitions: &mut TopicPartitionList) {
        if self.is_closing.load(Ordering::Relaxed) {
            _ = consumer.unassign();
        } else if kind == RDKafkaRespErr::RD_KAFKA_RESP_ERR__ASSIGN_PARTITIONS {
            *lock_mutex(&self.pending_rebalance) = Some(ConsumerEvent::Assigned(
                partitions.elements().iter().map(|element| element.partition()).collect(),
            ));
        } else {
            *lock_mutex(&self.pending_rebalance) = Some(ConsumerEvent::Revoked);
        }
    }
}

struct UnassignGuard(StreamConsumer<ConsumerCallbacks>);

impl Drop for UnassignGuard {
    /// Closing blocks indefinitely on an unhandled rebalance, so both the assignment and the revocation are completed.
    fn drop(&mut self) {
        self.0.context().is_closing.store(true, Ordering::Relaxed);
        _ = self.0.assign(&TopicPartitionList::new());
        _ = self.0.unassign();
    }
}

/// An async wrapper of a librdkafka consumer. Clones share one client.
#[derive(Clone)]
pub struct GroupConsumer {
    pub stream: Arc<Stream>,
    client: Arc<ClientGuard<UnassignGuard>>,
}

impl GroupConsumer {
    /// Does not join the group. The consumer lag is reported to `monitor`.
    pub fn new(stream: &Arc<Stream>, monitor: &Arc<Monitor>) -> Result<Self> {
        let session_timeout_ms = stream.settings.session_timeout.as_millis();
        let heartbeat_interval_ms = (session_timeout_ms / 10).min(1000).to_string();
        let session_timeout_ms = session_timeout_ms.to_string();
        let group_properties = [
            ("group.id", &*stream.group),
            ("session.timeout.ms", &session_timeout_ms),
            ("heartbeat.interval.ms", &heartbeat_interval_ms),
        ];
        let callbacks = ConsumerCallbacks {
            connection_errors: ConnectionErrorRecorder::default(),
            monitor: monitor.clone(),
            pending_rebalance: Mutex::default(),
            is_closing: AtomicBool::new(false),
        };
        let consumer = build_client_config(stream, &[PROPERTIES, &group_properties].concat())
            .create_with_context(callbacks)
            .map_err(|error| ConnectionErrorRecorder::default().convert_error(stream, &error))?;
        Ok(Self { stream: stream.clone(), client: Arc::new(ClientGuard::new(UnassignGuard(consumer))) })
    }

    /// Subscribes to the topic. The assignment arrives later, as `ConsumerEvent::Assigned`.
    pub fn join_group(&self) -> Result<()> {
        self.get_consumer().subscribe(&[&self.stream.topic]).map_err(|error| self.convert_error(&error))
    }

    fn get_consumer(&self) -> &StreamConsumer<ConsumerCallbacks> {
        &self.client.0
    }

    /// Includes this client's last connection error, if that is more specific than `error`.
    pub fn convert_error(&self, error: &KafkaError) -> Error {
        self.get_consumer().context().connection_errors.convert_error(&self.stream, error)
    }

    /// Returns a pending rebalance event before any message. Cancel safe.
    pub async fn receive_event(&self) -> ConsumerEvent<'_> {
        let mut receive_result = pin!(self.get_consumer().recv());
        let to_event = |receive_result| match receive_result {
            Ok(message) => ConsumerEvent::Message(message),
            Err(KafkaError::PartitionEOF(partition)) => ConsumerEvent::PartitionEof(partition),
            Err(error) => ConsumerEvent::Error(error),
        };
        std::future::poll_fn(|context| {
            let rebalance = lock_mutex(&self.get_consumer().context().pending_rebalance).take();
            rebalance.map_or_else(|| receive_result.as_mut().poll(context).map(to_event), Poll::Ready)
        })
        .await
    }

    /// Runs `operation` on a blocking thread.
    async fn run_blocking<T: Send + 'static>(
        &self,
        operation: impl FnOnce(&Self) -> KafkaResult<T> + Send + 'static,
    ) -> KafkaResult<T> {
        let group_consumer = self.clone();
        tokio::task::spawn_blocking(move || operation(&group_consumer)).await.unwrap_or(Err(KafkaError::Canceled))
    }

    /// Starts reading `partitions` at `offset`, or else at the committed offsets. Returns the completed offsets.
    pub async fn assign_partitions(&self, partitions: Vec<i32>, offset: Option<i64>) -> Result<OffsetTracker> {
        let assign_partitions = move |group_consumer: &Self| {
            let (consumer, topic) = (group_consumer.get_consumer(), &group_consumer.stream.topic);
            let (mut tracker, mut list) = (OffsetTracker::default(), TopicPartitionList::new());
            partitions.iter().for_each(|partition| _ = list.add_partition(topic, *partition));
            if !partitions.is_empty() && offset.is_none() {
                list = consumer.committed_offsets(list, REQUEST_TIMEOUT)?;
            }
            for mut element in list.elements() {
                element.error()?;
                let offset = match offset.map_or(element.offset(), Offset::Offset) {
                    Offset::Offset(start_offset) => start_offset,
                    _ => consumer.fetch_watermarks(topic, element.partition(), REQUEST_TIMEOUT)?.0,
                };
                tracker.restore_commit(element.partition(), offset, element.metadata());
                element.set_offset(Offset::Offset(offset))?;
            }
            consumer.assign(&list).map(|()| tracker)
        };
        self.run_blocking(assign_partitions).await.map_err(|error| self.convert_error(&error))
    }

    /// Returns an empty string if the group has no committed offset for `partition`.
    pub async fn fetch_committed_metadata(&self, partition: i32) -> Result<String> {
        let fetch_metadata = move |group_consumer: &Self| {
            let mut list = TopicPartitionList::new();
            list.add_partition(&group_consumer.stream.topic, partition);
            let list = group_consumer.get_consumer().committed_offsets(list, REQUEST_TIMEOUT)?;
            list.elements()
                .iter()
                .map(|element| element.error().map(|()| element.metadata().to_owned()))
                .collect::<KafkaResult<String>>()
        };
        self.run_blocking(fetch_metadata).await.map_err(|error| self.convert_error(&error))
    }

    /// True if the partitions were reassigned to other members without a regular revocation.
    pub fn is_assignment_lost(&self) -> bool {
        self.get_consumer().assignment_lost()
    }

    /// Completes a revocation.
    pub async fn unassign_partitions(&self) -> Result<()> {
        // Otherwise the paused state would persist into the next assignment.
        self.set_paused(false).await?;
        self.run_blocking(|group_consumer| group_consumer.get_consumer().unassign())
            .await
            .map_err(|error| self.convert_error(&error))
    }

    /// Pauses or resumes fetching for all assigned partitions.
    pub async fn set_paused(&self, is_paused: bool) -> Result<()> {
        let update_partitions = move |group_consumer: &Self| {
            let partitions = group_consumer.get_consumer().assignment()?;
            if is_paused {
                group_consumer.get_consumer().pause(&partitions)
            } else {
                group_consumer.get_consumer().resume(&partitions)
            }
        };
        self.run_blocking(update_partitions).await.map_err(|error| self.convert_error(&error))
    }

    /// Commits `offsets`, given as (partition, offset, metadata). Fails after `REQUEST_TIMEOUT`.
    pub async fn commit_offsets(&self, offsets: Vec<(i32, i64, String)>) -> KafkaResult<()> {
        if offsets.is_empty() {
            return Ok(());
        }
        let commit_offsets = move |group_consumer: &Self| {
            let mut list = TopicPartitionList::new();
            for (partition, offset, metadata) in offsets {
                let mut element = list.add_partition(&group_consumer.stream.topic, partition);
                element.set_offset(Offset::Offset(offset))?;
                element.set_metadata(metadata);
            }
            group_consumer.get_consumer().commit(&list, CommitMode::Sync)
        };
        let timeout_error = Err(KafkaError::ConsumerCommit(Code::OperationTimedOut));
        tokio::time::timeout(REQUEST_TIMEOUT, self.run_blocking(commit_offsets)).await.unwrap_or(timeout_error)
    }
}
