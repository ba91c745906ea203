//! Proves that every table behind a query is local, by following its synonyms, views and functions in the catalog.
//! This server does not show the transactions of a linked server or an external data source.

use std::collections::HashSet;

use sqlparser::dialect::MsSqlDialect;
use sqlparser::tokenizer::Token;

use super::quoting::{quote_identifier, quote_text};
use crate::diagnostics::Result;
use crate::sources::sql::dialect::contract::{Connection, Lineage};
use crate::sources::sql::query::{Role, SqlToken, find_closing_bracket, find_items, tokenize_sql};

const REMOTE_FUNCTIONS: [&str; 3] = ["OPENQUERY", "OPENROWSET", "OPENDATASOURCE"];
/// These read only their arguments, or a local table.
const LOCAL_FUNCTIONS: [&str; 10] = [
    "openjson",
    "openxml",
    "string_split",
    "generate_series",
    "regexp_matches",
    "regexp_split_to_table",
    "changetable",
    "containstable",
    "freetexttable",
    "nodes",
];

/// A name as it is written. An omitted part is empty.
#[derive(Clone, Debug, Hash, PartialEq, Eq)]
struct ObjectName {
    parts: Vec<String>,
    /// The database and schema of the referencing module, which are searched first. Empty for the query itself.
    default_database: String,
    default_schema: String,
}

impl ObjectName {
    /// The part that is `index` positions before the last.
    fn get_part(&self, index: usize) -> Option<&str> {
        self.parts.iter().rev().nth(index).map(String::as_str).filter(|part| !part.is_empty())
    }

    fn get_database(&self) -> &str {
        self.get_part(2).unwrap_or(&self.default_database)
    }

    /// Returns the object's type, its schema, a synonym's target or a module's definition, and whether a table is
    /// external and memory-optimized. In a version whose `sys.tables` lacks one of those columns, it resolves to
    /// `absent`.
    fn build_catalog_query(&self) -> String {
        let catalog =
            if self.get_database().is_empty() { "sys".into() } else { quote_identifier(self.get_database()) + ".sys" };
        let build_object_id = |schema: &str| {
            let parts = [self.get_database(), schema, self.get_part(0).unwrap_or_default()];
            let parts = parts.map(|part| if part.is_empty() { String::new() } else { quote_identifier(part) });
            format!("OBJECT_ID({})", quote_text(parts.join(".").trim_start_matches('.')))
        };
        let [preferred_id, fallback_id] =
            [self.default_schema.as_str(), ""].map(|default| build_object_id(self.get_part(1).unwrap_or(default)));
        format!(
            "SELECT RTRIM(o.type), s.name, y.base_object_name, m.definition,
                    (SELECT is_external FROM {catalog}.tables t WHERE t.object_id = o.object_id),
                    (SELECT is_memory_optimized FROM {catalog}.tables t WHERE t.object_id = o.object_id)
             FROM {catalog}.all_objects o JOIN {catalog}.schemas s ON s.schema_id = o.schema_id
             LEFT JOIN {catalog}.synonyms y ON y.object_id = o.object_id
             LEFT JOIN {catalog}.sql_modules m ON m.object_id = o.object_id
             CROSS JOIN (SELECT CAST(0 AS bit) AS is_external, CAST(0 AS bit) AS is_memory_optimized) absent
             WHERE o.object_id = COALESCE({preferred_id}, {fallback_id})"
        )
    }
}

