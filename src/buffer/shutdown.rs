//! Delays the exit of the process until the broker clients have closed.

use std::time::Duration;

use tokio::sync::RwLock;

/// Each broker client holds a read lock until it has closed.
pub static OPEN_CLIENTS: RwLock<()> = RwLock::const_new(());

/// Waits up to 3 seconds for senders to leave their groups, so that their partitions are reassigned immediately.
pub async fn wait_for_client_shutdown() {
    _ = tokio::time::timeout(Duration::from_secs(3), OPEN_CLIENTS.write()).await;
}
