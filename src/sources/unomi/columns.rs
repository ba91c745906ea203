//! Converts profile properties to columns, according to an export's `mapping`.

use std::borrow::Cow;
use std::sync::Arc;

use serde_json::value::RawValue;

use super::scroll::Profile;
use crate::config::{Section, Setting};
use crate::mapping::{MultiValueFormat, json};
use crate::row::{Batch, Numbering, Origin, RowId, Schema, ValueKind};

const EXAMPLE: &str = "mapping = [email, firstName]";

/// The exported properties, and the format of multivalued ones.
#[derive(Clone)]
pub struct ExportColumns {
    /// Each column is named after its property.
    schema: Arc<Schema>,
    multi_value: MultiValueFormat,
}

impl ExportColumns {
    /// Accepts `mapping` as a list or as an object with index keys. Errors are reported on the setting.
    pub fn parse(listener: &Section) -> Self {
        let mapping = listener.get("mapping").require_value(EXAMPLE);
        let names = if mapping.is_object() { parse_indexed_mapping(&mapping) } else { mapping.get_text_list() };
        if names.as_ref().is_some_and(Vec::is_empty) {
            mapping.report_error("is empty", format!("write `{EXAMPLE}`"));
        }
        Self {
            schema: Arc::new(Schema::from_names(names.unwrap_or_default())),
            multi_value: MultiValueFormat::parse(listener),
        }
    }

    /// Returns one column for each mapped property, in `mapping` order.
    pub fn get_schema(&self) -> &Schema {
        &self.schema
    }

    /// Builds one row for each profile, with consecutive ids from `first_id`. A missing property is NULL.
    pub fn build_batch(&self, origin: &str, profiles: &[Profile], first_id: RowId) -> Batch {
        let locations = profiles.iter().map(|profile| format!("{origin} profile {}", profile.item_id)).collect();
        let origin = Origin { name: origin.to_owned(), numbering: Numbering::Listed(locations) };
        let mut batch = Batch::new(self.schema.clone(), Arc::new(origin));
        for (row_number, profile) in (0..).zip(profiles) {
            for column in &self.schema.columns {
                match profile
                    .properties
                    .get(&column.name)
                    .map_or(Ok((ValueKind::Null, "".into())), |raw_value| self.convert_property(raw_value))
                {
                    Ok((kind, text)) => batch.push(kind, &text),
                    Err(error) => batch.push(ValueKind::Error, &error.to_string()),
                }
            }
            batch.end_row(first_id + RowId::from(row_number), row_number);
        }
        batch
    }

    fn convert_property<'a>(&self, raw_value: &'a RawValue) -> serde_json::Result<(ValueKind, Cow<'a, str>)> {
        if !raw_value.get().starts_with('[') {
            return json::parse_cell(raw_value);
        }
        let values: Vec<&RawValue> = serde_json::from_str(raw_value.get())?;
        let texts: Vec<_> = values.into_iter().map(|value| Ok(json::parse_cell(value)?.1)).collect::<Result<_, _>>()?;
        Ok((ValueKind::Text, self.multi_value.join_values(&texts).into()))
    }
}

/// Parses the form `{ 0 = email, 1 = firstName }`, whose keys may be in any order.
fn parse_indexed_mapping(mapping: &Setting) -> Option<Vec<String>> {
    let entries = mapping.get_entries()?;
    let get_name = |index: usize| {
        let entry = entries.iter().find(|(key, _)| *key == index.to_string()).filter(|(_, name)| name.is_set());
        if entry.is_none() {
            mapping.report_error(format!("has no column {index}"), "number the columns from 0, without a gap");
        }
        entry?.1.get_text()
    };
    (0..entries.len()).map(get_name).collect()
}
