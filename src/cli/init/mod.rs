//! `rowcast init`: generates a commented, validated configuration from a sample file or a table.

mod arguments;
mod command;
mod destination;
mod heuristics;
mod hocon;
mod prompt;
mod sample;
mod secrets;
mod source_profile;
mod table;

pub use arguments::Args;
pub use command::run_command;
