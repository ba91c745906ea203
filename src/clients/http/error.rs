//! The failure of an HTTP request, and its default classification by status or transport error.
//!
//! Targets, lookups, sources and token requests share these messages, so a fix names a key but not its block. Each
//! `server` parameter is the server's name for messages, without secrets.

use std::time::Duration;

use reqwest::{Response, StatusCode};

use super::response::BufferedResponse;
use crate::contracts::{RETRY_FIX, RetryCause, SendOutcome};
use crate::diagnostics::{Error, format_root_cause, text};

/// A failure's body is read up to this size, far beyond its excerpt, so that its connection can be reused.
const MAX_ERROR_BODY_BYTES: usize = 1 << 20;

/// A failed request. It converts to the `SendOutcome` of the same name, or to an `Error` if no row is involved.
#[derive(Clone, Debug)]
pub enum RequestError {
    /// A later attempt may succeed.
    Retry { cause: RetryCause, error: Error, retry_after: Option<Duration> },
    /// The server or the settings are wrong.
    Hold(Error),
    /// The server rejected the content of the request.
    Rejected { response: String, is_too_large: bool },
}

impl From<RequestError> for SendOutcome {
    fn from(error: RequestError) -> Self {
        match error {
            RequestError::Retry { cause, error, retry_after } => Self::Retry { cause, error, retry_after },
            RequestError::Hold(error) => Self::Hold(error),
            RequestError::Rejected { response, is_too_large } => Self::Rejected { response, is_too_large },
        }
    }
}

impl From<RequestError> for Error {
    fn from(error: RequestError) -> Self {
        match error {
            RequestError::Retry { error, .. } | RequestError::Hold(error) => error,
            RequestError::Rejected { response, .. } => Self::new(format!("rejected: {response}"), SETTINGS_FIX),
        }
    }
}

const SETTINGS_FIX: &str = "check the settings against the API's documentation";

/// Buffers the body of `response`, up to `max_bytes`. Fails if the body of a 2xx response is interrupted.
pub async fn read_response(
    server: &str,
    response: Response,
    max_bytes: usize,
) -> Result<BufferedResponse, RequestError> {
    BufferedResponse::from_response(response, max_bytes)
        .await
        .map_err(|error| RequestError::from_transport_error(server, error))
}

/// Fails with `Hold` if `response` is an HTML page, as a proxy returns to a client that is not logged in.
pub fn reject_html_page(server: &str, response: &BufferedResponse, fix: &str) -> Result<(), RequestError> {
    if response.is_html(&response.decode_text()) {
        let message = format!("{server} returned {} with an HTML page, such as a login form", response.status);
        return Err(RequestError::Hold(Error::new(message, fix)));
    }
    Ok(())
}

impl RequestError {
    /// Reads and classifies a non-2xx `response`.
    pub async fn from_failed_response(server: &str, response: Response) -> Self {
        match read_response(server, response, MAX_ERROR_BODY_BYTES).await {
            Ok(response) => Self::from_status(server, &response).apply_retry_after(server, &response),
            Err(error) => error,
        }
    }

    /// A `Retry-After` makes any failure temporary, and sets the time of the next attempt.
    pub fn apply_retry_after(self, server: &str, response: &BufferedResponse) -> Self {
        match (self, response.get_retry_after()) {
            (Self::Hold(error), retry_after @ Some(_)) => {
                Self::Retry { cause: RetryCause::Unavailable, error, retry_after }
            }
            (Self::Rejected { .. }, retry_after @ Some(_)) => {
                let message = format!("{server} returned {}", text::truncate_text(&response.format_excerpt(), 300));
                Self::Retry {
                    cause: RetryCause::Deferred,
                    error: Error::new_transient(message, RETRY_FIX),
                    retry_after,
                }
            }
            (error, _) => error,
        }
    }

