//! The user's query: its placeholders, and the order and limit that paging replaces.
//!
//! Invariant: the pages together contain exactly the query's rows. A query for which `pushdown` cannot prove that is
//! rejected, and the error suggests a replacement.

mod barriers;
mod expression;
mod items;
mod last_schedule;
mod operand_types;
mod parser;
mod placeholders;
mod pushdown;
mod row_limit;
mod scope;
mod slider_metadata;
mod statement;
mod syntax;
#[cfg(test)]
mod tests;
mod tokens;
mod validation;
mod violation;
mod volatile;
mod walk;

pub use items::{Role, find_items};
pub use last_schedule::LowerBound;
pub use operand_types::TypeProbe;
pub use placeholders::LAST_SCHEDULE;
pub use scope::OutputColumn;
pub use slider_metadata::SliderMetadata;
pub use statement::{PagedQuery, Query};
pub use tokens::{SqlToken, find_closing_bracket, tokenize_sql};
pub use walk::{WalkEvent, walk_tree};
