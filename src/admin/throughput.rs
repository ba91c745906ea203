//! Samples the listeners periodically, to record their recent throughput and to detect stalls.

use std::collections::{HashMap, VecDeque};
use std::sync::Mutex;
use std::time::{Duration, Instant};

use chrono::{DateTime, Utc};
use serde::Serialize;

use crate::agent::Supervisor;
use crate::diagnostics::{RowCounts, State, Status};
use crate::runtime::lock_mutex;

const SAMPLE_INTERVAL: Duration = Duration::from_secs(1);
const MAX_HISTORY_LENGTH: usize = 300;

/// Keeps the last `MAX_HISTORY_LENGTH` throughput samples of each listener.
pub struct ThroughputSampler {
    pub started_at: DateTime<Utc>,
    stall_timeout: Duration,
    histories: Mutex<HashMap<String, ListenerHistory>>,
}

#[derive(Default)]
struct ListenerHistory {
    counts: RowCounts,
    rates: VecDeque<f32>,
    /// The start of the current period with a backlog or an active error, and without an acknowledged row.
    stalled_since: Option<Instant>,
}

/// A listener's entry in the `/api/listeners` response.
#[derive(Debug, Serialize)]
pub struct ListenerSample {
    #[serde(flatten)]
    pub status: Status,
    #[serde(rename = "stuck")]
    pub is_stuck: bool,
    /// Delivered rows per second, one value per `SAMPLE_INTERVAL`, oldest first.
    pub history: VecDeque<f32>,
}

impl ListenerHistory {
    fn record_sample(&mut self, status: &Status, elapsed: Duration, now: Instant) {
        let has_pending_work =
            status.state != State::Paused && (status.backlog_row_count > 0 || !status.active_errors.is_empty());
        let has_progress = status.counts != self.counts;
        self.stalled_since = (has_pending_work && !has_progress).then(|| self.stalled_since.unwrap_or(now));
        if self.rates.len() == MAX_HISTORY_LENGTH {
            self.rates.pop_front();
        }
        let delivered_count = status.counts.delivered_count.saturating_sub(self.counts.delivered_count);
        self.rates.push_back((delivered_count as f32 / elapsed.as_secs_f32().max(0.1) * 10.0).round() / 10.0);
        self.counts = status.counts;
    }

    fn is_stalled(&self, timeout: Duration, now: Instant) -> bool {
        self.stalled_since.is_some_and(|since| now - since >= timeout)
    }
}

impl ThroughputSampler {
    /// A listener counts as stuck after `stall_timeout` with pending work and no progress.
    pub fn new(stall_timeout: Duration) -> Self {
        Self { started_at: Utc::now(), stall_timeout, histories: Mutex::default() }
    }

    /// Samples every listener once per `SAMPLE_INTERVAL`. Never returns.
    pub async fn run_sampling_loop(&self, supervisor: &Supervisor) {
        let mut previous_sample_time = Instant::now();
        loop {
            tokio::time::sleep(SAMPLE_INTERVAL).await;
            let now = Instant::now();
            let listeners = supervisor.get_listeners();
            let mut histories = lock_mutex(&self.histories);
            let mut previous_histories = std::mem::take(&mut *histories);
            for listener in listeners {
                let status = listener.monitor.lock_status();
                let (name, mut history) = previous_histories
                    .remove_entry(&status.name)
                    .unwrap_or_else(|| (status.name.clone(), ListenerHistory::default()));
                history.record_sample(&status, now - previous_sample_time, now);
                histories.insert(name, history);
            }
            previous_sample_time = now;
        }
    }

    /// Returns the current status and the history of each listener of `supervisor`.
    pub async fn collect_samples(&self, supervisor: &Supervisor) -> Vec<ListenerSample> {
        self.build_samples(supervisor.get_local_statuses().await)
    }

    /// Adds the history and the stall flag to each of `statuses`. A listener on hold is always stuck.
    pub fn build_samples(&self, statuses: Vec<Status>) -> Vec<ListenerSample> {
        let (histories, now) = (lock_mutex(&self.histories), Instant::now());
        let build_sample = |status: Status| {
            let recorded_history = histories.get(&status.name);
            let is_stuck = match status.state {
                State::Holding => true,
                State::Retrying | State::Sending => recorded_history
                    .is_some_and(|listener_history| listener_history.is_stalled(self.stall_timeout, now)),
                _ => false,
            };
            ListenerSample {
                is_stuck,
                history: recorded_history.map(|recorded_history| recorded_history.rates.clone()).unwrap_or_default(),
                status,
            }
        };
        statuses.into_iter().map(build_sample).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn stall_starts_with_backlog_and_ends_with_acknowledgement() {
        let (start_time, timeout) = (Instant::now(), 60 * SAMPLE_INTERVAL);
        let (mut history, mut status) = (ListenerHistory::default(), Status::default());
        let mut is_stalled_at = |status: &Status, second: u32| {
            history.record_sample(status, SAMPLE_INTERVAL, start_time + second * SAMPLE_INTERVAL);
            history.is_stalled(timeout, start_time + second * SAMPLE_INTERVAL)
        };
        assert!(!is_stalled_at(&status, 0) && !is_stalled_at(&status, 1000));
        status.backlog_row_count = 5;
        assert!(!is_stalled_at(&status, 1001) && !is_stalled_at(&status, 1060));
        assert!(is_stalled_at(&status, 1061));
        status.counts.delivered_count = 1;
        assert!(!is_stalled_at(&status, 1062) && !is_stalled_at(&status, 1063));
    }

    #[test]
    fn history_is_bounded_and_measured_in_rows_per_second() {
        let (mut history, mut status) = (ListenerHistory::default(), Status::default());
        for _ in 0..2 * MAX_HISTORY_LENGTH {
            status.counts.delivered_count += 5;
            history.record_sample(&status, 2 * SAMPLE_INTERVAL, Instant::now());
        }
        assert_eq!(history.rates, [2.5; MAX_HISTORY_LENGTH]);
    }
}
