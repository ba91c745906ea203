//! The code common to FTP and SFTP directories: one lazily opened connection, timeouts, and error conversion.

use std::fs::File;
use std::io::{Read, Seek};
use std::path::Path;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use tokio::net::TcpStream;
use tokio_util::sync::CancellationToken;

use super::contract::{Directory, Entry, FileMetadata};
use super::location::{Protocol, ServerConfig};
use super::path::{join_path, split_path};
use super::session::{RequestRunner, Session, SessionError, SessionResult};
use super::{ftp, sftp};
use crate::diagnostics::{Error, Result};
use crate::runtime::lock_mutex;

/// A connection that has been idle for this long is pinged before reuse, since servers close idle connections.
const IDLE_PING_THRESHOLD: Duration = Duration::from_secs(1);

/// A `Directory` on a server. Operations are serialized on one connection.
pub struct RemoteDirectory {
    server: Arc<ServerConfig>,
    /// The open session and the time of its last use.
    session: Mutex<Option<(Box<dyn Session>, Instant)>>,
    cancellation: Mutex<CancellationToken>,
}

impl RemoteDirectory {
    /// Does not connect; the first operation does.
    pub fn new(server: Arc<ServerConfig>) -> Self {
        Self { server, session: Mutex::default(), cancellation: Mutex::default() }
    }

    fn open_session(&self, runner: &RequestRunner) -> SessionResult<Box<dyn Session>> {
        let socket = runner.run_request(TcpStream::connect((self.server.host.as_str(), self.server.port)))?;
        socket.set_nodelay(true)?;
        match self.server.protocol {
            Protocol::Sftp => sftp::open_session(&self.server, socket, runner),
            Protocol::Ftp | Protocol::Ftps => ftp::open_session(&self.server, socket, runner),
        }
    }

    /// Runs `operation` with a connected session, and with `path` resolved against `server.directory`.
    fn run_with_session<T>(
        &self,
        action: &str,
        path: &str,
        operation: impl FnOnce(&mut dyn Session, &RequestRunner, &str) -> SessionResult<T>,
    ) -> Result<T> {
        let (server, path) = (&self.server, join_path(&self.server.directory, path));
        let cancellation = lock_mutex(&self.cancellation).clone();
        let runner = RequestRunner { timeout: server.timeout, cancellation };
        let mut slot = lock_mutex(&self.session);
        let reusable_session = slot.take().and_then(|(mut idle_session, last_used_at)| {
            (last_used_at.elapsed() < IDLE_PING_THRESHOLD || idle_session.send_ping(&runner).is_ok())
                .then_some(idle_session)
        });
        let mut session = reusable_session.map_or_else(|| self.open_session(&runner), Ok).map_err(|error| {
            convert_error(error, &format!("cannot connect to {server}"), "check the host, the port and the protocol")
        })?;
        let outcome = operation(session.as_mut(), &runner, &path);
        if matches!(outcome, Ok(_) | Err(SessionError::Rejected { .. })) {
            *slot = Some((session, Instant::now()));
        }
        outcome.map_err(|error| {
            convert_error(
                error,
                &format!("cannot {action} {server}/{path}"),
                "check the path, and the account's permissions on it",
            )
        })
    }
}

fn convert_error(session_error: SessionError, context: &str, rejection_fix: &str) -> Error {
    match session_error {
        SessionError::ConnectionLost(reason) => Error::new_transient(
            format!("{context}: {reason}"),
            "if it persists, check the server, its port and the network",
        ),
        SessionError::Rejected { reason, .. } => Error::new(format!("{context}: {reason}"), rejection_fix),
        SessionError::LocalIo(error) => {
            Error::new_transient(format!("{context}: on this machine, {error}"), "check the disk of stateDir")
        }
        SessionError::Other(cause) => cause.with_location(context),
    }
}

/// Returns false in place of a `Rejected` error if `path` does not exist.
fn ignore_not_found(
    session: &mut dyn Session,
    runner: &RequestRunner,
    path: &str,
    outcome: SessionResult<()>,
) -> SessionResult<bool> {
    match outcome {
        Err(SessionError::Rejected { .. }) if session.get_metadata(runner, path)?.is_none() => Ok(false),
        outcome => outcome.map(|()| true),
    }
}

fn create_directory_recursively(session: &mut dyn Session, runner: &RequestRunner, path: &str) -> SessionResult<()> {
    if path.is_empty() || path == "/" || session.is_directory(runner, path)? {
        return Ok(());
    }
    create_directory_recursively(session, runner, split_path(path).0)?;
    match session.create_directory(runner, path) {
        Err(SessionError::Rejected { .. }) if session.is_directory(runner, path)? => Ok(()),
        outcome => outcome,
    }
}

/// Returns the temporary path of the old file during a non-atomic replacement of `path`.
pub fn get_backup_path(path: &str) -> String {
    let (directory, name) = split_path(path);
    join_path(directory, &format!(".{name}.replaced"))
}

