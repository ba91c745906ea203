//! The SQL source.
//!
//! With a slider column, `slider` selects the span to read, `pager` reads it one `page` at a time, and `deduplication`
//! drops the rows that are in the `seen_set`. Without a slider column, `full_query` reads the whole result.

mod activity;
mod bound_type;
mod catalog;
mod commits;
mod config;
mod database;
mod deduplication;
mod delta_encoding;
mod dialect;
mod full_query;
mod identity;
mod inspect;
mod lineage;
#[cfg(test)]
mod model;
mod offset;
mod offset_metadata;
mod overlap;
mod page;
mod page_size;
mod pager;
mod poll_diagnostics;
mod query;
mod result_metadata;
mod rewind;
mod row_key;
mod seen_set;
mod settings;
mod slider;
mod slider_source;
mod slider_value;
mod spool;
mod start;
mod time_format_cache;
mod time_formats;
mod time_migration;
mod timing;
mod untyped_time;
mod value;
mod value_type;
mod worker;

pub use catalog::{Table, ValueGenerator};
pub use config::SOURCE_TYPE;
pub use database::Database;
pub use dialect::ResultColumn;
