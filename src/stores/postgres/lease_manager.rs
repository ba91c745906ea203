//! The task that maintains the session of a process, and acquires and releases leases to match the lease requests.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::{Arc, LazyLock};
use std::time::{Duration, Instant};

use tokio::sync::{RwLock, watch};
use tokio_util::sync::CancellationToken;

use super::assignment::{self, ListenerId};
use super::membership::{FencedLease, HEARTBEAT_INTERVAL, LEASE_DURATION, LeaseRequest, Membership};
use super::session::{LockKind, Session};
use super::store::Fence;
use crate::diagnostics::{Component, Result};
use crate::state::{Deadline, Lease, create_listener_locked_error};

/// A command is blocked on each claim, so its lock is polled more often than `HEARTBEAT_INTERVAL`.
const CLAIM_POLL_INTERVAL: Duration = Duration::from_millis(50);
/// Compensates for clocks that run at different rates.
const CLOCK_DRIFT_MARGIN: Duration = Duration::from_millis(100);

static SHUTDOWN: LazyLock<CancellationToken> = LazyLock::new(CancellationToken::new);
/// Each lease manager holds a read lock for as long as it has a session.
static SESSION_LOCK: RwLock<()> = RwLock::const_new(());

/// Call last before exit. Releases the leases that are no longer in use, so that the next holder starts immediately.
pub async fn leave_cluster() {
    SHUTDOWN.cancel();
    _ = tokio::time::timeout(LEASE_DURATION, SESSION_LOCK.write()).await;
}

/// Opens a new session after each failure, until `leave_cluster` is called. A failure rejects the pending claims.
pub async fn run_lease_manager(membership: Arc<Membership>) {
    while !SHUTDOWN.is_cancelled() {
        let Err(error) = run_session(&membership).await else { return };
        membership.pool.close_idle_connections();
        let claims: Vec<LeaseRequest> =
            membership.lock_lease_table().requests.extract_if(.., |request| request.is_claim).collect();
        claims.into_iter().for_each(|request| _ = request.response_sender.send(Err(error.clone())));
        if membership.is_agent {
            membership.monitor.report_error(Component::Store, error);
        }
        tokio::time::sleep(HEARTBEAT_INTERVAL).await;
    }
}

async fn run_session(membership: &Arc<Membership>) -> Result<()> {
    let session = Session::open_session(&membership.pool, membership.is_agent).await?;
    let _session_guard = SESSION_LOCK.read().await;
    let mut manager = LeaseManager {
        membership: membership.clone(),
        session,
        deadline: watch::Sender::new(Deadline::from_duration(Duration::ZERO)),
        listener_ids: HashMap::new(),
        held_locks: BTreeMap::new(),
        claims: BTreeSet::new(),
    };
    while !SHUTDOWN.is_cancelled() {
        let delay = manager.reconcile_leases().await?;
        membership.monitor.clear_error(Component::Store);
        SHUTDOWN.run_until_cancelled(tokio::time::timeout(delay, membership.notifier.notified())).await;
    }
    manager.release_locks(|_, held_lock| !held_lock.is_in_use()).await?;
    // Any remaining lease ends before its lock is released.
    manager.held_locks.clear();
    manager.session.close_session().await
}

/// The run lock of a listener, held by this session.
struct HeldLock {
    epoch: i64,
    /// The time by which the previous holder is guaranteed to have stopped.
    ready_time: Instant,
    lock_released: CancellationToken,
    issued_lease: Option<IssuedLease>,
}

struct IssuedLease {
    is_claim: bool,
    revocation: CancellationToken,
    guard_dropped: CancellationToken,
}

impl HeldLock {
    fn is_in_use(&self) -> bool {
        self.issued_lease.as_ref().is_some_and(|issued_lease| !issued_lease.guard_dropped.is_cancelled())
    }
}

impl Drop for HeldLock {
    fn drop(&mut self) {
        self.lock_released.cancel();
    }
}

