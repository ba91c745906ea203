//! A directory on the local file system.
//!
//! Invariant: no symbolic link inside the directory is followed, since other users can write there.

use std::collections::BTreeSet;
use std::fs::{self, File, Metadata};
use std::io::{self, BufWriter, ErrorKind, Read};
use std::os::fd::OwnedFd;
use std::os::unix::fs::{MetadataExt, fchown};
use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::time::UNIX_EPOCH;

use rustix::fs::{Access, AtFlags, Mode, OFlags, RenameFlags};
use rustix::io::Errno;
use xxhash_rust::xxh3::xxh3_64;

use super::contract::{Directory, Entry, EntryKind, FileMetadata, RemoveOutcome, WriterStatus};
use super::lease;
use super::path::{join_path, normalize_path, split_path};
use crate::diagnostics::{Error, Result};
use crate::runtime::lock_mutex;

/// A `Directory` that resolves paths one component at a time, with `O_NOFOLLOW`.
pub struct LocalDirectory {
    root: PathBuf,
    /// If set, every path must be inside this directory, and must not traverse a symbolic link below it.
    sandbox_root: Option<PathBuf>,
    /// The directories whose entries have changed since the last `sync_entries`.
    unsynced_directories: Mutex<BTreeSet<String>>,
}

/// A file name and the descriptor of its parent directory.
struct ResolvedPath<'a> {
    directory: OwnedFd,
    name: &'a str,
}

impl ResolvedPath<'_> {
    /// Uses `O_NONBLOCK`, since the file may have been replaced with a FIFO.
    fn open_file(&self, flags: OFlags) -> io::Result<File> {
        let flags = flags | OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::CLOEXEC;
        Ok(rustix::fs::openat(&self.directory, self.name, flags, Mode::from(0o666))?.into())
    }

    fn unlink_file(&self) -> io::Result<()> {
        rustix::fs::unlinkat(&self.directory, self.name, AtFlags::empty())?;
        crate::runtime::check_failpoint!("local_directory.after_delete");
        Ok(())
    }

    fn rename_file(&self, destination: &ResolvedPath, should_replace: bool) -> io::Result<()> {
        let rename_without_flags =
            || rustix::fs::renameat(&self.directory, self.name, &destination.directory, destination.name);
        if should_replace {
            return Ok(rename_without_flags()?);
        }
        Ok(match rustix::fs::renameat_with(
            &self.directory,
            self.name,
            &destination.directory,
            destination.name,
            RenameFlags::NOREPLACE,
        ) {
            // Network file systems do not support `RENAME_NOREPLACE`.
            Err(Errno::INVAL | Errno::NOSYS) if destination.open_file(OFlags::PATH).is_ok() => Err(Errno::EXIST),
            Err(Errno::INVAL | Errno::NOSYS) => rename_without_flags(),
            outcome => outcome,
        }?)
    }
}

impl From<&Metadata> for FileMetadata {
    fn from(metadata: &Metadata) -> Self {
        let to_nanoseconds =
            |seconds: i64, fraction: i64| seconds.saturating_mul(1_000_000_000).saturating_add(fraction);
        // Inode numbers are reused immediately, but not with the same birth time.
        let birth_time =
            metadata.created().ok().and_then(|time| time.duration_since(UNIX_EPOCH).ok()).unwrap_or_default();
        Self {
            size: metadata.len(),
            modified_at: to_nanoseconds(metadata.mtime(), metadata.mtime_nsec()),
            changed_at: to_nanoseconds(metadata.ctime(), metadata.ctime_nsec()),
            file_id: metadata.ino() ^ birth_time.as_nanos() as u64,
        }
    }
}

impl LocalDirectory {
    /// Performs no I/O, so `root` need not exist.
    pub fn new(root: impl Into<PathBuf>) -> Self {
        Self { root: root.into(), sandbox_root: None, unsynced_directories: Mutex::default() }
    }

    /// Like `new`, but access to a path outside `sandbox_root` fails.
    pub fn new_sandboxed(sandbox_root: &Path, root: &Path) -> Self {
        Self { sandbox_root: Some(sandbox_root.to_owned()), ..Self::new(root) }
    }

