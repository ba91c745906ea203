//! Detects the placeholder syntax of other tools, `${name}`, `%{name}` and `{{name}}`, which would be sent as text.

use crate::diagnostics::{Error, Result};
use crate::row::Schema;

const DELIMITERS: [(&str, &str); 3] = [("${", "}"), ("%{", "}"), ("{{", "}}")];

/// Returns the identifier at the start of `text`, if `closing_delimiter` follows it.
pub fn parse_name<'a>(text: &'a str, closing_delimiter: &str) -> Option<&'a str> {
    let end = text.find(|symbol: char| !symbol.is_alphanumeric() && !"_-. ".contains(symbol))?;
    let name = text[..end].trim();
    (text[end..].starts_with(closing_delimiter) && name.contains(char::is_alphabetic)).then_some(name)
}

/// Returns the error for a template that has `name` between `opening_delimiter` and `closing_delimiter`.
pub fn create_syntax_error(opening_delimiter: &str, name: &str, closing_delimiter: &str) -> Error {
    let alternative = match opening_delimiter.strip_suffix('{') {
        Some(prefix @ ("$" | "%")) => {
            format!("for a literal {prefix} before the value, write {{'{prefix}'}}{{{name}}}")
        }
        _ => format!("for the name in literal braces, write {{'{{{name}}}'}}"),
    };
    Error::new(
        format!("{opening_delimiter}{name}{closing_delimiter} is the placeholder syntax of another tool"),
        format!("write the column as {{{name}}}; {alternative}"),
    )
}

/// Fails if the static value `text` has a placeholder for a column of `schema`, which would never be substituted.
pub fn reject_column_placeholders(text: &str, schema: &Schema) -> Result<()> {
    for (opening_delimiter, closing_delimiter) in DELIMITERS {
        let mut names =
            text.split(opening_delimiter).skip(1).filter_map(|suffix| parse_name(suffix, closing_delimiter));
        if let Some(name) = names.find(|name| !schema.find_matching_columns(name).is_empty()) {
            return Err(Error::new(
                format!(
                    "a static value contains {opening_delimiter}{name}{closing_delimiter}, \
                     which would be sent as literal text"
                ),
                format!("to send the column, write `{{ type = name, value = \"{name}\" }}`"),
            ));
        }
    }
    Ok(())
}