/// The field order matters: on drop, the leases end before the connection closes.
struct LeaseManager {
    held_locks: BTreeMap<ListenerId, HeldLock>,
    session: Session,
    membership: Arc<Membership>,
    deadline: watch::Sender<Deadline>,
    listener_ids: HashMap<String, ListenerId>,
    claims: BTreeSet<ListenerId>,
}

impl LeaseManager {
    /// Returns the delay until the next reconciliation.
    async fn reconcile_leases(&mut self) -> Result<Duration> {
        self.register_new_listeners().await?;
        self.reconcile_claims().await?;
        self.release_locks(|_, held_lock| held_lock.issued_lease.is_some() && !held_lock.is_in_use()).await?;

        let deadline = Deadline::from_duration(LEASE_DURATION);
        let snapshot = self.session.send_heartbeat(self.get_requested_ids(false).into_iter().collect()).await?;
        self.deadline.send_replace(deadline);

        let mut assignments =
            assignment::assign_listeners(&self.session.fetch_offers(&snapshot).await?, &snapshot.holders);
        assignments.retain(|_, agent| *agent == self.session.agent_id);
        let assigned_ids: BTreeSet<ListenerId> = assignments.into_keys().chain(self.claims.iter().copied()).collect();
        for (id, held_lock) in &self.held_locks {
            if let Some(issued_lease) = &held_lock.issued_lease
                && !issued_lease.is_claim
                && (!assigned_ids.contains(id) || self.claims.contains(id))
            {
                issued_lease.revocation.cancel();
            }
        }
        self.release_locks(|id, held_lock| held_lock.issued_lease.is_none() && !assigned_ids.contains(&id)).await?;

        let is_free = |id: &ListenerId| !snapshot.holders.contains_key(id) && !self.held_locks.contains_key(id);
        let free_ids: Vec<ListenerId> = assigned_ids.iter().copied().filter(is_free).collect();
        for (id, epoch, is_cleanly_released) in self.session.acquire_listeners(&free_ids).await? {
            crate::runtime::check_failpoint!("postgres_store.after_lease_acquisition");
            let ready_time =
                Instant::now() + if is_cleanly_released { Duration::ZERO } else { LEASE_DURATION + CLOCK_DRIFT_MARGIN };
            self.held_locks.insert(
                id,
                HeldLock { epoch, ready_time, lock_released: CancellationToken::new(), issued_lease: None },
            );
        }
        self.grant_leases();

        let interval = if self.claims.iter().all(|id| self.held_locks.contains_key(id)) {
            HEARTBEAT_INTERVAL
        } else {
            CLAIM_POLL_INTERVAL
        };
        let delays = self
            .held_locks
            .values()
            .filter_map(|held_lock| held_lock.ready_time.checked_duration_since(Instant::now()));
        Ok(delays.fold(interval, Duration::min))
    }

    async fn register_new_listeners(&mut self) -> Result<()> {
        let new_names: Vec<String> = {
            let requests = &mut self.membership.lock_lease_table().requests;
            requests.retain(|request| !request.response_sender.is_closed());
            requests
                .iter()
                .map(|request| &request.listener)
                .filter(|name| !self.listener_ids.contains_key(*name))
                .cloned()
                .collect()
        };
        if !new_names.is_empty() {
            self.listener_ids.extend(self.session.register_listeners(&new_names).await?);
        }
        Ok(())
    }

    /// The listeners that are requested or in use: as claims if `is_claim` is true, otherwise as assignments.
    fn get_requested_ids(&self, is_claim: bool) -> BTreeSet<ListenerId> {
        let lease_table = self.membership.lock_lease_table();
        let pending_requests = lease_table
            .requests
            .iter()
            .filter(|request| request.is_claim == is_claim && !request.response_sender.is_closed());
        let is_used = |held_lock: &HeldLock| {
            held_lock.is_in_use()
                && held_lock.issued_lease.as_ref().is_some_and(|issued_lease| issued_lease.is_claim == is_claim)
        };
        let used_ids = self.held_locks.iter().filter(|(_, held_lock)| is_used(held_lock)).map(|(id, _)| id);
        pending_requests
            .filter_map(|request| self.listener_ids.get(&request.listener))
            .chain(used_ids)
            .copied()
            .collect()
    }

