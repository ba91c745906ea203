//! CEL expressions over a row. Column names are resolved to slots at compile time, and a cell is converted only when
//! the evaluation reads it.

mod arithmetic;
mod coercion;
mod evaluator;
mod inferred_type;
mod library;
pub mod program;
mod result;
mod rewrite;
#[cfg(test)]
mod tests;

pub use evaluator::Expression;
pub use library::get_environment;
