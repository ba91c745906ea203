//! Runs file operations as the owner of `stateDir`.

use std::io;
use std::path::Path;

use super::io_error;
use crate::diagnostics::Result;
use crate::runtime::switch_thread_to_owner;

/// Runs `operation` as the owner of `directory`, so that files created under `sudo` stay usable by the service.
pub fn run_as_owner(directory: &Path, operation: impl FnOnce() -> io::Result<()> + Send) -> Result<()> {
    let task = || {
        switch_thread_to_owner(directory);
        operation()
    };
    let result = std::thread::scope(|scope| scope.spawn(task).join());
    result
        .unwrap_or_else(|panic| std::panic::resume_unwind(panic))
        .map_err(|error| io_error::convert_io_error(directory, error))
}
