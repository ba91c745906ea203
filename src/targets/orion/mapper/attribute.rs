//! Encodes a cell as an NGSIv2 attribute: `{"value":...,"type":"..."}`.

use chrono::{Datelike, SecondsFormat};
use serde_json::Value as Json;

use super::{geo, rules};
use crate::mapping::json;
use crate::row::{Row, Value, ValueKind, typed};

/// The attribute type that Orion indexes as the location of an entity.
pub const GEO_JSON: &str = "geo:json";
const UNRESTRICTED_TEXT_TYPE: &str = "TextUnrestricted";
const STRUCTURED_VALUE_TYPE: &str = "StructuredValue";
const EXPECTED_TEXT: &str = "text that Orion can store, because Orion would truncate it at its NUL character";
const EXPECTED_PLAIN_JSON: &str = "plain JSON data: Orion would run a key that begins with $ as an update operator";

/// The JSON encoding of an attribute value.
#[derive(Clone, Copy, PartialEq)]
enum ValueFormat {
    Text,
    Number,
    Boolean,
    DateTime,
    Structured,
    Location,
}

/// An attribute type set in the mapping. A type that Orion does not interpret, such as `Relationship`, has no `format`.
#[derive(Clone)]
pub struct TypeOverride {
    type_name: String,
    format: Option<ValueFormat>,
}

impl TypeOverride {
    /// Matches `type_name` case-insensitively against Orion's built-in types. Any other name is kept unchanged.
    pub fn new(type_name: &str) -> Self {
        let builtin_types = [
            ("Text", ValueFormat::Text),
            (UNRESTRICTED_TEXT_TYPE, ValueFormat::Text),
            ("Number", ValueFormat::Number),
            ("Integer", ValueFormat::Number),
            ("Float", ValueFormat::Number),
            ("Boolean", ValueFormat::Boolean),
            ("DateTime", ValueFormat::DateTime),
            ("ISO8601", ValueFormat::DateTime),
            (STRUCTURED_VALUE_TYPE, ValueFormat::Structured),
            (GEO_JSON, ValueFormat::Location),
        ];
        let builtin_type = builtin_types.into_iter().find(|(name, _)| name.eq_ignore_ascii_case(type_name));
        let format = builtin_type.map(|(_, format)| format);
        Self { type_name: builtin_type.map_or(type_name, |(name, _)| name).to_owned(), format }
    }

    /// Returns true for `geo:json`, of which Orion allows one attribute per entity.
    pub fn is_location(&self) -> bool {
        self.format == Some(ValueFormat::Location)
    }
}

/// The column indexes from which the value of one attribute is read.
pub enum AttributeSource {
    Column(usize, Option<TypeOverride>),
    Point { latitude: usize, longitude: usize },
}

impl AttributeSource {
    /// Returns one index, or the latitude and longitude indexes of a point.
    pub fn get_column_indexes(&self) -> Vec<usize> {
        match *self {
            Self::Column(column, _) => vec![column],
            Self::Point { latitude, longitude } => vec![latitude, longitude],
        }
    }

