//! Converts cell text to a JSON number, boolean or document, or to a time. Digits are never converted to a float.

use chrono::{DateTime, FixedOffset, NaiveDate, NaiveDateTime, NaiveTime, Utc};

use super::batch::Row;
use crate::diagnostics::text;

/// Appends `text` as a JSON number: without `+`, leading zeros or a bare decimal point. `None` if it is not a number.
pub fn write_number(output: &mut Vec<u8>, text: &str) -> Option<()> {
    let is_digits = |text: &str| text.bytes().all(|byte| byte.is_ascii_digit());
    let text = text.trim();
    let unsigned_text = text.strip_prefix(['+', '-']).unwrap_or(text);
    let (mantissa, exponent) = unsigned_text.split_at(unsigned_text.find(['e', 'E']).unwrap_or(unsigned_text.len()));
    let (integer_part, fraction) = mantissa.split_once('.').unwrap_or((mantissa, ""));
    let has_digits = integer_part.len() + fraction.len() > 0 && is_digits(integer_part) && is_digits(fraction);
    if !has_digits || !(exponent.is_empty() || exponent[1..].parse::<i32>().is_ok()) {
        return None;
    }
    let integer_part = integer_part.trim_start_matches('0');
    let sign = if text.starts_with('-') { "-" } else { "" };
    let decimal_point = if fraction.is_empty() { "" } else { "." };
    for part in [sign, if integer_part.is_empty() { "0" } else { integer_part }, decimal_point, fraction, exponent] {
        output.extend_from_slice(part.as_bytes());
    }
    Some(())
}

/// Accepts `true`, `yes`, `1`, `false`, `no` and `0`, ignoring case and surrounding whitespace.
pub fn parse_boolean(text: &str) -> Option<bool> {
    let is_one_of = |words: [&str; 3]| words.iter().any(|word| word.eq_ignore_ascii_case(text.trim()));
    let value = is_one_of(["true", "yes", "1"]);
    (value || is_one_of(["false", "no", "0"])).then_some(value)
}

/// Appends `true` or `false`. Returns `None` if `parse_boolean` rejects `text`.
pub fn write_boolean(output: &mut Vec<u8>, text: &str) -> Option<()> {
    parse_boolean(text).map(|value| output.extend_from_slice(if value { b"true" } else { b"false" }))
}

/// Appends the JSON document `text` without its line breaks. Returns `None` if it is not valid JSON.
pub fn write_document(output: &mut Vec<u8>, text: &str) -> Option<()> {
    serde_json::from_str::<serde::de::IgnoredAny>(text).ok()?;
    // In valid JSON, a line break can occur only as whitespace between tokens.
    output.extend(text.trim().bytes().filter(|byte| !matches!(byte, b'\n' | b'\r')));
    Some(())
}

/// Like `parse_time_with_offset`, but converts the result to UTC.
pub fn parse_time(text: &str) -> Option<DateTime<Utc>> {
    parse_time_with_offset(text).map(|time| time.to_utc())
}

/// Parses an ISO 8601 date or timestamp, with `T` or a space as the separator. The default offset is UTC.
pub fn parse_time_with_offset(text: &str) -> Option<DateTime<FixedOffset>> {
    let text = text.trim();
    // A two-digit year would otherwise be parsed as a year in the first century.
    text.as_bytes().get(..4).filter(|year| year.iter().all(u8::is_ascii_digit))?;
    let parse_local_time = || match text.split_once(['T', ' ']) {
        Some((date, time)) => Some(NaiveDateTime::new(date.parse().ok()?, time.parse().ok()?)),
        None => Some(text.parse::<NaiveDate>().ok()?.and_time(NaiveTime::MIN)),
    };
    parse_local_time().map(|time| time.and_utc().fixed_offset()).or_else(|| text.parse().ok())
}

/// Describes the input of `write_number`, for `format_type_mismatch`.
pub const EXPECTED_NUMBER: &str = "a number such as 12.5";
/// Describes the input of `write_boolean`, for `format_type_mismatch`.
pub const EXPECTED_BOOLEAN: &str = "true, false, yes, no, 1 or 0";
/// Describes the input of `write_document`, for `format_type_mismatch`.
pub const EXPECTED_DOCUMENT: &str = "JSON";
/// Describes the input of `parse_time`, for `format_type_mismatch`.
pub const EXPECTED_TIME: &str = "a time such as 2026-05-01T10:00:00Z";

/// Returns the dead letter reason for a `row` whose value in `column` does not have the `expected` format.
pub fn format_type_mismatch(row: Row, column: usize, expected: &str) -> String {
    let name = &row.get_schema().columns[column].name;
    let value = text::truncate_text(row.get(column).text, 80);
    format!("the column \"{name}\" contains \"{value}\", which is not {expected}")
}

#[cfg(test)]
mod tests {
    use super::*;

    fn write_to_string(write: fn(&mut Vec<u8>, &str) -> Option<()>, text: &str) -> Option<String> {
        let mut output = Vec::new();
        write(&mut output, text).map(|()| String::from_utf8(output).unwrap())
    }

    #[test]
    fn write_number_preserves_digits() {
        let long_number = "12345678901234567890.123456789010";
        for (text, json) in
            [("007", "7"), ("+.50", "0.50"), ("-5.", "-5"), ("1E-07", "1E-07"), (long_number, long_number)]
        {
            assert_eq!(write_to_string(write_number, text).as_deref(), Some(json));
        }
        for text in ["", "-", ".", "1,5", "1e", "NaN", "Infinity", "0x10", "1 2", "--1", "1.2.3"] {
            assert_eq!(write_to_string(write_number, text), None, "{text}");
        }
    }

    #[test]
    fn accepted_number_is_valid_json_with_equal_value() {
        let mut random = fastrand::Rng::with_seed(3);
        for _ in 0..20_000 {
            let text: String = (0..random.usize(..6))
                .map(|_| random.choice(['0', '0', '1', '9', '+', '-', '.', 'e']).unwrap())
                .collect();
            let json = write_to_string(write_number, &text);
            assert_eq!(json.as_ref().map(|json| json.parse::<f64>().unwrap()), text.parse().ok(), "{text}");
            assert!(json.is_none_or(|json| write_to_string(write_document, &json).is_some()), "{text}");
        }
    }

    #[test]
    fn parse_time_accepts_only_iso_8601() {
        let equivalent_times =
            ["2026-05-01", "2026-05-01 00:00", "2026-05-01T00:00:00.000Z", "2026-05-01 03:00:00+03:00"];
        assert_eq!(
            equivalent_times.map(|text| parse_time(text).map(|time| time.timestamp())),
            [Some(1_777_593_600); 4]
        );
        assert_eq!(["01-05-26", "01/05/2026", "0000-00-00", "2026-02-30", "10:00:00"].map(parse_time), [None; 5]);
    }
}
