//! Extracts a lookup's columns from a JSON response.

use std::collections::HashMap;

use serde_json::value::RawValue;

use crate::clients::http::FailureFlags;
use crate::config::{Section, Setting, Value};
use crate::diagnostics::{secret, text};
use crate::mapping::json;
use crate::row::ValueKind;
use crate::steps::column_entries::parse_column_entries;

/// An owned value with its kind.
pub type Cell = (ValueKind, String);

/// A value for each field, or the row's dead letter reason.
pub type FieldValues = Result<Vec<Cell>, String>;

/// A lookup's `fields`, each with its JSON pointer and optional default.
pub struct Fields {
    fields: Vec<Field>,
    has_default: bool,
}

struct Field {
    name: String,
    pointer: String,
    default: Option<Cell>,
}

impl Fields {
    /// Parses `fields` and `default`. Returns `None` if `fields` is missing or not a block.
    pub fn parse(lookup: &Section) -> Option<Self> {
        const EXAMPLE: &str = "fields { seller = \"/seller/name\" }";
        let parse_pointer = |setting: &Setting| {
            let validate_pointer = |text: &str| (text.is_empty() || text.starts_with('/')).then(|| text.to_owned());
            setting.parse("a JSON pointer, such as \"/seller/name\"", validate_pointer)
        };
        let (fields_setting, defaults) = (lookup.get("fields").require_value(EXAMPLE), lookup.get("default"));
        let create_field = |(name, pointer)| Field { name, pointer, default: None };
        let mut fields: Vec<Field> =
            parse_column_entries(&fields_setting, EXAMPLE, parse_pointer)?.into_iter().map(create_field).collect();
        for (name, value) in defaults.get_entries().unwrap_or_default() {
            match fields.iter_mut().find(|field| field.name == name) {
                Some(field) => field.default = Some(parse_default_value(&value)),
                None => value.report_error("is not one of the lookup's `fields`", "use the same name in both"),
            }
        }
        Some(Self { fields, has_default: defaults.is_set() })
    }

    /// Returns the column names, in the order of the extracted values.
    pub fn iter_names(&self) -> impl Iterator<Item = &str> {
        self.fields.iter().map(|field| field.name.as_str())
    }

    /// Returns the values for a resource that does not exist, or `None` if the lookup has no `default`.
    pub fn get_defaults(&self) -> Option<Vec<Cell>> {
        let get_default = |field: &Field| field.default.clone().unwrap_or((ValueKind::Null, String::new()));
        self.has_default.then(|| self.fields.iter().map(get_default).collect())
    }

    /// Fails if `body` is not JSON, reports a failure, or lacks a field that has no default.
    pub fn extract_values(&self, body: &[u8]) -> FieldValues {
        // Some servers begin with a byte-order mark, which JSON lets a reader ignore.
        let body = body.strip_prefix("\u{feff}".as_bytes()).unwrap_or(body);
        let format_excerpt =
            || text::truncate_text(&secret::redact_secrets(String::from_utf8_lossy(body).into()), 200).into_owned();
        let document: &RawValue = serde_json::from_slice(body)
            .map_err(|error| format!("the response is not JSON ({error}): {}", format_excerpt()))?;
        // Defaults replace missing data, never a failed request.
        if self.fields.iter().all(|field| resolve_pointer(document, &field.pointer).is_none())
            && FailureFlags::from_text(document.get()) != FailureFlags::default()
        {
            return Err(format!("the response reports a failure: {}", format_excerpt()));
        }
        let extract_value = |field: &Field| {
            resolve_pointer(document, &field.pointer).and_then(to_cell).or_else(|| field.default.clone()).ok_or_else(
                || {
                    format!(
                        "the response has no value at {}, and {} has no `default`: {}",
                        field.pointer,
                        field.name,
                        format_excerpt()
                    )
                },
            )
        };
        self.fields.iter().map(extract_value).collect()
    }
}

fn parse_default_value(setting: &Setting) -> Cell {
    let text = setting.get_text().unwrap_or_default();
    let kind = match setting.get_node().map(|node| &node.value) {
        None => ValueKind::Null,
        Some(Value::Boolean(_)) => ValueKind::Boolean,
        Some(Value::Number(_)) if text.parse::<serde_json::Number>().is_ok() => ValueKind::Number,
        Some(_) => ValueKind::Text,
    };
    (kind, text)
}

/// Traverses raw JSON instead of a parsed tree, in which a long id or a price would lose digits.
fn resolve_pointer<'a>(document: &'a RawValue, pointer: &str) -> Option<&'a RawValue> {
    pointer.split('/').skip(1).try_fold(document, |value, token| match value.get().as_bytes().first()? {
        b'[' => serde_json::from_str::<Vec<&RawValue>>(value.get()).ok()?.get(token.parse::<usize>().ok()?).copied(),
        b'{' => {
            let mut members: HashMap<String, &RawValue> = serde_json::from_str(value.get()).ok()?;
            members.remove(&token.replace("~1", "/").replace("~0", "~"))
        }
        _ => None,
    })
}

fn to_cell(value: &RawValue) -> Option<Cell> {
    json::parse_cell(value).ok().map(|(kind, text)| (kind, text.into_owned()))
}
