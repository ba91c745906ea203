//! Parses a `lookup` step, and builds and sends its requests.

use std::time::Instant;

use reqwest::header::{ACCEPT, HeaderValue};
use reqwest::{Method, Request, Response, StatusCode, Url};

use super::cache::CacheSettings;
use super::fields::{FieldValues, Fields};
use crate::clients::http::{Auth, Client, HttpSettings, RequestError, read_response, reject_html_page};
use crate::config::Section;
use crate::contracts::RequestLimits;
use crate::diagnostics::Result;
use crate::mapping::{HeaderTemplates, UrlTemplate};

const MAX_RESPONSE_BYTES: usize = 1 << 20;

/// The validated settings of a `lookup` step.
pub struct Lookup {
    pub(super) url: UrlTemplate,
    pub(super) headers: HeaderTemplates,
    pub(super) auth: Auth,
    http: HttpSettings,
    pub(super) limits: RequestLimits,
    pub(super) fields: Fields,
    pub(super) cache: CacheSettings,
}

/// The parts of a request that depend on the row.
#[derive(Clone)]
pub struct LookupRequest {
    pub(super) url: String,
    /// The rendered values of the headers that depend on the row.
    pub(super) headers: Vec<u8>,
}

impl Lookup {
    /// Returns `None` after reporting an invalid `url` or `fields`.
    pub fn parse(block: &Section) -> Option<Self> {
        let url = UrlTemplate::parse(&block.get("url").require_value("url = \"https://shop.example/products/{sku}\""));
        let http = HttpSettings::parse(block);
        let auth = Auth::parse(&block.get("auth"), &http, url.as_ref().and_then(UrlTemplate::get_credentials));
        let (headers, limits) = (HeaderTemplates::parse(&block.get("headers")), RequestLimits::parse(block, 1));
        let (fields, cache) = (Fields::parse(block), CacheSettings::parse(&block.get("cache")));
        Some(Self { url: url?, headers, auth, http, limits, fields: fields?, cache })
    }

    pub(super) fn get_client(&self) -> Result<Client> {
        self.http.get_client(self.url.get_base_url())
    }

    /// Makes one attempt, and also returns its send time. `Err` is any failure that does not describe the resource.
    pub(super) async fn send_request(
        &self,
        client: &Client,
        lookup_request: LookupRequest,
    ) -> (Result<FieldValues, RequestError>, Instant) {
        if let Some(rate_limit) = &self.limits.rate_limit {
            tokio::time::sleep_until(rate_limit.reserve_send_time(Instant::now()).into()).await;
        }
        let send_time = Instant::now();
        let url = match Url::parse(&lookup_request.url) {
            Ok(url) => url,
            Err(error) => return (Ok(Err(format!("the URL is not valid: {error}"))), send_time),
        };
        let mut request = Request::new(Method::GET, url);
        *request.headers_mut() = self.headers.get_constant_headers().clone();
        request.headers_mut().extend(self.headers.parse_rendered_headers(&lookup_request.headers));
        request.headers_mut().entry(ACCEPT).or_insert(HeaderValue::from_static("application/json"));
        let response = self.auth.send_request(client, self.url.get_display_text(), request).await;
        (async { self.extract_fields(response?).await }.await, send_time)
    }

    async fn extract_fields(&self, response: Response) -> Result<FieldValues, RequestError> {
        let (status, display_url) = (response.status(), self.url.get_display_text());
        let is_not_found = matches!(status, StatusCode::NOT_FOUND | StatusCode::GONE);
        if matches!(status, StatusCode::URI_TOO_LONG | StatusCode::REQUEST_HEADER_FIELDS_TOO_LARGE) {
            return Err(RequestError::Rejected { response: status.to_string(), is_too_large: false });
        }
        if !status.is_success() && !is_not_found {
            return Err(RequestError::from_failed_response(display_url, response).await);
        }
        let response = read_response(display_url, response, MAX_RESPONSE_BYTES).await?;
        if is_not_found {
            return Ok(self
                .fields
                .get_defaults()
                .ok_or_else(|| format!("the response is {status}, and the lookup has no `default`")));
        }
        reject_html_page(display_url, &response, "check the lookup's `url` and `auth`")
            .map_err(|error| error.apply_retry_after(display_url, &response))?;
        Ok(match &response.body_error {
            Some(error) => Err(error.to_string()),
            None => self.fields.extract_values(&response.body),
        })
    }

    pub(super) fn format_failure(&self, cause: &str) -> String {
        format!("the lookup at {} failed: {cause}", self.url.get_display_text())
    }
}
