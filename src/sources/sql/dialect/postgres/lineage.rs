//! Traces a slider to the table columns that supply it. The planner has already expanded views, unions and inlined
//! functions, so the query plan is traversed instead of their definitions.

use std::collections::{BTreeSet, HashMap};

use serde::Deserialize;
use sqlparser::dialect::PostgreSqlDialect;
use sqlparser::tokenizer::{Token, Tokenizer};

use crate::clients::database::quote_text;
use crate::diagnostics::{Error, Result};
use crate::sources::sql::dialect::contract::{ColumnOrigin, Connection, Lineage};
use crate::sources::sql::dialect::standard_sql::quote_name;

/// For the columns in `{sources}`: the kind and name of each table and of its partitions and inheritance children, and
/// then, with the kind `S`, each cached sequence that generates the column there or in a parent.
const CATALOG_QUERY: &str = "
    WITH RECURSIVE descendants (relid, attname) AS (
        SELECT to_regclass(name)::oid, attname FROM (VALUES {sources}) sources (name, attname)
        UNION SELECT inhrelid, attname FROM descendants JOIN pg_inherits ON inhparent = relid
    ), family (relid, attname) AS (
        TABLE descendants UNION SELECT inhparent, attname FROM family JOIN pg_inherits ON inhrelid = relid
    ), attributes AS (
        SELECT attrelid, attnum FROM family JOIN pg_attribute a ON (attrelid, a.attname::text) = (relid, family.attname)
    )
    SELECT relkind::text, oid::regclass::text FROM pg_class WHERE oid IN (SELECT relid FROM descendants)
    UNION ALL
    SELECT 'S', seqrelid::regclass::text FROM pg_sequence WHERE seqcache > 1 AND seqrelid IN (
        SELECT refobjid FROM attributes JOIN pg_attrdef d ON (adrelid, adnum) = (attrelid, attnum)
            JOIN pg_depend ON classid = 'pg_attrdef'::regclass AND objid = d.oid
        UNION SELECT objid FROM attributes JOIN pg_depend ON classid = 'pg_class'::regclass
            AND (refclassid, refobjid, refobjsubid) = ('pg_class'::regclass, attrelid, attnum))";

#[derive(Deserialize)]
struct ExplainOutput {
    #[serde(rename = "Plan")]
    plan: PlanNode,
}

#[derive(Deserialize)]
struct PlanNode {
    #[serde(rename = "Node Type")]
    node_type: String,
    #[serde(rename = "Schema")]
    schema: Option<String>,
    #[serde(rename = "Relation Name")]
    relation: Option<String>,
    #[serde(rename = "Alias")]
    alias: Option<String>,
    #[serde(rename = "CTE Name")]
    cte_name: Option<String>,
    #[serde(rename = "Subplan Name")]
    subplan_name: Option<String>,
    #[serde(rename = "Output", default)]
    outputs: Vec<String>,
    #[serde(rename = "Plans", default)]
    children: Vec<PlanNode>,
}

impl PlanNode {
    /// True for a node that the expressions above it refer to by name: a scan, or the union of several branches.
    fn is_named_input(&self) -> bool {
        self.alias.is_some()
            || ["Append", "Merge Append", "Recursive Union", "Foreign Scan", "Custom Scan"].contains(&&*self.node_type)
            || self.node_type == "SetOp"
    }

    fn collect_named_inputs<'a>(&'a self, inputs: &mut Vec<&'a Self>) {
        if self.is_named_input() {
            return inputs.push(self);
        }
        self.children.iter().for_each(|child| child.collect_named_inputs(inputs));
    }

    fn collect_subplans<'a>(&'a self, subplans: &mut HashMap<&'a str, Vec<&'a Self>>) {
        if let Some(name) = &self.subplan_name {
            subplans.entry(name).or_default().push(self);
        }
        self.children.iter().for_each(|child| child.collect_subplans(subplans));
    }

    /// The `alias.column` references in this node's outputs, and all of their words.
    fn parse_outputs(&self) -> (Vec<(String, String)>, Vec<String>) {
        let tokens = Tokenizer::new(&PostgreSqlDialect {}, &self.outputs.join(", ")).tokenize().unwrap_or_default();
        let parse_reference = |tokens: &[Token]| match tokens {
            [Token::Word(alias), Token::Period, Token::Word(name)] => Some((alias.value.clone(), name.value.clone())),
            _ => None,
        };
        let parse_word = |token: &Token| if let Token::Word(word) = token { Some(word.value.clone()) } else { None };
        (tokens.windows(3).filter_map(parse_reference).collect(), tokens.iter().filter_map(parse_word).collect())
    }
}

/// The state of a plan traversal. If the plan does not identify the slider among the outputs of a subquery or union,
/// all of them are traced.
#[derive(Default)]
struct PlanTrace<'a> {
    /// The subplans by name. Each is removed when it is traced.
    subplans: HashMap<&'a str, Vec<&'a PlanNode>>,
    /// Quoted table names, each with a column name.
    sources: BTreeSet<(String, String)>,
    /// The type of a node that reads no table.
    opaque_node_type: Option<&'a str>,
}

