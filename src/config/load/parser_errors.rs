//! Converts hocon-parser errors to user-facing messages. The originals contain values, so they are never shown.

use hocon::{ParseError, ResolveError};

use crate::config::node::{ConfigError, Location};

/// The fix for errors that unquoted special characters cause.
pub const QUOTE_VALUE_FIX: &str = "put the whole value in double quotes";

/// An error in the file that is being parsed.
pub struct SyntaxError {
    pub line: usize,
    pub message: String,
    pub fix: String,
}

impl SyntaxError {
    /// `line` is 1-based.
    pub fn new(line: usize, message: impl Into<String>, fix: impl Into<String>) -> Self {
        Self { line, message: message.into(), fix: fix.into() }
    }
}

/// A substring of the parser's message, the replacement message, and the fix. The first match is used.
const SYNTAX_ERROR_MESSAGES: [(&str, &str, &str); 12] = [
    ("reserved character", "`+` is not allowed outside quotes", QUOTE_VALUE_FIX),
    ("unterminated triple", "this \"\"\" is never closed", "end the text with \"\"\""),
    (
        "unterminated string",
        "a quote is not closed on this line",
        "close it, or put text of several lines between \"\"\" and \"\"\"",
    ),
    ("escape", "a backslash in quotes starts an escape that does not exist", "write \\\\ for a backslash"),
    ("substitution", "this is not a valid substitution", "write it as ${NAME}, or put the value in double quotes"),
    (
        "unexpected character",
        "one of $ ? ! @ * & ^ + ` \\ is outside quotes",
        "put the whole value in double quotes, or write a variable as ${NAME}",
    ),
    ("include", "this is not a valid include", "write it as include \"other.conf\""),
    ("nests deeper", "blocks nest too deeply", "use fewer levels"),
    ("period", "a key starts or ends with a dot, or has two in a row", "put the key in double quotes"),
    ("expected value", "a value is missing", "add it; a comma or an empty text is written in quotes, as \",\" or \"\""),
    ("expected key", "a key is missing", "write `key = value`, and remove any doubled comma"),
    ("after key", "this is not a setting", "write it as `key = value`, or start a comment with #"),
];

/// Uses a generic message if no entry of `SYNTAX_ERROR_MESSAGES` matches.
pub fn convert_parse_error(error: &ParseError) -> SyntaxError {
    let entry = SYNTAX_ERROR_MESSAGES.iter().find(|(pattern, ..)| error.message.contains(pattern));
    let (_, message, fix) = entry.unwrap_or(&("", "this is not valid HOCON", "write it as `key = value`"));
    SyntaxError::new(error.line.max(1), format!("column {}: {message}", error.col), *fix)
}

/// Reports either an invalid concatenation or a circular substitution at `location`.
pub fn convert_resolve_error(error: &ResolveError, location: &Location) -> ConfigError {
    let (message, fix) = if error.message.contains("concatenation") {
        (
            "text is joined to a block or a list".to_owned(),
            "put each setting on a line of its own, and check that every ${...} here names something that exists",
        )
    } else {
        (format!("${{{}}} depends on itself", error.path), "give one of the settings involved a value of its own")
    };
    ConfigError { location: location.clone(), message, fix: fix.into() }
}
