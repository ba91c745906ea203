//! The limit on in-flight requests. With `auto`, it increases while latency is stable, and decreases on overload.

use std::time::Duration;

use crate::contracts::Concurrency;

const INITIAL_LIMIT: usize = 8;
const MAX_LIMIT: usize = 256;
/// Latency alone never reduces the limit below this value.
const MIN_LATENCY_BASED_LIMIT: usize = 4;
/// Fewer responses than this give no reliable mean latency.
const MIN_SAMPLE_COUNT: usize = 32;
/// The number of responses between an overload and the next increase, which keeps overload responses under 1%.
const COOLDOWN_SAMPLE_COUNT: usize = 256;

/// A fixed or adaptive limit. An adaptive limit stays between 1 and `MAX_LIMIT`.
#[derive(Debug)]
pub struct ConcurrencyLimit {
    is_adaptive: bool,
    limit: usize,
    /// Until the first overload or latency increase, every response increments the limit.
    is_slow_start: bool,
    /// The value at the time of the last send.
    in_flight_count: usize,
    /// The increase after the next saturated window with stable latency. It doubles, so the limit recovers quickly.
    increment: usize,
    window: SampleWindow,
    /// The lowest mean latency of any window.
    min_mean_latency: Option<Duration>,
}

#[derive(Debug, Default)]
struct SampleWindow {
    sample_count: usize,
    /// Fixed at the first response. A limit that grows with each response would otherwise never complete the window.
    required_sample_count: usize,
    total_latency: Duration,
    is_saturated: bool,
    is_after_overload: bool,
}

impl ConcurrencyLimit {
    /// `Concurrency::Auto` starts at `INITIAL_LIMIT`, in slow start.
    pub fn new(concurrency: Concurrency) -> Self {
        let (is_adaptive, limit) = match concurrency {
            Concurrency::Auto => (true, INITIAL_LIMIT),
            Concurrency::Fixed(limit) => (false, limit),
        };
        Self {
            is_adaptive,
            limit,
            is_slow_start: true,
            in_flight_count: 0,
            increment: 1,
            window: SampleWindow::default(),
            min_mean_latency: None,
        }
    }

    /// Returns the current maximum number of in-flight requests.
    pub fn get(&self) -> usize {
        self.limit
    }

    /// Restarts an adaptive limit from slow start, after an outage.
    pub fn reset_limit(&mut self) {
        if self.is_adaptive {
            *self = Self::new(Concurrency::Auto);
        }
    }

    /// `in_flight_count` includes the new request. A limit that is not reached gives no evidence for a higher one.
    pub fn record_send(&mut self, in_flight_count: usize) {
        self.in_flight_count = in_flight_count;
        self.window.is_saturated |= in_flight_count >= self.limit;
    }

    /// Adds a latency sample, and adjusts an adaptive limit during slow start or when the window is complete.
    pub fn record_success(&mut self, latency: Duration) {
        if !self.is_adaptive {
            return;
        }
        if self.window.sample_count == 0 {
            self.window.required_sample_count =
                self.limit.max(if self.window.is_after_overload { COOLDOWN_SAMPLE_COUNT } else { MIN_SAMPLE_COUNT });
        }
        self.window.sample_count += 1;
        self.window.total_latency += latency;
        if self.is_slow_start && self.limit < 2 * self.in_flight_count {
            self.limit = (self.limit + 1).min(MAX_LIMIT);
        }
        if self.window.sample_count >= self.window.required_sample_count {
            self.evaluate_window();
        }
    }

    /// Each excess request is rejected once, so one decrement per rejection converges on the target's capacity.
    pub fn record_overload(&mut self) {
        if self.is_adaptive {
            (self.limit, self.is_slow_start, self.increment) = ((self.limit - 1).max(1), false, 1);
            self.window = SampleWindow { is_after_overload: true, ..SampleWindow::default() };
        }
    }

    fn evaluate_window(&mut self) {
        let window = std::mem::take(&mut self.window);
        let mean_latency = window.total_latency / window.sample_count as u32;
        let min_mean_latency =
            self.min_mean_latency.map_or(mean_latency, |min_mean_latency| min_mean_latency.min(mean_latency));
        self.min_mean_latency = Some(min_mean_latency);
        if mean_latency > min_mean_latency * 2 + Duration::from_millis(1) {
            (self.is_slow_start, self.increment) = (false, 1);
            if self.limit > MIN_LATENCY_BASED_LIMIT {
                self.limit = (self.limit * 7 / 8).max(MIN_LATENCY_BASED_LIMIT);
            } else {
                // Concurrency this low cannot cause the latency, so the target itself has become slower.
                self.min_mean_latency = Some(mean_latency);
            }
        } else if window.is_saturated && !self.is_slow_start {
            self.limit = (self.limit + self.increment).min(MAX_LIMIT);
            self.increment = (self.increment * 2).min(self.limit / 4).max(1);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Returns the limit after `round_trip_count` round trips, in each of which all responses arrive simultaneously.
    /// The simulated API processes `worker_count` requests at a time, and queues the others.
    fn simulate_round_trips(round_trip_count: usize, max_request_count: usize, worker_count: usize) -> usize {
        let mut limit = ConcurrencyLimit::new(Concurrency::Auto);
        for _ in 0..round_trip_count {
            let request_count = limit.get().min(max_request_count);
            let latency = Duration::from_millis(50) * request_count.max(worker_count) as u32 / worker_count as u32;
            (1..=request_count).for_each(|in_flight_count| limit.record_send(in_flight_count));
            (0..request_count).for_each(|_| limit.record_success(latency));
        }
        limit.get()
    }

    #[test]
    fn limit_doubles_per_round_trip_only_while_saturated() {
        assert_eq!(
            [1, 4, 9].map(|round_trip_count| simulate_round_trips(round_trip_count, 1000, 1000)),
            [16, 128, MAX_LIMIT]
        );
        assert_eq!(simulate_round_trips(50, 10, 1000), 20);
    }

    #[test]
    fn limit_decreases_when_api_queues_requests() {
        let limits: Vec<usize> =
            (1..100).map(|round_trip_count| simulate_round_trips(round_trip_count, 1000, 16)).collect();
        assert!(limits.iter().all(|limit| *limit < MAX_LIMIT) && (16..=48).contains(&limits[98]), "{limits:?}");
    }
}
