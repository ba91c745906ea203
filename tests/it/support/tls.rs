//! A private CA, and a TLS-terminating proxy for plaintext servers.

use std::sync::Arc;

use rcgen::{BasicConstraints, Certificate, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};
use rustls::pki_types::PrivatePkcs8KeyDer;
use rustls::server::WebPkiClientVerifier;
use rustls::{RootCertStore, ServerConfig};

pub struct CertificateAuthority(CertifiedIssuer<'static, KeyPair>);

impl CertificateAuthority {
    pub fn new() -> Self {
        let mut params = CertificateParams::new([]).unwrap();
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        params.distinguished_name.push(DnType::CommonName, "Test CA");
        Self(CertifiedIssuer::self_signed(params, KeyPair::generate().unwrap()).unwrap())
    }

    pub fn to_pem(&self) -> String {
        self.0.pem()
    }

    pub fn issue_certificate(&self, hostname: &str) -> (Certificate, KeyPair) {
        let key = KeyPair::generate().unwrap();
        (CertificateParams::new([hostname.to_owned()]).unwrap().signed_by(&key, &self.0).unwrap(), key)
    }

    /// Proxies TLS connections for `hostname` to the loopback port `upstream_port`, and returns the proxy's port.
    /// If `client_authority` is set, requires a client certificate issued by that CA.
    pub fn start_tls_proxy(
        &self,
        upstream_port: u16,
        hostname: &str,
        alpn_protocol: &[u8],
        client_authority: Option<&Self>,
    ) -> u16 {
        let provider = Arc::new(rustls::crypto::aws_lc_rs::default_provider());
        let verifier = client_authority.map_or_else(WebPkiClientVerifier::no_client_auth, |authority| {
            let mut roots = RootCertStore::empty();
            roots.add(authority.0.der().clone()).unwrap();
            WebPkiClientVerifier::builder_with_provider(roots.into(), provider.clone()).build().unwrap()
        });
        let (certificate, key) = self.issue_certificate(hostname);
        let mut config = ServerConfig::builder_with_provider(provider)
            .with_safe_default_protocol_versions()
            .unwrap()
            .with_client_cert_verifier(verifier)
            .with_single_cert(vec![certificate.into()], PrivatePkcs8KeyDer::from(key.serialize_der()).into())
            .unwrap();
        config.alpn_protocols = vec![alpn_protocol.to_vec()];
        let acceptor = tokio_rustls::TlsAcceptor::from(Arc::new(config));
        let socket = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
        socket.set_nonblocking(true).unwrap();
        let port = socket.local_addr().unwrap().port();
        let accept_loop = async move {
            let socket = tokio::net::TcpListener::from_std(socket).unwrap();
            while let Ok((stream, _)) = socket.accept().await {
                _ = stream.set_nodelay(true);
                let handshake = acceptor.accept(stream).into_fallible();
                tokio::spawn(async move {
                    let mut upstream = tokio::net::TcpStream::connect(("127.0.0.1", upstream_port)).await?;
                    upstream.set_nodelay(true)?;
                    match handshake.await {
                        Ok(mut tls_stream) => {
                            tokio::io::copy_bidirectional(&mut tls_stream, &mut upstream).await.map(drop)
                        }
                        // Closing with unread bytes would reset the connection, and the alert might be lost.
                        Err((_, mut rejected_stream)) => {
                            tokio::io::copy(&mut rejected_stream, &mut tokio::io::sink()).await.map(drop)
                        }
                    }
                });
            }
        };
        std::thread::spawn(|| {
            tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap().block_on(accept_loop)
        });
        port
    }
}