    async fn reconcile_claims(&mut self) -> Result<()> {
        let requested_ids = self.get_requested_ids(true);
        let obsolete_ids: Vec<ListenerId> = self.claims.extract_if(.., |id| !requested_ids.contains(id)).collect();
        self.session.release_locks(LockKind::Claim, &obsolete_ids).await?;
        let new_ids: Vec<ListenerId> = requested_ids.difference(&self.claims).copied().collect();
        self.claims.extend(self.session.try_acquire_locks(LockKind::Claim, &new_ids).await?);
        let is_claimed_elsewhere = |id: &ListenerId| new_ids.contains(id) && !self.claims.contains(id);
        let is_rejected = |request: &mut LeaseRequest| {
            request.is_claim && self.listener_ids.get(&request.listener).is_some_and(is_claimed_elsewhere)
        };
        let rejected_requests: Vec<LeaseRequest> =
            self.membership.lock_lease_table().requests.extract_if(.., is_rejected).collect();
        for LeaseRequest { listener, response_sender, .. } in rejected_requests {
            _ = response_sender.send(Err(create_listener_locked_error(&listener)));
        }
        Ok(())
    }

    async fn release_locks(&mut self, predicate: impl Fn(ListenerId, &HeldLock) -> bool) -> Result<()> {
        let now = Instant::now();
        let released_locks = self.held_locks.extract_if(.., |id, held_lock| predicate(*id, held_lock));
        let released_locks: Vec<(ListenerId, bool)> =
            released_locks.map(|(id, held_lock)| (id, held_lock.ready_time <= now)).collect();
        // If `ready_time` has not passed, an earlier holder may still be active, so the next holder must also wait.
        let ready_ids: Vec<ListenerId> =
            released_locks.iter().filter(|(_, is_ready)| *is_ready).map(|(id, _)| *id).collect();
        self.session.clear_holder(&ready_ids).await?;
        self.session.release_locks(LockKind::Run, &released_locks.iter().map(|(id, _)| *id).collect::<Vec<_>>()).await
    }

    /// Fulfils the requests for listeners whose lock is held and whose `ready_time` has passed.
    fn grant_leases(&mut self) {
        let requests = std::mem::take(&mut self.membership.lock_lease_table().requests);
        let now = Instant::now();
        for request in requests {
            let id = self.listener_ids.get(&request.listener).filter(|id| request.is_claim == self.claims.contains(id));
            let held_lock = id.and_then(|id| self.held_locks.get_mut(id));
            let Some(held_lock) =
                held_lock.filter(|held_lock| held_lock.issued_lease.is_none() && held_lock.ready_time <= now)
            else {
                self.membership.lock_lease_table().requests.push(request);
                continue;
            };
            let LeaseRequest { listener, is_claim, response_sender } = request;
            let revocation = held_lock.lock_released.child_token();
            let guard_dropped = CancellationToken::new();
            held_lock.issued_lease =
                Some(IssuedLease { is_claim, revocation: revocation.clone(), guard_dropped: guard_dropped.clone() });
            let lease = Lease::new(self.deadline.subscribe(), held_lock.lock_released.clone());
            let fenced_lease = FencedLease { fence: Fence::new(self.session.holder_id, held_lock.epoch), lease };
            self.membership.lock_lease_table().leases.insert(listener.clone(), fenced_lease);
            _ = response_sender.send(Ok(self.membership.create_guard(
                listener,
                held_lock.epoch,
                revocation,
                guard_dropped,
            )));
        }
    }
}
