//! Threads, mutexes, user ids, file descriptors and failpoints of the process.

pub mod descriptors;
pub(crate) mod failpoint;
mod mutex;
mod owner;
pub mod threads;

pub(crate) use failpoint::check_failpoint;
pub use mutex::lock_mutex;
pub use owner::switch_thread_to_owner;
pub use threads::run_blocking;
