//! The status of the supervisor's listeners, and of the other agents on a shared store.

use std::collections::BTreeMap;
use std::time::Duration;

use super::supervisor::Supervisor;
use crate::diagnostics::{State, Status};
use crate::state::{ClusterStatus, load_stored_status};

const CLUSTER_STATUS_TIMEOUT: Duration = Duration::from_secs(5);

impl Supervisor {
    /// Covers only the activity of this agent, so that metrics can be summed over agents.
    pub async fn get_local_statuses(&self) -> Vec<Status> {
        let mut statuses = Vec::new();
        for listener in self.get_listeners() {
            let mut status = listener.get_status();
            if self.store.cluster.is_none() && (status.state == State::Paused || status.first_start_time.is_none()) {
                let state = self.store.get_listener_state(&status.name);
                status = load_stored_status(&state, status.clone()).await.unwrap_or(status);
                // `is_overdue` depends on the stored times.
                status.update_derived_fields(listener.config.outline.expected_row_interval);
            }
            if let Some(active_error) = self.store.cluster.as_ref().and_then(|cluster| cluster.get_session_error()) {
                status.set_external_error(active_error);
            }
            statuses.push(status);
        }
        statuses
    }

    /// Covers every agent on the store, or only this agent while the store is unreachable.
    pub async fn get_cluster_status(&self) -> ClusterStatus {
        let local_statuses = self.get_local_statuses().await;
        let cluster = self.store.cluster.as_ref().filter(|cluster| cluster.get_session_error().is_none());
        let query_result = match cluster {
            Some(cluster) => tokio::time::timeout(CLUSTER_STATUS_TIMEOUT, cluster.get_cluster_status()).await.ok(),
            None => None,
        };
        let Some(Ok(mut cluster_status)) = query_result else {
            return ClusterStatus { agents: Vec::new(), listeners: local_statuses };
        };
        let mut remote_statuses: BTreeMap<String, Status> =
            cluster_status.listeners.drain(..).map(|status| (status.name.clone(), status)).collect();
        for local_status in local_statuses {
            cluster_status.listeners.push(match remote_statuses.remove(&local_status.name) {
                Some(remote_status) if remote_status.source.is_empty() => Status {
                    source: local_status.source,
                    steps: local_status.steps,
                    target: local_status.target,
                    schedule: local_status.schedule,
                    ..remote_status
                },
                remote_status => remote_status.unwrap_or(local_status),
            });
        }
        cluster_status.listeners.extend(remote_statuses.into_values());
        cluster_status
    }
}