    /// Appends the attribute object to `output`. An error is the reason to dead-letter `row`.
    pub fn write_attribute(&self, row: Row, output: &mut Vec<u8>) -> Result<(), String> {
        output.extend_from_slice(br#"{"value":"#);
        let (type_name, is_unrestricted) = match self {
            Self::Column(column, type_override) => {
                write_value(row.read_value(*column)?, type_override.as_ref(), output)
                    .map_err(|expected| typed::format_type_mismatch(row, *column, expected))?
            }
            Self::Point { latitude, longitude } => {
                geo::write_point(row, *latitude, *longitude, output).map(|()| (GEO_JSON, false))?
            }
        };
        let should_change_type =
            is_unrestricted && matches!(type_name, "Text" | STRUCTURED_VALUE_TYPE | UNRESTRICTED_TEXT_TYPE);
        output.extend_from_slice(br#","type":"#);
        json::write_string(output, if should_change_type { UNRESTRICTED_TEXT_TYPE } else { type_name });
        // Any other type carries information that must be preserved, so the exemption is set in the metadata.
        if is_unrestricted && !should_change_type {
            output.extend_from_slice(br#","metadata":{"TextUnrestricted":{"value":true,"type":"Boolean"}}"#);
        }
        output.push(b'}');
        Ok(())
    }
}

/// Returns the attribute type, and whether `value` contains a forbidden character. An error describes the expected
/// format of `value`.
fn write_value<'a>(
    value: Value,
    type_override: Option<&'a TypeOverride>,
    output: &mut Vec<u8>,
) -> Result<(&'a str, bool), &'static str> {
    let resolve_type_name =
        |inferred_type| type_override.map_or(inferred_type, |type_override| type_override.type_name.as_str());
    let format = type_override.and_then(|type_override| type_override.format);
    if value.kind == ValueKind::Null
        || (format.is_some_and(|format| format != ValueFormat::Text) && value.text.trim().is_empty())
    {
        output.extend_from_slice(b"null");
        return Ok((resolve_type_name("None"), false));
    }
    let inferred_type = match value.kind {
        ValueKind::Number if !is_inexact_integer(value.text) => ValueFormat::Number,
        ValueKind::Boolean => ValueFormat::Boolean,
        ValueKind::DateTime => ValueFormat::DateTime,
        ValueKind::Json => ValueFormat::Structured,
        _ => ValueFormat::Text,
    };
    let (type_name, is_unrestricted) = match format {
        Some(format) => write_formatted_value(format, value.text, output)?,
        // Orion cannot represent values such as NaN or a zero date, so they are written as text.
        None if matches!(inferred_type, ValueFormat::Number | ValueFormat::DateTime) => {
            write_formatted_value(inferred_type, value.text, output)
                .or_else(|_| write_formatted_value(ValueFormat::Text, value.text, output))?
        }
        None => write_formatted_value(inferred_type, value.text, output)?,
    };
    Ok((resolve_type_name(type_name), is_unrestricted))
}

/// Orion stores every number as a double, which would change a long identifier.
fn is_inexact_integer(text: &str) -> bool {
    text.len() > 15 && text.parse::<i128>().is_ok_and(|integer| integer.unsigned_abs() > 1 << 53)
}

/// Leaves `output` unchanged on error.
fn write_formatted_value(
    format: ValueFormat,
    text: &str,
    output: &mut Vec<u8>,
) -> Result<(&'static str, bool), &'static str> {
    match format {
        ValueFormat::Text if text.contains('\0') => Err(EXPECTED_TEXT),
        ValueFormat::Text => {
            json::write_string(output, text);
            Ok(("Text", rules::has_forbidden_character(text)))
        }
        ValueFormat::Number => {
            typed::write_number(output, text).map(|()| ("Number", false)).ok_or(typed::EXPECTED_NUMBER)
        }
        ValueFormat::Boolean => {
            typed::write_boolean(output, text).map(|()| ("Boolean", false)).ok_or(typed::EXPECTED_BOOLEAN)
        }
        ValueFormat::DateTime => {
            // Orion rejects years before 1900 and strings over 29 characters, and stores UTC with milliseconds.
            let time = typed::parse_time(text).filter(|time| (1900..=9999).contains(&time.year()));
            let time = time.ok_or("a time in the year 1900 or later, such as 2026-05-01T10:00:00Z")?;
            json::write_string(output, &time.to_rfc3339_opts(SecondsFormat::Millis, true));
            Ok(("DateTime", false))
        }
        ValueFormat::Structured | ValueFormat::Location => {
            let document: Json = serde_json::from_str(text).map_err(|_| typed::EXPECTED_DOCUMENT)?;
            if format == ValueFormat::Location && !geo::is_location(&document) {
                return Err(geo::EXPECTED_GEOMETRY);
            }
            if document.as_object().is_some_and(|fields| fields.keys().any(|key| key.starts_with('$'))) {
                return Err(EXPECTED_PLAIN_JSON);
            }
            if has_matching_string(&document, |text| text.contains('\0')) {
                return Err(EXPECTED_TEXT);
            }
            typed::write_document(output, text).ok_or(typed::EXPECTED_DOCUMENT)?;
            Ok((STRUCTURED_VALUE_TYPE, has_matching_string(&document, rules::has_forbidden_character)))
        }
    }
}

fn has_matching_string(document: &Json, predicate: fn(&str) -> bool) -> bool {
    match document {
        Json::String(text) => predicate(text),
        Json::Array(items) => items.iter().any(|item| has_matching_string(item, predicate)),
        Json::Object(fields) => {
            fields.iter().any(|(key, value)| predicate(key) || has_matching_string(value, predicate))
        }
        _ => false,
    }
}
