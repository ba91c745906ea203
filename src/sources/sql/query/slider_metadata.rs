//! The facts about the slider column that query analysis takes from the database.

use super::scope::{OutputColumn, Relation};
use crate::sources::sql::catalog::Table;

/// The database's metadata for the slider column.
#[derive(Clone)]
pub struct SliderMetadata<'a> {
    pub column: OutputColumn,
    /// The table that it comes from, in lower case.
    pub table_name: Option<String>,
    pub table: &'a Table,
}

impl SliderMetadata<'_> {
    /// True if `relation` is the slider's table, and has the column `name`.
    pub fn has_column(&self, relation: &Relation, name: &str) -> bool {
        relation.table.is_some()
            && relation.table == self.table_name
            && self.table.columns.iter().any(|column| column.name.to_lowercase() == name)
    }
}
