//! The contract of a target whose accepted rows are durable, but not visible until they are published.

use async_trait::async_trait;

use crate::diagnostics::Result;
use crate::state::WriteBatch;

/// Stores a `RunEnd`. It is committed with a run's last checkpoint, and deleted when the run's last rows are published.
pub const RUN_END_KEY: &str = "target/runEnded";

/// The unit in which rows become visible.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PublishMode {
    /// The accepted rows are appended to the published output.
    Rows,
    /// The rows of a run are published atomically, and only if `RUN_END_KEY` is stored.
    Run,
}

/// The second phase of a two-phase write: makes accepted rows visible.
#[async_trait]
pub trait OutputCommitter: Send + Sync {
    /// Returns the mode that the target's settings select.
    fn get_publish_mode(&self) -> PublishMode;

    /// True while accepted rows are not yet published.
    fn has_unpublished_rows(&self) -> bool;

    /// Returns the writes that record the location of the accepted rows. They are committed atomically with the
    /// acknowledgements, so any other output that remains after a crash belongs to rows that will be sent again.
    fn get_progress_writes(&self) -> WriteBatch;

    /// Publishes each committed row exactly once, even if interrupted and repeated. No request runs concurrently.
    async fn publish_output(&self, mode: PublishMode) -> Result<()>;
}
