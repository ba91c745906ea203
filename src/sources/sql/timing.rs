//! The monotonic clock by which waits are measured, and the throttling of expensive queries.

use std::sync::LazyLock;
use std::time::Instant;

use chrono::Utc;

/// Milliseconds since 1970, from a clock that does not jump while the agent runs.
pub type Millis = i64;

/// Returns the time base of stored watermark candidates: the system time at the first call, advanced monotonically.
pub fn get_monotonic_time() -> Millis {
    static START: LazyLock<(Millis, Instant)> = LazyLock::new(|| (Utc::now().timestamp_millis(), Instant::now()));
    START.0 + START.1.elapsed().as_millis() as Millis
}

/// Limits the share of time that a repeated query takes, by making its interval proportional to its duration.
pub struct Throttle {
    pub duration_factor: Millis,
    pub max_interval: Millis,
}

impl Throttle {
    /// Returns the interval that follows a query which took `duration`.
    pub fn compute_interval(&self, duration: Millis) -> Millis {
        (duration * self.duration_factor).min(self.max_interval)
    }
}
