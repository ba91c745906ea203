//! Limits the memory that the metadata of one workbook may use.

use crate::codecs::limits::{self, MIB};
use crate::diagnostics::{Error, Result, format_number};

/// Accumulates the estimated allocations of one workbook against a limit.
pub struct MemoryBudget {
    limit_bytes: u64,
    used_bytes: u64,
}

impl MemoryBudget {
    /// The limit is `file_bytes` times `WORKBOOK_MEMORY_RATIO`, clamped to the workbook memory bounds.
    pub fn new(file_bytes: u64) -> Self {
        let mut budget = Self { limit_bytes: limits::MIN_WORKBOOK_MEMORY, used_bytes: 0 };
        budget.raise_limit(file_bytes.saturating_mul(limits::WORKBOOK_MEMORY_RATIO));
        budget
    }

    /// Never lowers the limit, and never raises it above `MAX_WORKBOOK_MEMORY`.
    pub fn raise_limit(&mut self, limit_bytes: u64) {
        self.limit_bytes = limit_bytes.clamp(self.limit_bytes, limits::MAX_WORKBOOK_MEMORY);
    }

    /// Returns 0 once the limit is exceeded.
    pub fn get_remaining_bytes(&self) -> u64 {
        self.limit_bytes.saturating_sub(self.used_bytes)
    }

    /// Fails if `byte_count` more bytes exceed the limit. `content` names the allocation in the error message.
    pub fn reserve_bytes(&mut self, byte_count: u64, content: &str) -> Result<()> {
        self.used_bytes = self.used_bytes.saturating_add(byte_count);
        if self.used_bytes > self.limit_bytes { Err(self.create_error(content)) } else { Ok(()) }
    }

    /// Returns the error for `content` that exceeds the limit.
    pub fn create_error(&self, content: &str) -> Error {
        Error::new(
            format!(
                "the workbook's {content} would exceed the memory limit of {} MiB for a file of this size",
                format_number(self.limit_bytes / MIB as u64)
            ),
            "copy only the table into a new xlsx workbook, or save it as CSV",
        )
    }
}
