//! A `Session` over FTP, or over FTP with explicit TLS (FTPS).

use std::collections::HashSet;
use std::fs::File;
use std::io::{Read, Write};
use std::net::SocketAddr;
use std::sync::Arc;

use chrono::NaiveDateTime;
use suppaftp::tokio::{AsyncRustlsConnector, AsyncRustlsFtpStream};
use suppaftp::types::FileType;
use suppaftp::{FtpError, FtpResult, Mode, Status};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::TcpStream;

use super::certificate::CertificateVerifier;
use super::contract::{Entry, EntryKind, FileMetadata};
use super::ftp_listing::{LineParser, parse_list_line, parse_mlsd_line};
use super::location::{Protocol, ServerConfig};
use super::path::join_path;
use super::session::{
    MAX_ENTRY_COUNT, RequestRunner, Session, SessionError, SessionResult, build_entry_limit_error, read_next_chunk,
};
use crate::diagnostics::{Error, Secret, text};

const CHUNK_BYTES: usize = 64 * 1024;
const MAX_LINE_BYTES: u64 = 4096;

struct FtpSession {
    client: AsyncRustlsFtpStream,
    /// The base of the absolute paths in commands. Relative paths are unusable, since listing a directory changes the
    /// working directory.
    home_directory: String,
    has_mlst: bool,
    /// True until the server rejects MLSD.
    has_mlsd: bool,
}

/// The result of one listing command.
struct Listing {
    /// In the server's order.
    entries: Vec<Entry>,
    /// The server's reply, if it reports that the listing is incomplete.
    truncation_reply: Option<String>,
}

impl From<FtpError> for SessionError {
    fn from(error: FtpError) -> Self {
        let FtpError::UnexpectedResponse(response) = error else {
            return Self::ConnectionLost(format!("the connection failed ({error})"));
        };
        let reply = text::truncate_text(String::from_utf8_lossy(&response.body).trim(), 300).into_owned();
        match response.code() {
            // 450 means that one file is busy. The other 4xx codes apply to the connection or the whole server.
            code @ (450 | 500..=599) => Self::Rejected { reason: reply, is_unsupported: matches!(code, 500..=509) },
            _ => Self::ConnectionLost(reply),
        }
    }
}

/// Negotiates TLS on `socket` if the protocol is FTPS, logs in, and selects binary transfers.
pub fn open_session(
    server: &ServerConfig,
    socket: TcpStream,
    runner: &RequestRunner,
) -> SessionResult<Box<dyn Session>> {
    let peer = socket.peer_addr()?;
    // Data connections use the control connection's peer. The address in a PASV reply is often private, and could be
    // that of any host.
    let mut client = runner.run_request(AsyncRustlsFtpStream::connect_with_stream(socket))?.passive_stream_builder(
        move |advertised_address| {
            Box::pin(async move {
                let socket = TcpStream::connect(SocketAddr::new(peer.ip(), advertised_address.port())).await;
                socket.and_then(|socket| socket.set_nodelay(true).map(|()| socket)).map_err(FtpError::Io)
            })
        },
    );
    if !server.is_passive {
        client = client.active_mode(server.timeout);
    } else if peer.is_ipv6() {
        client.set_mode(Mode::ExtendedPassive);
    }
    if server.protocol == Protocol::Ftps {
        let verifier = CertificateVerifier::from_trust_policy(&server.trust).map_err(SessionError::Other)?;
        let tls_config = Arc::new(verifier.build_client_config().map_err(SessionError::Other)?);
        let connector = AsyncRustlsConnector::from(suppaftp::tokio_rustls::TlsConnector::from(tls_config));
        let handshake_result = runner.run_request(client.into_secure(connector, &server.host));
        client = handshake_result
            .map_err(|error| verifier.verification_error.get().cloned().map_or(error, SessionError::Other))?;
    }
    let password = server.password.as_ref().map_or("", Secret::expose_secret);
    runner.run_request(client.login(server.user.as_str(), password)).map_err(|error| match error {
        SessionError::Rejected { reason, .. } => {
            let fix = "check the user and `password`, and whether the server requires ftps:";
            SessionError::Other(Error::new(format!("the login was refused ({reason})"), fix))
        }
        error => error,
    })?;
    // The reply is ignored: most servers use UTF-8 by default, and some reject this command.
    _ = runner.run_future(client.opts("UTF8", Some("ON")))?;
    runner.run_request(client.transfer_type(FileType::Binary))?;
    let home_directory = runner.run_request(client.pwd())?;
    let has_mlst = runner.run_future(client.mlst(None))?.is_ok();
    Ok(Box::new(FtpSession { client, home_directory, has_mlst, has_mlsd: true }))
}

/// Maps reply 550, the only indication of a missing path in FTP, to `None`.
fn ignore_not_found<T>(result: FtpResult<T>) -> SessionResult<Option<T>> {
    match result {
        Err(FtpError::UnexpectedResponse(response)) if response.status == Status::FileUnavailable => Ok(None),
        result => Ok(Some(result?)),
    }
}

impl FtpSession {
    fn get_absolute_path(&self, path: &str) -> String {
        join_path(&self.home_directory, path)
    }

