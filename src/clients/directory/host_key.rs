//! Verifies an SFTP server's host key against `known_hosts` files or a pinned fingerprint.

use std::path::PathBuf;

use russh::keys::known_hosts::known_host_keys_path;
use russh::keys::{Algorithm, HashAlg, PublicKey, PublicKeyOrCertificate};

use super::location::{ServerConfig, TrustPolicy};
use super::session::SessionError;
use crate::diagnostics::{Error, Result};

/// The SSH client handler for one connection. It rejects host certificates.
pub struct HostKeyVerifier {
    trust: TrustPolicy,
    /// The keys recorded for this host, each with the path of its `known_hosts` file.
    known_keys: Vec<(PathBuf, PublicKey)>,
    revoked_keys: Vec<PublicKey>,
}

impl HostKeyVerifier {
    /// Loads the `known_hosts` files that `server.trust` selects. An unreadable default file is skipped.
    pub fn from_server(server: &ServerConfig) -> Result<Self> {
        let files = match &server.trust {
            TrustPolicy::File(path) => vec![path.clone()],
            TrustPolicy::System => {
                let user_file = std::env::home_dir().map(|home| home.join(".ssh/known_hosts"));
                user_file.into_iter().chain(["/etc/ssh/ssh_known_hosts".into()]).collect()
            }
            TrustPolicy::Fingerprint(_) | TrustPolicy::Unverified => Vec::new(),
        };
        let mut verifier = Self { trust: server.trust.clone(), known_keys: Vec::new(), revoked_keys: Vec::new() };
        for file in files {
            let convert_error = |error: &dyn std::fmt::Display| {
                Error::new(format!("cannot read {}: {error}", file.display()), "correct the file, or `knownHostsFile`")
            };
            let text = match std::fs::read_to_string(&file) {
                Err(_) if server.trust == TrustPolicy::System => continue,
                text => text.map_err(|error| convert_error(&error))?,
            };
            let revoked_keys = text.lines().filter_map(|line| line.strip_prefix("@revoked")?.split_whitespace().nth(2));
            verifier.revoked_keys.extend(revoked_keys.filter_map(|key| russh::keys::parse_public_key_base64(key).ok()));
            let known_keys =
                known_host_keys_path(&server.host, server.port, &file).map_err(|error| convert_error(&error))?;
            verifier.known_keys.extend(known_keys.into_iter().map(|(_, key)| (file.clone(), key)));
        }
        Ok(verifier)
    }

    /// Whether a key of `algorithm` is recorded. A server has keys of several algorithms, so the client must request a
    /// recorded one.
    pub fn has_algorithm(&self, algorithm: &Algorithm) -> bool {
        self.known_keys
            .iter()
            .any(|(_, key)| key.algorithm() == *algorithm || (key.algorithm().is_rsa() && algorithm.clone().is_rsa()))
    }

    fn verify_host_key(&self, key: &PublicKey) -> Result<()> {
        let fingerprint = key.fingerprint(HashAlg::Sha256).to_string();
        let is_same_key = |other_key: &PublicKey| other_key.key_data() == key.key_data();
        let key_description = format!("its {} host key, {fingerprint},", key.algorithm());
        let fix_prefix = "verify that fingerprint with the server's owner, and then";
        Err(match (&self.trust, self.known_keys.first()) {
            (TrustPolicy::Unverified, _) => return Ok(()),
            (TrustPolicy::Fingerprint(expected_fingerprint), _) if *expected_fingerprint == fingerprint => {
                return Ok(());
            }
            (TrustPolicy::Fingerprint(_), _) => Error::new(
                format!("{key_description} does not match `fingerprint`, so this may be another server"),
                format!("{fix_prefix} write `fingerprint={fingerprint}`"),
            ),
            _ if self.revoked_keys.iter().any(is_same_key) => {
                Error::new(format!("{key_description} is revoked"), "notify the server's owner")
            }
            _ if self.known_keys.iter().any(|(_, known_key)| is_same_key(known_key)) => return Ok(()),
            (_, Some((file, _))) => Error::new(
                format!(
                    "{key_description} does not match the key in {}, so this may be another server",
                    file.display()
                ),
                format!("{fix_prefix} replace the host's line in that file"),
            ),
            (TrustPolicy::File(file), None) => Error::new(
                format!("{key_description} is not known"),
                format!("{fix_prefix} add the output of ssh-keyscan to {}", file.display()),
            ),
            (TrustPolicy::System, None) => Error::new(
                format!("{key_description} is not known"),
                format!("{fix_prefix} add `fingerprint={fingerprint}` to the URI, or name a `knownHostsFile`"),
            ),
        })
    }
}

impl russh::client::Handler for HostKeyVerifier {
    type Error = SessionError;

    async fn check_server_key(&mut self, server_key: &PublicKeyOrCertificate) -> Result<bool, SessionError> {
        match server_key {
            PublicKeyOrCertificate::PublicKey { key, .. } => {
                self.verify_host_key(key).map(|()| true).map_err(SessionError::Other)
            }
            PublicKeyOrCertificate::Certificate(_) => Ok(false),
        }
    }
}
