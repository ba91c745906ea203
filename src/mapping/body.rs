//! A JSON request body template, written as HOCON, whose strings can contain `{column}` and `{column:type}`.

use super::json;
use super::template::{BoundTemplate, Template};
use crate::config::{Setting, Value as ConfigValue};
use crate::contracts::field;
use crate::diagnostics::{Result, Secret};
use crate::row::{Row, Schema, ValueKind, typed};

#[derive(Clone, Copy, PartialEq)]
enum Cast {
    /// The JSON type that corresponds to the value's `ValueKind`.
    Native,
    String,
    Number,
    Boolean,
    Json,
    EpochSeconds,
    EpochMillis,
}

const CASTS: [(&str, Cast); 6] = [
    ("string", Cast::String),
    ("number", Cast::Number),
    ("boolean", Cast::Boolean),
    ("json", Cast::Json),
    ("epochSeconds", Cast::EpochSeconds),
    ("epochMillis", Cast::EpochMillis),
];

/// One element of a flattened body. Every value is followed by a comma, and `Close` removes the last comma before it
/// writes its bracket.
#[derive(Clone)]
enum BodySegment<Column = String, Text = Template> {
    Constant(Vec<u8>),
    Close(u8),
    /// The `"key":` prefix (empty for a list item), the column and its cast.
    Value(Vec<u8>, Column, Cast),
    Text(Text),
}

/// A parsed body template whose placeholders refer to columns by name.
#[derive(Clone)]
pub struct BodyTemplate(Vec<BodySegment>);

impl BodyTemplate {
    /// Returns `None` if `setting` is absent. Syntax errors are reported on `setting`.
    pub fn parse(setting: &Setting) -> Option<Self> {
        let mut body = Self(Vec::new());
        setting.is_set().then(|| body.add_value(None, setting))?;
        Some(body)
    }

    fn push_constant(&mut self, bytes: &[u8]) {
        match self.0.last_mut() {
            Some(BodySegment::Constant(last_bytes)) => last_bytes.extend_from_slice(bytes),
            _ => self.0.push(BodySegment::Constant(bytes.to_vec())),
        }
    }

    fn add_value(&mut self, name: Option<&str>, setting: &Setting) {
        let key = name.map(json::encode_key).unwrap_or_default();
        let mut constant = key.clone();
        match setting.get_node().map_or(&ConfigValue::Null, |node| &node.value) {
            ConfigValue::Object(_) => {
                self.push_constant(&[&key[..], b"{"].concat());
                setting.get_entries().iter().flatten().for_each(|(name, field)| self.add_value(Some(name), field));
                return self.0.push(BodySegment::Close(b'}'));
            }
            ConfigValue::List(_) => {
                self.push_constant(&[&key[..], b"["].concat());
                setting.get_list().iter().flatten().for_each(|item| self.add_value(None, item));
                return self.0.push(BodySegment::Close(b']'));
            }
            ConfigValue::Null => constant.extend_from_slice(b"null"),
            ConfigValue::Boolean(value) => constant.extend_from_slice(value.to_string().as_bytes()),
            // `007` is not a valid JSON number, so it is written as a string, which preserves its leading zeros.
            ConfigValue::Number(digits) => typed::write_document(&mut constant, digits)
                .unwrap_or_else(|| json::write_string(&mut constant, digits)),
            ConfigValue::Text(_) | ConfigValue::Unset(_) => {
                let Some(template) = Template::parse(setting) else { return };
                let Some(text) = template.get_constant_text() else {
                    return self.add_placeholders(key, template, setting);
                };
                if name.is_some_and(is_secret_key) {
                    Secret::new(text);
                }
                json::write_string(&mut constant, text);
            }
        }
        constant.push(b',');
        self.push_constant(&constant);
    }

