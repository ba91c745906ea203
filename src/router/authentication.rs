//! HTTP Basic authentication for the router API. The admin server has already rejected cross-origin requests.

use std::sync::Arc;

use axum::extract::{Request, State};
use axum::http::StatusCode;
use axum::http::header::{AUTHORIZATION, WWW_AUTHENTICATE};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use base64::prelude::{BASE64_STANDARD, Engine};
use sha2::{Digest, Sha256};
use subtle::ConstantTimeEq;

use super::request_body::discard_body;
use super::service::ConfigurationService;
use super::settings::RouterSettings;
use crate::admin::ApiError;

/// The middleware of every route under `/cxs`. Passes the settings that authenticated the request to the handler as an
/// extension.
pub async fn require_credentials(
    State(service): State<Arc<ConfigurationService>>,
    mut request: Request,
    next: Next,
) -> Response {
    let Some(settings) = service.get_settings() else {
        let error = ApiError::new(StatusCode::NOT_FOUND, "the router API is off", "add a `router` block, and reload");
        return error.into_response();
    };
    if !has_valid_credentials(&request, &settings) {
        discard_body(request).await;
        let fix = "send `router.user` and `router.password` with HTTP Basic";
        let error = ApiError::new(StatusCode::UNAUTHORIZED, "the credentials are missing or wrong", fix);
        return ([(WWW_AUTHENTICATE, "Basic realm=\"cxs\", charset=\"UTF-8\"")], error).into_response();
    }
    request.extensions_mut().insert(settings);
    next.run(request).await
}

fn has_valid_credentials(request: &Request, settings: &RouterSettings) -> bool {
    let credentials = request.headers().get(AUTHORIZATION).and_then(|value| value.to_str().ok()?.split_once(' '));
    let credentials = credentials.filter(|(scheme, _)| scheme.eq_ignore_ascii_case("basic"));
    let credentials = credentials
        .and_then(|(_, encoded_credentials)| BASE64_STANDARD.decode(encoded_credentials.trim()).ok())
        .unwrap_or_default();
    let expected_credentials = format!("{}:{}", settings.user, settings.password.expose_secret());
    Sha256::digest(credentials)[..].ct_eq(&Sha256::digest(expected_credentials)[..]).into()
}
