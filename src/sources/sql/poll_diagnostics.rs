//! Progress and warnings of a slider source, for the log and `status`. Nothing here affects which rows are sent.

use std::sync::Arc;
use std::time::Duration;

use super::activity::Activity;
use super::deduplication::Entry;
use super::offset_metadata::format_offset_argument;
use super::pager::Pager;
use super::rewind::IdMonitor;
use super::slider::{ClockReading, Slider};
use super::slider_value::{HOUR, MAX_BOUND, MIN_BOUND, ONE, SliderValue, Span};
use super::timing::{Millis, Throttle, get_monotonic_time};
use super::value_type::SliderValueType;
use crate::contracts::Context;
use crate::diagnostics::{Error, Monitor, Progress, Result, text};

/// Offsets from the database's clock that indicate a different time zone.
pub const TIME_ZONE_OFFSET_RANGE: std::ops::Range<SliderValue> = 25 * 60 * ONE..27 * HOUR;
/// The minimum interval between audits of the finalized rows, as a multiple of `lookback`.
const AUDIT_INTERVAL_LOOKBACKS: Millis = 5;
const AUDIT_THROTTLE: Throttle = Throttle { duration_factor: 200, max_interval: Millis::MAX };
const MAX_AUDITED_ROWS: usize = 100_000;

/// The row count and value ranges of one poll.
#[derive(Default)]
pub struct PollStatistics {
    pub new_row_count: u64,
    /// The lowest and highest slider values of the new rows.
    new_value_range: Option<(SliderValue, SliderValue)>,
    /// The number of rows that tail reads returned, including duplicates, and the slider value of the first.
    tail_progress: Option<(u64, SliderValue)>,
    /// The slider value of the last row that a tail read returned.
    last_tail_value: Option<SliderValue>,
    /// The table's highest value. It is queried only in a poll of more than one page.
    pub max_value: Option<SliderValue>,
}

impl PollStatistics {
    /// Counts new rows. `entries` must be in ascending order.
    pub fn add_entries(&mut self, entries: &[Entry]) {
        self.new_row_count += entries.len() as u64;
        if let Some((first, last)) = entries.first().zip(entries.last()) {
            let (min_new_value, max_new_value) = self.new_value_range.unwrap_or((MAX_BOUND, MIN_BOUND));
            self.new_value_range = Some((min_new_value.min(first.slider_value), max_new_value.max(last.slider_value)));
        }
    }
}

/// The state that diagnostics retain between polls.
pub struct PollDiagnostics {
    monitor: Arc<Monitor>,
    listener: String,
    is_single_run: bool,
    last_clock: Option<ClockReading>,
    unknown_since: Option<Millis>,
    /// A span of finalized values, and its row count at the last audit.
    last_audit: Option<(Span, u64)>,
    next_audit_at: Millis,
}

impl PollDiagnostics {
    /// Creates diagnostics that report to the monitor of `context`.
    pub fn new(context: &Context) -> Self {
        Self {
            monitor: context.monitor.clone(),
            listener: context.state.get_listener_name().to_owned(),
            is_single_run: context.is_single_run,
            last_clock: None,
            unknown_since: None,
            last_audit: None,
            next_audit_at: 0,
        }
    }

    fn set_note(&self, subject: &str, note: Option<impl std::fmt::Display>) {
        match note {
            Some(note) => self.monitor.set_note(subject, note),
            None => self.monitor.remove_note(subject),
        }
    }

    /// Estimates the backlog from the density of the rows read so far, since counting it could be slow.
    pub fn report_backlog(&self, statistics: &mut PollStatistics, slider_values: &[SliderValue]) {
        let (row_count, first_value) = statistics.tail_progress.get_or_insert((0, slider_values[0]));
        let last_value = *statistics.last_tail_value.insert(slider_values[slider_values.len() - 1]);
        *row_count += slider_values.len() as u64;
        let Some(max_value) = statistics.max_value else { return };
        let read_distance = (last_value - *first_value) as f64;
        let remaining_distance = (max_value - last_value).max(0) as f64;
        let mut status = self.monitor.lock_status();
        status.pending_row_count =
            if read_distance > 0.0 { (*row_count as f64 * remaining_distance / read_distance) as u64 } else { 0 };
        status.progress = Some(Progress {
            label: "the backlog".into(),
            fraction: (read_distance > 0.0).then(|| read_distance / (read_distance + remaining_distance)),
        });
    }

    /// Removes the backlog estimate from the status, at the end of a poll.
    pub fn clear_backlog(&self) {
        let mut status = self.monitor.lock_status();
        (status.pending_row_count, status.progress) = (0, None);
    }

    /// Discards the count of finalized rows, whose values are in use again after a rewind.
    pub fn reset_audit(&mut self) {
        (self.last_audit, self.last_clock) = (None, None);
    }

    /// Sets a note while an open transaction or unusable probes block the low watermark for longer than `lookback`.
    pub fn report_probe(&mut self, slider: &Slider, activity: &Activity) {
        let get_overdue_duration = |started_at: Millis| {
            Some(get_monotonic_time() - started_at).filter(|duration| *duration > slider.get_lookback())
        };
        self.unknown_since = matches!(activity, Activity::Unknown { .. } | Activity::Replica { lag: Err(_) })
            .then(|| self.unknown_since.unwrap_or(get_monotonic_time()));
        let cause =
            match (activity, self.unknown_since.and_then(get_overdue_duration), slider.get_blocking_operations()) {
                (Activity::Unknown { reason } | Activity::Replica { lag: Err(reason) }, Some(duration), _) => {
                    Some((duration, reason.clone()))
                }
                (_, _, Some(([operation, ..], started_at))) => get_overdue_duration(started_at)
                    .map(|duration| (duration, format!("{} is still open", operation.label))),
                _ => None,
            };
        let note = cause.map(|(duration, cause)| {
            format!(
                "the low watermark has been blocked for {}, because {cause}; new rows are still sent",
                format_millis(duration)
            )
        });
        self.set_note("transaction", note);
    }

