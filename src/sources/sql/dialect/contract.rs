//! The operations that each database implements.

use async_trait::async_trait;

use super::standard_sql::{build_range_condition, format_standard_literal, format_unquoted_value, quote_name};
use crate::diagnostics::{Error, Result};
use crate::sources::sql::activity::Activity;
use crate::sources::sql::slider::Lookback;
use crate::sources::sql::slider_value::{SliderValue, Span};
use crate::sources::sql::value::{RawValue, ValueFormat};
use crate::sources::sql::value_type::SliderValueType;

/// The metadata of one column of a query's result.
#[derive(Clone, Debug, PartialEq)]
pub struct ResultColumn {
    pub name: String,
    /// `None` for an expression, and if the database does not report the origin.
    pub origin: Option<ColumnOrigin>,
    pub value_format: ValueFormat,
    /// The types as which it can be a slider column: at most one numeric type and one time type.
    pub value_types: &'static [SliderValueType],
}

/// The table column that a result column is selected from.
#[derive(Clone, Debug, PartialEq)]
pub struct ColumnOrigin {
    /// In the format that the dialect's catalog queries accept.
    pub table: String,
    /// Without schema or quotes.
    pub unqualified_table: String,
    pub column: String,
}

/// The properties of a slider's base tables, behind any views, that affect the delivery guarantee.
#[derive(Clone, Debug, Default)]
pub struct Lineage {
    /// A sequence that generates the slider's values, of which each session caches a range.
    pub cached_sequence: Option<String>,
    /// Why the server's open transactions may not include those that write the slider, and the fix.
    pub visibility_error: Option<Error>,
}

impl Lineage {
    /// Returns the lineage of a slider whose writing transactions may not be listed, for `reason`.
    pub fn from_visibility_error(reason: impl std::fmt::Display, fix: &str) -> Self {
        Self { visibility_error: Some(Error::new(reason, fix)), ..Self::default() }
    }

    /// Where some transactions may not be listed, `lookback` must cover them. Those that are listed are still awaited.
    pub fn adjust_lookback(&self, configured_lookback: Lookback) -> Lookback {
        if self.visibility_error.is_some() {
            Lookback { observable_delay: configured_lookback.unobservable_delay, ..configured_lookback }
        } else {
            configured_lookback
        }
    }
}

/// Consumes a result, one value at a time.
pub trait RowSink: Send {
    /// Appends the next value of the current row.
    fn push_cell(&mut self, raw_value: RawValue);
    /// Completes the current row. An error aborts the query.
    fn end_row(&mut self) -> Result<()>;
}

/// Collects a small result in memory, with NULL as an empty string.
#[derive(Default)]
pub struct TextRows {
    pub rows: Vec<Vec<String>>,
    current_row: Vec<String>,
}

impl RowSink for TextRows {
    fn push_cell(&mut self, raw_value: RawValue) {
        self.current_row.push(match raw_value {
            RawValue::Null | RawValue::Invalid(_) => String::new(),
            RawValue::Number(text) => text.to_owned(),
            RawValue::Text(bytes) | RawValue::Binary(bytes) => String::from_utf8_lossy(bytes).into_owned(),
        });
    }

    fn end_row(&mut self) -> Result<()> {
        self.rows.push(std::mem::take(&mut self.current_row));
        Ok(())
    }
}

/// A read-only session, with no transaction open between calls. It is not reused after an error.
#[async_trait]
pub trait Connection: Send {
    /// Returns the current result columns of `sql` without running it.
    async fn describe_query(&mut self, sql: &str) -> Result<Vec<ResultColumn>>;

    /// Runs `sql` and streams its rows to `sink`.
    async fn fetch_rows(&mut self, sql: &str, sink: &mut dyn RowSink) -> Result<()>;

    /// Like `fetch_rows`, for a SELECT of the user's data. A value that cannot be decoded does not fail the query.
    async fn fetch_user_rows(&mut self, sql: &str, sink: &mut dyn RowSink) -> Result<()> {
        self.fetch_rows(sql, sink).await
    }

    /// Returns a small result in memory, with NULL as an empty string.
    async fn query_rows(&mut self, sql: &str) -> Result<Vec<Vec<String>>> {
        let mut text_rows = TextRows::default();
        self.fetch_rows(sql, &mut text_rows).await?;
        Ok(text_rows.rows)
    }

    /// False if queries would succeed but read stale data, as after the database file was replaced.
    fn is_current(&self) -> bool {
        true
    }
}

/// The SQL syntax, catalog queries and driver of one database. Only its async methods perform I/O.
#[async_trait]
pub trait Dialect: Send + Sync {
    /// Identifies the database without secrets, such as `PostgreSQL at db:5432/shop`. It is stored with a position.
    fn get_database_address(&self) -> &str;

    /// Returns the sqlparser dialect with which the user's query is tokenized and analyzed.
    fn create_parser_dialect(&self) -> Box<dyn sqlparser::dialect::Dialect>;

    /// Opens a read-only session, with the URL's settings applied.
    async fn open_connection(&self) -> Result<Box<dyn Connection>>;

    /// Opens a connection for the liveness query only. It does not wait for a pooler's server connection, which may
    /// be busy.
    async fn open_monitoring_connection(&self) -> Result<Box<dyn Connection>> {
        self.open_connection().await
    }

