//! MySQL and MariaDB. Queries use the text protocol, which keeps every type exact.

mod activity;
mod dialect;
mod lineage;
mod quoting;
mod url;

pub use dialect::MySql;
