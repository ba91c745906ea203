//! Converts SIGTERM and SIGINT to a cancellation token.

use tokio::signal::unix::{Signal, SignalKind, signal};
use tokio_util::sync::CancellationToken;

use crate::diagnostics::{Error, Result};

/// Replaces the default action of the signal for the remaining lifetime of the process.
pub fn register_signal(kind: SignalKind) -> Result<Signal> {
    signal(kind).map_err(|error| Error::new(format!("cannot listen for signals: {error}"), "try again"))
}

/// Returns a token that the first signal cancels. A further SIGINT exits immediately, which loses no rows.
pub fn create_stop_token() -> Result<CancellationToken> {
    let mut terminate = register_signal(SignalKind::terminate())?;
    let mut interrupt = register_signal(SignalKind::interrupt())?;
    let stop = CancellationToken::new();
    let task_token = stop.clone();
    tokio::spawn(async move {
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
        task_token.cancel();
        interrupt.recv().await;
        std::process::exit(1);
    });
    Ok(stop)
}
