//! A resolved configuration, as a tree in which every value has its source location.

use std::fmt;
use std::hash::{Hash, Hasher};
use std::path::Path;
use std::sync::Arc;

/// A file and a 1-based line number.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Location {
    pub file: Arc<Path>,
    pub line: usize,
}

impl fmt::Display for Location {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", self.file.display(), self.line)
    }
}

/// A value with the location at which it was defined.
#[derive(Clone, Debug)]
pub struct Node {
    pub value: Value,
    pub location: Location,
}

/// A HOCON value after substitution.
#[derive(Clone, Debug, Hash)]
pub enum Value {
    Null,
    Text(String),
    /// The source text, so that `007` keeps its leading zeros.
    Number(String),
    Boolean(bool),
    List(Vec<Node>),
    Object(Vec<(String, Node)>),
    /// Depends on this unset `${NAME}`. It is an error only if the value is read.
    Unset(String),
}

/// Excludes the location, so that moving a listener within the file does not change its fingerprint.
impl Hash for Node {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.value.hash(state);
    }
}

/// An error in the configuration. Errors sort by file and line.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, thiserror::Error)]
#[error("{location}: {message}. Fix: {fix}")]
pub struct ConfigError {
    pub location: Location,
    pub message: String,
    pub fix: String,
}
