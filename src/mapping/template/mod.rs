//! Text with `{column}` placeholders, in which `{{` and `}}` are escaped braces and `{'text'}` is literal text.
//! Column names are resolved to indexes once per schema.
//!
//! `UrlTemplate` and `HeaderTemplates` add the validation and escaping that prevent injection through a value.

mod header;
#[cfg(test)]
mod tests;
mod text;
mod url;

pub use header::{BoundHeaders, HeaderTemplates};
pub use text::{BoundTemplate, Template};
pub use url::{BoundUrl, UrlTemplate};
