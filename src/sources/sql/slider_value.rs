//! Slider values and their text formats. Each is one exact integer, so that no text from a row or a user reaches SQL.

use chrono::{DateTime, NaiveDate, NaiveDateTime, TimeZone};
use chrono_tz::Tz;
use serde::{Deserialize, Serialize};

/// A fixed-point value: billionths for a number, and nanoseconds since 1970 for a time. Finer digits are rounded down.
pub type SliderValue = i128;

/// The number 1, or one second.
pub const ONE: SliderValue = 1_000_000_000;
/// The resolution of PostgreSQL and MySQL timestamps.
pub const MICROSECOND: SliderValue = 1000;
/// The factor that converts `Millis` to a time value.
pub const MILLISECOND: SliderValue = 1_000_000;
/// One hour, as a difference of time values.
pub const HOUR: SliderValue = 3600 * ONE;
/// 24 hours, regardless of daylight saving time.
pub const DAY: SliderValue = 24 * HOUR;
/// A sentinel below every value.
pub const MIN_BOUND: SliderValue = -MAX_BOUND;
/// A sentinel above every value.
pub const MAX_BOUND: SliderValue = 10_i128.pow(37);

/// The first second of the year 1.
pub const MIN_TIME: SliderValue = -62_135_596_800 * ONE;
/// The last second of the year 9999.
pub const MAX_TIME: SliderValue = 253_402_300_799 * ONE;

/// The half-open range `from..to` of slider values.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Span {
    pub from: SliderValue,
    pub to: SliderValue,
}

impl Span {
    /// The span that contains every value.
    pub const ALL: Self = Self::from_lower_bound(MIN_BOUND);

    /// Returns the span of all values at or above `from`.
    pub const fn from_lower_bound(from: SliderValue) -> Self {
        Self { from, to: MAX_BOUND }
    }

    /// Returns the span of all values below `to`.
    pub const fn from_upper_bound(to: SliderValue) -> Self {
        Self { from: MIN_BOUND, to }
    }

    /// True if `value` is at or above `from`, and below `to`.
    pub fn contains(&self, value: SliderValue) -> bool {
        (self.from..self.to).contains(&value)
    }
}

/// Rounds `value` towards positive infinity, to a multiple of `step`.
pub fn round_up_to_multiple(value: SliderValue, step: SliderValue) -> SliderValue {
    value + (-value).rem_euclid(step)
}

/// Converts `value` without applying a time zone, clamped to the years 1 to 9999.
pub fn to_datetime(value: SliderValue) -> NaiveDateTime {
    let value = value.clamp(MIN_TIME, MAX_TIME);
    let time = DateTime::from_timestamp(value.div_euclid(ONE) as i64, value.rem_euclid(ONE) as u32);
    time.expect("years 1 to 9999 are in range").naive_utc()
}

/// The inverse of `to_datetime`.
fn from_datetime(time: NaiveDateTime) -> SliderValue {
    SliderValue::from(time.and_utc().timestamp()) * ONE + SliderValue::from(time.and_utc().timestamp_subsec_nanos())
}

/// Converts the UTC `instant` to the wall time of `zone`.
pub fn to_wall_time(zone: Tz, instant: SliderValue) -> SliderValue {
    from_datetime(zone.from_utc_datetime(&to_datetime(instant)).naive_local())
}

/// Formats `value` exactly, without trailing zeros.
pub fn format_decimal(value: SliderValue) -> String {
    let sign = if value < 0 { "-" } else { "" };
    let digits = format!("{sign}{}.{:09}", value.abs() / ONE, value.abs() % ONE);
    digits.trim_end_matches('0').trim_end_matches('.').to_owned()
}

