//! Opens the backend that the settings select.

use std::path::Path;
use std::sync::Arc;

use super::file_identity::FileIdentity;
use super::local::LocalStore;
use super::postgres::{DirectoryLock, Membership, PostgresCluster, PostgresPool, PostgresStore, SharedStoreSettings};
use super::settings::StoreSettings;
use super::state_directory;
use crate::diagnostics::Result;
use crate::state::{self, Store};

/// Returns `None` while another process has locked the state directory.
pub fn open_store(settings: &StoreSettings) -> Result<Option<Store>> {
    state_directory::reject_store_switch(&settings.directory, settings.shared_store.is_some())?;
    let Some(shared_settings) = settings.shared_store.clone().transpose()? else {
        let local_store = LocalStore::open_store(&settings.directory, settings.loss_marker.as_deref())?;
        return Ok(local_store.map(|local_store| Store::new(Arc::new(local_store), None, &settings.directory)));
    };
    let Some(lock) = state_directory::lock_directory(&settings.directory)? else { return Ok(None) };
    let identity = FileIdentity::from_path(settings.directory.clone())
        .map_err(|error| state::convert_io_error(&settings.directory, error))?;
    Ok(Some(create_shared_store(&shared_settings, &settings.directory, Some(Arc::new((lock, identity))))))
}

/// Opens the shared store without locking the state directory, which a running agent may have locked.
pub fn open_store_for_command(shared_settings: &SharedStoreSettings, settings: &StoreSettings) -> Result<Store> {
    state_directory::reject_store_switch(&settings.directory, true)?;
    Ok(create_shared_store(shared_settings, &settings.directory, None))
}

/// Only an agent has a `directory_lock`.
fn create_shared_store(
    settings: &SharedStoreSettings,
    directory: &Path,
    directory_lock: Option<DirectoryLock>,
) -> Store {
    let pool = PostgresPool::new(settings, directory, false);
    let membership = Membership::new(pool.clone(), directory_lock.is_some());
    let cluster = Arc::new(PostgresCluster::new(membership.clone()));
    let fence_provider = Box::new(move |listener: &str| Some(membership.get_fenced_lease(listener)?.fence));
    Store::new(Arc::new(PostgresStore { pool, fence_provider, directory_lock }), Some(cluster), directory)
}

/// Creates the temporary directory, which may not exist yet when a command uses a shared store.
pub fn prepare_temp_directory(store: &Store) -> Result<()> {
    if store.cluster.is_some() { state_directory::create_temp_directory(store.get_directory()) } else { Ok(()) }
}
