//! An index sorts untyped times by their stored representation. Given the formats in a column, a span of times maps to
//! a few narrow index ranges. Finding the formats takes a full scan, which also finds the values that are not times.

use serde::{Deserialize, Serialize};

use super::slider_value::{self, ONE, SliderValue, Span};
use super::untyped_time::{Encoding, TIME_UNITS, parse_time};
use super::value_type::SliderValueType;
use crate::diagnostics::text;

const DATE_LENGTH: usize = "2026-05-01".len();
const TIMESTAMP_LENGTH: usize = "2026-05-01 10:00:00".len();

/// A summary of the time formats and UTC offsets that occur in one column.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct TimeFormats {
    /// The minimum and maximum difference between a value's unadjusted time and its slider value.
    shifts: Option<(SliderValue, SliderValue)>,
    has_text: bool,
    /// The most characters of `TIMESTAMP_LENGTH` that a time omits, such as 3 for the seconds.
    omitted_length: usize,
    has_unit: [bool; TIME_UNITS.len()],
    /// True if some value is in none of the ranges.
    has_unindexed_value: bool,
    pub unknown_value: Option<String>,
}

impl TimeFormats {
    /// `is_text` and `is_number` give the storage class, which decides how the value sorts. A blob is neither.
    pub fn add_value(&mut self, text: &str, is_text: bool, is_number: bool, value_type: SliderValueType) {
        let Some(time) = parse_time(text, value_type.get_zone()) else {
            match value_type.parse_value(text) {
                // A zero date or -infinity sorts before every other text.
                Some(slider_value) if is_text && slider_value == value_type.get_limits().0 && text < "0001" => {
                    self.has_text = true
                }
                Some(_) => self.has_unindexed_value = true,
                None => _ = self.unknown_value.get_or_insert_with(|| text::truncate_text(text, 60).into_owned()),
            }
            return;
        };
        let shift = time.unadjusted_time - time.slider_value;
        match (time.encoding, text.as_bytes()) {
            (
                Encoding::Text,
                [b'0'..=b'9', _, _, _, _, _, _, _, _, _]
                | [b'0'..=b'9', _, _, _, _, _, _, _, _, _, b' ' | b'T', b'0'..=b'9', ..],
            ) if is_text => {
                let time_of_day = text.bytes().take(TIMESTAMP_LENGTH).skip(DATE_LENGTH + 1);
                let length = DATE_LENGTH + 1 + time_of_day.take_while(|byte| matches!(byte, b'0'..=b':')).count();
                if length < text.len() {
                    self.omitted_length = self.omitted_length.max(TIMESTAMP_LENGTH - length);
                }
                self.has_text = true;
            }
            (Encoding::Number(index), [b'0'..=b'9', ..]) if is_number && shift.abs() < slider_value::DAY => {
                self.has_unit[index] = true;
            }
            _ => {
                self.has_unindexed_value = true;
                return;
            }
        }
        let (min, max) = self.shifts.unwrap_or((shift, shift));
        self.shifts = Some((min.min(shift), max.max(shift)));
    }

    /// Returns the bounds of `shifts`, or two days in each direction if some value is unindexed.
    pub fn get_shifts(&self) -> (SliderValue, SliderValue) {
        if self.has_unindexed_value {
            (-2 * slider_value::DAY, 2 * slider_value::DAY)
        } else {
            self.shifts.unwrap_or_default()
        }
    }

    /// A time whose text sorts before every value from `from` on, if there is one.
    pub fn get_text_bound(&self, from: SliderValue) -> Option<SliderValue> {
        (!self.has_unindexed_value && !self.has_unit.contains(&true)).then(|| from + self.get_shifts().0)
    }

    /// Returns conditions that can use an index, each in roughly ascending order. Together they cover at least `span`.
    /// The list is empty if no index can be used.
    pub fn build_ranges(&self, column: &str, span: Span) -> Vec<String> {
        if self.has_unindexed_value {
            return Vec::new();
        }
        let (min_shift, max_shift) = self.get_shifts();
        let (from, to) = SliderValueType::Text.get_sql_bounds(span);
        let (from, to) = (from.map(|from| from + min_shift), to.map(|to| to + max_shift));
        let mut ranges = Vec::new();
        for (unit, _) in TIME_UNITS.iter().zip(self.has_unit).filter(|(_, is_used)| *is_used) {
            // The margin covers rounding.
            let lower_bound = from.map_or(0, |from| unit.encode_instant(from - ONE)).max(unit.magnitudes.start);
            let upper_bound =
                to.map_or(slider_value::MAX_BOUND, |to| unit.encode_instant(to + ONE)).min(unit.magnitudes.end);
            ranges.push((slider_value::format_decimal(lower_bound), slider_value::format_decimal(upper_bound)));
        }
        if self.has_text || ranges.is_empty() {
            let quote_range = |(lower_bound, upper_bound)| (format!("'{lower_bound}'"), format!("'{upper_bound}'"));
            ranges.extend(self.build_text_ranges(from, to).into_iter().map(quote_range));
        }
        ranges
            .into_iter()
            .map(|(lower_bound, upper_bound)| format!("{column} >= {lower_bound} AND {column} < {upper_bound}"))
            .collect()
    }

    /// Within a day, all times with a space sort before all times with `T`.
    fn build_text_ranges(&self, from: Option<SliderValue>, to: Option<SliderValue>) -> Vec<(String, String)> {
        // `~` sorts after any fraction or offset.
        let upper_bound = to.map_or("~".to_owned(), |to| {
            format!(
                "{:.1$}~",
                slider_value::to_datetime(to).format("%F %T").to_string(),
                TIMESTAMP_LENGTH - self.omitted_length
            )
        });
        let Some(lower_bound) = from.map(format_shortest_time) else {
            return vec![(String::new(), upper_bound.replace(' ', "T"))];
        };
        let t_separator_start = format!("{}T", &lower_bound[..DATE_LENGTH]);
        let t_separator_range =
            (lower_bound.replace(' ', "T").max(t_separator_start.clone()), upper_bound.replace(' ', "T"));
        vec![(lower_bound, upper_bound.min(t_separator_start)), t_separator_range]
    }
}

/// Formats the whole second of `slider_value` in the shortest format. Every other format of it sorts after that.
fn format_shortest_time(slider_value: SliderValue) -> String {
    let text = slider_value::to_datetime(slider_value).format("%F %T").to_string();
    text.trim_end_matches(":00").trim_end_matches(" 00").to_owned()
}
