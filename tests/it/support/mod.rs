//! Fixtures, mock servers and assertions that the integration tests share.

pub mod api;
pub mod browser;
pub mod database;
pub mod dedicated_server;
pub mod environment;
pub mod fixture;
pub mod ftp_login;
pub mod http;
pub mod orion;
pub mod pgbouncer;
pub mod postgres_server;
pub mod rows;
pub mod tcp_proxy;
pub mod tds;
pub mod tls;
pub mod tmpfs;
pub mod unomi;

use std::time::{Duration, Instant};

/// Long enough for a heavily loaded host. Only a failing test waits for the full timeout.
pub const WAIT_TIMEOUT: Duration = Duration::from_secs(90);

/// Polls `condition` until it is true, and panics after `WAIT_TIMEOUT`. Use this instead of a fixed sleep.
#[track_caller]
pub fn wait_until(description: &str, mut condition: impl FnMut() -> bool) {
    let deadline = Instant::now() + WAIT_TIMEOUT;
    loop {
        let start_time = Instant::now();
        if condition() {
            return;
        }
        assert!(Instant::now() < deadline, "timed out waiting until {description}");
        // An expensive condition, such as one that runs `rowcast status`, must not starve the agent of CPU time.
        std::thread::sleep((3 * start_time.elapsed()).clamp(Duration::from_millis(10), Duration::from_millis(200)));
    }
}

/// Returns an unused loopback port. Another process can bind it before the caller does.
pub fn find_free_port() -> u16 {
    std::net::TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port()
}

/// Returns the number in the environment variable `name`, or `default` if it is not set.
pub fn read_setting(name: &str, default: usize) -> usize {
    std::env::var(name).map_or(default, |value| value.parse().unwrap())
}

/// Returns the number of random inputs for a fuzz test: `default` multiplied by `ROWCAST_FUZZ_ROUNDS`.
pub fn get_seed_count(default: usize) -> u64 {
    (default * read_setting("ROWCAST_FUZZ_ROUNDS", 1)) as u64
}
