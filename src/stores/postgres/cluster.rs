//! Implements the `Cluster` contract on PostgreSQL.

use std::sync::{Arc, Once};

use async_trait::async_trait;

use super::membership::Membership;
use super::{lease_manager, messages, reports};
use crate::diagnostics::{ActiveError, Result};
use crate::state::{Cluster, ClusterStatus, LeaseGuard, ListenerState, StatusProvider};

/// The `Cluster` of the PostgreSQL store.
pub struct PostgresCluster {
    membership: Arc<Membership>,
    task_start: Once,
}

impl PostgresCluster {
    /// Opens no session until `start_session` is called.
    pub fn new(membership: Arc<Membership>) -> Self {
        Self { membership, task_start: Once::new() }
    }
}

#[async_trait]
impl Cluster for PostgresCluster {
    fn get_agent_name(&self) -> &str {
        &self.membership.pool.settings.agent_name
    }

    fn get_listener_state(&self, listener: &str) -> ListenerState {
        self.membership.get_listener_state(listener)
    }

    fn is_running(&self, listener: &str) -> bool {
        self.membership.lock_lease_table().running_listeners.contains_key(listener)
    }

    fn get_session_error(&self) -> Option<ActiveError> {
        self.membership.monitor.lock_status().active_errors.last().cloned()
    }

    fn start_session(&self) {
        self.task_start.call_once(|| {
            tokio::spawn(lease_manager::run_lease_manager(self.membership.clone()));
            tokio::spawn(reports::publish_statuses(self.membership.clone()));
        });
    }

    async fn claim_listener(&self, listener: &str) -> Result<LeaseGuard> {
        self.start_session();
        self.membership.request_lease(listener, true).await
    }

    async fn acquire_lease(&self, listener: &str, get_status: StatusProvider) -> Result<LeaseGuard> {
        self.start_session();
        let lease = self.membership.request_lease(listener, false).await?;
        self.membership.lock_lease_table().running_listeners.insert(listener.to_owned(), (get_status, lease.epoch));
        Ok(lease)
    }

    async fn set_paused(&self, listener: &str, is_paused: bool) -> Result<()> {
        let update = || sqlx::query("UPDATE leases SET paused = $2 WHERE listener = $1").bind(listener).bind(is_paused);
        self.membership.pool.execute_statement(update).await
    }

    async fn get_cluster_status(&self) -> Result<ClusterStatus> {
        reports::fetch_cluster_status(&self.membership).await
    }

    async fn write_raw_message(&self, key: &str, json: String) -> Result<()> {
        messages::write_message(&self.membership.pool, key, &json).await
    }

    async fn read_raw_messages(&self, prefix: &str) -> Result<Vec<String>> {
        messages::read_messages(&self.membership.pool, prefix).await
    }
}
