//! Runs one replay: reads the dead letters through the listener's steps into a delivery engine.

use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};
use tokio::sync::{mpsc, watch};
use tokio_util::sync::CancellationToken;

use super::dead_letter_reader::read_dead_letters;
use super::listener::{Listener, RunMode};
use super::stages::Stages;
use super::stall::{STALL_TIMEOUT, wait_for_stall};
use crate::contracts::SourceSender;
use crate::delivery::ReplayInput;
use crate::diagnostics::{Component, Error, Monitor, Result, text};
use crate::state::{DeadLetterMetadata, ReplaySummary};

/// The result of a replay, including a replay that failed or was interrupted.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct ReplayReport {
    pub summary: ReplaySummary,
    /// Always present if dead letters remain.
    pub error: Option<Error>,
    pub duration: Duration,
}

impl ReplayReport {
    /// Returns the outcome counts and the duration, without the error.
    pub fn format_summary(&self) -> String {
        format!("{} in {}", self.summary, text::format_duration(self.duration))
    }
}

/// One replay of the dead letters that exist when it starts.
pub struct Replay {
    listener: Listener,
    /// Separate from the listener's, so that the replay's errors do not change the listener's health.
    monitor: Arc<Monitor>,
    cancellation: CancellationToken,
    summary: ReplaySummary,
    start_time: Instant,
}

impl Replay {
    /// After `cancellation`, the replay starts no new request, and commits the outcomes of those in flight.
    pub fn new(listener: Listener, cancellation: CancellationToken) -> Self {
        let monitor = Monitor::new(&format!("{} (replay)", listener.config.get_name()));
        Self { listener, monitor, cancellation, summary: ReplaySummary::default(), start_time: Instant::now() }
    }

    /// Replays concurrently with the live rows of the listener's running `engine`.
    pub async fn run_attached_replay(mut self, engine: mpsc::Sender<ReplayInput>) -> ReplayReport {
        let result = self.send_dead_letters(async { Some(engine) }, false).await;
        self.create_report(result)
    }

    /// Replays through a dedicated pipeline. The caller holds the listener's lock.
    pub async fn run_exclusive_replay(mut self) -> ReplayReport {
        let (listener, cancellation) = (self.listener.clone(), self.cancellation.clone());
        let (replay_ended, pipeline_ended) = (CancellationToken::new(), CancellationToken::new());
        let pipeline = async {
            let _guard = pipeline_ended.drop_guard_ref();
            listener.run_pipeline(RunMode::Replay(replay_ended.clone()), &cancellation).await
        };
        let replay = async {
            let _guard = replay_ended.drop_guard_ref();
            self.send_dead_letters(pipeline_ended.run_until_cancelled(listener.replay_port.wait_for_engine()), true)
                .await
        };
        let (pipeline_result, replay_result) = tokio::join!(pipeline, replay);
        self.create_report(pipeline_result.and(replay_result))
    }

    /// The report of a replay that was cancelled or failed before it had an engine.
    pub async fn create_unstarted_report(mut self, result: Result<()>) -> ReplayReport {
        let count_result = self.send_dead_letters(async { None }, false).await;
        self.create_report(result.and(count_result))
    }

    async fn send_dead_letters(
        &mut self,
        engine: impl Future<Output = Option<mpsc::Sender<ReplayInput>>>,
        is_exclusive: bool,
    ) -> Result<()> {
        let state = self.listener.store.get_listener_state(self.listener.config.get_name());
        let chain = self.listener.config.chain.clone();
        // Dead letters that are written from now on belong to the next replay.
        let metadata = DeadLetterMetadata::load_metadata(&state).await?;
        self.summary.remaining_count = metadata.usage.row_count;
        let Some(engine) = engine.await else { return Ok(()) };
        let (output, items) = SourceSender::create_channel();
        let (stages, items) = Stages::spawn_tasks(&chain, items, Some(&self.monitor));
        let (summary, mut committed_summary) = watch::channel(self.summary);
        let cancellation = self.cancellation.child_token();
        let input = ReplayInput {
            items,
            cancellation: cancellation.clone(),
            monitor: self.monitor.clone(),
            summary,
            is_exclusive,
        };
        // An engine that has just stopped drops the input, which ends the replay.
        drop(engine.send(input).await);
        let mut read_result = Ok(());
        let read_future = async {
            let result = read_dead_letters(&state, &chain, metadata.next_number, output.clone()).await;
            read_result = result.or_else(|error| if output.is_closed() { Ok(()) } else { Err(error) });
            drop(output);
            std::future::pending().await
        };
        let delivery_result = tokio::select! {
            result = self.wait_for_last_commit(&mut committed_summary, &cancellation) => result,
            never = read_future => never,
        };
        self.summary = *committed_summary.borrow();
        delivery_result.and(stages.stop_tasks().await).and(read_result)
    }

    /// Cancels the replay if it has an error and commits no outcome for `STALL_TIMEOUT`.
    async fn wait_for_last_commit(
        &self,
        committed_summary: &mut watch::Receiver<ReplaySummary>,
        cancellation: &CancellationToken,
    ) -> Result<()> {
        let commit_count = AtomicU64::new(0);
        let mut last_commit = pin!(async {
            while committed_summary.changed().await.is_ok() {
                commit_count.fetch_add(1, Ordering::Relaxed);
            }
        });
        let error = tokio::select! {
            biased;
            () = &mut last_commit => return Ok(()),
            error = wait_for_stall(|| commit_count.load(Ordering::Relaxed), || self.find_active_error()) => error,
        };
        cancellation.cancel();
        last_commit.await;
        Err(error.with_location(format!("no progress for {}", text::format_duration(STALL_TIMEOUT))))
    }

    /// The replay's own error, or one of the listener's that blocks the replay too.
    fn find_active_error(&self) -> Option<Error> {
        self.monitor.get_latest_active_error().or_else(|| {
            let status = self.listener.monitor.lock_status();
            let active_error = status
                .active_errors
                .iter()
                .find(|active_error| matches!(active_error.component, Component::Store | Component::Target))?;
            Some(active_error.error.clone())
        })
    }

    fn create_report(&self, result: Result<()>) -> ReplayReport {
        let describe_interruption = || {
            self.find_active_error().unwrap_or_else(|| {
                Error::new_transient("the replay was interrupted, or its listener stopped", "run the replay again")
            })
        };
        let error = result.err().or_else(|| (self.summary.remaining_count > 0).then(describe_interruption));
        ReplayReport { summary: self.summary, error, duration: self.start_time.elapsed() }
    }
}
