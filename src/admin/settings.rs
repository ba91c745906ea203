//! Parses the `admin` block of the configuration.

use std::net::SocketAddr;
use std::time::Duration;

use crate::config::Setting;
use crate::diagnostics::Secret;

/// Authentication attempts are not rate-limited, so the token must be long enough to resist brute force.
const MIN_TOKEN_LENGTH: usize = 16;

/// The settings of the admin HTTP server. A reload does not apply them.
#[derive(Clone, Debug, PartialEq)]
pub struct AdminSettings {
    pub listen_address: SocketAddr,
    /// If `None`, a generated token is stored in `stateDir`.
    pub token: Option<Secret>,
    /// The domain names that are accepted in the `Host` header, in lower case.
    pub allowed_hosts: Vec<String>,
    /// A listener with pending work and no progress for this duration fails `/healthz`.
    pub stall_timeout: Duration,
}

impl AdminSettings {
    /// Returns `None` if the block is absent, which disables the server, or if `listen` is invalid.
    pub fn parse(setting: &Setting) -> Option<Self> {
        let section = setting.get_optional_section()?;
        let listen_address = section.get("listen").require_value("listen = \"127.0.0.1:8686\"");
        let listen_address =
            listen_address.parse("an IP address and a port in quotes, such as \"127.0.0.1:8686\"", |text| {
                text.strip_prefix("localhost:").map_or(text.to_owned(), |port| format!("127.0.0.1:{port}")).parse().ok()
            });
        let token = section.get("token").read_secret();
        if token.as_ref().is_some_and(|token| !is_valid_token(token.expose_secret())) {
            section.get("token").report_error(
                format!("needs at least {MIN_TOKEN_LENGTH} characters of ASCII, without spaces"),
                "use the output of `openssl rand -hex 24`, or remove the key to generate a token",
            );
        }
        let parse_host = |item: &Setting| {
            item.parse("a name without a scheme or a port, such as \"rowcast.example.com\"", |text| {
                url::Host::parse(text).ok().map(|host| host.to_string())
            })
        };
        let allowed_hosts = section.get("hosts").get_list().unwrap_or_default().iter().filter_map(parse_host).collect();
        let stall_timeout = section.get("stuckAfter").parse_nonzero_duration().unwrap_or(Duration::from_secs(60));
        Some(Self { listen_address: listen_address?, token, allowed_hosts, stall_timeout })
    }
}

pub(super) fn is_valid_token(token: &str) -> bool {
    token.len() >= MIN_TOKEN_LENGTH && token.bytes().all(|byte| byte.is_ascii_graphic())
}
