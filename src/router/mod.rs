//! The REST API of Apache Unomi's router. A posted configuration is persisted in the store, and runs as a regular
//! listener.
//!
//! ```text
//! http -> service -> catalog (the store) -> job -> the supervisor's listeners
//!                                                  \-> execution_recorder -> history
//! ```
//!
//! Invariant: posted text is never parsed as HOCON. `job` builds the settings tree value by value, and only from the
//! router's fields. `allowlist` restricts the resources that a configuration can access.

mod allowlist;
mod api_errors;
mod authentication;
mod catalog;
mod configuration;
mod download;
mod encryption;
mod execution_recorder;
mod history;
mod http;
mod job;
mod job_kind;
mod passwords;
mod request_body;
mod service;
mod settings;
mod upload;

pub use catalog::{Catalog, encrypt_passwords};
pub use encryption::Keyring;
pub use http::build_routes;
pub use job::list_jobs;
pub use service::ConfigurationService;
pub use settings::RouterSettings;
