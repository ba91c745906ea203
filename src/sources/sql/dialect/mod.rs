//! The interface that each supported database implements. A dialect is mostly SQL text, and the defaults are
//! standard SQL.

mod contract;
mod driver;
mod errors;
mod mysql;
mod postgres;
mod registry;
mod sqlite;
mod sqlserver;
mod standard_sql;

pub use contract::{ColumnOrigin, Connection, Dialect, Lineage, ResultColumn, RowSink, TextRows};
pub use errors::Cause;
pub use registry::create_dialect;
