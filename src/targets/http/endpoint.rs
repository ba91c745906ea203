//! The settings of the `events` and `http` targets, and the classification of their responses. The two targets differ
//! only in their settings and mapping.

use std::sync::Arc;

use reqwest::{Method, Response, Url};

use super::policy::ResponsePolicy;
use super::request_mapper::{Body, RequestMapper};
use crate::clients::http::{Auth, BufferedResponse, Framing, HttpSettings, RequestError, read_response};
use crate::config::Section;
use crate::contracts::{RequestLimits, SendOutcome};
use crate::diagnostics::Error;
use crate::mapping::{HeaderTemplates, UrlTemplate};

/// A larger response is classified on another thread.
const MAX_INLINE_RESPONSE_BYTES: usize = 64 * 1024;
/// Enough for a result of 600 bytes for each row of the largest batch.
const MAX_RESPONSE_BYTES: usize = 64 << 20;

/// The validated settings of an `events` or `http` target.
#[derive(Clone)]
pub struct Endpoint {
    pub method: Method,
    pub url: UrlTemplate,
    pub headers: HeaderTemplates,
    pub auth: Auth,
    pub framing: Framing,
    pub should_gzip: bool,
    pub http: HttpSettings,
    pub limits: RequestLimits,
    pub response_policy: Arc<ResponsePolicy>,
    /// `None` for the `events` target, where each listener has an `event-mapper`.
    pub mapper: Option<RequestMapper>,
}

impl Endpoint {
    /// Returns an endpoint that posts one event per request to `url`, with default settings.
    pub fn from_events_url(url: Url) -> Self {
        let (headers, auth, framing, should_gzip, http, limits, response_policy, mapper) = Default::default();
        Self {
            method: Method::POST,
            url: UrlTemplate::from_constant_url(url),
            headers,
            auth,
            framing,
            should_gzip,
            http,
            limits,
            response_policy,
            mapper,
        }
    }

    /// Reads the target's `response` block.
    pub fn parse_response_policy(mut self, target: &Section) -> Self {
        self.response_policy = Arc::new(ResponsePolicy::parse(&target.get("response")));
        self.limits.has_one_row_per_key = self.response_policy.can_retry_items();
        self
    }

    /// True if the URL or a header depends on the row.
    pub fn has_route(&self) -> bool {
        !self.url.get_column_names().is_empty() || self.headers.get_column_names().next().is_some()
    }

    /// False if the method has no body by default, and `body` is not set.
    pub fn has_body(&self) -> bool {
        !matches!(self.mapper, Some(RequestMapper { body: Body::None, .. }))
    }

    /// `is_repeated_delete` is true if an earlier attempt of this DELETE may have been applied.
    pub async fn classify_response(
        &self,
        response: Response,
        row_count: usize,
        is_repeated_delete: bool,
    ) -> SendOutcome {
        let url = self.url.get_display_text();
        let response = match read_response(url, response, MAX_RESPONSE_BYTES).await {
            Ok(response) => response,
            Err(error) => return error.into(),
        };
        let (outcome, response) = if response.body.len() <= MAX_INLINE_RESPONSE_BYTES {
            (self.response_policy.classify_response(url, &response, row_count), response)
        } else {
            let (policy, url) = (self.response_policy.clone(), url.to_owned());
            let classify = move || (policy.classify_response(&url, &response, row_count), response);
            tokio::task::spawn_blocking(classify).await.expect("classifying does not panic")
        };
        outcome.unwrap_or_else(|| self.classify_failure(&response, is_repeated_delete))
    }

    /// Classifies a non-2xx `response` that matches no rule.
    pub fn classify_failure(&self, response: &BufferedResponse, is_repeated_delete: bool) -> SendOutcome {
        let (url, status) = (self.url.get_display_text(), response.status.as_u16());
        let is_caused_by_row = match status {
            404 | 410 if is_repeated_delete => return SendOutcome::Delivered,
            404 | 410 => self.url.has_path_placeholder(),
            409 => return classify_conflict(response),
            414 | 431 => self.has_route(),
            _ => false,
        };
        let error = match RequestError::from_status(url, response) {
            RequestError::Hold(error) if is_caused_by_row => {
                RequestError::Rejected { response: error.message, is_too_large: false }
            }
            RequestError::Hold(error) if matches!(status, 401 | 403) => {
                let fix = match self.mapper {
                    Some(_) => "correct the target's `auth`, and reload or restart",
                    None => "correct the target's credentials, such as `appId` and `appSecret`, and reload or restart",
                };
                RequestError::Hold(Error::new(error.message, fix))
            }
            error => error,
        };
        error.apply_retry_after(url, response).into()
    }
}

/// The IETF Idempotency-Key draft uses 409 for a key whose first request is still in progress, and defines no
/// machine-readable code for it. After a restart, the body's wording is the only evidence.
fn classify_conflict(response: &BufferedResponse) -> SendOutcome {
    const IN_PROGRESS_TERMS: [&str; 7] =
        ["outstanding", "progress", "processing", "beingprocessed", "inflight", "inuse", "concurrent"];
    let (excerpt, retry_after) = (response.format_excerpt(), response.get_retry_after());
    let normalized_text = excerpt.to_lowercase().replace(|character: char| !character.is_alphabetic(), "");
    let is_in_progress =
        normalized_text.contains("idempoten") && IN_PROGRESS_TERMS.iter().any(|term| normalized_text.contains(term));
    SendOutcome::Conflict { response: excerpt, is_transient: is_in_progress || retry_after.is_some(), retry_after }
}
