//! Writes a command's output and diagnostics.

use std::io::Write;

use crate::diagnostics::{secret, text};

/// Prints `line` to standard output, redacted and with control characters escaped. Ignores a closed pipe.
pub fn print_line(line: impl std::fmt::Display) {
    _ = writeln!(std::io::stdout(), "{}", text::escape_control_characters(&secret::redact_secrets(line.to_string())));
}

/// Like `print_line`, but prints to standard error.
pub fn print_diagnostic(line: impl std::fmt::Display) {
    _ = writeln!(std::io::stderr(), "{}", text::escape_control_characters(&secret::redact_secrets(line.to_string())));
}

/// Prints `data` unmodified, followed by a newline. Returns false if the write fails, as on a closed pipe.
pub fn print_raw_line(data: &[u8]) -> bool {
    let mut stdout = std::io::stdout().lock();
    stdout.write_all(data).and_then(|()| stdout.write_all(b"\n")).is_ok()
}
