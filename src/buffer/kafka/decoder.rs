//! Decodes Kafka messages into row batches and checkpoints.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::sync::Arc;

use rdkafka::Message;
use rdkafka::message::BorrowedMessage;

use super::commits::NEXT_OFFSETS_KEY;
use super::headers::{
    ID_HEADER, LOCATION_HEADER, ROUTE_HEADER, RUN_END_HEADER, RunMarker, SECRET_HEADER, STREAM_HEADER, VERSION_HEADER,
    get_header,
};
use super::offset_tracker::{self, OffsetTracker};
use crate::buffer::packet::Packet;
use crate::buffer::stream::Stream;
use crate::contracts::{Checkpoint, Item, RunEnd};
use crate::diagnostics::{Error, Monitor, Result, text};
use crate::row::{Batch, ExclusionReason, Numbering, Origin, RowId, RowMetadata, RowVersion};
use crate::state::WriteBatch;

/// Includes other listeners' messages, so that offsets are committed during a long sequence of them.
const MAX_BATCH_MESSAGES: usize = 10_000;

/// Key in a single sender's state that stores the id of the last run whose end marker was read.
pub const LAST_RUN_KEY: &str = "source/lastRun";

/// Accumulates the rows of one stream, and tracks the next offset of each partition.
pub struct MessageDecoder {
    stream: Arc<Stream>,
    /// The offsets that the group had completed when the assignment began.
    initial_offsets: OffsetTracker,
    batch: Batch,
    locations: Vec<String>,
    /// For each partition, the offset after the last message read.
    next_offsets: BTreeMap<i32, i64>,
    message_count: usize,
    partitions_before_eof: BTreeSet<i32>,
    /// A partition whose log was truncated or recreated, and the offset from which its messages differ.
    pub truncation: Option<(i32, i64)>,
    pub last_run_id: Option<String>,
    /// A single sender's position tag. It is part of each row id, so acknowledgements from another topic match no row.
    pub tag: u64,
    /// Set if the accumulated rows end a run.
    run_end: Option<RunEnd>,
    secret: Vec<u8>,
    /// The target's secret, if a message header has just changed it.
    pub new_secret: Option<Vec<u8>>,
}

impl MessageDecoder {
    /// Expects each partition to start at its commit offset in `initial_offsets`.
    pub fn new(stream: &Arc<Stream>, initial_offsets: OffsetTracker) -> Self {
        let origin = Origin { name: stream.name.clone(), numbering: Numbering::Listed(Vec::new()) };
        let next_offsets: BTreeMap<i32, i64> =
            initial_offsets.build_commits().into_iter().map(|(partition, offset, _)| (partition, offset)).collect();
        Self {
            stream: stream.clone(),
            initial_offsets,
            batch: Batch::new(Arc::new(Packet::build_schema()), Arc::new(origin)),
            locations: Vec::new(),
            partitions_before_eof: next_offsets.keys().copied().collect(),
            next_offsets,
            message_count: 0,
            truncation: None,
            last_run_id: None,
            tag: 0,
            run_end: None,
            secret: Vec::new(),
            new_secret: None,
        }
    }

    /// Returns the offsets that need no acknowledgement, such as another listener's. Fails if the offset decreased.
    pub fn add_message(&mut self, message: &BorrowedMessage, monitor: &Monitor) -> Result<Range<i64>> {
        let (topic, partition, offset) = (&self.stream.topic, message.partition(), message.offset());
        let expected_offset = self.next_offsets.entry(partition).or_default();
        let Ok(missing_count) = u64::try_from(offset - *expected_offset) else {
            self.truncation = Some((partition, offset));
            let error_message =
                format!("the offset of partition {partition} of {topic} decreased from {expected_offset} to {offset}");
            *expected_offset = offset;
            self.initial_offsets.truncate_offsets(partition, offset);
            return Err(Error::new_transient(
                error_message,
                "delivery resumes at that offset; check the brokers for data loss",
            ));
        };
        if missing_count > 0 {
            let error_message =
                format!("Kafka deleted {} unread from {topic}", text::format_count(missing_count, "message"));
            let fix = "read the rows again with `rowcast offsets set`, or restore their files; \
                       raise the topic's retention, and keep its cleanup.policy at delete";
            monitor.set_note(
                &format!("{partition}:{expected_offset}"),
                Error::new(error_message, fix).with_location(format!("partition {partition}")),
            );
        }
        let first_offset = std::mem::replace(expected_offset, offset + 1);
        self.message_count += 1;
        let is_own_stream = get_header(message, STREAM_HEADER) == Some(self.stream.name.as_bytes());
        if !is_own_stream || self.initial_offsets.is_completed(partition, offset) {
            return Ok(first_offset..offset + 1);
        }
        match get_header(message, RUN_END_HEADER).and_then(|header| serde_json::from_slice(header).ok()) {
            Some(RunMarker { run_id, .. })
                if self.last_run_id.as_ref() == Some(&run_id) || !self.stream.has_output_committer => {}
            Some(RunMarker { run_id, end }) => (self.last_run_id, self.run_end) = (Some(run_id), Some(end)),
            None => self.add_row(message),
        }
        Ok(first_offset..offset)
    }

