//! Schedules a listener's polls, at an interval or by a cron expression.
//!
//! Invariant: runs never overlap, because the listener waits for the next poll only after the previous one has ended.
//! All occurrences that were missed in the meantime are coalesced into one run. This also applies across a restart:
//! the state key `schedule` stores the expression and the start time of the last fully delivered run.

mod alarm;
mod cron;
mod timer;

pub use timer::{PollTimer, Schedule};
