//! The functions that rowcast adds to CEL's standard library.

use std::fmt::Write;
use std::sync::{Arc, LazyLock, PoisonError, RwLock};

use cel::common::functions::Function;
use cel::common::types::{
    CelBool, CelDouble, CelInt, CelString, CelTimestamp, DOUBLE_TYPE, DYN_TYPE, INT_TYPE, STRING_TYPE, TIMESTAMP_TYPE,
    Type,
};
use cel::common::value::CowVal;
use cel::{Env, ExecutionError, extensions};
use chrono::{DateTime, Datelike, FixedOffset, NaiveDate, NaiveDateTime, NaiveTime, Utc};
use chrono_tz::Tz;
use regex::Regex;
use sha2::{Digest, Sha256};

use super::arithmetic::{self, FunctionResult};
use super::{coercion, result};
use crate::row::typed;

/// Replaces `matches` with a constant pattern, which the `cel` crate would recompile for every row.
pub const MATCHES_COMPILED: &str = "@matches";
/// Replaces `string` of a double, which the `cel` crate would format as 0.30000000000000004.
pub const DECIMAL: &str = "@decimal";

static PATTERNS: RwLock<Vec<Regex>> = RwLock::new(Vec::new());

static ENVIRONMENT: LazyLock<Arc<Env>> = LazyLock::new(|| {
    let mut env = Env::stdlib();
    for extension in [extensions::strings, extensions::math, extensions::encoders] {
        env.add_extension(extension).expect("the library's extensions do not collide");
    }
    let custom_functions: [(&str, Vec<Type>, Function); _] = [
        (arithmetic::ADD, vec![DYN_TYPE, DYN_TYPE], arithmetic::add_values),
        (arithmetic::SUBTRACT, vec![DYN_TYPE, DYN_TYPE], arithmetic::subtract_values),
        (arithmetic::ROUND, vec![DYN_TYPE], arithmetic::round_value),
        ("number", vec![STRING_TYPE], convert_to_number),
        ("number", vec![INT_TYPE], convert_to_number),
        ("number", vec![DOUBLE_TYPE], |mut arguments| Ok(arguments.remove(0))),
        ("number", vec![STRING_TYPE, STRING_TYPE], parse_localized_number),
        // A cell that its source typed as a number has no locale.
        ("number", vec![DOUBLE_TYPE, STRING_TYPE], |mut arguments| Ok(arguments.remove(0))),
        ("sha256", vec![STRING_TYPE], compute_sha256),
        ("date", vec![STRING_TYPE, STRING_TYPE, STRING_TYPE], parse_date_argument),
        (DECIMAL, vec![DOUBLE_TYPE], format_decimal),
        ("date", vec![STRING_TYPE], parse_date_argument),
        ("date", vec![STRING_TYPE, STRING_TYPE], parse_date_argument),
        ("formatDate", vec![TIMESTAMP_TYPE, STRING_TYPE], format_date),
        ("now", vec![], get_current_time),
        (MATCHES_COMPILED, vec![STRING_TYPE, INT_TYPE], match_compiled_pattern),
    ];
    for (index, (name, arguments, function)) in custom_functions.into_iter().enumerate() {
        let id = format!("{name}_{index}");
        env.add_overload(name, &id, arguments, function).expect("the overload ids do not collide with CEL's");
    }
    Arc::new(env)
});

/// Returns the process-wide CEL environment, with the standard, extension and custom functions.
pub fn get_environment() -> &'static Arc<Env> {
    &ENVIRONMENT
}

/// Compiles and caches `pattern`, and returns its index for `MATCHES_COMPILED`.
pub fn compile_pattern(pattern: &str) -> Result<usize, regex::Error> {
    let mut patterns = PATTERNS.write().unwrap_or_else(PoisonError::into_inner);
    if let Some(existing) = patterns.iter().position(|existing| existing.as_str() == pattern) {
        return Ok(existing);
    }
    patterns.push(Regex::new(pattern)?);
    Ok(patterns.len() - 1)
}

fn get_string_argument<'a>(arguments: &'a [CowVal], index: usize) -> Option<&'a str> {
    Some(arguments.get(index)?.downcast_ref::<CelString>()?.inner())
}

fn match_compiled_pattern<'b, 'v>(arguments: Vec<CowVal<'b, 'v>>) -> FunctionResult<'b, 'v> {
    let pattern_index =
        arguments[1].downcast_ref::<CelInt>().map_or(0, |pattern_index| *pattern_index.inner() as usize);
    let patterns = PATTERNS.read().unwrap_or_else(PoisonError::into_inner);
    Ok(CowVal::owned(CelBool::from(
        patterns[pattern_index].is_match(get_string_argument(&arguments, 0).unwrap_or_default()),
    )))
}

fn convert_to_number<'b, 'v>(arguments: Vec<CowVal<'b, 'v>>) -> FunctionResult<'b, 'v> {
    let digits = arguments[0].downcast_ref::<CelInt>().map(|integer| integer.inner().to_string());
    let value =
        coercion::parse_double(digits.as_deref().or(get_string_argument(&arguments, 0)).unwrap_or_default().trim());
    let value = value.map_err(|cause| ExecutionError::function_error("number", format!("the value {cause}")))?;
    Ok(CowVal::owned(CelDouble::from(value)))
}

