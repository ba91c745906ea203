//! The contract of a mapper, which encodes a row as the bytes of a request. Column names are resolved once for each
//! schema.

use std::sync::Arc;

use xxhash_rust::xxh3::xxh3_64;

use super::required_columns::RequiredColumns;
use super::resource::Resource;
use crate::diagnostics::Result;
use crate::row::{Batch, Row, Schema};

/// A target's row mapping, independent of any schema.
pub trait Mapper: Send + Sync {
    /// Returns the columns that the mapping reads. Sources use them to locate a header and to select columns.
    fn get_required_columns(&self) -> RequiredColumns;

    /// Resolves column names to indexes in `schema`. Fails if a column is missing or ambiguous.
    fn bind_schema(&self, schema: &Schema) -> Result<Box<dyn Encoder>>;

    /// Returns the record that a row overwrites at the target, or `None` if rows are distinct events.
    fn get_resource(&self) -> Option<Resource> {
        None
    }
}

/// A mapping bound to one schema. It must receive only rows of that schema.
pub trait Encoder: Send + Sync {
    /// Returns the indexes of the columns that `encode_row` reads.
    fn get_column_indexes(&self) -> Vec<usize>;

    /// Appends the route of `row`, if any, and then its body to `output`. An error is the reason to dead-letter `row`.
    fn encode_row(&self, row: Row, output: &mut Vec<u8>) -> Result<EncodedRow, String>;
}

/// The delivery metadata of the bytes that `Encoder::encode_row` appended.
#[derive(Clone, Copy, Debug, Default)]
pub struct EncodedRow {
    /// The ordering key. Rows with equal keys are delivered in order; `None` imposes no order.
    pub key: Option<u64>,
    /// The number of leading appended bytes that form the route: target-specific data, such as a path.
    /// Rows share a request only when their routes are equal.
    pub route_length: usize,
}

/// Hashes `text`. A collision is harmless: it only serializes the delivery of unrelated rows.
#[inline]
pub fn compute_ordering_key(text: &str) -> u64 {
    xxh3_64(text.as_bytes())
}

/// Caches the encoder of the most recent schema.
#[derive(Default)]
pub struct EncoderCache(Option<(Arc<Schema>, Box<dyn Encoder>)>);

impl EncoderCache {
    /// Returns the encoder for the schema of `batch`, and binds `mapper` again if the schema has changed.
    pub fn get_encoder(&mut self, mapper: &dyn Mapper, batch: &Batch) -> Result<&dyn Encoder> {
        let entry = match self.0.take() {
            Some((schema, encoder)) if schema == batch.schema => (schema, encoder),
            _ => (batch.schema.clone(), mapper.bind_schema(&batch.schema)?),
        };
        Ok(self.0.insert(entry).1.as_ref())
    }
}
