//! Moves the state of all listeners between `stateDir` and PostgreSQL.
//!
//! Invariant: the copy becomes visible atomically, and the original is deactivated only afterwards, so running an
//! interrupted move again completes it.

use std::fs::{self, File};
use std::io;
use std::path::Path;
use std::sync::Arc;

use sqlx::PgConnection;
use xxhash_rust::xxh3::Xxh3;

use super::local::LocalStore;
use super::postgres::{
    PostgresPool, PostgresStore, SharedStoreSettings, Statement, StoreIdentity, build_commit_statement,
};
use super::state_directory::{self, SharedStoreMarker, create_directory_in_use_error};
use crate::diagnostics::{Error, Result};
use crate::state::{self, KeyRange, StateStore, TEMP_DIRECTORY, WriteBatch, run_as_owner};

const LOCAL_FILES: [&str; 2] = ["sled", "version"];

/// The size of a completed move. `listener_count` excludes the router's namespace.
#[derive(Default)]
pub struct TransferSummary {
    pub listener_count: u64,
    pub entry_count: u64,
}

/// The shared store, locked against every other agent and command.
struct ExclusiveStore {
    store: PostgresStore,
    connection: PgConnection,
    identity: StoreIdentity,
}

impl ExclusiveStore {
    async fn acquire_lock(settings: &SharedStoreSettings, directory: &Path) -> Result<Self> {
        let pool = PostgresPool::new(settings, directory, true);
        let (mut connection, identity) = pool.open_connection().await?;
        let lock = sqlx::query("SELECT pg_try_advisory_lock('store'::regclass::oid::integer, 0)");
        if pool.fetch_rows_on::<(bool,)>(&mut connection, lock).await? != [(true,)] {
            return Err(Error::new(format!("{} is in use", pool.get_description()), "stop every agent that shares it"));
        }
        Ok(Self {
            store: PostgresStore { directory_lock: None, pool, fence_provider: Box::new(|_| None) },
            connection,
            identity,
        })
    }

    async fn execute_statement(&mut self, statement: Statement) -> Result<()> {
        self.store.pool.execute_statement_on(&mut self.connection, statement).await
    }

    fn write_marker(&self, directory: &Path) -> Result<()> {
        let database_address = self.store.pool.settings.database_address.clone();
        state_directory::write_marker(directory, &SharedStoreMarker { id: self.identity.id.clone(), database_address })
    }
}

/// Several agents' states may be moved into one store, as long as no listener is in two of them.
/// `prepare` runs on the local store before it is copied and archived.
pub async fn move_to_postgres(
    settings: &SharedStoreSettings,
    directory: &Path,
    prepare: impl AsyncFnOnce(&dyn StateStore) -> Result<()>,
) -> Result<TransferSummary> {
    if !state_directory::has_local_state(directory)? {
        let message = format!("there is no state in {} to move", directory.display());
        return Err(Error::new(message, "start the agent: it keeps its state in PostgreSQL"));
    }
    let local_store = open_local_store(directory)?;
    prepare(&local_store).await?;
    let mut exclusive_store = ExclusiveStore::acquire_lock(settings, directory).await?;
    let is_stale = exclusive_store.identity.destination_agent.is_some();
    exclusive_store.execute_statement(sqlx::query("BEGIN")).await?;
    if is_stale {
        exclusive_store
            .execute_statement(sqlx::query("WITH deleted AS (DELETE FROM entries) UPDATE store SET moved_to = NULL"))
            .await?;
    }
    let existing_names = if is_stale { Vec::new() } else { exclusive_store.store.list_listeners().await? };
    let mut summary = TransferSummary::default();
    for name in local_store.list_listeners().await? {
        if !existing_names.contains(&name) {
            exclusive_store
                .execute_statement(sqlx::query("DELETE FROM leases WHERE listener = $1").bind(&name))
                .await?;
            summary.entry_count += copy_entries(&local_store, &name, async |page| {
                exclusive_store.execute_statement(build_commit_statement(&name, None, &page)).await
            })
            .await?;
        } else if compute_digest(&local_store, &name).await? != compute_digest(&exclusive_store.store, &name).await? {
            return Err(Error::new(
                format!(
                    "{} already has a different \"{name}\", so nothing was moved",
                    exclusive_store.store.pool.get_description()
                ),
                format!(
                    "set `state.schema` to an unused one; or, to keep that state, move {} away",
                    directory.display()
                ),
            ));
        }
        summary.listener_count += u64::from(name != state::ROUTER_NAMESPACE);
    }
    crate::runtime::check_failpoint!("state_move.before_postgres_commit");
    exclusive_store.execute_statement(sqlx::query("COMMIT")).await?;
    exclusive_store.write_marker(directory)?;
    drop(local_store);
    run_as_owner(directory, || archive_local_state(directory))?;
    Ok(summary)
}

