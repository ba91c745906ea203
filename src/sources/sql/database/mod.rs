//! Runs queries on a database through its dialect.

mod clock;
mod liveness;
mod pool;

pub use clock::DatabaseClock;
pub use liveness::report_lock_waits;
pub use pool::Database;
