//! Checks whether a topic contains rows that a listener's senders have not completed. It commits no offsets.

use std::collections::BTreeMap;

use rdkafka::consumer::Consumer;
use rdkafka::error::{KafkaError, KafkaResult, RDKafkaErrorCode as Code};
use rdkafka::{Message, Offset, TopicPartitionList};

use super::client::{BlockingConsumer, REQUEST_TIMEOUT, create_blocking_consumer, fetch_partition_ids};
use super::headers::{RUN_END_HEADER, STREAM_HEADER, get_header};
use super::offset_tracker::OffsetTracker;
use crate::buffer::stream::Stream;
use crate::diagnostics::Result;

/// Blocks while it scans the topic from the committed offsets. Returns false if the topic does not exist.
pub fn has_backlog(stream: &Stream) -> Result<bool> {
    let properties = [
        ("group.id", &*stream.group),
        ("enable.auto.commit", "false"),
        ("enable.partition.eof", "true"),
        ("auto.offset.reset", "earliest"),
    ];
    let consumer = create_blocking_consumer(stream, &properties)?;
    scan_topic(&consumer, stream).map_err(|error| consumer.context().convert_error(stream, &error))
}

/// The group's lag does not suffice, because it includes the messages of other listeners in a shared topic.
fn scan_topic(consumer: &BlockingConsumer, stream: &Stream) -> KafkaResult<bool> {
    let partition_ids = match fetch_partition_ids(consumer, &stream.topic) {
        Err(KafkaError::MetadataFetch(Code::UnknownTopicOrPartition)) => return Ok(false),
        result => result?,
    };
    let mut partitions = TopicPartitionList::new();
    partition_ids.into_iter().for_each(|id| _ = partitions.add_partition(&stream.topic, id));

    let mut tracker = OffsetTracker::default();
    let mut end_offsets = BTreeMap::new();
    let mut assignment = TopicPartitionList::new();
    for committed_offset in consumer.committed_offsets(partitions, REQUEST_TIMEOUT)?.elements() {
        committed_offset.error()?;
        let partition = committed_offset.partition();
        let (low_watermark, high_watermark) = consumer.fetch_watermarks(&stream.topic, partition, REQUEST_TIMEOUT)?;
        // An offset beyond the end belongs to a deleted topic of the same name.
        let offset = committed_offset.offset().to_raw().filter(|offset| (0..=high_watermark).contains(offset));
        offset.inspect(|offset| tracker.restore_commit(partition, *offset, committed_offset.metadata()));
        let start_offset = offset.unwrap_or(low_watermark).max(low_watermark);
        if start_offset < high_watermark {
            end_offsets.insert(partition, high_watermark);
            assignment.add_partition_offset(&stream.topic, partition, Offset::Offset(start_offset))?;
        }
    }
    consumer.assign(&assignment)?;
    while !end_offsets.is_empty() {
        let message =
            match consumer.poll(REQUEST_TIMEOUT).ok_or(KafkaError::MessageConsumption(Code::OperationTimedOut))? {
                Err(KafkaError::PartitionEOF(partition)) => {
                    end_offsets.remove(&partition);
                    continue;
                }
                message => message?,
            };
        let (partition, offset) = (message.partition(), message.offset());
        let is_row = get_header(&message, STREAM_HEADER) == Some(stream.name.as_bytes())
            && get_header(&message, RUN_END_HEADER).is_none();
        if is_row && !tracker.is_completed(partition, offset) {
            return Ok(true);
        }
        if end_offsets.get(&partition).is_some_and(|end_offset| offset + 1 >= *end_offset) {
            end_offsets.remove(&partition);
        }
    }
    Ok(false)
}
