//! The contents of `stateDir` for a shared store: temporary files, a lock, and the marker file `shared`, whose two
//! lines are the store's id and address. With the marker, no configuration change can silently reset the listeners.

use std::fs::{self, DirBuilder, File, TryLockError};
use std::io::{ErrorKind, Write};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use super::local::Version;
use crate::diagnostics::{Error, Result};
use crate::state::{self, TEMP_DIRECTORY, run_as_owner};

const MARKER_FILE_NAME: &str = "shared";

/// Identifies the shared store that this `stateDir` has been used with.
pub struct SharedStoreMarker {
    pub id: String,
    pub database_address: String,
}

/// Returns the path of the marker in the state directory `directory`, whether or not it exists.
pub fn get_marker_path(directory: &Path) -> PathBuf {
    directory.join(MARKER_FILE_NAME)
}

/// Returns `None` if there is no marker. An unreadable marker is an error, since ignoring it could reset the state.
pub fn read_marker(directory: &Path) -> Result<Option<SharedStoreMarker>> {
    let path = get_marker_path(directory);
    let text = match fs::read_to_string(&path) {
        Ok(text) => text,
        Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) => return Ok(None),
        // Without access to `directory`, an agent cannot start, and a command is equivalent to one on another host.
        Err(error) if error.kind() == ErrorKind::PermissionDenied && !path.exists() => return Ok(None),
        Err(error) => {
            let fix =
                "make the file readable by this user, or restore it from a backup; it identifies the shared store";
            return Err(Error::new(format!("cannot read {}: {error}", path.display()), fix));
        }
    };
    let (id, database_address) = text.split_once('\n').unwrap_or_default();
    Ok(Some(SharedStoreMarker { id: id.to_owned(), database_address: database_address.trim().to_owned() }))
}

/// Replaces the marker atomically and durably.
pub fn write_marker(directory: &Path, marker: &SharedStoreMarker) -> Result<()> {
    run_as_owner(directory, || {
        let temp_path = directory.join("shared.new");
        let mut file = File::create(&temp_path)?;
        writeln!(file, "{}\n{}", marker.id, marker.database_address)?;
        file.sync_all()?;
        crate::runtime::check_failpoint!("shared_marker.before_rename");
        fs::rename(temp_path, get_marker_path(directory))?;
        crate::runtime::check_failpoint!("shared_marker.after_rename");
        File::open(directory)?.sync_all()
    })
}

/// True if `directory` contains local commits that have not been moved to a shared store.
pub fn has_local_state(directory: &Path) -> Result<bool> {
    Ok(read_marker(directory)?.is_none()
        && directory.join("version").exists()
        && Version::read_file(directory)?.commit_count > 0)
}

/// Rejects a configuration that would ignore the state that is in use. `is_shared` is true if it has a `state` block.
pub fn reject_store_switch(directory: &Path, is_shared: bool) -> Result<()> {
    match read_marker(directory)? {
        Some(marker) if !is_shared => Err(Error::new(
            format!("the state is in {}, but the configuration has no `state` block", marker.database_address),
            "restore the `state` block; to use the local store, run `rowcast state move local` first",
        )),
        None if is_shared && has_local_state(directory)? => Err(Error::new(
            format!("the state is in {}, but the configuration has a `state` block", directory.display()),
            "stop the agent and run `rowcast state move postgres`, or remove the block",
        )),
        _ => Ok(()),
    }
}

/// Creates the temporary directory in `directory` with mode 0700, unless it exists.
pub fn create_temp_directory(directory: &Path) -> Result<()> {
    run_as_owner(directory, || DirBuilder::new().recursive(true).mode(0o700).create(directory.join(TEMP_DIRECTORY)))
}

/// Locks `directory` for one agent, and deletes its temporary files. Returns `None` if another process has the lock.
pub fn lock_directory(directory: &Path) -> Result<Option<File>> {
    create_temp_directory(directory)?;
    let directory_file = File::open(directory).map_err(|error| state::convert_io_error(directory, error))?;
    match directory_file.try_lock() {
        Ok(()) => _ = fs::remove_dir_all(directory.join(TEMP_DIRECTORY)),
        Err(TryLockError::WouldBlock) => return Ok(None),
        Err(TryLockError::Error(error)) => return Err(state::convert_io_error(directory, error)),
    }
    create_temp_directory(directory).map(|()| Some(directory_file))
}

/// Returns the error for a state `directory` that another process has locked.
pub fn create_directory_in_use_error(directory: &Path) -> Error {
    Error::new(format!("another rowcast process is using {}", directory.display()), "wait for it to end, or stop it")
}
