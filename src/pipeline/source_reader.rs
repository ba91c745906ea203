//! Polls a listener's source on its schedule, and retries after errors.

use chrono::Utc;
use tokio_util::sync::CancellationToken;

use super::listener::{Listener, RunMode};
use crate::contracts::{Checkpoint, Context, Item, RunEnd, Source, SourceSender};
use crate::delivery::{Backoff, RetryState};
use crate::diagnostics::{Component, Result};

/// The task of a pipeline that polls the source.
pub struct SourceReader {
    pub(super) listener: Listener,
    pub(super) mode: RunMode,
    pub(super) context: Context,
    pub(super) source: Option<Box<dyn Source>>,
    /// True if the target requires a checkpoint at the end of each poll.
    pub(super) should_mark_runs: bool,
}

impl SourceReader {
    /// Returns the source, which the caller closes after the last commit.
    pub(super) async fn read_source(
        mut self,
        output: SourceSender,
        shutdown: CancellationToken,
    ) -> (Option<Box<dyn Source>>, Result<()>) {
        let read_future = async {
            match &self.mode {
                RunMode::Continuous => self.poll_on_schedule(&output).await,
                RunMode::Once(_) => self.complete_poll(&output).await,
                RunMode::Replay(replay_ended) => {
                    replay_ended.cancelled().await;
                    Ok(())
                }
            }
        };
        let result = shutdown.run_until_cancelled(read_future).await.filter(|_| !shutdown.is_cancelled());
        (self.source, result.unwrap_or(Ok(())))
    }

    async fn poll_on_schedule(&mut self, output: &SourceSender) -> Result<()> {
        let schedule = self.listener.config.schedule.clone();
        let mut timer = schedule.start_timer(&self.context.state).await?;
        // Opening determines a source's default start position, so it must not wait for the first scheduled poll.
        self.poll_with_retry(None).await?;
        let poll_trigger = self.listener.poll_trigger.clone();
        loop {
            let source = self.get_or_open_source().await?;
            tokio::select! {
                () = timer.wait_until_due() => {}
                () = poll_trigger.notified() => {}
                () = source.wait_for_change(), if schedule.can_poll_early() => {}
            }
            self.complete_poll(output).await?;
            if let Some(writes) = timer.take_checkpoint() {
                output.send_checkpoint(Checkpoint::new(writes)).await?;
            }
        }
    }

    async fn get_or_open_source(&mut self) -> Result<&mut Box<dyn Source>> {
        let context = self.context.clone();
        let source = match (self.source.take(), &self.mode) {
            (Some(source), _) => source,
            (None, RunMode::Once(source_config)) => source_config.open_source(context).await?,
            (None, _) => self.listener.config.source.open_source(context).await?,
        };
        Ok(self.source.insert(source))
    }

    async fn complete_poll(&mut self, output: &SourceSender) -> Result<()> {
        self.poll_with_retry(Some(output)).await?;
        self.listener.summarize_runs(&self.context).await;
        if self.should_mark_runs {
            output.send_checkpoint(Checkpoint::default().with_run_end(RunEnd::Poll)).await?;
        }
        self.context.monitor.clear_error(Component::Source);
        self.context.monitor.lock_status().last_poll_time = Some(Utc::now());
        Ok(())
    }

    /// Opens the source, and polls it if `output` is `Some`. A single run retries only transient errors.
    async fn poll_with_retry(&mut self, output: Option<&SourceSender>) -> Result<()> {
        let mut retry_state = RetryState::new(&self.context.monitor, Component::Source, Backoff::REPAIR);
        loop {
            let result = match (self.get_or_open_source().await, output) {
                (Ok(source), Some(output)) => source.poll_rows(output).await,
                (open_result, _) => open_result.map(|_| ()),
            };
            if let Some(output) = output {
                output.send_item(Item::Flush).await?;
            }
            let Err(error) = result else { return Ok(()) };
            if self.context.is_single_run && !error.is_transient {
                return Err(error);
            }
            _ = tokio::time::timeout(retry_state.record_failure(error), self.listener.poll_trigger.notified()).await;
        }
    }
}