fn parse_localized_number<'b, 'v>(arguments: Vec<CowVal<'b, 'v>>) -> FunctionResult<'b, 'v> {
    let to_error = |message: String| ExecutionError::function_error("number", message);
    let separator = match get_string_argument(&arguments, 1) {
        Some(",") => ',',
        Some(".") => '.',
        _ => return Err(to_error("the decimal separator must be ',' or '.'".into())),
    };
    let digits = remove_grouping(get_string_argument(&arguments, 0).unwrap_or_default().trim(), separator)
        .ok_or_else(|| to_error(format!("the value is not a number with the decimal separator '{separator}'")))?;
    let value = coercion::parse_double(&digits).map_err(|cause| to_error(format!("the value {cause}")))?;
    Ok(CowVal::owned(CelDouble::from(value)))
}

/// Returns `text` with a decimal point and no grouping. Groups must be well formed, or `1.5` would be read as 15.
fn remove_grouping(text: &str, decimal_separator: char) -> Option<String> {
    let (integer, fraction) = text.split_once(decimal_separator).unwrap_or((text, ""));
    let groups: Vec<&str> = integer.split(['.', ',', ' ', '\u{a0}', '\u{202f}', '\u{2009}', '\'', '’']).collect();
    let is_well_formed = match &groups[..] {
        // Indian notation has inner groups of two digits.
        [first_group, inner_groups @ .., last_group] => {
            let first_group = first_group.trim_start_matches(['+', '-']);
            (1..=3).contains(&first_group.len())
                && !first_group.starts_with('0')
                && inner_groups.iter().all(|group| matches!(group.len(), 2 | 3))
                && last_group.len() == 3
        }
        _ => true,
    };
    let decimal_point = if fraction.is_empty() { "" } else { "." };
    is_well_formed.then(|| format!("{}{decimal_point}{fraction}", groups.concat()))
}

fn compute_sha256<'b, 'v>(arguments: Vec<CowVal<'b, 'v>>) -> FunctionResult<'b, 'v> {
    let digest = Sha256::digest(get_string_argument(&arguments, 0).unwrap_or_default());
    Ok(CowVal::owned(CelString::from(hex::encode(digest))))
}

fn format_decimal<'b, 'v>(arguments: Vec<CowVal<'b, 'v>>) -> FunctionResult<'b, 'v> {
    let number = arguments[0].downcast_ref::<CelDouble>().map_or(f64::NAN, |number| *number.inner());
    let text = result::format_decimal(number).map_err(|cause| ExecutionError::function_error("string", cause))?;
    Ok(CowVal::owned(CelString::from(text)))
}

fn parse_date_argument<'b, 'v>(arguments: Vec<CowVal<'b, 'v>>) -> FunctionResult<'b, 'v> {
    let text = get_string_argument(&arguments, 0).unwrap_or_default().trim();
    let format = get_string_argument(&arguments, 1);
    let zone = get_string_argument(&arguments, 2).map_or(Ok(Tz::UTC), |name| {
        let message = || format!("\"{name}\" is not a time zone; use a name such as 'Europe/Berlin'");
        name.parse().map_err(|_| ExecutionError::function_error("date", message()))
    })?;
    let time = match format {
        Some(format) => parse_time(text, format, zone)?,
        None => typed::parse_time_with_offset(text),
    };
    // CEL's timestamp range, outside of which the `cel` crate's arithmetic overflows.
    let time = time.filter(|time| (1..=9999).contains(&time.year()));
    let format_error = || format!("the text is not a date in the form {}", format.unwrap_or("2026-05-01"));
    Ok(CowVal::owned(CelTimestamp::from(time.ok_or_else(|| ExecutionError::function_error("date", format_error()))?)))
}

fn format_date<'b, 'v>(arguments: Vec<CowVal<'b, 'v>>) -> FunctionResult<'b, 'v> {
    let (mut text, format) = (String::new(), get_string_argument(&arguments, 1).unwrap_or_default());
    let time = arguments[0].downcast_ref::<CelTimestamp>();
    time.and_then(|time| write!(text, "{}", time.inner().format(format)).ok())
        .ok_or_else(|| ExecutionError::function_error("formatDate", format!("{format} is not a strftime format")))?;
    Ok(CowVal::owned(CelString::from(text)))
}

fn get_current_time<'b, 'v>(_: Vec<CowVal<'b, 'v>>) -> FunctionResult<'b, 'v> {
    Ok(CowVal::owned(CelTimestamp::from(Utc::now().fixed_offset())))
}

/// An offset in `text` overrides `zone`. A local time that occurs twice is its first occurrence.
fn parse_time(text: &str, format: &str, zone: Tz) -> Result<Option<DateTime<FixedOffset>>, ExecutionError> {
    if let Ok(time) = DateTime::parse_from_str(text, format) {
        return Ok(Some(time));
    }
    let parse_date = || NaiveDate::parse_from_str(text, format).map(|date| date.and_time(NaiveTime::MIN));
    let Ok(local_time) = NaiveDateTime::parse_from_str(text, format).or_else(|_| parse_date()) else { return Ok(None) };
    let time = local_time.and_local_timezone(zone).earliest().ok_or_else(|| {
        ExecutionError::function_error("date", format!("{local_time} does not exist in {zone} (a DST gap)"))
    })?;
    Ok(Some(time.fixed_offset()))
}
