//! The static types of values and functions, which are inferred before any row is read.

use super::coercion::Coercion;

/// The compile-time type of a subexpression.
#[derive(Clone, Debug, PartialEq)]
pub enum InferredType {
    /// The value of one of these slots, or their sum, whose coercion is not yet determined.
    Cells(Vec<usize>),
    Int,
    Double,
    /// An int or a double.
    Number,
    Text,
    Boolean,
    Timestamp,
    Duration,
    Null,
    List(Box<InferredType>),
    Unknown,
}

impl InferredType {
    /// Returns the coercion for a cell that is compared with this type, or `None` if the type implies none.
    pub fn get_coercion(&self) -> Option<Coercion> {
        match self {
            Self::Int | Self::Double | Self::Number => Some(Coercion::Number),
            Self::Text => Some(Coercion::Text),
            Self::Boolean => Some(Coercion::Boolean),
            Self::Timestamp => Some(Coercion::Timestamp),
            _ => None,
        }
    }
}

/// Returns the coercion for the first argument of `function`, and its result type.
pub fn get_signature(function: &str) -> (Coercion, InferredType) {
    match function {
        "int" | "uint" => (Coercion::SourceType, InferredType::Int),
        "double" | "number" => (Coercion::Text, InferredType::Double),
        "bool" => (Coercion::Boolean, InferredType::Boolean),
        "type" | "dyn" => (Coercion::SourceType, InferredType::Unknown),
        "size" | "indexOf" | "lastIndexOf" => (Coercion::TextOrJson, InferredType::Int),
        "timestamp" => (Coercion::Timestamp, InferredType::Timestamp),
        "date" | "now" => (Coercion::Text, InferredType::Timestamp),
        "duration" => (Coercion::Text, InferredType::Duration),
        "formatDate" => (Coercion::Timestamp, InferredType::Text),
        "contains" | "startsWith" | "endsWith" | "matches" => (Coercion::Text, InferredType::Boolean),
        "string" | "trim" | "lowerAscii" | "upperAscii" | "replace" | "substring" | "charAt" | "format" | "sha256" => {
            (Coercion::Text, InferredType::Text)
        }
        "join" => (Coercion::Json, InferredType::Text),
        "split" => (Coercion::Text, InferredType::List(Box::new(InferredType::Text))),
        "math.round" | "math.ceil" | "math.floor" | "math.trunc" | "math.sqrt" => {
            (Coercion::Double, InferredType::Double)
        }
        _ if function.starts_with("math.") => (Coercion::Double, InferredType::Unknown),
        _ if function.starts_with("get") => (Coercion::Timestamp, InferredType::Int),
        _ => (Coercion::TextOrJson, InferredType::Unknown),
    }
}
