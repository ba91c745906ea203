//! Opens the implementation of `Directory` that a location selects.

use std::sync::Arc;

use super::contract::Directory;
use super::local::LocalDirectory;
use super::location::Location;
use super::remote::RemoteDirectory;

/// Performs no I/O. A remote directory connects on first use, and reconnects after a connection error.
pub fn open_directory(location: &Location) -> Arc<dyn Directory> {
    match location {
        Location::Local(path) => Arc::new(LocalDirectory::new(path)),
        Location::Sandboxed { sandbox_root, path } => Arc::new(LocalDirectory::new_sandboxed(sandbox_root, path)),
        Location::Remote(server) => Arc::new(RemoteDirectory::new(server.clone())),
    }
}
