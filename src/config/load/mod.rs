//! Loads HOCON text into a tree of nodes. hocon-parser parses and resolves it; input that it would silently
//! misinterpret is rejected first.
//!
//! Invariant: no error message contains a value, because any value may be a secret that is not yet registered.

mod document;
pub mod environment;
mod lint;
mod parser_errors;
#[cfg(test)]
mod tests;
mod tree;

pub use tree::load_tree;
