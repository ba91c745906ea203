//! Caches the time formats that a scan of an untyped slider column found.

use std::sync::{Mutex, PoisonError};

use super::time_formats::TimeFormats;
use super::timing::{Millis, Throttle, get_monotonic_time};
use crate::diagnostics::{Error, Result};

const SCAN_THROTTLE: Throttle = Throttle { duration_factor: 100, max_interval: 3_600_000 };

/// The result of one full scan, with its monotonic start and expiry times.
#[derive(Clone, Default)]
pub struct Scan {
    pub time_formats: TimeFormats,
    pub started_at: Millis,
    expires_at: Millis,
}

/// The latest scan of a slider column.
#[derive(Default)]
pub struct TimeFormatCache(Mutex<Scan>);

impl TimeFormatCache {
    /// Returns a copy of the latest scan, which is empty before the first `refresh_scan`.
    pub fn get_scan(&self) -> Scan {
        self.0.lock().unwrap_or_else(PoisonError::into_inner).clone()
    }

    /// Awaits `scan_column`, which returns `TimeFormats` as JSON, if the latest scan has expired.
    pub async fn refresh_scan(
        &self,
        column: &str,
        scan_column: impl Future<Output = Result<[String; 1]>>,
    ) -> Result<()> {
        let started_at = get_monotonic_time();
        if started_at < self.get_scan().expires_at {
            return Ok(());
        }
        let [json] = scan_column.await?;
        let time_formats: TimeFormats = serde_json::from_str(&json).expect("the aggregate function returns valid JSON");
        if let Some(value) = time_formats.unknown_value {
            return Err(Error::new(
                format!("sliderColumn: {column} has the value \"{value}\", which is not a time in a known format"),
                "correct such rows, or convert or exclude them in `query`; \
                 ISO 8601 text such as 2026-01-31 09:00:00, Unix time and Julian days are read",
            ));
        }
        let expires_at = started_at + SCAN_THROTTLE.compute_interval(get_monotonic_time() - started_at);
        *self.0.lock().unwrap_or_else(PoisonError::into_inner) = Scan { time_formats, started_at, expires_at };
        Ok(())
    }
}