/// Fails if `directory` has local state, or if the shared store is in use or was moved to another agent.
pub async fn move_to_local(settings: &SharedStoreSettings, directory: &Path) -> Result<TransferSummary> {
    if state_directory::has_local_state(directory)? {
        let message = format!("{} already has local state", directory.display());
        return Err(Error::new(message, "to use it, remove the `state` block; to replace it, move the directory away"));
    }
    let mut exclusive_store = ExclusiveStore::acquire_lock(settings, directory).await?;
    if let Some(agent) =
        exclusive_store.identity.destination_agent.as_ref().filter(|agent| **agent != settings.agent_name)
    {
        let message = format!("{} was already moved to {agent}", exclusive_store.store.pool.get_description());
        return Err(Error::new(message, "copy that agent's `stateDir` instead"));
    }
    let _lock = state_directory::lock_directory(directory)?.ok_or_else(|| create_directory_in_use_error(directory))?;
    let staging_directory = directory.join(TEMP_DIRECTORY).join("incoming");
    let local_store = open_local_store(&staging_directory)?;
    let mut summary = TransferSummary::default();
    for name in exclusive_store.store.list_listeners().await? {
        summary.entry_count += copy_entries(&exclusive_store.store, &name, async |page| {
            local_store.commit_writes(&name, Arc::new(page)).await
        })
        .await?;
        summary.listener_count += u64::from(name != state::ROUTER_NAMESPACE);
    }
    drop(local_store);
    // While the marker exists, the files in `directory` are not treated as local state.
    exclusive_store.write_marker(directory)?;
    exclusive_store.execute_statement(sqlx::query("UPDATE store SET moved_to = $1").bind(&settings.agent_name)).await?;
    crate::runtime::check_failpoint!("state_move.after_destination_update");
    run_as_owner(directory, || {
        archive_local_state(directory)?;
        for name in LOCAL_FILES {
            fs::rename(staging_directory.join(name), directory.join(name))?;
            crate::runtime::check_failpoint!("state_move.after_staging_rename");
        }
        File::open(directory)?.sync_all()?;
        fs::remove_file(state_directory::get_marker_path(directory))?;
        crate::runtime::check_failpoint!("state_move.after_marker_removal");
        File::open(directory)?.sync_all()
    })?;
    Ok(summary)
}

fn open_local_store(directory: &Path) -> Result<LocalStore> {
    LocalStore::open_store(directory, None)?.ok_or_else(|| create_directory_in_use_error(directory))
}

/// Moves the local state to a timestamped subdirectory that is never read.
fn archive_local_state(directory: &Path) -> io::Result<()> {
    let archive_directory = directory.join(chrono::Utc::now().format("moved-%Y%m%dT%H%M%S%.3f").to_string());
    for name in LOCAL_FILES.iter().filter(|name| directory.join(name).exists()) {
        fs::create_dir_all(&archive_directory)?;
        fs::rename(directory.join(name), archive_directory.join(name))?;
        crate::runtime::check_failpoint!("state_move.after_archive_rename");
    }
    Ok(())
}

/// Passes the entries of `listener` to `write` one page at a time, and returns their count.
async fn copy_entries(
    source: &dyn StateStore,
    listener: &str,
    mut write: impl AsyncFnMut(WriteBatch) -> Result<()>,
) -> Result<u64> {
    let (mut range, mut entry_count) = (KeyRange::new_unbounded(), 0);
    while let Some(page) = source.scan_next_page(listener, &mut range, 256).await? {
        entry_count += page.len() as u64;
        let mut writes = WriteBatch::default();
        page.into_iter().for_each(|(key, value)| writes.put_value(key, value));
        write(writes).await?;
    }
    Ok(entry_count)
}

async fn compute_digest(store: &dyn StateStore, listener: &str) -> Result<u128> {
    let mut hasher = Xxh3::new();
    let hash_page = async |page: WriteBatch| {
        hasher.update(&postcard::to_vec(&page).expect("a write batch always serializes"));
        Ok(())
    };
    copy_entries(store, listener, hash_page).await?;
    Ok(hasher.digest128())
}
