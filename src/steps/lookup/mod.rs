//! The `lookup` step: adds columns from an HTTP API's response for each row.

mod action;
mod cache;
mod fields;
mod queue;
mod stage;

pub use action::Lookup;
