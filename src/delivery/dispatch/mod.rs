//! Selects the rows of each request, and handles its outcome. It does no I/O, and the current time is a parameter.

mod dispatcher;
mod job;
mod rejections;

pub use dispatcher::{DispatchBudget, Dispatcher};
pub use job::{DispatchDecision, Job, REJECTION_REASON};
