//! SQLite. Types belong to values instead of columns, and a time is text or a number.

mod dialect;
mod functions;
mod rows;
mod session;
mod url;

pub use dialect::Sqlite;
