//! The current columns of a query's result.

use std::sync::Arc;

use super::catalog::Table;
use super::dialect::{ColumnOrigin, ResultColumn};
use super::query::{OutputColumn, SliderMetadata};
use super::settings::{Mode, Settings};
use super::slider_value::{ONE, SliderValue};
use super::value_type::SliderValueType;
use crate::contracts::TransformChain;
use crate::diagnostics::{Error, ErrorCode, Result};
use crate::row::{Column, Schema, fold_name};

/// An arbitrary value that every slider value type can represent.
const SAMPLE_VALUE: SliderValue = 1_000_000_000 * ONE;

/// The result columns of a query, validated against the listener's transform chain.
pub struct ResultMetadata {
    pub columns: Vec<ResultColumn>,
    pub schema: Arc<Schema>,
    /// The indexes of the columns that reach the target.
    pub mapped_columns: Vec<usize>,
    /// The text that was described.
    pub sql: String,
}

impl ResultMetadata {
    /// Describes the query without running it. Fails if it has no columns, or `chain` rejects them.
    pub async fn query_database(settings: &Settings, chain: &TransformChain) -> Result<Self> {
        let database = &settings.database;
        let is_number = matches!(&settings.mode, Mode::Column(column) if !column.is_time);
        let value_type = if is_number { SliderValueType::Integer } else { database.dialect.get_last_schedule_type() };
        let mut sql = settings
            .query
            .fill_placeholders(&|is_quoted| database.dialect.format_placeholder(value_type, SAMPLE_VALUE, is_quoted));
        let columns = match database.describe_query(&sql).await {
            // NULL is comparable with any type, so a slider of the wrong type gets a specific error later.
            Err(error) if !error.is_transient && settings.query.has_placeholder() => {
                sql = settings.query.fill_placeholders(&|_| "NULL".into());
                database.describe_query(&sql).await.map_err(|_| error)?
            }
            columns => columns?,
        };
        if columns.is_empty() {
            return Err(Error::new("the query returns no columns", "write a SELECT"));
        }
        let schema = Arc::new(Schema::new(columns.iter().map(to_schema_column).collect()));
        Ok(Self { mapped_columns: chain.validate_schema(&schema)?, columns, schema, sql })
    }

    /// Fails if the columns have changed. Values are read by index, so this must be checked after each fetch.
    pub async fn verify_unchanged(&self, settings: &Settings) -> Result<()> {
        if settings.database.describe_query(&self.sql).await? == self.columns {
            Ok(())
        } else {
            Err(create_columns_changed_error())
        }
    }

    /// Returns the index of the result column that is selected from `column` of `table`.
    pub fn find_origin_index(&self, table: &str, column: &str) -> Option<usize> {
        let is_match = |origin: &ColumnOrigin| origin.table == table && origin.column == column;
        self.columns.iter().position(|column| column.origin.as_ref().is_some_and(is_match))
    }

    /// Returns the metadata that query analysis requires for the slider at `index`, which comes from `table`.
    pub fn describe_slider<'a>(&self, index: usize, table: &'a Table) -> SliderMetadata<'a> {
        let name = self.columns[index].name.to_lowercase();
        let table_name = self.columns[index].origin.as_ref().map(|origin| origin.unqualified_table.to_lowercase());
        let is_ambiguous = self.columns.iter().filter(|column| column.name.to_lowercase() == name).count() > 1;
        let column = OutputColumn {
            name,
            index: Some(index),
            following_count: Some(self.columns.len() - 1 - index),
            table: is_ambiguous.then(|| table_name.clone().unwrap_or_default()),
        };
        SliderMetadata { column, table_name, table }
    }

    /// Returns the index of the column `name`, which may be written as `table.column`. `setting` prefixes the error.
    pub fn find_column(&self, name: &str, setting: &str) -> Result<usize> {
        let candidate_names =
            [name.to_owned(), name.replace('.', "_"), name.rsplit('.').next().unwrap_or(name).to_owned()];
        let matched_name =
            candidate_names.iter().find(|candidate_name| !self.schema.find_matching_columns(candidate_name).is_empty());
        self.schema.find_column(matched_name.map_or(name, String::as_str)).map_err(|error| {
            Error::new(format!("{setting}: {}", error.message), "specify exactly one column that `query` selects")
        })
    }
}

/// Returns the error for a result whose columns differ from their description.
pub fn create_columns_changed_error() -> Error {
    let message = "the query's columns changed while it was being read";
    let error = Error::new_transient(message, "no action is needed; the query is retried");
    Error { code: Some(ErrorCode::SchemaChanged), ..error }
}

/// An alias or an expression keeps its own name.
fn to_schema_column(column: &ResultColumn) -> Column {
    let unaliased_origin = column.origin.as_ref().filter(|origin| fold_name(&origin.column) == fold_name(&column.name));
    Column { name: column.name.clone(), table: unaliased_origin.map(|origin| origin.unqualified_table.clone()) }
}
