//! Normalizes column names for output and for comparison.

use std::sync::LazyLock;

use regex::{Captures, Regex};
use unicode_normalization::UnicodeNormalization;

/// Matches characters that are not rendered, such as a byte-order mark, a soft hyphen or a NUL.
static INVISIBLE_PATTERN: LazyLock<Regex> =
    LazyLock::new(|| Regex::new(r"[\p{Default_Ignorable_Code_Point}\p{Cc}--\s]").expect("the pattern is valid"));

/// Returns `name` trimmed, in NFC, with ASCII spaces and without invisible characters.
pub fn normalize_name(name: &str) -> String {
    if name.bytes().all(|byte| byte.is_ascii_graphic() || byte.is_ascii_whitespace()) {
        return name.trim().to_owned();
    }
    // A joiner after a letter is a part of the spelling in Persian and in Indic scripts.
    let keep_joiner = |captures: &Captures| {
        let pattern_match = captures.get_match();
        let is_letter = |character: char| !character.is_ascii();
        let is_between_letters =
            name[..pattern_match.start()].ends_with(is_letter) && name[pattern_match.end()..].starts_with(is_letter);
        if is_between_letters && matches!(pattern_match.as_str(), "\u{200c}" | "\u{200d}") {
            pattern_match.as_str().to_owned()
        } else {
            String::new()
        }
    };
    let replace_space =
        |character: char| if character.is_whitespace() && !character.is_ascii() { ' ' } else { character };
    INVISIBLE_PATTERN.replace_all(name, keep_joiner).trim().nfc().map(replace_space).collect()
}

/// Returns the comparison key of `name`. Names that render identically are equal, regardless of case and spacing.
pub fn fold_name(name: &str) -> String {
    let folded_name = fold_case(&normalize_name(name));
    if folded_name.bytes().all(|byte| byte.is_ascii_graphic()) {
        return folded_name;
    }
    folded_name.replace(['\u{200c}', '\u{200d}'], "").split_whitespace().collect::<Vec<_>>().join(" ")
}

/// Case-folds and trims `name`. The result is stored and hashed into SQL row ids, so it must not change.
pub fn fold_case(name: &str) -> String {
    // Upper-casing first maps ß to SS and ı to I. Lower-casing İ leaves a combining dot (U+0307).
    name.trim().to_uppercase().to_lowercase().replace('\u{307}', "")
}
