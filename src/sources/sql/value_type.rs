//! The types of a slider column: their limits, their resolution and their text formats.

use chrono_tz::Tz;
use serde::{Deserialize, Serialize};

use super::slider_value::{
    MAX_BOUND, MAX_TIME, MICROSECOND, MIN_BOUND, MIN_TIME, ONE, SliderValue, Span, format_decimal, parse_number,
    parse_timestamp, round_up_to_multiple, to_datetime,
};
use super::untyped_time;

/// The type of a slider column, which determines how its values are parsed, compared and formatted.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum SliderValueType {
    Integer,
    Decimal,
    Float,
    Date,
    /// A timestamp without a zone.
    Local,
    /// A timestamp that the database can convert to UTC.
    Instant,
    /// A time that is stored as text or as a number. Its slider value is in UTC.
    Text,
    /// `Text` with `sliderTimezone`: its slider value is that zone's wall time. It is stored as `Text`.
    #[serde(skip)]
    ZonedText(Tz),
    /// SQL Server's `datetime`: a timestamp without a zone, in three-hundredths of a second.
    Ticks,
    /// SQL Server's `rowversion`: an integer that is stored and compared as eight bytes.
    RowVersion,
}

impl SliderValueType {
    /// True for dates and timestamps, and false for numbers.
    pub fn is_time(self) -> bool {
        !matches!(self, Self::Integer | Self::Decimal | Self::Float | Self::RowVersion)
    }

    /// True for a time in a column without a time type, as in SQLite.
    pub fn is_untyped(self) -> bool {
        matches!(self, Self::Text | Self::ZonedText(_))
    }

    /// Sets the time zone of an untyped time. Other types are returned unchanged.
    pub fn with_zone(self, zone: Option<Tz>) -> Self {
        if self.is_untyped() { zone.map_or(Self::Text, Self::ZonedText) } else { self }
    }

    /// Returns the `sliderTimezone` of an untyped time, and `None` for other types.
    pub fn get_zone(self) -> Option<Tz> {
        if let Self::ZonedText(zone) = self { Some(zone) } else { None }
    }

    /// Returns the minimum and maximum values. Values beyond them, such as `infinity` and zero dates, are clamped.
    pub fn get_limits(self) -> (SliderValue, SliderValue) {
        if self.is_time() { (MIN_TIME, MAX_TIME) } else { (MIN_BOUND + ONE, MAX_BOUND - ONE) }
    }

    /// Returns the bounds of `span`, clamped to the type's limits. A bound that excludes nothing is `None`.
    pub fn get_sql_bounds(self, span: Span) -> (Option<SliderValue>, Option<SliderValue>) {
        let (min_value, max_value) = self.get_limits();
        (
            (span.from > min_value).then(|| span.from.min(max_value)),
            (span.to <= max_value).then(|| span.to.max(min_value)),
        )
    }

    /// Returns the lowest value above `value` that the database can distinguish from it.
    pub fn get_next_value(self, value: SliderValue) -> SliderValue {
        if value >= self.get_limits().1 {
            return MAX_BOUND;
        }
        self.find_adjacent_float(value, f64::next_up).unwrap_or(value).max(value + 1)
    }

    /// Returns an exclusive lower bound for the values at or above `value`.
    pub fn get_previous_value(self, value: SliderValue) -> SliderValue {
        let step = match self {
            Self::Integer | Self::RowVersion | Self::Text | Self::ZonedText(_) => ONE,
            Self::Decimal | Self::Float => 1,
            _ => MICROSECOND,
        };
        (round_up_to_multiple(value, step) - step).min(self.find_adjacent_float(value, f64::next_down).unwrap_or(value))
    }

    fn find_adjacent_float(self, value: SliderValue, step_float: fn(f64) -> f64) -> Option<SliderValue> {
        // A column without a type may hold integers that are too long for a float.
        let float = (self == Self::Float && value.abs() < (1 << 53) * ONE).then(|| format_decimal(value))?;
        parse_number(&step_float(float.parse().ok()?).to_string())
    }

    /// Formats `value` in the syntax of `start` and `offsets set`.
    pub fn format_value(self, value: SliderValue) -> String {
        // A low watermark can be one nanosecond above a value, which is finer than any database's clock.
        let value = if self.is_time() { value - value.rem_euclid(100) } else { value };
        match self {
            Self::Integer | Self::RowVersion => (value.div_euclid(ONE)).to_string(),
            Self::Decimal | Self::Float => format_decimal(value),
            Self::Date => to_datetime(value).format("%Y-%m-%d").to_string(),
            Self::Local | Self::Text | Self::ZonedText(_) | Self::Ticks => {
                to_datetime(value).format("%Y-%m-%dT%H:%M:%S%.f").to_string()
            }
            Self::Instant => to_datetime(value).format("%Y-%m-%dT%H:%M:%S%.fZ").to_string(),
        }
    }

    /// Parses a value in a database's text format. Returns `None` if `text` is not of this type.
    pub fn parse_value(self, text: &str) -> Option<SliderValue> {
        let (min_value, max_value) = self.get_limits();
        let value = match self {
            Self::Instant => parse_timestamp(text).map(|(wall_time, offset)| wall_time - offset.unwrap_or(0)),
            _ if self.is_untyped() => untyped_time::parse_time(text, self.get_zone()).map(|time| time.slider_value),
            _ if self.is_time() => parse_timestamp(text).map(|(wall_time, _)| wall_time),
            _ => parse_number(text),
        };
        value.map(|value| value.clamp(min_value, max_value)).or_else(|| match text {
            "-infinity" | "-Infinity" | "-inf" => Some(min_value),
            "infinity" | "Infinity" | "inf" | "NaN" => Some(max_value),
            _ if !self.is_time() => None,
            _ if text.starts_with("0000-") || text.ends_with(" BC") => Some(min_value),
            _ => text
                .split_once('-')
                .and_then(|(year, _)| year.parse::<u32>().ok())
                .filter(|year| *year > 9999)
                .map(|_| max_value),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::sources::sql::slider_value::HOUR;

    #[test]
    fn timestamps_parse_in_each_format() {
        let expected = SliderValueType::Local.parse_value("2026-05-01T10:00:00").unwrap();
        assert_eq!(SliderValueType::Text.parse_value("2026-05-01 10:00:00.000"), Some(expected));
        assert_eq!(SliderValueType::Instant.parse_value("2026-05-01 15:30:00.25+05:30"), Some(expected + ONE / 4));
        assert_eq!(SliderValueType::Instant.parse_value("2026-05-01 07:00:00-03"), Some(expected));
        assert_eq!(SliderValueType::Date.parse_value("2026-05-01"), Some(expected - 10 * HOUR));
        assert_eq!(SliderValueType::Local.parse_value("0000-00-00T00:00:00"), Some(MIN_TIME));
        assert_eq!(
            SliderValueType::Local.get_next_value(SliderValueType::Local.parse_value("infinity").unwrap()),
            MAX_BOUND
        );
        assert_eq!(
            [SliderValueType::Text.parse_value("01/05/2026"), SliderValueType::Text.parse_value("2026-05-01 10:00 PM")],
            [None; 2]
        );
    }

    #[test]
    fn adjacent_float_values_are_distinct_as_f64() {
        let value = parse_number("1700000000.123456").unwrap();
        let to_float = |value| format_decimal(value).parse::<f64>().unwrap();
        assert_eq!(to_float(SliderValueType::Float.get_next_value(value)), to_float(value).next_up());
        assert_eq!(to_float(SliderValueType::Float.get_previous_value(value)), to_float(value).next_down());
    }
}
