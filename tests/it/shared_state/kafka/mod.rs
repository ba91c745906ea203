//! Tests the Kafka buffer, which is configured in `buffer.kafka`.

pub mod broker;
mod messages;
mod reader;
mod removal;
mod security;
mod sender;
mod stored_state;
mod targets;
