//! Row counts by outcome.

use std::ops::AddAssign;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::text;

/// The number of rows with each outcome in a sequence of rows.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct RowCounts {
    #[serde(rename = "delivered")]
    pub delivered_count: u64,
    #[serde(rename = "parked")]
    pub dead_letter_count: u64,
    #[serde(rename = "filtered")]
    pub filtered_count: u64,
    /// The subset of `delivered_count` that the target skipped because of its settings.
    #[serde(default)]
    #[serde(rename = "skipped")]
    pub skipped_count: u64,
}

impl RowCounts {
    /// Skipped rows are counted once, as part of `delivered_count`.
    pub fn get_total(&self) -> u64 {
        self.delivered_count + self.dead_letter_count + self.filtered_count
    }

    /// Returns a log line such as `1,200 rows sent, 3 dead-lettered in 1.2 s`.
    pub fn format_summary(&self, duration: Duration) -> String {
        let mut line = format!("{} sent", text::format_count(self.delivered_count, "row"));
        if self.skipped_count > 0 {
            line += &format!(" ({} skipped)", text::format_number(self.skipped_count));
        }
        for (row_count, label) in [(self.dead_letter_count, "dead-lettered"), (self.filtered_count, "filtered out")] {
            if row_count > 0 {
                line += &format!(", {} {label}", text::format_number(row_count));
            }
        }
        format!("{line} in {}", text::format_duration(duration))
    }
}

impl AddAssign for RowCounts {
    fn add_assign(&mut self, other: Self) {
        self.delivered_count += other.delivered_count;
        self.dead_letter_count += other.dead_letter_count;
        self.filtered_count += other.filtered_count;
        self.skipped_count += other.skipped_count;
    }
}
