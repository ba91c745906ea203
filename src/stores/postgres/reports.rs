//! Cluster-wide status. Each agent publishes the status of the listeners that it runs, so any process can report all.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;
use std::time::Duration;

use chrono::Utc;

use super::assignment::{AgentId, ListenerId};
use super::membership::Membership;
use super::session::{LIST_LOCKS_SQL, LockSnapshot};
use crate::diagnostics::{ActiveError, Component, Error, Result, State, Status};
use crate::state::{AgentStatus, ClusterStatus, StatusProvider, get_reader_name, load_stored_status};

const HEARTBEAT_TIMEOUT: Duration = Duration::from_secs(5);
const PUBLISH_INTERVAL: Duration = Duration::from_secs(1);

/// The columns of `LIST_AGENTS_SQL`, in order.
type AgentRow = (AgentId, String, i64, String, bool, bool, Vec<ListenerId>);
/// A listener's id and name, whether it is paused, its holder's report, and whether it has dead letters.
type LeaseRow = (ListenerId, String, bool, Option<String>, bool);

/// Periodically writes the statuses that have changed. Delivery does not depend on them, so a failure is only retried.
pub async fn publish_statuses(membership: Arc<Membership>) {
    const PUBLISH_STATUSES_SQL: &str = "
        INSERT INTO reports SELECT * FROM unnest($1::text[], $2::bigint[], $3::text[]) ORDER BY 1
        ON CONFLICT (listener) DO UPDATE SET epoch = excluded.epoch, status = excluded.status
        WHERE reports.epoch <= excluded.epoch";
    let mut published_reports: HashMap<String, (i64, String)> = HashMap::new();
    loop {
        tokio::time::sleep(PUBLISH_INTERVAL).await;
        let report = |(name, (get_status, epoch)): (&String, &(StatusProvider, i64))| {
            (name.clone(), (*epoch, serde_json::to_string(&get_status()).unwrap_or_default()))
        };
        let current_reports: HashMap<String, (i64, String)> =
            membership.lock_lease_table().running_listeners.iter().map(report).collect();
        let changed_reports =
            current_reports.iter().filter(|(name, report)| published_reports.get(*name) != Some(report));
        let (names, epochs, statuses): (Vec<&str>, Vec<i64>, Vec<&str>) =
            changed_reports.map(|(name, (epoch, status))| (name.as_str(), *epoch, status.as_str())).collect();
        let build_statement = || sqlx::query(PUBLISH_STATUSES_SQL).bind(&names).bind(&epochs).bind(&statuses);
        if names.is_empty() || membership.pool.execute_statement(build_statement).await.is_ok() {
            published_reports = current_reports;
        }
    }
}

/// See `Cluster::get_cluster_status`.
pub async fn fetch_cluster_status(membership: &Membership) -> Result<ClusterStatus> {
    const LIST_AGENTS_SQL: &str = "
        SELECT backend, name, pid, version, running, seen < now() - make_interval(secs => $1), offers
        FROM agents ORDER BY name, backend";
    const LIST_LEASES_SQL: &str = "
        SELECT id, listener, paused, status, EXISTS (
            SELECT FROM entries WHERE listener = leases.listener AND head BETWEEN 'letter/' AND 'letter0'
        ) FROM leases LEFT JOIN reports USING (listener, epoch) ORDER BY listener";
    let snapshot = LockSnapshot::from_rows(membership.pool.fetch_rows(|| sqlx::query(LIST_LOCKS_SQL)).await?);
    let agents: Vec<AgentRow> =
        membership.pool.fetch_rows(|| sqlx::query(LIST_AGENTS_SQL).bind(HEARTBEAT_TIMEOUT.as_secs_f64())).await?;
    let leases: Vec<LeaseRow> = membership.pool.fetch_rows(|| sqlx::query(LIST_LEASES_SQL)).await?;

    let mut cluster_status = ClusterStatus::default();
    let mut agent_indexes = HashMap::new();
    let mut offered_ids = BTreeSet::new();
    for (backend, name, pid, version, is_running, is_unresponsive, offers) in agents {
        if is_running && snapshot.members.contains(&backend) {
            agent_indexes.insert(backend, cluster_status.agents.len());
            offered_ids.extend(offers);
            cluster_status.agents.push(AgentStatus {
                name,
                pid: pid as u32,
                version,
                is_unresponsive,
                listeners: Vec::new(),
            });
        }
    }
    for (id, name, is_paused, report, has_dead_letters) in leases {
        let is_claimed = snapshot.claims.contains_key(&id);
        // A sender is no longer offered after its agent exits, but its dead letters still require an operator.
        let is_orphaned = !offered_ids.contains(&id) && !is_claimed;
        if is_orphaned && !(has_dead_letters && get_reader_name(&name).is_some()) {
            continue;
        }
        let index = snapshot.holders.get(&id).and_then(|holder| agent_indexes.get(holder)).filter(|_| !is_claimed);
        let holder = index.map(|index| &mut cluster_status.agents[*index]);
        let local_status =
            membership.lock_lease_table().running_listeners.get(&name).map(|(get_status, _)| get_status());
        let live_status = local_status.or_else(|| serde_json::from_str(&report?).ok()).filter(|_| holder.is_some());
        let mut status = match live_status {
            Some(status) => status,
            None => {
                let state = match is_paused || is_claimed {
                    _ if is_orphaned => State::Stopped,
                    true => State::Paused,
                    false => State::Standby,
                };
                load_stored_status(
                    &membership.get_listener_state(&name),
                    Status { name: name.clone(), state, ..Status::default() },
                )
                .await?
            }
        };
        if let Some(holder) = holder {
            status.agent = Some(holder.name.clone());
            holder.listeners.push(name);
            if holder.is_unresponsive {
                let message = format!("the agent {} has stopped sending heartbeats", holder.name);
                let error = Error::new_transient(message, "another agent takes over within 30 s; check that machine");
                status.set_external_error(ActiveError::new(Component::Store, error, Utc::now() - HEARTBEAT_TIMEOUT));
            }
        }
        cluster_status.listeners.push(status);
    }
    Ok(cluster_status)
}
