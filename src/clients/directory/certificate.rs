//! Verifies an FTPS server's certificate against certificate authorities or a pinned fingerprint.

use std::sync::{Arc, OnceLock};

use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::crypto::{self, CryptoProvider};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::{CertificateError, ClientConfig, DigitallySignedStruct, SignatureScheme};
use rustls_platform_verifier::Verifier;
use sha2::{Digest, Sha256};

use super::location::TrustPolicy;
use crate::diagnostics::{Error, Result};

/// A rustls verifier for one connection. It records the cause of a failed verification.
#[derive(Debug)]
pub struct CertificateVerifier {
    provider: Arc<CryptoProvider>,
    trust_anchor: TrustAnchor,
    /// The cause of a failed verification, which the FTP library does not propagate.
    pub verification_error: OnceLock<Error>,
}

#[derive(Debug)]
enum TrustAnchor {
    Authorities(Verifier),
    /// A pinned SHA-256 fingerprint, for the self-signed certificates that are common on FTP servers.
    Fingerprint(String),
}

impl CertificateVerifier {
    /// Fails if `caFile` or the system's CA certificates cannot be loaded.
    pub fn from_trust_policy(trust: &TrustPolicy) -> Result<Arc<Self>> {
        let provider = Arc::new(crypto::aws_lc_rs::default_provider());
        let build_verifier =
            |extra_roots| Verifier::new_with_extra_roots(extra_roots, provider.clone()).map_err(convert_tls_error);
        let trust_anchor = match trust {
            TrustPolicy::Fingerprint(fingerprint) => TrustAnchor::Fingerprint(fingerprint.clone()),
            TrustPolicy::File(path) => {
                let certificates = CertificateDer::pem_file_iter(path).and_then(Iterator::collect::<Result<Vec<_>, _>>);
                let convert_error =
                    |error| Error::new(format!("cannot read {}: {error}", path.display()), "correct `caFile`");
                TrustAnchor::Authorities(build_verifier(certificates.map_err(convert_error)?)?)
            }
            TrustPolicy::System | TrustPolicy::Unverified => TrustAnchor::Authorities(build_verifier(Vec::new())?),
        };
        Ok(Arc::new(Self { provider, trust_anchor, verification_error: OnceLock::new() }))
    }

    /// Builds a TLS configuration that uses this verifier and no client certificate.
    pub fn build_client_config(self: &Arc<Self>) -> Result<ClientConfig> {
        let builder = ClientConfig::builder_with_provider(self.provider.clone()).with_safe_default_protocol_versions();
        Ok(builder
            .map_err(convert_tls_error)?
            .dangerous()
            .with_custom_certificate_verifier(self.clone())
            .with_no_client_auth())
    }
}

fn convert_tls_error(error: rustls::Error) -> Error {
    Error::new(format!("cannot set up TLS: {error}"), "install the system's CA certificates, or set `caFile`")
}

impl ServerCertVerifier for CertificateVerifier {
    fn verify_server_cert(
        &self,
        certificate: &CertificateDer,
        chain: &[CertificateDer],
        name: &ServerName,
        ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        let digest_hex = hex::encode_upper(Sha256::digest(certificate));
        let fix = format!("verify the certificate with the server's owner, then set `fingerprint=SHA256:{digest_hex}`");
        let (error, verification_error) = match &self.trust_anchor {
            // Accepts the fingerprint with or without the colons that openssl prints.
            TrustAnchor::Fingerprint(expected_fingerprint)
                if expected_fingerprint.to_uppercase().replace(':', "").trim_start_matches("SHA256") == digest_hex =>
            {
                return Ok(ServerCertVerified::assertion());
            }
            TrustAnchor::Fingerprint(_) => (
                CertificateError::ApplicationVerificationFailure.into(),
                Error::new("the certificate does not match `fingerprint`, so this may be another server", fix),
            ),
            TrustAnchor::Authorities(verifier) => {
                match verifier.verify_server_cert(certificate, chain, name, ocsp, now) {
                    Ok(verification) => return Ok(verification),
                    Err(error) => {
                        let message = format!("the server's certificate is not trusted ({error})");
                        (
                            error,
                            Error::new(message, format!("set `caFile=PATH` to its certificate authority; or {fix}")),
                        )
                    }
                }
            }
        };
        _ = self.verification_error.set(verification_error);
        Err(error)
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        crypto::verify_tls12_signature(
            message,
            certificate,
            signature,
            &self.provider.signature_verification_algorithms,
        )
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        crypto::verify_tls13_signature(
            message,
            certificate,
            signature,
            &self.provider.signature_verification_algorithms,
        )
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.provider.signature_verification_algorithms.supported_schemes()
    }
}
