//! Buffers an HTTP response, and detects failure indicators in its body. The format is detected from the body, because
//! servers often send a wrong `Content-Type`, or none.

use std::io::Read;
use std::sync::LazyLock;
use std::time::{Duration, SystemTime};

use bytes::Bytes;
use flate2::read::{MultiGzDecoder, ZlibDecoder};
use regex::Regex;
use reqwest::header::{CONTENT_ENCODING, CONTENT_TYPE, HeaderMap, HeaderName, LOCATION, RETRY_AFTER};
use reqwest::{Response, StatusCode};
use serde::Deserialize;
use serde::de::{Deserializer, MapAccess, Visitor};
use serde_json::value::RawValue;

use crate::diagnostics::{secret, text};

/// The maximum number of body characters in an error message or dead letter.
pub const MAX_EXCERPT_CHARS: usize = 2048;
/// A longer `Retry-After` is more likely a server bug than intentional.
const MAX_RETRY_AFTER: Duration = Duration::from_secs(3600);

static HTML_START: LazyLock<Regex> = LazyLock::new(|| {
    let pattern = r"(?is)^(\s|<\?xml[^>]*>|<!--.*?-->)*<(!doctype\s+html|html|head|body|meta|title|script|form)[\s/>]";
    Regex::new(pattern).expect("the pattern is valid")
});
static HTML_TAG: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(r"(?i)<(html|head|body|script|form|input|iframe|div|h[1-6]|p|a|br)[\s/>]").expect("the pattern is valid")
});

/// A response whose body is in memory, up to a size limit.
pub struct BufferedResponse {
    pub status: StatusCode,
    pub headers: HeaderMap,
    /// Decoded according to `Content-Encoding`.
    pub body: Bytes,
    /// Set when `body` is only a prefix of the content, possibly an empty one.
    pub body_error: Option<BodyError>,
}

/// The reason for which a response body is incomplete.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum BodyError {
    #[error("the response body is larger than {} MiB", .max_bytes >> 20)]
    TooLarge { max_bytes: usize },
    #[error("the response body cannot be decoded (Content-Encoding: {content_encoding})")]
    Undecodable { content_encoding: String },
    #[error("the connection closed before the end of the response body")]
    Interrupted,
}

/// The top-level members of a JSON body that report a failure.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct FailureFlags {
    /// `"ok": false` or `"success": false`.
    pub is_unsuccessful: bool,
    /// `"errors": true`, or a non-empty `errors` list.
    pub has_errors: bool,
}

impl BufferedResponse {
    /// `max_bytes` limits the body both before and after decompression.
    pub(super) async fn from_response(mut response: Response, max_bytes: usize) -> reqwest::Result<Self> {
        let (status, headers) = (response.status(), std::mem::take(response.headers_mut()));
        let (body, body_error) = match read_body(&mut response, max_bytes).await {
            Ok(body) => (body, None),
            Err(error) if status.is_success() => return Err(error),
            // A failure status is valid without its body.
            Err(_) => (Bytes::new(), Some(BodyError::Interrupted)),
        };
        let mut buffered_response = Self { status, headers, body, body_error };
        if buffered_response.body.len() <= max_bytes
            && !buffered_response.body.is_empty()
            && let Some(content_encoding) = buffered_response.get_header(CONTENT_ENCODING).map(str::to_ascii_lowercase)
        {
            // Boxed, so that the future of every other request stays small.
            Box::pin(buffered_response.decompress_body(content_encoding, max_bytes)).await;
        }
        if buffered_response.body.len() > max_bytes {
            buffered_response.body_error = Some(BodyError::TooLarge { max_bytes });
        }
        Ok(buffered_response)
    }

    async fn decompress_body(&mut self, content_encoding: String, max_bytes: usize) {
        let compressed_body = std::io::Cursor::new(self.body.clone());
        let decoder: Box<dyn Read + Send> = match content_encoding.trim() {
            "gzip" | "x-gzip" => Box::new(MultiGzDecoder::new(compressed_body)),
            "deflate" => Box::new(ZlibDecoder::new(compressed_body)),
            // Plain text is not compressed, regardless of the header, which may be `identity` or a character set.
            _ if str::from_utf8(&self.body).is_ok_and(|text| !text.contains(is_binary_char)) => return,
            _ => {
                (self.body, self.body_error) = (Bytes::new(), Some(BodyError::Undecodable { content_encoding }));
                return;
            }
        };
        let decompress = move || {
            let mut content = Vec::new();
            let is_valid = decoder.take(max_bytes as u64 + 1).read_to_end(&mut content).is_ok();
            (content, is_valid)
        };
        let (content, is_valid) = tokio::task::spawn_blocking(decompress).await.unwrap_or_default();
        self.body = content.into();
        self.body_error = (!is_valid).then_some(BodyError::Undecodable { content_encoding });
    }

