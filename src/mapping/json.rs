//! Converts between cells and JSON text without a parsed tree, in which a long id or a price would lose digits.

use std::borrow::Cow;

use serde_json::value::RawValue;

use crate::row::{Value, ValueKind};

/// Appends `text` as a JSON string, with its quotes.
#[inline]
pub fn write_string(output: &mut Vec<u8>, text: &str) {
    // Most values need no escaping. This branch-free scan vectorizes, and serde_json's byte loop does not.
    if text
        .bytes()
        .fold(false, |needs_escaping, byte| needs_escaping | (byte < 0x20) | (byte == b'"') | (byte == b'\\'))
    {
        return serde_json::to_writer(output, text).expect("writing to memory cannot fail");
    }
    output.reserve(text.len() + 2);
    output.push(b'"');
    output.extend_from_slice(text.as_bytes());
    output.push(b'"');
}

/// Returns `"name":`. Callers compute it once per schema.
pub fn encode_key(name: &str) -> Vec<u8> {
    let mut output = Vec::new();
    write_string(&mut output, name);
    output.push(b':');
    output
}

/// Appends `encoded_key`, the text of `value` as a string, and a comma. Appends nothing if `value` is NULL.
#[inline]
pub fn write_string_member(output: &mut Vec<u8>, encoded_key: &[u8], value: Value) {
    if value.kind != ValueKind::Null {
        output.extend_from_slice(encoded_key);
        write_string(output, value.text);
        output.push(b',');
    }
}

/// Returns the kind and the text of the cell for `value`. Fails if a string has an unpaired surrogate escape.
pub fn parse_cell(value: &RawValue) -> serde_json::Result<(ValueKind, Cow<'_, str>)> {
    let json = value.get();
    Ok(match json.as_bytes()[0] {
        b'"' => (ValueKind::Text, serde_json::from_str::<String>(json)?.into()),
        b'n' => (ValueKind::Null, "".into()),
        b't' | b'f' => (ValueKind::Boolean, json.into()),
        b'{' | b'[' => (ValueKind::Json, json.into()),
        _ => (ValueKind::Number, json.into()),
    })
}

#[cfg(test)]
mod tests {
    use super::write_string;

    #[test]
    fn write_string_matches_serde_json_for_any_length() {
        let mut random = fastrand::Rng::with_seed(1);
        for iteration in 0..3000 {
            let generate_character = |_| match random.usize(..=iteration % 40) {
                0 => random.choice(['"', '\\', '/', 'é', '\u{2028}', '😀']).unwrap(),
                1 => random.char('\0'..='\u{80}'),
                _ => 'a',
            };
            let text: String = (0..iteration % 300).map(generate_character).collect();
            let mut output = b"[".to_vec();
            write_string(&mut output, &text);
            assert_eq!(output, format!("[{}", serde_json::Value::String(text)).as_bytes());
        }
    }
}
