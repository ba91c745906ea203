//! A buffer splits a listener into two pipelines, each with the usual structure:
//!
//! ```text
//! reader:  source -> steps -> mapper -> delivery -> Kafka
//! sender:                      Kafka -> delivery -> target
//! ```
//!
//! The reader keeps the listener's name and state. Each agent runs its own sender, `NAME@kafka` or, on a shared
//! store, `NAME@kafka.AGENT`, whose state namespace contains its dead letters. Its position is stored in Kafka.
//! A target with an `OutputCommitter` has one sender, `NAME@kafka`, which is assigned to an agent like any listener.

mod adapters;
#[cfg(feature = "kafka")]
mod kafka;
#[cfg_attr(not(feature = "kafka"), expect(dead_code, reason = "only a broker converts packets to messages"))]
mod packet;
mod pipelines;
mod removal;
mod role;
mod settings;
mod shutdown;
mod stream;

pub use pipelines::{ListenerBufferConfig, build_namespace_pipeline, build_pipelines};
pub use removal::verify_buffer_changes;
pub use role::PipelineRole;
pub use settings::BufferMode;
pub use shutdown::wait_for_client_shutdown;
