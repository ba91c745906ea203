//! The columns and settings that `init` derives from a sample file or a table.

use std::path::PathBuf;

use super::heuristics;
use super::hocon::HoconBuilder;
use crate::cli::exit_status::CommandError;
use crate::diagnostics::Error;
use crate::row::Schema;

/// The default address of `rowcast receive`.
pub const LOCAL_TARGET_URL: &str = "http://127.0.0.1:8080/event";

/// The result of inspecting a sample file or a table.
pub struct SourceProfile {
    pub(super) name: String,
    /// The listener's source settings.
    pub(super) settings: HoconBuilder,
    pub(super) columns: Vec<heuristics::Column>,
    /// The unique key, if it consists of one column.
    pub(super) key_column: Option<String>,
    pub(super) sample_file: Option<PathBuf>,
    /// The directories to create, with the input directory first.
    pub(super) directories: Vec<PathBuf>,
}

/// Returns an error with exit status 2.
pub fn build_usage_error(message: impl std::fmt::Display, fix: impl std::fmt::Display) -> CommandError {
    CommandError::Usage(Error::new(message, fix))
}

/// Returns the index of the column `name`, or a usage error that refers to `option_name`.
pub fn find_column_index(columns: &[heuristics::Column], name: &str, option_name: &str) -> Result<usize, CommandError> {
    let schema = Schema::from_names(columns.iter().map(|column| column.name.clone()));
    schema
        .find_column(name)
        .map_err(|error| build_usage_error(error.message, format!("give one of them to {option_name}")))
}
