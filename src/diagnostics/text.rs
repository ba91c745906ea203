//! Formats numbers, durations and untrusted text for logs and command output.

use std::borrow::Cow;
use std::time::Duration;

/// Formats `value` with thousands separators, as in `1,234,567`.
pub fn format_number(value: u64) -> String {
    let digits = value.to_string();
    let mut output = String::new();
    for (index, digit) in digits.chars().enumerate() {
        if index > 0 && (digits.len() - index).is_multiple_of(3) {
            output.push(',');
        }
        output.push(digit);
    }
    output
}

/// Formats `value` with `noun` in singular or plural, as in `1 row` or `2,000 rows`.
pub fn format_count(value: u64, noun: &str) -> String {
    format!("{} {noun}{}", format_number(value), if value == 1 { "" } else { "s" })
}

/// Selects the unit by magnitude: `12 ms`, `3.4 s`, `5 min`, `26 h` or `3 days`.
pub fn format_duration(duration: Duration) -> String {
    match duration.as_secs() {
        0 => format!("{} ms", duration.as_millis()),
        1..10 if duration.subsec_millis() >= 50 => format!("{:.1} s", duration.as_secs_f64()),
        seconds @ ..120 => format!("{seconds} s"),
        seconds @ ..7200 => format!("{} min", seconds / 60),
        seconds @ ..172_800 => format!("{} h", seconds / 3600),
        seconds => format!("{} days", seconds / 86_400),
    }
}

/// Escapes control characters, so that `text` cannot inject a log line or a terminal escape sequence.
pub fn escape_control_characters(text: &str) -> Cow<'_, str> {
    let should_escape = |character: char| character.is_control() || matches!(character, '\u{2028}' | '\u{2029}');
    if !text.contains(should_escape) {
        return Cow::Borrowed(text);
    }
    let mut line = String::new();
    for character in text.chars() {
        if should_escape(character) { line.extend(character.escape_default()) } else { line.push(character) }
    }
    Cow::Owned(line)
}

/// Returns the first `max_length` characters of `text`, followed by an ellipsis if it is longer.
pub fn truncate_text(text: &str, max_length: usize) -> Cow<'_, str> {
    match text.char_indices().nth(max_length) {
        Some((end, _)) => Cow::Owned(format!("{}…", &text[..end])),
        None => Cow::Borrowed(text),
    }
}

/// Returns the candidate that `word` most likely misspells, or `None` if none is similar enough.
pub fn find_closest_match<'a>(word: &str, candidates: impl IntoIterator<Item = &'a str>) -> Option<&'a str> {
    let word = word.to_lowercase();
    candidates
        .into_iter()
        .map(|candidate| (strsim::jaro_winkler(&word, &candidate.to_lowercase()), candidate))
        .filter(|(similarity, _)| *similarity > 0.8)
        .max_by(|a, b| a.0.total_cmp(&b.0))
        .map(|(_, candidate)| candidate)
}