    /// Returns the offset after the last message read from `partition`, or 0 if the partition is unknown.
    pub fn get_next_offset(&self, partition: i32) -> i64 {
        self.next_offsets.get(&partition).copied().unwrap_or_default()
    }

    fn add_row(&mut self, message: &BorrowedMessage) {
        let (partition, offset) = (message.partition(), message.offset());
        if let Some(secret) = get_header(message, SECRET_HEADER).filter(|secret| *secret != self.secret) {
            (self.secret, self.new_secret) = (secret.to_vec(), Some(secret.to_vec()));
        }
        let parse_hex = |bytes| u128::from_str_radix(str::from_utf8(bytes).ok()?, 16).ok();
        let id = get_header(message, ID_HEADER).and_then(parse_hex);
        let body = message.payload().unwrap_or_default();
        if let Some(id) = id {
            let key = message.key().and_then(parse_hex);
            let route = get_header(message, ROUTE_HEADER).unwrap_or_default();
            let version = get_header(message, VERSION_HEADER).and_then(parse_hex);
            let version = version.map(|version| RowVersion { key: (version >> 64) as u64, id: version as u64 });
            self.batch.set_metadata(self.locations.len(), RowMetadata { version, ..RowMetadata::default() });
            let key = key.map(|key| key as u64);
            Packet { id, key, version, needs_total_order: false, location: "", route, body }
                .append_to_batch(&mut self.batch);
        }
        self.batch.end_row(
            RowId::from(self.tag) << 64 | offset_tracker::build_row_id(partition, offset),
            self.locations.len() as u64,
        );
        if id.is_none() {
            let reason = format!("the message has no valid {}", ID_HEADER.to_string_lossy());
            let raw_text = String::from_utf8_lossy(body).into();
            self.batch.exclude_row(self.locations.len(), ExclusionReason::Malformed { reason, raw_text });
        }
        self.locations.push(match get_header(message, LOCATION_HEADER) {
            Some(location) => String::from_utf8_lossy(location).into_owned(),
            None => format!("{} partition {partition} offset {offset}", self.stream.topic),
        });
    }

    /// Call when the consumer reports that `partition` has no more messages.
    pub fn record_partition_eof(&mut self, partition: i32) {
        self.partitions_before_eof.remove(&partition);
    }

    /// True once every assigned partition has reported EOF at least once.
    pub fn has_reached_all_eofs(&self) -> bool {
        self.partitions_before_eof.is_empty()
    }

    /// True if no message was added since the last `take_items`. Skipped messages count as added.
    pub fn is_empty(&self) -> bool {
        self.message_count == 0
    }

    /// True if `take_items` is due: a size limit is reached, or a run has ended.
    pub fn is_full(&self) -> bool {
        self.batch.is_full() || self.message_count >= MAX_BATCH_MESSAGES || self.run_end.is_some()
    }

    /// Returns the rows, their checkpoint and, unless more messages are likely to be pending, a `Flush`.
    pub fn take_items(&mut self) -> impl Iterator<Item = Item> + use<> {
        let flush = (!self.is_full() || self.run_end.is_some()).then_some(Item::Flush);
        let mut batch = self.batch.take_rows();
        let numbering = Numbering::Listed(std::mem::take(&mut self.locations));
        batch.origin = Arc::new(Origin { name: self.stream.name.clone(), numbering });
        self.message_count = 0;
        let mut writes = WriteBatch::default();
        writes.put_json(NEXT_OFFSETS_KEY, &Vec::from_iter(&self.next_offsets));
        self.run_end.iter().for_each(|_| writes.put_json(LAST_RUN_KEY, &self.last_run_id));
        let offsets: Vec<String> =
            self.next_offsets.iter().map(|(partition, offset)| format!("{partition}:{offset}")).collect();
        let position = Some(format!("partition:offset {}", offsets.join(" ")));
        let checkpoint = Checkpoint { position, run_end: self.run_end.take(), ..Checkpoint::new(writes) };
        [(!batch.is_empty()).then_some(Item::Rows(batch)), Some(Item::Checkpoint(checkpoint)), flush]
            .into_iter()
            .flatten()
    }
}
