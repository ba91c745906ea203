//! The contract of a step.
//!
//! Invariant: a step forwards items in order, so a checkpoint follows every row that derives from the rows before it.
//! It drops no row: it sets an `ExclusionReason`, and delivery dead-letters or counts the row.

use std::sync::Arc;

use async_trait::async_trait;
use tokio::sync::mpsc::{Receiver, Sender};

use super::layout::{self, ColumnAccess, Layout};
use super::source_sender::Item;
use crate::diagnostics::{Monitor, Report, Result};
use crate::row::{Batch, Schema};

/// What a step does to rows.
#[async_trait]
pub trait StepAction: Send + Sync {
    /// Returns a short description without secrets.
    fn get_description(&self) -> String;

    /// Returns the columns that the action reads, writes or renames, in execution order.
    fn list_column_accesses(&self) -> Vec<ColumnAccess>;

    /// True if the action replaces each row with child rows.
    fn is_split(&self) -> bool {
        false
    }

    /// Tests the action's external dependencies, such as a directory or a server.
    async fn check_dependencies(&self, _report: &mut Report) -> Result<()> {
        Ok(())
    }

    /// Forwards every item of `stage.input` in order, until one of the channels closes.
    async fn run_stage(self: Arc<Self>, stage: Stage) -> Result<()>;
}

/// The channels and the context of one running step.
pub struct Stage {
    pub binder: StepBinder,
    pub input: Receiver<Item>,
    /// A send fails only if the listener is stopping, which is not an error of the stage.
    pub output: Sender<Item>,
    /// Without a monitor to report errors to, a stage fails at an error that it would otherwise retry.
    pub monitor: Option<Arc<Monitor>>,
}

/// A step's `when` condition on the file name.
pub trait FileCondition: Send + Sync {
    /// Returns the condition as it is written in the configuration.
    fn get_source_text(&self) -> &str;

    /// An error is the cause of the failed evaluation.
    fn matches_file(&self, file_name: &str) -> Result<bool, String>;
}

/// One validated entry of a listener's `steps`.
pub struct Step {
    pub action: Arc<dyn StepAction>,
    /// Rows of files that do not match pass through the step unchanged.
    condition: Option<Box<dyn FileCondition>>,
    pub column_accesses: Vec<ColumnAccess>,
    /// The number of split steps before this one. Rows produced by a later split resume after that split.
    pub preceding_split_count: usize,
}

impl Step {
    /// `preceding_split_count` is the number of split steps before this one in the chain.
    pub fn new(
        action: Arc<dyn StepAction>,
        condition: Option<Box<dyn FileCondition>>,
        preceding_split_count: usize,
    ) -> Self {
        Self { column_accesses: action.list_column_accesses(), action, condition, preceding_split_count }
    }

    /// Returns a short description without secrets.
    pub fn get_description(&self) -> String {
        let action = self.action.get_description();
        self.condition
            .as_ref()
            .map_or(action.clone(), |condition| format!("{action}, when {}", condition.get_source_text()))
    }

    /// True if the step has a `when` condition.
    pub fn is_conditional(&self) -> bool {
        self.condition.is_some()
    }

    /// Evaluates `when` for `file_name`. An error is the dead letter reason for the file's rows.
    pub fn is_applicable(&self, file_name: &str) -> Result<bool, String> {
        let result = self.condition.as_ref().map_or(Ok(true), |condition| condition.matches_file(file_name));
        result.map_err(|cause| format!("`when` failed for {file_name}: {cause}"))
    }

    /// Resolves the step's columns in `input_schema`. An error names the step.
    pub fn build_layout(&self, input_schema: &Schema) -> Result<Layout> {
        Layout::new(&self.column_accesses, input_schema)
            .map_err(|error| error.with_location(format_args!("step `{}`", self.get_description())))
    }
}

/// Selects the batches to which a step applies, and caches the step's layout for their schema.
pub struct StepBinder {
    step: Arc<Step>,
    split_count: usize,
    cached_layout: Option<(Arc<Schema>, Arc<Layout>)>,
}

impl StepBinder {
    /// `split_count` is the number of split steps in the chain.
    pub fn new(step: Arc<Step>, split_count: usize) -> Self {
        Self { step, split_count, cached_layout: None }
    }

    /// Returns the 1-based number of the step among the chain's splits, if it is a split.
    pub fn get_split_number(&self) -> usize {
        self.step.preceding_split_count + 1
    }

    /// Returns `None` if `batch` bypasses the step. Rows that the step cannot process are then marked as failed.
    pub fn bind_batch(&mut self, batch: &mut Batch) -> Option<Arc<Layout>> {
        if self.step.preceding_split_count < batch.lineage.split_number.min(self.split_count)
            || is_fully_excluded(batch)
        {
            return None;
        }
        self.get_layout(batch).inspect_err(|reason| layout::mark_rows_failed(batch, reason)).ok()?
    }

    fn get_layout(&mut self, batch: &Batch) -> Result<Option<Arc<Layout>>, String> {
        if !self.step.is_applicable(&batch.origin.name)? {
            return Ok(None);
        }
        if self.cached_layout.as_ref().is_none_or(|(schema, _)| *schema != batch.schema) {
            let layout = self.step.build_layout(&batch.schema).map_err(|error| error.to_string())?;
            self.cached_layout = Some((batch.schema.clone(), Arc::new(layout)));
        }
        Ok(self.cached_layout.as_ref().map(|(_, layout)| layout.clone()))
    }
}

/// True if no row of `batch` remains to be mapped.
pub fn is_fully_excluded(batch: &Batch) -> bool {
    batch.iter_rows().all(|row| row.get_exclusion_reason().is_some())
}
