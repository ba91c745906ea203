//! The poll loop of a listener with a slider column.
//!
//! Invariant: each batch is followed by a checkpoint with the low watermark and the batch's identities, so the stored
//! state never covers a row that was not emitted.

use std::sync::Arc;
use std::time::Instant;

use async_trait::async_trait;

use super::catalog::ValueGenerator;
use super::commits::CommitTracker;
use super::deduplication::SEEN;
use super::offset::{load_offset, resolve_offset};
use super::offset_metadata::{OFFSET_METADATA_KEY, OffsetMetadata, POSITION_KEY};
use super::overlap::Overlap;
use super::page::PageChunk;
use super::page_size::PageSize;
use super::pager::{PageCursor, Pager};
use super::poll_diagnostics::{PollDiagnostics, PollStatistics};
use super::rewind::{ClockMonitor, Hold, IdMonitor};
use super::seen_set::SeenSet;
use super::settings::Settings;
use super::slider::{ClockReading, Position, ReadRequest, Slider};
use super::slider_value::{MAX_BOUND, MIN_BOUND, SliderValue, Span};
use super::timing::{Millis, get_monotonic_time};
use crate::contracts::{Context, Source, SourceSender};
use crate::diagnostics::{Error, ErrorCode, Result};
use crate::row::RowId;
use crate::state::WriteBatch;

/// The interval at which a long poll rereads the database's clock.
const CLOCK_READ_INTERVAL: Millis = 1000;

/// The source of a listener with a `sliderColumn`.
pub struct SliderSource {
    context: Context,
    pager: Arc<Pager>,
    /// True if the query's columns may differ from the pager's metadata.
    is_metadata_stale: bool,
    offset_metadata: OffsetMetadata,
    slider: Slider,
    seen_set: SeenSet,
    page_size: PageSize,
    /// The position in the last checkpoint, once there is one.
    checkpointed_position: Option<Position>,
    /// True until a poll has read every row at or above the low watermark.
    is_resuming: bool,
    overlap: Overlap,
    commit_tracker: Arc<CommitTracker>,
    diagnostics: PollDiagnostics,
    id_monitor: IdMonitor,
    /// True until this poll has verified the ids after a read of the newest rows.
    should_check_ids: bool,
    clock_monitor: ClockMonitor,
    hold: Option<Hold>,
}

#[async_trait]
impl Source for SliderSource {
    async fn poll_rows(&mut self, output: &SourceSender) -> Result<()> {
        let (started_at, mut statistics) = (Instant::now(), PollStatistics::default());
        let mut result = self.run_poll(output, &mut statistics).await;
        // A permanent error can also be caused by a schema change, such as a dropped column.
        let requires_new_metadata = |error: &Error| !error.is_transient || error.code == Some(ErrorCode::SchemaChanged);
        if result.as_ref().is_err_and(requires_new_metadata) && !std::mem::replace(&mut self.is_metadata_stale, true) {
            result = self.run_poll(output, &mut statistics).await;
        }
        self.diagnostics.clear_backlog();
        if statistics.new_row_count > 0 {
            let suffix = format!(", up to {}", self.pager.format_position(self.slider.position.high_watermark));
            output
                .send_checkpoint(self.commit_tracker.create_summary(&self.context.monitor, started_at, suffix))
                .await?;
        }
        self.diagnostics.report_poll(&self.pager, &self.slider, &statistics, result?).await
    }
}

impl SliderSource {
    /// Loads the stored position, or stores the initial one. Fails if the stored position is for another slider.
    pub async fn open_source(settings: Arc<Settings>, context: Context) -> Result<Self> {
        let (pager, stored_offset) = load_offset(settings, &context).await?;
        let is_first = stored_offset.is_none();
        let (offset_metadata, position) = resolve_offset(&pager, stored_offset, &context).await?;
        let should_wait_for_readers = pager.get_generator() != Some(ValueGenerator::Sequence);
        let seen_set = SeenSet::load_from_state(&context.state).await?;
        let max_read_id = Some(position.high_watermark)
            .filter(|max_value| seen_set.estimate_count(Span::from_lower_bound(*max_value)) > 0);
        let mut source = Self {
            checkpointed_position: (!is_first).then(|| position.clone()),
            slider: Slider::new(position, pager.get_lookback().await?, should_wait_for_readers, get_monotonic_time()),
            seen_set,
            pager: Arc::new(pager),
            is_metadata_stale: false,
            offset_metadata,
            page_size: PageSize::default(),
            is_resuming: true,
            overlap: Overlap::default(),
            commit_tracker: Arc::default(),
            id_monitor: IdMonitor::load_fingerprint(&context.state, max_read_id).await?,
            should_check_ids: true,
            clock_monitor: ClockMonitor::default(),
            hold: Hold::load_from_state(&context.state).await?,
            diagnostics: PollDiagnostics::new(&context),
            context,
        };
        source.store_identity_columns().await?;
        Ok(source)
    }

