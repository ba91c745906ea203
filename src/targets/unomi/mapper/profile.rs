//! Encodes a row as a Unomi profile.

use super::key::fold_merging_value;
use crate::config::{Section, Setting, Value as ConfigValue};
use crate::contracts::{
    BoundField, EncodedRow, Encoder, Field, FieldType, Mapper, RequiredColumns, Resource, compute_ordering_key,
};
use crate::diagnostics::{Error, Result};
use crate::mapping::{MultiValueFormat, json};
use crate::row::{Row, Schema, typed};

/// The properties that a row overwrites if its profile already exists.
#[derive(Clone, Debug, Default, PartialEq)]
pub enum OverwritePolicy {
    #[default]
    Nothing,
    Everything,
    Only(Vec<String>),
}

impl OverwritePolicy {
    /// Returns true if a row may replace `property` in an existing profile.
    pub fn should_overwrite(&self, property: &str) -> bool {
        match self {
            Self::Only(property_names) => property_names.iter().any(|name| name == property),
            policy => *policy == Self::Everything,
        }
    }
}

/// Maps columns to profile properties. The normalized value of `merging_property` is the ordering key.
#[derive(Clone, Default)]
pub struct ProfileMapper {
    fields: Vec<(String, Field)>,
    has_delete_column: bool,
    pub merging_property: String,
    pub overwrite: OverwritePolicy,
    pub multi_value: MultiValueFormat,
}

/// The deserialized form of a body that `ProfileMapper` encoded.
#[derive(serde::Deserialize)]
pub struct MappedProfile {
    pub properties: serde_json::Map<String, serde_json::Value>,
    #[serde(default)]
    #[serde(rename = "delete")]
    pub should_delete: bool,
}

impl ProfileMapper {
    /// Parses the `profile-mapper` block of `listener`, and reports errors on its settings.
    pub fn parse(listener: &Section) -> Self {
        let example = "profile-mapper { mapping { email = 0, firstName = 1 }, mergingProperty = email }";
        let Some(block) = listener.get("profile-mapper").require_value(example).get_optional_section() else {
            return Self::default();
        };
        let entries = block.get("mapping").require_value("mapping { email = 0, firstName = 1 }").get_entries();
        let parse_mapped_property = |setting: &Setting| {
            let name = setting.get_text()?;
            let names: Vec<&str> = entries.as_ref()?.iter().map(|(name, _)| *name).collect();
            if !names.contains(&name.as_str()) {
                let fix = format!("add it to `mapping`, or use a mapped property: {}", names.join(", "));
                setting.report_error(format!("the property \"{name}\" is not mapped"), fix);
            }
            Some(name)
        };
        let merging_property =
            parse_mapped_property(&block.get("mergingProperty").require_value("mergingProperty = email"));
        let overwrite_settings = block.get("propertiesToOverwrite").get_list().unwrap_or_default();
        let overwrite = match block.get("overwriteExistingProfiles").parse_boolean() {
            Some(true) if overwrite_settings.is_empty() => OverwritePolicy::Everything,
            Some(true) => OverwritePolicy::Only(overwrite_settings.iter().filter_map(parse_mapped_property).collect()),
            _ => OverwritePolicy::Nothing,
        };
        let parse_entry = |(name, setting): &(&str, Setting)| Some((name.to_string(), parse_field(setting)?));
        Self {
            fields: entries.iter().flatten().filter_map(parse_entry).collect(),
            has_delete_column: block.get("hasDeleteColumn").parse_boolean().unwrap_or(false),
            merging_property: merging_property.unwrap_or_default(),
            overwrite,
            multi_value: MultiValueFormat::parse(&block),
        }
    }

    /// Deserializes an encoded `body`. Fails if it does not match this mapping, as a buffered body from an earlier
    /// configuration may not. The error is the reason to dead-letter the row.
    pub fn parse_body(&self, body: &[u8]) -> Result<MappedProfile, String> {
        let matches_mapping = |MappedProfile { properties, .. }: &MappedProfile| {
            properties.contains_key(&self.merging_property)
                && properties.keys().all(|name| self.get_property_names().any(|mapped_name| mapped_name == name))
        };
        let profile = serde_json::from_slice(body).ok().filter(matches_mapping);
        profile.ok_or_else(|| "it was mapped by another `profile-mapper`; restore that mapping to replay it".to_owned())
    }

    /// Returns the mapped property names in configuration order.
    pub fn get_property_names(&self) -> impl Iterator<Item = &str> {
        self.fields.iter().map(|(name, _)| name.as_str())
    }
}

