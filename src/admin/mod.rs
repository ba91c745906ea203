//! The interfaces of a running agent: the control socket for commands, and the HTTP server for users and monitoring.

mod access_control;
mod api;
mod control;
mod metrics;
mod page;
mod server;
mod server_state;
mod settings;
mod throughput;
mod token;

pub use access_control::ApiError;
pub use control::{ControlClient, ControlServer, ProcessOverview};
pub use server::HttpServer;
pub use settings::AdminSettings;
