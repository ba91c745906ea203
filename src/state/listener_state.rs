//! Reads and writes the key namespace of one listener.

use std::sync::Arc;

use serde::de::DeserializeOwned;

use super::backend::{Entry, StateStore, decode_json};
use super::lease::Lease;
use super::write_batch::{KeyRange, WriteBatch};
use crate::diagnostics::Result;

/// The key namespace of one listener, and the lease under which it is written.
#[derive(Clone)]
pub struct ListenerState {
    backend: Arc<dyn StateStore>,
    listener_name: Arc<str>,
    listener_lease: Lease,
}

impl ListenerState {
    /// `backend` must refuse writes once `lease` has ended.
    pub fn new(backend: Arc<dyn StateStore>, listener: &str, lease: Lease) -> Self {
        Self { backend, listener_name: listener.into(), listener_lease: lease }
    }

    /// Returns the name that identifies this namespace in the store.
    pub fn get_listener_name(&self) -> &str {
        &self.listener_name
    }

    /// Returns the state of another `listener` in the same store, for reading only.
    pub fn with_listener(&self, listener: &str) -> Self {
        Self { listener_name: listener.into(), ..self.clone() }
    }

    /// Returns the lease that permits sending this listener's rows and moving its files.
    pub fn get_lease(&self) -> &Lease {
        &self.listener_lease
    }

    /// Returns the same namespace, with its backend decorated by `wrap`.
    pub fn wrap_backend(&self, wrap: impl FnOnce(Arc<dyn StateStore>) -> Arc<dyn StateStore>) -> Self {
        Self { backend: wrap(self.backend.clone()), ..self.clone() }
    }

    /// Returns the first `limit` entries in `range`, in key order.
    pub async fn scan_range(&self, range: KeyRange, limit: usize) -> Result<Vec<Entry>> {
        self.backend.scan_range(&self.listener_name, range, limit).await
    }

    /// Calls `visit` with each key and value in `range`. It reads in pages, so `range` can have any size.
    pub async fn visit_entries(
        &self,
        mut range: KeyRange,
        mut visit: impl FnMut(&[u8], &[u8]) -> Result<()>,
    ) -> Result<()> {
        while let Some(page) = self.backend.scan_next_page(&self.listener_name, &mut range, 64).await? {
            page.iter().try_for_each(|(key, value)| visit(key, value))?;
        }
        Ok(())
    }

    /// Returns `None` if `key` does not exist.
    pub async fn get(&self, key: impl AsRef<[u8]>) -> Result<Option<Vec<u8>>> {
        Ok(self.scan_range(KeyRange::from_key(key), 1).await?.pop().map(|(_, value)| value))
    }

    /// Returns `None` if `key` does not exist. Fails if the value does not parse as `T`.
    pub async fn get_json<T: DeserializeOwned>(&self, key: impl AsRef<[u8]>) -> Result<Option<T>> {
        self.get(&key).await?.map(|value| decode_json(key.as_ref(), &value)).transpose()
    }

    /// Commits immediately. Writes that depend on the delivery of rows belong in a checkpoint instead.
    pub async fn commit_writes(&self, writes: impl Into<Arc<WriteBatch>>) -> Result<()> {
        self.backend.commit_writes(&self.listener_name, writes.into()).await
    }
}
