//! The default store: sled, in `stateDir`. One thread owns it, so that concurrent commits share a sync.

use std::path::Path;
use std::sync::Arc;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use async_trait::async_trait;
use tokio::sync::oneshot;

use super::local_state::{Commit, LocalState};
use crate::diagnostics::{Error, Result};
use crate::runtime::switch_thread_to_owner;
use crate::state::{Entry, KeyRange, Replacement, StateStore, WriteBatch, convert_io_error, create_corruption_error};

const MAX_GROUPED_REQUESTS: usize = 1024;

type ResponseSender<T> = oneshot::Sender<Result<T>>;

enum Request {
    Scan(String, KeyRange, usize, ResponseSender<Vec<Entry>>),
    ListListeners(ResponseSender<Vec<String>>),
    Commit(Commit, ResponseSender<()>),
    Rename(String, String, ResponseSender<()>),
    VerifyFiles(ResponseSender<()>),
}

/// The handle to the store thread. Dropping it blocks until that thread has closed the database.
pub struct LocalStore {
    requests: Option<mpsc::Sender<Request>>,
    thread: Option<JoinHandle<()>>,
}

impl LocalStore {
    /// Returns `None` while another process has the state open. See `StoreSettings` for `loss_marker`.
    pub fn open_store(state_directory: &Path, loss_marker: Option<&Path>) -> Result<Option<Self>> {
        let (requests, request_receiver) = mpsc::channel();
        let (open_sender, open_receiver) = mpsc::channel();
        let (directory, loss_marker) = (state_directory.to_owned(), loss_marker.map(Path::to_owned));
        let run_store_thread = move || {
            switch_thread_to_owner(&directory);
            match LocalState::open_state(directory, loss_marker) {
                Ok(Some(state)) => {
                    _ = open_sender.send(Ok(true));
                    serve_requests(state, &request_receiver);
                }
                result => _ = open_sender.send(result.map(|_| false)),
            }
        };
        let thread = std::thread::Builder::new()
            .name("store".into())
            .spawn(run_store_thread)
            .map_err(|error| convert_io_error(state_directory, error))?;
        let is_open = open_receiver
            .recv()
            .map_err(|_| create_corruption_error(format!("{} could not be read", state_directory.display())))??;
        Ok(is_open.then(|| Self { requests: Some(requests), thread: Some(thread) }))
    }

    async fn send_request<T>(&self, request: impl FnOnce(ResponseSender<T>) -> Request) -> Result<T> {
        let (response_sender, response_receiver) = oneshot::channel();
        if let Some(requests) = &self.requests {
            _ = requests.send(request(response_sender));
        }
        response_receiver
            .await
            .map_err(|_| Error::new("the store has stopped", "check the disk, and restart rowcast"))?
    }
}

impl Drop for LocalStore {
    fn drop(&mut self) {
        self.requests = None;
        if let Some(thread) = self.thread.take() {
            _ = thread.join();
        }
    }
}

#[async_trait]
impl StateStore for LocalStore {
    async fn scan_range(&self, listener: &str, range: KeyRange, limit: usize) -> Result<Vec<Entry>> {
        self.send_request(|response_sender| Request::Scan(listener.to_owned(), range, limit, response_sender)).await
    }

    async fn commit_writes(&self, listener: &str, writes: Arc<WriteBatch>) -> Result<()> {
        let commit = Commit { parts: vec![(listener.to_owned(), writes)], should_erase_old_values: false };
        self.send_request(|response_sender| Request::Commit(commit, response_sender)).await
    }

    async fn list_listeners(&self) -> Result<Vec<String>> {
        self.send_request(Request::ListListeners).await
    }

    async fn rename_listener(&self, old_name: &str, new_name: &str) -> Result<()> {
        self.send_request(|response_sender| Request::Rename(old_name.to_owned(), new_name.to_owned(), response_sender))
            .await
    }

    /// One process writes this store, so the caller's own lock keeps `old_value` current.
    async fn replace_values(&self, listener: &str, replacements: Vec<Replacement>) -> Result<()> {
        let mut writes = WriteBatch::default();
        replacements.into_iter().for_each(|replacement| writes.put_value(replacement.key, replacement.new_value));
        let commit = Commit { parts: vec![(listener.to_owned(), writes.into())], should_erase_old_values: true };
        self.send_request(|response_sender| Request::Commit(commit, response_sender)).await
    }

    async fn verify_files(&self) -> Result<()> {
        self.send_request(Request::VerifyFiles).await
    }
}

fn serve_requests(mut state: LocalState, request_receiver: &mpsc::Receiver<Request>) {
    loop {
        let compaction_time = state.get_compaction_time();
        let timeout = compaction_time.map_or(Duration::MAX, |time| time.saturating_duration_since(Instant::now()));
        if timeout.is_zero() {
            state.compact_if_needed();
            continue;
        }
        match request_receiver.recv_timeout(timeout) {
            Ok(first_request) => {
                serve_group(&mut state, std::iter::once(first_request).chain(request_receiver.try_iter()))
            }
            Err(RecvTimeoutError::Timeout) => {}
            // A command that dropped dead letters ends before the scheduled time.
            Err(RecvTimeoutError::Disconnected) => return state.compact_if_needed(),
        }
    }
}

fn serve_group(state: &mut LocalState, requests: impl Iterator<Item = Request>) {
    let mut writes = Vec::new();
    for request in requests.take(MAX_GROUPED_REQUESTS) {
        match request {
            Request::Scan(listener, range, limit, response_sender) => {
                _ = response_sender.send(state.use_database(|database| database.scan_range(&listener, &range, limit)));
            }
            Request::ListListeners(response_sender) => {
                _ = response_sender.send(state.use_database(|database| database.list_listeners()))
            }
            Request::VerifyFiles(response_sender) => _ = response_sender.send(state.verify_files()),
            Request::Commit(commit, response_sender) => writes.push((commit, response_sender)),
            Request::Rename(old_name, new_name, response_sender) => {
                match state.use_database(|database| database.build_rename_writes(old_name, new_name)) {
                    Ok(parts) => writes.push((Commit { parts, should_erase_old_values: false }, response_sender)),
                    Err(error) => _ = response_sender.send(Err(error)),
                }
            }
        }
    }
    if !writes.is_empty() {
        let (commits, response_senders): (Vec<_>, Vec<_>) = writes.into_iter().unzip();
        response_senders
            .into_iter()
            .zip(state.write_commits(&commits))
            .for_each(|(response_sender, result)| _ = response_sender.send(result));
    }
}
