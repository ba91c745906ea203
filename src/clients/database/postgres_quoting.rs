//! Quotes text for PostgreSQL.

/// Returns an escape string literal, whose meaning does not depend on `standard_conforming_strings`.
pub fn quote_text(text: &str) -> String {
    format!("E'{}'", text.replace('\\', "\\\\").replace('\'', "''"))
}
