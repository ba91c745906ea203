//! The columns of a batch, and their lookup by name.

use serde::{Deserialize, Serialize};

use super::name::fold_name;
use crate::diagnostics::{Error, Result, text};

/// A column of a schema. Dead letters store it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Column {
    pub name: String,
    /// The SQL table, when the column is neither an alias nor an expression.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub table: Option<String>,
}

impl Column {
    /// Creates a column without a table.
    pub fn from_name(name: impl Into<String>) -> Self {
        Self { name: name.into(), table: None }
    }

    /// Returns `{table}_{name}`, or only `name` without a table. It is the default output key of the column.
    pub fn get_full_name(&self) -> String {
        match &self.table {
            Some(table) => format!("{table}_{}", self.name),
            None => self.name.clone(),
        }
    }
}

/// The columns of a batch, in order. Names need not be unique.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Schema {
    pub columns: Vec<Column>,
}

impl Schema {
    /// Does not reject duplicate names; `find_column` reports them when they are referenced.
    pub fn new(columns: Vec<Column>) -> Self {
        Self { columns }
    }

    /// Creates a schema whose columns have no table.
    pub fn from_names<S: Into<String>>(names: impl IntoIterator<Item = S>) -> Self {
        Self::new(names.into_iter().map(Column::from_name).collect())
    }

    /// Returns the index of every column that matches `name`, as `column` or as `table_column`.
    pub fn find_matching_columns(&self, name: &str) -> Vec<usize> {
        let requested_name = fold_name(name);
        let is_match = |column: &Column| {
            fold_name(&column.name) == requested_name
                || (column.table.is_some() && fold_name(&column.get_full_name()) == requested_name)
        };
        (0..self.columns.len()).filter(|&index| is_match(&self.columns[index])).collect()
    }

    /// Returns the index of the column that matches `name`. Fails if no column or several columns match.
    pub fn find_column(&self, name: &str) -> Result<usize> {
        match self.find_matching_columns(name)[..] {
            [index] => Ok(index),
            [] => Err(self.create_missing_column_error(name)),
            ref indexes => {
                let describe_column =
                    |&index: &usize| format!("{} (index {index})", self.columns[index].get_full_name());
                let descriptions: Vec<String> = indexes.iter().map(describe_column).collect();
                Err(Error::new(
                    format!("the column name \"{name}\" is ambiguous: it appears as {}", descriptions.join(" and ")),
                    "give the columns different names, or map the intended column by its full name or its index",
                ))
            }
        }
    }

    /// Returns `index`, which comes from the configuration, or an error if it is out of range.
    pub fn validate_index(&self, index: usize) -> Result<usize> {
        if index < self.columns.len() {
            return Ok(index);
        }
        Err(Error::new(
            format!("there is no column with index {index}; the columns found are {}", self.format_column_names()),
            format!("indexes count from 0, so use one below {}", self.columns.len()),
        ))
    }

    fn create_missing_column_error(&self, name: &str) -> Error {
        let fix = match text::find_closest_match(name, self.columns.iter().map(|column| column.name.as_str())) {
            Some(suggestion) => {
                format!("map \"{suggestion}\" if that is the intended column, or add the column to the source")
            }
            None => "map one of those columns, or add the column to the source".to_owned(),
        };
        Error::new(format!("there is no column \"{name}\"; the columns found are {}", self.format_column_names()), fix)
    }

    fn format_column_names(&self) -> String {
        let names: Vec<&str> = self.columns.iter().map(|column| column.name.as_str()).collect();
        text::truncate_text(&names.join(", "), 2000).into_owned()
    }
}
