//! Converts a row's text values to the property types that are registered in Unomi.

use std::collections::HashMap;

use chrono::{DateTime, SecondsFormat};
use serde_json::{Map, Number, Value};

use super::mapper::ProfileMapper;
use crate::clients::unomi::{PropertyType, create_unregistered_error};
use crate::diagnostics::{Error, Result, text};
use crate::mapping::MultiValueFormat;
use crate::row::typed;

#[derive(Clone, Copy, PartialEq)]
enum ScalarType {
    Text,
    Integer,
    Long,
    Float,
    Boolean,
    Date,
    Object,
}

#[derive(Clone, Copy)]
struct Type {
    scalar: ScalarType,
    is_multivalued: bool,
}

/// The types of the mapped properties.
pub struct PropertyTypes(HashMap<String, Type>);

impl PropertyTypes {
    /// Fails if a mapped property is not registered, or if the merging property is not a single string or integer.
    pub fn from_mapping(mapper: &ProfileMapper, registered_types: &[PropertyType]) -> Result<Self> {
        let mut types = HashMap::new();
        for name in mapper.get_property_names() {
            let registered_type = registered_types.iter().find(|property| property.metadata.id == name);
            let property = registered_type.ok_or_else(|| create_unregistered_error(name, registered_types))?;
            let scalar = ScalarType::from_name(property.value_type.as_deref().unwrap_or_default());
            types.insert(name.to_owned(), Type { scalar, is_multivalued: property.is_multivalued == Some(true) });
        }
        match types[&mapper.merging_property] {
            Type { scalar: ScalarType::Text | ScalarType::Integer | ScalarType::Long, is_multivalued: false } => {
                Ok(Self(types))
            }
            _ => Err(Error::new(
                format!("profiles cannot be merged on \"{}\", given its type in Unomi", mapper.merging_property),
                "set `mergingProperty` to a single-valued string or integer property",
            )),
        }
    }

    /// Converts `properties` in place. An error is the row's dead letter reason.
    pub fn convert_properties(
        &self,
        properties: &mut Map<String, Value>,
        multi_value: &MultiValueFormat,
    ) -> Result<(), String> {
        for (name, value) in properties {
            let (Type { scalar, is_multivalued }, cell) = (self.0[name], value.as_str().unwrap_or_default());
            let parse_value = |text: &str| {
                let excerpt = text::truncate_text(text, 80);
                let format_error = || {
                    format!(
                        "the property \"{name}\" has the value \"{excerpt}\", which is not {}",
                        scalar.get_description()
                    )
                };
                scalar.parse_cell(text).ok_or_else(format_error)
            };
            *value = if is_multivalued {
                multi_value.split_values(cell).map(parse_value).collect::<Result<_, _>>()?
            } else {
                parse_value(cell)?
            };
        }
        Ok(())
    }
}

impl ScalarType {
    fn from_name(value_type: &str) -> Self {
        match value_type {
            "integer" => Self::Integer,
            "long" => Self::Long,
            "float" => Self::Float,
            "boolean" => Self::Boolean,
            "date" => Self::Date,
            "set" | "json" => Self::Object,
            _ => Self::Text,
        }
    }

    fn get_description(self) -> &'static str {
        match self {
            Self::Text => "text",
            Self::Integer => "an integer of at most 32 bits",
            Self::Long => "an integer of at most 64 bits",
            Self::Float => typed::EXPECTED_NUMBER,
            Self::Boolean => typed::EXPECTED_BOOLEAN,
            Self::Date => typed::EXPECTED_TIME,
            Self::Object => "a JSON object",
        }
    }

    /// An empty `cell` of a non-text type becomes null, which removes the property.
    fn parse_cell(self, cell: &str) -> Option<Value> {
        let text = cell.trim();
        let convert_with = |write_json: fn(&mut Vec<u8>, &str) -> Option<()>| {
            let mut json = Vec::new();
            write_json(&mut json, text).and_then(|()| serde_json::from_slice(&json).ok())
        };
        match self {
            Self::Text => Some(cell.into()),
            _ if text.is_empty() => Some(Value::Null),
            Self::Integer => text.parse::<i32>().ok().map(Value::from),
            Self::Long => text.parse::<i64>().ok().map(Value::from),
            Self::Float => text.parse::<f64>().ok().and_then(Number::from_f64).map(Value::Number),
            Self::Boolean => convert_with(typed::write_boolean),
            Self::Date => normalize_date(text).map(Value::from),
            Self::Object => convert_with(typed::write_document).filter(Value::is_object),
        }
    }
}

/// Returns the strict ISO 8601 form that the index accepts. An RFC 3339 `text` keeps its offset and precision.
fn normalize_date(text: &str) -> Option<String> {
    let time = typed::parse_time(text)?;
    Some(match DateTime::parse_from_rfc3339(text) {
        Ok(_) => text.to_uppercase().replace(' ', "T"),
        Err(_) if text.contains(':') => time.to_rfc3339_opts(SecondsFormat::AutoSi, true),
        Err(_) => time.date_naive().to_string(),
    })
}
