//! Listeners without a slider column, which read a query's whole result on each run. A row's id is derived from its run
//! and its content. The seen set contains the delivered rows, so an interrupted run resumes with the remaining rows.

mod last_schedule;
mod progress;
mod reader;
mod runs;
mod source;

pub use runs::{has_position, reposition_source};
pub use source::{FullQuerySource, preview_rows};