    /// Classifies a non-2xx status, before `apply_retry_after`.
    pub fn from_status(server: &str, response: &BufferedResponse) -> Self {
        let (status, retry_after, excerpt) = (response.status, response.get_retry_after(), response.format_excerpt());
        let format_message = || format!("{server} returned {}", text::truncate_text(&excerpt, 300));
        let create_retry =
            |cause| Self::Retry { cause, error: Error::new_transient(format_message(), RETRY_FIX), retry_after };
        let create_hold = |fix| Self::Hold(Error::new(format_message(), fix));
        match status.as_u16() {
            400 | 409 | 413 | 422 => {
                Self::Rejected { is_too_large: status == StatusCode::PAYLOAD_TOO_LARGE, response: excerpt }
            }
            429 | 503 => create_retry(RetryCause::Overloaded),
            // Some APIs report a rate limit as 403.
            403 if retry_after.is_some() => create_retry(RetryCause::Overloaded),
            408 | 425 => create_retry(RetryCause::Unavailable),
            500 => create_retry(RetryCause::ServerError),
            501..=599 => create_retry(RetryCause::Unknown),
            300..=399 => create_hold("redirects are never followed, so set `url` to the final address"),
            401 | 403 => create_hold("correct the credentials, such as `auth`, and reload or restart"),
            407 => create_hold("put the proxy's user and password in `proxy`"),
            404 | 405 | 410 => create_hold("correct `url`, and reload or restart"),
            _ => create_hold(SETTINGS_FIX),
        }
    }

    /// Request builder and TLS errors result in `Hold`, and all other errors in `Retry`.
    pub(super) fn from_transport_error(server: &str, error: reqwest::Error) -> Self {
        let error = error.without_url();
        let detail = format_root_cause(&error);
        let create_retry =
            |cause, message| Self::Retry { cause, error: Error::new_transient(message, RETRY_FIX), retry_after: None };
        if error.is_builder() {
            Self::Hold(Error::new(format!("no request to {server} can be made: {detail}"), "correct `url`"))
        } else if let Some(tls_error) =
            find_tls_error(&error).filter(|tls_error| error.is_connect() || is_client_certificate_rejected(tls_error))
        {
            let fix = match tls_error {
                rustls::Error::InvalidCertificate(_) => {
                    "if the API's certificate is issued by a private CA, set `caFile` to the CA's file"
                }
                _ => "check that `url` has the right scheme and port, and any client certificate",
            };
            Self::Hold(Error::new(format!("TLS to {server} failed: {tls_error}"), fix))
        } else if error.is_connect() {
            create_retry(RetryCause::Unavailable, format!("cannot connect to {server}: {detail}"))
        } else if error.is_timeout() {
            create_retry(RetryCause::Unknown, format!("{server} did not respond within `timeout`"))
        } else {
            create_retry(RetryCause::Unknown, format!("the connection to {server} failed: {detail}"))
        }
    }
}

/// In TLS 1.3, this alert arrives after the client has completed the handshake and sent the request.
fn is_client_certificate_rejected(error: &rustls::Error) -> bool {
    use rustls::AlertDescription as Alert;
    let rustls::Error::AlertReceived(alert) = error else { return false };
    matches!(
        alert,
        Alert::CertificateRequired
            | Alert::BadCertificate
            | Alert::UnsupportedCertificate
            | Alert::CertificateRevoked
            | Alert::CertificateExpired
            | Alert::CertificateUnknown
            | Alert::UnknownCA
            | Alert::AccessDenied
    )
}

/// `io::Error::source` skips the error that it wraps, so the chain is traversed manually.
fn find_tls_error<'a>(error: &'a (dyn std::error::Error + 'static)) -> Option<&'a rustls::Error> {
    let wrapped_error = error.downcast_ref::<std::io::Error>().and_then(std::io::Error::get_ref);
    match wrapped_error {
        Some(inner_error) => find_tls_error(inner_error),
        None => error.downcast_ref().or_else(|| find_tls_error(error.source()?)),
    }
}
