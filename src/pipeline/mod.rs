//! Runs one listener: its schedule, source, steps and delivery engine, its replays, and manual changes to its position.
//!
//! Invariant: it uses sources, steps, targets, stores and buffers only through their contracts.

mod config;
mod dead_letter_reader;
mod listener;
pub mod offsets;
mod pause;
mod registration;
mod replay;
mod runner;
mod schedule;
mod source_reader;
mod stages;
mod stall;

pub use config::{BufferRole, ListenerConfig, ListenerOutline, SenderSettings};
pub use listener::{Listener, PipelineSettings, RunMode};
pub use replay::{Replay, ReplayReport};
pub use schedule::Schedule;
pub use stages::Stages;