/// The lineage is unobservable unless every table of `sql` is shown to be local. `user` is the grantee in the fix.
pub async fn trace_tables(connection: &mut dyn Connection, sql: &str, user: &str) -> Result<Lineage> {
    let build_remote_lineage = |table: &str| {
        Ok(Lineage::from_visibility_error(format!("{table} is on another server"), "connect to that server"))
    };
    // Each text to search for names, with the database and the schema of its module.
    let mut pending_modules = vec![(sql.to_owned(), String::new(), String::new())];
    let mut visited_names = HashSet::new();
    while let Some((text, default_database, default_schema)) = pending_modules.pop() {
        let Ok(tokens) = tokenize_sql(&text, &MsSqlDialect {}) else {
            return Ok(Lineage::from_visibility_error(
                "a view or function cannot be parsed",
                "select from its tables directly",
            ));
        };
        if let Some(function) = REMOTE_FUNCTIONS.iter().find(|name| tokens.iter().any(|token| token.is_keyword(name))) {
            return build_remote_lineage(&format!("the table that {function} reads"));
        }
        for (parts, is_cte) in find_table_names(&tokens) {
            let label = parts.join(".");
            let name = ObjectName {
                parts,
                default_database: default_database.clone(),
                default_schema: default_schema.clone(),
            };
            if name.get_part(3).is_some() {
                return build_remote_lineage(&format!("the table {label}"));
            }
            if !visited_names.insert((name.clone(), is_cte)) {
                continue;
            }
            // A view may read a database whose catalog the user cannot access.
            let rows = match connection.query_rows(&name.build_catalog_query()).await {
                Err(error) if !error.is_transient => Vec::new(),
                rows => rows?,
            };
            let [object_type, schema, synonym_target, definition, is_external, is_memory_optimized] =
                rows.concat().try_into().unwrap_or_default();
            let database = name.get_database().to_owned();
            match object_type.as_str() {
                _ if is_external == "1" || object_type == "ET" => {
                    return build_remote_lineage(&format!("the table {label}"));
                }
                _ if is_memory_optimized == "1" => {
                    let reason =
                        format!("{label} is memory-optimized, and a natively compiled transaction may not be listed");
                    return Ok(Lineage::from_visibility_error(
                        reason,
                        "set `lookback` to more than the longest transaction",
                    ));
                }
                "U" => {}
                _ if schema == "sys" || (is_cte && object_type.is_empty()) => {}
                "SN" => pending_modules.push((format!("SELECT * FROM {synonym_target}"), database, schema)),
                _ if !definition.is_empty() => pending_modules.push((definition, database, schema)),
                _ => {
                    let context =
                        if database.is_empty() { database } else { format!("USE {}; ", quote_identifier(&database)) };
                    return Ok(Lineage::from_visibility_error(
                        format!("the catalog does not show whether {label} reads another server"),
                        &format!("{context}GRANT VIEW DEFINITION TO {}", quote_identifier(user)),
                    ));
                }
            }
        }
    }
    Ok(Lineage::default())
}

/// The parts of each name in a FROM clause, and whether a CTE has that name.
fn find_table_names(tokens: &[SqlToken]) -> Vec<(Vec<String>, bool)> {
    let is_bracket = |index: usize| tokens.get(index).is_some_and(|token| token.token == Token::LParen);
    let is_cte_name = |index: &usize| {
        let keyword_index = if is_bracket(index + 1) { find_closing_bracket(tokens, index + 1) + 1 } else { index + 1 };
        tokens.get(keyword_index).is_some_and(|token| token.is_keyword("as")) && is_bracket(keyword_index + 1)
    };
    let cte_names: Vec<&str> =
        (0..tokens.len()).filter(is_cte_name).filter_map(|index| tokens[index].get_word()).collect();
    let tables = find_items(tokens).into_iter().filter(|item| item.role == Role::Table);
    let read_name = |start: usize| {
        let (mut parts, mut index) = (vec![tokens[start].get_word()?.to_owned()], start + 1);
        while tokens.get(index).is_some_and(|token| token.token == Token::Period) {
            let part = tokens.get(index + 1).and_then(SqlToken::get_word);
            parts.push(part.unwrap_or_default().to_owned());
            index += 1 + usize::from(part.is_some());
        }
        let is_builtin = is_bracket(index) && LOCAL_FUNCTIONS.contains(&parts.last()?.to_lowercase().as_str());
        let is_cte = parts.len() == 1 && cte_names.iter().any(|name| name.eq_ignore_ascii_case(&parts[0]));
        (!is_builtin && !parts[0].starts_with('@')).then_some((parts, is_cte))
    };
    tables.filter_map(|item| read_name(item.range.start)).collect()
}
