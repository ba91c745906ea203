//! The storage backends, and the transfer of state between them.

mod file_identity;
mod local;
mod postgres;
pub mod registry;
pub mod settings;
mod state_directory;
pub mod transfer;

pub use postgres::leave_cluster;
pub use state_directory::create_directory_in_use_error;
