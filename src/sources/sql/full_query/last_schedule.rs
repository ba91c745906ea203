//! `lastSchedule` without a slider column. `{lastSchedule}` stays below every value that can still be committed, by the
//! slider's rule, so the results of consecutive runs overlap. The seen set holds the rows of the overlap.

use std::time::Duration;

use super::progress::Progress;
use super::reader::Reader;
use crate::contracts::{Context, SourceSender};
use crate::diagnostics::Result;
use crate::sources::sql::activity::Activity;
use crate::sources::sql::bound_type::get_bound_type;
use crate::sources::sql::deduplication::SEEN;
use crate::sources::sql::lineage::LineageCache;
use crate::sources::sql::page::OccurrenceCounts;
use crate::sources::sql::poll_diagnostics::PollDiagnostics;
use crate::sources::sql::rewind::{ClockMonitor, Hold};
use crate::sources::sql::settings::Settings;
use crate::sources::sql::slider::{ClockReading, Position, Slider, TimeJump};
use crate::sources::sql::slider_value::{HOUR, MICROSECOND, MILLISECOND, MIN_BOUND, ONE, SliderValue, Span};
use crate::sources::sql::timing::{Millis, get_monotonic_time};
use crate::sources::sql::value_type::SliderValueType;

/// The first bound is this far before the first run, for the transactions that are open then.
const FIRST_RUN_OVERLAP: SliderValue = HOUR;
/// After a clock correction, a row this far in the future cannot have been written since.
const FUTURE_MARGIN: SliderValue = 60 * ONE;
/// An infrequent run waits this long for open transactions, so that the bound does not lag by a whole interval.
const TRANSACTION_TIMEOUT: Millis = 1000;
const PROBE_INTERVAL: Duration = Duration::from_millis(200);

/// The state that advances `{lastSchedule}` between runs.
pub struct LastSchedule {
    slider: Slider,
    diagnostics: PollDiagnostics,
    lineage: LineageCache,
    clock_monitor: ClockMonitor,
    hold: Option<Hold>,
    previous_run_at: Option<Millis>,
}

impl LastSchedule {
    /// Loads any stored hold. Transaction waits are not stored, and restart.
    pub async fn load_from_state(settings: &Settings, context: &Context) -> Result<Self> {
        Ok(Self {
            slider: Slider::new(Position::from_low_watermark(MIN_BOUND), settings.lookback, true, get_monotonic_time()),
            diagnostics: PollDiagnostics::new(context),
            lineage: LineageCache::default(),
            clock_monitor: ClockMonitor::default(),
            hold: Hold::load_from_state(&context.state).await?,
            previous_run_at: None,
        })
    }

    /// Runs the query, sends the rows that are not in the seen set, and advances the bound in `progress`.
    pub async fn send_new_rows(
        &mut self,
        settings: &Settings,
        context: &Context,
        progress: &mut Progress,
        output: &SourceSender,
    ) -> Result<()> {
        let reader = Reader::new(settings, &context.chain, progress.runs.run_count, &context.temp_directory).await?;
        let clock = self.verify_clock(settings, context, &reader, progress, output).await?;
        // Overlapping results would count a row in two sums.
        let can_overlap = !settings.query.has_bound_dependent_values();
        let finalized_bound = if can_overlap {
            self.find_finalized_bound(settings, &reader.result_metadata.sql, clock).await?
        } else {
            clock.now
        };
        let bound = progress.runs.current_bound.unwrap_or(MIN_BOUND);

        let page = reader.fetch_result(Some(bound)).await?;
        let row_statuses = page.deduplicate_rows(Some(&progress.seen_set), Span::ALL).await?;
        let seen_count = row_statuses.iter().filter(|row_status| **row_status == SEEN).count();
        // An entry whose row has left the result would hide an equal row that is written later.
        let mut retained_entries = match seen_count < progress.seen_set.estimate_count(Span::ALL) {
            true => Some(page.select_entries(None, None, |counts| counts.page_count).await?),
            false => None,
        };
        progress.send_rows(page, row_statuses, output).await?;

        if !can_overlap {
            progress.runs.advance_bound(finalized_bound.max(bound));
            return progress.start_run(Vec::new());
        }
        // An advance costs two more queries, so it is made in steps of half a `lookback`.
        if finalized_bound - bound > SliderValue::from(self.slider.get_lookback()) * MILLISECOND / 2 {
            let later_rows = reader.fetch_result(Some(finalized_bound)).await?;
            let entries = retained_entries.insert(Vec::new());
            if later_rows.row_count > 0 {
                // Every row up to `finalized_bound` is in the seen set by now, so a new row here is above it too.
                // Neither count exceeds the true one, even if equal rows are on both sides of `finalized_bound`.
                let count_later_rows = |counts: OccurrenceCounts| {
                    counts.other_count.max(counts.page_count.saturating_sub(counts.seen_count))
                };
                let page = reader.fetch_result(Some(bound)).await?;
                *entries = page.select_entries(Some(&progress.seen_set), Some(&later_rows), count_later_rows).await?;
                let row_statuses = page.deduplicate_rows(Some(&progress.seen_set), Span::ALL).await?;
                progress.send_rows(page, row_statuses, output).await?;
            }
            progress.runs.advance_bound(finalized_bound);
        }
        retained_entries.map_or(Ok(()), |entries| progress.start_run(entries))
    }

