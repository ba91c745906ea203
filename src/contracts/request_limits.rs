//! The concurrency, rate and batch size limits of a target.

use std::sync::Arc;

use super::rate_limit::RateLimit;
use crate::config::Section;

/// The maximum number of in-flight requests. With `Auto`, delivery adapts it to the target's responses.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Concurrency {
    #[default]
    Auto,
    Fixed(usize),
}

/// The limits that delivery applies to the requests of one target.
#[derive(Clone, Debug)]
pub struct RequestLimits {
    pub concurrency: Concurrency,
    /// Shared by all listeners of the target, because the limit applies to the API as a whole.
    pub rate_limit: Option<Arc<RateLimit>>,
    /// The maximum number of rows in one request.
    pub max_batch_rows: usize,
    /// No further row is added to a request beyond this total size of bodies.
    pub max_batch_bytes: usize,
    /// If true, a request has at most one row for each ordering key, because rows can be retried individually.
    pub has_one_row_per_key: bool,
}

impl Default for RequestLimits {
    fn default() -> Self {
        Self {
            concurrency: Concurrency::Auto,
            rate_limit: None,
            max_batch_rows: 1,
            max_batch_bytes: 4 << 20,
            has_one_row_per_key: false,
        }
    }
}

impl RequestLimits {
    /// Reads `concurrency` and `rateLimit`.
    pub fn parse(target: &Section, max_batch_rows: usize) -> Self {
        let concurrency = target.get("concurrency").parse("auto, or a number from 1 to 1000", |text| match text {
            auto if auto.eq_ignore_ascii_case("auto") => Some(Concurrency::Auto),
            number => number.parse().ok().filter(|limit| (1..=1000).contains(limit)).map(Concurrency::Fixed),
        });
        let rate_limit = target.get("rateLimit").parse("a number of requests a second, such as 200 or 0.5", |text| {
            text.parse().ok().filter(|rate| (0.001..=1e7).contains(rate)).map(|rate| Arc::new(RateLimit::new(rate)))
        });
        Self { concurrency: concurrency.unwrap_or_default(), rate_limit, max_batch_rows, ..Self::default() }
    }
}

/// A crash resends at most this many rows or `MAX_UNCOMMITTED_BATCHES` batches, whichever is larger.
const MAX_UNCOMMITTED_ROWS: usize = 1000;
const MAX_UNCOMMITTED_BATCHES: usize = 64;

/// Returns the maximum number of rows that are sent but uncommitted, and therefore that a crash can resend.
pub fn get_max_uncommitted_rows(limits: &RequestLimits) -> usize {
    MAX_UNCOMMITTED_ROWS.max(MAX_UNCOMMITTED_BATCHES * limits.max_batch_rows)
}
