//! The start of the next poll, which rereads the newest rows in the same statement as the new ones. A row that
//! committed late is then read together with its successors and sent first, which preserves its session's order.

use std::collections::VecDeque;

use super::slider_value::{MIN_BOUND, SliderValue};
use super::value_type::SliderValueType;

const MAX_ROWS: usize = 2000;

/// Tracks at most `MAX_ROWS` rows to reread.
pub struct Overlap {
    /// The lowest slider value that the next poll rereads.
    pub from: SliderValue,
    /// The slider values of the last rows that this poll read, in ascending order.
    recent_values: VecDeque<SliderValue>,
}

impl Default for Overlap {
    fn default() -> Self {
        Self { from: MIN_BOUND, recent_values: VecDeque::new() }
    }
}

impl Overlap {
    /// `slider_values` must be in ascending order, and none may be in the future.
    pub fn add_values(&mut self, slider_values: &[SliderValue]) {
        let Some(first_value) = slider_values.first() else { return };
        self.recent_values.truncate(self.recent_values.partition_point(|slider_value| slider_value < first_value));
        self.recent_values.extend(&slider_values[slider_values.len().saturating_sub(MAX_ROWS + 1)..]);
        self.recent_values.drain(..self.recent_values.len().saturating_sub(MAX_ROWS + 1));
    }

    /// Updates `from`, reserving half of a page for new rows, since two pages would be two statements.
    pub fn end_poll(&mut self, page_row_limit: usize, value_type: SliderValueType) {
        if let Some(excluded_value) =
            std::mem::take(&mut self.recent_values).iter().nth_back(MAX_ROWS.min(page_row_limit / 2))
        {
            self.from = value_type.get_next_value(*excluded_value);
        }
    }
}
