//! The HTTP client: settings, authentication, connection limits and response handling.

mod auth;
mod connection_budget;
mod error;
mod framing;
mod header;
mod response;
mod settings;

pub use auth::{Auth, Issuer, TokenGrant, TokenRequest};
pub use connection_budget::Client;
pub use error::{RequestError, read_response, reject_html_page};
pub use framing::Framing;
pub use header::{build_secret_header, copy_header_value, format_idempotency_key};
pub use response::{BodyError, BufferedResponse, FailureFlags, MAX_EXCERPT_CHARS, parse_retry_after};
pub use settings::HttpSettings;
