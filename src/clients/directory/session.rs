//! The contract of one FTP or SFTP session.

use std::fs::File;
use std::io::{self, Read};
use std::time::Duration;

use tokio::runtime::Handle;
use tokio_util::sync::CancellationToken;

use super::contract::{Entry, FileMetadata};
use crate::diagnostics::{Error, Result, text};

/// Limits the memory that one listing can use, regardless of what the server sends.
pub const MAX_ENTRY_COUNT: usize = 1_000_000;

/// The failure of a `Session` operation. The connection is reused only after `Rejected`.
#[derive(Debug)]
pub enum SessionError {
    /// The connection is no longer usable.
    ConnectionLost(String),
    /// The server rejected the request, and the connection remains usable.
    Rejected {
        reason: String,
        /// True if the server does not support the command, regardless of the path.
        is_unsupported: bool,
    },
    /// A local I/O error, which may have interrupted a transfer.
    LocalIo(io::Error),
    Other(Error),
}

/// A result whose error does not yet name the operation and the path.
pub type SessionResult<T> = Result<T, SessionError>;

/// Awaits requests from a blocking thread, with a timeout, while the runtime's thread drives the socket.
pub struct RequestRunner {
    pub(super) timeout: Duration,
    pub(super) cancellation: CancellationToken,
}

impl RequestRunner {
    /// Blocks until `future` completes. Fails with `ConnectionLost` on timeout or cancellation.
    pub fn run_future<T>(&self, future: impl Future<Output = T>) -> SessionResult<T> {
        Handle::current().block_on(async {
            tokio::select! {
                biased;
                () = self.cancellation.cancelled() => Err(SessionError::ConnectionLost("rowcast is stopping".to_owned())),
                result = tokio::time::timeout(self.timeout, future) => {
                    result.map_err(|_| SessionError::ConnectionLost(format!("no response for {}", text::format_duration(self.timeout))))
                }
            }
        })
    }

    /// Like `run_future`, but also converts the error that `future` returns.
    pub fn run_request<T, E: Into<SessionError>>(
        &self,
        future: impl Future<Output = Result<T, E>>,
    ) -> SessionResult<T> {
        self.run_future(future)?.map_err(Into::into)
    }
}

/// Treats an I/O error as a socket error. File errors must be wrapped in `LocalIo` explicitly.
impl From<io::Error> for SessionError {
    fn from(error: io::Error) -> Self {
        Self::ConnectionLost(match error.kind() {
            io::ErrorKind::UnexpectedEof => "the connection was closed unexpectedly".to_owned(),
            _ => error.to_string(),
        })
    }
}

/// An authenticated connection. Paths are relative to the login directory.
pub trait Session: Send {
    /// Fails if the server has closed the connection.
    fn send_ping(&mut self, runner: &RequestRunner) -> SessionResult<()>;
    /// Returns the entries whose names satisfy `is_selected`, or `None` if `directory` does not exist.
    fn list_entries(
        &mut self,
        runner: &RequestRunner,
        directory: &str,
        is_selected: &dyn Fn(&str) -> bool,
    ) -> SessionResult<Option<Vec<Entry>>>;
    /// Returns `None` if no regular file exists at `path`.
    fn get_metadata(&mut self, runner: &RequestRunner, path: &str) -> SessionResult<Option<FileMetadata>>;
    /// Returns false if `path` does not exist. Over FTP, also changes the working directory.
    fn is_directory(&mut self, runner: &RequestRunner, path: &str) -> SessionResult<bool>;
    /// Writes the complete content of `path` to `output_file`, at its current offset.
    fn download_file(&mut self, runner: &RequestRunner, path: &str, output_file: &mut File) -> SessionResult<()>;
    /// Returns false, without reading `content`, if `should_append` is true and the server does not permit appending.
    fn upload_file(
        &mut self,
        runner: &RequestRunner,
        path: &str,
        content: &mut dyn Read,
        should_append: bool,
    ) -> SessionResult<bool>;
    /// Creates one directory, whose parent must exist.
    fn create_directory(&mut self, runner: &RequestRunner, path: &str) -> SessionResult<()>;
    /// Regardless of `should_replace`, some servers always replace `destination_path`, and some never do.
    fn rename_file(
        &mut self,
        runner: &RequestRunner,
        source_path: &str,
        destination_path: &str,
        should_replace: bool,
    ) -> SessionResult<()>;
    /// Fails with `Rejected` if the file does not exist.
    fn delete_file(&mut self, runner: &RequestRunner, path: &str) -> SessionResult<()>;
    /// Has no effect unless the protocol supports permissions.
    fn copy_permissions(
        &mut self,
        _runner: &RequestRunner,
        _source_path: &str,
        _destination_path: &str,
    ) -> SessionResult<()> {
        Ok(())
    }
}

/// Returns the error for a listing that exceeds `MAX_ENTRY_COUNT`.
pub fn build_entry_limit_error() -> SessionError {
    let message = format!("it has more than {} entries", text::format_number(MAX_ENTRY_COUNT as u64));
    SessionError::Other(Error::new(message, "move some files to another directory"))
}

/// Reads up to `max_bytes` of `content`. Returns an empty chunk at end of file.
pub fn read_next_chunk(content: &mut dyn Read, max_bytes: usize) -> SessionResult<Vec<u8>> {
    let mut chunk = Vec::new();
    content.take(max_bytes as u64).read_to_end(&mut chunk).map_err(SessionError::LocalIo)?;
    Ok(chunk)
}