    fn open_directory(&self, directory: &str, should_create: bool) -> io::Result<OwnedFd> {
        // A path outside `root` comes from the configuration, so its symbolic links are trusted.
        let is_outside_root = directory.starts_with('/') || directory.split('/').any(|component| component == "..");
        let (base_path, relative_path) = match &self.sandbox_root {
            Some(sandbox_root) => match normalize_path(&self.root.join(directory)).strip_prefix(sandbox_root) {
                Ok(relative_path) => (sandbox_root.clone(), relative_path.to_owned()),
                Err(_) => return Err(io::Error::other(format!("the path is outside {}", sandbox_root.display()))),
            },
            None if is_outside_root => (self.root.join(directory), PathBuf::new()),
            None => (self.root.clone(), directory.into()),
        };
        if should_create {
            fs::create_dir_all(&base_path)?;
        }
        let flags = OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC;
        let mut descriptor = rustix::fs::open(&base_path, flags, Mode::empty())?;
        for component in &relative_path {
            if should_create && let Err(error) = rustix::fs::mkdirat(&descriptor, component, Mode::from(0o777)) {
                (error == Errno::EXIST).then_some(()).ok_or(error)?;
            }
            descriptor = rustix::fs::openat(&descriptor, component, flags | OFlags::NOFOLLOW, Mode::empty())?;
        }
        Ok(descriptor)
    }

    fn resolve_path<'a>(&self, path: &'a str) -> io::Result<ResolvedPath<'a>> {
        let (directory, name) = split_path(path);
        Ok(ResolvedPath { directory: self.open_directory(directory, false)?, name })
    }

    fn resolve_path_for_write<'a>(&self, path: &'a str) -> io::Result<ResolvedPath<'a>> {
        let resolved_path = self.resolve_path(path)?;
        lock_mutex(&self.unsynced_directories).insert(split_path(path).0.to_owned());
        Ok(resolved_path)
    }

    /// Returns `None` unless `path` is a regular file.
    fn open_regular_file(&self, path: &str, flags: OFlags) -> Result<Option<(File, FileMetadata)>> {
        let open_result = self.resolve_path(path).and_then(|resolved_path| resolved_path.open_file(flags));
        match open_result.and_then(|file| Ok((file.metadata()?, file))) {
            Ok((metadata, file)) => Ok(metadata.is_file().then(|| (file, FileMetadata::from(&metadata)))),
            Err(error) if is_not_found(&error) => Ok(None),
            Err(error) => Err(self.convert_error("read", path, &error)),
        }
    }

    fn write_file(&self, path: &str, content: &mut dyn Read, mode: OFlags) -> Result<()> {
        let write_result = self.resolve_path_for_write(path).and_then(|resolved_path| {
            let mut file =
                BufWriter::with_capacity(256 << 10, resolved_path.open_file(OFlags::WRONLY | OFlags::CREATE | mode)?);
            io::copy(content, &mut file)?;
            file.into_inner()?.sync_data()?;
            crate::runtime::check_failpoint!("local_directory.after_write");
            Ok(())
        });
        write_result.map_err(|error| self.convert_error("write", path, &error))
    }

    /// Across mounts, deletes the original only after a complete copy is durable at `destination_path`, and only if
    /// `is_intact` still returns true.
    fn move_file(
        &self,
        source_path: &str,
        destination_path: &str,
        should_replace: bool,
        is_intact: &dyn Fn() -> bool,
    ) -> io::Result<RemoveOutcome> {
        let source = self.resolve_path_for_write(source_path)?;
        let target = self.resolve_path_for_write(destination_path)?;
        let rename_result = source.rename_file(&target, should_replace);
        crate::runtime::check_failpoint!("local_directory.after_rename");
        let move_result = match rename_result {
            // A writer may have opened the file immediately before the rename.
            Ok(()) if !is_intact() && target.rename_file(&source, false).is_ok() => Ok(RemoveOutcome::Changed),
            Ok(()) => Ok(RemoveOutcome::Removed),
            Err(error) if error.kind() == ErrorKind::CrossesDevices => {
                // The name is deterministic, so that a retry replaces the partial copy left by a crash.
                let name =
                    format!(".rowcast-{:016x}", xxh3_64(self.root.join(source_path).as_os_str().as_encoded_bytes()));
                let temporary_path = ResolvedPath { directory: target.directory.try_clone()?, name: &name };
                let move_result = move_across_mounts(&source, &temporary_path, &target, should_replace, is_intact);
                _ = temporary_path.unlink_file();
                move_result
            }
            Err(error) => Err(error),
        };
        move_result.or_else(|error| {
            if error.kind() == ErrorKind::AlreadyExists { Ok(RemoveOutcome::DestinationExists) } else { Err(error) }
        })
    }

    fn convert_move_error(&self, source_path: &str, destination_path: &str, error: &io::Error) -> Error {
        self.convert_error(&format!("move {} to", self.root.join(source_path).display()), destination_path, error)
    }

    fn convert_error(&self, action: &str, path: &str, error: &io::Error) -> Error {
        let message = format!("cannot {action} {}: {error}", join_path(&self.root.to_string_lossy(), path));
        match error.kind() {
            ErrorKind::PermissionDenied => {
                Error::new(message, format!("give rowcast's user (uid {}) access", rustix::process::geteuid().as_raw()))
            }
            ErrorKind::ReadOnlyFilesystem => {
                Error::new(message, "use a writable directory; under systemd, add it to `ReadWritePaths`")
            }
            ErrorKind::StorageFull | ErrorKind::QuotaExceeded => {
                Error::new_transient(message, "free space on that disk")
            }
            ErrorKind::NotFound | ErrorKind::NotADirectory | ErrorKind::AlreadyExists | ErrorKind::IsADirectory => {
                Error::new(message, "correct the path; each parent must be a directory, not a file or a symbolic link")
            }
            _ => Error::new(message, "check the path, the disk and its mount"),
        }
    }
}

