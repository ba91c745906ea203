//! Implements `Target` for the `events` and `http` targets.

use std::io::Write;

use async_trait::async_trait;
use bytes::Bytes;
use flate2::Compression;
use flate2::write::GzEncoder;
use reqwest::Url;
use reqwest::header::{CONTENT_ENCODING, CONTENT_TYPE, HeaderMap, HeaderName, HeaderValue};

use super::delete_log::DeleteLog;
use super::endpoint::Endpoint;
use super::request_mapper::split_route;
use crate::clients::http::{Auth, Client, copy_header_value, format_idempotency_key};
use crate::contracts::{Request, RetryCause, SendOutcome, Target};
use crate::diagnostics::Result;

const IDEMPOTENCY_KEY: HeaderName = HeaderName::from_static("idempotency-key");
/// A larger body is compressed on another thread.
const INLINE_GZIP_BYTES: usize = 16 * 1024;

/// Sends each request to one endpoint.
pub struct Sender {
    endpoint: Endpoint,
    client: Client,
    headers: HeaderMap,
}

impl Sender {
    /// Fails if the HTTP client cannot be built.
    pub fn new(mut endpoint: Endpoint) -> Result<Self> {
        if let Auth::Header(_, value) = &mut endpoint.auth {
            *value = copy_header_value(value);
        }
        let mut headers = HeaderMap::with_capacity(8);
        if endpoint.has_body() {
            headers.insert(CONTENT_TYPE, HeaderValue::from_static(endpoint.framing.get_content_type()));
            headers.extend(endpoint.should_gzip.then_some((CONTENT_ENCODING, HeaderValue::from_static("gzip"))));
        }
        let mut constant_headers = endpoint.headers.get_constant_headers().clone();
        constant_headers.values_mut().for_each(|value| *value = copy_header_value(value));
        headers.extend(constant_headers);
        Ok(Self { client: endpoint.http.get_client(endpoint.url.get_base_url())?, headers, endpoint })
    }

    async fn send_rows(&self, rows: Request, is_repeated_delete: bool) -> SendOutcome {
        let (endpoint, row_count) = (&self.endpoint, rows.bodies.len());
        let (url, values) = split_route(&rows.route);
        let url = url.map_or_else(
            || endpoint.url.get_base_url().clone(),
            |url| Url::parse(url).expect("a rendered URL is valid"),
        );
        let mut request = reqwest::Request::new(endpoint.method.clone(), url);
        let headers = request.headers_mut();
        *headers = self.headers.clone();
        headers.insert(
            IDEMPOTENCY_KEY,
            format_idempotency_key(rows.idempotency_key.wrapping_add(rows.item_retry_count.into())),
        );
        for (name, value) in endpoint.headers.parse_rendered_headers(values) {
            headers.insert(name, value);
        }
        if endpoint.has_body() {
            let body = endpoint.framing.join_bodies(rows.bodies);
            *request.body_mut() =
                Some(if endpoint.should_gzip { compress_body(body).await.into() } else { body.into() });
        }
        match endpoint.auth.send_request(&self.client, endpoint.url.get_display_text(), request).await {
            Ok(response) => endpoint.classify_response(response, row_count, is_repeated_delete).await,
            Err(error) => error.into(),
        }
    }
}

#[async_trait]
impl Target for Sender {
    async fn send_request(&self, rows: Request) -> SendOutcome {
        self.send_rows(rows, false).await
    }
}

/// Sends DELETE requests, and records each attempt in `log`.
pub struct DeleteSender {
    pub sender: Sender,
    pub log: DeleteLog,
}

#[async_trait]
impl Target for DeleteSender {
    async fn send_request(&self, rows: Request) -> SendOutcome {
        let key = rows.idempotency_key;
        let is_repeat = match self.log.begin_attempt(key).await {
            Ok(is_repeat) => is_repeat,
            Err(error) => return SendOutcome::Retry { cause: RetryCause::Unavailable, error, retry_after: None },
        };
        let outcome = self.sender.send_rows(rows, is_repeat).await;
        self.log.end_attempt(key, is_repeat, &outcome).await;
        outcome
    }
}

async fn compress_body(body: Bytes) -> Vec<u8> {
    let is_small = body.len() <= INLINE_GZIP_BYTES;
    let compress = move || {
        let mut encoder = GzEncoder::new(Vec::with_capacity(body.len() / 4), Compression::fast());
        encoder.write_all(&body).and_then(|()| encoder.finish()).expect("writing to memory cannot fail")
    };
    if is_small { compress() } else { tokio::task::spawn_blocking(compress).await.expect("compressing does not panic") }
}
