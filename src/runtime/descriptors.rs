//! The file descriptor budget. Sockets take at most three quarters of the limit, so the state, the log and the sources
//! can always open files.
//!
//! | Use | Share of the limit |
//! |---|---|
//! | Each HTTP pool's own requests, idle connections and connection attempts | 1/8 each, divided among the pools |
//! | Further requests of any pool | 1/4 |
//! | The admin server's connections | 1/8 |

use std::sync::LazyLock;

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

/// The number of descriptors that an agent has open without any connection.
const BASE_DESCRIPTOR_COUNT: u64 = 32;
const MAX_LIMIT: u64 = 1 << 20;

/// One eighth of the descriptors that are available for connections and files.
static BUDGET_UNIT: LazyLock<usize> = LazyLock::new(|| {
    let limit = getrlimit(Resource::Nofile).current.unwrap_or(MAX_LIMIT).min(MAX_LIMIT);
    (limit.saturating_sub(BASE_DESCRIPTOR_COUNT) / 8).max(1) as usize
});

/// The usual soft limit of 1,024 exists for programs that call `select`, which rowcast does not.
pub fn raise_soft_limit() {
    let limit = getrlimit(Resource::Nofile);
    _ = setrlimit(Resource::Nofile, Rlimit { current: limit.maximum, ..limit });
}

/// Returns the descriptors for each of the three uses of HTTP pools, to be divided among all pools.
pub fn get_pool_budget() -> usize {
    *BUDGET_UNIT
}

/// Returns the descriptors for requests that exceed their pool's own budget.
pub fn get_shared_request_budget() -> usize {
    2 * *BUDGET_UNIT
}

/// Returns the maximum number of connections to the admin server.
pub fn get_admin_budget() -> usize {
    *BUDGET_UNIT
}
