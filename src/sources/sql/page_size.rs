//! Selects the number of rows to request for each page.

use std::time::{Duration, Instant};

use super::page::{MAX_MEMORY_BYTES, Page};

const INITIAL_PAGE_ROWS: usize = 1000;
const MAX_IN_MEMORY_PAGE_ROWS: usize = 8000;
const MAX_PAGE_ROWS: usize = 1_000_000;
/// A query with a longer latency to its first row is sorting the table, so fewer and larger pages are faster.
const SORT_LATENCY_THRESHOLD: Duration = Duration::from_millis(100);
const LATENCY_MICROS_PER_ROW: u128 = 10;

/// The row limit of the next page, which adapts to row size and query latency.
pub struct PageSize(usize);

impl Default for PageSize {
    fn default() -> Self {
        Self(INITIAL_PAGE_ROWS)
    }
}

impl PageSize {
    /// Returns `query_limit`, the query's own limit, clamped; or else the adaptive size.
    pub fn get_row_limit(&self, query_limit: Option<usize>) -> usize {
        query_limit.map_or(self.0, |limit| limit.clamp(2, MAX_PAGE_ROWS))
    }

    /// Sets the size from a full `page`, whose query began at `started_at`.
    pub fn adapt_to_page(&mut self, page: &Page, started_at: Instant) {
        let latency = page.first_row_at.map_or(Duration::ZERO, |first_row_at| first_row_at - started_at);
        let memory_row_limit =
            (page.row_count * (MAX_MEMORY_BYTES * 3 / 4) / page.byte_count.max(1)).clamp(2, MAX_IN_MEMORY_PAGE_ROWS);
        let latency_row_limit =
            if latency > SORT_LATENCY_THRESHOLD { (latency.as_micros() / LATENCY_MICROS_PER_ROW) as usize } else { 0 };
        self.0 = memory_row_limit.max(latency_row_limit).min(self.0 * 4).min(MAX_PAGE_ROWS);
    }
}
