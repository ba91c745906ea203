//! The commands of the binary, and the process setup that they share: configuration, logging, signals and store access.
//!
//! Invariant: messages are printed through `output` or `log`, which redact secrets.

mod access;
mod check;
mod commands;
mod config;
mod dead_letters;
mod demo;
mod exit_status;
mod init;
mod log;
mod manual;
mod offsets;
mod output;
mod preview;
mod progress;
mod receive;
mod reload;
mod router_listeners;
mod run;
mod selection;
mod send;
mod service_user;
mod signals;
mod state;
mod state_guard;
mod status;
mod systemd;

pub use commands::main;
pub use config::{Config, ConfigOutline};
