//! Joins the row bodies of a batch into one request body.

use bytes::Bytes;
use serde::de::IgnoredAny;

use crate::config::{Section, Setting};
use crate::contracts::RequestLimits;
use crate::mapping::BodyTemplate;

/// The format of a request body.
#[derive(Clone, Debug, Default, PartialEq)]
pub enum Framing {
    /// One row per request, unchanged.
    #[default]
    Single,
    /// A JSON array between `prefix` and `suffix`.
    Array { prefix: Vec<u8>, suffix: Vec<u8> },
    /// Newline-delimited JSON.
    Lines,
}

impl Framing {
    /// Parses the `batch` block of `target`, and the corresponding request limits.
    pub fn parse(target: &Section) -> (Self, RequestLimits) {
        let Some(batch) = target.get("batch").get_optional_section() else {
            return (Self::Single, RequestLimits::parse(target, 1));
        };
        let is_ndjson = batch.get("format").parse_choice(&[("array", false), ("ndjson", true)]).unwrap_or(false);
        let wrapper = batch.get("wrapper");
        if is_ndjson && wrapper.is_set() {
            wrapper.report_error("cannot be used with `format = ndjson`", "remove `wrapper`, or `format = ndjson`");
        }
        let (prefix, suffix) = parse_wrapper(&wrapper).unwrap_or_default();
        let framing = if is_ndjson { Self::Lines } else { Self::Array { prefix, suffix } };
        let limits = framing.parse_limits(target, &batch, RequestLimits::default().max_batch_bytes);
        (framing, limits)
    }

    /// Parses `size` and `maxSize` of `batch`. `maxSize` applies to the whole body, including this framing.
    pub fn parse_limits(&self, target: &Section, batch: &Section, default_bytes: usize) -> RequestLimits {
        let max_row_count = batch.get("size").parse_integer(1..=100_000).unwrap_or(500);
        let max_bytes = batch.get("maxSize").parse_byte_size().map_or(default_bytes, |max_bytes| max_bytes as usize);
        RequestLimits {
            max_batch_bytes: max_bytes.saturating_sub(self.join_bodies(Vec::new()).len()),
            ..RequestLimits::parse(target, max_row_count)
        }
    }

    /// Returns the `Content-Type` of a joined body.
    pub fn get_content_type(&self) -> &'static str {
        if *self == Self::Lines { "application/x-ndjson" } else { "application/json" }
    }

    /// Checks that a body stays one element of its batch, and so cannot alter the other rows or the wrapper.
    pub fn validate_body(&self, body: &[u8]) -> Result<(), String> {
        match self {
            Self::Single => Ok(()),
            Self::Lines if body.contains(&b'\n') => Err("its body has a line break".into()),
            _ => serde_json::from_slice::<IgnoredAny>(body)
                .map(drop)
                .map_err(|error| format!("its body is not one JSON value ({error})")),
        }
    }

    /// With `Single`, `bodies` must have at most one element.
    pub fn join_bodies(&self, mut bodies: Vec<Bytes>) -> Bytes {
        let total_bytes: usize = bodies.iter().map(|body| body.len() + 1).sum();
        let (mut buffer, separator) = match self {
            Self::Single => return bodies.pop().unwrap_or_default(),
            Self::Lines => (Vec::with_capacity(total_bytes), b'\n'),
            Self::Array { prefix, suffix } => {
                let mut buffer = Vec::with_capacity(prefix.len() + total_bytes + 2 + suffix.len());
                buffer.extend_from_slice(prefix);
                buffer.push(b'[');
                (buffer, b',')
            }
        };
        for body in &bodies {
            buffer.extend_from_slice(body);
            buffer.push(separator);
        }
        if let Self::Array { suffix, .. } = self {
            buffer.pop_if(|last_byte| *last_byte == b',');
            buffer.push(b']');
            buffer.extend_from_slice(suffix);
        }
        buffer.into()
    }
}

fn parse_wrapper(setting: &Setting) -> Option<(Vec<u8>, Vec<u8>)> {
    let affixes = BodyTemplate::parse(setting)?.split_at_placeholder("rows");
    if affixes.is_none() {
        setting.report_error(
            "needs the value \"{rows}\" once, and no other placeholder",
            "write `wrapper { events = \"{rows}\" }`",
        );
    }
    affixes
}
