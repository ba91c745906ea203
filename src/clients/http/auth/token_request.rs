//! Sends the request that obtains a token. Its failure is never attributed to a row.

use reqwest::header::{ACCEPT, AUTHORIZATION, CONTENT_TYPE, HeaderMap, HeaderValue};
use reqwest::{Method, Request, Url};

use crate::clients::http::error::{RequestError, read_response, reject_html_page};
use crate::clients::http::settings::HttpSettings;
use crate::config::redact_url;
use crate::contracts::RetryCause;
use crate::diagnostics::Error;

const MAX_RESPONSE_BYTES: usize = 1 << 20;

/// The HTTP POST request that obtains a token.
pub struct TokenRequest {
    pub http: HttpSettings,
    pub url: Url,
    pub authorization: Option<HeaderValue>,
    pub content_type: &'static str,
    pub body: String,
    /// The fix text for a rejection by the issuer.
    pub fix: &'static str,
}

impl TokenRequest {
    /// Returns `url` without secrets.
    pub fn get_description(&self) -> String {
        redact_url(&self.url)
    }

    /// Returns the headers and JSON body of a 2xx response. A body that is not JSON is returned as null.
    pub async fn send_request(&self) -> Result<(HeaderMap, serde_json::Value), RequestError> {
        let client = self.http.get_client(&self.url).map_err(RequestError::Hold)?;
        let server = self.get_description();
        let mut request = Request::new(Method::POST, self.url.clone());
        request.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static(self.content_type));
        request.headers_mut().insert(ACCEPT, HeaderValue::from_static("application/json"));
        request.headers_mut().extend(self.authorization.clone().map(|value| (AUTHORIZATION, value)));
        *request.body_mut() = Some(self.body.clone().into());
        let response = client.send_request(&server, request).await.map_err(to_token_error)?;
        if !response.status().is_success() {
            return Err(to_token_error(match RequestError::from_failed_response(&server, response).await {
                RequestError::Rejected { response: excerpt, .. } => {
                    RequestError::Hold(Error::new(format!("{server} returned {excerpt}"), self.fix))
                }
                RequestError::Hold(error) => RequestError::Hold(Error::new(error.message, self.fix)),
                retry => retry,
            }));
        }
        let response = read_response(&server, response, MAX_RESPONSE_BYTES).await.map_err(to_token_error)?;
        reject_html_page(&server, &response, self.fix).map_err(to_token_error)?;
        let body = serde_json::from_str(&response.decode_text()).unwrap_or_default();
        Ok((response.headers, body))
    }

    /// Returns the `Hold` error for a 2xx response that lacks `field_name`.
    pub fn create_missing_field_error(&self, field_name: &str) -> RequestError {
        let message = format!("the response from {} has no usable {field_name}", self.get_description());
        to_token_error(RequestError::Hold(Error::new(message, self.fix)))
    }
}

/// The retry cause is always `Unavailable`, because the rows were not sent.
fn to_token_error(error: RequestError) -> RequestError {
    const ERROR_CONTEXT: &str = "cannot get a token";
    match error {
        RequestError::Retry { error, retry_after, .. } => RequestError::Retry {
            cause: RetryCause::Unavailable,
            error: error.with_location(ERROR_CONTEXT),
            retry_after,
        },
        error => RequestError::Hold(Error::from(error).with_location(ERROR_CONTEXT)),
    }
}
