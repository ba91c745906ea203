//! Converts a CEL value to a cell.

use std::borrow::Cow;

use base64::Engine;
use cel::Value;
use cel::common::types::{CelBool, CelInt, CelString};
use cel::common::value::Val;
use cel::objects::Key;
use chrono::SecondsFormat;

use crate::row::{Batch, ValueKind};

/// 2^53. A double represents every integer below it exactly.
pub const EXACT_INTEGER_LIMIT: f64 = 9_007_199_254_740_992.0;
const MAX_TEXT_BYTES: usize = 64 << 20;

/// Appends `value` to the current row of `output`. Fails if it has no cell type or exceeds `MAX_TEXT_BYTES`.
pub fn write_value(value: &dyn Val, output: &mut Batch) -> Result<(), String> {
    let mut digits = itoa::Buffer::new();
    let (kind, text) = if let Some(text) = value.downcast_ref::<CelString>() {
        (ValueKind::Text, Cow::Borrowed(text.inner()))
    } else if let Some(boolean) = value.downcast_ref::<CelBool>() {
        (ValueKind::Boolean, Cow::Borrowed(if *boolean.inner() { "true" } else { "false" }))
    } else if let Some(integer) = value.downcast_ref::<CelInt>() {
        (ValueKind::Number, Cow::Borrowed(digits.format(*integer.inner())))
    } else {
        let (kind, text) = to_cell(&Value::try_from(value).map_err(|error| error.to_string())?)?;
        (kind, Cow::Owned(text))
    };
    if text.len() > MAX_TEXT_BYTES {
        return Err("its result is longer than 64 MiB".into());
    }
    output.push(kind, &text);
    Ok(())
}

fn to_cell(value: &Value) -> Result<(ValueKind, String), String> {
    Ok(match value {
        Value::Null => (ValueKind::Null, String::new()),
        Value::String(text) => (ValueKind::Text, text.to_string()),
        Value::Bool(boolean) => (ValueKind::Boolean, boolean.to_string()),
        Value::Int(integer) => (ValueKind::Number, integer.to_string()),
        Value::UInt(integer) => (ValueKind::Number, integer.to_string()),
        Value::Float(number) => (ValueKind::Number, format_decimal(*number)?),
        Value::Bytes(bytes) => (ValueKind::Text, base64::prelude::BASE64_STANDARD.encode(&**bytes)),
        Value::Timestamp(time) => (ValueKind::DateTime, time.to_rfc3339_opts(SecondsFormat::AutoSi, true)),
        Value::Duration(time) => (ValueKind::Text, format!("{}s", format_decimal(time.as_seconds_f64())?)),
        Value::List(items) => {
            (ValueKind::Json, format!("[{}]", items.iter().map(to_json).collect::<Result<Vec<_>, _>>()?.join(",")))
        }
        Value::Map(map) => {
            let format_member =
                |(key, value): (&Key, &Value)| Ok(format!("{}:{}", quote_string(&key.to_string()), to_json(value)?));
            let mut members = map.map.iter().map(format_member).collect::<Result<Vec<_>, String>>()?;
            // A map is unordered, but the body must be deterministic to keep its idempotency key.
            members.sort();
            (ValueKind::Json, format!("{{{}}}", members.join(",")))
        }
        other => return Err(format!("the result is a {}, which cannot be stored in a column", other.type_of())),
    })
}

fn to_json(value: &Value) -> Result<String, String> {
    Ok(match to_cell(value)? {
        (ValueKind::Null, _) => "null".to_owned(),
        (ValueKind::Text | ValueKind::DateTime, text) => quote_string(&text),
        (_, text) => text,
    })
}

fn quote_string(text: &str) -> String {
    serde_json::Value::from(text).to_string()
}

/// Formats `number` with 15 significant digits and no exponent, so that 0.1 + 0.2 is 0.3. Fails unless it is finite.
pub fn format_decimal(number: f64) -> Result<String, String> {
    if !number.is_finite() {
        return Err(format!("the result is {number}, for example after a division by zero"));
    }
    // Adding zero turns -0 into 0.
    let shortest_text = (number + 0.0).to_string();
    if shortest_text.len() <= 15 || (number.fract() == 0.0 && number.abs() < EXACT_INTEGER_LIMIT) {
        return Ok(shortest_text);
    }
    Ok(format!("{number:.14e}").parse::<f64>().map_or(shortest_text, |rounded_number| rounded_number.to_string()))
}
