//! The leases that this process holds or has requested, shared between callers and the lease manager.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use tokio::sync::{Notify, oneshot};
use tokio_util::sync::CancellationToken;

use super::pool::PostgresPool;
use super::store::{Fence, PostgresStore};
use crate::diagnostics::{Monitor, Result};
use crate::runtime::lock_mutex;
use crate::state::{Lease, LeaseGuard, ListenerState, StatusProvider, create_lease_lost_error};

/// The interval at which a session is renewed and polls for unassigned listeners.
pub const HEARTBEAT_INTERVAL: Duration = Duration::from_millis(500);
/// The time for which a successful heartbeat keeps the leases valid.
pub const LEASE_DURATION: Duration = Duration::from_millis(2500);
/// The server terminates a session that has been idle for this long, which releases its listeners.
pub const IDLE_SESSION_TIMEOUT: Duration = Duration::from_secs(15);

/// The leases that this process holds or has requested.
pub struct Membership {
    pub(super) pool: Arc<PostgresPool>,
    /// False in a command.
    pub(super) is_agent: bool,
    lease_table: Mutex<LeaseTable>,
    pub(super) notifier: Notify,
    /// Logs the errors of the session, which belong to no single listener.
    pub(super) monitor: Arc<Monitor>,
}

#[derive(Default)]
pub(super) struct LeaseTable {
    pub(super) requests: Vec<LeaseRequest>,
    pub(super) leases: HashMap<String, FencedLease>,
    /// The listeners that run in this process, each with its epoch.
    pub(super) running_listeners: HashMap<String, (StatusProvider, i64)>,
}

pub struct LeaseRequest {
    pub(super) listener: String,
    /// True to revoke the listener from its current holder, and false to wait until it is assigned to this agent.
    pub(super) is_claim: bool,
    pub(super) response_sender: oneshot::Sender<Result<LeaseGuard>>,
}

/// A lease, and the fencing token that commits under it must carry.
#[derive(Clone)]
pub struct FencedLease {
    pub fence: Arc<Fence>,
    pub lease: Lease,
}

impl Membership {
    /// `is_agent` is false in a command.
    pub fn new(pool: Arc<PostgresPool>, is_agent: bool) -> Arc<Self> {
        let (lease_table, notifier) = (Mutex::default(), Notify::new());
        Arc::new(Self { pool, is_agent, lease_table, notifier, monitor: Monitor::new("state") })
    }

    pub(super) fn lock_lease_table(&self) -> MutexGuard<'_, LeaseTable> {
        lock_mutex(&self.lease_table)
    }

    /// Returns `None` unless this process has a `LeaseGuard` for `listener`.
    pub fn get_fenced_lease(&self, listener: &str) -> Option<FencedLease> {
        self.lock_lease_table().leases.get(listener).cloned()
    }

    /// See `Cluster::get_listener_state`.
    pub(super) fn get_listener_state(&self, listener: &str) -> ListenerState {
        let (fence, lease) =
            self.get_fenced_lease(listener).map(|fenced_lease| (fenced_lease.fence, fenced_lease.lease)).unzip();
        let fence_provider = Box::new(move |_: &str| fence.clone());
        let backend = PostgresStore { pool: self.pool.clone(), fence_provider, directory_lock: None };
        ListenerState::new(Arc::new(backend), listener, lease.unwrap_or_else(Lease::new_expired))
    }

    /// Returns the guard whose drop removes the lease of `listener` at `epoch` and cancels `guard_dropped`.
    pub(super) fn create_guard(
        self: &Arc<Self>,
        listener: String,
        epoch: i64,
        revocation: CancellationToken,
        guard_dropped: CancellationToken,
    ) -> LeaseGuard {
        let membership = self.clone();
        LeaseGuard::new(epoch, revocation, move || {
            let mut lease_table = membership.lock_lease_table();
            if lease_table.leases.get(&listener).is_some_and(|fenced_lease| fenced_lease.fence.epoch == epoch) {
                lease_table.leases.remove(&listener);
                lease_table.running_listeners.remove(&listener);
            }
            guard_dropped.cancel();
            membership.notifier.notify_one();
        })
    }

    pub(super) async fn request_lease(&self, listener: &str, is_claim: bool) -> Result<LeaseGuard> {
        let (response_sender, response_receiver) = oneshot::channel();
        self.lock_lease_table().requests.push(LeaseRequest {
            listener: listener.to_owned(),
            is_claim,
            response_sender,
        });
        self.notifier.notify_one();
        response_receiver.await.map_err(|_| create_lease_lost_error())?
    }
}
