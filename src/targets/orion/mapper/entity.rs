//! Encodes a row as an NGSI entity.

use std::collections::HashSet;

use xxhash_rust::xxh3::xxh3_64;

use super::attribute::{AttributeSource, GEO_JSON, TypeOverride};
use super::rules::{self, report_rule_violation};
use crate::config::{self, Section, Setting};
use crate::contracts::{BoundField, EncodedRow, Encoder, Field, Mapper, RequiredColumns, Resource, field};
use crate::diagnostics::{Error, Result};
use crate::mapping::json;
use crate::row::{Row, RowId, Schema};

const CONFIG_EXAMPLE: &str = "entity-mapper { id { type = name, value = spot }, type { type = static, value = Spot } }";
/// Orion's default type. It is sent explicitly, because a request without a type could match entities of other types.
const DEFAULT_TYPE: &str = "Thing";
const BODY_PREFIX: &[u8] = br#"{"id":"#;

/// Maps the configured columns to an entity's id, type and service path, and all others to its attributes.
pub struct EntityMapper {
    base_path: String,
    /// If `None`, the target assigns sequential ids.
    id: Option<Field>,
    entity_type: Field,
    service_path: Field,
    ignored_columns: Vec<String>,
    attributes: Vec<(String, AttributeConfig)>,
}

/// An entry of `attributes`.
enum AttributeConfig {
    Column(String, Option<TypeOverride>),
    Point { latitude: String, longitude: String },
}

impl EntityMapper {
    /// Parses the `entity-mapper` block of `listener`. Each `servicePath` is relative to `base_path`.
    pub fn parse(listener: &Section, base_path: &str) -> Self {
        let block = listener.get("entity-mapper").require_value(CONFIG_EXAMPLE).get_section();
        let parse_validated_field = |key, validate: &dyn Fn(&str) -> Result<(), String>| {
            let (setting, field) = (block.get(key), Field::parse(&block.get(key))?);
            if let Field::Static(text) = &field {
                report_rule_violation(&setting, validate(text));
            }
            Some(field)
        };
        // Talend writes this list as one comma-separated string.
        let ignored_columns = match block.get("ignore").get_text_list().unwrap_or_default() {
            items if items.len() == 1 && !is_list(&block.get("ignore")) => {
                items[0].split(',').map(str::to_owned).collect()
            }
            names => names,
        };
        Self {
            base_path: base_path.to_owned(),
            id: parse_validated_field("id", &|id| rules::validate_identifier("entity id", id)),
            entity_type: parse_validated_field("type", &|entity_type| {
                rules::validate_identifier("entity type", entity_type)
            })
            .unwrap_or(Field::Static(DEFAULT_TYPE.into())),
            service_path: parse_validated_field("servicePath", &|service_path| {
                rules::write_path(&mut Vec::new(), base_path, service_path)
            })
            .unwrap_or(Field::Static(String::new())),
            ignored_columns: ignored_columns.into_iter().filter(|name| !name.trim().is_empty()).collect(),
            attributes: parse_attributes(&block.get("attributes")),
        }
    }
}

fn is_list(setting: &Setting) -> bool {
    setting.get_node().is_some_and(|node| matches!(node.value, config::Value::List(_)))
}

fn parse_attributes(setting: &Setting) -> Vec<(String, AttributeConfig)> {
    let parse_entry = |(name, entry): (&str, Setting)| {
        report_rule_violation(&entry, rules::validate_attribute_name(name));
        Some((name.to_owned(), parse_attribute(name, &entry)?))
    };
    let attributes: Vec<_> = setting.get_entries().unwrap_or_default().into_iter().filter_map(parse_entry).collect();
    let is_location = |attribute: &AttributeConfig| match attribute {
        AttributeConfig::Column(_, type_override) => type_override.as_ref().is_some_and(TypeOverride::is_location),
        AttributeConfig::Point { .. } => true,
    };
    if attributes.iter().filter(|(_, attribute)| is_location(attribute)).count() > 1 {
        setting.report_error("has two locations, and Orion allows one", "give the other the type StructuredValue");
    }
    attributes
}

fn parse_attribute(name: &str, entry: &Setting) -> Option<AttributeConfig> {
    let parse_type = |setting: &Setting| {
        let type_name = setting.get_text()?;
        report_rule_violation(setting, rules::validate_identifier("attribute type", &type_name));
        Some(TypeOverride::new(&type_name))
    };
    if !entry.is_object() {
        return Some(AttributeConfig::Column(name.to_owned(), parse_type(entry)));
    }
    let block = entry.get_optional_section()?;
    let (type_override, column) = (parse_type(&block.get("type")), block.get("column").get_text());
    let (latitude, longitude) = (block.get("latitude"), block.get("longitude"));
    if !latitude.is_set() && !longitude.is_set() {
        return Some(AttributeConfig::Column(column.unwrap_or_else(|| name.to_owned()), type_override));
    }
    if column.is_some() || type_override.is_some_and(|type_override| !type_override.is_location()) {
        entry.report_error(
            format!("`latitude` and `longitude` define a {GEO_JSON} point"),
            "remove `column` and `type`",
        );
    }
    let (latitude, longitude) = (latitude.require_value("latitude = lat"), longitude.require_value("longitude = lon"));
    Some(AttributeConfig::Point { latitude: latitude.get_text()?, longitude: longitude.get_text()? })
}

