//! The contract of a store that several agents share: leases, cluster-wide status and messages.
//!
//! Invariant: at most one process holds a valid lease on a listener at any time.

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use serde::{Deserialize, Serialize};
use tokio_util::sync::CancellationToken;

use super::listener_state::ListenerState;
use crate::diagnostics::{ActiveError, Result, Status};

/// A message expires unless its writer repeats it within this time.
pub const MESSAGE_LIFETIME: Duration = Duration::from_secs(10);

/// Returns the current status of a running listener.
pub type StatusProvider = Arc<dyn Fn() -> Status + Send + Sync>;

/// The membership of this process among the processes on one shared store.
#[async_trait]
pub trait Cluster: Send + Sync {
    /// Returns `state.agentName`, or its default.
    fn get_agent_name(&self) -> &str;

    /// Returns the state of `listener`, fenced by the lease that this process holds at the time of the call.
    fn get_listener_state(&self, listener: &str) -> ListenerState;

    /// True if the listener's pipeline runs in this process.
    fn is_running(&self, listener: &str) -> bool;

    /// Returns the error that prevents a session, or `None` if there is no such error.
    fn get_session_error(&self) -> Option<ActiveError>;

    /// Maintains a session from now on. Further calls have no effect. A read-only command needs no session.
    fn start_session(&self);

    /// Acquires `listener` after the agent that runs it has stopped it gracefully. Fails if it is already claimed.
    async fn claim_listener(&self, listener: &str) -> Result<LeaseGuard>;

    /// Waits until `listener` is assigned to this agent. Its status is published until the guard is dropped.
    async fn acquire_lease(&self, listener: &str, get_status: StatusProvider) -> Result<LeaseGuard>;

    /// A pause applies to every agent until any agent resumes the listener. The caller must have claimed `listener`.
    async fn set_paused(&self, listener: &str, is_paused: bool) -> Result<()>;

    /// Uses the holder's report for a running listener, and the committed state for any other.
    async fn get_cluster_status(&self) -> Result<ClusterStatus>;

    /// Writes or renews the message `key`, and deletes the expired messages.
    async fn write_raw_message(&self, key: &str, json: String) -> Result<()>;

    /// Returns the unexpired messages whose keys begin with `prefix`.
    async fn read_raw_messages(&self, prefix: &str) -> Result<Vec<String>>;
}

impl dyn Cluster {
    /// Calls `write_raw_message` with `message` as JSON.
    pub async fn write_message(&self, key: &str, message: &impl Serialize) -> Result<()> {
        self.write_raw_message(key, serde_json::to_string(message).expect("messages always serialize")).await
    }

    /// Omits the messages that do not parse as `T`, such as those of another rowcast version.
    pub async fn read_messages<T: for<'a> Deserialize<'a>>(&self, prefix: &str) -> Result<Vec<T>> {
        Ok(self.read_raw_messages(prefix).await?.iter().filter_map(|json| serde_json::from_str(json).ok()).collect())
    }
}

/// Ownership of a listener by this process. Dropping the guard releases the listener.
pub struct LeaseGuard {
    pub epoch: i64,
    /// Cancelled when the listener is claimed or reassigned, or when its lock is lost.
    pub revocation: CancellationToken,
    release: Box<dyn Fn() + Send + Sync>,
}

impl LeaseGuard {
    /// `release` is called once, when the guard is dropped.
    pub fn new(epoch: i64, revocation: CancellationToken, release: impl Fn() + Send + Sync + 'static) -> Self {
        Self { epoch, revocation, release: Box::new(release) }
    }
}

impl Drop for LeaseGuard {
    fn drop(&mut self) {
        (self.release)();
    }
}

/// An agent on the shared store.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct AgentStatus {
    pub name: String,
    pub pid: u32,
    pub version: String,
    /// True if it has sent no heartbeat for `HEARTBEAT_TIMEOUT`, and is about to lose its listeners.
    #[serde(rename = "silent")]
    pub is_unresponsive: bool,
    pub listeners: Vec<String>,
}

/// The agents on a store and the status of their listeners. `agents` is empty for a local store.
#[derive(Default)]
pub struct ClusterStatus {
    pub agents: Vec<AgentStatus>,
    /// Every listener that some agent offers to run.
    pub listeners: Vec<Status>,
}
