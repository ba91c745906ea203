//! The contract through which a source reports the start and the end of each run.

use async_trait::async_trait;

use crate::diagnostics::{Error, Result};
use crate::state::{ListenerState, WriteBatch};

/// Keeps a history of a listener's runs. A run is the import of one file, or one export.
#[async_trait]
pub trait RunObserver: Send + Sync {
    /// Begins a run, or resumes the run `id`. Ids must increase, and any earlier run with the same `origin` must be
    /// committed. `initial_row_count` rows of `origin` belong to earlier runs.
    async fn begin_run(
        &self,
        state: &ListenerState,
        id: u64,
        origin: &str,
        initial_row_count: u64,
    ) -> Result<Box<dyn OpenRun>>;

    /// Adds the runs whose ends are committed to the history. Idempotent.
    async fn summarize_runs(&self, state: &ListenerState) -> Result<()>;
}

/// A run that has begun and not yet ended.
pub trait OpenRun: Send {
    /// Adds the end of the run to `writes`, which must belong to the checkpoint after the last row.
    fn end_run(self: Box<Self>, row_count: u64, file_error: Option<Error>, writes: &mut WriteBatch);
}
