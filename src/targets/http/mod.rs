//! The `http` target, which reaches any API through templates for the URL, the headers and the body, and the `events`
//! target, which has a fixed body.

mod config;
mod delete_log;
mod endpoint;
mod event_mapper;
mod events;
mod expression;
mod items;
mod offload;
mod policy;
mod request_mapper;
mod sender;
mod target_config;

pub use config::parse;
pub use events::{create_placeholder, parse as parse_events};
