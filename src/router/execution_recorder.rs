//! Records the execution history of a posted listener in its state. The counts remain exact after a crash.
//!
//! The start of a run is committed before its first row, and its end in the checkpoint after its last row. Its failures
//! are the dead letters written in between, which are committed with their acknowledgements. `summarize_runs` copies
//! them, since dead letters may be deleted later.
//!
//! | Key | Value |
//! |---|---|
//! | `history/run/ID` | A `Run`, until it is summarized. |
//! | `history/executions` | The newest `Execution`s. |

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use async_trait::async_trait;
use chrono::Utc;
use serde::{Deserialize, Serialize};

use super::catalog;
use super::configuration::Configuration;
use super::history::{self, Execution};
use crate::contracts::{OpenRun, RunObserver};
use crate::diagnostics::{Error, Result};
use crate::state::{DeadLetterMetadata, KeyRange, ListenerState, WriteBatch, decode_json, read_dead_letter_page};

/// The common prefix of all keys that this module writes.
pub const HISTORY_PREFIX: &str = "history/";
const RUN_PREFIX: &str = "history/run/";
const EXECUTIONS_KEY: &str = "history/executions";

/// Records the runs of one listener, for one version of its configuration.
pub struct ExecutionRecorder {
    configuration: Arc<Configuration>,
    /// False once the state is known to contain no run, so that an idle poll performs no read.
    has_runs: AtomicBool,
}

/// The import of one file, or one export.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Run {
    id: u64,
    /// In milliseconds since the Unix epoch.
    #[serde(rename = "date")]
    started_at: i64,
    /// The `origin` of this run's dead letters.
    origin: String,
    /// The number of rows that an earlier run read from the same file.
    #[serde(rename = "rowsBefore")]
    initial_row_count: u64,
    #[serde(rename = "firstLetter")]
    first_dead_letter_number: u64,
    #[serde(rename = "end")]
    result: Option<RunResult>,
}

#[derive(Serialize, Deserialize)]
struct RunResult {
    #[serde(rename = "rows")]
    row_count: u64,
    #[serde(rename = "refusal")]
    file_error: Option<Error>,
}

impl Run {
    fn get_key(id: u64) -> String {
        format!("{RUN_PREFIX}{id:016x}")
    }

    async fn build_execution(
        &self,
        end: &RunResult,
        state: &ListenerState,
        configuration: &Configuration,
    ) -> Result<Execution> {
        let mut execution =
            Execution::new(self.id, self.started_at, end.row_count.saturating_sub(self.initial_row_count));
        let mut next_number = self.first_dead_letter_number;
        while let page @ [.., last_entry] = &read_dead_letter_page(state, next_number, 256).await?[..] {
            next_number = last_entry.number + 1;
            let run_dead_letters = page
                .iter()
                .map(|stored_entry| &stored_entry.dead_letter)
                .filter(|dead_letter| dead_letter.origin == self.origin);
            run_dead_letters.for_each(|dead_letter| execution.record_failed_row(dead_letter, configuration));
        }
        Ok(execution.finalize_counts(end.file_error.as_ref()))
    }
}

impl OpenRun for Run {
    fn end_run(self: Box<Self>, row_count: u64, file_error: Option<Error>, writes: &mut WriteBatch) {
        writes.put_json(Self::get_key(self.id), &Self { result: Some(RunResult { row_count, file_error }), ..*self });
    }
}

impl ExecutionRecorder {
    /// Performs no I/O. Stored runs are loaded by the first `summarize_runs`.
    pub(super) fn new(configuration: Arc<Configuration>) -> Arc<Self> {
        Arc::new(Self { configuration, has_runs: AtomicBool::new(true) })
    }
}

#[async_trait]
impl RunObserver for ExecutionRecorder {
    async fn begin_run(
        &self,
        state: &ListenerState,
        id: u64,
        origin: &str,
        initial_row_count: u64,
    ) -> Result<Box<dyn OpenRun>> {
        // A client may save a mapping through another agent, and upload a file for it before this agent loads the
        // change.
        let configuration = &*self.configuration;
        if catalog::find_configuration(state, configuration.kind, &configuration.id)
            .await?
            .map(|stored_entry| stored_entry.to_json())
            != Some(configuration.to_json())
        {
            return Err(Error::new_transient(
                "the configuration has just changed",
                "the listener restarts automatically",
            ));
        }
        self.summarize_runs(state).await?;
        self.has_runs.store(true, Ordering::Relaxed);
        if let Some(run) = state.get_json::<Run>(Run::get_key(id)).await? {
            return Ok(Box::new(run));
        }
        let started_at = Utc::now().timestamp_millis();
        let first_dead_letter_number = DeadLetterMetadata::load_metadata(state).await?.next_number;
        let run = Run {
            id,
            started_at,
            origin: origin.to_owned(),
            initial_row_count,
            first_dead_letter_number,
            result: None,
        };
        let mut writes = WriteBatch::default();
        writes.put_json(Run::get_key(id), &run);
        state.commit_writes(writes).await?;
        Ok(Box::new(run))
    }

    async fn summarize_runs(&self, state: &ListenerState) -> Result<()> {
        if !self.has_runs.load(Ordering::Relaxed) {
            return Ok(());
        }
        let runs = load_runs(state).await?;
        // Runs end in order, so an earlier run without an end was abandoned, for example because its file was deleted.
        let finished_count = runs.iter().rposition(|run| run.result.is_some()).map_or(0, |last_index| last_index + 1);
        if finished_count > 0 {
            let mut writes = WriteBatch::default();
            writes.put_json(EXECUTIONS_KEY, &load_executions(&runs, state, &self.configuration).await?);
            runs[..finished_count].iter().for_each(|run| writes.delete_key(Run::get_key(run.id)));
            state.commit_writes(writes).await?;
        }
        self.has_runs.store(finished_count < runs.len(), Ordering::Relaxed);
        Ok(())
    }
}

/// Returns the stored runs in order of start time.
async fn load_runs(state: &ListenerState) -> Result<Vec<Run>> {
    let mut runs: Vec<Run> = Vec::new();
    state
        .visit_entries(KeyRange::from_prefix(RUN_PREFIX), |key, value| {
            decode_json(key, value).map(|run| runs.push(run))
        })
        .await?;
    runs.sort_by_key(|run| (run.started_at, run.id));
    Ok(runs)
}

/// `runs` must be loaded before this call, so that a run summarized concurrently is read twice instead of missed.
async fn load_executions(runs: &[Run], state: &ListenerState, configuration: &Configuration) -> Result<Vec<Execution>> {
    let mut executions: Vec<Execution> = state.get_json(EXECUTIONS_KEY).await?.unwrap_or_default();
    for (run, end) in
        runs.iter().rev().filter_map(|run| Some((run, run.result.as_ref()?))).take(history::MAX_EXECUTION_COUNT)
    {
        if !executions.iter().any(|execution| (execution.started_at, execution.run_id) == (run.started_at, run.id)) {
            executions.push(run.build_execution(end, state, configuration).await?);
        }
    }
    Ok(history::retain_newest(executions))
}

/// Returns a listener's newest executions, and whether a run is in progress. Performs no write.
pub async fn load_history(state: &ListenerState, configuration: &Configuration) -> Result<(Vec<Execution>, bool)> {
    let runs = load_runs(state).await?;
    Ok((load_executions(&runs, state, configuration).await?, runs.last().is_some_and(|run| run.result.is_none())))
}
