//! Loads a HOCON file into a tree of located values. Each source, step and target parses its own keys through
//! `Section`.
//!
//! Invariant: a load reports every error with its location, and a key that no parser reads is an error.

mod file;
mod load;
mod node;
mod section;
pub mod units;
mod url;

pub use file::{get_base_directory, get_default_file, get_shadowed_file_warning, parse_file};
pub use load::environment;
pub use node::{ConfigError, Location, Node, Value};
pub use section::{ParseContext, Section, Setting};
pub use url::{
    build_basic_auth_header, create_placeholder_url, is_sensitive_name, parse_url, parse_url_text, redact_url,
    take_credentials,
};
