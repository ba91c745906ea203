//! Distinguishes data rows from notes, totals and repeated headers, by comparing each with the table's first rows.
//! A typical row costs only the few comparisons in `is_typical_row`.

mod comparison;
mod row_class;
mod rows;

pub use row_class::{RowClass, RowContext};
pub use rows::Classifier;
