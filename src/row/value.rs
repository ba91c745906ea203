//! The text of one cell, and the kind of value that it represents.

use serde::{Deserialize, Serialize};

/// The data type that the text of a value represents.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum ValueKind {
    /// The text is empty.
    Null,
    Text,
    /// Exact digits. A database may also return `NaN` or `Infinity`.
    Number,
    /// `true` or `false`.
    Boolean,
    /// An ISO 8601 date or timestamp.
    DateTime,
    /// A JSON document.
    Json,
    /// An unreadable value, whose text is the reason. Its row is dead-lettered only if the value is used.
    Error,
}

/// One cell of a row, borrowed from its batch.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Value<'a> {
    pub kind: ValueKind,
    pub text: &'a str,
}

impl Value<'_> {
    /// The value of a cell that is SQL NULL or missing.
    pub const NULL: Value<'static> = Value { kind: ValueKind::Null, text: "" };
}
