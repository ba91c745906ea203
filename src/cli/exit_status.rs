//! The result of a command, and its exit status.

use super::output::print_diagnostic;
use crate::config::ConfigError;
use crate::diagnostics::{Error, text};

/// Describes each `ExitStatus`, for `--help` and the man page.
pub const EXIT_STATUS_HELP: &str =
    "0 success, 1 failure, 2 invalid configuration or usage, 3 completed with dead-lettered rows or rejected files.";

/// The exit status of a command. The discriminant is the process exit code.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ExitStatus {
    Success = 0,
    Failure = 1,
    UsageError = 2,
    /// The command completed, but rows were dead-lettered or files were rejected.
    PartialSuccess = 3,
}

impl ExitStatus {
    pub(super) fn select_most_severe(self, other: Self) -> Self {
        let severity_order = [Self::UsageError, Self::Failure, Self::PartialSuccess];
        severity_order.into_iter().find(|exit_status| [self, other].contains(exit_status)).unwrap_or(Self::Success)
    }
}

/// An error that terminates a command. The variant determines the exit status.
pub enum CommandError {
    Runtime(Error),
    Usage(Error),
    InvalidConfig(Vec<ConfigError>),
}

impl From<Error> for CommandError {
    fn from(error: Error) -> Self {
        Self::Runtime(error)
    }
}

impl From<Vec<ConfigError>> for CommandError {
    fn from(errors: Vec<ConfigError>) -> Self {
        Self::InvalidConfig(errors)
    }
}

/// The result of each command's `run_command`.
pub type CommandResult = Result<ExitStatus, CommandError>;

/// Prints `command_error` to standard error, and returns its exit status.
pub fn report_error(command_error: CommandError) -> ExitStatus {
    match command_error {
        CommandError::Runtime(error) => {
            print_diagnostic(format_args!("error: {error}"));
            ExitStatus::Failure
        }
        CommandError::Usage(error) => {
            print_diagnostic(format_args!("error: {error}"));
            ExitStatus::UsageError
        }
        CommandError::InvalidConfig(errors) => {
            errors.iter().for_each(print_diagnostic);
            print_diagnostic(format_args!("{} in the configuration", text::format_count(errors.len() as u64, "error")));
            ExitStatus::UsageError
        }
    }
}
