//! Templates, JSON bodies and CEL expressions, which mappers and steps share.
//!
//! Invariant: a column's value is always escaped for the context into which it is written.

mod body;
mod expression;
pub mod json;
mod multi_value;
mod template;

pub use body::{BodyTemplate, BoundBody};
pub use expression::{Expression, get_environment, program};
pub use multi_value::MultiValueFormat;
pub use template::{BoundHeaders, BoundUrl, HeaderTemplates, UrlTemplate};
