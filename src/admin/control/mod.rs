//! The Unix socket in `stateDir` through which commands reach the process that has the store open.
//!
//! The client implements `StateStore`, so a command runs the same code with or without an agent.
//! Invariant: only root, the owner of `stateDir` and the server's own user can connect.

mod client;
mod protocol;
mod server;

pub use client::ControlClient;
pub use protocol::ProcessOverview;
pub use server::ControlServer;
