//! Row identity: the slider value together with the catalog's key, `keyColumns`, or the mapped content.

use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::{xxh3_64, xxh3_128};

use super::catalog::{Index, Table, ValueGenerator};
use super::deduplication::Entry;
use super::result_metadata::ResultMetadata;
use super::settings::Settings;
use super::slider_value::SliderValue;
use super::value::{self, ValueFormat};
use crate::diagnostics::{Error, Result};
use crate::row::{Row, Schema, ValueKind, fold_case, fold_name};

/// A slider whose name contains one of these is assumed to change when its row is edited.
const EDIT_NAME_FRAGMENTS: [&str; 4] = ["updat", "modif", "chang", "edited"];
/// Unrelated words that contain one of `EDIT_NAME_FRAGMENTS`.
const FALSE_POSITIVE_FRAGMENTS: [&str; 4] = ["exchang", "interchang", "credited", "expedited"];

/// The names of the columns that stored identities are computed from. If both lists are non-empty, `content`
/// distinguishes edits, or rows with a duplicate key.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct IdentityColumns {
    pub key: Vec<String>,
    content: Vec<String>,
    #[serde(rename = "edits")]
    pub should_emit_edits: bool,
}

impl IdentityColumns {
    /// Identifies rows by the values at the indexes `columns`, without a key.
    pub fn from_content(schema: &Schema, columns: &[usize]) -> Self {
        let labels = build_column_labels(schema);
        let mut content: Vec<String> = columns.iter().map(|&column| labels[column].clone()).collect();
        content.sort();
        content.dedup();
        Self { content, ..Self::default() }
    }

    /// `table` contains the slider column. Fails if `keyColumns` is invalid, or the identifying content is volatile.
    pub fn select_columns(
        settings: &Settings,
        result_metadata: &ResultMetadata,
        slider_index: usize,
        table: &Table,
    ) -> Result<Self> {
        let column = &result_metadata.columns[slider_index];
        let source_name = column.origin.as_ref().map_or(&column.name, |origin| &origin.column);
        let is_update_timestamp =
            table.find_column(source_name).is_some_and(|column| column.generator == Some(ValueGenerator::OnUpdate))
                || [source_name, &column.name].iter().any(|name| is_edit_column_name(name));
        let configured_key: Vec<usize> = settings
            .key_columns
            .iter()
            .map(|name| result_metadata.find_column(name, "keyColumns"))
            .collect::<Result<_>>()?;
        let key = if configured_key.is_empty() {
            find_catalog_key(settings, result_metadata, slider_index, table).unwrap_or_default()
        } else {
            configured_key
        };
        let should_emit_edits = settings.should_emit_edits.unwrap_or(is_update_timestamp) && !key.is_empty();
        let has_computed_column =
            result_metadata.mapped_columns.iter().any(|&column| result_metadata.columns[column].origin.is_none());
        if let Some(function) = settings
            .query
            .volatile_function
            .as_ref()
            .filter(|_| has_computed_column && (should_emit_edits || key.is_empty()))
        {
            return Err(Error::new(
                format!("rows are identified by their content, which {function} changes on every read"),
                "remove the function from `query`, or set `keyColumns` to the rows' key and `edits = false`",
            ));
        }
        let is_key_sufficient = !key.is_empty() && settings.key_columns.is_empty() && !should_emit_edits;
        let content = Self::from_content(
            &result_metadata.schema,
            if is_key_sufficient { &[] } else { &result_metadata.mapped_columns },
        );
        let labels = build_column_labels(&result_metadata.schema);
        Ok(Self { key: key.iter().map(|&column| labels[column].clone()).collect(), should_emit_edits, ..content })
    }

    /// Returns `stored_columns` if they are still usable, so that a new column or mapping causes no duplicates.
    pub fn prefer_stored_columns(self, stored_columns: &Self, schema: &Schema) -> Self {
        let labels = build_column_labels(schema);
        let is_compatible = (&stored_columns.key, stored_columns.should_emit_edits, stored_columns.content.is_empty())
            == (&self.key, false, self.content.is_empty())
            && !self.should_emit_edits
            && stored_columns.content.iter().all(|name| labels.contains(name));
        if is_compatible { stored_columns.clone() } else { self }
    }

    /// False if rows that were identified by `previous_columns` will be treated as new.
    pub fn is_extension_of(&self, previous_columns: &Self) -> bool {
        (&self.key, self.should_emit_edits) == (&previous_columns.key, previous_columns.should_emit_edits)
            && previous_columns.content.iter().all(|name| self.content.contains(name))
    }
}

