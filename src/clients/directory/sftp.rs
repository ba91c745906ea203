//! A `Session` over SFTP. Reads and writes are pipelined, so that a transfer does not wait for each round trip.

use std::fs::File;
use std::io::{Read, Write};
use std::sync::Arc;

use futures_util::StreamExt;
use futures_util::stream::FuturesOrdered;
use russh::client::{Config, Handle, KeyboardInteractiveAuthResponse};
use russh::keys::PrivateKeyWithHashAlg;
use russh_sftp::client::RawSftpSession;
use russh_sftp::client::error::Error as SftpError;
use russh_sftp::protocol::{FileAttributes, FileType, OpenFlags, Packet, SftpHandle, StatusCode};
use tokio::net::TcpStream;

use super::contract::{Entry, EntryKind, FileMetadata};
use super::host_key::HostKeyVerifier;
use super::location::ServerConfig;
use super::session::{
    MAX_ENTRY_COUNT, RequestRunner, Session, SessionError, SessionResult, build_entry_limit_error, read_next_chunk,
};
use crate::diagnostics::{Error, Secret};

/// The maximum read or write size that every server must accept.
const CHUNK_BYTES: usize = 32 * 1024;
const MAX_IN_FLIGHT_REQUESTS: usize = 32;
const ATOMIC_RENAME_EXTENSION: &str = "posix-rename@openssh.com";

struct SftpSession {
    client: RawSftpSession,
    has_atomic_rename: bool,
    has_fsync: bool,
    _ssh: Handle<HostKeyVerifier>,
}

impl From<russh::Error> for SessionError {
    fn from(error: russh::Error) -> Self {
        match error {
            russh::Error::NoCommonAlgo { .. } => {
                Self::Other(Error::new(error, "enable current SSH algorithms on the server"))
            }
            _ => Self::ConnectionLost(error.to_string()),
        }
    }
}

impl From<SftpError> for SessionError {
    fn from(error: SftpError) -> Self {
        match error {
            SftpError::Status(status) => Self::Rejected {
                is_unsupported: status.status_code == StatusCode::OpUnsupported,
                reason: if status.error_message.is_empty() {
                    status.status_code.to_string()
                } else {
                    status.error_message
                },
            },
            error => Self::ConnectionLost(format!("the connection failed ({error})")),
        }
    }
}

/// Verifies the host key, authenticates, and starts the SFTP subsystem on `socket`.
pub fn open_session(
    server: &ServerConfig,
    socket: TcpStream,
    runner: &RequestRunner,
) -> SessionResult<Box<dyn Session>> {
    let verifier = HostKeyVerifier::from_server(server).map_err(SessionError::Other)?;
    let mut config = Config::default();
    config.preferred.key.to_mut().sort_by_key(|algorithm| !verifier.has_algorithm(algorithm));
    let mut ssh = runner.run_request(russh::client::connect_stream(Arc::new(config), socket, verifier))?;
    if !authenticate_user(&mut ssh, server, runner)? {
        let fix = "check the user, and `password` or `privateKeyFile`";
        return Err(SessionError::Other(Error::new("the login was refused", fix)));
    }
    let channel = runner.run_request(ssh.channel_open_session())?;
    runner.run_request(channel.request_subsystem(true, "sftp"))?;
    let client = RawSftpSession::new(channel.into_stream());
    // `runner` enforces the effective timeout. The library's must be longer, since a request can be queued behind all
    // other in-flight requests.
    client.set_timeout((server.timeout.as_secs() + 1) * MAX_IN_FLIGHT_REQUESTS as u64);
    let extensions = runner.run_request(client.init())?.extensions;
    let has_atomic_rename = extensions.contains_key(ATOMIC_RENAME_EXTENSION);
    let has_fsync = extensions.contains_key("fsync@openssh.com");
    Ok(Box::new(SftpSession { client, has_atomic_rename, has_fsync, _ssh: ssh }))
}

fn authenticate_user(
    ssh: &mut Handle<HostKeyVerifier>,
    server: &ServerConfig,
    runner: &RequestRunner,
) -> SessionResult<bool> {
    let user = &server.user;
    if let Some(path) = &server.key_file {
        let key = russh::keys::load_secret_key(path, server.key_passphrase.as_ref().map(Secret::expose_secret))
            .map_err(|error| {
                let message = format!("cannot use the key {}: {error}", path.display());
                SessionError::Other(Error::new(
                    message,
                    "check `privateKeyFile`, and `privateKeyPassphrase` if it has one",
                ))
            })?;
        let hash =
            if key.algorithm().is_rsa() { runner.run_request(ssh.best_supported_rsa_hash())?.flatten() } else { None };
        if runner
            .run_request(ssh.authenticate_publickey(user, PrivateKeyWithHashAlg::new(Arc::new(key), hash)))?
            .success()
        {
            return Ok(true);
        }
    }
    let Some(password) = server.password.as_ref().map(Secret::expose_secret) else { return Ok(false) };
    if runner.run_request(ssh.authenticate_password(user, password))?.success() {
        return Ok(true);
    }
    // Many servers accept a password only through keyboard-interactive authentication.
    let mut response = runner.run_request(ssh.authenticate_keyboard_interactive_start(user, None))?;
    for _ in 0..3 {
        let KeyboardInteractiveAuthResponse::InfoRequest { prompts, .. } = &response else { break };
        response = runner
            .run_request(ssh.authenticate_keyboard_interactive_respond(vec![password.to_owned(); prompts.len()]))?;
    }
    Ok(matches!(response, KeyboardInteractiveAuthResponse::Success))
}

