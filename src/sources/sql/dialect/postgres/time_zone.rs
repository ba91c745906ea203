//! Finds the time zone that the server assigns to a client that requests none, such as psql.
//!
//! sqlx always requests UTC in its startup message, and after that no query can reveal the default. So sqlx logs in
//! once through an in-process relay that removes the request.

use std::io;
use std::time::Duration;

use sqlx::postgres::PgSslMode;
use sqlx::{ConnectOptions, Connection, Executor, Row};
use sqlx_core::net::tls::{self, CertificateInput, TlsConfig};
use sqlx_core::net::{Socket, WithSocket};
use tokio::io::AsyncReadExt;
use tokio::net::{TcpStream, UnixListener, UnixStream};

use crate::clients::database::{Address, PostgresUrl, Tls};

const SSL_REQUEST: [u8; 8] = [0, 0, 0, 8, 4, 210, 22, 47];
const TIME_ZONE_REQUEST: &[u8] = b"TimeZone\0UTC\0";
const CLOSE_TIMEOUT: Duration = Duration::from_secs(1);

/// Opens and closes one additional connection to the server of `url`.
pub async fn query_default_time_zone(url: &PostgresUrl) -> sqlx::Result<String> {
    // An abstract socket needs no writable directory.
    let directory = format!("\0rowcast-{:032x}", fastrand::u128(..));
    let listener = UnixListener::bind(format_socket_path(&directory, url.address.port))?;
    let query = async {
        let mut connection = url.options.clone().socket(&directory).ssl_mode(PgSslMode::Disable).connect().await?;
        let time_zone: String = connection.fetch_one("SHOW TimeZone").await?.try_get_unchecked(0)?;
        connection.close().await?;
        Ok(time_zone)
    };
    match tokio::join!(query, Relay(listener).connect_to_server(&url.address)) {
        // sqlx's error reports only that the relay closed the connection.
        (Err(sqlx::Error::Io(_)), Err(cause)) => Err(cause),
        (time_zone, _) => time_zone,
    }
}

fn format_socket_path(directory: &str, port: u16) -> String {
    format!("{directory}/.s.PGSQL.{port}")
}

/// Forwards the one connection that sqlx makes to this listener.
struct Relay(UnixListener);

impl Relay {
    async fn connect_to_server(self, address: &Address) -> sqlx::Result<()> {
        if address.host.starts_with('/') {
            let server = UnixStream::connect(format_socket_path(&address.host, address.port)).await?;
            return self.negotiate_tls(server, address).await;
        }
        let host = address.host_ip.map_or_else(|| address.host.clone(), |ip| ip.to_string());
        let server = TcpStream::connect((host, address.port)).await?;
        server.set_nodelay(true)?;
        self.negotiate_tls(server, address).await
    }

    /// Applies the same TLS checks as sqlx's own connections.
    async fn negotiate_tls<S: Socket>(self, mut server: S, address: &Address) -> sqlx::Result<()> {
        let mut response = *b"N";
        if address.tls != Tls::Off {
            write_bytes(&mut server, &SSL_REQUEST).await?;
            if read_bytes(&mut server, &mut response).await? == 0 {
                return Err(io::Error::from(io::ErrorKind::UnexpectedEof).into());
            }
        }
        match response {
            [b'S'] => {}
            [b'N'] if address.tls <= Tls::Preferred => return self.with_socket(server).await,
            [b'N'] => return Err(sqlx::Error::Tls("server does not support TLS".into())),
            _ => return Err(io::Error::other("the server's response to the TLS request is invalid").into()),
        }
        let roots = CertificateInput::Inline(address.load_root_certificates()?);
        let (certificate, key) = address.client_identity.clone().unzip();
        let (certificate, key) = (certificate.map(CertificateInput::File), key.map(CertificateInput::File));
        let config = TlsConfig {
            accept_invalid_certs: address.tls < Tls::VerifyIssuer,
            accept_invalid_hostnames: address.tls < Tls::VerifyHost,
            root_cert_path: Some(&roots),
            client_cert_path: certificate.as_ref(),
            client_key_path: key.as_ref(),
        };
        let connector = tls::connector(config).await?;
        tls::handshake(server, &address.host, &connector, self).await?
    }
}

impl WithSocket for Relay {
    type Output = sqlx::Result<()>;

    async fn with_socket<S: Socket>(self, mut server: S) -> sqlx::Result<()> {
        let mut client = accept_own_connection(self.0).await?;
        write_bytes(&mut server, &read_startup_message(&mut client).await?).await?;
        let (mut request, mut response) = (vec![0; 4096], vec![0; 4096]);
        loop {
            tokio::select! {
                length = read_bytes(&mut client, &mut request) => match length? {
                    0 => break,
                    length => write_bytes(&mut server, &request[..length]).await?,
                },
                length = read_bytes(&mut server, &mut response) => match length? {
                    0 => return Ok(()),
                    length => write_bytes(&mut client, &response[..length]).await?,
                },
            }
        }
        // The session counts towards the role's connection limit until the server has closed it.
        let wait_for_close = async {
            server.shutdown().await?;
            read_bytes(&mut server, &mut response).await
        };
        _ = tokio::time::timeout(CLOSE_TIMEOUT, wait_for_close).await;
        Ok(())
    }
}

/// Accepts a connection from this process only. Any local process can connect to an abstract socket, and would
/// otherwise obtain a transport that is authenticated with the client certificate.
async fn accept_own_connection(listener: UnixListener) -> io::Result<UnixStream> {
    loop {
        let (stream, _) = listener.accept().await?;
        if stream.peer_cred()?.pid() == Some(std::process::id().cast_signed()) {
            return Ok(stream);
        }
    }
}

/// Returns the client's startup message without `TIME_ZONE_REQUEST`.
async fn read_startup_message(client: &mut UnixStream) -> io::Result<Vec<u8>> {
    let mut message = vec![0; client.read_u32().await? as usize];
    client.read_exact(&mut message[4..]).await?;
    if let Some(start) = memchr::memmem::rfind(&message, TIME_ZONE_REQUEST) {
        message.drain(start..start + TIME_ZONE_REQUEST.len());
    }
    let length = message.len() as u32;
    message[..4].copy_from_slice(&length.to_be_bytes());
    Ok(message)
}

async fn read_bytes(socket: &mut impl Socket, mut buffer: &mut [u8]) -> io::Result<usize> {
    Socket::read(socket, &mut buffer).await
}

async fn write_bytes(socket: &mut impl Socket, mut bytes: &[u8]) -> io::Result<()> {
    while !bytes.is_empty() {
        bytes = &bytes[socket.write(bytes).await?..];
    }
    socket.flush().await
}
