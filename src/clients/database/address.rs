//! The parts of a PostgreSQL or MySQL URL, in JDBC or native format.

use std::net::IpAddr;
use std::path::{Path, PathBuf};

use url::Url;

use super::login::Login;
use super::parameters::{Parameters, percent_decode};
use super::tls::{Tls, require_readable_file};
use crate::diagnostics::{Error, Result, Secret};

/// The server, credentials and TLS settings of a connection.
#[derive(Debug)]
pub struct Address {
    /// A name, an IP address or the path of a socket.
    pub host: String,
    /// The address to connect to, instead of resolving `host`.
    pub host_ip: Option<IpAddr>,
    pub port: u16,
    pub database: String,
    pub user: Option<String>,
    pub password: Option<Secret>,
    pub tls: Tls,
    /// The only CAs to trust. Without it, the system's are trusted.
    pub ca_path: Option<PathBuf>,
    /// A certificate and its private key.
    pub client_identity: Option<(PathBuf, PathBuf)>,
}

impl Address {
    /// Also returns the dialect-specific parameters, which the caller must apply or reject.
    pub fn parse(login: &Login, default_port: u16, base_directory: &Path) -> Result<(Self, Parameters)> {
        // The error omits the URL, which may contain a password.
        let url = Url::parse(login.expose_native_url()).ok();
        let url = url.filter(|url| !url.cannot_be_a_base() && url.fragment().is_none() && !url.path().contains('@'));
        let url = url.filter(|url| !url.host_str().unwrap_or_default().contains(',')).ok_or_else(|| {
            Error::new(
                "is not a URL with one host, such as jdbc:mysql://host:3306/database",
                "correct the URL, and set a password with special characters in `password` instead",
            )
        })?;

        let mut parameters = Parameters::parse(url.query().unwrap_or_default());
        let url_host =
            url.host_str().map(|host| percent_decode(host.trim_matches(['[', ']']))).filter(|host| !host.is_empty());
        let host = parameters.take_text(&["host", "socket", "localSocket"]).or(url_host);
        let host = host.unwrap_or_else(|| "localhost".into());
        let host_ip: Option<IpAddr> = parameters.take_parsed(&["hostaddr"], "an IP address", |ip| ip.parse().ok())?;
        let port = parameters.take_parsed(&["port"], "a number", |port| port.parse().ok())?;
        let user =
            parameters.take_text(&["user"]).or(Some(percent_decode(url.username()))).filter(|user| !user.is_empty());
        let password = parameters.take_text(&["password"]).or(url.password().map(percent_decode)).map(Secret::new);
        let database = parameters.take_text(&["dbname", "database"]);

        let requested_tls = Tls::from_parameters(&mut parameters)?;
        let mut take_path = |names| parameters.take_text(names).filter(|path| !path.is_empty());
        let resolve_path = |name, path: Option<String>| {
            path.map(|path| require_readable_file(name, base_directory.join(path))).transpose()
        };
        let ca_path = take_path(&["sslrootcert", "ssl-ca", "serverSslCert"]);
        let requests_system_roots = ca_path.as_deref() == Some("system");
        let ca_path = resolve_path("sslrootcert", ca_path.filter(|_| !requests_system_roots))?;
        let client_identity = match (
            resolve_path("sslcert", take_path(&["sslcert"]))?,
            resolve_path("sslkey", take_path(&["sslkey"]))?,
        ) {
            (Some(certificate), Some(key)) => Some((certificate, key)),
            (None, None) => None,
            _ => return Err(Error::new("has only one of sslcert and sslkey", "set both, as PEM files")),
        };
        let is_loopback = host_ip.map_or_else(|| is_local_host(&host), |ip| ip.is_loopback());
        let tls = match requested_tls {
            // As in libpq: a public CA's certificate proves nothing without its host name.
            _ if requests_system_roots => Tls::VerifyHost,
            // As in libpq, a configured CA enables verification.
            Some(Tls::Required) if ca_path.is_some() => Tls::VerifyIssuer,
            Some(tls) => tls,
            None if is_loopback && ca_path.is_none() => Tls::Preferred,
            None => Tls::VerifyHost,
        };
        let address = Self {
            host,
            host_ip,
            port: port.or(url.port()).unwrap_or(default_port),
            database: database.unwrap_or_else(|| percent_decode(url.path().trim_start_matches('/'))),
            user: login.user.clone().or(user),
            password: login.password.clone().or(password),
            tls,
            ca_path,
            client_identity,
        };
        Ok((address, parameters))
    }

    /// Returns `host:port`, which is part of the stored database address.
    pub fn format_server(&self) -> String {
        format!("{}:{}", self.host, self.port)
    }

    /// Reads the trusted CA certificates as PEM. The result is empty if `tls` does not verify certificates.
    pub fn load_root_certificates(&self) -> std::io::Result<Vec<u8>> {
        self.tls.load_root_certificates(self.ca_path.as_deref())
    }
}

/// True for a Unix socket path, `localhost` or a loopback address.
pub fn is_local_host(host: &str) -> bool {
    host.starts_with('/') || host == "localhost" || host.parse().is_ok_and(|ip: IpAddr| ip.is_loopback())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse_address(url: &str) -> Result<Address> {
        let login = Login { url: Secret::new(url), ..Login::default() };
        Address::parse(&login, 1, Path::new("/etc")).map(|(address, _)| address)
    }

    #[test]
    fn tls_level_is_strongest_requested_by_url() {
        for (url, expected_tls) in [
            ("jdbc:mysql://db.example/shop?useUnicode=true", Tls::VerifyHost),
            ("postgres://127.0.0.1/shop", Tls::Preferred),
            ("postgres://[::1]/shop", Tls::Preferred),
            ("postgres://localhost/shop?host=db.example", Tls::VerifyHost),
            ("postgres://localhost/shop?hostaddr=192.0.2.1", Tls::VerifyHost),
            ("postgres://localhost/shop?sslrootcert=system&sslmode=require", Tls::VerifyHost),
            ("jdbc:postgresql://localhost/shop?ssl=true", Tls::VerifyHost),
            ("jdbc:postgresql://db.example/shop?ssl=true&sslmode=require", Tls::Required),
            ("jdbc:mysql://db.example/shop?useSSL=false", Tls::Off),
            ("jdbc:mysql://db.example/shop?useSSL=false&verifyServerCertificate=false", Tls::Off),
            ("jdbc:mysql://db.example/shop?useSSL=true&verifyServerCertificate=false", Tls::Required),
            ("jdbc:mysql://localhost/shop?verifyServerCertificate=true", Tls::VerifyHost),
            ("jdbc:mysql://db.example/shop?sslMode=PREFERRED&requireSSL=true", Tls::Required),
            ("jdbc:mysql://db.example/shop?sslMode=REQUIRED&verifyServerCertificate=true", Tls::VerifyIssuer),
            ("jdbc:mysql://db.example/shop?sslMode=VERIFY_CA", Tls::VerifyIssuer),
        ] {
            assert_eq!(parse_address(url).unwrap().tls, expected_tls, "{url}");
        }
    }

    #[test]
    fn password_is_decoded_and_invalid_url_is_not_printed() {
        assert_eq!(parse_address("postgres://me:p%40ss@h/db").unwrap().password.unwrap().expose_secret(), "p@ss");
        assert!(!parse_address("postgres://me:12/ab@h/db").unwrap_err().to_string().contains("12/ab"));
    }
}
