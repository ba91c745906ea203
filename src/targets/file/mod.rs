//! The `file` target, which writes CSV or JSON Lines to a local or remote directory.
//!
//! Invariant: a file that is visible to readers is never modified in place. Rows accumulate in temporary files in the
//! same directory (`pending`). One rename then publishes them, together with the file's previous content when appending
//! (`publish`).

mod layout;
mod mapper;
mod output;
mod output_directory;
mod pending;
mod publish;
mod settings;

pub use output::parse;