    fn add_placeholders(&mut self, key: Vec<u8>, template: Template, setting: &Setting) {
        let Some(placeholder) = template.get_single_placeholder() else {
            if template.get_column_names().iter().any(|name| split_cast(name).1 != Cast::Native) {
                setting.report_error(
                    "has a typed placeholder inside a longer string",
                    "a placeholder with a type must be the whole value",
                );
            }
            self.push_constant(&key);
            return self.0.push(BodySegment::Text(template));
        };
        let (column, cast) = split_cast(placeholder);
        self.0.push(BodySegment::Value(key, column.to_owned(), cast));
    }

    /// Builds an object with one key for each column of `schema`. Fails if two columns have the same name.
    pub fn from_all_columns(schema: &Schema, should_omit_nulls: bool) -> Result<BoundBody> {
        Ok(Self::from_columns(field::list_unqualified_columns(schema, &[])?, should_omit_nulls))
    }

    /// Builds an object from `columns`, which are pairs of a JSON key and a column index.
    pub fn from_columns(columns: Vec<(String, usize)>, should_omit_nulls: bool) -> BoundBody {
        let values =
            columns.into_iter().map(|(name, index)| BodySegment::Value(json::encode_key(&name), index, Cast::Native));
        let segments = [BodySegment::Constant(b"{".to_vec())]
            .into_iter()
            .chain(values)
            .chain([BodySegment::Close(b'}')])
            .collect();
        BoundBody { segments, should_omit_nulls }
    }

    /// Returns the column name of each placeholder, in template order and with duplicates.
    pub fn get_column_names(&self) -> impl Iterator<Item = &String> {
        self.0.iter().flat_map(|segment| match segment {
            BodySegment::Value(_, name, _) => std::slice::from_ref(name),
            BodySegment::Text(template) => template.get_column_names(),
            _ => &[],
        })
    }

    /// Returns the bytes before and after the value `"{name}"`, or `None` unless that is the only placeholder.
    pub fn split_at_placeholder(&self, name: &str) -> Option<(Vec<u8>, Vec<u8>)> {
        let (mut output, mut split_offset) = (Vec::new(), None);
        for segment in &self.0 {
            match segment {
                BodySegment::Constant(bytes) => output.extend_from_slice(bytes),
                BodySegment::Close(bracket) => write_closing_bracket(&mut output, *bracket),
                BodySegment::Value(key, column_name, Cast::Native) if column_name == name && split_offset.is_none() => {
                    output.extend_from_slice(key);
                    split_offset = Some(output.len());
                    output.push(b',');
                }
                _ => return None,
            }
        }
        output.pop();
        let suffix = output.split_off(split_offset?);
        Some((output, suffix))
    }

    /// Resolves column names to indexes. Fails if a column is missing from `schema` or ambiguous.
    pub fn bind_schema(&self, schema: &Schema, should_omit_nulls: bool) -> Result<BoundBody> {
        let bind_segment = |segment: &BodySegment| {
            Ok(match segment {
                BodySegment::Constant(bytes) => BodySegment::Constant(bytes.clone()),
                BodySegment::Close(bracket) => BodySegment::Close(*bracket),
                BodySegment::Value(key, name, cast) => {
                    BodySegment::Value(key.clone(), find_column(schema, name)?, *cast)
                }
                BodySegment::Text(template) => BodySegment::Text(template.bind_schema(schema)?),
            })
        };
        Ok(BoundBody { segments: self.0.iter().map(bind_segment).collect::<Result<_>>()?, should_omit_nulls })
    }
}

/// Splits `column:type`. A column name can contain a colon, so the suffix is split off only if it is in `CASTS`.
fn split_cast(placeholder: &str) -> (&str, Cast) {
    let column_and_cast = placeholder.rsplit_once(':').and_then(|(column, type_name)| {
        CASTS
            .iter()
            .find(|(name, _)| name.eq_ignore_ascii_case(type_name.trim()))
            .map(|(_, cast)| (column.trim(), *cast))
    });
    column_and_cast.unwrap_or((placeholder, Cast::Native))
}

fn find_column(schema: &Schema, name: &str) -> Result<usize> {
    schema.find_column(name).map_err(|mut error| {
        if name.contains(':') {
            error.fix = format!("after a colon, name one of the types {}", CASTS.map(|(name, _)| name).join(", "));
        }
        error
    })
}