/// Replaces a file on a server whose rename cannot overwrite. The old file is deleted only after the new one is
/// renamed.
fn replace_via_backup(
    session: &mut dyn Session,
    runner: &RequestRunner,
    source_path: &str,
    destination_path: &str,
) -> SessionResult<()> {
    let backup_path = get_backup_path(destination_path);
    _ = session.delete_file(runner, &backup_path);
    session.rename_file(runner, destination_path, &backup_path, false)?;
    crate::runtime::check_failpoint!("remote_directory.after_backup_rename");
    match session.rename_file(runner, source_path, destination_path, false) {
        Ok(()) => {
            crate::runtime::check_failpoint!("remote_directory.before_backup_removal");
            session.delete_file(runner, &backup_path)
        }
        Err(error) => session.rename_file(runner, &backup_path, destination_path, false).and(Err(error)),
    }
}

impl Directory for RemoteDirectory {
    fn list_entries(&self, directory: &str, is_selected: &dyn Fn(&str) -> bool) -> Result<Option<Vec<Entry>>> {
        // Prevents path traversal through a name that the server returns.
        let is_selected = |name: &str| !matches!(name, "" | "." | "..") && !name.contains('/') && is_selected(name);
        self.run_with_session("list", directory, |session, runner, directory| {
            session.list_entries(runner, directory, &is_selected)
        })
    }

    fn get_metadata(&self, path: &str) -> Result<Option<FileMetadata>> {
        self.run_with_session("stat", path, |session, runner, path| session.get_metadata(runner, path))
    }

    fn fetch_file(&self, path: &str, temp_directory: &Path) -> Result<Option<File>> {
        self.run_with_session("download", path, |session, runner, path| {
            let mut temporary_file = tempfile::tempfile_in(temp_directory).map_err(SessionError::LocalIo)?;
            let outcome = session.download_file(runner, path, &mut temporary_file);
            temporary_file.rewind().map_err(SessionError::LocalIo)?;
            Ok(ignore_not_found(session, runner, path, outcome)?.then_some(temporary_file))
        })
    }

    fn create_directory(&self, directory: &str) -> Result<()> {
        self.run_with_session("create", directory, create_directory_recursively)
    }

    fn upload_file(&self, path: &str, content: &mut dyn Read) -> Result<()> {
        self.run_with_session("write", path, |session, runner, path| {
            session.upload_file(runner, path, content, false)
        })?;
        crate::runtime::check_failpoint!("remote_directory.after_upload");
        Ok(())
    }

    fn append_to_file(&self, path: &str, content: &mut dyn Read) -> Result<bool> {
        self.run_with_session("append to", path, |session, runner, path| {
            let is_appended = session.upload_file(runner, path, content, true)?;
            crate::runtime::check_failpoint!("remote_directory.after_append");
            Ok(is_appended)
        })
    }

    fn rename_file(&self, source_path: &str, destination_path: &str, should_replace: bool) -> Result<bool> {
        self.run_with_session(
            &format!("move {source_path} to"),
            destination_path,
            |session, runner, destination_path| {
                let source_path = join_path(&self.server.directory, source_path);
                let destination_exists = session.get_metadata(runner, destination_path)?.is_some();
                if destination_exists && !should_replace {
                    return Ok(false);
                }
                match session.rename_file(runner, &source_path, destination_path, should_replace) {
                    Err(SessionError::Rejected { .. })
                        if destination_exists && session.get_metadata(runner, &source_path)?.is_some() =>
                    {
                        replace_via_backup(session, runner, &source_path, destination_path)
                    }
                    outcome => outcome,
                }?;
                crate::runtime::check_failpoint!("remote_directory.after_rename");
                Ok(true)
            },
        )
    }

    fn delete_file(&self, path: &str) -> Result<()> {
        self.run_with_session("delete", path, |session, runner, path| {
            let outcome = session.delete_file(runner, path);
            crate::runtime::check_failpoint!("remote_directory.after_delete");
            ignore_not_found(session, runner, path, outcome).map(drop)
        })
    }

    fn copy_permissions(&self, source_path: &str, destination_path: &str) -> Result<()> {
        let source_path = join_path(&self.server.directory, source_path);
        self.run_with_session("set the permissions of", destination_path, |session, runner, destination_path| {
            match session.copy_permissions(runner, &source_path, destination_path) {
                Err(SessionError::Rejected { .. }) => Ok(()),
                outcome => outcome,
            }
        })
    }

    fn has_permissions(&self) -> bool {
        self.server.protocol == Protocol::Sftp
    }

    fn release_connection(&self) {
        // If another thread is using the connection, that thread closes it when its operation ends.
        if self.server.should_disconnect
            && let Ok(mut session) = self.session.try_lock()
        {
            *session = None;
        }
    }

    fn interrupt_transfers(&self) {
        std::mem::take(&mut *lock_mutex(&self.cancellation)).cancel();
    }
}
