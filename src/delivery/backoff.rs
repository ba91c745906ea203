//! Exponential backoff with jitter, and the state of a retry loop.

use std::sync::Arc;
use std::time::Duration;

use crate::diagnostics::{Component, Error, Monitor};

const MAX_DELAY: Duration = Duration::from_secs(30);

/// A retry policy. It has no state: the caller counts the failures.
#[derive(Clone, Copy, Debug)]
pub struct Backoff {
    base_delay: Duration,
    max_delay: Duration,
}

impl Backoff {
    /// For a transient failure of a request.
    pub const RETRY: Self = Self { base_delay: Duration::from_millis(100), max_delay: MAX_DELAY };
    /// For a failure of a request that requires operator action.
    pub const HOLD: Self = Self { base_delay: Duration::from_secs(1), max_delay: MAX_DELAY };
    /// For a source or the store, whose use should resume within seconds after an outage ends.
    pub const RECONNECT: Self = Self { base_delay: Duration::from_millis(250), max_delay: Duration::from_secs(4) };
    /// For a failure of a source or a publication that requires operator action.
    pub const REPAIR: Self = Self { max_delay: Duration::from_secs(10), ..Self::HOLD };

    /// Returns the delay after `failure_count` consecutive failures. It doubles, with jitter to desynchronize retries.
    pub fn compute_delay(self, failure_count: u32) -> Duration {
        let upper_bound = self.base_delay.saturating_mul(1 << failure_count.clamp(1, 20)).min(self.max_delay);
        upper_bound.mul_f64(0.5 + fastrand::f64() / 2.0)
    }

    /// Returns `RECONNECT` for a transient `error`, and `self` for any other.
    pub fn select_for_error(self, error: &Error) -> Self {
        if error.is_transient { Self::RECONNECT } else { self }
    }
}

/// Counts and reports the consecutive failures of one retried operation.
pub struct RetryState {
    monitor: Arc<Monitor>,
    component: Component,
    permanent_error_backoff: Backoff,
    failure_count: u32,
}

impl RetryState {
    /// A transient error is retried with `Backoff::RECONNECT`, and any other with `permanent_error_backoff`.
    pub fn new(monitor: &Arc<Monitor>, component: Component, permanent_error_backoff: Backoff) -> Self {
        Self { monitor: monitor.clone(), component, permanent_error_backoff, failure_count: 0 }
    }

    /// Makes `error` the component's active error, and returns the delay before the next attempt.
    pub fn record_failure(&mut self, error: Error) -> Duration {
        let backoff = self.permanent_error_backoff.select_for_error(&error);
        self.monitor.report_error(self.component, error);
        self.failure_count += 1;
        backoff.compute_delay(self.failure_count)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn retry_delay_ranges_from_100_ms_to_30_s() {
        assert!((100..=200).contains(&Backoff::RETRY.compute_delay(1).as_millis()));
        assert!((15_000..=30_000).contains(&Backoff::RETRY.compute_delay(u32::MAX).as_millis()));
    }
}
