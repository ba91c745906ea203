//! Implements `TargetConfig` for the `events` and `http` targets.

use std::sync::Arc;

use async_trait::async_trait;
use reqwest::Method;
use reqwest::header::{HeaderName, HeaderValue};

use super::delete_log::DeleteLog;
use super::endpoint::Endpoint;
use super::event_mapper::EventMapper;
use super::offload::OffloadingTarget;
use super::request_mapper::{RequestMapper, split_route};
use super::sender::{DeleteSender, Sender};
use crate::clients::http::{Framing, read_response};
use crate::config::{Section, is_sensitive_name, redact_url};
use crate::contracts::{
    Context, Mapper, RequestLimits, RowValidator, Target, TargetConfig, get_max_uncommitted_rows, guard_target,
};
use crate::diagnostics::{Report, Result, secret};

/// `check_target` reports only an excerpt of a response.
const MAX_CHECK_RESPONSE_BYTES: usize = 64 * 1024;

#[async_trait]
impl TargetConfig for Endpoint {
    fn get_description(&self) -> String {
        let display_url = self.url.get_display_text();
        if self.method == Method::POST { display_url.to_owned() } else { format!("{} {display_url}", self.method) }
    }

    fn get_request_limits(&self) -> &RequestLimits {
        &self.limits
    }

    fn create_mapper(&self, listener: &Section) -> Box<dyn Mapper> {
        match &self.mapper {
            Some(mapper) => {
                let ordering_key =
                    listener.get("orderingKey").get_text_list().unwrap_or_else(|| mapper.ordering_key.clone());
                Box::new(RequestMapper { ordering_key, ..mapper.clone() })
            }
            None => Box::new(EventMapper::parse(listener, self.url.get_base_url())),
        }
    }

    async fn open_target(&self, context: &Context) -> Result<Arc<dyn Target>> {
        if self.method == Method::DELETE && self.framing == Framing::Single {
            let log = DeleteLog::load_keys(context.state.clone(), 2 * get_max_uncommitted_rows(&self.limits)).await?;
            return Ok(Arc::new(DeleteSender { sender: Sender::new(self.clone())?, log }));
        }
        let (endpoint, lease) = (self.clone(), context.state.get_lease().clone());
        let open_secondary = move || {
            std::thread::available_parallelism().ok().filter(|core_count| core_count.get() > 1)?;
            let secondary_sender =
                Sender::new(Self { http: endpoint.http.with_separate_pool(), ..endpoint.clone() }).ok()?;
            // The listener's own lease guard does not apply on another thread.
            Some(guard_target(&lease, Arc::new(secondary_sender)))
        };
        Ok(Arc::new(OffloadingTarget::new(Sender::new(self.clone())?, open_secondary)))
    }

    async fn check_target(&self, report: &mut Report) -> Result<()> {
        self.auth.check_credentials(report).await?;
        let url = self.url.get_base_url();
        let mut request = reqwest::Request::new(Method::OPTIONS, url.clone());
        *request.headers_mut() = self.headers.get_constant_headers().clone();
        let display_url = redact_url(url);
        let response = self.auth.send_request(&self.http.get_client(url)?, &display_url, request).await?;
        report.add_success(format!(
            "{display_url} responds{}",
            if url.scheme() == "https" { " over verified TLS" } else { "" }
        ));
        // An API may handle OPTIONS differently from a real request, so these statuses are only warnings.
        let status = response.status().as_u16();
        if (matches!(status, 401 | 403) || (matches!(status, 300..=399 | 404) && !self.url.has_path_placeholder()))
            && let Ok(response) = read_response(&display_url, response, MAX_CHECK_RESPONSE_BYTES).await
            && let Some(error) = self.classify_failure(&response, false).into_error()
        {
            report.add_warning(error.with_location("to an OPTIONS request"));
        }
        report.add_note("no row was sent, so the credentials, the path and the body format are untested");
        Ok(())
    }

    fn build_row_validator(&self) -> RowValidator {
        let (is_valid_url, are_valid_headers) = (self.url.build_matcher(), self.headers.build_matcher());
        let (has_route, framing) = (self.has_route(), self.framing.clone());
        Box::new(move |route, body| {
            let (url, header_values) = split_route(route);
            if route.is_empty() == has_route || !is_valid_url(url) {
                return Err("its URL does not match the target's `url`".into());
            }
            if !are_valid_headers(header_values) {
                return Err("its header values do not match the target's `headers`".into());
            }
            framing.validate_body(body)
        })
    }

    /// Returns only the body, or the whole request if the URL or headers also depend on the row.
    fn format_preview(&self, route: &[u8], body: &[u8]) -> Vec<u8> {
        if self.mapper.is_none() {
            return body.to_vec();
        }
        let body = String::from_utf8_lossy(body);
        if route.is_empty() && self.has_body() {
            return secret::redact_secrets(body.into_owned()).into();
        }
        let (url, values) = split_route(route);
        let (base, redacted_base) = (self.url.get_base_url(), redact_url(self.url.get_base_url()));
        let url = url.map_or(redacted_base.clone(), |url| url.replacen(base.as_str(), &redacted_base, 1));
        let format_header = |(name, value): (HeaderName, HeaderValue)| {
            let value = if is_sensitive_name(name.as_str()) { b"***" } else { value.as_bytes() };
            (name.to_string(), String::from_utf8_lossy(value).into())
        };
        let headers: serde_json::Map<_, _> = self.headers.parse_rendered_headers(values).map(format_header).collect();
        let mut line =
            serde_json::json!({ "method": self.method.as_str(), "url": url, "headers": headers }).to_string();
        if self.has_body() {
            line.insert_str(line.len() - 1, &format!(",\"body\":{body}"));
        }
        secret::redact_secrets(line).into()
    }
}
