//! The shared store, which also distributes listeners over its agents. PostgreSQL is the only coordinator: a listener
//! belongs to the session that holds its advisory lock, and each new holder increments an epoch that every commit must
//! match.
//!
//! Invariant: two holders never act concurrently. A holder acts for `LEASE_DURATION` after its last heartbeat, and a
//! process that acquires a lock that was not released cleanly first waits that long. No two clocks are compared.

mod assignment;
mod cluster;
mod connection;
mod lease_manager;
mod membership;
mod messages;
mod migration;
mod pool;
mod reports;
mod session;
mod settings;
mod store;

pub use cluster::PostgresCluster;
pub use lease_manager::leave_cluster;
pub use membership::Membership;
pub use pool::{PostgresPool, Statement, StoreIdentity};
pub use settings::SharedStoreSettings;
pub use store::{DirectoryLock, PostgresStore, build_commit_statement};
