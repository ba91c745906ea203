//! The only code that starts and stops an agent's pipelines. A request changes the desired state, and every change and
//! every task exit reconciles the tasks with it in one synchronous step, so a caller that is cancelled leaves no task
//! unowned. A listener never starts before the last commit of its previous task has ended.

use std::sync::{Arc, OnceLock};

use tokio::sync::watch;
use tokio_util::sync::CancellationToken;

use super::config::AgentConfig;
use super::failover;
use super::page_address::PageAddress;
use super::registry::{Registry, ReloadSummary, Task};
use crate::buffer::build_namespace_pipeline;
use crate::diagnostics::{Monitor, Result, State};
use crate::pipeline::Listener;
use crate::sources::file::{get_file_scope, register_file_scopes};
use crate::state::{LeaseGuard, Store, get_reader_name, is_listener_namespace};

/// Owns the pipelines and replays of one process, and reconciles them with the configuration.
pub struct Supervisor {
    pub store: Store,
    /// Set once the admin server listens.
    pub page_address: OnceLock<PageAddress>,
    /// False in a command that only holds the store, and for `run --once`.
    pub(super) should_start_pipelines: bool,
    pub(super) registry: watch::Sender<Registry>,
}

/// Exclusive access to a listener's state. The listener restarts when this is dropped.
pub struct ListenerLock {
    supervisor: Arc<Supervisor>,
    name: String,
    /// On a shared store, this excludes the other agents.
    lease: Option<LeaseGuard>,
}

impl Drop for ListenerLock {
    fn drop(&mut self) {
        self.supervisor.update_registry(|registry| registry.locked_listeners.remove(&self.name));
    }
}

impl Supervisor {
    /// Starts without listeners; see `apply_config`.
    pub fn new(store: Store, should_start_pipelines: bool) -> Arc<Self> {
        Arc::new(Self {
            store,
            page_address: OnceLock::new(),
            should_start_pipelines,
            registry: watch::Sender::default(),
        })
    }

    /// Returns a snapshot of the configured listeners, in configuration order.
    pub fn get_listeners(&self) -> Vec<Listener> {
        self.registry.borrow().listeners.clone()
    }

    /// On a shared store, this includes other agents' senders, whose dead letters any agent can show and replay.
    pub fn find_listener(&self, name: &str) -> Option<Listener> {
        self.resolve_listener(&self.registry.borrow(), name)
    }

    pub(super) fn resolve_listener(&self, registry: &Registry, name: &str) -> Option<Listener> {
        if let Some(listener) = registry.find_listener(name) {
            return Some(listener.clone());
        }
        let reader = get_reader_name(name).filter(|_| self.store.cluster.is_some())?;
        let related_listener =
            registry.listeners.iter().find(|listener| is_listener_namespace(listener.config.get_name(), reader))?;
        let monitor = Monitor::new(name);
        monitor.lock_status().state = State::Standby;
        let config = build_namespace_pipeline(&related_listener.config, name);
        Some(Listener { config, monitor, replay_port: Default::default(), ..related_listener.clone() })
    }

    /// Applies `update`, and then reconciles the tasks with the desired state.
    pub(super) fn update_registry<T>(self: &Arc<Self>, update: impl FnOnce(&mut Registry) -> T) -> T {
        let mut output = None;
        self.registry.send_modify(|registry| {
            output = Some(update(registry));
            self.reconcile_tasks(registry);
        });
        output.expect("`send_modify` calls its closure")
    }

    async fn wait_until(&self, condition: impl FnMut(&Registry) -> bool) {
        _ = self.registry.subscribe().wait_for(condition).await;
    }

    fn reconcile_tasks(self: &Arc<Self>, registry: &mut Registry) {
        let pipelines =
            registry.pipelines.iter().filter(|(name, task)| task.is_outdated || registry.is_suspended(name));
        let replays = registry.replays.iter().filter(|(_, task)| task.is_outdated || registry.is_shutting_down);
        pipelines.chain(replays).for_each(|(_, task)| task.shutdown.cancel());
        // A new listener may use the directory of a listener that is still stopping.
        if !self.should_start_pipelines || registry.has_outdated_tasks() {
            return;
        }
        for listener in &registry.listeners {
            let name = listener.config.get_name();
            if registry.pipelines.contains_key(name) {
                continue;
            }
            if registry.is_suspended(name) {
                listener.monitor.lock_status().state = State::Paused;
            } else {
                let task = self.start_pipeline(listener.clone(), registry.paused_listeners.contains(name));
                registry.pipelines.insert(name.to_owned(), task);
            }
        }
    }

