//! The `split-csv` step: produces one child row for each line of a CSV.

mod action;
mod children;
mod content;
mod dialect;

pub use action::Split;
