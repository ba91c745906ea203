//! A command's connection to the control socket.

use std::io;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use serde::de::DeserializeOwned;
use tokio::net::UnixStream;
use tokio::sync::{mpsc, oneshot};
use tokio_util::sync::CancellationToken;

use super::protocol::{
    ProcessOverview, Request, decode_message, encode_message, read_message, resolve_socket_path, write_message,
};
use crate::diagnostics::{Error, Result};
use crate::pipeline::ReplayReport;
use crate::state::{Entry, KeyRange, StateStore, WriteBatch};

const RESPONSE_TIMEOUT: Duration = Duration::from_secs(30);

type PendingRequest = (Vec<u8>, oneshot::Sender<Vec<u8>>);

/// A control connection. A separate task does the I/O, so a cancelled caller cannot leave a partial message.
pub struct ControlClient(mpsc::Sender<PendingRequest>);

impl ControlClient {
    /// Returns `None` if no process listens on the socket in `state_directory`.
    pub async fn connect_socket(state_directory: &Path) -> Option<Self> {
        let (_directory_handle, path) = resolve_socket_path(state_directory).ok()?;
        let mut stream = UnixStream::connect(path).await.ok()?;
        let (request_sender, mut request_receiver) = mpsc::channel::<PendingRequest>(1);
        tokio::spawn(async move {
            while let Some((request, response_sender)) = request_receiver.recv().await {
                write_message(&mut stream, &request).await?;
                _ = response_sender.send(read_message(&mut stream).await?);
            }
            io::Result::Ok(())
        });
        Some(Self(request_sender))
    }

    async fn send_request<T: DeserializeOwned>(&self, request: Request) -> Result<T> {
        let (response_sender, response) = oneshot::channel();
        _ = self.0.send((encode_message(&request), response_sender)).await;
        let response = response.await.ok().and_then(|bytes| decode_message::<Result<T>>(&bytes).ok());
        response.ok_or_else(|| Error::new("the connection to the agent was lost", "run the command again"))?
    }

    /// Fails if the server does not respond within `RESPONSE_TIMEOUT`, or with an incompatible response.
    pub async fn fetch_overview(&self) -> Result<ProcessOverview> {
        let build_timeout_error = |_| Error::new("the agent does not respond", "check its log, and restart it");
        let json: String = tokio::time::timeout(RESPONSE_TIMEOUT, self.send_request(Request::GetOverview))
            .await
            .map_err(build_timeout_error)??;
        serde_json::from_str(&json).map_err(|_| Error::new("the running agent is another version", "restart it"))
    }

    /// Runs a replay in the agent until it ends or `stop` is cancelled. Returns `None` if the agent's configuration of
    /// `listener` does not have this `fingerprint`.
    pub async fn run_replay(
        &self,
        listener: &str,
        fingerprint: u64,
        stop: &CancellationToken,
    ) -> Result<Option<ReplayReport>> {
        if !self.send_request::<bool>(Request::StartReplay { listener: listener.to_owned(), fingerprint }).await? {
            return Ok(None);
        }
        loop {
            if let report @ Some(_) = self.send_request(Request::PollReplay { cancel: stop.is_cancelled() }).await? {
                return Ok(report);
            }
        }
    }

    /// Stops `listener` in the agent and locks it until this client is dropped.
    pub async fn lock_listener(&self, listener: &str) -> Result<()> {
        self.send_request(Request::LockListener(listener.to_owned())).await
    }
}

#[async_trait]
impl StateStore for ControlClient {
    async fn scan_range(&self, listener: &str, range: KeyRange, limit: usize) -> Result<Vec<Entry>> {
        self.send_request(Request::Scan(listener.to_owned(), range, limit)).await
    }

    async fn commit_writes(&self, listener: &str, writes: Arc<WriteBatch>) -> Result<()> {
        self.send_request(Request::Commit(listener.to_owned(), writes)).await
    }

    async fn list_listeners(&self) -> Result<Vec<String>> {
        self.send_request(Request::ListListeners).await
    }

    async fn rename_listener(&self, old_name: &str, new_name: &str) -> Result<()> {
        self.send_request(Request::Rename(old_name.to_owned(), new_name.to_owned())).await
    }
}