    /// Reads the database's clock, and rewinds the bound if the clock was set back.
    async fn verify_clock(
        &mut self,
        settings: &Settings,
        context: &Context,
        reader: &Reader<'_>,
        progress: &mut Progress,
        output: &SourceSender,
    ) -> Result<ClockReading> {
        let value_type = get_bound_type(settings);
        let bound = progress.runs.current_bound.unwrap_or(MIN_BOUND);
        let clock = self.clock_monitor.read_clock(settings, value_type).await?;
        let decision = match progress.runs.has_explicit_bound() {
            true => Ok(None),
            false => {
                self.clock_monitor.find_rewind_target(bound, progress.runs.jump, value_type, self.slider.get_lookback())
            }
        };
        if let Some(target) = Hold::apply_decision(&mut self.hold, decision, context, output).await? {
            let old_bound = value_type.format_value(bound);
            let new_bound = value_type.format_value(target);
            let message = format!(
                "the database's clock was set back, so {{lastSchedule}} is rewound from {old_bound} to {new_bound}"
            );
            context.monitor.log_warning(message);
            progress.runs.current_bound = Some(target);
            progress.runs.jump = TimeJump::default();
            skip_rows(reader, progress, clock.now + FUTURE_MARGIN, bound).await?;
        }
        self.slider.set_clock(clock);
        Ok(clock)
    }

    /// Returns a bound such that every row up to it has been committed.
    async fn find_finalized_bound(
        &mut self,
        settings: &Settings,
        sql: &str,
        clock: ClockReading,
    ) -> Result<SliderValue> {
        let lineage = self.lineage.get_lineage(&settings.database, sql, None, get_bound_type(settings)).await?;
        let lookbacks = lineage.adjust_lookback(settings.lookback);
        self.slider.set_lookback(lookbacks);
        let (database, started_at) = (&settings.database, get_monotonic_time());
        let is_frequent = self
            .previous_run_at
            .replace(started_at)
            .is_some_and(|previous_run_at| started_at - previous_run_at < settings.lookback.observable_delay);
        let (mut probed_at, mut activity) = database.read_activity().await?;
        let is_unobservable = matches!(activity, Activity::Unobservable { .. } | Activity::Replica { .. });
        let lookback = if is_unobservable { lookbacks.unobservable_delay } else { lookbacks.observable_delay };
        // A shared probe can be older than `clock`.
        let probe_age = (self.clock_monitor.get_read_time() - probed_at).max(0);
        let age = SliderValue::from(lookback + probe_age + activity.get_lag().unwrap_or(0)) * MILLISECOND;
        let mut candidate = clock.min_future_value - age;
        if get_bound_type(settings) != SliderValueType::Instant {
            // The wall clock may have skipped an hour meanwhile.
            candidate = candidate.min(settings.get_clock().convert_to_wall_time(clock.instant - age).await?);
        }
        // A column may truncate its values to whole seconds.
        let candidate = candidate - candidate.rem_euclid(ONE) - MICROSECOND;
        loop {
            let finalized_bound = self.slider.apply_probe_to_value(candidate, probed_at, &activity);
            self.diagnostics.report_probe(&self.slider, &activity);
            if is_frequent
                || self.slider.get_blocking_operations().is_none()
                || get_monotonic_time() - started_at > TRANSACTION_TIMEOUT
            {
                return Ok(finalized_bound);
            }
            tokio::time::sleep(PROBE_INTERVAL).await;
            (probed_at, activity) = database.read_activity().await?;
        }
    }
}

/// Lowers the default first bound, and adds the preexisting rows above the new bound to the seen set.
pub async fn widen_first_run(settings: &Settings, context: &Context, progress: &mut Progress) -> Result<()> {
    let is_applicable = settings.start.is_none() && !settings.query.has_bound_dependent_values();
    let Some(initial_bound) = progress.runs.initial_bound.filter(|_| is_applicable) else { return Ok(()) };
    let reader = Reader::new(settings, &context.chain, progress.runs.run_count, &context.temp_directory).await?;
    skip_rows(&reader, progress, initial_bound - FIRST_RUN_OVERLAP, initial_bound).await?;
    progress.runs.current_bound = Some(initial_bound - FIRST_RUN_OVERLAP);
    Ok(())
}

/// Adds the rows above `from` and up to `to` to the seen set.
async fn skip_rows(reader: &Reader<'_>, progress: &mut Progress, from: SliderValue, to: SliderValue) -> Result<()> {
    if from >= to {
        return Ok(());
    }
    let page = reader.fetch_result(Some(from)).await?;
    let later_rows = reader.fetch_result(Some(to)).await?;
    let entries = page
        .select_entries(None, Some(&later_rows), |counts| counts.page_count.saturating_sub(counts.other_count))
        .await?;
    progress.seen_set.add_entries(&entries)
}
