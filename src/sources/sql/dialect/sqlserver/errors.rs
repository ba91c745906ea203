//! Classifies SQL Server's errors by number or type. Their text depends on the login's language, and may quote the
//! user's data.

use tiberius::error::{Error as DriverError, IoErrorKind};

use crate::diagnostics::Error;
use crate::sources::sql::dialect::errors::Cause;

const TLS_FIX: &str = "in `connection.url`, specify the server's CA with sslrootcert=FILE; \
    or, on a network that you trust, set trustServerCertificate=true";

/// Like `convert_error`, for an error that occurs before the login has succeeded.
pub fn convert_login_error(error: DriverError, database_address: &str) -> Error {
    let message = format_error(&error, database_address);
    match error {
        // Only the lookup of an instance converts anything before the login.
        DriverError::Conversion(_) => Error::new_transient(
            message,
            "start SQL Server Browser and open UDP port 1434, or put the instance's port in `url`",
        ),
        // rustls reports a failed handshake as invalid data.
        DriverError::Tls(_) | DriverError::Io { kind: IoErrorKind::InvalidData, .. } => Error::new(message, TLS_FIX),
        DriverError::Protocol(_) => {
            Error::new(message, "check that the port is SQL Server's, and that the server supports TLS")
        }
        error => convert_error(error, database_address),
    }
}

/// Adds the fix and the `database_address` prefix. Network errors are transient.
pub fn convert_error(error: DriverError, database_address: &str) -> Error {
    let message = format_error(&error, database_address);
    match error {
        DriverError::Server(error) => match classify_error(error.code(), error.class()) {
            (cause, Some(fix)) => cause.create_error_with_fix(message, fix),
            (cause, None) => cause.create_error(message),
        },
        DriverError::Encoding(_) => {
            Error::new(message, "in `query`, select varchar columns as CAST(... AS nvarchar(max))")
        }
        _ => Cause::Transient.create_error(message),
    }
}

fn format_error(error: &DriverError, database_address: &str) -> String {
    match error {
        DriverError::Server(error) => {
            format!("{database_address}: {} (error {})", error.message().trim_end_matches('.'), error.code())
        }
        DriverError::Io { message, .. } => format!("{database_address}: {message}"),
        other => format!("{database_address}: {other}"),
    }
}

/// Returns the cause, and a fix if the standard one for that cause does not apply.
fn classify_error(number: u32, severity: u8) -> (Cause, Option<&'static str>) {
    match number {
        1222 => (
            Cause::LockWait,
            Some("end the transaction that holds the lock, or allow snapshot isolation, as `check` shows"),
        ),
        // A database that is still starting rejects a login with the same error as a nonexistent one.
        4060 => (Cause::Transient, Some("check the database's name in `url`, and that the login has a user in it")),
        18452..=18488 => (Cause::Login, None),
        40615 => (Cause::Other, Some("add this machine's address to the server's firewall rules")),
        229 | 230 | 262 | 297 | 300 | 916 => (Cause::Privilege, None),
        // Overflows, failed conversions, invalid arguments and divisions by zero.
        220 | 232 | 241 | 242 | 244 | 245 | 248 | 295 | 512 | 517 | 535 | 537 | 3623 | 8114 | 8115 | 8134 | 8169 => {
            (Cause::Data, Some("correct the row, or make `query` handle its value, as with TRY_CAST or NULLIF"))
        }
        41317 | 41359 | 41368 => {
            (Cause::Unsupported, Some("add the hint WITH (SNAPSHOT) to each memory-optimized table in `query`"))
        }
        7200..=7499 | 8501 => (Cause::Other, Some("check the linked server, or connect to that server directly")),
        // Deadlocks, changes of schema and a lack of memory.
        596 | 601 | 701 | 1204 | 1205 | 3958 | 3961 | 8645 | 41301 | 41839 => (Cause::Transient, None),
        // Starts, stops and failovers.
        921..=927 | 952 | 976..=983 | 6005 | 17809 | 18401 => (Cause::Transient, None),
        // Azure's throttling.
        10928 | 10929 | 40197 | 40501 | 40613 | 49918..=49920 => (Cause::Transient, None),
        _ if severity >= 17 => (Cause::Transient, None),
        _ => (Cause::Other, None),
    }
}
