//! Writes each log line to the log file and, depending on `StderrMode`, to standard error.

use std::io::{self, Write};
use std::sync::mpsc;

use tracing_appender::rolling::RollingFileAppender;

use super::line;
use super::stderr::StderrWriter;

/// The writer of the log thread. If the file is not writable, it falls back to standard error.
pub struct LogSink {
    appender: RollingFileAppender,
    stderr_mode: StderrMode,
    stderr: StderrWriter,
    is_file_failing: bool,
    /// Disconnects its channel when the sink is dropped, after the last line is written.
    _exit_guard: mpsc::Sender<()>,
}

impl LogSink {
    /// Fails if the thread for standard error cannot be spawned.
    pub fn new(
        appender: RollingFileAppender,
        stderr_mode: StderrMode,
        _exit_guard: mpsc::Sender<()>,
    ) -> io::Result<Self> {
        Ok(Self { appender, stderr_mode, stderr: StderrWriter::spawn_thread()?, is_file_failing: false, _exit_guard })
    }

    fn copy_to_stderr(&mut self, line: &str) {
        let line = match (self.stderr_mode, line::split_line(line)) {
            (StderrMode::Journal, Some(("ERROR", message))) => format!("<3>{message}"),
            (StderrMode::Journal, Some(("WARN", message))) => format!("<4>{message}"),
            // While writes to the file fail, standard error has the only copy.
            _ if self.stderr_mode == StderrMode::All || self.is_file_failing => line.to_owned(),
            _ => return,
        };
        self.stderr.write_line(line);
    }
}

impl Write for LogSink {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        let write_result = self.appender.write_all(line);
        if let (Err(error), false) = (&write_result, self.is_file_failing) {
            let fix = "free some disk space; until then, log lines are written to standard error";
            self.stderr.write_line(format!("cannot write the log: {error}. Fix: {fix}\n"));
        }
        self.is_file_failing = write_result.is_err();
        self.copy_to_stderr(&String::from_utf8_lossy(line));
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        self.appender.flush()
    }
}

/// Selects the log lines that are copied to standard error.
#[derive(Clone, Copy, PartialEq)]
pub enum StderrMode {
    All,
    /// Warnings and errors only, with a syslog priority prefix.
    Journal,
    Off,
}

impl StderrMode {
    /// Returns `Journal` if standard error is connected to the systemd journal, else `All`.
    pub fn detect_foreground_mode() -> Self {
        // Child processes inherit `JOURNAL_STREAM`, so it applies only if it matches this process's standard error.
        let stream = rustix::fs::fstat(io::stderr()).map(|stat| format!("{}:{}", stat.st_dev, stat.st_ino));
        match (std::env::var("JOURNAL_STREAM"), stream) {
            (Ok(journal_stream), Ok(stream)) if journal_stream == stream => Self::Journal,
            _ => Self::All,
        }
    }
}
