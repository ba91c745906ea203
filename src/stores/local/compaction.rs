//! Replaces the database by a copy of its live entries, which returns disk space and erases deleted values.
//!
//! The copy is written to `sled.new` and verified. Then `sled` becomes `sled.old`, and the copy becomes `sled`. A kill
//! before the second rename is rolled back at the next open; `sled.old` is deleted once `sled` has been opened.

use std::fs::{self, File};
use std::io;
use std::path::Path;

use rustix::io::Errno;

use super::database::Database;
use super::preallocation;
use super::sled_handle::LOG_FILE;

/// The subdirectory of `stateDir` that contains the current database.
pub const DATABASE_DIRECTORY: &str = "sled";
const NEW_DIRECTORY: &str = "sled.new";
const OLD_DIRECTORY: &str = "sled.old";

/// Fails unless the copy fits, counting the blocks that are preallocated for the log.
pub fn check_space(database: &Database) -> io::Result<()> {
    let preallocated_bytes = preallocation::get_preallocated_bytes(database.sled.get_log())?;
    let usable_bytes = database.measure_free_space()?.available_bytes.saturating_add(preallocated_bytes);
    if usable_bytes < database.estimate_copy_bytes() { Err(Errno::NOSPC.into()) } else { Ok(()) }
}

/// Closes `database`. Whatever the result, the caller opens `DATABASE_DIRECTORY` again.
pub fn compact_database(state_directory: &Path, mut database: Database) -> sled::Result<()> {
    let current_path = state_directory.join(DATABASE_DIRECTORY);
    let new_path = state_directory.join(NEW_DIRECTORY);
    database.sync_writes()?;
    preallocation::release_preallocation(&current_path.join(LOG_FILE))?;
    database.write_copy(&new_path)?;
    drop(database);
    Database::open_database(&new_path)?.sync_writes()?;
    crate::runtime::check_failpoint!("compaction.after_copy");
    fs::rename(&current_path, state_directory.join(OLD_DIRECTORY))?;
    crate::runtime::check_failpoint!("compaction.between_renames");
    fs::rename(new_path, current_path)?;
    crate::runtime::check_failpoint!("compaction.after_renames");
    Ok(File::open(state_directory)?.sync_all()?)
}

/// Undoes a compaction that was interrupted.
pub fn roll_back_compaction(state_directory: &Path) -> io::Result<()> {
    let current_path = state_directory.join(DATABASE_DIRECTORY);
    let old_path = state_directory.join(OLD_DIRECTORY);
    if !current_path.try_exists()? && old_path.try_exists()? {
        fs::rename(old_path, current_path)?;
    }
    remove_directory(&state_directory.join(NEW_DIRECTORY))
}

/// Deletes `sled.old`, after syncing `state_directory` so that the renames are durable.
pub fn remove_old_database(state_directory: &Path) -> io::Result<()> {
    File::open(state_directory)?.sync_all()?;
    remove_directory(&state_directory.join(OLD_DIRECTORY))
}

fn remove_directory(path: &Path) -> io::Result<()> {
    match fs::remove_dir_all(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
        result => result,
    }
}