    fn query_metadata(&mut self, runner: &RequestRunner, path: &str, size: u64) -> SessionResult<Option<FileMetadata>> {
        if path.contains(char::is_control) {
            return Ok(None);
        }
        let Some(time) = ignore_not_found(runner.run_future(self.client.mdtm(self.get_absolute_path(path)))?)? else {
            return Ok(None);
        };
        let modified_at =
            time.to_string().parse::<NaiveDateTime>().ok().and_then(|time| time.and_utc().timestamp_nanos_opt());
        Ok(Some(FileMetadata { size, modified_at: modified_at.unwrap_or(0), ..FileMetadata::default() }))
    }

    /// Lists the working directory, since many servers interpret a path argument of LIST as a pattern.
    fn run_listing(&mut self, runner: &RequestRunner, command: &str, parse_line: LineParser) -> SessionResult<Listing> {
        let (_, mut stream) = runner
            .run_request(self.client.custom_data_command(command, &[Status::AboutToSend, Status::AlreadyOpen]))?;
        // Reading through `stream` itself would consume the final reply and discard its text.
        let (mut lines, mut line, mut entries) = (BufReader::new(stream.get_mut()), Vec::new(), Vec::new());
        let mut line_count = 0;
        while runner.run_request((&mut lines).take(MAX_LINE_BYTES).read_until(b'\n', &mut line))? > 0 {
            line_count += 1;
            if line_count > MAX_ENTRY_COUNT {
                return Err(build_entry_limit_error());
            }
            let text = String::from_utf8_lossy(&line);
            entries
                .extend(Some(text.trim_end_matches(['\r', '\n'])).filter(|text| !text.is_empty()).and_then(parse_line));
            line.clear();
        }
        _ = runner.run_future(stream.get_mut().shutdown())?;
        // Only the text of the final reply indicates truncation, and `finish` does not return it. Therefore the NOOP
        // call receives that reply, and `finish` receives the reply to NOOP.
        let expected_statuses = [Status::ClosingDataConnection, Status::RequestedFileActionOk, Status::CommandOk];
        let first_reply = runner.run_future(self.client.custom_command("NOOP", &expected_statuses))?;
        let second_reply = runner.run_future(stream.finish())?;
        let reply = first_reply?;
        match second_reply {
            Err(FtpError::UnexpectedResponse(_)) if reply.status != Status::CommandOk => {}
            second_reply => second_reply?,
        }
        let reply = String::from_utf8_lossy(&reply.body);
        let truncation_reply = reply.lines().find(|line| line.to_ascii_lowercase().contains("truncat"));
        Ok(Listing {
            entries,
            truncation_reply: truncation_reply.map(|line| text::truncate_text(line.trim(), 200).into_owned()),
        })
    }

    fn list_working_directory(&mut self, runner: &RequestRunner) -> SessionResult<Vec<Entry>> {
        let machine_listing = match self.has_mlsd.then(|| self.run_listing(runner, "MLSD", parse_mlsd_line)) {
            Some(Err(SessionError::Rejected { is_unsupported, .. })) => {
                self.has_mlsd = !is_unsupported;
                None
            }
            listing => listing.transpose()?,
        };
        let listing = machine_listing.map_or_else(|| self.run_listing(runner, "LIST", parse_list_line), Ok)?;
        match listing.truncation_reply {
            Some(reply) => self.extend_truncated_listing(runner, listing.entries, &reply),
            None => Ok(listing.entries),
        }
    }

    /// Adds the listings in ascending and descending name order, which are complete if they overlap. Otherwise also
    /// adds the newest and oldest entries. Patterns cannot partition the directory, since Pure-FTPd applies its limit
    /// before it matches them.
    fn extend_truncated_listing(
        &mut self,
        runner: &RequestRunner,
        mut entries: Vec<Entry>,
        reply: &str,
    ) -> SessionResult<Vec<Entry>> {
        let mut list_sorted = |command| match self.run_listing(runner, command, parse_list_line) {
            Err(SessionError::Rejected { .. }) => Ok(Vec::new()),
            listing => listing.map(|listing| listing.entries),
        };
        let (ascending_entries, descending_entries) = (list_sorted("LIST")?, list_sorted("LIST -r")?);
        let is_complete = matches!(&descending_entries[..], [last_entry, .., first_entry]
            if last_entry.name > first_entry.name && ascending_entries.iter().any(|entry| entry.name == first_entry.name));
        entries.extend(ascending_entries.into_iter().chain(descending_entries));
        if !is_complete {
            entries.extend(list_sorted("LIST -t")?);
            entries.extend(list_sorted("LIST -tr")?);
            let message = format!("the server truncated the listing ({reply}), so some files may not be read");
            let fix = "move old files out of the directory, or raise the server's limit (LimitRecursion in Pure-FTPd)";
            entries.push(Entry { name: "(truncated)".to_owned(), kind: EntryKind::Omitted(Error::new(message, fix)) });
        }
        let mut names = HashSet::new();
        entries.retain(|entry| names.insert(entry.name.clone()));
        Ok(entries)
    }
}

