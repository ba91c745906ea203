//! The error type of the crate: the location and the cause of a failure, and an instruction to fix it.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::secret;

/// A result whose error type defaults to `Error`.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// An error for the user. The constructors redact registered secrets from `message` and `fix`.
#[derive(Clone, Debug, Eq, Serialize, Deserialize)]
pub struct Error {
    /// The location and the cause, without a trailing period.
    #[serde(rename = "what")]
    pub message: String,
    /// An instruction, such as "set `encoding`".
    pub fix: String,
    /// True if it can end without operator action, as an outage does. `run --once` retries only transient errors.
    #[serde(default)]
    #[serde(rename = "passing")]
    pub is_transient: bool,
    /// Set where a caller decides on the cause. It is neither serialized nor compared.
    #[serde(skip)]
    pub code: Option<ErrorCode>,
}

/// The causes that callers distinguish, so that none has to match the text of an `Error`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ErrorCode {
    /// The address or the credentials are wrong.
    LoginFailed,
    /// The server is reachable, but accepts no further connection.
    ConnectionLimit,
    /// The user lacks a privilege.
    PermissionDenied,
    /// The server rejected a statement, or a value that it evaluated.
    InvalidStatement,
    /// The columns of a result differ from their earlier description.
    SchemaChanged,
}

impl Error {
    /// Creates an error that requires operator action. An empty `fix` is omitted from the output.
    pub fn new(message: impl fmt::Display, fix: impl fmt::Display) -> Self {
        Self {
            message: secret::redact_secrets(message.to_string()),
            fix: secret::redact_secrets(fix.to_string()),
            is_transient: false,
            code: None,
        }
    }

    /// Creates an error that can end without operator action, so the operation is retried.
    pub fn new_transient(message: impl fmt::Display, fix: impl fmt::Display) -> Self {
        Self { is_transient: true, ..Self::new(message, fix) }
    }

    /// Prefixes `message` with `location`, such as a file name.
    pub fn with_location(mut self, location: impl fmt::Display) -> Self {
        self.message = format!("{}: {}", secret::redact_secrets(location.to_string()), self.message);
        self
    }
}

impl PartialEq for Error {
    fn eq(&self, other: &Self) -> bool {
        (&self.message, &self.fix, self.is_transient) == (&other.message, &other.fix, other.is_transient)
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.fix.is_empty() { f.write_str(&self.message) } else { write!(f, "{}. Fix: {}", self.message, self.fix) }
    }
}

impl std::error::Error for Error {}

/// Returns the message of the innermost source of `error`, which is the most specific description of the failure.
pub fn format_root_cause(error: &(dyn std::error::Error + 'static)) -> String {
    let mut cause = error;
    while let Some(source) = cause.source() {
        cause = source;
    }
    cause.to_string()
}

/// Converts the panic or the cancellation of a task to an internal error.
pub fn convert_join_error(panic: tokio::task::JoinError) -> Error {
    Error::new(format!("internal error: {panic}"), "no data is lost; please report this as a bug")
}
