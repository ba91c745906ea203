//! A configured listener with its runtime handles.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::Notify;
use tokio_util::sync::CancellationToken;

use super::config::ListenerConfig;
use crate::contracts::{Context, SourceConfig};
use crate::delivery::{DeliveryOptions, ReplayPort};
use crate::diagnostics::{Monitor, Status};
use crate::state::Store;

/// Selects the input of a pipeline run.
#[derive(Clone)]
pub enum RunMode {
    /// Polls the listener's source on its schedule until shutdown.
    Continuous,
    /// Polls this source once.
    Once(Arc<dyn SourceConfig>),
    /// No source. The engine serves a replay until this token is cancelled.
    Replay(CancellationToken),
}

/// The agent's settings that apply to every pipeline.
pub struct PipelineSettings {
    /// The name of every listener in the configuration.
    pub configured_names: Arc<[String]>,
    /// The maximum time for which a shutdown waits for in-flight requests.
    pub stop_timeout: Duration,
}

/// A configured listener with its runtime handles. Clones share the monitor, the poll trigger and the replay port.
#[derive(Clone)]
pub struct Listener {
    pub config: Arc<ListenerConfig>,
    pub store: Store,
    pub monitor: Arc<Monitor>,
    /// The name of every listener in the configuration.
    pub configured_names: Arc<[String]>,
    pub stop_timeout: Duration,
    /// Triggers an immediate poll.
    pub poll_trigger: Arc<Notify>,
    pub replay_port: ReplayPort,
}

impl Listener {
    /// Also writes the descriptions of the source, the steps, the target and the schedule to the status in `monitor`.
    pub fn new(
        config: &Arc<ListenerConfig>,
        settings: &PipelineSettings,
        store: &Store,
        monitor: Arc<Monitor>,
    ) -> Self {
        {
            let mut status = monitor.lock_status();
            status.source = config.source.get_description();
            status.target = config.target.get_description();
            status.steps = config.chain.steps.iter().map(|step| step.get_description()).collect();
            status.schedule = config.schedule.get_description();
        }
        Self {
            config: config.clone(),
            store: store.clone(),
            monitor,
            configured_names: settings.configured_names.clone(),
            stop_timeout: settings.stop_timeout,
            poll_trigger: Arc::default(),
            replay_port: ReplayPort::default(),
        }
    }

    /// Returns a snapshot of the live status, with its derived fields updated.
    pub fn get_status(&self) -> Status {
        let mut status = self.monitor.lock_status().clone();
        status.update_derived_fields(self.config.outline.expected_row_interval);
        status
    }

    /// Returns the settings of this listener's delivery engine.
    pub fn get_delivery_options(&self) -> DeliveryOptions {
        DeliveryOptions {
            limits: self.config.target.get_request_limits().clone(),
            commit_threshold: self.config.commit_threshold,
            dead_letter_limit: self.config.dead_letter_limit,
            replay_port: self.replay_port.clone(),
        }
    }

    /// The state in the context is bound to the lease that this process holds at the time of the call.
    pub fn create_context(&self, is_single_run: bool) -> Context {
        Context {
            state: self.store.get_listener_state(self.config.get_name()),
            chain: self.config.chain.clone(),
            monitor: self.monitor.clone(),
            temp_directory: self.store.get_temp_directory(),
            is_single_run,
            has_atomic_runs: self.config.target.has_atomic_runs(),
            run_observer: self.config.run_observer.clone(),
        }
    }

    /// Adds the committed runs to the history of `run_observer`, if there is one.
    pub(super) async fn summarize_runs(&self, context: &Context) {
        if let Some(run_observer) = &self.config.run_observer {
            // After a failure, the next call repeats the update.
            _ = tokio::time::timeout(self.stop_timeout, run_observer.summarize_runs(&context.state)).await;
        }
    }
}