impl Session for FtpSession {
    fn send_ping(&mut self, runner: &RequestRunner) -> SessionResult<()> {
        runner.run_request(self.client.noop())
    }

    fn list_entries(
        &mut self,
        runner: &RequestRunner,
        directory: &str,
        is_selected: &dyn Fn(&str) -> bool,
    ) -> SessionResult<Option<Vec<Entry>>> {
        if !self.is_directory(runner, directory)? {
            return Ok(None);
        }
        let mut entries = self.list_working_directory(runner)?;
        entries.retain(|entry| matches!(entry.kind, EntryKind::Omitted(_)) || is_selected(&entry.name));
        for entry in &mut entries {
            let EntryKind::File(metadata) = entry.kind else { continue };
            let path = join_path(directory, &entry.name);
            // The result must equal that of `get_metadata`, and MDTM can differ from MLSD in precision and time zone.
            let metadata = match metadata {
                _ if entry
                    .name
                    .contains(|character: char| character.is_control() || character == char::REPLACEMENT_CHARACTER) =>
                {
                    None
                }
                metadata if self.has_mlst && metadata.modified_at != 0 => Some(metadata),
                metadata if self.has_mlst || metadata.size == 0 => self.get_metadata(runner, &path)?,
                metadata => self.query_metadata(runner, &path, metadata.size)?,
            };
            entry.kind = metadata.map_or(EntryKind::InvalidName, EntryKind::File);
        }
        Ok(Some(entries))
    }

    fn get_metadata(&mut self, runner: &RequestRunner, path: &str) -> SessionResult<Option<FileMetadata>> {
        if self.has_mlst {
            let line = ignore_not_found(runner.run_future(self.client.mlst(Some(&self.get_absolute_path(path))))?)?;
            match line.as_deref().and_then(parse_mlsd_line).map(|entry| entry.kind) {
                Some(EntryKind::File(metadata)) if metadata.modified_at != 0 => return Ok(Some(metadata)),
                // The server omits facts that SIZE and MDTM supply.
                Some(EntryKind::File(_) | EntryKind::Omitted(_)) => {}
                _ => return Ok(None),
            }
        }
        match ignore_not_found(runner.run_future(self.client.size(self.get_absolute_path(path)))?)? {
            Some(size) => self.query_metadata(runner, path, size as u64),
            None => Ok(None),
        }
    }

    fn is_directory(&mut self, runner: &RequestRunner, path: &str) -> SessionResult<bool> {
        Ok(!path.contains(char::is_control)
            && ignore_not_found(runner.run_future(self.client.cwd(self.get_absolute_path(path)))?)?.is_some())
    }

    fn download_file(&mut self, runner: &RequestRunner, path: &str, output_file: &mut File) -> SessionResult<()> {
        let mut stream = runner.run_request(self.client.retr_as_stream(self.get_absolute_path(path)))?;
        let mut chunk = vec![0; CHUNK_BYTES];
        let mut received_bytes = 0;
        while let length @ 1.. = runner.run_request(stream.read(&mut chunk))? {
            output_file.write_all(&chunk[..length]).map_err(SessionError::LocalIo)?;
            received_bytes += length;
        }
        runner.run_request(stream.finish())?;
        // A closed data connection is indistinguishable from end of file, and a server that has written every byte to
        // its socket reports success.
        match runner.run_request(self.client.size(self.get_absolute_path(path)))? {
            size if size > received_bytes => {
                Err(SessionError::ConnectionLost(format!("only {received_bytes} of its {size} bytes were received")))
            }
            _ => Ok(()),
        }
    }

    fn upload_file(
        &mut self,
        runner: &RequestRunner,
        path: &str,
        content: &mut dyn Read,
        should_append: bool,
    ) -> SessionResult<bool> {
        let path = self.get_absolute_path(path);
        let mut stream = match should_append {
            true => match runner.run_future(self.client.append_with_stream(path))? {
                // ProFTPD replies 451 unless `AllowStoreRestart` is on.
                Err(FtpError::UnexpectedResponse(_)) => return Ok(false),
                stream => stream?,
            },
            false => runner.run_request(self.client.put_with_stream(path))?,
        };
        loop {
            match read_next_chunk(content, CHUNK_BYTES)? {
                chunk if chunk.is_empty() => return runner.run_request(stream.finish()).map(|()| true),
                chunk => runner.run_request(stream.write_all(&chunk))?,
            }
        }
    }

    fn create_directory(&mut self, runner: &RequestRunner, path: &str) -> SessionResult<()> {
        runner.run_request(self.client.mkdir(self.get_absolute_path(path)))
    }

    fn rename_file(
        &mut self,
        runner: &RequestRunner,
        source_path: &str,
        destination_path: &str,
        _should_replace: bool,
    ) -> SessionResult<()> {
        runner.run_request(
            self.client.rename(self.get_absolute_path(source_path), self.get_absolute_path(destination_path)),
        )
    }

    fn delete_file(&mut self, runner: &RequestRunner, path: &str) -> SessionResult<()> {
        runner.run_request(self.client.rm(self.get_absolute_path(path)))
    }
}
