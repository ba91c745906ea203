//! The role of a pipeline relative to its listener's buffer.

use std::sync::Arc;

use super::stream::Stream;
use crate::contracts::TargetConfig;

/// The role of a pipeline relative to the listener's buffer.
#[derive(Clone)]
pub enum PipelineRole {
    Unbuffered,
    /// Like `Unbuffered`, with `buffer = abandon`.
    BufferAbandoned,
    Reader {
        stream: Arc<Stream>,
        /// The real target, to which the senders deliver.
        target: Arc<dyn TargetConfig>,
    },
    Sender(Arc<Stream>),
}
