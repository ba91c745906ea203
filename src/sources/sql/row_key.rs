//! The row key, by which delivery orders the versions of a row and detects superseded dead letters.

use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::identity;
use super::result_metadata::ResultMetadata;
use super::settings::Settings;
use super::slider_value::SliderValue;
use crate::diagnostics::Result;
use crate::row::{Batch, Row, RowMetadata, RowVersion, ValueKind, fold_name};

/// A slider whose name contains one of these keeps its value when its row is updated.
const CREATION_NAME_FRAGMENTS: [&str; 2] = ["creat", "insert"];

/// The indexes of the key's columns. It is empty if the query cannot yield two versions of a row.
#[derive(Default)]
pub struct RowKey(Vec<usize>);

impl RowKey {
    /// `should_emit_edits` is true if an update is sent even when it leaves the slider value unchanged.
    pub fn from_slider(
        result_metadata: &ResultMetadata,
        key_columns: Vec<usize>,
        slider_index: usize,
        should_emit_edits: bool,
    ) -> Self {
        let slider_name = fold_name(&result_metadata.columns[slider_index].name);
        let is_constant = key_columns.contains(&slider_index)
            || CREATION_NAME_FRAGMENTS.iter().any(|word| slider_name.contains(word));
        Self(if should_emit_edits || !is_constant { key_columns } else { Vec::new() })
    }

    /// The catalog's key, for a query without a slider column. Each of its runs can yield a row again.
    pub async fn read_from_catalog(settings: &Settings, result_metadata: &ResultMetadata) -> Result<Self> {
        let mut origins = result_metadata.columns.iter().enumerate();
        let first_origin = origins.find_map(|(index, column)| Some((index, column.origin.as_ref()?)));
        let Some((index, origin)) = first_origin.filter(|_| settings.query.is_single_table) else {
            return Ok(Self::default());
        };
        let table = settings.database.read_table(&origin.table).await?;
        Ok(Self(identity::find_catalog_key(settings, result_metadata, index, &table).unwrap_or_default()))
    }

    /// Sets the version of each row. `shared_values` has the slider value of each row that was read together with
    /// other rows of the same key and slider value, as in a one-to-many join. Such rows are one version.
    pub fn set_versions(&self, batch: &mut Batch, shared_values: impl Iterator<Item = Option<SliderValue>>) {
        if self.0.is_empty() {
            return;
        }
        let create_metadata = |(row, shared_value): (Row, Option<SliderValue>)| {
            // A unique index allows many rows with NULL, so those have no key.
            let key = self.0.iter().try_fold(0, |hash, &column| {
                let value = row.get(column);
                (value.kind != ValueKind::Null).then(|| xxh3_64_with_seed(value.text.as_bytes(), hash))
            });
            let id = shared_value.map_or(row.get_id(), SliderValue::cast_unsigned);
            let version = key.map(|key| RowVersion { key, id: id as u64 ^ (id >> 64) as u64 });
            RowMetadata { version, ..RowMetadata::default() }
        };
        batch.lineage.metadata = batch.iter_rows().zip(shared_values).map(create_metadata).collect();
    }
}
