//! The address of a local or remote directory, and the credentials for it.

use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use crate::diagnostics::{Error, Secret};

/// The parsed address of a directory. `open_directory` provides access to it.
#[derive(Clone, Debug)]
pub enum Location {
    Local(PathBuf),
    /// A local directory whose paths must be inside `sandbox_root`, and must not traverse a symbolic link below it.
    Sandboxed {
        sandbox_root: PathBuf,
        path: PathBuf,
    },
    Remote(Arc<ServerConfig>),
}

/// The scheme of a remote URI. `Ftps` is FTP with explicit TLS.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Protocol {
    Ftp,
    Ftps,
    Sftp,
}

impl Protocol {
    /// Returns the port for a URI that specifies none.
    pub fn get_default_port(self) -> u16 {
        match self {
            Self::Ftp => 21,
            Self::Ftps => 2222,
            Self::Sftp => 22,
        }
    }
}

/// The connection settings of a remote directory. `Display` omits `directory` and the secrets.
#[derive(Debug)]
pub struct ServerConfig {
    pub protocol: Protocol,
    pub host: String,
    pub port: u16,
    /// Relative to the login directory, unless it begins with `/`.
    pub directory: String,
    pub user: String,
    pub password: Option<Secret>,
    pub key_file: Option<PathBuf>,
    pub key_passphrase: Option<Secret>,
    pub trust: TrustPolicy,
    pub is_passive: bool,
    /// The connection is closed after each poll or publication.
    pub should_disconnect: bool,
    /// The maximum time to wait for one response from the server.
    pub timeout: Duration,
}

/// How the server's identity is verified.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum TrustPolicy {
    /// The system's certificate authorities, or the default `known_hosts` files.
    System,
    /// A `caFile` or a `knownHostsFile`.
    File(PathBuf),
    Fingerprint(String),
    Unverified,
}

impl Location {
    /// Returns `None` for a remote directory.
    pub fn get_local_path(&self) -> Option<&Path> {
        match self {
            Self::Local(path) | Self::Sandboxed { path, .. } => Some(path),
            Self::Remote(_) => None,
        }
    }

    /// Returns the warning that `rowcast check` prints for an unencrypted or unverified connection.
    pub fn get_security_warning(&self) -> Option<Error> {
        let Self::Remote(server) = self else { return None };
        let (message, fix) = match (server.protocol, &server.trust) {
            (Protocol::Ftp, _) => ("FTP transmits the password and the files unencrypted", "use ftps: or sftp:"),
            (_, TrustPolicy::Unverified) => {
                ("the server's identity is not checked", "remove `strictHostKeyChecking=no`")
            }
            _ => return None,
        };
        Some(Error::new(message, fix))
    }
}

/// Omits the password and the key passphrase.
impl fmt::Display for Location {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Local(path) | Self::Sandboxed { path, .. } => path.display().fmt(f),
            Self::Remote(server) => write!(f, "{server}/{}", server.directory),
        }
    }
}

impl fmt::Display for ServerConfig {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let scheme = match self.protocol {
            Protocol::Ftp => "ftp",
            Protocol::Ftps => "ftps",
            Protocol::Sftp => "sftp",
        };
        let (opening_bracket, closing_bracket) = if self.host.contains(':') { ("[", "]") } else { ("", "") };
        write!(f, "{scheme}://{}@{opening_bracket}{}{closing_bracket}:{}", self.user, self.host, self.port)
    }
}

/// Parses `HOST` or `HOST:PORT`. An IPv6 address is written in brackets, and returned without them.
pub fn parse_host_and_port(address: &str) -> Option<(String, Option<u16>)> {
    let (host, port) = match address.rsplit_once(':').filter(|_| !address.ends_with(']')) {
        Some((host, port)) => (host, Some(port.parse().ok().filter(|port| *port != 0)?)),
        None => (address, None),
    };
    match url::Host::parse(host).ok()? {
        url::Host::Ipv6(address) => Some((address.to_string(), port)),
        host => Some((host.to_string(), port)),
    }
}