    /// Returns the first value of `name`, or `None` if it is missing or not visible ASCII.
    pub fn get_header(&self, name: HeaderName) -> Option<&str> {
        self.headers.get(name)?.to_str().ok()
    }

    /// Returns the `Retry-After` delay, limited to `MAX_RETRY_AFTER`.
    pub fn get_retry_after(&self) -> Option<Duration> {
        parse_retry_after(&self.headers)
    }

    /// Decodes UTF-8, or the encoding of a byte-order mark. The result is lossy, so it must not be forwarded.
    pub fn decode_text(&self) -> std::borrow::Cow<'_, str> {
        encoding_rs::UTF_8.decode(&self.body).0
    }

    /// Returns the status and the start of the body, without secrets.
    pub fn format_excerpt(&self) -> String {
        let detail = match self.get_header(LOCATION).filter(|_| self.status.is_redirection()) {
            // A redirect's query can repeat a secret from the request's.
            Some(location) => format!("to {}", location.split('?').next().unwrap_or_default()),
            None => encoding_rs::UTF_8.decode(&self.body[..self.body.len().min(4 * MAX_EXCERPT_CHARS)]).0.into_owned(),
        };
        let excerpt = secret::redact_secrets(format!("{} {}", self.status, detail.trim()));
        text::truncate_text(excerpt.trim_end(), MAX_EXCERPT_CHARS).into_owned()
    }

    /// `text` is the result of `decode_text`. A `text/html` body without markup, such as `OK`, is not HTML.
    pub fn is_html(&self, text: &str) -> bool {
        let is_declared = || self.get_header(CONTENT_TYPE).is_some_and(|value| value.to_lowercase().contains("html"));
        !text.trim_start().starts_with(['{', '[', '"'])
            && text.contains('<')
            && (HTML_START.is_match(text) || (is_declared() && HTML_TAG.is_match(text)))
    }
}

/// Stops after the chunk that exceeds `max_bytes`. A body of one chunk, which is the usual case, is not copied.
async fn read_body(response: &mut Response, max_bytes: usize) -> reqwest::Result<Bytes> {
    let Some(first_chunk) = response.chunk().await? else { return Ok(Bytes::new()) };
    let Some(second_chunk) = response.chunk().await? else { return Ok(first_chunk) };
    let mut body = [first_chunk, second_chunk].concat();
    while body.len() <= max_bytes
        && let Some(chunk) = response.chunk().await?
    {
        body.extend_from_slice(&chunk);
    }
    Ok(body.into())
}

fn is_binary_char(character: char) -> bool {
    character.is_control() && !character.is_whitespace()
}

/// Accepts seconds or an HTTP date. The delay is limited to `MAX_RETRY_AFTER`, and is zero for a past date.
pub fn parse_retry_after(headers: &HeaderMap) -> Option<Duration> {
    let value = headers.get(RETRY_AFTER)?.to_str().ok()?.trim();
    let delay = match value.parse() {
        Ok(seconds) => Duration::try_from_secs_f64(seconds).ok()?,
        Err(_) => httpdate::parse_http_date(value).ok()?.duration_since(SystemTime::now()).unwrap_or_default(),
    };
    Some(delay.min(MAX_RETRY_AFTER))
}

impl FailureFlags {
    /// Scans a JSON object, or several in sequence, without building a tree. Flags before a syntax error count.
    pub fn from_text(text: &str) -> Self {
        let mut flags = Self::default();
        if text.trim_start().starts_with('{') {
            let mut deserializer = serde_json::Deserializer::from_str(text);
            while deserializer.deserialize_map(&mut flags).is_ok() {}
        }
        flags
    }
}

#[derive(Deserialize)]
#[serde(field_identifier, rename_all = "lowercase")]
enum MemberName {
    Ok,
    Success,
    Errors,
    #[serde(other)]
    Other,
}

impl<'de> Visitor<'de> for &mut FailureFlags {
    type Value = ();

    fn expecting(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.write_str("a JSON object")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut members: A) -> Result<(), A::Error> {
        while let Some((name, value)) = members.next_entry::<MemberName, &RawValue>()? {
            let value = value.get();
            match name {
                MemberName::Ok | MemberName::Success => self.is_unsuccessful |= value == "false",
                MemberName::Errors => {
                    self.has_errors |=
                        value == "true" || value.strip_prefix('[').is_some_and(|remainder| remainder.trim() != "]");
                }
                MemberName::Other => {}
            }
        }
        Ok(())
    }
}
