//! Runs a listener's pipeline whenever this process holds the listener's lease.

use std::sync::Arc;

use tokio_util::sync::CancellationToken;

use crate::diagnostics::{Result, State};
use crate::pipeline::Listener;
use crate::state::StatusProvider;

/// Runs until `shutdown` is cancelled. Fails if the last commit failed. The local store requires no lease.
pub async fn run_with_lease(listener: Listener, shutdown: CancellationToken) -> Result<()> {
    let Some(cluster) = listener.store.cluster.clone() else { return listener.run_with_restarts(shutdown).await };
    let monitor = &listener.monitor;
    let get_status: StatusProvider = {
        let listener = listener.clone();
        Arc::new(move || listener.get_status())
    };
    loop {
        monitor.lock_status().enter_standby();
        let Some(Ok(lease)) =
            shutdown.run_until_cancelled(cluster.acquire_lease(listener.config.get_name(), get_status.clone())).await
        else {
            return Ok(());
        };
        monitor.log_info(format_args!("runs on this agent now (epoch {})", lease.epoch));
        monitor.lock_status().state = State::Idle;
        let mut pipeline = std::pin::pin!(listener.clone().run_with_restarts(lease.revocation.clone()));
        if shutdown.run_until_cancelled(&mut pipeline).await.is_none() {
            lease.revocation.cancel();
            return pipeline.await;
        }
        monitor.log_info("no longer runs on this agent");
    }
}
