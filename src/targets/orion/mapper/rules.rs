//! Validates NGSIv2 identifiers and service paths. A row that violates a rule is dead-lettered with that rule as the
//! reason, so that it cannot cause Orion to reject a whole batch.

use crate::config::Setting;
use crate::diagnostics::text;

const MAX_IDENTIFIER_LENGTH: usize = 256;
const MAX_LEVEL_LENGTH: usize = 50;
const MAX_PATH_LEVELS: usize = 10;
/// Attribute names that Orion interprets. For example, it deletes an entity at its `dateExpires`.
const RESERVED_ATTRIBUTE_NAMES: [&str; 11] = [
    "id",
    "type",
    "idPattern",
    "typePattern",
    "geo:distance",
    "*",
    "dateCreated",
    "dateModified",
    "dateExpires",
    "servicePath",
    "alterationType",
];

/// Returns true if `text` contains a character that Orion accepts only in an unrestricted attribute value.
#[inline]
pub fn has_forbidden_character(text: &str) -> bool {
    text.bytes().any(is_forbidden_byte)
}

#[inline]
fn is_forbidden_byte(byte: u8) -> bool {
    matches!(byte, b'<' | b'>' | b'"' | b'\'' | b'=' | b';' | b'(' | b')')
}

fn format_violation(field_name: &str, text: &str, rule: impl std::fmt::Display) -> String {
    format!("the {field_name} \"{}\" violates Orion's rule: {rule}", text::truncate_text(text, 80))
}

/// Validates an entity id or type, or an attribute name or type. `field_name` names it in the error. In a valid
/// identifier, only `\` needs JSON escaping.
pub fn validate_identifier(field_name: &str, text: &str) -> Result<(), String> {
    let is_allowed = |character: char| {
        character.is_ascii_graphic()
            && !is_forbidden_byte(character as u8)
            && !matches!(character, '&' | '?' | '/' | '#')
    };
    if let Some(invalid_character) = text.chars().find(|&character| !is_allowed(character)) {
        let rule = "an identifier is ASCII without spaces or any of & ? / # < > \" ' = ; ( )";
        return Err(format_violation(field_name, text, format_args!("{rule}, and this has {invalid_character:?}")));
    }
    match (1..=MAX_IDENTIFIER_LENGTH).contains(&text.len()) {
        true => Ok(()),
        false => Err(format_violation(
            field_name,
            text,
            format_args!("an identifier has 1 to {MAX_IDENTIFIER_LENGTH} characters"),
        )),
    }
}

/// Fails if `name` is reserved by Orion or is not a valid identifier.
pub fn validate_attribute_name(name: &str) -> Result<(), String> {
    match RESERVED_ATTRIBUTE_NAMES.contains(&name) {
        true => Err(format_violation("attribute name", name, "that name is reserved")),
        false => validate_identifier("attribute name", name),
    }
}

/// Validates a service name, or one level of a service path. `field_name` names it in the error.
pub fn validate_level(field_name: &str, text: &str) -> Result<(), String> {
    let has_valid_characters = text.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_');
    match has_valid_characters && (1..=MAX_LEVEL_LENGTH).contains(&text.len()) {
        true => Ok(()),
        false => Err(format_violation(
            field_name,
            text,
            format_args!("it has 1 to {MAX_LEVEL_LENGTH} of A-Z, a-z, 0-9 and _"),
        )),
    }
}

/// Validates `relative_path` and appends it, joined to `base_path`, which must be an earlier result of this function.
pub fn write_path(output: &mut Vec<u8>, base_path: &str, relative_path: &str) -> Result<(), String> {
    let relative_path = relative_path.trim().trim_matches('/');
    if relative_path.is_empty() {
        output.extend_from_slice(base_path.as_bytes());
        return Ok(());
    }
    let base_path = base_path.trim_end_matches('/');
    relative_path.split('/').try_for_each(|segment| validate_level("service path level", segment))?;
    if base_path.matches('/').count() + relative_path.split('/').count() > MAX_PATH_LEVELS {
        let rule = format_args!("a service path has at most {MAX_PATH_LEVELS} levels");
        return Err(format_violation("service path", &format!("{base_path}/{relative_path}"), rule));
    }
    [base_path, "/", relative_path].iter().for_each(|segment| output.extend_from_slice(segment.as_bytes()));
    Ok(())
}

/// Reports the error in `validation_result`, if any, as a configuration error of `setting`.
pub fn report_rule_violation(setting: &Setting, validation_result: Result<(), String>) {
    if let Err(violation) = validation_result {
        setting.report_error(violation, "change it to follow that rule");
    }
}
