//! Copies log lines to standard error on a separate thread, so that an unread pipe cannot block the log file.

use std::io::{self, Write};
use std::sync::mpsc::{self, SyncSender};
use std::time::Duration;

const QUEUE_CAPACITY: usize = 4096;
const FLUSH_TIMEOUT: Duration = Duration::from_secs(2);

/// A non-blocking writer. Dropping it waits up to `FLUSH_TIMEOUT` for the queued lines.
pub struct StderrWriter {
    queue: Option<SyncSender<String>>,
    /// Disconnects when the thread has written its last line.
    thread_exit: mpsc::Receiver<()>,
    dropped_line_count: u64,
}

impl StderrWriter {
    /// The thread exits when the returned writer is dropped.
    pub fn spawn_thread() -> io::Result<Self> {
        let (queue, lines) = mpsc::sync_channel::<String>(QUEUE_CAPACITY);
        let (exit_guard, thread_exit) = mpsc::channel();
        std::thread::Builder::new().name("stderr".into()).spawn(move || {
            lines.iter().for_each(|line| _ = io::stderr().write_all(line.as_bytes()));
            drop(exit_guard);
        })?;
        Ok(Self { queue: Some(queue), thread_exit, dropped_line_count: 0 })
    }

    /// Never blocks. Lines that do not fit the queue are counted, and the count precedes the next line that fits.
    pub fn write_line(&mut self, line: String) {
        let text = match self.dropped_line_count {
            0 => line,
            count => format!("standard error was not being read: {count} lines are only in the log file\n{line}"),
        };
        let is_queued = self.queue.as_ref().is_some_and(|queue| queue.try_send(text).is_ok());
        self.dropped_line_count = if is_queued { 0 } else { self.dropped_line_count + 1 };
    }
}

impl Drop for StderrWriter {
    fn drop(&mut self) {
        self.queue = None;
        _ = self.thread_exit.recv_timeout(FLUSH_TIMEOUT);
    }
}
