//! Builds the HTTP client for all of rowcast's requests: verified TLS, timeouts, and no redirects.

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use reqwest::header::HeaderValue;
use reqwest::{Certificate, Identity, Proxy, Url};

use super::connection_budget::{Client, PoolQuota};
use crate::config::{Section, Setting, parse_url};
use crate::diagnostics::{Error, Result, format_root_cause};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);

/// The connection settings of a target or lookup. Clones share one connection pool.
#[derive(Clone, Default)]
pub struct HttpSettings {
    timeout: Option<Duration>,
    ca_certificates: Vec<Certificate>,
    identity: Option<Identity>,
    proxy: Option<Proxy>,
    /// Without and with TLS. Loading the system's certificates costs time and memory, so plain HTTP omits them.
    clients: Arc<[OnceLock<Result<Client>>; 2]>,
    quota: Arc<PoolQuota>,
}

impl HttpSettings {
    /// Reads `timeout`, `caFile`, `clientCertificate`, `clientKey` and `proxy`.
    pub fn parse(section: &Section) -> Self {
        let proxy = section.get("proxy");
        Self {
            timeout: section.get("timeout").parse_nonzero_duration(),
            ca_certificates: parse_ca_certificates(&section.get("caFile")).unwrap_or_default(),
            identity: parse_identity(&section.get("clientCertificate"), &section.get("clientKey")),
            proxy: parse_url(&proxy).and_then(|url| Proxy::all(url).ok()),
            clients: Arc::default(),
            quota: Arc::default(),
        }
    }

    /// Returns the same settings with a separate connection pool and quota.
    pub fn with_separate_pool(&self) -> Self {
        Self { clients: Arc::default(), quota: Arc::default(), ..self.clone() }
    }

    /// Returns the shared client for the scheme of `url`, and builds it on first use.
    pub fn get_client(&self, url: &Url) -> Result<Client> {
        let has_proxy = self.proxy.is_some() || std::env::vars_os().any(|(name, _)| is_proxy_variable(&name));
        let needs_tls = url.scheme() == "https" || has_proxy;
        self.clients[usize::from(needs_tls)].get_or_init(|| self.build_client(needs_tls)).clone()
    }

    fn build_client(&self, needs_tls: bool) -> Result<Client> {
        let mut builder = reqwest::Client::builder()
            .user_agent(HeaderValue::from_static(concat!("rowcast/", env!("CARGO_PKG_VERSION"))))
            // A followed redirect turns a POST into a GET, and its 200 would count as a delivery.
            .redirect(reqwest::redirect::Policy::none())
            .retry(reqwest::retry::never())
            .connect_timeout(CONNECT_TIMEOUT)
            .timeout(self.timeout.unwrap_or(Duration::from_secs(30)))
            .http2_adaptive_window(true)
            .http2_keep_alive_interval(Duration::from_secs(15))
            .pool_idle_timeout(Duration::from_secs(30));
        builder = match needs_tls {
            true => builder.tls_certs_merge(self.ca_certificates.clone()),
            false => builder.tls_certs_only([]).no_proxy(),
        };
        if let Some(identity) = &self.identity {
            builder = builder.identity(identity.clone());
        }
        if let Some(proxy) = &self.proxy {
            builder = builder.proxy(proxy.clone());
        }
        Client::from_builder(builder, self.quota.clone()).map_err(|error| {
            let message = format!("cannot set up the HTTP client: {}", format_root_cause(&error));
            Error::new(message, "install the system's CA certificates, or correct `caFile` and the client certificate")
        })
    }
}

fn is_proxy_variable(name: &std::ffi::OsStr) -> bool {
    name.eq_ignore_ascii_case("http_proxy") || name.eq_ignore_ascii_case("all_proxy")
}

fn read_file(setting: &Setting) -> Option<Vec<u8>> {
    let path = setting.track_path()?;
    let report_error =
        |error: &_| setting.report_error(format!("cannot read {}: {error}", path.display()), "correct the path");
    std::fs::read(&path).inspect_err(report_error).ok()
}

fn parse_ca_certificates(setting: &Setting) -> Option<Vec<Certificate>> {
    let certificates = Certificate::from_pem_bundle(&read_file(setting)?).unwrap_or_default();
    if certificates.is_empty() {
        setting.report_error("the file contains no certificate", "use a PEM file, which has a BEGIN CERTIFICATE line");
    }
    Some(certificates)
}

fn parse_identity(certificate: &Setting, key: &Setting) -> Option<Identity> {
    if key.is_set() {
        certificate.clone().require_value("clientCertificate = client.pem");
    }
    let pem = [read_file(certificate)?, read_file(key).unwrap_or_default()].join(&b'\n');
    let report_error =
        |_: &_| certificate.report_error("no certificate with its key was found", "use PEM files, and set `clientKey`");
    Identity::from_pem(&pem).inspect_err(report_error).ok()
}
