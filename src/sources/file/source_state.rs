//! The state that the scanner, the reader, the archiver and the claim protection of a running file source share.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, Read};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Instant;

use tokio::runtime::Handle;
use tokio::sync::{Notify, RwLock, RwLockReadGuard};
use xxhash_rust::xxh3::xxh3_64;

use super::claim::{ClaimDirectory, StoredClaim};
use super::known_headers::KnownHeaders;
use super::registry::{
    CLAIM_PREFIX, FileRegistry, RECORD_PREFIX, Record, SEND_RECORD_PREFIX, Stage, Storage, delete_claim_keys,
};
use super::settings::Settings;
use crate::clients::directory::{Directory, FileMetadata, open_directory};
use crate::contracts::{Context, create_shutdown_error};
use crate::diagnostics::{Error, Result};
use crate::runtime::{lock_mutex, run_blocking};
use crate::state::{KeyRange, WriteBatch, decode_json, ensure_free_space};

/// The directory, the claims and the file registry of one listener, with the locks and notifications of its workers.
pub struct FileSourceState {
    pub settings: Arc<Settings>,
    pub context: Context,
    pub directory: Arc<dyn Directory>,
    pub claims: ClaimDirectory,
    pub known_headers: Mutex<KnownHeaders>,
    pub runtime: Handle,
    pub scan_requested: Arc<Notify>,
    pub file_queued: Notify,
    pub claim_added: Notify,
    pub archiving_scheduled: Notify,
    /// The prefix of the store keys of records.
    key_prefix: String,
    registry: Mutex<FileRegistry>,
    /// A fair mutex, so that a long scan does not starve the archiver.
    mutation_lock: tokio::sync::Mutex<()>,
    worker_lock: RwLock<()>,
    /// Held while the archiver processes its queue.
    pub archiver_lock: Mutex<()>,
    is_stopping: AtomicBool,
}

impl FileSourceState {
    /// Loads the stored records and claims, and queues the unfinished versions.
    pub async fn open_source(settings: Arc<Settings>, context: Context) -> Result<Arc<Self>> {
        let key_prefix = match &settings.single_file {
            Some(name) => {
                format!("{SEND_RECORD_PREFIX}{:016x}/", xxh3_64(format!("{}/{name}", settings.location).as_bytes()))
            }
            None => RECORD_PREFIX.to_owned(),
        };
        let source = Arc::new(Self {
            directory: open_directory(&settings.location),
            claims: ClaimDirectory::open_directory(context.get_state_directory(), &context.state).await?,
            known_headers: Mutex::new(KnownHeaders::load_from_state(&context.state).await?),
            settings,
            context,
            runtime: Handle::current(),
            scan_requested: Arc::default(),
            file_queued: Notify::new(),
            claim_added: Notify::new(),
            archiving_scheduled: Notify::new(),
            key_prefix,
            registry: Mutex::default(),
            mutation_lock: tokio::sync::Mutex::default(),
            worker_lock: RwLock::default(),
            archiver_lock: Mutex::default(),
            is_stopping: AtomicBool::new(false),
        });
        source.load_records().await?;
        Ok(source)
    }

    async fn load_records(self: &Arc<Self>) -> Result<()> {
        let (state, mut records) = (&self.context.state, BTreeMap::new());
        let add_record = |key: &[u8], value: &[u8]| {
            decode_json(key, value).map(|record: Record| _ = records.insert(record.id, record))
        };
        state.visit_entries(KeyRange::from_prefix(&self.key_prefix), add_record).await?;
        if self.uses_claims() {
            let add_claim = |key: &[u8], value: &[u8]| {
                let claim: StoredClaim = decode_json(key, value)?;
                let (id, stored_record) = (claim.id, records.remove(&claim.id));
                records.insert(id, claim.merge_record(stored_record));
                Ok(())
            };
            state.visit_entries(KeyRange::from_prefix(CLAIM_PREFIX), add_claim).await?;
            let source = self.clone();
            let recover_files = move || {
                source.verify_claim_directory(records.values())?;
                source.claims.recover_files(records.values_mut())?;
                Ok(records)
            };
            records = run_blocking(recover_files).await?;
        }
        let mut registry = self.lock_registry();
        for (id, record) in records {
            let is_finished = self.is_finished(&record);
            if record.stage == Stage::Reading {
                registry.unprotected_claims.insert(id, Instant::now());
            }
            let is_awaiting_scan = record.stage == Stage::Reading;
            registry.insert_record(Record { is_recovered: true, is_awaiting_scan, ..record });
            if !is_finished {
                registry.resume_record(id);
            }
        }
        Ok(())
    }

