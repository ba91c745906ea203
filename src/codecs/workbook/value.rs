//! Converts the stored value of a cell to text.

use std::fmt::Write;

use calamine::{DataRef, ExcelDateTime, ExcelDateTimeType};

use super::integers::MIN_INEXACT_INTEGER;
use super::number_format::NumberFormat;
use crate::row::ValueKind;

/// The precision of a spreadsheet. Further digits are floating-point rounding error.
const MAX_SIGNIFICANT_DIGITS: usize = 15;

/// A float above 2^53 with more significant digits than this is treated as a truncated id, not a round number.
const MAX_ROUND_NUMBER_DIGITS: usize = 12;

/// Appends the text of `cell` to `output` and returns its kind. `is_1904` selects the 1904 date system.
#[inline]
pub fn write_cell(cell: &Cell, is_1904: bool, output: &mut String) -> ValueKind {
    let number_format = cell.number_format;
    let write_float = |value: f64, output: &mut String| match &cell.digits {
        _ if number_format.is_temporal() => {
            write_date(&ExcelDateTime::new(value, ExcelDateTimeType::DateTime, is_1904), number_format, output)
        }
        Some(digits) => {
            output.push_str(digits);
            pad_number(output.len() - digits.trim_start_matches('-').len(), number_format, output)
        }
        None => write_number(value, number_format, output),
    };
    let mut append_text = |kind, text: &str| {
        output.push_str(text);
        kind
    };
    match &cell.value {
        DataRef::SharedString(text) => append_text(ValueKind::Text, text),
        DataRef::String(text) => append_text(ValueKind::Text, text),
        DataRef::Empty if number_format == NumberFormat::Uncalculated => {
            append_text(ValueKind::Error, "its formula was saved without a result; open the workbook and save it again")
        }
        DataRef::Empty => ValueKind::Text,
        DataRef::Bool(boolean) => append_text(ValueKind::Boolean, if *boolean { "true" } else { "false" }),
        DataRef::Error(error) => append_text(ValueKind::Error, &format!("the cell contains the error {error}")),
        DataRef::Int(integer) => write_float(*integer as f64, output),
        DataRef::Float(float) => write_float(*float, output),
        DataRef::DateTime(serial) if matches!(number_format, NumberFormat::Number | NumberFormat::Padded(_)) => {
            write_float(serial.as_f64(), output)
        }
        DataRef::DateTime(serial) => write_date(serial, number_format, output),
        DataRef::DateTimeIso(text) => write_iso_date(text, number_format, output),
        DataRef::DurationIso(text) => match parse_iso_duration(text) {
            Some(seconds) => write_time(seconds, output),
            None => append_text(ValueKind::Text, text),
        },
    }
}

fn write_number(value: f64, number_format: NumberFormat, output: &mut String) -> ValueKind {
    if !value.is_finite() {
        output.push_str("the cell contains no finite number");
        return ValueKind::Error;
    }
    if value.abs() >= MIN_INEXACT_INTEGER && count_significant_digits(value) > MAX_ROUND_NUMBER_DIGITS {
        _ = write!(
            output,
            "the number {value:e} has lost its last digits to the workbook's precision; store it as text"
        );
        return ValueKind::Error;
    }
    if value < 0.0 {
        output.push('-');
    }
    let (start, magnitude) = (output.len(), value.abs());
    if magnitude < MIN_INEXACT_INTEGER && magnitude == (magnitude as u64) as f64 {
        output.push_str(itoa::Buffer::new().format(magnitude as u64));
    } else {
        _ = write!(output, "{magnitude}");
        if output.len() - start > MAX_SIGNIFICANT_DIGITS {
            output.truncate(start);
            _ = write!(output, "{magnitude:.*e}", MAX_SIGNIFICANT_DIGITS - 1);
            let rounded_value = output[start..]
                .parse()
                .ok()
                .filter(|rounded_value: &f64| rounded_value.is_finite())
                .unwrap_or(magnitude);
            output.truncate(start);
            _ = write!(output, "{rounded_value}");
        }
    }
    pad_number(start, number_format, output)
}

fn count_significant_digits(value: f64) -> usize {
    format!("{value:e}").bytes().take_while(|&byte| byte != b'e').filter(u8::is_ascii_digit).count()
}

