//! A URL with placeholders in its path and query. No value can change its host or the structure of its path.

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, percent_decode_str, utf8_percent_encode};
use regex::Regex;
use reqwest::Url;
use reqwest::header::HeaderValue;
use url::Position;

use super::text::{BoundTemplate, Template};
use crate::config::{Setting, parse_url_text, redact_url, take_credentials};
use crate::diagnostics::{Result, text};
use crate::row::{Row, Schema};

/// All ASCII characters except the unreserved characters of RFC 3986.
const PERCENT_ENCODE_SET: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_').remove(b'~');
/// The usual limit of servers and proxies.
const MAX_URL_BYTES: usize = 8192;

/// A validated URL template whose placeholders refer to columns by name.
#[derive(Clone)]
pub struct UrlTemplate {
    /// Normalized, without credentials or fragment.
    template: Template,
    /// The number of leading placeholders that are in the path. The others are in the query.
    path_placeholder_count: usize,
    base_url: Url,
    display_text: String,
    authorization: Option<HeaderValue>,
}

impl UrlTemplate {
    /// Returns `None` if `setting` is absent or invalid, as with a placeholder outside the path and the query.
    pub fn parse(setting: &Setting) -> Option<Self> {
        let template = Template::parse(setting)?;
        // Each placeholder is replaced by a unique marker, so that the URL parser determines its component.
        let literal_text = template.literals.concat().to_lowercase().replace(['\t', '\r', '\n'], "");
        let marker = (1..)
            .map(|repeat_count| format!("qz{}j", "x".repeat(repeat_count)))
            .find(|candidate| !literal_text.contains(candidate))?;
        let url = parse_url_text(setting, &template.literals.join(&marker))?;
        let fix = "keep placeholders in the path and the query, as in \"https://api.example/users/{id}?plan={plan}\"";
        Self::from_marked_url(url, &marker, template.column_names)
            .inspect_err(|message| setting.report_error(message, fix))
            .ok()
    }

    /// Creates a template without placeholders. The credentials of `url` are extracted and its fragment is removed.
    pub fn from_constant_url(mut url: Url) -> Self {
        let authorization = take_credentials(&mut url);
        url.set_fragment(None);
        let template = Template { literals: vec![url.to_string()], column_names: Vec::new() };
        Self { template, path_placeholder_count: 0, display_text: redact_url(&url), base_url: url, authorization }
    }

