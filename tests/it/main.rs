//! Integration tests that run the rowcast executable against real servers, which `scripts/test.sh` starts.

mod admin;
mod architecture;
mod config;
mod conformance;
mod delivery;
mod descriptors;
mod documentation;
#[cfg(feature = "failpoints")]
mod failpoints;
mod file_target;
mod files;
mod formats;
mod http;
mod init;
mod logging;
mod orion;
mod page;
mod reload;
mod router;
mod schedule;
mod scripts;
mod service;
mod shared_state;
mod soak;
mod sql;
mod state_directory;
mod status;
mod steps;
mod stored_state;
mod support;
mod unomi;