    async fn store_identity_columns(&mut self) -> Result<()> {
        if self.pager.identity_columns == self.offset_metadata.identity_columns {
            return Ok(());
        }
        let mut offset_metadata = self.offset_metadata.clone();
        let mut writes = WriteBatch::default();
        offset_metadata.identity_columns = self.pager.identity_columns.clone();
        writes.put_json(OFFSET_METADATA_KEY, &offset_metadata);
        self.context.state.commit_writes(writes).await?;
        if !offset_metadata.identity_columns.is_extension_of(&self.offset_metadata.identity_columns) {
            self.context.monitor.log_warning(format_args!(
                "the columns that identify rows have changed, so the rows from {} onward are resent",
                self.pager.format_position(self.slider.position.low_watermark)
            ));
        }
        self.offset_metadata = offset_metadata;
        Ok(())
    }

    async fn rebuild_pager(&mut self) -> Result<()> {
        let pager =
            Pager::new(self.pager.settings.clone(), &self.context.chain, Some(&self.offset_metadata.identity_columns))
                .await?;
        self.offset_metadata.verify_compatibility(
            &pager,
            &self.slider.position,
            self.context.state.get_listener_name(),
        )?;
        self.pager = Arc::new(pager);
        self.store_identity_columns().await
    }

    /// Emits the new rows until the poll is complete, and returns the last clock reading.
    async fn run_poll(&mut self, output: &SourceSender, statistics: &mut PollStatistics) -> Result<ClockReading> {
        if self.is_metadata_stale {
            self.rebuild_pager().await?;
        }
        let pager = self.pager.clone();
        pager.refresh_time_formats().await?;
        self.should_check_ids = true;
        let mut clock = self.verify_clock(&pager, output).await?;
        let mut clock_read_at = get_monotonic_time();
        self.slider.begin_poll(self.is_resuming, get_monotonic_time());
        self.slider.lower_tail_cursor(self.overlap.from);
        loop {
            if self.slider.should_probe(get_monotonic_time()) {
                self.slider.set_lookback(pager.get_lookback().await?);
                let (started_at, activity) = pager.probe_activity().await?;
                self.slider.apply_probe(started_at, &activity);
                self.diagnostics.report_probe(&self.slider, &activity);
            }
            if get_monotonic_time() - clock_read_at >= CLOCK_READ_INTERVAL {
                (clock, clock_read_at) = (self.verify_clock(&pager, output).await?, get_monotonic_time());
            }
            let Some(request) = self.slider.plan_next_read(get_monotonic_time()) else { break };
            self.read_page(&pager, request, clock, output, statistics).await?;
        }
        self.overlap.end_poll(self.page_size.get_row_limit(pager.settings.query.limit), pager.value_type);
        (self.is_resuming, self.is_metadata_stale) = (false, false);
        Ok(clock)
    }

    /// Rewinds the position if the table has reused its ids, and returns true if it did.
    async fn rewind_reused_ids(&mut self, pager: &Pager, output: &SourceSender) -> Result<bool> {
        let decision = self.id_monitor.find_rewind_target(pager, &self.slider.position).await?;
        let Some(target) = Hold::apply_decision(&mut self.hold, decision, &self.context, output).await? else {
            return Ok(false);
        };
        self.rewind_position(pager, target, "new rows reuse the ids of deleted ones");
        self.slider.position.generation += 1;
        self.seen_set.remove_span(Span::from_lower_bound(target)).await?;
        Ok(true)
    }

    /// Reads the database's clock, and rewinds the position if the clock was set back.
    async fn verify_clock(&mut self, pager: &Pager, output: &SourceSender) -> Result<ClockReading> {
        let clock = self.clock_monitor.read_clock(&pager.settings, pager.value_type).await?;
        let Position { low_watermark, is_explicit, jump, .. } = self.slider.position;
        let decision = match is_explicit {
            true => Ok(None),
            false => {
                self.clock_monitor.find_rewind_target(low_watermark, jump, pager.value_type, self.slider.get_lookback())
            }
        };
        if let Some(target) = Hold::apply_decision(&mut self.hold, decision, &self.context, output).await? {
            self.rewind_position(pager, target, "the database's clock was set back");
            self.restore_seen_rows(pager, Span { from: clock.now, to: low_watermark }, output).await?;
        }
        self.slider.set_clock(clock);
        Ok(clock)
    }

    fn rewind_position(&mut self, pager: &Pager, target: SliderValue, cause: &str) {
        let old_position = pager.format_position(self.slider.position.high_watermark);
        let new_position = pager.format_position(target);
        self.context
            .monitor
            .log_warning(format_args!("{cause}, so the position is rewound from {old_position} to {new_position}"));
        self.slider.rewind_position(target);
        self.diagnostics.reset_audit();
        (self.is_resuming, self.overlap) = (true, Overlap::default());
    }

