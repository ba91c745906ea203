//! Delivers a listener's rows to its target: ordering, batching, retries, dead letters and commits.
//!
//! Invariant: every row is delivered or durably dead-lettered before a later checkpoint is committed, and no row is
//! sent ahead of an earlier row with the same row key or ordering key.

mod attachment;
mod backoff;
mod batch_limit;
mod commit_buffer;
mod concurrency;
mod dead_letter_limit;
mod dispatch;
mod engine;
mod keyed_queue;
mod metrics;
#[cfg(test)]
mod model;
mod publisher;
mod queue;
mod replay;
mod tracker;
mod versions;
mod window;

pub use attachment::ReplayPort;
pub use backoff::{Backoff, RetryState};
pub use dispatch::{DispatchBudget, DispatchDecision, Dispatcher, Job};
pub use engine::{DeliveryOptions, Engine};
pub use keyed_queue::QueuedRow;
pub use replay::ReplayInput;
