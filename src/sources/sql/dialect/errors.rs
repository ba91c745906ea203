//! The causes of database errors that all dialects share, and the fix for each.

use crate::diagnostics::{Error, ErrorCode};

/// The category of a database error. It is derived from the SQLSTATE, error number or error type, never from the
/// message, which depends on the server's language and can quote any value.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Cause {
    Transient,
    ConnectionLimit,
    LockWait,
    Pooler,
    Login,
    Tls,
    Privilege,
    WriteAttempt,
    Unsupported,
    Data,
    Other,
}

impl Cause {
    fn get_fix(self) -> &'static str {
        match self {
            Self::Transient => "check that the database is running and reachable; rowcast retries automatically",
            Self::ConnectionLimit => "raise the server's or the user's connection limit; rowcast retries automatically",
            Self::LockWait => "end the transaction that holds the lock; the poll then continues, and no row is lost",
            Self::Pooler => "check `url`, `user` and `password`, and the pooler's log; rowcast retries automatically",
            Self::Login => "correct `url`, `user` or `password` in `connection`",
            Self::Tls => {
                "in `connection.url`, specify the server's CA with sslrootcert=FILE; \
                 or, on a network that you trust, set sslmode=require (unverified) or sslmode=disable"
            }
            Self::Privilege => "grant the user SELECT on what `query` reads, and any privilege that the error names",
            Self::WriteAttempt => "rowcast only reads, so use a `query` that writes nothing",
            Self::Unsupported => "correct `query`; rowcast only reads, and runs it as a subquery",
            Self::Data => "correct `query`, or the row that it fails on",
            Self::Other => "correct `query`",
        }
    }

    fn get_code(self) -> Option<ErrorCode> {
        match self {
            Self::ConnectionLimit => Some(ErrorCode::ConnectionLimit),
            Self::Login => Some(ErrorCode::LoginFailed),
            Self::Privilege => Some(ErrorCode::PermissionDenied),
            Self::Data | Self::Other => Some(ErrorCode::InvalidStatement),
            _ => None,
        }
    }

    /// Returns an error with `message` and the standard fix for this cause.
    pub fn create_error(self, message: String) -> Error {
        self.create_error_with_fix(message, self.get_fix())
    }

    /// Like `create_error`, with a `fix` that is specific to one dialect.
    pub fn create_error_with_fix(self, message: String, fix: &str) -> Error {
        let is_transient = matches!(self, Self::Transient | Self::ConnectionLimit | Self::LockWait | Self::Pooler);
        Error { is_transient, code: self.get_code(), ..Error::new(message, fix) }
    }
}

/// Replaces the fix of an error from the statements that apply a URL's settings, since `query` did not cause it.
pub fn attribute_to_url(error: Error) -> Error {
    match error.code {
        Some(ErrorCode::PermissionDenied | ErrorCode::InvalidStatement) => {
            Error::new(error.message, "correct the parameters in `connection.url`, or the user's privileges")
        }
        _ => error,
    }
}