    /// Adds the rows of `span` that are dated in the future to the seen set: they were delivered before the rewind.
    async fn restore_seen_rows(&mut self, pager: &Pager, span: Span, output: &SourceSender) -> Result<()> {
        let temp_directory = self.context.temp_directory.clone();
        let mut cursor = PageCursor::new(pager, span, &temp_directory);
        while let Some(page) = cursor.fetch_next_page().await? {
            let clock = pager.read_clock().await?;
            for chunk in page.into_all_chunks() {
                let entries = chunk?.entries;
                self.seen_set
                    .add_entries(&entries[entries.partition_point(|entry| entry.slider_value <= clock.now)..])?;
                self.send_checkpoint(output, true).await?;
            }
        }
        Ok(())
    }

    async fn read_page(
        &mut self,
        pager: &Pager,
        request: ReadRequest,
        clock: ClockReading,
        output: &SourceSender,
        statistics: &mut PollStatistics,
    ) -> Result<()> {
        let temp_directory = self.context.temp_directory.clone();
        let (page, end_bound) = pager.fetch_page(request.span, &mut self.page_size, &temp_directory).await?;
        let row_statuses = page.deduplicate_rows(Some(&self.seen_set), Span { to: end_bound, ..request.span }).await?;
        let has_new_rows = row_statuses.iter().any(|row_status| *row_status != SEEN);
        let is_tail_read = request.span.to == MAX_BOUND;
        if has_new_rows {
            pager.result_metadata.verify_unchanged(&pager.settings).await?;
        }
        // After the read, so that the rows of a table that was refilled just before it are not sent twice.
        if self.should_check_ids && (is_tail_read || has_new_rows) {
            self.should_check_ids = !is_tail_read;
            if self.rewind_reused_ids(pager, output).await? {
                return Ok(());
            }
        }
        // A backfill uses the table's highest value as its first candidate, so later pages are finalized when read.
        if is_tail_read && end_bound < MAX_BOUND && statistics.max_value.is_none() {
            statistics.max_value = pager.query_max_value(clock.now + 1).await?;
            if let Some(max_value) = statistics.max_value {
                self.slider.add_candidate(max_value, get_monotonic_time());
            }
        }
        if row_statuses.is_empty() {
            self.slider.complete_read(request, end_bound, None, get_monotonic_time());
            return self.send_checkpoint(output, false).await;
        }
        for chunk in page.into_chunks(row_statuses) {
            let chunk = chunk?;
            if is_tail_read {
                self.diagnostics.report_backlog(statistics, &chunk.slider_values);
                self.overlap.add_values(
                    &chunk.slider_values
                        [..chunk.slider_values.partition_point(|slider_value| *slider_value <= clock.now)],
                );
            }
            let end_bound = if chunk.is_last { end_bound } else { chunk.slider_values[chunk.slider_values.len() - 1] };
            self.emit_chunk(chunk, request, end_bound, clock, output, statistics).await?;
        }
        Ok(())
    }

    async fn emit_chunk(
        &mut self,
        chunk: PageChunk,
        request: ReadRequest,
        end_bound: SliderValue,
        clock: ClockReading,
        output: &SourceSender,
        statistics: &mut PollStatistics,
    ) -> Result<()> {
        let PageChunk { mut batch, entries, slider_values, .. } = chunk;
        if batch.is_empty() {
            // All SQL listeners share this thread, and skipping rows has no other await point.
            tokio::task::yield_now().await;
        } else {
            batch.offset_ids(RowId::from(self.slider.position.generation) << 64);
            output.send_rows(batch).await?;
            statistics.add_entries(&entries);
        }
        self.slider.complete_read(
            request,
            end_bound,
            slider_values.into_iter().rfind(|slider_value| *slider_value <= clock.now),
            get_monotonic_time(),
        );
        let unfinalized_entries =
            &entries[entries.partition_point(|entry| entry.slider_value < self.slider.position.low_watermark)..];
        self.seen_set.add_entries(unfinalized_entries)?;
        self.send_checkpoint(output, !entries.is_empty()).await
    }

    /// Sends the position and the seen set's writes, unless nothing has changed.
    async fn send_checkpoint(&mut self, output: &SourceSender, has_emitted_rows: bool) -> Result<()> {
        let position = &self.slider.position;
        if !has_emitted_rows && !self.id_monitor.is_modified() && self.checkpointed_position.as_ref() == Some(position)
        {
            return Ok(());
        }
        if self
            .checkpointed_position
            .as_ref()
            .is_none_or(|checkpointed_position| checkpointed_position.low_watermark < position.low_watermark)
        {
            self.seen_set.remove_span(Span::from_upper_bound(position.low_watermark)).await?;
        }
        let mut checkpoint = self.commit_tracker.create_checkpoint(&mut self.seen_set);
        checkpoint.writes.put_json(POSITION_KEY, position);
        self.id_monitor.write_fingerprint(&mut checkpoint.writes);
        self.checkpointed_position = Some(position.clone());
        let position_text = self.pager.format_position(position.high_watermark)
            + &match position.low_watermark {
                low_watermark if low_watermark == position.high_watermark => String::new(),
                MIN_BOUND => ", open to late rows".into(),
                low_watermark => {
                    format!(", open to late rows from {}", self.pager.value_type.format_value(low_watermark))
                }
            };
        output.send_checkpoint(checkpoint.with_position(position_text)).await
    }
}
