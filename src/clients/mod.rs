//! Protocol clients that several sources, steps, targets or stores share.

pub mod database;
pub mod directory;
pub mod http;
pub mod unomi;
