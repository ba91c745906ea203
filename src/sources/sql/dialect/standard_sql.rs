//! Formats identifiers, literals and range conditions in standard SQL.

use crate::sources::sql::slider_value::{self, MICROSECOND, ONE, SliderValue};
use crate::sources::sql::value_type::SliderValueType;

/// Encloses `name` in `quote`, which is doubled inside it.
pub fn quote_name(name: &str, quote: char) -> String {
    format!("{quote}{}{quote}", name.replace(quote, &format!("{quote}{quote}")))
}

/// Builds `column >= from AND column < to`. An absent bound excludes only NULL.
pub fn build_range_condition(
    column: &str,
    (from, to): (Option<SliderValue>, Option<SliderValue>),
    format_bound: impl Fn(SliderValue) -> String,
) -> String {
    let lower_condition =
        from.map_or(format!("{column} IS NOT NULL"), |from| format!("{column} >= {}", format_bound(from)));
    to.map_or(lower_condition.clone(), |to| format!("{lower_condition} AND {column} < {}", format_bound(to)))
}

/// Formats the lowest storable value at or above `slider_value`, as a typed literal.
pub fn format_standard_literal(value_type: SliderValueType, slider_value: SliderValue) -> String {
    let value = format_unquoted_value(value_type, slider_value);
    match value_type {
        SliderValueType::Instant => format!("TIMESTAMP WITH TIME ZONE '{value}'"),
        _ if value_type.is_time() => format!("TIMESTAMP '{value}'"),
        _ => value,
    }
}

/// Like `format_standard_literal`, without a type name or quotes.
pub fn format_unquoted_value(value_type: SliderValueType, slider_value: SliderValue) -> String {
    let format_time = || {
        slider_value::to_datetime(slider_value::round_up_to_multiple(slider_value, MICROSECOND))
            .format("%Y-%m-%d %H:%M:%S%.6f")
    };
    match value_type {
        // A wider literal would change the comparison's type, and prevent the use of an index.
        SliderValueType::Integer | SliderValueType::RowVersion => {
            (slider_value::round_up_to_multiple(slider_value, ONE) / ONE).max(i64::MIN.into()).to_string()
        }
        SliderValueType::Decimal | SliderValueType::Float => slider_value::format_decimal(slider_value),
        SliderValueType::Instant => format!("{}+00", format_time()),
        SliderValueType::Date
        | SliderValueType::Local
        | SliderValueType::Text
        | SliderValueType::ZonedText(_)
        | SliderValueType::Ticks => format_time().to_string(),
    }
}
