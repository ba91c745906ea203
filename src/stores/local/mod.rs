//! The local store: a sled database in `stateDir`, which one process at a time has open.
//!
//! Invariant: no write starts without the disk space to finish it.

mod compaction;
mod database;
mod local_state;
mod preallocation;
mod sled_handle;
mod store;
mod usage;
pub mod version;

pub use store::LocalStore;
pub use version::Version;
