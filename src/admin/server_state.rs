//! The state that the admin server's handlers share.

use std::sync::Arc;

use tokio::sync::RwLock;
use tokio_util::sync::CancellationToken;

use super::throughput::ThroughputSampler;
use crate::agent::Supervisor;

/// The state that all request handlers share.
pub(super) struct ServerState {
    pub supervisor: Arc<Supervisor>,
    pub sampler: ThroughputSampler,
    pub stop: CancellationToken,
    /// Each running mutation holds a read lock, so that shutdown can wait for all of them with a write lock.
    pub mutation_lock: RwLock<()>,
}
