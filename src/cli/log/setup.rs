//! Installs the log subscriber of the agent or of a command.

use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::sync::mpsc;
use std::time::Duration;

use tracing::Level;
use tracing_appender::non_blocking::{NonBlockingBuilder, WorkerGuard};
use tracing_appender::rolling::{RollingFileAppender, Rotation};

use super::line::{self, set_level};
use super::sink::{LogSink, StderrMode};
use crate::config::Section;
use crate::diagnostics::{Error, Result, format_root_cause};
use crate::runtime::switch_thread_to_owner;

const CURRENT_FILE_NAME: &str = "application.log";
const QUEUE_CAPACITY: usize = 4096;
const FLUSH_TIMEOUT: Duration = Duration::from_secs(10);

/// The `log` block. A reload applies only `level`.
#[derive(Clone, Debug, PartialEq)]
pub struct LogSettings {
    pub directory: PathBuf,
    pub level: Level,
    /// The number of daily files to retain. A day without log lines has no file.
    pub max_files: usize,
}

impl LogSettings {
    /// Uses `default_directory` if `dir` is not set.
    pub fn parse(section: &Section, default_directory: PathBuf) -> Self {
        let levels = [("error", Level::ERROR), ("warn", Level::WARN), ("info", Level::INFO), ("debug", Level::DEBUG)];
        Self {
            directory: section.get("dir").parse_path().unwrap_or(default_directory),
            level: section.get("level").parse_choice(&levels).unwrap_or(Level::INFO),
            // The appender prunes files at every start, so a limit of 1 would delete the current day's file.
            max_files: section.get("maxFiles").parse_integer(2..=10_000).unwrap_or(14),
        }
    }

    /// Returns the path of the symlink to the current day's file.
    pub fn get_current_file(&self) -> PathBuf {
        self.directory.join(CURRENT_FILE_NAME)
    }
}

/// Flushes the queued lines when it is dropped.
pub struct LogGuard {
    worker: Option<WorkerGuard>,
    sink_exit: mpsc::Receiver<()>,
}

impl Drop for LogGuard {
    fn drop(&mut self) {
        // `WorkerGuard` waits for only one second, which can be too short on a busy disk.
        self.worker = None;
        _ = self.sink_exit.recv_timeout(FLUSH_TIMEOUT);
    }
}

/// Installs the agent's global logger and panic hook. Keep the returned guard until the process exits.
pub fn start_file_logging(settings: &LogSettings, stderr_mode: StderrMode) -> Result<LogGuard> {
    let (exit_guard, sink_exit) = mpsc::channel();
    let start_worker = || {
        switch_thread_to_owner(&settings.directory);
        let sink = LogSink::new(open_appender(settings)?, stderr_mode, exit_guard)
            .map_err(|error| build_log_error(&settings.directory, error))?;
        Ok(NonBlockingBuilder::default()
            .lossy(false)
            .buffered_lines_limit(QUEUE_CAPACITY)
            .thread_name("log")
            .finish(sink))
    };
    let (queue, worker) = std::thread::scope(|scope| scope.spawn(start_worker).join())
        .unwrap_or_else(|_| Err(build_log_error(&settings.directory, "its thread did not start")))?;
    set_level(settings.level);
    line::install_subscriber(move |line| _ = queue.clone().write_all(line.as_bytes()));
    std::panic::set_hook(Box::new(|panic| tracing::error!("internal error: {panic}")));
    Ok(LogGuard { worker: Some(worker), sink_exit })
}

/// Logs to standard error only, for commands that run a listener in their own process.
pub fn start_stderr_logging() {
    line::install_subscriber(|line| _ = io::stderr().write_all(line.as_bytes()));
}

/// Like `start_stderr_logging`, but prints the lines above `bar`.
pub fn start_progress_bar_logging(bar: indicatif::ProgressBar) {
    line::install_subscriber(move |line| _ = bar.suspend(|| io::stderr().write_all(line.as_bytes())));
}

fn open_appender(settings: &LogSettings) -> Result<RollingFileAppender> {
    let current_file = settings.get_current_file();
    std::fs::create_dir_all(&settings.directory).map_err(|error| build_log_error(&settings.directory, error))?;
    // The appender would delete a regular file of this name, such as another program's log, to create its symlink.
    if current_file.symlink_metadata().is_ok_and(|file| file.is_file() && file.len() > 0) {
        let backup_file = settings.directory.join(chrono::Local::now().format("earlier-%Y%m%dT%H%M%S.log").to_string());
        std::fs::rename(&current_file, backup_file).map_err(|error| build_log_error(&settings.directory, error))?;
    }
    RollingFileAppender::builder()
        .rotation(Rotation::DAILY)
        .filename_prefix(CURRENT_FILE_NAME)
        .latest_symlink(CURRENT_FILE_NAME)
        .max_log_files(settings.max_files)
        .build(&settings.directory)
        .map_err(|error| build_log_error(&settings.directory, format_root_cause(&error)))
}

fn build_log_error(directory: &Path, cause: impl std::fmt::Display) -> Error {
    Error::new(
        format!("cannot write the log in {}: {cause}", directory.display()),
        "let this user write to that directory, or choose another with `log { dir = ... }`",
    )
}
