//! Implements `Source` for a query that is read whole at each poll.

use std::sync::Arc;
use std::time::Instant;

use async_trait::async_trait;
use chrono::Utc;

use super::last_schedule::{self, LastSchedule};
use super::progress::Progress;
use super::reader::Reader;
use super::runs::RunState;
use crate::contracts::{Checkpoint, Context, RunEnd, Source, SourceSender, TransformChain};
use crate::diagnostics::Result;
use crate::sources::sql::offset_metadata::{
    OFFSET_METADATA_KEY, create_position_mismatch_error, format_ignored_start_message,
};
use crate::sources::sql::seen_set::SeenSet;
use crate::sources::sql::settings::{Mode, Settings};
use crate::sources::sql::slider_value::Span;
use crate::state::{ACKNOWLEDGED_PREFIX, KeyRange, WriteBatch};

/// Sends the query's result to `output`, with `start` as the value of any `{lastSchedule}`.
pub async fn preview_rows(settings: &Settings, chain: &TransformChain, output: &SourceSender) -> Result<()> {
    let mut bound = None;
    if settings.start.is_some() {
        let mut runs = RunState::from_settings(settings).await?;
        runs.adopt_bound_type(settings, chain).await?;
        bound = runs.current_bound;
    }
    let temp_directory = std::env::temp_dir();
    let reader = Reader::new(settings, chain, 0, &temp_directory).await?;
    let page = reader.fetch_result(bound).await?;
    for chunk in page.into_all_chunks() {
        output.send_rows(chunk?.batch).await?;
    }
    Ok(())
}

/// The source of a listener without a `sliderColumn`.
pub struct FullQuerySource {
    settings: Arc<Settings>,
    context: Context,
    progress: Progress,
    last_schedule: Option<LastSchedule>,
}

impl FullQuerySource {
    /// Loads the stored position, or stores the initial one. Fails if a `lastSchedule` listener has the position of a
    /// slider column or of another database.
    pub async fn open_source(settings: Arc<Settings>, context: Context) -> Result<Self> {
        let listener = context.state.get_listener_name();
        let database = settings.database.dialect.get_database_address();
        let is_last_schedule = matches!(settings.mode, Mode::LastSchedule);
        let reject_position = |stored_source: &str| Err(create_position_mismatch_error(stored_source, listener));
        let (runs, is_first) = match RunState::load_from_state(&context).await? {
            _ if is_last_schedule && context.state.get(OFFSET_METADATA_KEY).await?.is_some() => {
                return reject_position("a slider column");
            }
            Some(runs) if is_last_schedule && runs.database != database => return reject_position(&runs.database),
            Some(runs) if runs.current_bound.is_some() == is_last_schedule => (runs, false),
            other => (
                RunState {
                    run_count: other.map_or(0, |runs| runs.run_count),
                    ..RunState::from_settings(&settings).await?
                },
                true,
            ),
        };
        if runs.start != settings.start && settings.start.is_some() {
            context.monitor.log_info(format_ignored_start_message(listener));
        }
        let seen_set = SeenSet::load_from_state(&context.state).await?;
        let commit_tracker = Arc::default();
        let mut progress =
            Progress { settings: settings.clone(), runs, seen_set, commit_tracker, has_sent_rows: false };
        if is_first {
            // The first bound is stored before the query runs, since that can fail.
            progress.start_run(Vec::new())?;
            context.state.commit_writes(progress.create_checkpoint().writes).await?;
        }
        progress.runs.adopt_bound_type(&settings, &context.chain).await?;
        if is_first && is_last_schedule {
            last_schedule::widen_first_run(&settings, &context, &mut progress).await?;
            context.state.commit_writes(progress.create_checkpoint().writes).await?;
        }
        let last_schedule =
            if is_last_schedule { Some(LastSchedule::load_from_state(&settings, &context).await?) } else { None };
        Ok(Self { settings, context, progress, last_schedule })
    }

    async fn send_snapshot(&mut self, output: &SourceSender) -> Result<()> {
        let Self { settings, context, progress, .. } = self;
        let mut run_number = progress.runs.run_count;
        // Continuing an interrupted run would put the rows of two snapshots in one file.
        if context.has_atomic_runs {
            let mut writes = WriteBatch::default();
            writes.delete_range(KeyRange::from_prefix(ACKNOWLEDGED_PREFIX));
            output.send_checkpoint(Checkpoint::new(writes).with_run_end(RunEnd::Abandoned)).await?;
            progress.seen_set.replace_entries(&[])?;
            run_number = Utc::now().timestamp_micros().unsigned_abs();
        }
        let reader = Reader::new(settings, &context.chain, run_number, &context.temp_directory).await?;
        let page = reader.fetch_result(None).await?;
        let row_statuses = page.deduplicate_rows(Some(&progress.seen_set), Span::ALL).await?;
        progress.send_rows(page, row_statuses, output).await?;
        progress.start_run(Vec::new())
    }
}

#[async_trait]
impl Source for FullQuerySource {
    async fn poll_rows(&mut self, output: &SourceSender) -> Result<()> {
        let (started_at, previous_runs) = (Instant::now(), self.progress.runs.clone());
        let run_end = if let Some(last_schedule) = &mut self.last_schedule {
            last_schedule.send_new_rows(&self.settings, &self.context, &mut self.progress, output).await?;
            RunEnd::Poll
        } else {
            self.send_snapshot(output).await?;
            RunEnd::Snapshot
        };
        let progress = &mut self.progress;
        let has_sent_rows = std::mem::take(&mut progress.has_sent_rows);
        let has_changed = has_sent_rows || progress.runs != previous_runs;
        output
            .send_checkpoint(
                if has_changed { progress.create_checkpoint() } else { Checkpoint::default() }.with_run_end(run_end),
            )
            .await?;
        if has_sent_rows {
            output
                .send_checkpoint(progress.commit_tracker.create_summary(
                    &self.context.monitor,
                    started_at,
                    String::new(),
                ))
                .await?;
        }
        Ok(())
    }
}
