//! Builds single-threaded runtimes, and runs blocking operations for them.
//!
//! Waking a task across threads costs more than a small request does.

use std::time::Duration;

use tokio::runtime::{Builder, Handle, Runtime};

use crate::diagnostics::{Result, convert_join_error};

/// Builds a current-thread runtime with I/O and timers, and with no limit on blocking threads.
pub fn build_runtime() -> std::io::Result<Runtime> {
    // Idle threads receive tasks round-robin, so with the default of 10 s, regular polls would keep them all alive.
    let mut builder = Builder::new_current_thread();
    builder.enable_all().thread_keep_alive(Duration::from_millis(100));
    // Blocking tasks wait for one another through channels, so any reachable limit can deadlock. Their number is
    // bounded by that of the listeners and their steps.
    builder.max_blocking_threads(u32::MAX as usize).build()
}

/// Starts a runtime on a new thread called `name`, which runs until the process exits. Panics on failure.
pub fn spawn_runtime_thread(name: &str) -> Handle {
    let runtime = build_runtime().expect("the operating system has the resources for a runtime");
    let handle = runtime.handle().clone();
    let run_event_loop = move || runtime.block_on(std::future::pending::<()>());
    std::thread::Builder::new()
        .name(name.into())
        .spawn(run_event_loop)
        .expect("the operating system can create a thread");
    handle
}

/// Runs `operation` on the runtime's blocking thread pool. It continues if the future is dropped.
pub async fn run_blocking<T: Send + 'static>(operation: impl FnOnce() -> Result<T> + Send + 'static) -> Result<T> {
    tokio::task::spawn_blocking(operation).await.map_err(convert_join_error)?
}
