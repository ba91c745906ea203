//! Errors, secret redaction, text formatting and listener status.
//!
//! Invariant: no registered secret appears in an `Error`. This layer imports no other.

mod error;
mod monitor;
mod report;
mod row_counts;
pub mod secret;
mod status;
pub mod text;

pub use error::{Error, ErrorCode, Result, convert_join_error, format_root_cause};
pub use monitor::Monitor;
pub use report::{Finding, Report};
pub use row_counts::RowCounts;
pub use secret::Secret;
pub use status::{ActiveError, Component, LATENCY_BOUNDS, Progress, State, Status, format_elapsed_time};
pub use text::{escape_control_characters, format_count, format_number};
