//! The source of a single-sender pipeline. A target with an `OutputCommitter` commits its progress together with the
//! acknowledgements, so the position is in the listener's state, as for any source. The group's offset only mirrors
//! it, to expose the lag.
//!
//! An offset is invalid in another topic, on other brokers or in a recreated topic. So the position has a tag that is
//! sent with each commit, and the position is used only if the group's metadata contains that tag.

use std::sync::Arc;
use std::sync::atomic::{AtomicI64, Ordering};
use std::time::Duration;

use async_trait::async_trait;
use serde::{Deserialize, Serialize};

use super::commits::{NEXT_OFFSETS_KEY, run_commit_loop};
use super::consumer::{ConsumerEvent, GroupConsumer, is_connection_error};
use super::decoder::{LAST_RUN_KEY, MessageDecoder};
use super::headers::SINGLE_PARTITION;
use crate::buffer::stream::Stream;
use crate::contracts::{Context, Item, Source, SourceSender};
use crate::diagnostics::Result;
use crate::state::WriteBatch;

const COMMIT_INTERVAL: Duration = Duration::from_secs(2);
const TAG_KEY: &str = "source/tag";

#[derive(Clone, Copy, Serialize, Deserialize)]
struct PositionTag(u64);

impl PositionTag {
    /// The tag is the high 64 bits of each row id, so its range excludes partition numbers and replayed row ids.
    fn new() -> Self {
        Self(fastrand::u64(1 << 32..1 << 53))
    }

    fn to_metadata(self) -> String {
        format!("position {:x}", self.0)
    }
}

/// Reads `SINGLE_PARTITION` through a manual assignment, without joining the consumer group.
pub struct PartitionSource {
    stream: Arc<Stream>,
    context: Context,
    consumer: GroupConsumer,
    tag: PositionTag,
    /// False after an error, because the consumer may have skipped messages.
    is_consumer_valid: bool,
    decoder: MessageDecoder,
    committed_offset: Arc<AtomicI64>,
}

impl PartitionSource {
    /// Resumes from the stored position if its tag matches the group's, and otherwise from the group's offset.
    pub async fn open_source(stream: &Arc<Stream>, context: Context) -> Result<Self> {
        let consumer = GroupConsumer::new(stream, &context.monitor)?;
        let tag = load_or_create_tag(&consumer, &context).await?;
        let next_offsets: Vec<(i32, i64)> = context.state.get_json(NEXT_OFFSETS_KEY).await?.unwrap_or_default();
        let tracker =
            consumer.assign_partitions(vec![SINGLE_PARTITION], next_offsets.first().map(|(_, offset)| *offset)).await?;
        let mut decoder = MessageDecoder::new(stream, tracker);
        (decoder.tag, decoder.last_run_id) = (tag.0, context.state.get_json(LAST_RUN_KEY).await?);
        let committed_offset = Arc::new(decoder.get_next_offset(SINGLE_PARTITION).into());
        // Commit the tag to the group before any position is stored with it.
        commit_group_offset(&consumer, tag, &committed_offset).await?;
        Ok(Self { stream: stream.clone(), context, consumer, tag, is_consumer_valid: true, decoder, committed_offset })
    }
}

/// Deletes a position that belongs to another topic, so that reading starts at the group's offset.
async fn load_or_create_tag(consumer: &GroupConsumer, context: &Context) -> Result<PositionTag> {
    if let Some(tag) = context.state.get_json::<PositionTag>(TAG_KEY).await?
        && consumer.fetch_committed_metadata(SINGLE_PARTITION).await? == tag.to_metadata()
    {
        return Ok(tag);
    }
    let (tag, mut writes) = (PositionTag::new(), WriteBatch::default());
    writes.put_json(TAG_KEY, &tag);
    writes.delete_key(NEXT_OFFSETS_KEY);
    context.state.commit_writes(writes).await.map(|()| tag)
}

async fn commit_group_offset(consumer: &GroupConsumer, tag: PositionTag, committed_offset: &AtomicI64) -> Result<()> {
    let offsets = vec![(SINGLE_PARTITION, committed_offset.load(Ordering::Relaxed), tag.to_metadata())];
    consumer.commit_offsets(offsets).await.map_err(|error| consumer.convert_error(&error))
}

#[async_trait]
impl Source for PartitionSource {
    /// Returns `Ok` only in a `--once` run, at the end of the partition.
    async fn poll_rows(&mut self, output: &SourceSender) -> Result<()> {
        let Self { stream, context, consumer, tag, is_consumer_valid, decoder, committed_offset } = self;
        if !std::mem::take(is_consumer_valid) {
            *consumer = GroupConsumer::new(stream, &context.monitor)?;
            consumer.assign_partitions(vec![SINGLE_PARTITION], Some(decoder.get_next_offset(SINGLE_PARTITION))).await?;
        }
        let read_loop = async {
            while !(context.is_single_run && decoder.has_reached_all_eofs() && decoder.is_empty()) {
                tokio::select! {
                    biased;
                    event = consumer.receive_event(), if !decoder.is_full() => match event {
                        ConsumerEvent::Message(message) => _ = decoder.add_message(&message, &context.monitor)?,
                        ConsumerEvent::PartitionEof(partition) => decoder.record_partition_eof(partition),
                        ConsumerEvent::Error(error) if !is_connection_error(&error) => return Err(consumer.convert_error(&error)),
                        ConsumerEvent::Error(_) | ConsumerEvent::Assigned(_) | ConsumerEvent::Revoked => {}
                    },
                    () = async {}, if !decoder.is_empty() => forward_items(decoder, committed_offset, output).await?,
                }
            }
            Ok(())
        };
        let commit_loop = async {
            // An immediate commit would clear the error of a poll that fails repeatedly.
            tokio::time::sleep(COMMIT_INTERVAL).await;
            let commit_offset = || commit_group_offset(consumer, *tag, committed_offset);
            run_commit_loop(&context.monitor, COMMIT_INTERVAL, commit_offset).await
        };
        tokio::select! {
            result = read_loop => result,
            never = commit_loop => match never {},
        }
    }

    async fn close_source(&mut self) -> Result<()> {
        _ = commit_group_offset(&self.consumer, self.tag, &self.committed_offset).await;
        Ok(())
    }
}

async fn forward_items(
    decoder: &mut MessageDecoder,
    committed_offset: &Arc<AtomicI64>,
    output: &SourceSender,
) -> Result<()> {
    let offset = decoder.get_next_offset(SINGLE_PARTITION);
    for item in decoder.take_items() {
        let committed_offset = committed_offset.clone();
        match item {
            Item::Checkpoint(checkpoint) => {
                output
                    .send_checkpoint(
                        checkpoint.with_commit_callback(move |_| committed_offset.store(offset, Ordering::Relaxed)),
                    )
                    .await?
            }
            item => output.send_item(item).await?,
        }
    }
    Ok(())
}
