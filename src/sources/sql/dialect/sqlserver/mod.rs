//! SQL Server, through tiberius. Reads see only committed rows, and each runs in a transaction that is rolled back.

mod cell;
mod connection_string;
mod dependencies;
mod dialect;
mod errors;
mod quoting;
mod session;
mod settings;

pub use dialect::SqlServer;
pub use settings::is_ado_string;