    /// Checks for a time zone mismatch, restarted ids and late rows. May query the database.
    pub async fn report_poll(
        &mut self,
        pager: &Pager,
        slider: &Slider,
        statistics: &PollStatistics,
        clock: ClockReading,
    ) -> Result<()> {
        if let Some((previous_clock, (min_new_value, max_new_value))) =
            self.last_clock.replace(clock).zip(statistics.new_value_range)
            && pager.value_type.is_time()
            && pager.value_type != SliderValueType::Date
        {
            let clock_offset = if min_new_value > clock.now {
                min_new_value - clock.now
            } else {
                (max_new_value - previous_clock.now).min(0)
            };
            let clock_offset =
                Some(clock_offset).filter(|clock_offset| TIME_ZONE_OFFSET_RANGE.contains(&clock_offset.abs()));
            self.set_note(
                "sliderTimezone",
                clock_offset.map(|clock_offset| create_clock_offset_warning("new rows are", clock_offset)),
            );
        }
        if !pager.value_type.is_time() && IdMonitor::get_origin(pager).is_none() {
            let high_watermark = slider.position.high_watermark;
            let max_value = if statistics.last_tail_value.is_none() {
                pager.query_max_value(MAX_BOUND).await?
            } else {
                statistics.last_tail_value
            };
            let regressed_value =
                max_value.filter(|max_value| *max_value < pager.value_type.get_previous_value(high_watermark));
            self.set_note(
                "restarted",
                regressed_value.map(|max_value| self.create_id_restart_warning(pager, max_value, high_watermark)),
            );
        }
        if !self.is_single_run
            && get_monotonic_time() >= self.next_audit_at
            && slider.position.low_watermark > MIN_BOUND
        {
            self.audit_finalized_rows(pager, slider.position.low_watermark, slider.get_lookback()).await?;
        }
        Ok(())
    }

    fn create_id_restart_warning(&self, pager: &Pager, max_value: SliderValue, high_watermark: SliderValue) -> Error {
        Error::new(
            format!(
                "the highest row now has {}, which is below the position ({}), and no row below that is sent",
                pager.format_position(max_value),
                pager.value_type.format_value(high_watermark)
            ),
            format!(
                "if the table was truncated or restored and its ids restarted, run `rowcast offsets set {} VALUE` \
                with the last value to skip, or with `beginning`",
                self.listener
            ),
        )
    }

    /// Recounts the newest finalized values. An increase indicates rows that committed too late to be read.
    async fn audit_finalized_rows(
        &mut self,
        pager: &Pager,
        low_watermark: SliderValue,
        lookback: Millis,
    ) -> Result<()> {
        let started_at = get_monotonic_time();
        let mut recount = None;
        if let Some((span, previous_count)) = self.last_audit {
            let row_count = pager.count_rows(span).await?;
            recount = Some((span, row_count));
            if row_count > previous_count {
                let message = format!(
                    "{} appeared below {} after the low watermark had passed that value, too late to be sent",
                    text::format_count(row_count - previous_count, "row"),
                    pager.format_position(span.to)
                );
                let fix = format!(
                    "`rowcast offsets set {} {}` sends them and resends all later rows; to read such rows in time, \
                    raise `lookback` (now {}), or set `sliderColumn` to a column that the database generates",
                    self.listener,
                    format_offset_argument(pager.value_type, span.from),
                    format_millis(lookback)
                );
                self.monitor.remove_note("late");
                self.monitor.set_note("late", Error::new(message, fix));
            }
        }
        self.last_audit = recount.filter(|(span, _)| span.to == low_watermark);
        if self.last_audit.is_none() {
            // A numeric span is sized by row count, since one outlying high id leaves a wide gap below it.
            let from = match pager.value_type.is_time() {
                true => low_watermark - 24 * HOUR,
                false => pager.query_min_of_last_rows(MAX_AUDITED_ROWS, low_watermark).await?.unwrap_or(MIN_BOUND),
            };
            let span = Span { from, to: low_watermark };
            self.last_audit = Some((span, pager.count_rows(span).await?));
        }
        let now = get_monotonic_time();
        let min_interval = pager.settings.lookback.observable_delay * AUDIT_INTERVAL_LOOKBACKS;
        self.next_audit_at = now + AUDIT_THROTTLE.compute_interval(now - started_at).max(min_interval);
        Ok(())
    }
}

/// `clock_offset` is how far the rows are ahead of the database's clock. `subject` begins the message.
pub fn create_clock_offset_warning(subject: &str, clock_offset: SliderValue) -> Error {
    let direction = if clock_offset > 0 { "ahead of" } else { "behind" };
    Error::new(
        format!(
            "{subject} timestamped {} {direction} the database's clock",
            format_millis((clock_offset.abs() * 1000 / ONE) as Millis)
        ),
        "if the application writes another zone's time, set `sliderTimezone` to that zone; \
        if it writes rows long after their timestamp, set `lookback` above that delay",
    )
}

/// Formats the magnitude of `duration` for a message.
pub fn format_millis(duration: Millis) -> String {
    text::format_duration(Duration::from_millis(duration.unsigned_abs()))
}