/// Parses decimal or scientific notation, rounding down to nine decimal places. Returns `None` for any other text.
pub fn parse_number(text: &str) -> Option<SliderValue> {
    if let Ok(integer_part) = text.parse::<i64>() {
        return Some(SliderValue::from(integer_part) * ONE);
    }
    if text.contains(['e', 'E']) {
        return parse_number(&text.parse::<f64>().ok()?.to_string());
    }
    let (is_negative, unsigned_text) = text.strip_prefix('-').map_or((false, text), |remainder| (true, remainder));
    let (integer_part, fraction) = unsigned_text.split_once('.').unwrap_or((unsigned_text, ""));
    if integer_part.len() + fraction.len() == 0
        || !integer_part.bytes().chain(fraction.bytes()).all(|byte| byte.is_ascii_digit())
    {
        return None;
    }
    let integer_part = integer_part
        .bytes()
        .fold(0, |sum: SliderValue, digit| (sum * 10 + SliderValue::from(digit - b'0')).min(MAX_BOUND / ONE));
    let magnitude = integer_part * ONE + parse_fraction(fraction.as_bytes());
    Some(if is_negative {
        -magnitude - SliderValue::from(fraction.bytes().skip(9).any(|digit| digit != b'0'))
    } else {
        magnitude
    })
}

fn parse_fraction(digits: &[u8]) -> SliderValue {
    (0..9).fold(0, |sum, index| sum * 10 + digits.get(index).map_or(0, |digit| u32::from(digit - b'0'))).into()
}

/// Parses an ISO 8601 date or timestamp, with `T` or a space. Returns its wall time, and its offset if it has one.
pub fn parse_timestamp(text: &str) -> Option<(SliderValue, Option<SliderValue>)> {
    let mut remainder = text.as_bytes();
    let year = take_field(&mut remainder, b"", 2)? * 100 + take_field(&mut remainder, b"", 2)?;
    let date = NaiveDate::from_ymd_opt(
        year as i32,
        take_field(&mut remainder, b"-", 2)?,
        take_field(&mut remainder, b"-", 2)?,
    )?;
    let mut take_time_field = |separators| take_field(&mut remainder, separators, 2).unwrap_or(0);
    let mut wall_time =
        from_datetime(date.and_hms_opt(take_time_field(b"T "), take_time_field(b":"), take_time_field(b":"))?);
    if let Some(digits) = remainder.strip_prefix(b".") {
        let length = digits.iter().take_while(|byte| byte.is_ascii_digit()).count();
        wall_time += parse_fraction(&digits[..length]);
        remainder = &digits[length..];
    }
    remainder = remainder.trim_ascii_start();
    let sign = match remainder {
        [] => return Some((wall_time, None)),
        b"Z" => return Some((wall_time, Some(0))),
        [b'-', ..] => -ONE,
        _ => ONE,
    };
    let mut seconds = take_field(&mut remainder, b"+-", 2)? * 3600;
    seconds += take_field(&mut remainder, b":", 2).or_else(|| take_field(&mut remainder, b"", 2)).unwrap_or(0) * 60;
    seconds += take_field(&mut remainder, b":", 2).unwrap_or(0);
    remainder.is_empty().then_some((wall_time, Some(sign * SliderValue::from(seconds))))
}

/// Consumes one of `separators`, unless that is empty, and then `length` digits.
fn take_field(remainder: &mut &[u8], separators: &[u8], length: usize) -> Option<u32> {
    let separator_length = usize::from(!separators.is_empty());
    let digits = remainder
        .get(separator_length..separator_length + length)
        .filter(|_| separator_length == 0 || separators.contains(&remainder[0]))?;
    let value = digits.iter().try_fold(0, |sum, digit| Some(sum * 10 + char::from(*digit).to_digit(10)?))?;
    *remainder = &remainder[separator_length + length..];
    Some(value)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn numbers_are_exact_and_round_down() {
        assert_eq!(parse_number("18446744073709551615"), Some(SliderValue::from(u64::MAX) * ONE));
        assert_eq!(parse_number("-1.0000000001"), Some(-ONE - 1));
        assert_eq!(parse_number("1.5e3"), Some(1500 * ONE));
        assert_eq!(format_decimal(-ONE / 2), "-0.5");
        assert_eq!([parse_number("1; DROP"), parse_number(""), parse_number("-"), parse_number("one")], [None; 4]);
    }
}