fn is_edit_column_name(name: &str) -> bool {
    let name = FALSE_POSITIVE_FRAGMENTS.iter().fold(fold_name(name), |name, word| name.replace(word, " "));
    EDIT_NAME_FRAGMENTS.iter().any(|word| name.contains(word))
}

/// Returns the result indexes of a unique key of `table`. It is a key of the result only in a query without joins.
pub fn find_catalog_key(
    settings: &Settings,
    result_metadata: &ResultMetadata,
    slider_index: usize,
    table: &Table,
) -> Option<Vec<usize>> {
    let origin = result_metadata.columns[slider_index].origin.as_ref()?;
    let query_table = settings.query.table.as_ref().filter(|_| settings.query.is_single_table)?;
    let find_result_columns = |index: &Index| {
        index.columns.iter().map(|name| result_metadata.find_origin_index(&origin.table, name)).collect()
    };
    table
        .list_unique_keys()
        .find_map(find_result_columns)
        .filter(|_| fold_name(query_table) == fold_name(&origin.unqualified_table))
}

/// Returns a unique name for each column.
fn build_column_labels(schema: &Schema) -> Vec<String> {
    let names: Vec<String> = schema.columns.iter().map(|column| fold_case(&column.get_full_name())).collect();
    let build_label =
        |(index, name): (usize, &String)| match names[..index].iter().filter(|other| *other == name).count() {
            0 => name.clone(),
            duplicate_count => format!("{name}#{duplicate_count}"),
        };
    names.iter().enumerate().map(build_label).collect()
}

/// `IdentityColumns` resolved against a schema: each column's index, and a hash of its name.
pub struct IdentityHasher {
    /// For each column of the result.
    is_tinyint1: Vec<bool>,
    key: Vec<(usize, u32)>,
    content: Vec<(usize, u32)>,
    should_emit_edits: bool,
}

impl IdentityHasher {
    /// Names that `result_metadata` does not contain are ignored.
    pub fn new(identity_columns: &IdentityColumns, result_metadata: &ResultMetadata) -> Self {
        let is_tinyint1 = result_metadata
            .columns
            .iter()
            .map(|column| matches!(column.value_format, ValueFormat::TinyInt1 { .. }))
            .collect();
        let labels = build_column_labels(&result_metadata.schema);
        let locate_column =
            |name: &String| Some((labels.iter().position(|label| label == name)?, xxh3_64(name.as_bytes()) as u32));
        let [key, content] = [&identity_columns.key, &identity_columns.content]
            .map(|names| names.iter().filter_map(locate_column).collect());
        Self { is_tinyint1, key, content, should_emit_edits: identity_columns.should_emit_edits }
    }

    /// Returns the result indexes of the key's columns, or none if rows are identified by content.
    pub fn get_key_columns(&self) -> Vec<usize> {
        self.key.iter().map(|(column, _)| *column).collect()
    }

    /// Hashes the identity of `row`. The result is stored, so the hash input must not change. `buffer` is overwritten.
    #[inline]
    pub fn compute_entry(&self, slider_value: SliderValue, row: Row, buffer: &mut Vec<u8>) -> Entry {
        let get_value = |column: usize| match row.get(column) {
            value if self.is_tinyint1[column] => value::normalize_tinyint1(value),
            value => value,
        };
        let mut hash_columns = |columns: &[(usize, u32)]| {
            buffer.clear();
            // NULLs are omitted, so that adding a column changes no row's hash.
            for (value, name) in columns.iter().map(|(column, name)| (get_value(*column), name)) {
                if value.kind != ValueKind::Null {
                    buffer.extend_from_slice(
                        [name.to_le_bytes(), (value.text.len() as u32).to_le_bytes()].as_flattened(),
                    );
                    buffer.extend_from_slice(value.text.as_bytes());
                }
            }
            xxh3_128(buffer)
        };
        match (&self.key[..], &self.content[..]) {
            ([], content) => Entry::from_hash(slider_value, hash_columns(content)),
            (key @ [(column, _)], []) if get_value(*column).kind == ValueKind::Number => {
                match row.get(*column).text.parse() {
                    Ok(number) => Entry::from_integer_key(slider_value, number),
                    Err(_) => Entry::from_hash(slider_value, hash_columns(key)),
                }
            }
            (key, []) => Entry::from_hash(slider_value, hash_columns(key)),
            (key, content) => Entry::from_key_and_content(
                slider_value,
                hash_columns(key) as u64,
                hash_columns(content) as u64,
                self.should_emit_edits,
            ),
        }
    }
}