/// Maps an error response with status `code` to `None`.
fn ignore_status<T>(code: StatusCode, response: Result<T, SftpError>) -> SessionResult<Option<T>> {
    match response {
        Err(SftpError::Status(status)) if status.status_code == code => Ok(None),
        response => Ok(Some(response?)),
    }
}

fn get_entry_kind(attributes: &FileAttributes) -> Option<EntryKind> {
    let modified_at = i64::from(attributes.mtime.unwrap_or(0)) * 1_000_000_000;
    let file =
        EntryKind::File(FileMetadata { size: attributes.size.unwrap_or(0), modified_at, ..FileMetadata::default() });
    match attributes.file_type() {
        FileType::Dir => Some(EntryKind::Directory),
        FileType::Symlink => Some(EntryKind::Link),
        FileType::File => Some(file),
        // Some servers report permissions without the file type bits.
        FileType::Other => (attributes.permissions.unwrap_or(0) & libc::S_IFMT == 0).then_some(file),
    }
}

impl SftpSession {
    /// Runs `operation` and then closes `handle`, unless the connection is no longer usable.
    fn run_with_handle<T>(
        &self,
        runner: &RequestRunner,
        handle: &SftpHandle,
        operation: impl FnOnce() -> SessionResult<T>,
    ) -> SessionResult<T> {
        let outcome = operation();
        if matches!(outcome, Ok(_) | Err(SessionError::Rejected { .. })) {
            runner.run_request(self.client.close(handle))?;
        }
        outcome
    }

    fn read_file_content(
        &self,
        runner: &RequestRunner,
        handle: &SftpHandle,
        output_file: &mut File,
    ) -> SessionResult<()> {
        let (mut received_bytes, mut next_chunk_size) = (0, CHUNK_BYTES);
        loop {
            let size = runner.run_request(self.client.fstat(handle))?.attrs.size.unwrap_or(0);
            let (chunk_size, mut pending_reads) = (next_chunk_size, FuturesOrdered::new());
            // The last offset is at or past `size`, so that its read detects end of file.
            let mut offsets = (received_bytes..size.max(received_bytes) + chunk_size as u64).step_by(chunk_size);
            loop {
                pending_reads.extend(
                    offsets
                        .by_ref()
                        .take(MAX_IN_FLIGHT_REQUESTS - pending_reads.len())
                        .map(|offset| self.client.read(handle, offset, chunk_size as u32)),
                );
                let Some(response) = runner.run_future(pending_reads.next())? else { break };
                let Some(chunk) = ignore_status(StatusCode::Eof, response)?.filter(|chunk| !chunk.data.is_empty())
                else {
                    return Ok(());
                };
                output_file.write_all(&chunk.data).map_err(SessionError::LocalIo)?;
                received_bytes += chunk.data.len() as u64;
                // A short read invalidates the offsets of the pending reads.
                if chunk.data.len() != chunk_size {
                    next_chunk_size = chunk.data.len().clamp(512, CHUNK_BYTES);
                    break;
                }
            }
            while runner.run_future(pending_reads.next())?.is_some() {}
        }
    }
}

impl Session for SftpSession {
    fn send_ping(&mut self, runner: &RequestRunner) -> SessionResult<()> {
        runner.run_request(self.client.realpath(".")).map(drop)
    }

    fn list_entries(
        &mut self,
        runner: &RequestRunner,
        directory: &str,
        is_selected: &dyn Fn(&str) -> bool,
    ) -> SessionResult<Option<Vec<Entry>>> {
        let open_response =
            runner.run_future(self.client.opendir(if directory.is_empty() { "." } else { directory }))?;
        let Some(open_response) = ignore_status(StatusCode::NoSuchFile, open_response)? else { return Ok(None) };
        self.run_with_handle(runner, &open_response.handle, || {
            let (mut entries, mut entry_count) = (Vec::new(), 0);
            while let Some(page) =
                ignore_status(StatusCode::Eof, runner.run_future(self.client.readdir(&open_response.handle))?)?
            {
                entry_count += page.files.len().max(1);
                if entry_count > MAX_ENTRY_COUNT {
                    return Err(build_entry_limit_error());
                }
                for file in page.files.into_iter().filter(|file| is_selected(&file.filename)) {
                    let has_invalid_name = file.filename.contains(char::REPLACEMENT_CHARACTER);
                    let kind =
                        if has_invalid_name { Some(EntryKind::InvalidName) } else { get_entry_kind(&file.attrs) };
                    entries.extend(kind.map(|kind| Entry { name: file.filename, kind }));
                }
            }
            Ok(Some(entries))
        })
    }

