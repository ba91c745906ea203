//! One listener's access to its output directory and its state.
//!
//! Invariant: within a process, at most one `run_exclusive` operation runs per directory.

use std::collections::BTreeMap;
use std::io::Read;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, Weak};

use serde::de::DeserializeOwned;
use tokio::runtime::Handle;

use super::settings::Settings;
use crate::clients::directory::{Directory, open_directory};
use crate::contracts::{Context, create_shutdown_error};
use crate::diagnostics::{Error, Result};
use crate::runtime::{lock_mutex, run_blocking};
use crate::state::WriteBatch;

/// One lock per directory, since listeners may share a file, and a thread may outlive the run that started it.
static DIRECTORY_LOCKS: Mutex<BTreeMap<String, Weak<Mutex<()>>>> = Mutex::new(BTreeMap::new());

/// The destination of a file target. Its synchronous I/O methods block, so they are called inside `run_exclusive`.
pub struct OutputDirectory {
    pub settings: Arc<Settings>,
    pub context: Context,
    pub directory: Arc<dyn Directory>,
    lock: Arc<Mutex<()>>,
    is_closed: AtomicBool,
}

impl OutputDirectory {
    /// Performs no I/O. Instances with the same location share one lock.
    pub fn new(settings: Arc<Settings>, context: Context) -> Self {
        let mut locks = lock_mutex(&DIRECTORY_LOCKS);
        // Each `oneshot` export writes to a new directory, so unused locks would accumulate.
        locks.retain(|_, lock| lock.strong_count() > 0);
        let entry = locks.entry(settings.location.to_string()).or_default();
        let lock = entry.upgrade().unwrap_or_default();
        *entry = Arc::downgrade(&lock);
        Self {
            directory: open_directory(&settings.location),
            settings,
            context,
            lock,
            is_closed: AtomicBool::new(false),
        }
    }

    /// Runs `operation` on a blocking thread while holding the directory's lock. Fails if `ensure_active` does.
    pub async fn run_exclusive<T: Send + 'static>(
        self: &Arc<Self>,
        operation: impl FnOnce(&Self) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let output_directory = self.clone();
        run_blocking(move || {
            let _guard = lock_mutex(&output_directory.lock);
            output_directory.ensure_active()?;
            operation(&output_directory)
        })
        .await
    }

    /// Aborts the transfers in progress, and makes `ensure_active` fail.
    pub fn close_directory(&self) {
        self.is_closed.store(true, Ordering::Relaxed);
        self.directory.interrupt_transfers();
    }

    /// Fails after `close_directory`, or if the listener's lease is lost.
    pub fn ensure_active(&self) -> Result<()> {
        match self.is_closed.load(Ordering::Relaxed) {
            true => Err(create_shutdown_error()),
            false => self.context.state.get_lease().check_validity(),
        }
    }

    /// Reads the JSON value at `key` from the listener's state. Returns `None` if it is absent.
    pub fn load_value<T: DeserializeOwned>(&self, key: &str) -> Result<Option<T>> {
        Handle::current().block_on(self.context.state.get_json(key))
    }

    /// Blocks until `writes` are durable in the listener's state.
    pub fn commit_writes(&self, writes: WriteBatch) -> Result<()> {
        Handle::current().block_on(self.context.state.commit_writes(writes))
    }

    /// Writes a new file of `size` bytes that is no more readable than `reference_path`.
    pub fn create_file(&self, path: &str, reference_path: &str, content: &mut dyn Read, size: u64) -> Result<()> {
        self.ensure_active()?;
        if self.settings.should_create_directory {
            self.directory.create_directory("")?;
        }
        self.directory.create_file(path, reference_path, content)?;
        self.directory.sync_entries()?;
        self.verify_size(path, size)
    }

    /// Extends a file to `size` bytes. Returns false if the server does not permit appending.
    pub fn append_to_file(&self, path: &str, content: &mut dyn Read, size: u64) -> Result<bool> {
        if self.directory.append_to_file(path, content)? {
            self.verify_size(path, size).map(|()| true)
        } else {
            Ok(false)
        }
    }

    /// Detects a truncated upload, since an FTP server cannot distinguish a lost connection from end of file.
    fn verify_size(&self, path: &str, size: u64) -> Result<()> {
        match self.directory.get_size(path)?.unwrap_or(0) {
            actual_size if actual_size == size => Ok(()),
            actual_size => Err(Error::new_transient(
                format!("{} has {actual_size} bytes where {size} were written", self.settings.format_location(path)),
                "if it persists, check the network, and that no other process modifies that file",
            )),
        }
    }
}
