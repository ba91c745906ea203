//! Logging: one line per event, with secrets redacted, in daily files to which `application.log` links.
//!
//! A separate thread writes the files. Invariant: no line is dropped; a full queue blocks the caller.

mod line;
mod setup;
mod sink;
mod stderr;

pub use line::set_level;
pub use setup::{LogSettings, start_file_logging, start_progress_bar_logging, start_stderr_logging};
pub use sink::StderrMode;
