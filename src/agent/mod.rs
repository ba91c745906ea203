//! Supervises the listeners of one process. Each runs in its own task, so the failure of one never stops another.

mod config;
mod failover;
pub mod listener_parser;
mod listener_removal;
mod page_address;
mod registry;
mod remote_replay;
mod replay;
mod status;
mod supervisor;

pub use config::AgentConfig;
pub use listener_parser::{find_file_conflict, parse_listener};
pub use listener_removal::delete_listener_state;
pub use page_address::PageAddress;
pub use registry::ReloadSummary;
pub use remote_replay::{forward_replay, serve_replay_requests};
pub use replay::ReplayHandle;
pub use supervisor::{ListenerLock, Supervisor};
