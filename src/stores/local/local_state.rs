//! The files of the local store: opening, migrating, verifying, committing to and compacting them.

use std::fs::{self, DirBuilder};
use std::io;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use super::compaction::{self, DATABASE_DIRECTORY};
use super::database::{CommitParts, Database};
use super::sled_handle;
use super::version::{self, Version, VersionFile};
use crate::diagnostics::{Error, Result, text};
use crate::state::{FORMAT_VERSION, TEMP_DIRECTORY, convert_io_error, create_corruption_error};
use crate::stores::file_identity::FileIdentity;

/// A compaction waits until the state has stopped shrinking for this long.
const COMPACTION_DELAY: Duration = Duration::from_millis(500);
const COMPACTION_RETRY_INTERVAL: Duration = Duration::from_secs(10);
/// The pause after a compaction, as a multiple of its duration.
const COMPACTION_PAUSE_FACTOR: u32 = 10;

/// An atomic write, which can span several listeners.
pub struct Commit {
    pub parts: CommitParts,
    /// The replaced values must not remain in any file.
    pub should_erase_old_values: bool,
}

/// The open files of the local store. Only the store thread uses it.
pub struct LocalState {
    directory: PathBuf,
    loss_marker: Option<PathBuf>,
    /// `None` after an I/O error, since sled accepts no more writes until it is opened again.
    database: Option<Database>,
    version_file: VersionFile,
    version_identity: FileIdentity,
    /// Once set, it is the result of every request.
    fatal_error: Option<Error>,
    is_space_low: bool,
    /// When to compact, and the live bytes at the time when that was scheduled.
    scheduled_compaction: Option<(Instant, u64)>,
    compaction_pause_end: Instant,
}

impl LocalState {
    /// Returns `None` while another process has the state open.
    pub fn open_state(directory: PathBuf, loss_marker: Option<PathBuf>) -> Result<Option<Self>> {
        version::reject_lost_state(&directory, loss_marker.as_deref())?;
        let Some(mut version_file) = VersionFile::acquire_lock(&directory)? else { return Ok(None) };
        let convert_error = |error| convert_io_error(&directory, error);
        clear_temp_directory(&directory.join(TEMP_DIRECTORY));
        let database =
            open_database(&directory, version_file.version).map_err(|error| convert_sled_error(&directory, error))?;
        let previous_format = version_file.version.format;
        crate::runtime::check_failpoint!("local_store.before_format_update");
        // The additions of format 2 are optional when reading, so a migration changes only the version file.
        version_file.write_current_format().map_err(convert_error)?;
        crate::runtime::check_failpoint!("local_store.after_format_update");
        if previous_format < FORMAT_VERSION {
            tracing::info!("migrated the state from format {previous_format} to format {FORMAT_VERSION}");
        }
        DirBuilder::new().recursive(true).mode(0o700).create(directory.join(TEMP_DIRECTORY)).map_err(convert_error)?;
        loss_marker.as_ref().inspect(|marker| _ = fs::remove_file(marker));
        let mut state = Self {
            version_identity: FileIdentity::from_path(directory.join(version::FILE_NAME)).map_err(convert_error)?,
            directory,
            loss_marker,
            database: Some(database),
            version_file,
            fatal_error: None,
            is_space_low: false,
            scheduled_compaction: None,
            compaction_pause_end: Instant::now(),
        };
        state.compact_if_needed();
        Ok(Some(state))
    }

    /// Fails from the moment when a file was deleted, renamed or replaced, or sled became unusable.
    pub fn verify_files(&mut self) -> Result<()> {
        if self.fatal_error.is_none() {
            let database_files = self.database.iter().flat_map(|database| &database.sled.files);
            let result = std::iter::once(&self.version_identity)
                .chain(database_files)
                .try_for_each(FileIdentity::verify_identity);
            let detect_overwrite =
                || self.version_file.is_overwritten().then(|| self.version_identity.build_error("changed"));
            self.fatal_error = result.err().or_else(detect_overwrite);
            // Without the marker, a restart would treat the missing state as a first start, and skip rows.
            if let Some((error, marker)) = self.fatal_error.as_ref().zip(self.loss_marker.as_ref()) {
                _ = fs::write(marker, format!("{}\n", error.message));
            }
        }
        self.fatal_error.clone().map_or(Ok(()), Err)
    }

    /// Runs `operation` on the database, which is opened again first if an I/O error closed it.
    pub fn use_database<T>(&mut self, operation: impl FnOnce(&mut Database) -> sled::Result<T>) -> Result<T> {
        self.fatal_error.clone().map_or(Ok(()), Err)?;
        let mut database = match self.database.take() {
            Some(database) => database,
            None => self.reopen_database()?,
        };
        let value = operation(&mut database).map_err(|error| convert_sled_error(&self.directory, error))?;
        self.database = Some(database);
        Ok(value)
    }

    fn reopen_database(&mut self) -> Result<Database> {
        self.verify_files()?;
        open_database(&self.directory, self.version_file.version).map_err(|error| {
            let is_damaged = !matches!(error, sled::Error::Io(_));
            let error = convert_sled_error(&self.directory, error);
            self.fatal_error = is_damaged.then(|| error.clone());
            error
        })
    }

