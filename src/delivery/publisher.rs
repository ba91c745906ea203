//! Schedules publication for a target that stages rows. It forwards items from the source to the engine.
//!
//! Invariant: no item is forwarded during a publication, so the published rows are exactly the committed rows.

use std::pin::pin;
use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::sync::mpsc::{self, Receiver, Sender};
use tokio::sync::oneshot;
use tokio_util::sync::CancellationToken;

use super::backoff::{Backoff, RetryState};
use crate::contracts::{Checkpoint, Item, OutputCommitter, PublishMode, RUN_END_KEY, RunEnd};
use crate::diagnostics::{Component, Monitor, Result};

/// During a poll, rows are published this long after they were received.
const MAX_PUBLISH_DELAY: Duration = Duration::from_secs(10);
/// A publication can take longer as the output grows, so the pause after it is this multiple of its duration.
const PUBLISH_PAUSE_FACTOR: u32 = 4;

/// The settings for publishing the staged rows of one pipeline run.
#[derive(Clone)]
pub struct Publisher {
    pub monitor: Arc<Monitor>,
    pub is_single_run: bool,
    pub is_replay_only: bool,
}

struct StagedOutput {
    publisher: Publisher,
    committer: Arc<dyn OutputCommitter>,
    mode: PublishMode,
}

impl Publisher {
    /// Publishes the rows that the previous run staged, forwards `items` to `deliver`, and publishes the remaining rows
    /// after the last commit. After `shutdown`, that publication is attempted once, for at most `stop_timeout`.
    pub async fn run_with_publication<Delivery: Future<Output = Result<()>>>(
        self,
        committer: Arc<dyn OutputCommitter>,
        items: Receiver<Item>,
        deliver: impl FnOnce(Receiver<Item>) -> Delivery,
        shutdown: &CancellationToken,
        stop_timeout: Duration,
    ) -> Result<()> {
        let mut output = StagedOutput { publisher: self, mode: committer.get_publish_mode(), committer };
        let Some(_) = shutdown.run_until_cancelled(output.publish_with_retry()).await.transpose()? else {
            return Ok(());
        };
        // Replayed rows are appended to the rows of their run, and must not replace them.
        if output.publisher.is_replay_only && !output.committer.has_unpublished_rows() {
            output.mode = PublishMode::Rows;
        }
        let (sender, forwarded_items) = mpsc::channel(1);
        let forwarding_future = shutdown.run_until_cancelled(async {
            match output.mode {
                PublishMode::Rows => output.publish_periodically(items, sender).await,
                PublishMode::Run => output.publish_per_run(items, sender).await,
            }
        });
        let mut delivery_future = pin!(deliver(forwarded_items));
        tokio::select! {
            delivery_result = &mut delivery_future => delivery_result?,
            forwarding_result = forwarding_future => delivery_future.await.and(forwarding_result.unwrap_or(Ok(())))?,
        }
        if let Some(publish_result) = shutdown.run_until_cancelled(output.publish_with_retry()).await {
            return publish_result.map(drop);
        }
        if let Ok(Err(error)) = tokio::time::timeout(stop_timeout, output.committer.publish_output(output.mode)).await {
            output.publisher.monitor.report_error(Component::Output, error);
        }
        Ok(())
    }
}

impl StagedOutput {
    /// Retries until publication succeeds, and returns the duration of the last attempt. If `is_single_run` is true,
    /// an error that is not transient is returned instead.
    async fn publish_with_retry(&self) -> Result<Duration> {
        let mut retry_state = RetryState::new(&self.publisher.monitor, Component::Output, Backoff::REPAIR);
        let mut start_time = Instant::now();
        while let Err(error) = self.committer.publish_output(self.mode).await {
            if self.publisher.is_single_run && !error.is_transient {
                return Err(error);
            }
            tokio::time::sleep(retry_state.record_failure(error)).await;
            start_time = Instant::now();
        }
        self.publisher.monitor.clear_error(Component::Output);
        Ok(start_time.elapsed())
    }

    async fn publish_per_run(&self, mut items: Receiver<Item>, sender: Sender<Item>) -> Result<()> {
        let mut has_rows = self.committer.has_unpublished_rows();
        while let Some(item) = items.recv().await {
            has_rows |= matches!(item, Item::Rows(_));
            let run_end = if let Item::Checkpoint(checkpoint) = &item { checkpoint.run_end } else { None };
            match (item, run_end.filter(|end| has_rows || *end == RunEnd::Snapshot)) {
                (Item::Checkpoint(mut checkpoint), Some(end)) => {
                    checkpoint.writes.put_json(RUN_END_KEY, &end);
                    if !commit_checkpoint(checkpoint, &sender).await {
                        break;
                    }
                    self.publish_with_retry().await?;
                    has_rows = false;
                }
                (item, _) => {
                    let Ok(()) = sender.send(item).await else { break };
                }
            }
        }
        Ok(())
    }

    async fn publish_periodically(&self, mut items: Receiver<Item>, sender: Sender<Item>) -> Result<()> {
        let (mut publish_time, mut pause_end_time) = (None::<Instant>, Instant::now());
        // A checkpoint covers every earlier row, so one can be inserted only directly after a source checkpoint.
        let mut is_at_checkpoint = true;
        loop {
            let item = match publish_time.filter(|_| is_at_checkpoint) {
                Some(time) if time <= Instant::now() => None,
                Some(time) => tokio::time::timeout_at(time.into(), items.recv()).await.ok(),
                None => Some(items.recv().await),
            };
            let Some(item) = item else {
                if !commit_checkpoint(Checkpoint::default(), &sender).await {
                    return Ok(());
                }
                let publish_duration = self.publish_with_retry().await?;
                publish_time = None;
                pause_end_time = Instant::now() + PUBLISH_PAUSE_FACTOR * publish_duration;
                continue;
            };
            let Some(item) = item else { return Ok(()) };
            match &item {
                Item::Rows(_) => {
                    is_at_checkpoint = false;
                    publish_time.get_or_insert(pause_end_time.max(Instant::now() + MAX_PUBLISH_DELAY));
                }
                Item::Checkpoint(checkpoint) => {
                    is_at_checkpoint = true;
                    publish_time =
                        publish_time.map(|time| if checkpoint.run_end.is_some() { pause_end_time } else { time });
                }
                Item::Flush => {}
            }
            let Ok(()) = sender.send(item).await else { return Ok(()) };
        }
    }
}

/// Waits until `checkpoint` is committed. Returns false if the listener is stopping.
async fn commit_checkpoint(checkpoint: Checkpoint, sender: &Sender<Item>) -> bool {
    let (commit_sender, commit_receiver) = oneshot::channel();
    let checkpoint = Item::Checkpoint(Checkpoint { commit_notifier: Some(commit_sender), ..checkpoint });
    sender.send(checkpoint).await.is_ok() && sender.send(Item::Flush).await.is_ok() && commit_receiver.await.is_ok()
}