fn move_across_mounts(
    source: &ResolvedPath,
    temporary_path: &ResolvedPath,
    target: &ResolvedPath,
    should_replace: bool,
    is_intact: &dyn Fn() -> bool,
) -> io::Result<RemoveOutcome> {
    if !should_replace && target.open_file(OFlags::PATH).is_ok() {
        return Ok(RemoveOutcome::DestinationExists);
    }
    _ = temporary_path.unlink_file();
    let mut source_file = source.open_file(OFlags::RDONLY)?;
    let mut copied_file = temporary_path.open_file(OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL)?;
    let metadata = source_file.metadata()?;
    // Some network shares support neither permissions nor timestamps, and only the content is required.
    _ = rustix::fs::fchmod(&copied_file, Mode::from(metadata.mode() & 0o666 | 0o400));
    io::copy(&mut source_file, &mut copied_file)?;
    _ = copied_file.set_modified(metadata.modified()?);
    copied_file.sync_all()?;
    crate::runtime::check_failpoint!("local_directory.after_copy");
    temporary_path.rename_file(target, should_replace)?;
    sync_directory(&target.directory)?;
    crate::runtime::check_failpoint!("local_directory.after_copy_rename");
    let is_same_file = |current_metadata: Metadata| current_metadata.ino() == metadata.ino();
    let remove_result = match is_intact() && source.open_file(OFlags::PATH)?.metadata().is_ok_and(is_same_file) {
        true => source.unlink_file().map(|()| RemoveOutcome::Removed),
        false => Ok(RemoveOutcome::Changed),
    };
    if !should_replace && !matches!(remove_result, Ok(RemoveOutcome::Removed)) {
        target.unlink_file()?;
    }
    remove_result
}

/// Ignores the errors of a write-only directory, and of file systems that cannot sync a directory.
fn sync_directory(directory: &OwnedFd) -> io::Result<()> {
    match rustix::fs::openat(directory, ".", OFlags::RDONLY | OFlags::CLOEXEC, Mode::empty())
        .and_then(rustix::fs::fsync)
    {
        Ok(()) | Err(Errno::ACCESS | Errno::INVAL | Errno::NOTSUP) => Ok(()),
        Err(error) => Err(error.into()),
    }
}

/// Fails unless this process can write to `directory` or, if that does not exist, to its nearest existing ancestor.
pub fn check_write_access(directory: &Path) -> Result<()> {
    let existing_ancestor = directory.ancestors().find(|path| path.exists()).unwrap_or(directory);
    let access = rustix::fs::access(existing_ancestor.join("."), Access::WRITE_OK | Access::EXEC_OK);
    access.map_err(|error| {
        let message = format!("cannot write to {}: {}", existing_ancestor.display(), io::Error::from(error));
        Error::new(message, "make it a directory that rowcast's user can write to")
    })
}

fn is_not_found(error: &io::Error) -> bool {
    matches!(Errno::from_io_error(error), Some(Errno::NOENT | Errno::NOTDIR | Errno::LOOP))
}

