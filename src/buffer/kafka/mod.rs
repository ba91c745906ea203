//! The Kafka implementation of the buffer, based on librdkafka.
//!
//! A message's value is the row's body, and its key is the hash of the ordering key, in hex. Its headers are
//! `rowcast` (the listener), `rowcast-id` (32 hex digits), `rowcast-place` and, if the target has them,
//! `rowcast-route` and `rowcast-secret`. A row with a row key has `rowcast-version`: the key and the version id, as 32
//! hex digits. A message with `rowcast-ends` is not a row but a run end marker.

mod assignment;
mod backlog;
mod broker;
mod client;
mod commits;
mod consumer;
mod decoder;
mod headers;
mod offset_tracker;
mod partition_source;
mod producer;
mod run_markers;

pub use broker::{Kafka, create_broker};
