//! Converts a database's text output to the exact text of an event.

use base64::Engine;
use base64::engine::general_purpose::STANDARD;

use crate::row::{Batch, Value, ValueKind};

const NOT_BOOLEAN_SUFFIX: &str = " is not a boolean, which tinyInt1isBit=true in `connection.url` requires";

/// How a column's bytes are interpreted.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ValueFormat {
    Text,
    Number,
    Boolean,
    /// MySQL's `TINYINT(1)`, which stores any small integer and often represents a boolean.
    TinyInt1 {
        is_boolean: bool,
    },
    /// A date, or a timestamp with or without an offset.
    DateTime,
    Json,
    Binary,
    /// Binary, as `\x` and hexadecimal digits.
    Hex,
    /// An unsigned integer, as big-endian bytes.
    Bits,
}

/// One value as a driver returns it.
#[derive(Clone, Copy, Debug)]
pub enum RawValue<'a> {
    Null,
    /// In its column's `ValueFormat`.
    Text(&'a [u8]),
    /// `Number` and `Binary` are for databases whose types belong to values instead of columns.
    Number(&'a str),
    Binary(&'a [u8]),
    /// A value that could not be decoded, with the reason. Its row is dead-lettered if the value is used.
    Invalid(&'static str),
}

/// Appends `raw_value` to the current row of `batch`. An invalid value becomes a cell of the error kind.
#[inline]
pub fn push_value(batch: &mut Batch, value_format: ValueFormat, raw_value: RawValue) {
    let (value_format, bytes) = match raw_value {
        RawValue::Null => return batch.push(ValueKind::Null, ""),
        RawValue::Invalid(reason) => return batch.push(ValueKind::Error, reason),
        RawValue::Number(text) if value_format == ValueFormat::Boolean => (value_format, text.as_bytes()),
        RawValue::Number(text) => return batch.push(ValueKind::Number, text),
        RawValue::Binary(bytes) => (ValueFormat::Binary, bytes),
        RawValue::Text(bytes) => (value_format, bytes),
    };
    let push_base64 = |batch: &mut Batch, bytes: &[u8]| {
        batch.push_formatted_value(ValueKind::Text, |output| STANDARD.encode_string(bytes, output))
    };
    match (value_format, bytes) {
        (ValueFormat::Binary, _) => push_base64(batch, bytes),
        (ValueFormat::Hex, [b'\\', b'x', digits @ ..]) => {
            batch.push_formatted_value(ValueKind::Text, |output| convert_hex_to_base64(digits, output))
        }
        (ValueFormat::Bits, _) => {
            let number = bytes.iter().fold(0_u64, |number, byte| number << 8 | u64::from(*byte));
            batch.push(ValueKind::Number, itoa::Buffer::new().format(number));
        }
        (ValueFormat::Boolean | ValueFormat::TinyInt1 { is_boolean: true }, b"t" | b"1") => {
            batch.push(ValueKind::Boolean, "true")
        }
        (ValueFormat::Boolean | ValueFormat::TinyInt1 { is_boolean: true }, b"f" | b"0") => {
            batch.push(ValueKind::Boolean, "false")
        }
        _ => match (value_format, str::from_utf8(bytes)) {
            (_, Err(_)) => batch.push(ValueKind::Error, "its bytes are not valid UTF-8 text"),
            (ValueFormat::TinyInt1 { is_boolean: true }, Ok(text)) => {
                batch.push_formatted_value(ValueKind::Error, |output| output.extend([text, NOT_BOOLEAN_SUFFIX]))
            }
            (ValueFormat::Number | ValueFormat::TinyInt1 { .. }, Ok(text)) => batch.push(ValueKind::Number, text),
            (ValueFormat::Json, Ok(text)) => batch.push(ValueKind::Json, text),
            (ValueFormat::DateTime, Ok(text)) => push_time(batch, text),
            (_, Ok(text)) => batch.push(ValueKind::Text, text),
        },
    }
}

/// The value that a `TINYINT(1)` contributes to a row's identity. Stored identities depend on it, so it is the same
/// whether the column is sent as a number or as a boolean.
pub fn normalize_tinyint1(value: Value) -> Value {
    match value.text {
        "" => value,
        "0" => Value { kind: ValueKind::Boolean, text: "false" },
        "1" => Value { kind: ValueKind::Boolean, text: "true" },
        text => Value { kind: ValueKind::Text, text: text.strip_suffix(NOT_BOOLEAN_SUFFIX).unwrap_or(text) },
    }
}

/// Decodes pairs of hexadecimal digits. An invalid digit is read as 0.
pub fn decode_hex(digits: &[u8]) -> impl Iterator<Item = u8> {
    let parse_digit = |digit: u8| char::from(digit).to_digit(16).unwrap_or(0) as u8;
    digits.as_chunks().0.iter().map(move |&[high, low]| parse_digit(high) << 4 | parse_digit(low))
}

fn convert_hex_to_base64(digits: &[u8], output: &mut String) {
    // A multiple of three bytes, so that only the last chunk is padded.
    let mut bytes = [0; 96];
    for chunk in digits.chunks(2 * bytes.len()) {
        bytes.iter_mut().zip(decode_hex(chunk)).for_each(|(byte, decoded_byte)| *byte = decoded_byte);
        STANDARD.encode_string(&bytes[..chunk.len() / 2], output);
    }
}

/// Appends a date or timestamp in ISO 8601 format. Any other text, such as `infinity`, is appended unchanged.
fn push_time(batch: &mut Batch, text: &str) {
    match text.as_bytes() {
        [_, _, _, _, b'-', _, _, b'-', _, _] => batch.push(ValueKind::DateTime, text),
        [_, _, _, _, b'-', _, _, b'-', _, _, b' ' | b'T', _, _, b':', _, _, b':', _, b'0'..=b'9', tail @ ..]
            if !tail.ends_with(b"BC") =>
        {
            let fraction_length = tail.iter().take_while(|byte| matches!(byte, b'.' | b'0'..=b'9')).count();
            let (fraction, offset) = text[19..].split_at(fraction_length);
            batch.push_formatted_value(ValueKind::DateTime, |output| {
                output.push_str(&text[..10]);
                output.push('T');
                output.push_str(&text[11..19]);
                output.push_str(fraction.trim_end_matches('0').trim_end_matches('.'));
                output.push_str(offset);
                if offset.len() == 3 && offset.starts_with(['+', '-']) {
                    output.push_str(":00");
                }
            });
        }
        _ => batch.push(ValueKind::Text, text),
    }
}
