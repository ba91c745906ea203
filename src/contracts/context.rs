//! The state and the runtime handles that a pipeline gives to its source and its target.

use std::path::Path;
use std::sync::Arc;

use super::run_observer::RunObserver;
use super::transform_chain::TransformChain;
use crate::diagnostics::Monitor;
use crate::state::ListenerState;

/// The listener's resources that are available to a running source or target.
#[derive(Clone)]
pub struct Context {
    /// A source's keys begin with `source/`.
    pub state: ListenerState,
    pub chain: Arc<TransformChain>,
    pub monitor: Arc<Monitor>,
    /// A private directory for temporary files.
    pub temp_directory: std::path::PathBuf,
    /// True if the listener stops after one successful poll.
    pub is_single_run: bool,
    /// True if the target publishes only complete runs, so that an interrupted run can be abandoned.
    pub has_atomic_runs: bool,
    /// Records each file or export, if an execution history is kept.
    pub run_observer: Option<Arc<dyn RunObserver>>,
}

impl Context {
    /// Returns the parent of `temp_directory`.
    pub fn get_state_directory(&self) -> &Path {
        self.temp_directory.parent().unwrap_or(&self.temp_directory)
    }
}
