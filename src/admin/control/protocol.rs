//! The path and the messages of the control socket. A message is a big-endian 32-bit length, followed by postcard data.
//!
//! Invariant: the order of variants and fields is fixed, because a command can reach an agent of another version.

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::UnixStream;

use crate::agent::{PageAddress, Supervisor};
use crate::diagnostics::Status;
use crate::state::{AgentStatus, ClusterStatus, KeyRange, WriteBatch};

pub(super) const SOCKET_FILE_NAME: &str = "control.sock";
const MAX_MESSAGE_BYTES: u32 = 1 << 30;

#[derive(Serialize, Deserialize)]
pub(super) enum Request {
    GetOverview,
    /// The lock is held until the connection closes.
    LockListener(String),
    Scan(String, KeyRange, usize),
    Commit(String, Arc<WriteBatch>),
    ListListeners,
    Rename(String, String),
    /// Starts a replay if the agent's configuration has this fingerprint. Closing the connection cancels it.
    StartReplay {
        listener: String,
        fingerprint: u64,
    },
    PollReplay {
        cancel: bool,
    },
}

/// The status of the process that has the store open.
#[derive(Debug, Serialize, Deserialize)]
pub struct ProcessOverview {
    pub pid: u32,
    pub version: String,
    /// False if the process is a command.
    #[serde(rename = "running")]
    pub is_agent: bool,
    pub page: Option<PageAddress>,
    pub listeners: Vec<Status>,
    /// All agents of a shared store. Empty for a local store.
    #[serde(default)]
    pub agents: Vec<AgentStatus>,
}

impl ProcessOverview {
    /// Describes the current process and the listeners of `supervisor`.
    pub async fn from_supervisor(supervisor: &Supervisor, is_agent: bool) -> Self {
        let version = env!("CARGO_PKG_VERSION").to_owned();
        let ClusterStatus { agents, listeners } = supervisor.get_cluster_status().await;
        Self {
            pid: std::process::id(),
            version,
            is_agent,
            page: supervisor.page_address.get().cloned(),
            listeners,
            agents,
        }
    }

    /// Describes a shared store's cluster for a host that runs no agent. Returns `None` if the cluster has no agent.
    pub fn from_cluster_status(ClusterStatus { agents, listeners }: ClusterStatus) -> Option<Self> {
        let AgentStatus { pid, version, .. } = agents.first()?.clone();
        Some(Self { pid, version, is_agent: true, page: None, listeners, agents })
    }
}

/// Returns the open `state_directory` and a socket path that is valid while that handle is open. Socket paths are
/// limited to about 100 bytes, so a longer one is replaced by a path through the file descriptor.
pub(super) fn resolve_socket_path(state_directory: &Path) -> io::Result<(File, PathBuf)> {
    let directory_handle = File::open(state_directory)?;
    let path = match state_directory.join(SOCKET_FILE_NAME) {
        path if path.as_os_str().len() < 100 => path,
        _ => format!("/proc/self/fd/{}/{SOCKET_FILE_NAME}", directory_handle.as_raw_fd()).into(),
    };
    Ok((directory_handle, path))
}

pub(super) fn encode_message(message: &impl Serialize) -> Vec<u8> {
    postcard::to_vec(message).expect("messages always serialize")
}

pub(super) fn decode_message<T: DeserializeOwned>(bytes: &[u8]) -> io::Result<T> {
    postcard::from_bytes(bytes).map_err(|error| io::Error::other(error.to_string()))
}

pub(super) async fn write_message(stream: &mut UnixStream, message: &[u8]) -> io::Result<()> {
    stream.write_u32(u32::try_from(message.len()).map_err(io::Error::other)?).await?;
    stream.write_all(message).await
}

pub(super) async fn read_message(stream: &mut UnixStream) -> io::Result<Vec<u8>> {
    let length = stream.read_u32().await?;
    if length > MAX_MESSAGE_BYTES {
        return Err(io::Error::other("the message is too large"));
    }
    let mut message = vec![0; length as usize];
    stream.read_exact(&mut message).await?;
    Ok(message)
}
