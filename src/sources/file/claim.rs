//! Claims preserve the content of undelivered files in `stateDir/claims`, isolated from the writers of the input
//! directory.
//!
//! Invariant: a claim's file is written before its key is committed, and deleted after its key is deleted. Startup
//! deletes the files that no key references.

use std::collections::HashMap;
use std::fs::{self, DirBuilder, File};
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{DirBuilderExt, FileExt, MetadataExt, OpenOptionsExt, fchown};
use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering};

use rustix::fs::{AtFlags, CWD, MemfdFlags};
use serde::{Deserialize, Serialize};

use super::content::Digest;
use super::registry::{Claim, Record, Stage, Storage, Verification, get_claim_key};
use crate::clients::directory::FileMetadata;
use crate::diagnostics::{Error, Result};
use crate::runtime::lock_mutex;
use crate::state::{ListenerState, WriteBatch, ensure_free_space, run_as_owner};

const DIRECTORY_KEY: &str = "source/claimDirectory";
/// Files up to this size share a pack file, which avoids creating and deleting one file for each.
pub const MAX_PACKED_BYTES: u64 = 1 << 20;
/// A larger file is hard-linked, and copied only if its delivery is slow.
pub const MAX_EAGER_COPY_BYTES: u64 = 32 << 20;

/// The total size of the claim copies of all listeners.
static COPIED_BYTES: AtomicU64 = AtomicU64::new(0);

/// The latest known content of a version. It is stored separately from the `Record`, whose checkpoints are committed
/// much later and would overwrite it.
#[derive(Serialize, Deserialize)]
pub struct StoredClaim {
    pub id: u64,
    path: String,
    #[serde(rename = "stamp")]
    metadata: FileMetadata,
    digest: Digest,
    verification: Verification,
    claim: Claim,
}

impl StoredClaim {
    /// Adds the claim key of `record` to `writes`.
    pub fn write_record(record: &Record, writes: &mut WriteBatch) {
        let Record { id, metadata, verification, claim, .. } = *record;
        let stored_claim =
            Self { id, path: record.path.clone(), metadata, digest: record.digest.clone(), verification, claim };
        writes.put_json(get_claim_key(id), &stored_claim);
    }

    /// Combines the claim with `stored_record`, which exists if a checkpoint has written it. A different digest resets
    /// the stage to `Reading`.
    pub fn merge_record(self, stored_record: Option<Record>) -> Record {
        let Self { id, path, metadata, digest, verification, claim } = self;
        let stored_record = stored_record.unwrap_or_else(|| Record::new(id, String::new(), metadata, digest.clone()));
        let stage = match &stored_record.stage {
            _ if stored_record.digest != digest => Stage::Reading,
            Stage::Retained => Stage::Delivered,
            stage => stage.clone(),
        };
        Record { path, metadata, digest, verification, claim, stage, missing_since: None, ..stored_record }
    }
}

#[derive(Default)]
struct FileUsage {
    reference_count: usize,
    /// 0 for a hard link.
    byte_count: u64,
}

/// One listener's claim files.
pub struct ClaimDirectory {
    pub path: PathBuf,
    files: Mutex<HashMap<u64, FileUsage>>,
}

impl ClaimDirectory {
    /// Loads or generates the directory's name. The name is stored, so that it remains valid if the listener is
    /// renamed.
    pub async fn open_directory(state_directory: &Path, state: &ListenerState) -> Result<Self> {
        let name = match state.get_json::<u64>(DIRECTORY_KEY).await? {
            Some(name) => name,
            None => {
                let (name, mut writes) = (fastrand::u64(..), WriteBatch::default());
                writes.put_json(DIRECTORY_KEY, &name);
                state.commit_writes(writes).await.map(|()| name)?
            }
        };
        Ok(Self { path: get_directory_path(state_directory, name), files: Mutex::default() })
    }

    fn get_path(&self, name: u64) -> PathBuf {
        self.path.join(format!("{name:016x}"))
    }