impl Mapper for EntityMapper {
    fn get_required_columns(&self) -> RequiredColumns {
        let mut required_columns = RequiredColumns { sends_all_columns: true, ..RequiredColumns::default() };
        self.id
            .iter()
            .chain([&self.entity_type, &self.service_path])
            .for_each(|field| field.register_column(&mut required_columns));
        for (_, attribute) in &self.attributes {
            match attribute {
                AttributeConfig::Column(name, _) => required_columns.names.push(name.clone()),
                AttributeConfig::Point { latitude, longitude } => {
                    required_columns.names.extend([latitude.clone(), longitude.clone()])
                }
            }
        }
        required_columns
    }

    fn get_resource(&self) -> Option<Resource> {
        Some(Resource::from_ordering_key(
            vec![self.id.clone()?, self.entity_type.clone(), self.service_path.clone()],
            None,
        ))
    }

    fn bind_schema(&self, schema: &Schema) -> Result<Box<dyn Encoder>> {
        let id = self.id.as_ref().map(|id| id.bind_schema(schema)).transpose()?;
        let entity_type = self.entity_type.bind_schema(schema)?;
        let service_path = self.service_path.bind_schema(schema)?;
        let mut excluded_columns = field::find_columns_by_name(schema, &self.ignored_columns)?;
        excluded_columns
            .extend(id.iter().chain([&entity_type, &service_path]).filter_map(BoundField::get_column_index));
        let mut configured_attributes = Vec::new();
        for (name, entry) in &self.attributes {
            let source = match entry {
                AttributeConfig::Column(column, type_override) => {
                    AttributeSource::Column(schema.find_column(column)?, type_override.clone())
                }
                AttributeConfig::Point { latitude, longitude } => AttributeSource::Point {
                    latitude: schema.find_column(latitude)?,
                    longitude: schema.find_column(longitude)?,
                },
            };
            excluded_columns.extend(source.get_column_indexes());
            configured_attributes.push((name.clone(), source));
        }
        let remaining_columns = field::list_unqualified_columns(schema, &excluded_columns)?;
        let (mut attributes, mut names) = (Vec::new(), HashSet::new());
        for (name, source) in remaining_columns
            .into_iter()
            .map(|(name, index)| (name, AttributeSource::Column(index, None)))
            .chain(configured_attributes)
        {
            let uniqueness_result =
                names.insert(name.clone()).then_some(()).ok_or(format!("two attributes are named \"{name}\""));
            rules::validate_attribute_name(&name).and(uniqueness_result).map_err(|violation| {
                let rename_example = format!("attributes {{ newName {{ column = \"{name}\" }} }}");
                Error::new(
                    violation,
                    format!("in `entity-mapper`, add the column to `ignore`, or rename it with `{rename_example}`"),
                )
            })?;
            attributes.push(([b",", &json::encode_key(&name)[..]].concat(), source));
        }
        Ok(Box::new(EntityEncoder { base_path: self.base_path.clone(), id, entity_type, service_path, attributes }))
    }
}

struct EntityEncoder {
    base_path: String,
    id: Option<BoundField>,
    entity_type: BoundField,
    service_path: BoundField,
    /// Each attribute's `,"name":` prefix and its source columns.
    attributes: Vec<(Vec<u8>, AttributeSource)>,
}

fn write_identifier(field: &BoundField, field_name: &str, row: Row, output: &mut Vec<u8>) -> Result<(), String> {
    let text = field.read_required_text(row, field_name)?;
    rules::validate_identifier(field_name, text).map(|()| json::write_string(output, text))
}

impl Encoder for EntityEncoder {
    fn get_column_indexes(&self) -> Vec<usize> {
        let identity_columns =
            self.id.iter().chain([&self.entity_type, &self.service_path]).filter_map(BoundField::get_column_index);
        identity_columns.chain(self.attributes.iter().flat_map(|(_, source)| source.get_column_indexes())).collect()
    }

    fn encode_row(&self, row: Row, output: &mut Vec<u8>) -> Result<EncodedRow, String> {
        let start = output.len();
        rules::write_path(output, &self.base_path, self.service_path.read_value(row)?.text)?;
        let route_length = output.len() - start;
        output.extend_from_slice(BODY_PREFIX);
        match &self.id {
            Some(id) => write_identifier(id, "entity id", row, output)?,
            None => output.extend_from_slice(format!("#{:032x}", row.get_id()).as_bytes()),
        }
        output.extend_from_slice(br#","type":"#);
        write_identifier(&self.entity_type, "entity type", row, output)?;
        // The service path, id and type together identify the entity.
        let key = xxh3_64(&output[start..]);
        for (name, source) in &self.attributes {
            output.extend_from_slice(name);
            source.write_attribute(row, output)?;
        }
        output.push(b'}');
        Ok(EncodedRow { key: Some(key), route_length })
    }
}

/// An entity body whose mapping has no `id`. The row id is a placeholder until the target assigns a number.
pub struct UnnumberedEntity<'a> {
    pub row_id: RowId,
    suffix: &'a [u8],
}

impl<'a> UnnumberedEntity<'a> {
    /// Returns `None` if `body` has no id placeholder.
    pub fn from_body(body: &'a [u8]) -> Option<Self> {
        let (hex, suffix) = body.strip_prefix(BODY_PREFIX)?.strip_prefix(b"#")?.split_at_checked(32)?;
        Some(Self { row_id: RowId::from_str_radix(std::str::from_utf8(hex).ok()?, 16).ok()?, suffix })
    }

    /// Replaces the placeholder with `ID{number}`. The result is never longer than the original body, so a batch stays
    /// within its size limit.
    pub fn build_numbered_body(&self, number: u64) -> Vec<u8> {
        [BODY_PREFIX, format!("\"ID{number}\"").as_bytes(), self.suffix].concat()
    }
}
