//! The file `version` in `stateDir`: the format, the number of durable commits, and the lock on the local state.
//!
//! sled opens a damaged log by keeping the part that it can read, so a database with fewer commits than this file
//! records is rejected. The file is created before any other and is never empty, so its absence indicates data loss.

use std::fs::{self, DirBuilder, File, TryLockError};
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, FileExt, PermissionsExt};
use std::path::Path;

use super::compaction;
use crate::diagnostics::{Error, Result};
use crate::state::{
    FORMAT_VERSION, TEMP_DIRECTORY, convert_io_error, create_corruption_error, create_newer_format_error,
};

/// The name of the version file in `stateDir`.
pub const FILE_NAME: &str = "version";
const COMMIT_COUNT_DIGITS: usize = 20;

/// The contents of the version file. `commit_count` is a lower bound for the commits in the database.
#[derive(Clone, Copy)]
pub struct Version {
    pub format: u32,
    pub commit_count: u64,
}

impl Version {
    /// Fails if the file is missing or invalid, or if its format is newer than `FORMAT_VERSION`.
    pub fn read_file(directory: &Path) -> Result<Self> {
        let path = directory.join(FILE_NAME);
        let bytes = fs::read(&path).map_err(|error| convert_io_error(directory, error))?;
        let text = String::from_utf8_lossy(&bytes);
        let get_field = |index: usize, label| text.lines().nth(index)?.strip_prefix(label);
        let format = get_field(0, "format ").and_then(|digits| digits.parse::<u32>().ok());
        let digits = get_field(1, "commits ").filter(|digits| digits.len() == COMMIT_COUNT_DIGITS);
        match (format, digits.and_then(|digits| digits.parse().ok())) {
            (Some(format), _) if format > FORMAT_VERSION => Err(create_newer_format_error(directory.display(), format)),
            (Some(format), Some(commit_count)) => Ok(Self { format, commit_count }),
            _ => Err(create_corruption_error(format!("{} is truncated or invalid", path.display()))),
        }
    }

    fn format_contents(self) -> String {
        format!("format {}\ncommits {:0width$}\n", self.format, self.commit_count, width = COMMIT_COUNT_DIGITS)
    }
}

/// True when `directory` has an entry that an agent creates.
pub fn has_state_files(directory: &Path) -> bool {
    [compaction::DATABASE_DIRECTORY, TEMP_DIRECTORY, "claims", FILE_NAME]
        .iter()
        .any(|name| is_present(&directory.join(name)))
}

fn is_present(path: &Path) -> bool {
    !matches!(path.try_exists(), Ok(false))
}

/// Fails if `directory` has no version file although it had state. `loss_marker` records a deletion of all of it.
pub fn reject_lost_state(directory: &Path, loss_marker: Option<&Path>) -> Result<()> {
    // In this order, since a concurrent first start creates the version file first.
    let (has_files, path) = (has_state_files(directory), directory.join(FILE_NAME));
    match loss_marker.filter(|marker| marker.exists()) {
        _ if is_present(&path) => Ok(()),
        _ if has_files => Err(create_corruption_error(format!("{} is missing", path.display()))),
        Some(marker) => Err(Error::new(
            format!("the state in {} was removed while an agent was using it", directory.display()),
            format!(
                "restore `stateDir`; to start without it, which can resend or skip rows, delete {}",
                marker.display()
            ),
        )),
        None => Ok(()),
    }
}

/// The open version file. Its lock excludes other processes from the local store until it is dropped.
pub struct VersionFile {
    file: File,
    pub version: Version,
}

impl VersionFile {
    /// Creates the file for a new state. Returns `None` while another process holds the lock.
    pub fn acquire_lock(directory: &Path) -> Result<Option<Self>> {
        let convert_error = |error| convert_io_error(directory, error);
        if !has_state_files(directory) {
            create_file(directory).map_err(convert_error)?;
            crate::runtime::check_failpoint!("local_store.after_version_rename");
        }
        let file = File::options().read(true).write(true).open(directory.join(FILE_NAME)).map_err(convert_error)?;
        match file.try_lock() {
            Ok(()) => Ok(Some(Self { file, version: Version::read_file(directory)? })),
            Err(TryLockError::WouldBlock) => Ok(None),
            Err(TryLockError::Error(error)) => Err(convert_error(error)),
        }
    }

    /// The commit point of a migration. It overwrites part of one sector, which is atomic and allocates nothing.
    pub fn write_current_format(&mut self) -> io::Result<()> {
        self.write_version(Version { format: FORMAT_VERSION, ..self.version })?;
        self.file.set_permissions(fs::Permissions::from_mode(0o600))?;
        self.file.sync_all()
    }

    /// Needs no sync: a count that lags only weakens the check.
    pub fn write_commit_count(&mut self, commit_count: u64) -> io::Result<()> {
        self.write_version(Version { commit_count, ..self.version })
    }

    fn write_version(&mut self, version: Version) -> io::Result<()> {
        self.file.write_all_at(version.format_contents().as_bytes(), 0).map(|()| self.version = version)
    }

    /// True when another process changed the contents, as a restore over a running agent does.
    pub fn is_overwritten(&self) -> bool {
        let mut buffer = [0; 64];
        self.file
            .read_at(&mut buffer, 0)
            .is_ok_and(|length| buffer[..length] != *self.version.format_contents().as_bytes())
    }
}

fn create_file(directory: &Path) -> io::Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(directory)?;
    let mut file = tempfile::NamedTempFile::new_in(directory)?;
    file.write_all(Version { format: FORMAT_VERSION, commit_count: 0 }.format_contents().as_bytes())?;
    file.as_file().sync_all()?;
    crate::runtime::check_failpoint!("local_store.before_version_rename");
    match file.persist_noclobber(directory.join(FILE_NAME)) {
        Err(failure) if failure.error.kind() != io::ErrorKind::AlreadyExists => Err(failure.error),
        _ => File::open(directory)?.sync_all(),
    }
}