    /// Registers the claims of `records`, and deletes every other file. The storage of a claim that another agent
    /// created is reset to `Storage::None`.
    pub fn recover_files<'a>(&self, records: impl Iterator<Item = &'a mut Record>) -> Result<()> {
        let sizes = self.read_file_sizes().map_err(|error| {
            let fix = "give the owner of stateDir access to it, and check its disk; nothing is lost";
            Error::new(format!("cannot read {}: {error}", self.path.display()), fix)
        })?;
        for Record { claim: Claim { storage, .. }, .. } in records {
            match storage.get_file_name().and_then(|name| Some((name, *sizes.get(&name)?))) {
                Some((name, size)) => self.update_usage(name, 1, if storage.is_copy() { size } else { 0 }),
                None => *storage = Storage::None,
            }
        }
        let files = lock_mutex(&self.files);
        sizes
            .keys()
            .filter(|name| !files.contains_key(name))
            .for_each(|name| _ = fs::remove_file(self.get_path(*name)));
        Ok(())
    }

    fn read_file_sizes(&self) -> io::Result<HashMap<u64, u64>> {
        let mut sizes = HashMap::new();
        if !self.path.try_exists()? {
            return Ok(sizes);
        }
        for entry in fs::read_dir(&self.path)? {
            let entry = entry?;
            if let Ok(name) = u64::from_str_radix(&entry.file_name().to_string_lossy(), 16) {
                sizes.insert(name, entry.metadata()?.len());
            }
        }
        Ok(sizes)
    }

    fn update_usage(&self, name: u64, new_reference_count: usize, byte_count: u64) {
        let mut files = lock_mutex(&self.files);
        let usage = files.entry(name).or_default();
        usage.reference_count += new_reference_count;
        COPIED_BYTES.fetch_add(byte_count.saturating_sub(usage.byte_count), Ordering::Relaxed);
        usage.byte_count = usage.byte_count.max(byte_count);
    }

    /// Fails unless, after `byte_count` more bytes, all copies would use at most half of the space available to them.
    pub fn ensure_budget(&self, byte_count: u64) -> Result<()> {
        self.create_directory()?;
        let required_bytes = byte_count.saturating_mul(2).saturating_add(COPIED_BYTES.load(Ordering::Relaxed));
        ensure_free_space(&self.path, required_bytes)
    }

    /// Never creates `stateDir` itself, which may have been removed.
    fn create_directory(&self) -> Result<()> {
        if self.path.is_dir() {
            return Ok(());
        }
        run_as_owner(&self.path, || {
            for directory in self.path.parent().into_iter().chain([self.path.as_path()]) {
                match DirBuilder::new().mode(0o700).create(directory) {
                    Err(error) if error.kind() != io::ErrorKind::AlreadyExists => return Err(error),
                    _ => {}
                }
            }
            Ok(())
        })
    }

    /// Under `sudo`, changes the owner of `file` to that of the directory, so that the service can read it later.
    fn transfer_ownership(&self, file: &File) {
        if rustix::process::geteuid().is_root() {
            _ = self.path.metadata().and_then(|owner| fchown(file, Some(owner.uid()), Some(owner.gid())));
        }
    }

    /// Returns the name of a new file that `claim_count` claims share.
    pub fn create_file(&self, content: &mut impl Read, byte_count: u64, claim_count: usize) -> Result<u64> {
        self.ensure_budget(byte_count)?;
        let name = fastrand::u64(..);
        self.update_usage(name, claim_count, byte_count);
        let file = File::options().write(true).create_new(true).mode(0o600).open(self.get_path(name));
        let file = file.inspect(|file| self.transfer_ownership(file));
        match file.and_then(|mut file| copy_exact_bytes(content, &mut file, byte_count)) {
            Ok(()) => {
                crate::runtime::check_failpoint!("claim.after_creation");
                Ok(name)
            }
            Err(error) => {
                (0..claim_count).for_each(|_| self.release_storage(Storage::Copy(name)));
                Err(self.convert_error(&error))
            }
        }
    }

    /// Copies the first `size` bytes of `source` to a new claim file, without syncing it.
    pub fn create_copy(&self, mut source: &File, size: u64) -> Result<Storage> {
        source.rewind().map_err(|error| self.convert_error(&error))?;
        self.create_file(&mut source, size, 1).map(Storage::Copy)
    }

    /// Copies `range` of `source` to the same offsets of the copy `name`.
    pub fn extend_copy(&self, name: u64, mut source: &File, range: Range<u64>) -> Result<()> {
        self.ensure_budget(range.end - range.start)?;
        self.update_usage(name, 0, range.end);
        let copy_result = File::options().write(true).open(self.get_path(name)).and_then(|mut copy| {
            source.seek(SeekFrom::Start(range.start))?;
            copy.seek(SeekFrom::Start(range.start))?;
            copy_exact_bytes(&mut source, &mut copy, range.end - range.start)?;
            copy.sync_data()
        });
        crate::runtime::check_failpoint!("claim.after_extension");
        copy_result.map_err(|error| self.convert_error(&error))
    }

    /// Hard-links the open `file`, even if it has been renamed. `owned_bytes` is its size if it has no other link, and
    /// otherwise 0. Returns `None` across file systems, and if `fs.protected_hardlinks` forbids the link.
    pub fn create_link(&self, file: &File, owned_bytes: u64) -> Option<u64> {
        let (name, source) = (fastrand::u64(..), format!("/proc/self/fd/{}", file.as_raw_fd()));
        self.create_directory().ok()?;
        rustix::fs::linkat(CWD, source, CWD, self.get_path(name), AtFlags::SYMLINK_FOLLOW).ok()?;
        crate::runtime::check_failpoint!("claim.after_link");
        if owned_bytes > 0 {
            self.transfer_ownership(file);
        }
        self.update_usage(name, 1, owned_bytes);
        Some(name)
    }

    /// Returns a file whose first `size` bytes are the claim's content.
    pub fn open_content(&self, storage: Storage, size: u64) -> io::Result<File> {
        let file = File::open(self.get_path(storage.get_file_name().ok_or(io::ErrorKind::NotFound)?))?;
        let Storage::Packed(_, offset) = storage else { return Ok(file) };
        let mut content = vec![0; size as usize];
        file.read_exact_at(&mut content, offset)?;
        let memory_file = File::from(rustix::fs::memfd_create("claim", MemfdFlags::CLOEXEC)?);
        memory_file.write_all_at(&content, 0).map(|()| memory_file)
    }

    /// Makes the files in `names` and their directory entries durable.
    pub fn sync_files(&self, names: impl IntoIterator<Item = u64>) -> Result<()> {
        let directories = self.path.ancestors().take(3).map(Path::to_owned);
        for path in names.into_iter().map(|name| self.get_path(name)).chain(directories) {
            match File::open(path).and_then(|file| file.sync_all()) {
                Err(error) if error.kind() != io::ErrorKind::NotFound => return Err(self.convert_error(&error)),
                _ => {}
            }
        }
        Ok(())
    }

    /// Decrements the reference count of the file of `storage`, and deletes the file at zero.
    pub fn release_storage(&self, storage: Storage) {
        let mut files = lock_mutex(&self.files);
        let Some((name, usage)) = storage.get_file_name().and_then(|name| Some((name, files.get_mut(&name)?))) else {
            return;
        };
        usage.reference_count -= 1;
        if usage.reference_count == 0 {
            COPIED_BYTES.fetch_sub(usage.byte_count, Ordering::Relaxed);
            files.remove(&name);
            drop(files);
            _ = fs::remove_file(self.get_path(name));
        }
    }

    fn convert_error(&self, error: &io::Error) -> Error {
        Error::new_transient(format!("cannot write to {}: {error}", self.path.display()), "check the disk of stateDir")
    }
}

impl Drop for ClaimDirectory {
    fn drop(&mut self) {
        COPIED_BYTES.fetch_sub(lock_mutex(&self.files).values().map(|usage| usage.byte_count).sum(), Ordering::Relaxed);
    }
}

fn get_directory_path(state_directory: &Path, name: u64) -> PathBuf {
    state_directory.join("claims").join(format!("{name:016x}"))
}

fn copy_exact_bytes(source: &mut impl Read, destination: &mut impl Write, byte_count: u64) -> io::Result<()> {
    let copied_count = io::copy(&mut source.take(byte_count), destination)?;
    if copied_count == byte_count { Ok(()) } else { Err(io::ErrorKind::UnexpectedEof.into()) }
}

/// Returns the claim directory of a listener, for deletion along with its state.
pub async fn find_claim_directory(state_directory: &Path, state: &ListenerState) -> Result<Option<PathBuf>> {
    Ok(state.get_json(DIRECTORY_KEY).await?.map(|name| get_directory_path(state_directory, name)))
}
