//! Stops the agent when its state is lost.

use std::time::Duration;

use tokio_util::sync::CancellationToken;

use super::exit_status::ExitStatus;
use crate::diagnostics::Result;
use crate::state::Store;

/// After a fatal error a shared store still accepts commits, and the local one would be retried for `stopTimeout`.
const FATAL_STOP_TIMEOUT: Duration = Duration::from_secs(2);

/// Awaits `run_listeners`, which ends after `stop`. If the state is lost, cancels `stop` and fails.
pub async fn run_with_state_guard(
    store: &Store,
    stop: &CancellationToken,
    run_listeners: impl Future<Output = ExitStatus>,
) -> Result<ExitStatus> {
    let mut run_listeners = std::pin::pin!(run_listeners);
    let result = tokio::select! {
        exit_status = &mut run_listeners => store.verify_files().await.map(|()| exit_status),
        error = store.wait_for_fatal_error() => {
            stop.cancel();
            _ = tokio::time::timeout(FATAL_STOP_TIMEOUT, run_listeners).await;
            Err(error)
        }
    };
    result.inspect_err(|error| tracing::error!("{error}"))
}
