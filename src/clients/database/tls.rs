//! The TLS level that a URL requests, and the certificate authorities that a connection trusts.

use std::path::{Path, PathBuf};

use base64::Engine;
use base64::engine::general_purpose::STANDARD;

use super::parameters::Parameters;
use crate::diagnostics::{Error, Result};

/// The TLS levels, in ascending order of strength.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Tls {
    Off,
    /// `Preferred` and `Required` do not verify the certificate.
    Preferred,
    Required,
    VerifyIssuer,
    VerifyHost,
}

impl Tls {
    /// Combines `sslmode` with the JDBC drivers' flags, so that the result is never weaker than any of them.
    /// Returns `None` if the URL has none of these parameters.
    pub fn from_parameters(parameters: &mut Parameters) -> Result<Option<Self>> {
        let mode =
            parameters.take_parsed(&["sslmode"], "disable, prefer, require, verify-ca or verify-full", parse_mode)?;
        let is_enabled = parameters.take_flag(&["useSSL", "ssl"])?;
        let is_required = parameters.take_flag(&["requireSSL"])? == Some(true) || is_enabled == Some(true);
        let should_verify_certificate = parameters.take_flag(&["verifyServerCertificate"])?;
        let should_trust_certificate = parameters.take_flag(&["trustServerCertificate"])? == Some(true);
        let should_skip_host_check = parameters.take_flag(&["disableSslHostnameVerification"])? == Some(true);
        let is_verifying_factory =
            parameters.take_parsed(&["sslfactory"], "sslmode and sslrootcert instead", |class| {
                match class.strip_prefix("org.postgresql.ssl.")? {
                    "NonValidatingFactory" => Some(false),
                    "LibPQFactory" | "jdbc4.LibPQFactory" | "DefaultJavaSSLFactory" => Some(true),
                    _ => None,
                }
            })?;
        let minimum = match should_verify_certificate {
            Some(true) => Self::VerifyIssuer,
            _ if is_required => Self::Required,
            _ => Self::Off,
        };
        let level = match mode {
            Some(mode) => mode,
            None if is_enabled == Some(false) => Self::Off,
            None if should_verify_certificate == Some(false)
                || should_trust_certificate
                || is_verifying_factory == Some(false) =>
            {
                Self::Required
            }
            None if minimum == Self::Off => return Ok(None),
            None if should_skip_host_check => Self::VerifyIssuer,
            None => Self::VerifyHost,
        };
        if level == Self::Off && minimum > Self::Off {
            return Err(Error::new(
                "has one parameter that disables TLS and another that requires it",
                "replace ssl, useSSL, requireSSL and verifyServerCertificate with one sslmode",
            ));
        }
        Ok(Some(level.max(minimum)))
    }

    /// The root certificates to trust, as PEM: only those in `ca_path`, or else the system's.
    /// They are read for each connection, so a replaced file takes effect without a restart.
    pub fn load_root_certificates(self, ca_path: Option<&Path>) -> std::io::Result<Vec<u8>> {
        match ca_path {
            _ if self < Self::VerifyIssuer => Ok(Vec::new()),
            Some(path) => std::fs::read(path)
                .map_err(|error| std::io::Error::other(format!("cannot read sslrootcert {}: {error}", path.display()))),
            None => Ok(load_system_roots()),
        }
    }
}

fn parse_mode(mode: &str) -> Option<Tls> {
    Some(match mode.to_lowercase().replace('_', "-").as_str() {
        "disable" | "disabled" => Tls::Off,
        "allow" | "prefer" | "preferred" => Tls::Preferred,
        "require" | "required" | "trust" => Tls::Required,
        "verify-ca" => Tls::VerifyIssuer,
        "verify-full" | "verify-identity" => Tls::VerifyHost,
        _ => return None,
    })
}

fn load_system_roots() -> Vec<u8> {
    let mut certificates = rustls_native_certs::load_native_certs().certs;
    // sqlx rejects the whole list if rustls cannot use one of its certificates.
    certificates.retain(|certificate| rustls::RootCertStore::empty().add(certificate.clone()).is_ok());
    let encode_pem =
        |der| format!("-----BEGIN CERTIFICATE-----\n{}\n-----END CERTIFICATE-----\n", STANDARD.encode(der));
    certificates.iter().map(encode_pem).collect::<String>().into_bytes()
}

/// True if the TLS handshake failed because of a certificate or a setting, as opposed to the network.
pub fn is_tls_error(error: &sqlx::Error) -> bool {
    use rustls::Error::{AlertReceived, InvalidCertificate, NoCertificatesPresented, PeerIncompatible};
    match error {
        sqlx::Error::Tls(_) => true,
        sqlx::Error::Io(error) => matches!(
            error.get_ref().and_then(|cause| cause.downcast_ref()),
            Some(AlertReceived(_) | InvalidCertificate(_) | NoCertificatesPresented | PeerIncompatible(_))
        ),
        _ => false,
    }
}

/// Fails if the PEM file `path` cannot be opened. A driver would report a missing file as an unreachable server.
pub fn require_readable_file(name: &str, path: PathBuf) -> Result<PathBuf> {
    match std::fs::File::open(&path) {
        Ok(_) => Ok(path),
        Err(error) => Err(Error::new(
            format!("has {name}={}, which cannot be read: {error}", path.display()),
            "specify a PEM file that this user can read",
        )),
    }
}