    /// Traces the columns that `sql` selects to their tables. `origin` is set if there is one column of known origin.
    async fn trace_slider(
        &self,
        _connection: &mut dyn Connection,
        _sql: &str,
        _origin: Option<&ColumnOrigin>,
    ) -> Result<Lineage> {
        Ok(Lineage::default())
    }

    /// The query returns one row: an instant (now, or `unix_time`) as Unix seconds or a UTC timestamp, its wall time,
    /// and the wall time two hours later if the database can compute it.
    fn build_clock_query(&self, unix_time: Option<i64>) -> String;

    /// The query returns a bound below which every value of `value_type` is committed. `None` if there is no such
    /// query.
    fn get_commit_bound_query(&self, _value_type: SliderValueType) -> Option<&'static str> {
        None
    }

    /// The query returns a row for each database setting that `check` warns about: the message and the fix.
    fn get_warnings_query(&self) -> Option<&'static str> {
        None
    }

    /// The query returns a row for each column: its name; its type; `1` if it is nullable; `sequence`, `commit`
    /// (increasing in commit order) or `update` if the database generates its values; and the name of its sequence if
    /// each session caches a range of it.
    fn build_columns_query(&self, table: &str) -> String;

    /// The query returns a row for each column of each non-partial index, in order: the index, `1` if primary, `1` if
    /// unique, and the column.
    fn build_indexes_query(&self, table: &str) -> String;

    /// Marks `sql` with the comment `query_tag`, by which the liveness query finds it.
    fn add_query_tag(&self, query_tag: &str, sql: &str) -> String {
        format!("{query_tag} {sql}")
    }

    /// The query returns a row if another session is running a statement that starts with `query_tag`. An optional
    /// second column describes the lock that it waits for. `None` for a database without a network connection.
    fn build_liveness_query(&self, query_tag: &str) -> Option<String>;

    /// Alternative queries, those that need more privileges first. Each returns one row, with NULL where unknown:
    /// an id that changes when the table is rewritten or recreated; an id that TRUNCATE does not change; an id that
    /// changes when TRUNCATE restarts the counter of `origin`; that counter's last value; the table's count of updates.
    fn build_table_state_queries(&self, origin: &ColumnOrigin) -> Vec<String>;

    /// Lists the server's open statements and transactions, except those of `connection`.
    async fn read_activity(&self, connection: &mut dyn Connection) -> Result<Activity>;

    /// Dialects with the same scope and the same user share their activity probes.
    fn get_activity_scope(&self) -> &str {
        self.get_database_address()
    }

    /// Builds a SELECT of at most `limit` rows. `clauses` begins with FROM.
    fn build_select(&self, columns: &str, clauses: &str, limit: Option<usize>) -> String {
        format!(
            "SELECT {columns} {clauses}{}",
            limit.map(|row_count| format!(" LIMIT {row_count}")).unwrap_or_default()
        )
    }

    /// Formats the lowest value at or above `slider_value` that a column of `value_type` can store.
    fn format_literal(&self, value_type: SliderValueType, slider_value: SliderValue) -> String {
        format_standard_literal(value_type, slider_value)
    }

    /// Formats the replacement of a placeholder. If `is_quoted`, a type name or a cast may be adjacent to it.
    fn format_placeholder(&self, value_type: SliderValueType, slider_value: SliderValue, is_quoted: bool) -> String {
        if is_quoted {
            format!("'{}'", format_unquoted_value(value_type, slider_value))
        } else {
            self.format_literal(value_type, slider_value)
        }
    }

    /// Builds a condition that is true for exactly the values in `span`. It can use an index, unless `value_type` is
    /// untyped.
    fn build_span_condition(&self, value_type: SliderValueType, column: &str, span: Span) -> String {
        build_range_condition(column, value_type.get_sql_bounds(span), |slider_value| {
            self.format_literal(value_type, slider_value)
        })
    }

    /// Builds the ORDER BY expression that sorts `column` by slider value.
    fn build_sort_expression(&self, _value_type: SliderValueType, column: &str) -> String {
        column.to_owned()
    }

    /// Converts `column` to a number, such as Unix seconds. `None` if the column's text determines its slider value.
    fn build_numeric_expression(&self, _value_type: SliderValueType, _column: &str) -> Option<String> {
        None
    }

    /// For an untyped time: builds an aggregate that returns the `TimeFormats` of `column` as JSON.
    fn build_time_formats_aggregate(&self, _value_type: SliderValueType, _column: &str) -> Option<String> {
        None
    }

    /// Builds a condition for the values at or above `from`. `None` if comparing `column` with a literal is exact.
    fn build_lower_bound(&self, _value_type: SliderValueType, _column: &str, _from: SliderValue) -> Option<String> {
        None
    }

    /// Returns the table name and the column name of `origin`, quoted for use in a statement.
    fn quote_origin(&self, origin: &ColumnOrigin) -> (String, String) {
        (origin.table.clone(), quote_name(&origin.column, '"'))
    }

    /// False where a local time is compared with an instant as if it were UTC.
    fn has_session_time_zone(&self) -> bool {
        true
    }

    /// Returns the default value type of `{lastSchedule}`.
    fn get_last_schedule_type(&self) -> SliderValueType {
        SliderValueType::Local
    }
}
