//! Crash tests. Each kills the process at every occurrence of its failpoints, restarts it, and asserts the end state.

mod commands;
mod coverage;
mod delivery;
mod file_source;
mod file_target;
#[cfg(feature = "kafka")]
mod kafka;
mod router;
mod stores;
mod sweep;
