//! Quotes values for MySQL statements.

/// Uses a hexadecimal literal, which is independent of how the SQL mode treats backslashes.
pub fn quote_text(text: &str) -> String {
    format!("_utf8 X'{}'", text.bytes().map(|byte| format!("{byte:02x}")).collect::<String>())
}

/// Builds a condition on `information_schema` for `table`, whose schema defaults to the current database.
pub fn build_table_condition(table: &str) -> String {
    let (schema, table) =
        table.split_once('.').map_or(("DATABASE()".into(), table), |(schema, table)| (quote_text(schema), table));
    format!("table_schema = {schema} AND table_name = {}", quote_text(table))
}
