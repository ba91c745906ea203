//! Gives commands access to the state store, whether or not an agent is running.

use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio_util::sync::CancellationToken;

use super::config::Config;
use crate::admin::{ControlClient, ControlServer, ProcessOverview};
use crate::agent::{ListenerLock, Supervisor, forward_replay};
use crate::diagnostics::{Error, Monitor, Result};
use crate::pipeline::{Listener, ListenerConfig, Replay, ReplayReport};
use crate::state::{Cluster, LeaseGuard, Store};
use crate::stores::create_directory_in_use_error;
use crate::stores::registry::{open_store, open_store_for_command, prepare_temp_directory};
use crate::stores::settings::StoreSettings;

/// Another command may have the store locked briefly.
const STORE_LOCK_TIMEOUT: Duration = Duration::from_secs(10);
const AGENT_RESPONSE_TIMEOUT: Duration = Duration::from_secs(7);

/// A command's handle to the store. Dropping it releases the listeners that it locked.
pub struct StateAccess {
    pub store: Store,
    owner: StoreOwner,
}

enum StoreOwner {
    OtherProcess(Arc<ControlClient>),
    /// Serves other commands through the control socket while it has the store open.
    CurrentProcess {
        supervisor: Arc<Supervisor>,
        _server: ControlServer,
        locks: Vec<ListenerLock>,
    },
    /// A PostgreSQL store, which is reachable from any host.
    SharedDatabase {
        cluster: Arc<dyn Cluster>,
        leases: Vec<LeaseGuard>,
    },
}

impl StateAccess {
    /// Connects to the process that has the store open, or else opens it. Fails after `STORE_LOCK_TIMEOUT`.
    pub async fn open_store(settings: &StoreSettings) -> Result<Self> {
        if let Some(Ok(shared_settings)) = &settings.shared_store {
            let store = open_store_for_command(shared_settings, settings)?;
            let cluster = store.cluster.clone().expect("a shared store has its cluster");
            return Ok(Self { store, owner: StoreOwner::SharedDatabase { cluster, leases: Vec::new() } });
        }
        let start_time = Instant::now();
        loop {
            if let Some(client) = ControlClient::connect_socket(&settings.directory).await.map(Arc::new) {
                return Ok(Self {
                    store: Store::new(client.clone(), None, &settings.directory),
                    owner: StoreOwner::OtherProcess(client),
                });
            }
            if let Some(store) = open_store(settings)? {
                let supervisor = Supervisor::new(store.clone(), false);
                let _server = ControlServer::start_server(supervisor.clone(), false)?;
                return Ok(Self {
                    store,
                    owner: StoreOwner::CurrentProcess { supervisor, _server, locks: Vec::new() },
                });
            }
            wait_before_retry(settings, start_time).await?;
        }
    }

    /// Returns `None` if the store does not exist yet, so that read-only commands create no state.
    pub async fn open_existing_store(settings: &StoreSettings) -> Result<Option<Self>> {
        match settings.is_unused() {
            true => Ok(None),
            false => Self::open_store(settings).await.map(Some),
        }
    }

    /// Returns `None` if no agent is running.
    pub async fn fetch_agent_overview(&self) -> Result<Option<ProcessOverview>> {
        match &self.owner {
            StoreOwner::OtherProcess(client) => {
                Ok(Some(client.fetch_overview().await?).filter(|overview| overview.is_agent))
            }
            StoreOwner::CurrentProcess { .. } => Ok(None),
            StoreOwner::SharedDatabase { cluster, .. } => {
                // A local agent has the most detailed status, including the cause of a store outage.
                if let Some(client) = ControlClient::connect_socket(self.store.get_directory()).await
                    && let Ok(Ok(overview)) =
                        tokio::time::timeout(AGENT_RESPONSE_TIMEOUT, client.fetch_overview()).await
                {
                    return Ok(Some(overview));
                }
                Ok(ProcessOverview::from_cluster_status(cluster.get_cluster_status().await?))
            }
        }
    }

    /// Locks the listener `name` until `self` is dropped. A running listener stops gracefully, and resumes afterwards.
    pub async fn lock_listener(&mut self, name: &str) -> Result<()> {
        match &mut self.owner {
            StoreOwner::OtherProcess(client) => client.lock_listener(name).await,
            StoreOwner::CurrentProcess { supervisor, locks, .. } => {
                supervisor.lock_listener(name).await.map(|lock| locks.push(lock))
            }
            StoreOwner::SharedDatabase { cluster, leases } => {
                cluster.claim_listener(name).await.map(|lease| leases.push(lease))
            }
        }
    }

    /// Locks a listener, and creates an instance of it from `config` to run in this process.
    pub async fn acquire_listener(&mut self, config: &Arc<ListenerConfig>, global_config: &Config) -> Result<Listener> {
        self.lock_listener(config.get_name()).await?;
        prepare_temp_directory(&self.store)?;
        Ok(Listener::new(
            config,
            &global_config.agent.get_pipeline_settings(),
            &self.store,
            Monitor::new(config.get_name()),
        ))
    }

    /// Replays with `config`: in the listener's agent if that has the same configuration, else in this process.
    pub async fn run_replay(
        &mut self,
        config: &Arc<ListenerConfig>,
        global_config: &Config,
        stop: &CancellationToken,
    ) -> Result<ReplayReport> {
        let agent_report = match &self.owner {
            StoreOwner::OtherProcess(client) => client.run_replay(config.get_name(), config.fingerprint, stop).await?,
            StoreOwner::CurrentProcess { .. } => None,
            StoreOwner::SharedDatabase { .. } => forward_replay(&self.store, config, stop).await?,
        };
        if let Some(report) = agent_report {
            return Ok(report);
        }
        Ok(Replay::new(self.acquire_listener(config, global_config).await?, stop.clone()).run_exclusive_replay().await)
    }
}

/// Opens the store for an agent. Fails if another agent is using the same `stateDir`.
pub async fn open_exclusive_store(settings: &StoreSettings) -> Result<Store> {
    let start_time = Instant::now();
    loop {
        if let Some(store) = open_store(settings)? {
            store.cluster.iter().for_each(|cluster| cluster.start_session());
            return Ok(store);
        }
        if let Some(client) = ControlClient::connect_socket(&settings.directory).await
            && let Ok(ProcessOverview { is_agent: true, pid, .. }) = client.fetch_overview().await
        {
            return Err(Error::new(
                format!("rowcast is already running on {} (pid {pid})", settings.directory.display()),
                "stop that agent first, or give this one its own `stateDir`",
            ));
        }
        wait_before_retry(settings, start_time).await?;
    }
}

async fn wait_before_retry(settings: &StoreSettings, start_time: Instant) -> Result<()> {
    if start_time.elapsed() > STORE_LOCK_TIMEOUT {
        return Err(create_directory_in_use_error(&settings.directory));
    }
    tokio::time::sleep(Duration::from_millis(50)).await;
    Ok(())
}