    /// Fails if the claim directory is missing and contained the only copy of undelivered rows, so that it can be
    /// restored before their keys are deleted. Skipped with a shared store, where the directory may belong to another
    /// agent.
    fn verify_claim_directory<'a>(&self, records: impl Iterator<Item = &'a Record>) -> Result<()> {
        if self.context.state.get_lease().is_shared() || !matches!(self.claims.path.try_exists(), Ok(false)) {
            return Ok(());
        }
        for Record { path, metadata, claim, .. } in records.filter(|record| record.stage == Stage::Reading) {
            let is_unchanged = |current_metadata: FileMetadata| {
                current_metadata.file_id == metadata.file_id && current_metadata.has_same_size_and_mtime(metadata)
            };
            let needs_claim = claim.storage != Storage::None && claim.replica_size < metadata.size;
            if needs_claim && !self.directory.get_metadata(path)?.is_some_and(is_unchanged) {
                let directory = self.claims.path.display();
                return Err(Error::new(
                    format!("{directory} is missing, and it contained an undelivered version of {path}"),
                    "restore that directory; to continue without its rows, create it empty as the owner of stateDir",
                ));
            }
        }
        Ok(())
    }

    /// Whether `record` requires no further processing while its file is unchanged.
    pub fn is_finished(&self, record: &Record) -> bool {
        match record.stage {
            Stage::Reading | Stage::Delivered => false,
            Stage::Rejected(_) => self.settings.error_destination.is_none(),
            Stage::Retained => true,
        }
    }

    /// False for `rowcast send`, which reads one file in place.
    pub fn uses_claims(&self) -> bool {
        self.settings.single_file.is_none()
    }

    /// False for an FTP, FTPS or SFTP directory.
    pub fn is_local(&self) -> bool {
        self.settings.location.get_local_path().is_some()
    }

    /// Locks the registry. The guard must not be held across a blocking call or an `await`.
    pub fn lock_registry(&self) -> MutexGuard<'_, FileRegistry> {
        lock_mutex(&self.registry)
    }

    /// Returns a copy of the record, which workers may change concurrently.
    pub fn get_record(&self, id: u64) -> Option<Record> {
        self.lock_registry().records.get(&id).cloned()
    }

    /// Applies `update` under the registry lock. Has no effect if the record was removed.
    pub fn update_record(&self, id: u64, update: impl FnOnce(&mut Record)) {
        if let Some(record) = self.lock_registry().records.get_mut(&id) {
            update(record);
        }
    }

    /// Must be held while the directory is listed, a claim is changed or a file is moved, so that the directory, the
    /// registry and the stored claims remain consistent. The reader never holds it while it waits for delivery.
    pub fn lock_mutations(&self) -> tokio::sync::MutexGuard<'_, ()> {
        self.mutation_lock.blocking_lock()
    }

    /// Returns the guard for a thread that must finish before the listener's lease is released. Returns `None` after
    /// `request_stop`.
    pub fn enter_worker(&self) -> Option<RwLockReadGuard<'_, ()>> {
        let guard = self.worker_lock.blocking_read();
        (!self.is_stopping()).then_some(guard)
    }

    /// Calls `request_stop`, aborts the workers' transfers, and waits until all guards from `enter_worker` are dropped.
    pub async fn stop_workers(&self) {
        self.request_stop();
        if self.worker_lock.try_write().is_err() {
            self.directory.interrupt_transfers();
        }
        drop(self.worker_lock.write().await);
    }

    /// Wakes the workers whose queues are not empty. Must be called after the registry's queues change.
    pub fn notify_workers(&self) {
        let registry = self.lock_registry();
        for (notify, has_work) in [
            (&self.file_queued, !registry.read_queue.is_empty()),
            (&self.claim_added, !registry.unprotected_claims.is_empty()),
            (&self.archiving_scheduled, !registry.archive_queue.is_empty()),
        ] {
            if has_work {
                notify.notify_one();
            }
        }
        self.publish_backlog(&registry);
    }

    /// Reports the number of queued and unclaimed files to the monitor.
    pub fn publish_backlog(&self, registry: &FileRegistry) {
        self.context.monitor.lock_status().pending_file_count =
            (registry.read_queue.len() + registry.unclaimed_count) as u64;
    }

    /// Resets the monitor's file counts, which nothing updates once the source is closed.
    pub fn clear_backlog(&self) {
        let mut status = self.context.monitor.lock_status();
        (status.pending_file_count, status.unread_file_count) = (0, 0);
    }

    /// Wakes the background scanner, or makes a single run scan again.
    pub fn request_scan(&self) {
        self.lock_registry().needs_scan = true;
        self.scan_requested.notify_one();
    }

    /// Returns the store key of the `Record` of version `id`.
    pub fn get_record_key(&self, id: u64) -> String {
        format!("{}{id:016x}", self.key_prefix)
    }

    /// Adds the deletion of the record, its claim and its replica to `writes`.
    pub fn delete_keys(&self, record: &Record, writes: &mut WriteBatch) {
        writes.delete_key(self.get_record_key(record.id));
        delete_claim_keys(record, writes);
    }

    /// Commits `writes` directly, without a checkpoint, and blocks until they are durable.
    pub fn commit_writes(&self, writes: WriteBatch) -> Result<()> {
        if writes.is_empty() { Ok(()) } else { self.runtime.block_on(self.context.state.commit_writes(writes)) }
    }

    /// Opens a local file, or downloads a remote one of `size` bytes. Returns `None` if there is no such file.
    pub fn fetch_file(&self, path: &str, size: u64) -> Result<Option<File>> {
        if !self.is_local() {
            ensure_free_space(&self.context.temp_directory, size).map_err(|error| error.with_location(path))?;
        }
        self.directory.fetch_file(path, &self.context.temp_directory)
    }

    /// Returns a reader that ends early when the listener stops.
    pub fn build_stoppable_reader<'a>(&'a self, file: &'a File) -> impl Read + 'a {
        struct StoppableReader<'a>(&'a FileSourceState, &'a File);
        impl Read for StoppableReader<'_> {
            fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
                if self.0.is_stopping() { Ok(0) } else { self.1.read(buffer) }
            }
        }
        io::BufReader::with_capacity(1 << 20, StoppableReader(self, file))
    }

    /// Stops reading and claiming. Archiving continues.
    pub fn request_stop(&self) {
        self.is_stopping.store(true, Ordering::Relaxed);
    }

    /// True after `request_stop`.
    pub fn is_stopping(&self) -> bool {
        self.is_stopping.load(Ordering::Relaxed)
    }

    /// Fails with a transient error after `request_stop`.
    pub fn ensure_running(&self) -> Result<()> {
        if self.is_stopping() { Err(create_shutdown_error()) } else { Ok(()) }
    }
}
