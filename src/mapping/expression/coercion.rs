//! Coerces a cell's text to the CEL type that its context in an expression requires.

use std::collections::HashMap;
use std::sync::Arc;

use cel::common::types::{CelBool, CelDouble, CelInt, CelNull, CelString, CelTimestamp};
use cel::common::value::{CowVal, Val};
use serde_json::value::RawValue;

use super::result;
use crate::row::{Value, ValueKind, typed};

/// The conversion of a cell. NULL is always `null`; so is an empty cell if a number, date or boolean is expected.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Coercion {
    Text,
    /// The text of a cell that may be the expression's result.
    Verbatim,
    /// Text, unless the source typed the cell as JSON.
    TextOrJson,
    /// The type that the source assigned.
    SourceType,
    /// An int if the text is one, and otherwise a double.
    Number,
    Double,
    /// An operand of an ambiguous `+`: a double if the source typed it as a number, and otherwise text.
    NumberOrText,
    Boolean,
    Timestamp,
    Json,
    /// True if the column exists and is not NULL.
    Presence,
    /// Not a cell, but the result of `rowNumber()`.
    RowNumber,
    /// Compared with the cell in another slot.
    Comparison {
        other_slot: usize,
        is_ordered: bool,
    },
}

const MAX_JSON_DEPTH: usize = 128;
const NOT_A_NUMBER_MESSAGE: &str = "is not a number";

impl Coercion {
    /// Selects the coercion for comparing two cells: 9 is less than 10, and a typed 7 equals "007". Equality of two
    /// strings is textual, because they may be codes. A number is never ordered as text, or "" would be less than it.
    pub fn from_operands(left: Option<Value>, right: Option<Value>, is_ordered: bool) -> Self {
        let is_numeric_pair = left.zip(right).is_some_and(|(left, right)| match is_ordered {
            true => is_numeric(left.text) || is_numeric(right.text),
            false => {
                (left.kind == ValueKind::Number || right.kind == ValueKind::Number)
                    && [left, right].iter().all(|cell| parse_number(cell.text.trim()).is_ok())
            }
        });
        if is_numeric_pair { Self::Number } else { Self::Text }
    }

    /// An error is a message fragment, to which the caller prepends a description of `cell`.
    pub fn convert_cell<'a>(self, cell: Option<Value<'a>>) -> Result<CowVal<'a, 'a>, &'static str> {
        let Value { kind, text } = match cell {
            _ if self == Self::Presence => {
                return Ok(to_cel_bool(cell.is_some_and(|cell| cell.kind != ValueKind::Null)));
            }
            cell => cell.ok_or("is missing")?,
        };
        let trimmed_text = text.trim();
        match (self, kind) {
            (_, ValueKind::Error) => Err("cannot be read"),
            (_, ValueKind::Null) => Ok(CowVal::owned(CelNull)),
            (Self::Number | Self::Double | Self::Boolean | Self::Timestamp | Self::Json, _)
                if trimmed_text.is_empty() =>
            {
                Ok(CowVal::owned(CelNull))
            }
            (Self::Number, _) | (Self::SourceType, ValueKind::Number) => parse_number(trimmed_text),
            (Self::Double, _) | (Self::NumberOrText, ValueKind::Number) => {
                Ok(CowVal::owned(CelDouble::from(parse_double(trimmed_text)?)))
            }
            (Self::Boolean, _) | (Self::SourceType, ValueKind::Boolean) => {
                typed::parse_boolean(trimmed_text).map(to_cel_bool).ok_or("is neither true nor false")
            }
            (Self::Timestamp, _) => {
                let time = typed::parse_time_with_offset(trimmed_text)
                    .ok_or("is not an ISO date; read it with date(column, format)")?;
                Ok(CowVal::owned(CelTimestamp::from(time)))
            }
            (Self::Json, _) | (Self::TextOrJson | Self::SourceType, ValueKind::Json) => {
                parse_json(text).ok_or("is not JSON")
            }
            _ => Ok(CowVal::owned(CelString::from(text))),
        }
    }
}

fn to_cel_bool<'a>(value: bool) -> CowVal<'a, 'a> {
    CowVal::owned(CelBool::from(value))
}

/// True if `text`, without surrounding whitespace, is a finite number.
pub fn is_numeric(text: &str) -> bool {
    text.trim().parse().is_ok_and(f64::is_finite)
}

fn parse_number<'a>(text: &str) -> Result<CowVal<'a, 'a>, &'static str> {
    match text.parse::<i64>() {
        Ok(integer) => Ok(CowVal::owned(CelInt::from(integer))),
        Err(_) => Ok(CowVal::owned(CelDouble::from(parse_double(text)?))),
    }
}

/// Rejects an integer that a double cannot represent exactly, because it is likely an id.
pub fn parse_double(text: &str) -> Result<f64, &'static str> {
    match text.parse::<f64>() {
        Ok(value) if !value.is_finite() => Err(NOT_A_NUMBER_MESSAGE),
        Ok(value) if value.abs() >= result::EXACT_INTEGER_LIMIT && !text.contains(['.', 'e', 'E']) => {
            Err("has too many digits for a double; use int() for up to 18, or treat it as text")
        }
        result => result.map_err(|_| NOT_A_NUMBER_MESSAGE),
    }
}

fn parse_json<'a>(text: &str) -> Option<CowVal<'a, 'a>> {
    let value = from_json(serde_json::from_str(text).ok()?, MAX_JSON_DEPTH)?;
    Some(CowVal::Owned(Box::<dyn Val>::try_from(value).ok()?))
}

/// Converts raw JSON, because a parsed tree rounds long ids. An integer that overflows an int becomes a string.
fn from_json(value: &RawValue, remaining_depth: usize) -> Option<cel::Value> {
    let (text, convert_child) = (value.get(), |value| from_json(value, remaining_depth.checked_sub(1)?));
    Some(match text.as_bytes().first()? {
        b'n' => cel::Value::Null,
        b't' | b'f' => cel::Value::Bool(text == "true"),
        b'"' => cel::Value::String(Arc::new(serde_json::from_str(text).ok()?)),
        b'[' => {
            let items: Vec<&RawValue> = serde_json::from_str(text).ok()?;
            cel::Value::List(Arc::new(items.into_iter().map(convert_child).collect::<Option<_>>()?))
        }
        b'{' => {
            let members: HashMap<String, &RawValue> = serde_json::from_str(text).ok()?;
            let map = members.into_iter().map(|(key, value)| Some((key.into(), convert_child(value)?)));
            cel::Value::Map(cel::objects::Map { map: Arc::new(map.collect::<Option<_>>()?) })
        }
        _ => match (text.parse(), parse_double(text)) {
            (Ok(integer), _) => cel::Value::Int(integer),
            (_, Ok(number)) => cel::Value::Float(number),
            _ => cel::Value::String(Arc::new(text.to_owned())),
        },
    })
}
