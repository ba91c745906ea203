//! Parses one JSON object into the values of a row.

use super::items::ItemReader;
use super::syntax::{self, LookupResult};
use crate::codecs::document::{ColumnSet, ParsedRecord, RowBuffer, parse_field_path};
use crate::codecs::limits;
use crate::codecs::text::{Decoding, push_escaped_bytes};
use crate::contracts::RequiredColumns;
use crate::diagnostics::Result;
use crate::row::ValueKind;

/// The error of a cell whose key occurs more than once in one object.
pub const DUPLICATE_KEY_REASON: &str = "its key appears twice in the object";

/// Maps an object's top-level keys, and the mapped nested fields, to columns.
#[derive(Clone)]
pub struct ObjectParser {
    /// Each mapped name that is a path, with its segments.
    nested_fields: Vec<(String, Vec<String>)>,
    decoding: Decoding,
    should_trim: bool,
}

impl ObjectParser {
    /// `should_trim` removes the whitespace around string values.
    pub fn new(required_columns: &RequiredColumns, decoding: Decoding, should_trim: bool) -> Self {
        let nested_fields =
            required_columns.names.iter().filter_map(|name| Some((name.clone(), parse_field_path(name)?)));
        Self { nested_fields: nested_fields.collect(), decoding, should_trim }
    }

    /// Adds the values of the current item to `buffer`.
    #[inline]
    pub fn parse_item(
        &self,
        items: &ItemReader,
        columns: &mut ColumnSet,
        buffer: &mut RowBuffer,
    ) -> Result<ParsedRecord> {
        let to_malformed = |reason: String| {
            let mut raw = String::new();
            push_escaped_bytes(&mut raw, items.get_item());
            Ok(ParsedRecord::Malformed { line: items.get_line(), reason, raw })
        };
        let Some(text) = self.decoding.decode_text(items.get_item()) else {
            return to_malformed(self.decoding.format_invalid_row_reason());
        };
        let text = text.trim_ascii_start();
        if !text.starts_with('{') {
            return to_malformed("it is not a JSON object".into());
        }
        let (column_count, mut has_value) = (columns.len(), false);
        let parse_result = syntax::visit_members(text, |key, value| {
            has_value |= !matches!(value, "null" | "\"\"");
            let key = key.unwrap_or("\"\"");
            if let Some(column) = columns.get_column(&syntax::decode_string(key).unwrap_or(key.into())) {
                buffer.push_value(column, |output| syntax::write_value(output, value, self.should_trim));
            }
        });
        if let Err(error) = parse_result {
            columns.truncate(column_count);
            buffer.discard_row();
            return to_malformed(format!("it is not valid JSON: {}", syntax::get_error_cause(&error)));
        }
        if syntax::is_deeper_than(text, limits::MAX_NESTING_DEPTH) {
            return Err(limits::create_nesting_error(format_args!("the object at line {}", items.get_line())));
        }
        self.push_nested_values(text, columns, buffer);
        Ok(if has_value { ParsedRecord::NonBlank } else { ParsedRecord::Blank })
    }

    /// A top-level key that equals the full path takes precedence over the nested field.
    fn push_nested_values(&self, text: &str, columns: &mut ColumnSet, buffer: &mut RowBuffer) {
        for (name, segments) in &self.nested_fields {
            let value = match syntax::find_nested_value(text, segments) {
                LookupResult::Missing => continue,
                LookupResult::Value(value) => Some(value),
                LookupResult::Duplicate => None,
            };
            let Some(column) = columns.get_column(name).filter(|&column| !buffer.has_value(column)) else { continue };
            buffer.push_value(column, |output| match value {
                Some(value) => syntax::write_value(output, value, self.should_trim),
                None => {
                    output.push_str(DUPLICATE_KEY_REASON);
                    ValueKind::Error
                }
            });
        }
    }
}
