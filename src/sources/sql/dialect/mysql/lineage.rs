//! Checks the storage engines of a slider's tables, since the activity probe lists only InnoDB's transactions.

use std::collections::BTreeSet;

use sqlparser::dialect::MySqlDialect;
use sqlparser::parser::Parser;

use super::quoting::build_table_condition;
use crate::diagnostics::Result;
use crate::sources::sql::dialect::contract::{ColumnOrigin, Connection, Lineage};
use crate::sources::sql::query::{WalkEvent, walk_tree};

/// InnoDB, and the local engines without transactions, whose writes end with their statement.
const OBSERVABLE_ENGINES: [&str; 10] = [
    "InnoDB",
    "MyISAM",
    "MRG_MyISAM",
    "Aria",
    "MEMORY",
    "CSV",
    "ARCHIVE",
    "BLACKHOLE",
    "SEQUENCE",
    "PERFORMANCE_SCHEMA",
];

fn is_observable(engine: &str) -> bool {
    OBSERVABLE_ENGINES.iter().any(|observable_engine| observable_engine.eq_ignore_ascii_case(engine))
}

/// Follows the views in `sql`. The lineage is unobservable if a table may use an engine not in `OBSERVABLE_ENGINES`.
pub async fn trace_slider(
    connection: &mut dyn Connection,
    sql: &str,
    origin: Option<&ColumnOrigin>,
) -> Result<Lineage> {
    // This proof needs no privilege, unlike reading a view's definition.
    let engines = "SELECT engine FROM information_schema.engines WHERE support IN ('YES', 'DEFAULT')";
    let Some(engine) = connection.query_rows(engines).await?.concat().into_iter().find(|engine| !is_observable(engine))
    else {
        return Ok(Lineage::default());
    };
    let report_unknown = |name: &str| {
        let reason = format!("the tables behind {name} cannot be inspected, and may use the {engine} engine");
        Ok(Lineage::from_visibility_error(reason, "grant SHOW VIEW on the views, and SELECT on their tables"))
    };
    let origin_table = match origin {
        Some(origin) => query_table(connection, &origin.table).await?.map(|_| vec![origin.table.clone()]),
        None => None,
    };
    let Some(mut pending_tables) = origin_table.or_else(|| list_tables(sql)) else { return report_unknown("`query`") };
    let mut visited_tables = BTreeSet::new();
    while let Some(table) = pending_tables.pop() {
        if !visited_tables.insert(table.clone()) {
            continue;
        }
        match query_table(connection, &table).await? {
            Some([engine, _]) if is_observable(&engine) => {}
            Some([engine, _]) if !engine.is_empty() => {
                let reason = format!("{table} uses the {engine} engine, whose transactions are remote or not listed");
                return Ok(Lineage::from_visibility_error(reason, "connect to the server that stores it in InnoDB"));
            }
            view => match view.and_then(|[_, definition]| list_tables(&definition)) {
                Some(tables) => pending_tables.extend(tables),
                None => return report_unknown(&table),
            },
        }
    }
    Ok(Lineage::default())
}

/// A table's engine and a view's definition, which is empty without SHOW VIEW. `None` if the user cannot see `table`.
async fn query_table(connection: &mut dyn Connection, table: &str) -> Result<Option<[String; 2]>> {
    let sql = format!(
        "SELECT engine, (SELECT view_definition FROM information_schema.views WHERE {0})
         FROM information_schema.tables WHERE {0}",
        build_table_condition(table)
    );
    Ok(connection.query_rows(&sql).await?.pop().and_then(|row| row.try_into().ok()))
}

/// The tables and views that `sql` names. `None` if it is empty or cannot be parsed.
fn list_tables(sql: &str) -> Option<Vec<String>> {
    let mut statements = Parser::parse_sql(&MySqlDialect {}, sql).ok()?;
    let mut tables = Vec::new();
    let mut cte_names = Vec::new();
    walk_tree(statements.first_mut()?, &mut |event| match event {
        WalkEvent::EnterQuery(query) => {
            let ctes = query.with.iter().flat_map(|with| &with.cte_tables);
            cte_names.extend(ctes.map(|cte| cte.alias.name.value.clone()));
        }
        WalkEvent::TableName(name) => {
            let parts: Vec<&str> = name.0.iter().filter_map(|part| Some(part.as_ident()?.value.as_str())).collect();
            tables.push(parts.join("."));
        }
        _ => {}
    });
    tables.retain(|table| !cte_names.contains(table));
    Some(tables)
}
