//! Runs a sender as a sequence of partition assignments, each of which lasts from one rebalance to the next.

use std::pin::pin;
use std::sync::Arc;
use std::time::{Duration, Instant};

use rdkafka::Message;
use tokio::sync::mpsc;
use tokio_util::sync::CancellationToken;

use super::commits::{ConsumerGroupStore, OffsetCommitter, run_commit_loop};
use super::consumer::{ConsumerEvent, GroupConsumer, is_connection_error};
use super::decoder::MessageDecoder;
use crate::buffer::stream::Stream;
use crate::contracts::{Context, Item, guard_target};
use crate::delivery::Engine;
use crate::diagnostics::{Component, Error, Result, text};
use crate::pipeline::SenderSettings;
use crate::state::WriteBatch;

/// A row batch, its checkpoint and a `Flush`.
const ITEMS_PER_BATCH: usize = 3;
/// The poll interval while delivery accepts no rows. Polling continues because it delivers the rebalance events.
const BACKPRESSURE_POLL_INTERVAL: Duration = Duration::from_millis(200);
/// Each poll under backpressure may return a message, so the partitions are paused after this delay.
const PAUSE_DELAY: Duration = Duration::from_secs(5);
/// Less than the five minutes for which the group waits for a member during a rebalance.
const MAX_STOP_TIMEOUT: Duration = Duration::from_secs(240);

enum AssignmentEnd {
    /// Shutdown was requested, or a `--once` run reached the end of all partitions.
    Finished,
    Revoked,
    /// A commit was rejected, and the revocation event is still pending.
    Lost,
}

/// Joins the consumer group and delivers each assignment, until `shutdown` or the end of a `--once` run.
pub async fn run_sender(
    stream: &Arc<Stream>,
    sender: &SenderSettings,
    context: &Context,
    shutdown: &CancellationToken,
) -> Result<()> {
    let consumer = GroupConsumer::new(stream, &context.monitor)?;
    consumer.join_group()?;
    while let Some(partitions) =
        shutdown.run_until_cancelled(wait_for_assignment(&consumer, context)).await.transpose()?
    {
        let names: Vec<String> = partitions.iter().map(i32::to_string).collect();
        let committer = OffsetCommitter::new(consumer.clone(), consumer.assign_partitions(partitions, None).await?);
        context.monitor.log_info(match names.len() {
            0 => format!("has no partition of {}, since there are more senders than partitions", stream.topic),
            partition_count => {
                format!(
                    "has {} of {}: {}",
                    text::format_count(partition_count as u64, "partition"),
                    stream.topic,
                    names.join(", ")
                )
            }
        });
        let end_reason = PartitionAssignment { consumer: &consumer, committer, sender, context }
            .run_assignment(shutdown.child_token())
            .await;
        {
            let mut status = context.monitor.lock_status();
            (status.backlog_row_count, status.rows_per_second, status.progress) = (0, 0.0, None);
        }
        match end_reason? {
            AssignmentEnd::Finished => break,
            AssignmentEnd::Revoked => {}
            AssignmentEnd::Lost => {
                let revocation = async { while !matches!(consumer.receive_event().await, ConsumerEvent::Revoked) {} };
                let revocation_wait =
                    shutdown.run_until_cancelled(tokio::time::timeout(stream.settings.session_timeout, revocation));
                if let Some(Err(_)) = revocation_wait.await {
                    let message = format!("the group {} rejects this sender's commits", stream.group);
                    return Err(Error::new_transient(message, "no data is lost, and the sender rejoins the group"));
                }
            }
        }
        consumer.unassign_partitions().await?;
    }
    Ok(())
}

async fn wait_for_assignment(consumer: &GroupConsumer, context: &Context) -> Result<Vec<i32>> {
    loop {
        match consumer.receive_event().await {
            ConsumerEvent::Assigned(partitions) => return Ok(partitions),
            ConsumerEvent::Revoked => consumer.unassign_partitions().await?,
            ConsumerEvent::Error(kafka_error) => match consumer.convert_error(&kafka_error) {
                error if is_connection_error(&kafka_error) && (error.is_transient || !context.is_single_run) => {
                    context.monitor.report_error(Component::Source, error);
                }
                error => return Err(error),
            },
            ConsumerEvent::Message(_) | ConsumerEvent::PartitionEof(_) => {}
        }
    }
}

struct PartitionAssignment<'a> {
    consumer: &'a GroupConsumer,
    committer: Arc<OffsetCommitter>,
    sender: &'a SenderSettings,
    context: &'a Context,
}

