//! Converts I/O errors on `stateDir` to errors with a fix.

use std::io;
use std::path::Path;

use crate::diagnostics::Error;

/// Converts an I/O error in `state_directory` to an error whose fix depends on the error kind.
pub fn convert_io_error(state_directory: &Path, error: io::Error) -> Error {
    // sled copies an error through its `Debug` form.
    let error = if error.kind() == io::ErrorKind::StorageFull { rustix::io::Errno::NOSPC.into() } else { error };
    let message = format!("cannot use the state in {}: {error}", state_directory.display());
    match error.kind() {
        io::ErrorKind::PermissionDenied => Error::new(message, "run as the user who owns `stateDir`, or with sudo"),
        io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded => {
            Error::new(message, "free some disk space; no data is lost, and a running agent resumes automatically")
        }
        _ => Error::new(message, "check that `stateDir` is a writable directory on a working disk with free space"),
    }
}
