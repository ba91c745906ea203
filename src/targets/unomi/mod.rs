//! The `unomi` target: each row creates, updates or deletes the Apache Unomi profile that has its merging value.

mod import;
mod mapper;
mod resolver;
mod types;

pub use import::parse;
