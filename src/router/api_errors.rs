//! Converts errors to the router API's responses.

use crate::admin::ApiError;
use crate::diagnostics::Error;

/// Wraps `error` in an HTTP 400 response.
pub fn convert_to_bad_request(error: Error) -> ApiError {
    ApiError(axum::http::StatusCode::BAD_REQUEST, error)
}