impl PartitionAssignment<'_> {
    async fn run_assignment(&self, shutdown: CancellationToken) -> Result<AssignmentEnd> {
        let mut decoder = MessageDecoder::new(&self.consumer.stream, self.committer.lock_tracker().clone());
        let end_reason = self.run_tasks(&mut decoder, shutdown).await;
        // Truncate only after delivery has stopped, when no acknowledgement of an old message can arrive.
        if let Some((partition, offset)) = decoder.truncation {
            self.committer.lock_tracker().truncate_offsets(partition, offset);
            self.committer.commit_offsets().await?;
        }
        end_reason
    }

    async fn run_tasks(&self, decoder: &mut MessageDecoder, shutdown: CancellationToken) -> Result<AssignmentEnd> {
        let (output, items) = mpsc::channel(2 * ITEMS_PER_BATCH);
        let mut read_task = pin!(self.read_messages(decoder, output));
        let renewal_interval = self.committer.get_lease_duration() / 3;
        let renew_lease = || self.committer.commit_offsets();
        let mut renewal_task = pin!(run_commit_loop(&self.context.monitor, renewal_interval, renew_lease));
        let mut delivery_task = pin!(self.deliver_items(items, &shutdown));
        let mut end_reason = None;
        loop {
            tokio::select! {
                biased;
                () = self.committer.assignment_lost.cancelled() => return end_reason.unwrap_or(Ok(AssignmentEnd::Lost)),
                delivery_result = &mut delivery_task => return delivery_result.and(end_reason.unwrap_or(Ok(AssignmentEnd::Finished))),
                read_result = &mut read_task, if end_reason.is_none() => {
                    end_reason = Some(read_result.map(|()| AssignmentEnd::Revoked));
                    shutdown.cancel();
                }
                never = &mut renewal_task => match never {},
            }
        }
    }

    async fn deliver_items(&self, items: mpsc::Receiver<Item>, shutdown: &CancellationToken) -> Result<()> {
        let state = self
            .context
            .state
            .wrap_backend(|store| Arc::new(ConsumerGroupStore { committer: self.committer.clone(), store }));
        let engine = Engine::load_state(
            self.sender.delivery_options.clone(),
            &Context { state, ..self.context.clone() },
            0,
            false,
        )
        .await?;
        let Some(target) = shutdown.run_until_cancelled(self.sender.target.open_target(self.context)).await else {
            return Ok(());
        };
        let target = guard_target(&self.committer.create_lease(), target?);
        let target = guard_target(self.context.state.get_lease(), target);
        engine.run_delivery(target, items, shutdown, self.sender.stop_timeout.min(MAX_STOP_TIMEOUT)).await
    }

    /// Sends items to `output` until the partitions are revoked. With `--once`, closes `output` after the last EOF.
    async fn read_messages(&self, decoder: &mut MessageDecoder, output: mpsc::Sender<Item>) -> Result<()> {
        let (mut output, mut last_send_time, mut is_paused) = (Some(output), Instant::now(), false);
        loop {
            output.take_if(|_| self.context.is_single_run && decoder.has_reached_all_eofs() && decoder.is_empty());
            let is_blocked = decoder.is_full() || output.is_none();
            if is_paused != (is_blocked && last_send_time.elapsed() > PAUSE_DELAY) {
                is_paused = !is_paused;
                self.consumer.set_paused(is_paused).await?;
            }
            if let Some((key, secret)) = self.sender.target.get_secret_key().zip(decoder.new_secret.take()) {
                let mut writes = WriteBatch::default();
                writes.put_value(key, secret);
                self.context.state.commit_writes(writes).await?;
            }
            let next_event = async {
                if is_blocked {
                    tokio::time::sleep(BACKPRESSURE_POLL_INTERVAL).await;
                }
                self.consumer.receive_event().await
            };
            let reservation = async { output.as_ref()?.reserve_many(ITEMS_PER_BATCH).await.ok() };
            let event = tokio::select! {
                biased;
                event = next_event => event,
                Some(permits) = reservation, if !decoder.is_empty() => {
                    permits.zip(decoder.take_items()).for_each(|(permit, item)| permit.send(item));
                    last_send_time = Instant::now();
                    continue;
                }
            };
            match event {
                ConsumerEvent::Message(message) if output.is_some() => {
                    let skipped_offsets = decoder.add_message(&message, &self.context.monitor)?;
                    self.committer.lock_tracker().complete_offsets(message.partition(), skipped_offsets);
                }
                ConsumerEvent::PartitionEof(partition) => decoder.record_partition_eof(partition),
                ConsumerEvent::Revoked => {
                    if self.consumer.is_assignment_lost() {
                        self.committer.assignment_lost.cancel();
                    }
                    return Ok(());
                }
                ConsumerEvent::Error(error) if !is_connection_error(&error) => {
                    return Err(self.consumer.convert_error(&error));
                }
                ConsumerEvent::Message(_) | ConsumerEvent::Assigned(_) | ConsumerEvent::Error(_) => {}
            }
        }
    }
}