impl<'a> PlanTrace<'a> {
    fn trace_outputs(&mut self, node: &'a PlanNode) {
        let (mut inputs, (references, _)) = (Vec::new(), node.parse_outputs());
        node.collect_named_inputs(&mut inputs);
        if references.is_empty() {
            return inputs.iter().for_each(|input| self.trace_input(input, &input.parse_outputs().1));
        }
        let mut is_unresolved = false;
        let mut columns_by_alias = HashMap::<&str, Vec<String>>::new();
        for (alias, column) in &references {
            is_unresolved |= !inputs.iter().any(|input| input.alias.as_ref() == Some(alias));
            columns_by_alias.entry(alias).or_default().push(column.clone());
        }
        for input in inputs {
            match input.alias.as_deref().map(|alias| columns_by_alias.get(alias)) {
                Some(Some(columns)) => self.trace_input(input, columns),
                // A union has no alias, and is referred to by that of a branch or a parent table.
                None if is_unresolved => self.trace_input(input, &[]),
                _ => {}
            }
        }
    }

    fn trace_input(&mut self, input: &'a PlanNode, columns: &[String]) {
        if let Some((schema, relation)) = input.schema.as_ref().zip(input.relation.as_ref()) {
            let table = format!("{}.{}", quote_name(schema, '"'), quote_name(relation, '"'));
            // The empty name keeps a table in the list when none of its columns is named.
            let columns = columns.iter().cloned().chain([String::new()]);
            return self.sources.extend(columns.map(|column| (table.clone(), column)));
        }
        match &*input.node_type {
            "Function Scan" | "Foreign Scan" | "Custom Scan" => self.opaque_node_type = Some(&input.node_type),
            "CTE Scan" => {
                let name = format!("CTE {}", input.cte_name.as_deref().unwrap_or_default());
                self.subplans.remove(&*name).into_iter().flatten().for_each(|subplan| self.trace_outputs(subplan));
            }
            _ => {
                let branches = input.children.iter().filter(|child| child.subplan_name.is_none());
                branches.for_each(|branch| self.trace_outputs(branch));
            }
        }
    }
}

/// Reads the catalog, and also the plan of `sql` if `origin` is unknown or in a view.
pub async fn trace_slider(
    connection: &mut dyn Connection,
    sql: &str,
    origin: Option<&ColumnOrigin>,
) -> Result<Lineage> {
    let mut sources = BTreeSet::from_iter(origin.map(|origin| (origin.table.clone(), origin.column.clone())));
    let relations = query_catalog(connection, &sources).await?;
    if origin.is_some() && relations.iter().all(|row| row[0] != "v") {
        return Ok(build_lineage(&relations));
    }
    let json =
        connection.query_rows(&format!("EXPLAIN (VERBOSE, COSTS OFF, FORMAT JSON) {sql}")).await?.concat().concat();
    let Ok([ExplainOutput { plan }]) = serde_json::from_str::<[ExplainOutput; 1]>(&json) else {
        return Ok(Lineage::from_visibility_error(
            "the query's plan is too deeply nested to trace",
            "simplify `query`",
        ));
    };
    let mut trace = PlanTrace::default();
    plan.collect_subplans(&mut trace.subplans);
    trace.trace_outputs(&plan);
    sources.append(&mut trace.sources);
    let mut lineage = build_lineage(&query_catalog(connection, &sources).await?);
    lineage.visibility_error = lineage.visibility_error.or(trace.opaque_node_type.map(|node_type| match node_type {
        "Function Scan" => {
            Error::new("the slider comes from a function, which may read another server", "select from its tables")
        }
        _ => Error::new("the slider comes from a table on another server", "connect to that server"),
    }));
    Ok(lineage)
}

async fn query_catalog(
    connection: &mut dyn Connection,
    sources: &BTreeSet<(String, String)>,
) -> Result<Vec<Vec<String>>> {
    if sources.is_empty() {
        return Ok(Vec::new());
    }
    let values: Vec<String> =
        sources.iter().map(|(table, name)| format!("({}, {})", quote_text(table), quote_text(name))).collect();
    connection.query_rows(&CATALOG_QUERY.replace("{sources}", &values.join(", "))).await
}

fn build_lineage(relations: &[Vec<String>]) -> Lineage {
    let find_name = |kind: &str| relations.iter().find(|row| row[0] == kind).map(|row| row[1].clone());
    let lineage = match (find_name("f"), find_name("m")) {
        (Some(table), _) => Lineage::from_visibility_error(
            format!("the foreign table {table} is on another server"),
            "connect to that server",
        ),
        (_, Some(view)) => Lineage::from_visibility_error(
            format!("a row reaches the materialized view {view} only at a later refresh"),
            "select from its tables, or set `lookback` above the time between refreshes",
        ),
        _ => Lineage::default(),
    };
    Lineage { cached_sequence: find_name("S"), ..lineage }
}
