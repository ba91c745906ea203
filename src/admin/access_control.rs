//! Access control for the admin server: `Host`, origin and bearer token checks.
//!
//! Local clients are not trusted, because a local browser also runs scripts from other sites.

use std::fmt::Display;
use std::net::IpAddr;
use std::sync::Arc;

use axum::Json;
use axum::body::HttpBody;
use axum::extract::{Request, State};
use axum::http::header::{AUTHORIZATION, HOST, ORIGIN, WWW_AUTHENTICATE};
use axum::http::uri::Authority;
use axum::http::{HeaderValue, Method, StatusCode};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use subtle::ConstantTimeEq;

use crate::diagnostics::{Error, Secret, text};

/// No endpoint reads a request body. The allowance is for clients that always send one, such as `{}`.
const MAX_API_BODY_BYTES: u64 = 1024;

const SECURITY_HEADERS: [(&str, &str); 6] = [
    (
        "content-security-policy",
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; \
         base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'",
    ),
    ("x-frame-options", "DENY"),
    ("x-content-type-options", "nosniff"),
    ("cross-origin-resource-policy", "same-origin"),
    ("referrer-policy", "same-origin"),
    ("cache-control", "no-store"),
];

/// An error response: a status code, and an error that is sent as JSON.
pub struct ApiError(pub StatusCode, pub Error);

impl ApiError {
    /// `message` and `fix` become the fields `what` and `fix` of the response body.
    pub fn new(status: StatusCode, message: impl Display, fix: impl Display) -> Self {
        Self(status, Error::new(message, fix))
    }
}

impl From<Error> for ApiError {
    fn from(error: Error) -> Self {
        Self(
            if error.is_transient { StatusCode::SERVICE_UNAVAILABLE } else { StatusCode::INTERNAL_SERVER_ERROR },
            error,
        )
    }
}

impl IntoResponse for ApiError {
    fn into_response(self) -> Response {
        (self.0, Json(serde_json::json!({ "what": self.1.message, "fix": self.1.fix }))).into_response()
    }
}

/// Middleware for all routes. Checks the host and the origin, and adds `SECURITY_HEADERS` to the response.
pub async fn reject_cross_site_requests(
    State(allowed_hosts): State<Arc<[String]>>,
    request: Request,
    next: Next,
) -> Response {
    let mut response = match check_host(&request, &allowed_hosts).and_then(|()| check_origin(&request)) {
        Ok(()) => next.run(request).await,
        Err(error) => error.into_response(),
    };
    for (name, value) in SECURITY_HEADERS {
        response.headers_mut().insert(name, HeaderValue::from_static(value));
    }
    response
}

fn get_header<'a>(request: &'a Request, name: &str) -> Option<&'a str> {
    request.headers().get(name).map(|value| value.to_str().unwrap_or("?"))
}

/// Prevents DNS rebinding, in which another site's domain resolves to this address but remains in the `Host` header.
/// IP addresses and names without a dot cannot belong to such a site. Health probes may omit the header.
fn check_host(request: &Request, allowed_hosts: &[String]) -> Result<(), ApiError> {
    let Some(host_header) = get_header(request, HOST.as_str()) else { return Ok(()) };
    let name =
        host_header.parse::<Authority>().map_or(host_header.to_owned(), |authority| authority.host().to_lowercase());
    if !name.contains('.') || name.trim_matches(['[', ']']).parse::<IpAddr>().is_ok() || allowed_hosts.contains(&name) {
        return Ok(());
    }
    let message = format!("the host name \"{}\" is not allowed", text::truncate_text(&name, 100));
    Err(ApiError::new(StatusCode::MISDIRECTED_REQUEST, message, "add the name to `admin.hosts`, or use the IP address"))
}

/// Prevents cross-site request forgery. Browsers set `Sec-Fetch-Site` and `Origin`, and scripts cannot change them.
fn check_origin(request: &Request) -> Result<(), ApiError> {
    let is_same_origin = match (get_header(request, "sec-fetch-site"), get_header(request, ORIGIN.as_str())) {
        (Some(site), _) => matches!(site, "same-origin" | "none"),
        (None, Some(origin)) => origin.split_once("://").map(|(_, host)| host) == get_header(request, HOST.as_str()),
        (None, None) => true,
    };
    // A link from a wiki or an alert must still open the page.
    if is_same_origin || matches!(*request.method(), Method::GET | Method::HEAD) {
        return Ok(());
    }
    Err(ApiError::new(StatusCode::FORBIDDEN, "the request comes from another website", "use rowcast's own page"))
}

/// Middleware for the routes under `/api`. Checks the bearer token and the size of the body.
pub async fn require_token(State(token): State<Secret>, request: Request, next: Next) -> Response {
    let credentials = get_header(&request, AUTHORIZATION.as_str()).and_then(|value| value.split_once(' '));
    let credentials =
        credentials.filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer")).map_or("", |(_, token)| token.trim());
    if !bool::from(credentials.as_bytes().ct_eq(token.expose_secret().as_bytes())) {
        let fix = "send `Authorization: Bearer TOKEN`; `rowcast status` prints the token's location";
        let error = ApiError::new(StatusCode::UNAUTHORIZED, "the token is missing or wrong", fix);
        return ([(WWW_AUTHENTICATE, "Bearer")], error).into_response();
    }
    if request.body().size_hint().upper().is_none_or(|byte_count| byte_count > MAX_API_BODY_BYTES) {
        return ApiError::new(StatusCode::PAYLOAD_TOO_LARGE, "this endpoint accepts no body", "omit it")
            .into_response();
    }
    next.run(request).await
}