    fn start_pipeline(self: &Arc<Self>, listener: Listener, is_paused: bool) -> Task {
        if is_paused {
            listener.monitor.lock_status().state = State::Paused;
        } else {
            let mut status = listener.monitor.lock_status();
            status.state = State::Idle;
            status.active_errors.clear();
            status.notes.clear();
        }
        let (supervisor, shutdown) = (self.clone(), CancellationToken::new());
        let task = Task { is_paused, ..Task::new(shutdown.clone()) };
        tokio::spawn(async move {
            let result = if is_paused {
                listener.clone().run_paused(shutdown.clone()).await;
                Ok(())
            } else {
                failover::run_with_lease(listener.clone(), shutdown.clone()).await
            };
            // Either can return before `shutdown`, and restarting it then would be a busy loop.
            shutdown.cancelled().await;
            let name = listener.config.get_name();
            supervisor.update_registry(|registry| {
                registry.pipelines.remove(name);
                if let Some(error) = result.err().filter(|_| registry.is_shutting_down) {
                    registry.shutdown_error = Some(error.with_location(name));
                }
            });
        });
        task
    }

    /// Replaces the listeners with those of `config`, and waits until no task uses an earlier configuration. Only the
    /// listeners whose settings changed are restarted.
    pub async fn apply_config(self: &Arc<Self>, config: &AgentConfig) -> ReloadSummary {
        let scopes = config.listeners.iter().filter_map(|listener| get_file_scope(&*listener.source));
        register_file_scopes(&scopes.cloned().collect::<Vec<_>>());
        let summary = self.update_registry(|registry| registry.replace_listeners(config, &self.store));
        self.wait_until(|registry| !registry.has_outdated_tasks()).await;
        summary
    }

    /// Stops the listener gracefully, and keeps it stopped until the lock is dropped.
    pub async fn lock_listener(self: &Arc<Self>, name: &str) -> Result<ListenerLock> {
        self.update_registry(|registry| {
            registry.check_availability(name).map(|()| registry.locked_listeners.insert(name.into()))
        })?;
        self.acquire_lock(name).await
    }

    /// The caller has just added `name` to `Registry::locked_listeners`.
    pub(super) async fn acquire_lock(self: &Arc<Self>, name: &str) -> Result<ListenerLock> {
        let mut lock = ListenerLock { supervisor: self.clone(), name: name.to_owned(), lease: None };
        self.wait_until(|registry| !registry.pipelines.contains_key(name)).await;
        if let Some(cluster) = &self.store.cluster {
            lock.lease = Some(cluster.claim_listener(name).await?);
        }
        Ok(lock)
    }

    /// A pause lasts until the listener is resumed or, unless the state is shared, until the agent restarts.
    pub async fn set_paused(self: &Arc<Self>, name: &str, is_paused: bool) -> Result<()> {
        // The lock ends the listener's task, and dropping it starts the task for the new state.
        let _lock = self.lock_listener(name).await?;
        if let Some(cluster) = &self.store.cluster {
            return cluster.set_paused(name, is_paused).await;
        }
        self.update_registry(|registry| match is_paused {
            true => registry.paused_listeners.insert(name.to_owned()),
            false => registry.paused_listeners.remove(name),
        });
        Ok(())
    }

    /// Stops every pipeline and replay. Fails if the last commit of a pipeline failed.
    pub async fn shut_down_tasks(self: &Arc<Self>) -> Result<()> {
        self.update_registry(|registry| registry.is_shutting_down = true);
        self.wait_until(|registry| registry.pipelines.is_empty() && registry.replays.is_empty()).await;
        self.registry.borrow().shutdown_error.clone().map_or(Ok(()), Err)
    }
}