    fn get_metadata(&mut self, runner: &RequestRunner, path: &str) -> SessionResult<Option<FileMetadata>> {
        match ignore_status(StatusCode::NoSuchFile, runner.run_future(self.client.lstat(path))?)?
            .and_then(|response| get_entry_kind(&response.attrs))
        {
            Some(EntryKind::File(metadata)) => Ok(Some(metadata)),
            _ => Ok(None),
        }
    }

    fn is_directory(&mut self, runner: &RequestRunner, path: &str) -> SessionResult<bool> {
        Ok(ignore_status(StatusCode::NoSuchFile, runner.run_future(self.client.stat(path))?)?
            .is_some_and(|response| response.attrs.is_dir()))
    }

    fn download_file(&mut self, runner: &RequestRunner, path: &str, output_file: &mut File) -> SessionResult<()> {
        let handle = runner.run_request(self.client.open(path, OpenFlags::READ, FileAttributes::empty()))?.handle;
        self.run_with_handle(runner, &handle, || self.read_file_content(runner, &handle, output_file))
    }

    fn upload_file(
        &mut self,
        runner: &RequestRunner,
        path: &str,
        content: &mut dyn Read,
        should_append: bool,
    ) -> SessionResult<bool> {
        let mut offset =
            if should_append { self.get_metadata(runner, path)?.map_or(0, |metadata| metadata.size) } else { 0 };
        let flags =
            OpenFlags::WRITE | OpenFlags::CREATE | if should_append { OpenFlags::APPEND } else { OpenFlags::TRUNCATE };
        let handle = runner.run_request(self.client.open(path, flags, FileAttributes::empty()))?.handle;
        self.run_with_handle(runner, &handle, || {
            let mut pending_writes = FuturesOrdered::new();
            loop {
                let chunk = read_next_chunk(content, CHUNK_BYTES)?;
                let length = chunk.len() as u64;
                let max_pending_count = if chunk.is_empty() { 0 } else { MAX_IN_FLIGHT_REQUESTS };
                if length > 0 {
                    pending_writes.push_back(self.client.write(&handle, offset, chunk));
                }
                while pending_writes.len() > max_pending_count {
                    runner.run_future(pending_writes.next())?.transpose()?;
                }
                if length == 0 {
                    return if self.has_fsync {
                        runner.run_request(self.client.fsync(&handle)).map(|_| true)
                    } else {
                        Ok(true)
                    };
                }
                offset += length;
            }
        })
    }

    fn create_directory(&mut self, runner: &RequestRunner, path: &str) -> SessionResult<()> {
        runner.run_request(self.client.mkdir(path, FileAttributes::empty())).map(drop)
    }

    fn rename_file(
        &mut self,
        runner: &RequestRunner,
        source_path: &str,
        destination_path: &str,
        should_replace: bool,
    ) -> SessionResult<()> {
        if !should_replace || !self.has_atomic_rename {
            return runner.run_request(self.client.rename(source_path, destination_path)).map(drop);
        }
        let paths =
            [source_path, destination_path].map(|path| [&(path.len() as u32).to_be_bytes(), path.as_bytes()].concat());
        match runner.run_request(self.client.extended(ATOMIC_RENAME_EXTENSION, paths.concat()))? {
            Packet::Status(status) if status.status_code == StatusCode::Ok => Ok(()),
            Packet::Status(status) => Err(SftpError::Status(status).into()),
            _ => Err(SftpError::UnexpectedPacket.into()),
        }
    }

    fn delete_file(&mut self, runner: &RequestRunner, path: &str) -> SessionResult<()> {
        runner.run_request(self.client.remove(path)).map(drop)
    }

    fn copy_permissions(
        &mut self,
        runner: &RequestRunner,
        source_path: &str,
        destination_path: &str,
    ) -> SessionResult<()> {
        let permissions =
            runner.run_request(self.client.stat(source_path))?.attrs.permissions.map(|mode| mode & 0o666 | 0o600);
        runner
            .run_request(
                self.client.setstat(destination_path, FileAttributes { permissions, ..FileAttributes::empty() }),
            )
            .map(drop)
    }
}