impl Directory for LocalDirectory {
    fn list_entries(&self, directory: &str, is_selected: &dyn Fn(&str) -> bool) -> Result<Option<Vec<Entry>>> {
        let convert_error = |error: io::Error| self.convert_error("list", directory, &error);
        let sandbox_result =
            if self.sandbox_root.is_some() { self.open_directory(directory, false).map(drop) } else { Ok(()) };
        let items = match sandbox_result.and_then(|()| fs::read_dir(self.root.join(directory))) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
            items => items.map_err(convert_error)?,
        };
        let mut entries = Vec::new();
        for item in items {
            let item = item.map_err(convert_error)?;
            let raw_name = item.file_name();
            let name = raw_name.to_string_lossy();
            if !is_selected(&name) {
                continue;
            }
            let kind = match item.metadata() {
                Err(error) if is_not_found(&error) => continue,
                Err(error) => return Err(convert_error(error)),
                Ok(_) if raw_name.to_str().is_none() => EntryKind::InvalidName,
                Ok(metadata) if metadata.is_file() => EntryKind::File(FileMetadata::from(&metadata)),
                Ok(metadata) if metadata.is_dir() => EntryKind::Directory,
                Ok(metadata) if metadata.is_symlink() => EntryKind::Link,
                Ok(_) => continue,
            };
            entries.push(Entry { name: name.into_owned(), kind });
        }
        Ok(Some(entries))
    }

    fn get_metadata(&self, path: &str) -> Result<Option<FileMetadata>> {
        Ok(self.open_regular_file(path, OFlags::PATH)?.map(|(_, metadata)| metadata))
    }

    fn fetch_file(&self, path: &str, _temp_directory: &Path) -> Result<Option<File>> {
        Ok(self.open_regular_file(path, OFlags::RDONLY)?.map(|(file, _)| file))
    }

    fn create_directory(&self, directory: &str) -> Result<()> {
        self.open_directory(directory, true).map(drop).map_err(|error| self.convert_error("create", directory, &error))
    }

    fn upload_file(&self, path: &str, content: &mut dyn Read) -> Result<()> {
        self.write_file(path, content, OFlags::TRUNC)
    }

    fn append_to_file(&self, path: &str, content: &mut dyn Read) -> Result<bool> {
        self.write_file(path, content, OFlags::APPEND).map(|()| true)
    }

    fn rename_file(&self, source_path: &str, destination: &str, should_replace: bool) -> Result<bool> {
        let move_result = self
            .move_file(source_path, destination, should_replace, &|| true)
            .map_err(|error| self.convert_move_error(source_path, destination, &error))?;
        Ok(move_result == RemoveOutcome::Removed)
    }

    fn delete_file(&self, path: &str) -> Result<()> {
        match self.resolve_path_for_write(path).and_then(|resolved_path| resolved_path.unlink_file()) {
            Err(error) if !is_not_found(&error) => Err(self.convert_error("delete", path, &error)),
            _ => Ok(()),
        }
    }

    fn copy_permissions(&self, source_path: &str, destination_path: &str) -> Result<()> {
        let source_metadata =
            self.open_regular_file(source_path, OFlags::PATH)?.and_then(|(file, _)| file.metadata().ok());
        if let (Some(source_metadata), Some((file, _))) =
            (source_metadata, self.open_regular_file(destination_path, OFlags::RDONLY)?)
        {
            // Only root can change a file's owner, and some network shares do not support permissions.
            _ = fchown(&file, Some(source_metadata.uid()), Some(source_metadata.gid()))
                .or_else(|_| fchown(&file, None, Some(source_metadata.gid())));
            _ = rustix::fs::fchmod(&file, Mode::from(source_metadata.mode() & 0o666 | 0o600));
        }
        Ok(())
    }

    fn sync_entries(&self) -> Result<()> {
        let mut unsynced_directories = lock_mutex(&self.unsynced_directories);
        while let Some(directory) = unsynced_directories.first() {
            match self.open_directory(directory, false).and_then(|descriptor| sync_directory(&descriptor)) {
                Err(error) if !is_not_found(&error) => return Err(self.convert_error("sync", directory, &error)),
                _ => unsynced_directories.pop_first(),
            };
        }
        Ok(())
    }

    fn get_writer_status(&self, path: &str) -> WriterStatus {
        match self.open_regular_file(path, OFlags::RDONLY) {
            Ok(Some((file, _))) => lease::get_writer_status(&file),
            // The subsequent read reports the error.
            _ => WriterStatus::Closed,
        }
    }

    fn remove_unchanged_file(
        &self,
        path: &str,
        metadata: &FileMetadata,
        destination_path: Option<&str>,
    ) -> Result<RemoveOutcome> {
        let Some((file, _)) =
            self.open_regular_file(path, OFlags::RDONLY)?.filter(|(_, current_metadata)| current_metadata == metadata)
        else {
            return Ok(RemoveOutcome::Changed);
        };
        let is_intact = || {
            lease::get_writer_status(&file) != WriterStatus::Open
                && file.metadata().is_ok_and(|current_metadata| {
                    FileMetadata::from(&current_metadata).has_same_size_and_mtime(metadata)
                })
        };
        match destination_path {
            _ if !is_intact() => Ok(RemoveOutcome::Changed),
            Some(destination_path) => {
                // A rename operates on the name, so it may have moved a file that replaced the original concurrently.
                let is_expected_file = || !matches!(self.get_metadata(destination_path), Ok(Some(destination_metadata)) if destination_metadata.size != metadata.size);
                self.move_file(path, destination_path, false, &|| is_intact() && is_expected_file())
                    .map_err(|error| self.convert_move_error(path, destination_path, &error))
            }
            None => self.delete_file(path).map(|()| RemoveOutcome::Removed),
        }
    }
}
