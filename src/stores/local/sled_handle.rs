//! An open sled database, with the precautions that sled 0.34 needs to be durable and to survive a full disk.

use std::fs::{self, DirBuilder, File, TryLockError};
use std::io;
use std::os::unix::fs::{DirBuilderExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use super::preallocation::{self, SEGMENT_BYTES};
use crate::state::FreeSpace;
use crate::stores::file_identity::FileIdentity;

/// The file name of sled's log in the database directory.
pub const LOG_FILE: &str = "db";
const CONFIG_FILE: &str = "conf";
const WATCHDOG_INTERVAL: Duration = Duration::from_secs(2);
const UNLOCK_TIMEOUT: Duration = Duration::from_secs(5);

/// An open database. The fields must be dropped in declaration order.
pub struct SledHandle {
    _watchdog: Watchdog,
    pub tree: sled::Db,
    log: LogFile,
    /// Kept open, so that a commit needs no new file descriptor.
    blob_directory: rustix::fs::Dir,
    blob_path: PathBuf,
    /// Blob file names are monotonically increasing numbers.
    newest_synced_blob: u64,
    pub files: Vec<FileIdentity>,
}

/// Returns a deleted or truncated file that sled would silently recreate, or `None` if all files are present.
pub fn find_missing_file(path: &Path, requires_snapshot: bool) -> io::Result<Option<PathBuf>> {
    for file in [path.join(LOG_FILE), path.join(CONFIG_FILE)] {
        // sled treats a configuration of up to 8 bytes as absent.
        if !file.try_exists()? || file.metadata()?.len() <= 8 {
            return Ok(Some(file));
        }
    }
    Ok((requires_snapshot && find_snapshot(path)?.is_none()).then(|| path.join("snap.*")))
}

fn list_snapshots(path: &Path) -> io::Result<Vec<PathBuf>> {
    let entries = fs::read_dir(path)?.collect::<io::Result<Vec<_>>>()?;
    let is_snapshot = |entry: &&fs::DirEntry| entry.file_name().as_encoded_bytes().starts_with(b"snap.");
    Ok(entries.iter().filter(is_snapshot).map(fs::DirEntry::path).collect())
}

fn is_unfinished(snapshot: &Path) -> bool {
    snapshot.extension().is_some_and(|extension| extension == "generating")
}

fn find_snapshot(path: &Path) -> io::Result<Option<PathBuf>> {
    Ok(list_snapshots(path)?.into_iter().filter(|snapshot| !is_unfinished(snapshot)).max())
}

fn open_tree(path: &Path) -> sled::Result<(sled::Db, LogFile)> {
    // sled would read an unfinished snapshot as the newest. The previous one is deleted only after the rename.
    list_snapshots(path)?.iter().filter(|snapshot| is_unfinished(snapshot)).try_for_each(fs::remove_file)?;
    let log = LogFile(File::options().write(true).create(true).truncate(false).open(path.join(LOG_FILE))?);
    Ok((sled::Config::new().path(path).cache_capacity(1 << 20).flush_every_ms(None).open()?, log))
}

impl SledHandle {
    /// Creates the database at `path` if it does not exist, and restricts its directory to mode 0700.
    pub fn open_database(path: &Path) -> sled::Result<Self> {
        DirBuilder::new().recursive(true).mode(0o700).create(path)?;
        // Dead letters contain user data, and a restored directory may have a more permissive mode.
        fs::set_permissions(path, fs::Permissions::from_mode(0o700))?;
        if FreeSpace::from_directory(path)?.is_low() {
            // Opening writes a snapshot, which is a new file.
            _ = preallocation::release_preallocation(&path.join(LOG_FILE));
        }
        if find_snapshot(path)?.is_none() {
            // Only a second open writes one. From then on, a missing snapshot proves a deletion.
            drop(open_tree(path)?);
            crate::runtime::check_failpoint!("local_store.before_first_snapshot");
        }
        let (tree, log) = open_tree(path)?;
        File::open(path)?.sync_all()?;
        _ = preallocation::preallocate_blocks(&log.0, SEGMENT_BYTES, FreeSpace::from_directory(path)?.available_bytes);
        let files = [path.join(LOG_FILE), path.join(CONFIG_FILE)].into_iter().chain(find_snapshot(path)?);
        let blob_path = path.join("blobs");
        Ok(Self {
            files: files.map(FileIdentity::from_path).collect::<io::Result<_>>()?,
            blob_directory: rustix::fs::Dir::new(File::open(&blob_path)?).map_err(io::Error::from)?,
            blob_path,
            newest_synced_blob: 0,
            _watchdog: Watchdog::start_thread(tree.clone())?,
            tree,
            log,
        })
    }

    /// Returns the log file, for preallocation and for measuring free space.
    pub fn get_log(&self) -> &File {
        &self.log.0
    }

    /// sled evicts pages only once in 16,384 page accesses, and its iterator accesses a page once for all of its
    /// entries. A lookup of each entry keeps a full scan from holding over 100 MB.
    pub fn iterate_entries(&self) -> impl Iterator<Item = sled::Result<(sled::IVec, sled::IVec)>> {
        self.tree.iter().map(|entry| entry.and_then(|entry| self.tree.contains_key(&entry.0).map(|_| entry)))
    }

    /// Call after a failed write. An error that sled did not record leaves a batch half applied, and closing would
    /// flush that half or wait forever. The database then stays open until the process ends, and this returns false.
    pub fn prepare_close(&self) -> bool {
        let is_closable = self.tree.context.global_error().is_err();
        if !is_closable {
            std::mem::forget(self.tree.clone());
        }
        is_closable
    }

    /// sled's flush does not reach past the disk cache, and never syncs the blobs, which store large pages.
    pub fn sync_files(&mut self) -> sled::Result<()> {
        self.tree.flush()?;
        let previous_blob = self.newest_synced_blob;
        self.blob_directory.rewind();
        for entry in &mut self.blob_directory {
            let number: u64 = entry.map_err(io::Error::from)?.file_name().to_string_lossy().parse().unwrap_or(0);
            if number > previous_blob {
                match File::open(self.blob_path.join(number.to_string())) {
                    Err(error) if error.kind() == io::ErrorKind::NotFound => {}
                    blob => blob?.sync_all()?,
                }
                self.newest_synced_blob = self.newest_synced_blob.max(number);
            }
        }
        if self.newest_synced_blob > previous_blob {
            File::open(&self.blob_path)?.sync_all()?;
        }
        Ok(self.log.0.sync_data()?)
    }
}

struct LogFile(File);

impl Drop for LogFile {
    /// sled's I/O threads keep its lock, and may still write, for a moment after the database is dropped.
    fn drop(&mut self) {
        let deadline = Instant::now() + UNLOCK_TIMEOUT;
        while matches!(self.0.try_lock(), Err(TryLockError::WouldBlock)) && Instant::now() < deadline {
            std::thread::sleep(Duration::from_millis(1));
        }
        _ = self.0.unlock();
    }
}

/// One of sled's write paths records an error without waking a waiting flush. A second flush wakes it.
struct Watchdog(Option<(mpsc::Sender<()>, JoinHandle<()>)>);

impl Watchdog {
    fn start_thread(tree: sled::Db) -> io::Result<Self> {
        let (sender, receiver) = mpsc::channel();
        let thread = std::thread::Builder::new().name("store-watchdog".into()).spawn(move || {
            while receiver.recv_timeout(WATCHDOG_INTERVAL) == Err(RecvTimeoutError::Timeout) {
                if tree.context.global_error().is_err() {
                    _ = tree.flush();
                }
            }
        })?;
        Ok(Self(Some((sender, thread))))
    }
}

impl Drop for Watchdog {
    fn drop(&mut self) {
        if let Some((sender, thread)) = self.0.take() {
            drop(sender);
            _ = thread.join();
        }
    }
}
