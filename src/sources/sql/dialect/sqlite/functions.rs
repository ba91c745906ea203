//! SQL functions for times in any format. They share the slider's parser, so SQLite filters and sorts exactly as the
//! slider does. The second argument of each is the name of the slider's zone, or NULL.

use std::borrow::Cow;

use chrono_tz::Tz;
use rusqlite::functions::{Aggregate, Context, FunctionFlags};
use rusqlite::types::ValueRef;
use rusqlite::{Connection, Error, Result};

use crate::sources::sql::slider_value::SliderValue;
use crate::sources::sql::time_formats::TimeFormats;
use crate::sources::sql::value_type::SliderValueType;

/// Returns a blob that sorts as the time does, or NULL for a value that is not a time.
pub const SORT_KEY_FUNCTION: &str = "rowcast_time";
/// Like `SORT_KEY_FUNCTION`, but a value that is not a time is an error.
pub const STRICT_SORT_KEY_FUNCTION: &str = "rowcast_strict_time";
/// An aggregate that returns `TimeFormats` as JSON.
pub const TIME_FORMATS_FUNCTION: &str = "rowcast_time_formats";

/// Registers the three functions on one connection.
pub fn register_functions(database: &Connection) -> Result<()> {
    let flags = FunctionFlags::SQLITE_UTF8 | FunctionFlags::SQLITE_DETERMINISTIC;
    for (name, is_strict) in [(SORT_KEY_FUNCTION, false), (STRICT_SORT_KEY_FUNCTION, true)] {
        database.create_scalar_function(name, 2, flags, move |context| {
            let Some(text) = get_text(context.get_raw(0)) else { return Ok(None) };
            match get_value_type(context)?.parse_value(&text) {
                None if is_strict => {
                    let message = format!("the value \"{text:.60}\" is not ISO 8601 text, Unix time or a Julian day");
                    Err(Error::UserFunctionError(message.into()))
                }
                slider_value => Ok(slider_value.map(|slider_value| encode_sort_key(slider_value).to_be_bytes())),
            }
        })?;
    }
    database.create_aggregate_function(TIME_FORMATS_FUNCTION, 2, flags, TimeFormatsAggregate)
}

/// Formats a call of `function` with `column` and the time zone of `value_type`.
pub fn format_call(function: &str, column: &str, value_type: SliderValueType) -> String {
    format!("{function}({column}, {})", value_type.get_zone().map_or("NULL".into(), |zone| format!("'{zone}'")))
}

/// Formats the blob literal that `SORT_KEY_FUNCTION` returns for `slider_value`.
pub fn format_sort_key(slider_value: SliderValue) -> String {
    format!("X'{:032x}'", encode_sort_key(slider_value))
}

fn encode_sort_key(slider_value: SliderValue) -> u128 {
    slider_value.cast_unsigned() ^ (1 << 127)
}

/// The text that the value has in a result row.
fn get_text(value: ValueRef<'_>) -> Option<Cow<'_, str>> {
    match value {
        ValueRef::Null => None,
        ValueRef::Integer(number) => Some(number.to_string().into()),
        ValueRef::Real(number) => Some(number.to_string().into()),
        ValueRef::Text(bytes) | ValueRef::Blob(bytes) => Some(String::from_utf8_lossy(bytes)),
    }
}

fn get_value_type(context: &Context) -> Result<SliderValueType> {
    let ValueRef::Text(name) = context.get_raw(1) else { return Ok(SliderValueType::Text) };
    let zone = String::from_utf8_lossy(name).parse::<Tz>();
    zone.map(SliderValueType::ZonedText).map_err(|error| Error::UserFunctionError(error.to_string().into()))
}

struct TimeFormatsAggregate;

impl Aggregate<(SliderValueType, TimeFormats), String> for TimeFormatsAggregate {
    fn init(&self, context: &mut Context<'_>) -> Result<(SliderValueType, TimeFormats)> {
        Ok((get_value_type(context)?, TimeFormats::default()))
    }

    fn step(
        &self,
        context: &mut Context<'_>,
        (value_type, time_formats): &mut (SliderValueType, TimeFormats),
    ) -> Result<()> {
        let value = context.get_raw(0);
        if let Some(text) = get_text(value) {
            let is_number = matches!(value, ValueRef::Integer(_) | ValueRef::Real(_));
            time_formats.add_value(&text, matches!(value, ValueRef::Text(_)), is_number, *value_type);
        }
        Ok(())
    }

    fn finalize(&self, _: &mut Context<'_>, state: Option<(SliderValueType, TimeFormats)>) -> Result<String> {
        let time_formats = state.map(|(_, time_formats)| time_formats).unwrap_or_default();
        Ok(serde_json::to_string(&time_formats).expect("TimeFormats contains no map, so it serializes"))
    }
}
