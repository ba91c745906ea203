//! Parses HOCON durations and byte sizes.

use std::time::Duration;

/// A longer duration could overflow the timestamp to which it is added.
const MAX_DURATION: Duration = Duration::from_secs(100 * 365 * 86_400);

fn split_amount_and_unit(text: &str) -> Option<(f64, String)> {
    let (amount, unit) = text.split_at(text.find(char::is_alphabetic).unwrap_or(text.len()));
    let amount: f64 = amount.trim().parse().ok()?;
    (amount >= 0.0).then(|| (amount, unit.to_lowercase()))
}

/// A number without a unit is in milliseconds. Returns `None` if `text` is invalid or exceeds `MAX_DURATION`.
pub fn parse_duration(text: &str) -> Option<Duration> {
    let (amount, unit) = split_amount_and_unit(text)?;
    let seconds_per_unit = match unit.as_str() {
        "" | "ms" | "milli" | "millis" | "millisecond" | "milliseconds" => 0.001,
        "s" | "sec" | "secs" | "second" | "seconds" => 1.0,
        "m" | "min" | "mins" | "minute" | "minutes" => 60.0,
        "h" | "hour" | "hours" => 3600.0,
        "d" | "day" | "days" => 86_400.0,
        "w" | "week" | "weeks" => 7.0 * 86_400.0,
        _ => return None,
    };
    Duration::try_from_secs_f64(amount * seconds_per_unit).ok().filter(|duration| *duration <= MAX_DURATION)
}

/// `KB`, `MB` and `GB` are powers of 1,000; `K`, `KiB` and the like are powers of 1,024. `None` if `text` is invalid.
pub fn parse_byte_size(text: &str) -> Option<u64> {
    let (amount, unit) = split_amount_and_unit(text)?;
    let factor: u64 = match unit.as_str() {
        "" | "b" | "byte" | "bytes" => 1,
        "kb" | "kilobyte" | "kilobytes" => 1000,
        "mb" | "megabyte" | "megabytes" => 1000 * 1000,
        "gb" | "gigabyte" | "gigabytes" => 1000 * 1000 * 1000,
        "k" | "kib" => 1 << 10,
        "m" | "mib" => 1 << 20,
        "g" | "gib" => 1 << 30,
        _ => return None,
    };
    Some((amount * factor as f64) as u64)
}