    /// Applies each commit atomically, and syncs once. Returns one result for each.
    pub fn write_commits(&mut self, commits: &[Commit]) -> Vec<Result<()>> {
        let results = self.try_write_commits(commits).unwrap_or_else(|error| vec![Err(error); commits.len()]);
        if commits.iter().any(|commit| commit.should_erase_old_values) {
            self.compact_if_needed();
        }
        self.schedule_compaction();
        results
    }

    fn try_write_commits(&mut self, commits: &[Commit]) -> Result<Vec<Result<()>>> {
        self.verify_files()?;
        crate::runtime::check_failpoint!("local_store.before_commit");
        let (directory, mut is_closable) = (self.directory.clone(), true);
        let write_result = self.use_database(|database| {
            let mut results = Vec::with_capacity(commits.len());
            for commit in commits {
                let mut batch = database.prepare_batch(&commit.parts)?;
                if commit.should_erase_old_values {
                    batch.require_compaction();
                }
                let reservation = database.reserve_space(&batch);
                if reservation.is_ok() {
                    database.apply_batch(batch).inspect_err(|_| is_closable = database.sled.prepare_close())?;
                }
                results.push(reservation.map_err(|error| convert_io_error(&directory, error)));
            }
            crate::runtime::check_failpoint!("local_store.before_sync");
            database.sync_writes()?;
            Ok((results, database.commit_count, database.measure_free_space()?))
        });
        let (results, commit_count, free_space) = write_result.inspect_err(|error| {
            if !is_closable {
                self.fatal_error = Some(Error::new(&error.message, "correct the cause, and start rowcast again"));
            }
        })?;
        crate::runtime::check_failpoint!("local_store.after_commit");
        // A commit to a file that was deleted meanwhile is not durable.
        self.verify_files()?;
        self.version_file.write_commit_count(commit_count).map_err(|error| convert_io_error(&directory, error))?;
        if !std::mem::replace(&mut self.is_space_low, free_space.is_low()) && self.is_space_low {
            tracing::warn!(
                "the disk of {} is almost full, with {} available. Fix: free some disk space; delivery goes on hold \
                 when the space that is reserved for the state is used up",
                directory.display(),
                text::format_count(free_space.available_bytes, "byte"),
            );
        }
        Ok(results)
    }

    /// Returns when to call `compact_if_needed`, or `None` if no compaction is scheduled.
    pub fn get_compaction_time(&self) -> Option<Instant> {
        self.scheduled_compaction.map(|(time, _)| time)
    }

    fn schedule_compaction(&mut self) {
        let usage = self.database.as_ref().map(|database| database.usage).filter(|usage| usage.should_compact());
        self.scheduled_compaction = usage.map(|usage| match self.scheduled_compaction {
            Some((time, live_bytes)) if usage.live_bytes >= live_bytes - live_bytes / 100 => (time, live_bytes),
            _ => (self.compaction_pause_end.max(Instant::now() + COMPACTION_DELAY), usage.live_bytes),
        });
    }

    /// A compaction that fails changes nothing, and is scheduled again.
    pub fn compact_if_needed(&mut self) {
        self.scheduled_compaction = None;
        if self.verify_files().is_err() {
            return;
        }
        let start_time = Instant::now();
        let is_possible =
            |database: &mut Database| database.usage.should_compact() && compaction::check_space(database).is_ok();
        if let Some(database) = self.database.take_if(is_possible) {
            let result = compaction::compact_database(&self.directory, database);
            let result = result.map_err(|error| convert_sled_error(&self.directory, error));
            if let Err(error) = result.and(self.use_database(|_| Ok(()))) {
                tracing::warn!("the state was not compacted: {error}");
            }
        }
        let mut pause = start_time.elapsed() * COMPACTION_PAUSE_FACTOR;
        if self.database.as_ref().is_some_and(|database| database.usage.should_compact()) {
            pause = pause.max(COMPACTION_RETRY_INTERVAL);
        }
        self.compaction_pause_end = Instant::now() + pause;
        self.schedule_compaction();
    }
}

/// Creates the database only where `version` records no commit.
fn open_database(directory: &Path, version: Version) -> sled::Result<Database> {
    compaction::roll_back_compaction(directory)?;
    let path = directory.join(DATABASE_DIRECTORY);
    if version.commit_count > 0
        && let Some(file) = sled_handle::find_missing_file(&path, version.format > 1)?
    {
        return Err(sled::Error::Unsupported(format!("{} is missing or truncated", file.display())));
    }
    let database = Database::open_database(&path)?;
    if database.commit_count < version.commit_count {
        let (actual, expected) = (database.commit_count, version.commit_count);
        return Err(sled::Error::Unsupported(format!("the database holds {actual} of {expected} commits")));
    }
    compaction::remove_old_database(directory)?;
    Ok(database)
}

/// Keeps the directory itself, which a full disk might not allow to be created again.
fn clear_temp_directory(path: &Path) {
    for entry in fs::read_dir(path).into_iter().flatten().flatten() {
        _ = fs::remove_file(entry.path()).or_else(|_| fs::remove_dir_all(entry.path()));
    }
}

fn convert_sled_error(directory: &Path, error: sled::Error) -> Error {
    match error {
        sled::Error::Io(error) if error.kind() != io::ErrorKind::UnexpectedEof => convert_io_error(directory, error),
        sled::Error::Unsupported(detail) => create_corruption_error(format!("{}: {detail}", directory.display())),
        other_error => create_corruption_error(format!("{}: {other_error}", directory.display())),
    }
}
