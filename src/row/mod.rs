//! Rows and batches. The rows of a batch share one schema and one buffer, and every value is stored as its exact text.

mod batch;
mod metadata;
mod name;
mod schema;
pub mod typed;
mod value;

pub use batch::{Batch, Lineage, Row};
pub use metadata::{ExclusionReason, Numbering, Origin, RowId, RowMetadata, RowVersion};
pub use name::{fold_case, fold_name, normalize_name};
pub use schema::{Column, Schema};
pub use value::{Value, ValueKind};
