//! Parses and binds one field of a mapping: `{ type = static | name | index, value = ... }`.

use super::foreign_syntax::reject_column_placeholders;
use super::required_columns::RequiredColumns;
use crate::config::{Section, Setting};
use crate::diagnostics::{Error, Result};
use crate::row::{Row, Schema, Value, ValueKind};

/// The `type` setting of a field, which determines how its `value` is interpreted.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum FieldType {
    Static,
    Name,
    Index,
}

impl FieldType {
    /// Returns `None` if `setting` is absent or invalid.
    pub fn parse(setting: &Setting) -> Option<Self> {
        setting.parse_choice(&[("static", Self::Static), ("name", Self::Name), ("index", Self::Index)])
    }

    /// Parses the scalar setting `value` as a field of this type.
    pub fn parse_field(self, value: &Setting) -> Option<Field> {
        match self {
            Self::Static => value.get_text().map(Field::Static),
            Self::Name => value.get_text().map(Field::Name),
            Self::Index => value.parse_integer(0..=1_000_000).map(Field::Index),
        }
    }
}

/// A constant, or a column selected by name or by zero-based index.
#[derive(Clone, Debug)]
pub enum Field {
    Static(String),
    Name(String),
    Index(usize),
}

impl Field {
    /// Parses a `{ type, value }` block. Returns `None` if `setting` is absent or invalid.
    pub fn parse(setting: &Setting) -> Option<Self> {
        let block = parse_typed_block(setting)?;
        let field_type = FieldType::parse(&block.get("type").require_value("type = name"));
        let value = block.get("value").require_value("value = ...");
        field_type?.parse_field(&value)
    }

    /// Fails if the column is missing from `schema` or ambiguous, or if a static value contains a column placeholder.
    pub fn bind_schema(&self, schema: &Schema) -> Result<BoundField> {
        Ok(match self {
            Self::Static(text) => {
                reject_column_placeholders(text, schema)?;
                BoundField::Static(text.clone())
            }
            Self::Name(name) => BoundField::Column(schema.find_column(name)?),
            Self::Index(index) => BoundField::Column(schema.validate_index(*index)?),
        })
    }

    /// Adds the field's column to `required_columns`. A static field has none.
    pub fn register_column(&self, required_columns: &mut RequiredColumns) {
        match self {
            Self::Static(_) => {}
            Self::Name(name) => required_columns.names.push(name.clone()),
            Self::Index(index) => required_columns.indexes.push(*index),
        }
    }
}

/// Returns the block that contains `type`. If `setting` is not a block, reports an error with the expected syntax.
pub fn parse_typed_block<'a>(setting: &Setting<'a>) -> Option<Section<'a>> {
    if setting.is_set() && !setting.is_object() {
        setting
            .report_error("expected a block", "write it as `{ type = name, value = a_column }`, or with type = static");
        return None;
    }
    setting.get_optional_section()
}

/// A field whose column is resolved to an index in one schema.
#[derive(Clone, Debug)]
pub enum BoundField {
    Static(String),
    Column(usize),
}

impl BoundField {
    /// Returns the constant or the cell of `row`. An error is the reason to dead-letter `row`.
    #[inline(always)]
    pub fn read_value<'a>(&'a self, row: Row<'a>) -> Result<Value<'a>, String> {
        match self {
            Self::Static(text) => Ok(Value { kind: ValueKind::Text, text }),
            Self::Column(index) => row.read_value(*index),
        }
    }

    /// Returns the value's text, and fails if it is blank. `field_name` names the field in the error.
    #[inline]
    pub fn read_required_text<'a>(&'a self, row: Row<'a>, field_name: &str) -> Result<&'a str, String> {
        let text = self.read_value(row)?.text;
        if !text.trim_start().is_empty() {
            return Ok(text);
        }
        Err(match self.get_column_index() {
            Some(index) => format!("the {field_name} is empty (column \"{}\")", row.get_schema().columns[index].name),
            None => format!("the {field_name} is empty"),
        })
    }

    /// Returns `None` for a static field.
    pub fn get_column_index(&self) -> Option<usize> {
        match self {
            Self::Static(_) => None,
            Self::Column(index) => Some(*index),
        }
    }
}

/// Returns the qualified name and the index of each column that is not in `excluded_indexes`. Fails on a duplicate
/// name, because one of the two values would be lost.
pub fn list_remaining_columns(schema: &Schema, excluded_indexes: &[usize]) -> Result<Vec<(String, usize)>> {
    let mut index_by_name = std::collections::HashMap::new();
    let mut columns = Vec::new();
    for (index, column) in schema.columns.iter().enumerate().filter(|(index, _)| !excluded_indexes.contains(index)) {
        let name = column.get_full_name();
        if let Some(first_index) = index_by_name.insert(name.clone(), index) {
            return Err(Error::new(
                format!("the column name \"{name}\" appears twice, at indexes {first_index} and {index}"),
                "give the columns different names, or list the columns to send in the mapping",
            ));
        }
        columns.push((name, index));
    }
    Ok(columns)
}

/// Like `list_remaining_columns`, but omits each table qualifier unless that would make two names equal.
pub fn list_unqualified_columns(schema: &Schema, excluded_indexes: &[usize]) -> Result<Vec<(String, usize)>> {
    let mut columns = list_remaining_columns(schema, excluded_indexes)?;
    let mut name_counts = std::collections::HashMap::<String, usize>::new();
    for (qualified_name, index) in &columns {
        let unqualified_name = &schema.columns[*index].name;
        *name_counts.entry(unqualified_name.clone()).or_default() += 1;
        *name_counts.entry(qualified_name.clone()).or_default() += usize::from(qualified_name != unqualified_name);
    }
    for (name, index) in &mut columns {
        let unqualified_name = &schema.columns[*index].name;
        if name_counts[unqualified_name] == 1 {
            name.clone_from(unqualified_name);
        }
    }
    Ok(columns)
}

/// Returns the indexes of all columns that match any of `names`. Fails if a name matches no column.
pub fn find_columns_by_name(schema: &Schema, names: &[String]) -> Result<Vec<usize>> {
    let mut columns = Vec::new();
    for name in names {
        let matches = schema.find_matching_columns(name);
        // Ignoring a misspelled name would send the column that the user intended to exclude.
        columns.extend(if matches.is_empty() { vec![schema.find_column(name)?] } else { matches });
    }
    Ok(columns)
}
