//! PostgreSQL. Queries use the text protocol, which keeps every type exact.

mod dialect;
mod encoding;
mod lineage;
mod session;
mod time_zone;

pub use dialect::Postgres;
