//! Parses a time in a column without a time type, as in SQLite: ISO 8601 text, Unix time or a Julian day.

use std::ops::Range;

use chrono_tz::Tz;

use super::slider_value::{self, DAY, MAX_BOUND, MAX_TIME, MILLISECOND, MIN_TIME, ONE, SliderValue};

/// The Julian day of 1970-01-01T00:00:00Z.
const EPOCH_JULIAN_DAY: SliderValue = 24_405_875 * ONE / 10;

/// A numeric representation of instants.
pub struct TimeUnit {
    /// The magnitudes that are read in this unit.
    pub magnitudes: Range<SliderValue>,
    /// The value at 1970-01-01, and the nanoseconds in one unit.
    epoch: SliderValue,
    nanoseconds: SliderValue,
}

/// Julian days, then Unix seconds, milliseconds, microseconds and nanoseconds. The first match applies.
pub const TIME_UNITS: [TimeUnit; 5] = [
    TimeUnit { magnitudes: 1_721_425 * ONE..5_373_485 * ONE, epoch: EPOCH_JULIAN_DAY, nanoseconds: DAY },
    TimeUnit { magnitudes: 0..100 * ONE * ONE, epoch: 0, nanoseconds: ONE },
    TimeUnit { magnitudes: 100 * ONE * ONE..100_000 * ONE * ONE, epoch: 0, nanoseconds: MILLISECOND },
    TimeUnit { magnitudes: 100_000 * ONE * ONE..100_000_000 * ONE * ONE, epoch: 0, nanoseconds: 1000 },
    TimeUnit { magnitudes: 100_000_000 * ONE * ONE..MAX_BOUND, epoch: 0, nanoseconds: 1 },
];

impl TimeUnit {
    /// Converts the UTC `instant` to a number in this unit.
    pub fn encode_instant(&self, instant: SliderValue) -> SliderValue {
        self.epoch + instant * ONE / self.nanoseconds
    }

    fn decode_value(&self, value: SliderValue) -> SliderValue {
        let instant = (value - self.epoch) * self.nanoseconds / ONE;
        // A Julian day is a float whose error is below a millisecond.
        if self.nanoseconds == DAY {
            slider_value::round_up_to_multiple(instant - MILLISECOND / 2, MILLISECOND)
        } else {
            instant
        }
    }
}

/// How a time is represented in its column.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Encoding {
    Text,
    /// With an index into `TIME_UNITS`.
    Number(usize),
}

/// A time, before and after conversion to the slider's zone.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct ParsedTime {
    /// The wall time in the slider's zone.
    pub slider_value: SliderValue,
    /// The time as written, without applying any offset.
    pub unadjusted_time: SliderValue,
    pub encoding: Encoding,
}

/// Returns `None` if `text` is not a time. `zone` is the time zone of values without an offset, and UTC by default.
pub fn parse_time(text: &str, zone: Option<Tz>) -> Option<ParsedTime> {
    let (unadjusted_time, offset, encoding) = match slider_value::parse_timestamp(text).or_else(|| parse_variant(text))
    {
        Some((unadjusted_time, offset)) => (unadjusted_time, offset, Encoding::Text),
        None => {
            let value = slider_value::parse_number(text)?;
            let index = TIME_UNITS
                .iter()
                .position(|unit| unit.magnitudes.contains(&value.abs()) && (value > 0 || unit.epoch == 0))?;
            (TIME_UNITS[index].decode_value(value), Some(0), Encoding::Number(index))
        }
    };
    let apply_zone = |instant| zone.map_or(instant, |zone| slider_value::to_wall_time(zone, instant));

    let slider_value =
        offset.map_or(unadjusted_time, |offset| apply_zone(unadjusted_time - offset)).clamp(MIN_TIME, MAX_TIME);
    Some(ParsedTime { slider_value, unadjusted_time, encoding })
}

/// Accepts lower case, a decimal comma, and the zone names that Go and Java append.
fn parse_variant(text: &str) -> Option<(SliderValue, Option<SliderValue>)> {
    let text = Some(text.trim()).filter(|text| text.as_bytes().get(4) == Some(&b'-'))?;
    let normalized_text = text.to_ascii_uppercase().replacen(',', ".", 1);
    // Go appends its monotonic clock.
    let normalized_text = normalized_text.split(" M=").next()?;
    slider_value::parse_timestamp(normalized_text).or_else(|| {
        let (time, zone_name) = normalized_text.rsplit_once([' ', '['])?;
        let (unadjusted_time, offset) = slider_value::parse_timestamp(time)?;
        Some((unadjusted_time, Some(offset.or(matches!(zone_name, "UTC" | "GMT").then_some(0))?)))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn all_formats_of_instant_parse_to_same_value() {
        let expected = Some(slider_value::parse_timestamp("2026-05-01 13:00:00.25").unwrap().0);
        for text in [
            "2026-05-01 13:00:00.250",
            "2026-05-01T10:00:00.25Z",
            "2026-05-01t10:00:00,25z",
            "2026-05-01 05:00:00.25-05:00",
            "2026-05-01 10:00:00.25 UTC",
            "2026-05-01 12:00:00.25 +0200 CEST m=+0.001",
            "2026-05-01T12:00:00.25+02:00[Europe/Berlin]",
            "2461161.9166695601",
            "1777629600.25",
            "1777629600250",
            "1777629600250000",
            "1777629600250000000",
        ] {
            assert_eq!(parse_time(text, Some(Tz::Europe__Istanbul)).map(|time| time.slider_value), expected, "{text}");
        }
        for text in ["", "01/05/2026", "2026-05-01 10:00 PM", "2026-05-01 10:00 EST", "2026-02-30"] {
            assert_eq!(parse_time(text, None), None, "{text}");
        }
    }
}
