//! Inspects JSON through serde_json's raw values, so that numbers keep their digits and no tree is allocated.

use std::borrow::Cow;
use std::fmt;

use serde::Deserializer;
use serde::de::{MapAccess, SeqAccess, Visitor};
use serde_json::value::RawValue;

use crate::codecs::record::trim_whitespace;
use crate::row::{ValueKind, fold_name};

/// Calls `callback` with the raw key and value of each object member, or with `None` and each array element.
pub fn visit_members<'a>(text: &'a str, callback: impl FnMut(Option<&'a str>, &'a str)) -> serde_json::Result<()> {
    let mut parser = serde_json::Deserializer::from_str(text);
    parser.deserialize_any(MemberVisitor(callback))?;
    parser.end()
}

struct MemberVisitor<F>(F);

impl<'a, F: FnMut(Option<&'a str>, &'a str)> Visitor<'a> for MemberVisitor<F> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("an object")
    }

    fn visit_map<A: MapAccess<'a>>(mut self, mut fields: A) -> Result<(), A::Error> {
        while let Some((key, value)) = fields.next_entry::<&RawValue, &RawValue>()? {
            self.0(Some(key.get()), value.get());
        }
        Ok(())
    }

    fn visit_seq<A: SeqAccess<'a>>(mut self, mut items: A) -> Result<(), A::Error> {
        while let Some(item) = items.next_element::<&RawValue>()? {
            self.0(None, item.get());
        }
        Ok(())
    }
}

/// Returns the message of `error` without its location, which is relative to the item rather than to the file.
pub fn get_error_cause(error: &serde_json::Error) -> String {
    let text = error.to_string();
    text.rsplit_once(" at line ").map_or(&*text, |(cause, _)| cause).to_owned()
}

/// Unescapes the string literal `raw`. Returns `None` if it contains an unpaired surrogate escape.
#[inline]
pub fn decode_string(raw: &str) -> Option<Cow<'_, str>> {
    if memchr::memchr(b'\\', raw.as_bytes()).is_none() {
        return Some(Cow::Borrowed(&raw[1..raw.len() - 1]));
    }
    serde_json::from_str(raw).ok().map(Cow::Owned)
}

/// Appends the text of a raw value to `output`, and returns its kind.
#[inline]
pub fn write_value(output: &mut String, raw: &str, should_trim: bool) -> ValueKind {
    let mut append = |kind, text: &str| {
        output.push_str(text);
        kind
    };
    match raw.as_bytes()[0] {
        b'"' => match decode_string(raw) {
            Some(text) => append(ValueKind::Text, if should_trim { trim_whitespace(&text) } else { &text }),
            None => append(ValueKind::Error, "the string contains an unpaired surrogate escape"),
        },
        b'n' => ValueKind::Null,
        b't' | b'f' => append(ValueKind::Boolean, raw),
        b'{' | b'[' => {
            write_minified(raw, output);
            ValueKind::Json
        }
        _ => append(ValueKind::Number, raw),
    }
}

/// Yields the index and value of each byte of the valid JSON `raw` that is outside a string.
fn iter_structural_bytes(raw: &str) -> impl Iterator<Item = (usize, u8)> {
    let (mut is_in_string, mut is_escaped) = (false, false);
    raw.bytes().enumerate().filter(move |&(_, byte)| {
        is_in_string ^= byte == b'"' && !is_escaped;
        is_escaped = byte == b'\\' && !is_escaped;
        !is_in_string
    })
}

/// Appends `raw` without whitespace between tokens, so that the result does not depend on indentation.
fn write_minified(raw: &str, output: &mut String) {
    let mut start = 0;
    for (index, _) in iter_structural_bytes(raw).filter(|(_, byte)| byte.is_ascii_whitespace()) {
        output.push_str(&raw[start..index]);
        start = index + 1;
    }
    output.push_str(&raw[start..]);
}

/// Whether the containers of the valid JSON `raw` are nested more than `max_depth` levels deep.
#[inline]
pub fn is_deeper_than(raw: &str, max_depth: usize) -> bool {
    let mut depth = 0;
    raw.len() > 2 * max_depth
        && memchr::memchr2_iter(b'{', b'[', raw.as_bytes()).nth(max_depth).is_some()
        && iter_structural_bytes(raw).any(|(_, byte)| {
            depth = depth + usize::from(matches!(byte, b'{' | b'[')) - usize::from(matches!(byte, b'}' | b']'));
            depth > max_depth
        })
}

/// The result of `find_nested_value`. `Duplicate` means that the path matches more than one value.
pub enum LookupResult<'a> {
    Missing,
    Value(&'a str),
    Duplicate,
}

impl<'a> LookupResult<'a> {
    fn merge_result(self, other: Self) -> Self {
        match (self, other) {
            (result, Self::Missing) | (Self::Missing, result) => result,
            _ => Self::Duplicate,
        }
    }
}

/// Finds the value at the folded `segments` in `raw`, which must be valid JSON.
pub fn find_nested_value<'a>(raw: &'a str, segments: &[String]) -> LookupResult<'a> {
    let Some((segment, remaining_segments)) = segments.split_first() else { return LookupResult::Value(raw) };
    let requested_index = segment.parse::<usize>().ok();
    // A path below a null, or past the end of a list, resolves to null.
    if raw == "null" {
        return LookupResult::Value(raw);
    }
    let (mut result, mut index) = (LookupResult::Missing, 0);
    if raw.starts_with(['{', '[']) {
        _ = visit_members(raw, |key, value| {
            let is_matching_key = |key: Cow<str>| {
                if key.is_ascii() { key.trim().eq_ignore_ascii_case(segment) } else { fold_name(&key) == *segment }
            };
            if key.map_or(requested_index == Some(index), |key| decode_string(key).is_some_and(is_matching_key)) {
                result = std::mem::replace(&mut result, LookupResult::Missing)
                    .merge_result(find_nested_value(value, remaining_segments));
            }
            index += 1;
        });
    }
    if raw.starts_with('[') && requested_index.is_some_and(|requested_index| requested_index >= index) {
        LookupResult::Value("null")
    } else {
        result
    }
}
