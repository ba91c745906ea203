//! The modules of rowcast, exposed as a library only for tests and fuzzers. The public interface is the binary.
//!
//! ```text
//! source -> steps -> mapper -> delivery -> target
//!    ^                            |
//!    +-------- store <------------+
//! ```

mod admin;
mod agent;
mod buffer;
pub mod cli;
pub mod clients;
pub mod codecs;
mod config;
pub mod contracts;
mod delivery;
pub mod diagnostics;
mod mapping;
mod pipeline;
mod router;
pub mod row;
pub mod runtime;
mod sources;
pub mod state;
mod steps;
pub mod stores;
mod targets;
