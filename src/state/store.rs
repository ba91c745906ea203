//! The handle through which a process reaches the state of all listeners.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use super::backend::StateStore;
use super::cluster::Cluster;
use super::lease::Lease;
use super::listener_state::ListenerState;
use crate::diagnostics::{Error, Result};

const VERIFY_INTERVAL: Duration = Duration::from_secs(1);

/// A cloneable handle to the state of all listeners.
#[derive(Clone)]
pub struct Store {
    pub backend: Arc<dyn StateStore>,
    /// Present if the state is shared. A `ListenerState` can then be written only under a lease from this cluster.
    pub cluster: Option<Arc<dyn Cluster>>,
    directory: Arc<Path>,
}

impl Store {
    /// `directory` is `stateDir`.
    pub fn new(backend: Arc<dyn StateStore>, cluster: Option<Arc<dyn Cluster>>, directory: &Path) -> Self {
        Self { backend, cluster, directory: directory.into() }
    }

    /// The result is bound to the lease that this process holds at the time of the call, so a task that outlives its
    /// lease cannot write under the next one.
    pub fn get_listener_state(&self, listener: &str) -> ListenerState {
        match &self.cluster {
            Some(cluster) => cluster.get_listener_state(listener),
            None => ListenerState::new(self.backend.clone(), listener, Lease::default()),
        }
    }

    /// Fails once `stateDir` or a file of the state was deleted, renamed or replaced.
    pub async fn verify_files(&self) -> Result<()> {
        self.backend.verify_files().await
    }

    /// Returns the first error of `verify_files`, after which the agent must stop.
    pub async fn wait_for_fatal_error(&self) -> Error {
        loop {
            tokio::time::sleep(VERIFY_INTERVAL).await;
            if let Err(error) = self.verify_files().await {
                return error;
            }
        }
    }

    /// Returns `stateDir`, which a shared store also uses for local files.
    pub fn get_directory(&self) -> &Path {
        &self.directory
    }

    /// Returns a private directory for temporary files. It is on disk, and is emptied at each start.
    pub fn get_temp_directory(&self) -> PathBuf {
        self.directory.join(TEMP_DIRECTORY)
    }
}

/// The subdirectory of `stateDir` for temporary files.
pub const TEMP_DIRECTORY: &str = "tmp";
