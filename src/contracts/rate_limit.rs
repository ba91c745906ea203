//! Implements `rateLimit`: requests are spaced evenly, with no burst after an idle period.

use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use crate::runtime::lock_mutex;

/// Timers fire late. Up to this lag is compensated, so that the configured rate is still reached.
const MAX_TIMER_LAG: Duration = Duration::from_millis(5);

/// The earliest time of the next request.
type Schedule = Arc<Mutex<Option<Instant>>>;

/// A thread-safe limiter that several listeners can share.
#[derive(Debug)]
pub struct RateLimit {
    interval: Duration,
    /// Replaceable, so that the limiters of successive configurations can share one.
    schedule: Mutex<Schedule>,
}

impl RateLimit {
    /// Panics unless `requests_per_second` is positive.
    pub fn new(requests_per_second: f64) -> Self {
        Self { interval: Duration::from_secs_f64(1.0 / requests_per_second), schedule: Mutex::default() }
    }

    fn get_schedule(&self) -> Schedule {
        lock_mutex(&self.schedule).clone()
    }

    /// Reserves and returns the next send time. Reservations serve the listeners that share a limit in FIFO order.
    pub fn reserve_send_time(&self, now: Instant) -> Instant {
        let schedule = self.get_schedule();
        let mut next_send_time = lock_mutex(&schedule);
        let send_time = next_send_time
            .map_or(now, |next_send_time| next_send_time.max(now.checked_sub(MAX_TIMER_LAG).unwrap_or(now)));
        *next_send_time = Some(send_time + self.interval);
        send_time
    }

    /// Makes this limiter and `previous`, which stays in use, one limit.
    pub fn share_schedule(&self, previous: &Self) {
        let schedule = previous.get_schedule();
        *lock_mutex(&self.schedule) = schedule;
    }

    /// Delays the next request until that of `previous` was due, by one interval of this limiter at most.
    pub fn continue_schedule(&self, previous: &Self) {
        let previous_send_time = *lock_mutex(&previous.get_schedule());
        let schedule = self.get_schedule();
        let mut next_send_time = lock_mutex(&schedule);
        *next_send_time = (*next_send_time).max(previous_send_time.min(Some(Instant::now() + self.interval)));
    }
}