    fn from_marked_url(url: Url, marker: &str, names: Vec<String>) -> Result<Self, &'static str> {
        let mut url_template = Self::from_constant_url(url);
        if names.is_empty() {
            return Ok(url_template);
        }
        if url_template.base_url[Position::BeforePath..].matches(marker).count() != names.len() {
            return Err("has a placeholder outside the path and the query, where a row could choose the host");
        }
        let literals: Vec<String> = url_template.base_url.as_str().split(marker).map(str::to_owned).collect();
        if literals[..names.len()].iter().any(|literal| literal.bytes().rev().take(2).any(|byte| byte == b'%')) {
            return Err("has a placeholder inside a % escape");
        }
        url_template.path_placeholder_count = url_template.base_url.path().matches(marker).count();
        let is_path_displayed =
            url_template.display_text.matches(marker).count() == url_template.path_placeholder_count;
        for name in &names[..url_template.path_placeholder_count] {
            url_template.display_text = url_template.display_text.replacen(
                marker,
                &format!("{{{}}}", if is_path_displayed { name } else { "…" }),
                1,
            );
        }
        url_template.base_url.set_query(None);
        let constant_path = url_template.base_url.path().split(marker).next().unwrap_or("/").to_owned();
        let end = if url_template.path_placeholder_count == 0 {
            constant_path.len()
        } else {
            constant_path.rfind('/').map_or(0, |slash_index| slash_index + 1)
        };
        url_template.base_url.set_path(&constant_path[..end]);
        url_template.template = Template { literals, column_names: names };
        Ok(url_template)
    }

    /// Returns the column name of each placeholder: first those in the path, then those in the query.
    pub fn get_column_names(&self) -> &[String] {
        self.template.get_column_names()
    }

    /// Returns the column name of each placeholder in the path.
    pub fn get_path_column_names(&self) -> &[String] {
        &self.get_column_names()[..self.path_placeholder_count]
    }

    /// Returns the full URL if it has no placeholder, and otherwise the prefix that is the same for every row.
    pub fn get_base_url(&self) -> &Url {
        &self.base_url
    }

    /// Returns the URL without secrets, for messages.
    pub fn get_display_text(&self) -> &str {
        &self.display_text
    }

    /// Returns the user name and password of the configured URL as an `Authorization` value.
    pub fn get_credentials(&self) -> Option<HeaderValue> {
        self.authorization.clone()
    }

    /// True if the row selects the resource, in which case status 404 applies to the row rather than the endpoint.
    pub fn has_path_placeholder(&self) -> bool {
        self.path_placeholder_count > 0
    }

    /// Returns a predicate that accepts the URLs that `BoundUrl::render_url` can produce, or `None` for a constant URL.
    pub fn build_matcher(&self) -> impl Fn(Option<&str>) -> bool + use<> {
        let mut pattern = format!("^{}", regex::escape(&self.template.literals[0]));
        for (index, literal) in self.template.literals[1..].iter().enumerate() {
            let repetition = if index < self.path_placeholder_count { '+' } else { '*' };
            pattern += &format!("(?:[A-Za-z0-9._~-]|%[0-9A-F]{{2}}){repetition}{}", regex::escape(literal));
        }
        let pattern = Regex::new(&format!("{pattern}$")).expect("the literals are escaped");
        let (is_constant, has_path_placeholder) = (self.get_column_names().is_empty(), self.has_path_placeholder());
        let path_start = self.base_url[..Position::BeforePath].len();
        move |url| match url {
            Some(url) => {
                url.len() <= MAX_URL_BYTES
                    && pattern.is_match(url)
                    && !(has_path_placeholder && has_dot_segment(&url[path_start..]))
            }
            None => is_constant,
        }
    }

    /// Resolves column names to indexes. Fails if a column is missing from `schema` or ambiguous.
    pub fn bind_schema(&self, schema: &Schema) -> Result<BoundUrl> {
        let path_start = self.base_url[..Position::BeforePath].len();
        Ok(BoundUrl {
            template: self.template.bind_schema(schema)?,
            path_placeholder_count: self.path_placeholder_count,
            path_start,
        })
    }
}

/// A URL template whose placeholders refer to the column indexes of one schema.
pub struct BoundUrl {
    template: BoundTemplate,
    path_placeholder_count: usize,
    path_start: usize,
}

impl BoundUrl {
    /// Returns the column index of each placeholder, in order and with duplicates.
    pub fn get_column_indexes(&self) -> &[usize] {
        self.template.get_column_indexes()
    }

    /// Returns the URL of `row`, which `Url::parse` leaves unchanged. An error is the reason to dead-letter `row`.
    pub fn render_url(&self, row: Row) -> Result<String, String> {
        let url = self.template.render_text_with(row, |placeholder_index, value, output| {
            if placeholder_index < self.path_placeholder_count && value.trim().is_empty() {
                return Err("is empty, and the URL's path needs it".to_owned());
            }
            if value.len() > MAX_URL_BYTES {
                return Err(format!(
                    "is too long for a URL, whose limit is {} bytes",
                    text::format_number(MAX_URL_BYTES as u64)
                ));
            }
            output.extend(utf8_percent_encode(value, PERCENT_ENCODE_SET));
            Ok(())
        })?;
        if url.len() > MAX_URL_BYTES {
            return Err(format!("the URL would be longer than {} bytes", text::format_number(MAX_URL_BYTES as u64)));
        }
        if self.path_placeholder_count > 0 && has_dot_segment(&url[self.path_start..]) {
            return Err("a value would put . or .. in the URL's path, which would select another resource".to_owned());
        }
        Ok(url)
    }
}

/// Checks the decoded path, because some proxies decode `%2F` before they resolve `..`.
fn has_dot_segment(path_and_query: &str) -> bool {
    let path = path_and_query.split('?').next().unwrap_or_default();
    percent_decode_str(path).decode_utf8_lossy().split(['/', '\\']).any(|segment| matches!(segment, "." | ".."))
}
