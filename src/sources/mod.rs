//! One directory for each kind of source, registered in `registry`.

pub mod file;
pub mod registry;
pub mod sql;
mod unomi;
