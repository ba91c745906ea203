//! Tests the PostgreSQL state store, clusters of agents that share it, and the Kafka buffer.

mod agent_requests;
mod chaos;
pub mod cluster;
mod commands;
mod failover;
#[cfg(feature = "kafka")]
pub mod kafka;
mod state_move;
mod stores;