/// A number selects a column by index, and a string selects it by name.
fn parse_field(setting: &Setting) -> Option<Field> {
    match setting.get_node()?.value {
        ConfigValue::Object(_) => Field::parse(setting),
        ConfigValue::Number(_) => FieldType::Index.parse_field(setting),
        _ => FieldType::Name.parse_field(setting),
    }
}

impl Mapper for ProfileMapper {
    fn get_required_columns(&self) -> RequiredColumns {
        let mut required_columns = RequiredColumns { requires_complete_records: true, ..RequiredColumns::default() };
        self.fields.iter().for_each(|(_, field)| field.register_column(&mut required_columns));
        required_columns
    }

    fn get_resource(&self) -> Option<Resource> {
        let index = self.get_property_names().position(|name| name == self.merging_property)?;
        Some(Resource::from_ordering_key(vec![self.fields[index].1.clone()], Some(normalize_merging_value)))
    }

    fn bind_schema(&self, schema: &Schema) -> Result<Box<dyn Encoder>> {
        let delete_column = schema.columns.len().checked_sub(1).filter(|_| self.has_delete_column);
        let mut fields = Vec::new();
        for (name, field) in &self.fields {
            let field = field.bind_schema(schema)?;
            if delete_column.is_some() && field.get_column_index() == delete_column {
                return Err(Error::new(
                    format!("there is no delete column, since the last column is mapped to \"{name}\""),
                    "add a last column that contains true or false, or set `hasDeleteColumn = false`",
                ));
            }
            fields.push((json::encode_key(name), field));
        }
        let merging_index = self.get_property_names().position(|name| name == self.merging_property);
        let merging_field_name = format!("merging property {}", self.merging_property);
        let merging_index = merging_index.expect("`parse` validates that `mergingProperty` is mapped");
        Ok(Box::new(ProfileEncoder { fields, merging_index, merging_field_name, delete_column }))
    }
}

struct ProfileEncoder {
    fields: Vec<(Vec<u8>, BoundField)>,
    merging_index: usize,
    merging_field_name: String,
    delete_column: Option<usize>,
}

/// Only `true` requests deletion. An unrecognized value is an error, because it may indicate a shifted column or a
/// deletion request that would be ignored.
fn is_deletion_requested(row: Row, column: usize) -> Result<bool, String> {
    match row.read_value(column)?.text.trim().to_ascii_lowercase().as_str() {
        "true" => Ok(true),
        "" | "false" | "no" | "0" => Ok(false),
        _ => Err(typed::format_type_mismatch(row, column, "true, false or empty, as the delete column must be")),
    }
}

/// Integers are canonicalized, because `007` and `7` identify the same profile if the property is numeric.
fn normalize_merging_value(value: &str) -> String {
    value.trim().parse::<i64>().map_or_else(|_| fold_merging_value(value), |number| number.to_string())
}

impl Encoder for ProfileEncoder {
    fn get_column_indexes(&self) -> Vec<usize> {
        self.fields.iter().filter_map(|(_, field)| field.get_column_index()).chain(self.delete_column).collect()
    }

    fn encode_row(&self, row: Row, output: &mut Vec<u8>) -> Result<EncodedRow, String> {
        let merging_value = self.fields[self.merging_index].1.read_required_text(row, &self.merging_field_name)?;
        let should_delete = self.delete_column.map_or(Ok(false), |column| is_deletion_requested(row, column))?;
        output.extend_from_slice(br#"{"properties":{"#);
        for (name, field) in
            if should_delete { &self.fields[self.merging_index..=self.merging_index] } else { &self.fields }
        {
            json::write_string_member(output, name, field.read_value(row)?);
        }
        output.pop();
        output.extend_from_slice(if should_delete { br#"},"delete":true}"# } else { b"}}" });
        Ok(EncodedRow { key: Some(compute_ordering_key(&normalize_merging_value(merging_value))), route_length: 0 })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn parse_body_rejects_body_of_different_mapping() {
        let fields = ["email", "age"].map(|name| (name.to_owned(), Field::Index(0))).into();
        let mapper = ProfileMapper { fields, merging_property: "email".into(), ..ProfileMapper::default() };
        let is_accepted = |properties| mapper.parse_body(format!("{{\"properties\":{properties}}}").as_bytes()).is_ok();
        let bodies = [r#"{"email":"a"}"#, r#"{"age":"1"}"#, r#"{"email":"a","city":"b"}"#, "7"];
        assert_eq!(bodies.map(is_accepted), [true, false, false, false]);
    }
}
