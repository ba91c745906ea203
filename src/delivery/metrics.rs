//! Derives status metrics and progress log lines from the activity of the engine.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use crate::diagnostics::{Component, LATENCY_BOUNDS, Monitor, text};

const RATE_WINDOW: Duration = Duration::from_secs(5);
const PROGRESS_LOG_INTERVAL: Duration = Duration::from_secs(10);
/// A target that fails intermittently is reported as recovered at most once per interval.
const MIN_RECOVERY_LOG_INTERVAL: Duration = Duration::from_secs(30);

/// Updates a listener's status. Dropping it resets the rate, the backlog and the progress.
pub struct DeliveryMetrics {
    monitor: Arc<Monitor>,
    /// Recent samples of the total number of acknowledged rows.
    samples: VecDeque<(Instant, u64)>,
    /// The time of the last progress line in the current period of activity, and the total row count at that time.
    last_progress_log: Option<(Instant, u64)>,
    last_recovery_time: Option<Instant>,
}

impl DeliveryMetrics {
    /// Starts without samples, so the first rate is zero.
    pub fn new(monitor: Arc<Monitor>) -> Self {
        Self { monitor, samples: VecDeque::new(), last_progress_log: None, last_recovery_time: None }
    }

    /// Adds `latency` to the request histogram, and counts a retry if `is_retry` is true.
    pub fn record_response(&self, latency: Duration, is_retry: bool) {
        let mut status = self.monitor.lock_status();
        let seconds = latency.as_secs_f64();
        status.latency_buckets[LATENCY_BOUNDS.partition_point(|bound| *bound < seconds)] += 1;
        status.latency_seconds += seconds;
        status.retry_count += u64::from(is_retry);
    }

    /// Returns false once the backlog and the rate are zero, after which an idle listener needs no timer.
    pub fn update_status(
        &mut self,
        now: Instant,
        backlog_row_count: usize,
        concurrency: usize,
        is_healthy: bool,
    ) -> bool {
        let mut status = self.monitor.lock_status();
        let total_row_count = status.counts.get_total();
        while self.samples.pop_front_if(|(sample_time, _)| now - *sample_time > RATE_WINDOW).is_some() {}
        let (window_start, initial_row_count) = self.samples.front().copied().unwrap_or((now, total_row_count));
        self.samples.push_back((now, total_row_count));
        status.rows_per_second =
            (total_row_count - initial_row_count) as f64 / (now - window_start).as_secs_f64().max(0.1);
        (status.backlog_row_count, status.concurrency) = (backlog_row_count as u64, concurrency);

        let (last_log_time, logged_row_count) = *self.last_progress_log.get_or_insert((now, total_row_count));
        if backlog_row_count == 0 && status.progress.is_none() {
            self.last_progress_log = None;
        } else if now - last_log_time >= PROGRESS_LOG_INTERVAL && total_row_count > logged_row_count {
            self.last_progress_log = Some((now, total_row_count));
            let progress_prefix = status.progress.as_ref().map_or(String::new(), |progress| match progress.fraction {
                Some(fraction) => format!("{}: {:.0}% read, ", progress.label, fraction * 100.0),
                None => format!("{}: ", progress.label),
            });
            let rows = text::format_count(total_row_count - logged_row_count, "row");
            let elapsed_time = text::format_duration(now - last_log_time);
            self.monitor.log_info(format_args!(
                "{progress_prefix}{rows} in the last {elapsed_time}, {} read ahead",
                text::format_number(backlog_row_count as u64)
            ));
        }

        let has_target_error =
            status.active_errors.iter().any(|active_error| active_error.component == Component::Target);
        let is_active = backlog_row_count > 0 || status.rows_per_second > 0.0;
        drop(status);
        if has_target_error
            && is_healthy
            && (backlog_row_count == 0
                || self.last_recovery_time.is_none_or(|recovery_time| now - recovery_time >= MIN_RECOVERY_LOG_INTERVAL))
        {
            self.last_recovery_time = Some(now);
            self.monitor.clear_error(Component::Target);
        }
        is_active
    }
}

impl Drop for DeliveryMetrics {
    fn drop(&mut self) {
        let mut status = self.monitor.lock_status();
        status.rows_per_second = 0.0;
        status.backlog_row_count = 0;
        status.pending_row_count = 0;
        status.progress = None;
    }
}
