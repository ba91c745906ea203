//! Serves the control socket in the process that has the store open.

use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;
use std::{fs, io};

use tokio::net::{UnixListener, UnixStream};
use tokio_util::sync::DropGuard;

use super::protocol::{
    ProcessOverview, Request, SOCKET_FILE_NAME, decode_message, encode_message, read_message, resolve_socket_path,
    write_message,
};
use crate::agent::{ListenerLock, ReplayHandle, Supervisor};
use crate::diagnostics::{Error, Result};

/// The maximum duration of a `PollReplay` request, which bounds the delay of a cancellation.
const REPLAY_POLL_INTERVAL: Duration = Duration::from_millis(200);

/// Accepts control connections until it is dropped.
pub struct ControlServer {
    path: PathBuf,
    task: tokio::task::JoinHandle<()>,
}

impl ControlServer {
    /// Binds the socket. The caller has the store locked, so an existing socket file is stale and is replaced.
    pub fn start_server(supervisor: Arc<Supervisor>, is_agent: bool) -> Result<Self> {
        let state_directory = supervisor.store.get_directory().to_owned();
        let bind_socket = || {
            let (directory_handle, path) = resolve_socket_path(&state_directory)?;
            _ = fs::remove_file(&path);
            let socket = UnixListener::bind(&path)?;
            fs::set_permissions(&path, fs::Permissions::from_mode(0o600))?;
            let owner_uid = directory_handle.metadata()?.uid();
            _ = std::os::unix::fs::lchown(&path, Some(owner_uid), None);
            io::Result::Ok((socket, owner_uid))
        };
        let (socket, owner_uid) = bind_socket().map_err(|error| {
            let message = format!("cannot listen on {}: {error}", state_directory.join(SOCKET_FILE_NAME).display());
            Error::new(message, "put `stateDir` on a local disk")
        })?;
        let trusted_uids = [0, owner_uid, rustix::process::geteuid().as_raw()];
        let task = tokio::spawn(async move {
            let mut connections = tokio::task::JoinSet::new();
            loop {
                while connections.try_join_next().is_some() {}
                match socket.accept().await {
                    Ok((stream, _)) if stream.peer_cred().is_ok_and(|peer| trusted_uids.contains(&peer.uid())) => {
                        connections.spawn(serve_connection(stream, supervisor.clone(), is_agent));
                    }
                    _ => tokio::time::sleep(Duration::from_millis(100)).await,
                }
            }
        });
        Ok(Self { path: state_directory.join(SOCKET_FILE_NAME), task })
    }
}

impl Drop for ControlServer {
    fn drop(&mut self) {
        self.task.abort();
        _ = fs::remove_file(&self.path);
    }
}

async fn serve_connection(mut stream: UnixStream, supervisor: Arc<Supervisor>, is_agent: bool) -> io::Result<()> {
    let mut locks: Vec<ListenerLock> = Vec::new();
    let mut replay: Option<(ReplayHandle, DropGuard)> = None;
    let store = &supervisor.store.backend;
    loop {
        let response = match decode_message(&read_message(&mut stream).await?)? {
            // Encoded as JSON, so that a command of another version can parse it.
            Request::GetOverview => encode_message(&Result::<_>::Ok(serde_json::to_string(
                &ProcessOverview::from_supervisor(&supervisor, is_agent).await,
            )?)),
            Request::LockListener(name) => {
                encode_message(&supervisor.lock_listener(&name).await.map(|lock| locks.push(lock)))
            }
            Request::Scan(listener, range, limit) => encode_message(&store.scan_range(&listener, range, limit).await),
            Request::Commit(listener, writes) => encode_message(&store.commit_writes(&listener, writes).await),
            Request::ListListeners => encode_message(&store.list_listeners().await),
            Request::Rename(old_name, new_name) => encode_message(&store.rename_listener(&old_name, &new_name).await),
            Request::StartReplay { listener, fingerprint } => {
                let is_current = supervisor.has_configuration(&listener, fingerprint);
                let start_result = is_current.then(|| supervisor.start_replay(&listener, "a command")).transpose();
                encode_message(&start_result.map(|handle| {
                    replay = handle.map(|handle| {
                        let guard = handle.cancellation.clone().drop_guard();
                        (handle, guard)
                    });
                    is_current
                }))
            }
            Request::PollReplay { cancel } => {
                let (handle, _) = replay.as_mut().ok_or(io::ErrorKind::InvalidInput)?;
                if cancel {
                    handle.cancellation.cancel();
                }
                encode_message(
                    &tokio::time::timeout(REPLAY_POLL_INTERVAL, handle.wait_for_report()).await.ok().transpose(),
                )
            }
        };
        write_message(&mut stream, &response).await?;
    }
}
