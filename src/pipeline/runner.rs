//! Runs one pipeline, from its source through its steps to the delivery engine, and restarts it after a failure.

use std::convert::Infallible;

use chrono::Utc;
use tokio_util::sync::CancellationToken;

use super::config::SenderSettings;
use super::listener::{Listener, RunMode};
use super::registration::ensure_registration;
use super::source_reader::SourceReader;
use super::stages::Stages;
use super::stall::{STALL_TIMEOUT, wait_for_stall};
use crate::contracts::{Context, SourceSender, guard_target};
use crate::delivery::{Backoff, Engine, RetryState};
use crate::diagnostics::{ActiveError, Component, Result, State, convert_join_error, text};
use crate::state::{create_lease_lost_error, store_last_error};

impl Listener {
    /// Runs until `shutdown` is cancelled, and restarts from the committed state after any error or panic.
    /// Fails if the last commit failed.
    pub async fn run_with_restarts(self, shutdown: CancellationToken) -> Result<()> {
        let mut retry_state = RetryState::new(&self.monitor, Component::Source, Backoff::RECONNECT);
        while !shutdown.is_cancelled() {
            let (listener, run_shutdown) = (self.clone(), shutdown.clone());
            let result =
                tokio::spawn(async move { listener.run_pipeline(RunMode::Continuous, &run_shutdown).await }).await;
            if let Err(error) = result.unwrap_or_else(|panic| Err(convert_join_error(panic))) {
                let is_store_error = |active_error: &ActiveError| active_error.component == Component::Store;
                if shutdown.is_cancelled() && self.monitor.lock_status().active_errors.iter().any(is_store_error) {
                    return Err(error);
                }
                shutdown.run_until_cancelled(tokio::time::sleep(retry_state.record_failure(error))).await;
            }
        }
        Ok(())
    }

    /// Runs the pipeline until the input that `mode` selects is delivered, or `shutdown` is cancelled.
    pub async fn run_pipeline(&self, mode: RunMode, shutdown: &CancellationToken) -> Result<()> {
        let is_single_run = !matches!(mode, RunMode::Continuous);
        let context = self.create_context(is_single_run);
        let shutdown = shutdown.child_token();
        let _shutdown_guard = shutdown.clone().drop_guard();
        let start_time = Utc::now();
        self.monitor.lock_status().state = State::Idle;
        let result = tokio::select! {
            biased;
            // The source is not closed, since only the lease holder may complete its actions.
            () = context.state.get_lease().wait_for_termination() => return Err(create_lease_lost_error()),
            result = self.execute_pipeline(mode, &context, &shutdown) => result,
            never = self.cancel_on_stall(&shutdown), if is_single_run => match never {},
        };
        let last_error = self.monitor.lock_status().last_error.clone();
        if let Some(active_error) = last_error
            .filter(|active_error| active_error.start_time >= start_time && active_error.component != Component::Store)
        {
            _ = store_last_error(&context.state, &active_error).await;
        }
        result?;
        match self.monitor.get_latest_active_error() {
            Some(error) if is_single_run && shutdown.is_cancelled() => Err(error),
            _ => Ok(()),
        }
    }

    async fn execute_pipeline(&self, mode: RunMode, context: &Context, shutdown: &CancellationToken) -> Result<()> {
        let registration = ensure_registration(self).await?;
        self.monitor.lock_status().first_start_time = Some(registration.first_start_time);
        let sender_settings = SenderSettings {
            target: self.config.target.clone(),
            delivery_options: self.get_delivery_options(),
            stop_timeout: self.stop_timeout,
        };
        let buffer_role = &self.config.buffer_role;
        buffer_role.record_buffer(&context.state).await?;
        let is_replay_only = matches!(mode, RunMode::Replay(_));
        if !is_replay_only && let Some(consumer) = buffer_role.create_consumer(&sender_settings, context, shutdown) {
            return consumer.await;
        }
        let options = sender_settings.delivery_options;
        let engine = Engine::load_state(options, context, registration.idempotency_seed, is_replay_only).await?;
        let Some(target) = shutdown.run_until_cancelled(self.config.target.open_target(context)).await else {
            return Ok(());
        };
        let target = guard_target(context.state.get_lease(), target?);
        let (output, items) = SourceSender::create_channel();
        let (stages, items) = Stages::spawn_tasks(&context.chain, items, Some(&self.monitor));
        // A sender's runs are those of its reader.
        let has_runs = !is_replay_only && !buffer_role.is_sender();
        let should_mark_runs = has_runs && target.get_output_committer().is_some();
        let reader =
            SourceReader { listener: self.clone(), mode, context: context.clone(), source: None, should_mark_runs };
        let reader_task = tokio::spawn(reader.read_source(output, shutdown.clone()));
        let delivery_result = engine.run_delivery(target, items, shutdown, self.stop_timeout).await;
        let delivery_result = delivery_result.and(stages.stop_tasks().await);
        if delivery_result.is_err() {
            shutdown.cancel();
        }
        let (source, read_result) = reader_task.await.map_err(convert_join_error)?;
        let close_result = match source {
            Some(mut source) => tokio::time::timeout(self.stop_timeout, source.close_source()).await.unwrap_or(Ok(())),
            None => Ok(()),
        };
        self.summarize_runs(context).await;
        delivery_result.and(read_result).and(close_result)
    }

    /// Cancels `shutdown` if the run has an active error and no progress for `STALL_TIMEOUT`.
    async fn cancel_on_stall(&self, shutdown: &CancellationToken) -> Infallible {
        let count_completed_rows = || {
            let counts = self.monitor.lock_status().counts;
            counts.delivered_count + counts.filtered_count
        };
        let stall = wait_for_stall(count_completed_rows, || self.monitor.get_latest_active_error());
        if shutdown.run_until_cancelled(stall).await.is_some() {
            let timeout = text::format_duration(STALL_TIMEOUT);
            self.monitor.log_error(format_args!("stopping the run after {timeout} without progress; no data is lost"));
            shutdown.cancel();
        }
        std::future::pending().await
    }
}
