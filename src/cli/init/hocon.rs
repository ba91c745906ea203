//! Generates HOCON text.
//!
//! Invariant: names from a file or a database are escaped, so they are never parsed as settings or substitutions.

use std::fmt;

use crate::diagnostics::escape_control_characters;

/// A HOCON fragment, as a list of lines.
#[derive(Clone, Default)]
pub struct HoconBuilder(Vec<String>);

/// Quotes `text` unless it is an identifier that does not start with a HOCON keyword.
pub fn format_key(text: &str) -> String {
    let is_word = text.starts_with(|first_character: char| first_character.is_ascii_alphabetic())
        && text.chars().all(|character| character.is_ascii_alphanumeric() || character == '_')
        && !["true", "false", "null", "include"].iter().any(|keyword| text.starts_with(keyword));
    if is_word { text.to_owned() } else { serde_json::Value::from(text).to_string() }
}

/// Quotes `text` as a value. The loader rejects `${` inside quotes as a likely error, so it is split into two adjacent
/// quoted strings, which HOCON concatenates.
pub fn format_value(text: &str) -> String {
    format_key(text).replace("${", "$\"\"{")
}

impl HoconBuilder {
    /// Appends `line` without escaping it.
    pub fn add_line(&mut self, line: &str) {
        self.0.push(line.to_owned());
    }

    /// Appends `key = value`. Only `value` is escaped.
    pub fn add_setting(&mut self, key: &str, value: &str) {
        self.0.push(format!("{key} = {}", format_value(value)));
    }

    /// Appends a `##` comment, with line breaks escaped.
    pub fn add_comment(&mut self, comment: &str) {
        self.0.push(format!("## {}", escape_control_characters(comment)));
    }

    /// Appends a commented-out setting that the user can enable.
    pub fn add_disabled_line(&mut self, line: &str) {
        self.0.push(format!("# {line}"));
    }

    /// Appends the lines of `other` without indenting them.
    pub fn append_lines(&mut self, other: Self) {
        self.0.extend(other.0);
    }

    /// Appends `header { body }`, with `body` indented.
    pub fn add_block(&mut self, header: &str, body: Self) {
        self.0.push(format!("{header} {{"));
        self.0.extend(body.0.into_iter().map(|line| format!("  {line}")));
        self.0.push("}".to_owned());
    }
}

impl fmt::Display for HoconBuilder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.iter().try_for_each(|line| writeln!(f, "{line}"))
    }
}