fn is_secret_key(key: &str) -> bool {
    let key = key.to_lowercase().replace(['_', '-'], "");
    ["apikey", "writekey", "accesskey", "token", "secret", "password"].iter().any(|suffix| key.ends_with(suffix))
}

fn write_closing_bracket(output: &mut Vec<u8>, bracket: u8) {
    output.pop_if(|last_byte| *last_byte == b',');
    output.extend_from_slice(&[bracket, b',']);
}

/// A body template whose placeholders refer to the column indexes of one schema.
pub struct BoundBody {
    segments: Vec<BodySegment<usize, BoundTemplate>>,
    should_omit_nulls: bool,
}

impl BoundBody {
    /// Returns the index of each column that `write_body` reads, with duplicates.
    pub fn get_column_indexes(&self) -> impl Iterator<Item = usize> {
        self.segments
            .iter()
            .flat_map(|segment| match segment {
                BodySegment::Value(_, column, _) => std::slice::from_ref(column),
                BodySegment::Text(template) => template.get_column_indexes(),
                _ => &[],
            })
            .copied()
    }

    /// Appends the body to `output` as one line. An error is the reason to dead-letter `row`.
    pub fn write_body(&self, row: Row, output: &mut Vec<u8>) -> Result<(), String> {
        for segment in &self.segments {
            match segment {
                BodySegment::Constant(bytes) => output.extend_from_slice(bytes),
                BodySegment::Close(bracket) => write_closing_bracket(output, *bracket),
                BodySegment::Text(template) => {
                    json::write_string(output, &template.render_text(row)?);
                    output.push(b',');
                }
                BodySegment::Value(key, column, cast) => {
                    let value = row.read_value(*column)?;
                    let cast = cast.resolve_type(value.kind, value.text);
                    if cast.is_none() && self.should_omit_nulls && !key.is_empty() {
                        continue;
                    }
                    output.extend_from_slice(key);
                    write_value(output, cast, value.text)
                        .map_err(|expected| typed::format_type_mismatch(row, *column, expected))?;
                    output.push(b',');
                }
            }
        }
        output.pop();
        Ok(())
    }
}

impl Cast {
    /// Returns the JSON type to write, or `None` for null. A blank `text` is null unless the type is `String`.
    fn resolve_type(self, kind: ValueKind, text: &str) -> Option<Self> {
        let cast = match (self, kind) {
            (_, ValueKind::Null) => return None,
            (Self::Native, ValueKind::Number) => Self::Number,
            (Self::Native, ValueKind::Boolean) => Self::Boolean,
            (Self::Native, ValueKind::Json) => Self::Json,
            (Self::Native, _) => Self::String,
            (cast, _) => cast,
        };
        (cast == Self::String || !text.trim_start().is_empty()).then_some(cast)
    }
}

/// An error describes the expected format of `text`.
fn write_value(output: &mut Vec<u8>, cast: Option<Cast>, text: &str) -> Result<(), &'static str> {
    match cast {
        None => output.extend_from_slice(b"null"),
        Some(Cast::Native | Cast::String) => json::write_string(output, text),
        Some(Cast::Number) => typed::write_number(output, text).ok_or(typed::EXPECTED_NUMBER)?,
        Some(Cast::Boolean) => typed::write_boolean(output, text).ok_or(typed::EXPECTED_BOOLEAN)?,
        Some(Cast::Json) => typed::write_document(output, text).ok_or(typed::EXPECTED_DOCUMENT)?,
        Some(unit @ (Cast::EpochSeconds | Cast::EpochMillis)) => {
            let time = typed::parse_time(text).ok_or(typed::EXPECTED_TIME)?;
            let timestamp = if unit == Cast::EpochSeconds { time.timestamp() } else { time.timestamp_millis() };
            output.extend_from_slice(itoa::Buffer::new().format(timestamp).as_bytes());
        }
    }
    Ok(())
}