/// Pads the number whose digits start at the index `start`.
fn pad_number(start: usize, number_format: NumberFormat, output: &mut String) -> ValueKind {
    let NumberFormat::Padded(min_digits) = number_format else { return ValueKind::Number };
    let integer_length = output[start..].find('.').unwrap_or(output.len() - start);
    (integer_length..usize::from(min_digits)).for_each(|_| output.insert(start, '0'));
    // A zero-padded number is a code. It is text, because a JSON number would lose the leading zeros.
    ValueKind::Text
}

fn write_date(serial: &ExcelDateTime, number_format: NumberFormat, output: &mut String) -> ValueKind {
    const SECONDS_PER_DAY: f64 = 86_400.0;
    const YEAR_10000: f64 = 2_958_466.0;
    let days = serial.as_f64();
    // A sum of hours often has a time-of-day format, and no real timestamp is in the epoch's first year.
    if serial.is_duration() && days.abs() < YEAR_10000 || number_format == NumberFormat::Time && days.abs() < 366.0 {
        return write_time(days * SECONDS_PER_DAY, output);
    }
    if !(0.0..YEAR_10000).contains(&days) {
        _ = write!(output, "the cell is formatted as a date, but contains {days}");
        return ValueKind::Error;
    }
    let (year, month, day, hour, minute, second, millisecond) = serial.to_ymd_hms_milli();
    let seconds =
        f64::from(hour) * 3600.0 + f64::from(minute) * 60.0 + f64::from(second) + f64::from(millisecond) / 1e3;
    if year < 1900 {
        return write_time(seconds, output);
    }
    _ = write!(output, "{year:04}-{month:02}-{day:02}");
    if seconds > 0.0 || matches!(number_format, NumberFormat::Time | NumberFormat::Timestamp) {
        output.push('T');
        write_time(seconds, output);
    }
    ValueKind::DateTime
}

/// Appends `seconds` as `10:30:00` or `10:30:00.25`. A duration may exceed 24 hours.
fn write_time(seconds: f64, output: &mut String) -> ValueKind {
    let millis = (seconds.abs() * 1e3).round() as u64;
    let sign = if seconds < 0.0 && millis > 0 { "-" } else { "" };
    _ = write!(output, "{sign}{:02}:{:02}:{:02}", millis / 3_600_000, millis / 60_000 % 60, millis / 1000 % 60);
    if !millis.is_multiple_of(1000) {
        _ = write!(output, ".{:03}", millis % 1000);
        output.truncate(output.trim_end_matches('0').len());
    }
    ValueKind::Text
}

/// Appends a date that is stored as ISO 8601 text, in the format that `write_date` uses for a serial number.
fn write_iso_date(text: &str, number_format: NumberFormat, output: &mut String) -> ValueKind {
    let text = if text.contains('.') && !text.contains('+') { text.trim_end_matches('0') } else { text };
    let text = text.trim_end_matches('.');
    let day = text.strip_suffix("T00:00:00").unwrap_or(text);
    output.push_str(day);
    if matches!(number_format, NumberFormat::Time | NumberFormat::Timestamp) && !day.contains(':') {
        output.push_str("T00:00:00");
    }
    ValueKind::DateTime
}

/// Returns the seconds in a duration such as `PT36H05M00.5S` or `P1DT2H`.
fn parse_iso_duration(text: &str) -> Option<f64> {
    let (sign, text) = text.strip_prefix('-').map_or((1.0, text), |remaining_text| (-1.0, remaining_text));
    let (days, mut remaining_text) = text.strip_prefix('P')?.split_once('T')?;
    let mut seconds = if days.is_empty() { 0.0 } else { days.strip_suffix('D')?.parse::<f64>().ok()? * 86_400.0 };
    for (unit, unit_seconds) in [('H', 3600.0), ('M', 60.0), ('S', 1.0)] {
        if let Some((count, suffix)) = remaining_text.split_once(unit) {
            (seconds, remaining_text) = (seconds + count.parse::<f64>().ok()? * unit_seconds, suffix);
        }
    }
    remaining_text.is_empty().then_some(sign * seconds)
}

/// One cell of a sheet. `row` and `column` are zero-based.
pub struct Cell<'a> {
    pub row: u32,
    pub column: u32,
    pub value: DataRef<'a>,
    pub number_format: NumberFormat,
    /// The stored digits of an integer that `value` cannot represent.
    pub digits: Option<Box<str>>,
}
