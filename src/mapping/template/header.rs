//! Parses and renders a `headers` block, whose values may contain placeholders. No value can inject another header.

use regex::Regex;
use reqwest::header::{HeaderMap, HeaderName, HeaderValue};

use super::text::{BoundTemplate, Template};
use crate::config::{Setting, is_sensitive_name};
use crate::diagnostics::{Result, Secret, text};
use crate::row::{Row, Schema};

/// These headers describe the connection or the body encoding, so only the HTTP client can set them.
const RESERVED_HEADERS: [&str; 7] =
    ["connection", "content-encoding", "content-length", "host", "te", "transfer-encoding", "upgrade"];
/// The usual limit of servers and proxies.
const MAX_HEADER_VALUE_BYTES: usize = 8192;

/// The configured headers, split into constant values and templates that depend on the row.
#[derive(Clone, Default)]
pub struct HeaderTemplates {
    constant_headers: HeaderMap,
    row_templates: Vec<(HeaderName, Template)>,
}

impl HeaderTemplates {
    /// An absent `setting` yields no headers.
    pub fn parse(setting: &Setting) -> Self {
        let mut headers = Self::default();
        for (name, value) in setting.get_entries().unwrap_or_default() {
            headers.add_header(name, &value);
        }
        headers
    }

    /// Returns `None`, and reports an error on `setting`, if `name` is invalid or in `RESERVED_HEADERS`.
    pub fn parse_name(name: &str, setting: &Setting) -> Option<HeaderName> {
        match HeaderName::try_from(name) {
            Ok(name) if RESERVED_HEADERS.contains(&name.as_str()) => {
                setting.report_error("is set by rowcast itself", "remove it")
            }
            Ok(name) => return Some(name),
            Err(_) => {
                setting.report_error("is not a valid header name", "use letters, digits and hyphens, as in X-Tenant")
            }
        }
        None
    }

    fn add_header(&mut self, name: &str, value: &Setting) -> Option<()> {
        let name = Self::parse_name(name, value)?;
        // A block refers to a secret in a file. Braces in a secret are literal, not placeholders.
        let template = match value.is_object() {
            true => {
                Template { literals: vec![value.read_secret()?.expose_secret().to_owned()], column_names: Vec::new() }
            }
            false => Template::parse(value)?,
        };
        if template.literals.iter().any(|literal| literal.contains(char::is_control)) {
            value.report_error("contains a line break or another control character", "remove it");
            return None;
        }
        let Some(text) = template.get_constant_text() else {
            self.row_templates.push((name, template));
            return Some(());
        };
        let mut header_value = HeaderValue::from_bytes(text.trim().as_bytes()).ok()?;
        if is_sensitive_name(name.as_str()) {
            // Registers only the last word for redaction, because a server that echoes a token omits `Bearer`.
            Secret::new(text.split_whitespace().next_back().unwrap_or_default());
            header_value.set_sensitive(true);
        }
        self.constant_headers.insert(name, header_value);
        Some(())
    }

    /// Returns the column name of each placeholder in the header values.
    pub fn get_column_names(&self) -> impl Iterator<Item = &String> {
        self.row_templates.iter().flat_map(|(_, template)| template.get_column_names())
    }

    /// Returns the headers that are the same for every row.
    pub fn get_constant_headers(&self) -> &HeaderMap {
        &self.constant_headers
    }

    /// Resolves column names to indexes. Fails if a column is missing from `schema` or ambiguous.
    pub fn bind_schema(&self, schema: &Schema) -> Result<BoundHeaders> {
        let bind_header = |(name, template): &(HeaderName, Template)| Ok((name.clone(), template.bind_schema(schema)?));
        self.row_templates.iter().map(bind_header).collect::<Result<_>>().map(BoundHeaders)
    }

    /// Returns a predicate that accepts the bytes that `BoundHeaders::render_headers` can produce.
    pub fn build_matcher(&self) -> impl Fn(&[u8]) -> bool + use<> {
        let build_line_pattern = |(_, template): &(HeaderName, Template)| {
            let literals: Vec<String> = template.literals.iter().map(|literal| regex::escape(literal.trim())).collect();
            literals.join(r"[^\x00-\x1F\x7F]*") + "\n"
        };
        let lines: String = self.row_templates.iter().map(build_line_pattern).collect();
        let pattern = Regex::new(&format!("^{lines}$")).expect("the literals are escaped");
        move |rendered_values| {
            str::from_utf8(rendered_values).is_ok_and(|text| {
                pattern.is_match(text) && text.lines().all(|line| line.len() <= MAX_HEADER_VALUE_BYTES)
            })
        }
    }

    /// Yields the headers in the output of `BoundHeaders::render_headers`. A header with an empty value is omitted.
    pub fn parse_rendered_headers<'a>(
        &'a self,
        rendered_values: &'a [u8],
    ) -> impl Iterator<Item = (HeaderName, HeaderValue)> + 'a {
        let values = self.row_templates.iter().zip(rendered_values.split(|&byte| byte == b'\n'));
        values.filter(|(_, value)| !value.is_empty()).map(|((name, _), value)| {
            (name.clone(), HeaderValue::from_bytes(value).expect("rendering rejects control characters"))
        })
    }
}

/// The headers that depend on the row.
pub struct BoundHeaders(Vec<(HeaderName, BoundTemplate)>);

impl BoundHeaders {
    /// Returns the index of each column that `render_headers` reads, with duplicates.
    pub fn get_column_indexes(&self) -> impl Iterator<Item = usize> {
        self.0.iter().flat_map(|(_, template)| template.get_column_indexes().iter().copied())
    }

    /// Appends the values to `output`, one per line, as bytes that can be part of a route or a cache key.
    /// An error is the reason to dead-letter `row`.
    pub fn render_headers(&self, row: Row, output: &mut Vec<u8>) -> Result<(), String> {
        for (name, template) in &self.0 {
            let value = template.render_text_with(row, |_, value, output| {
                if value.contains(char::is_control) {
                    return Err(format!(
                        "contains a line break or another control character, which is invalid in the header {name}"
                    ));
                }
                output.push_str(value);
                Ok(())
            })?;
            if value.len() > MAX_HEADER_VALUE_BYTES {
                return Err(format!(
                    "the header {name} would be longer than {} bytes",
                    text::format_number(MAX_HEADER_VALUE_BYTES as u64)
                ));
            }
            output.extend_from_slice(value.trim().as_bytes());
            output.push(b'\n');
        }
        Ok(())
    }
}
