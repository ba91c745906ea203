//! The desired and the actual state of every listener. It does no I/O and starts no task.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use tokio_util::sync::CancellationToken;

use super::config::AgentConfig;
use crate::buffer::build_pipelines;
use crate::diagnostics::{Error, Monitor, Result};
use crate::pipeline::{Listener, ListenerConfig};
use crate::state::{Store, create_listener_locked_error, get_reader_name, is_listener_namespace};

/// The names of the listeners that a reload added, changed and removed.
#[derive(Debug, Default)]
pub struct ReloadSummary {
    pub added_listeners: Vec<String>,
    pub changed_listeners: Vec<String>,
    pub removed_listeners: Vec<String>,
}

/// A pipeline or a replay. It is registered until its last commit has ended.
pub struct Task {
    pub shutdown: CancellationToken,
    /// True if a reload changed or removed the configuration that the task uses.
    pub is_outdated: bool,
    /// True if the task only preserves the input of a paused listener.
    pub is_paused: bool,
}

impl Task {
    /// Creates a task that is up to date, and that stops when `shutdown` is cancelled.
    pub fn new(shutdown: CancellationToken) -> Self {
        Self { shutdown, is_outdated: false, is_paused: false }
    }
}

/// The state that the supervisor reconciles. All sets and maps are keyed by listener name.
#[derive(Default)]
pub struct Registry {
    /// The desired listeners, in configuration order.
    pub listeners: Vec<Listener>,
    /// Always empty with a shared store, which records pauses itself and grants no lease on a paused listener.
    pub paused_listeners: HashSet<String>,
    /// Listeners whose state a command or an exclusive replay owns. They need not be configured.
    pub locked_listeners: HashSet<String>,
    pub is_shutting_down: bool,
    /// The task of each running or paused listener.
    pub pipelines: HashMap<String, Task>,
    pub replays: HashMap<String, Task>,
    /// The error of a last commit that failed during the shutdown.
    pub shutdown_error: Option<Error>,
}

impl Registry {
    /// Searches only the configured listeners, which exclude the senders of other agents.
    pub fn find_listener(&self, name: &str) -> Option<&Listener> {
        self.listeners.iter().find(|listener| listener.config.get_name() == name)
    }

    /// True if the listener `name` must have no pipeline task: it is locked, or the agent is shutting down.
    pub fn is_suspended(&self, name: &str) -> bool {
        self.is_shutting_down || self.locked_listeners.contains(name)
    }

    /// True while a pipeline or a replay still uses a configuration that a reload replaced.
    pub fn has_outdated_tasks(&self) -> bool {
        self.pipelines.values().chain(self.replays.values()).any(|task| task.is_outdated)
    }

    /// Fails if a command or a replay is using the listener's state.
    pub fn check_availability(&self, name: &str) -> Result<()> {
        if self.locked_listeners.contains(name) || self.replays.contains_key(name) {
            return Err(create_listener_locked_error(name));
        }
        Ok(())
    }

    /// Replaces the desired listeners with those of `config`. Tasks of changed or removed listeners become outdated.
    pub fn replace_listeners(&mut self, config: &AgentConfig, store: &Store) -> ReloadSummary {
        let mut summary = ReloadSummary::default();
        let settings = config.get_pipeline_settings();
        let mut previous_listeners = std::mem::take(&mut self.listeners);
        for new_config in &build_pipelines(&config.listeners, store) {
            let index =
                previous_listeners.iter().position(|listener| listener.config.get_name() == new_config.get_name());
            let previous_listener = index.map(|index| previous_listeners.remove(index));
            previous_listener
                .iter()
                .for_each(|previous_listener| inherit_rate_limit(new_config, &previous_listener.config));
            let monitor = match previous_listener {
                Some(previous_listener) if previous_listener.config.fingerprint == new_config.fingerprint => {
                    self.listeners
                        .push(Listener { configured_names: settings.configured_names.clone(), ..previous_listener });
                    continue;
                }
                Some(previous_listener) => {
                    summary.changed_listeners.push(new_config.get_name().to_owned());
                    previous_listener.monitor
                }
                None => {
                    summary.added_listeners.push(new_config.get_name().to_owned());
                    Monitor::new(new_config.get_name())
                }
            };
            monitor.log_info(format_args!(
                "{} to {}",
                new_config.source.get_description(),
                new_config.target.get_description()
            ));
            self.listeners.push(Listener::new(new_config, &settings, store, monitor));
        }
        summary.removed_listeners =
            previous_listeners.iter().map(|listener| listener.config.get_name().to_owned()).collect();
        summary.removed_listeners.iter().for_each(|name| _ = self.paused_listeners.remove(name));
        for name in summary.changed_listeners.iter().chain(&summary.removed_listeners) {
            self.pipelines.get_mut(name).into_iter().for_each(|task| task.is_outdated = true);
            // A replay for another agent's sender uses this agent's configuration of the same listener.
            let listener_name = get_reader_name(name).unwrap_or(name);
            for (_, task) in self.replays.iter_mut().filter(|(name, _)| is_listener_namespace(name, listener_name)) {
                task.is_outdated = true;
            }
        }
        summary
    }
}

/// An unchanged listener keeps its limiter, so listeners that use the limiter of `new_config` must share its schedule.
fn inherit_rate_limit(new_config: &Arc<ListenerConfig>, previous_config: &ListenerConfig) {
    if let Some((limit, previous_limit)) = new_config
        .target
        .get_request_limits()
        .rate_limit
        .as_ref()
        .zip(previous_config.target.get_request_limits().rate_limit.as_ref())
    {
        match new_config.fingerprint == previous_config.fingerprint {
            true => limit.share_schedule(previous_limit),
            false => limit.continue_schedule(previous_limit),
        }
    }
}
