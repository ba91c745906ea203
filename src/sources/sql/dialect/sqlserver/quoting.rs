//! Quotes values and identifiers for SQL Server statements.

/// Returns a Unicode string literal.
pub fn quote_text(text: &str) -> String {
    format!("N'{}'", text.replace('\'', "''"))
}

/// Uses brackets, whose meaning does not depend on QUOTED_IDENTIFIER.
pub fn quote_identifier(name: &str) -> String {
    format!("[{}]", name.replace(']', "]]"))
}
