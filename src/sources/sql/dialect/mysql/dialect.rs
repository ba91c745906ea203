//! Implements `Dialect` for MySQL and MariaDB.

use std::path::Path;
use std::sync::Arc;

use async_trait::async_trait;
use sqlx::error::DatabaseError;
use sqlx::mysql::{MySqlColumn, MySqlConnection, MySqlDatabaseError, MySqlRow};
use sqlx::{AssertSqlSafe, Column, Executor, Row, SqlSafeStr, Statement, Type, TypeInfo};

use super::quoting::{build_table_condition, quote_text};
use super::url::MySqlUrl;
use super::{activity, lineage};
use crate::clients::database::Login;
use crate::diagnostics::{Error, Result};
use crate::sources::sql::activity::Activity;
use crate::sources::sql::dialect::contract::{ColumnOrigin, Connection, Dialect, Lineage, ResultColumn, RowSink};
use crate::sources::sql::dialect::driver;
use crate::sources::sql::dialect::errors::{Cause, attribute_to_url};
use crate::sources::sql::dialect::standard_sql::{
    build_range_condition, format_standard_literal, format_unquoted_value, quote_name,
};
use crate::sources::sql::slider_value::{self, ONE, SliderValue, Span};
use crate::sources::sql::value::{RawValue, ValueFormat};
use crate::sources::sql::value_type::SliderValueType;

/// The Unix seconds that every server version can convert to a wall time, with a margin for clock changes.
const CONVERTIBLE_SECONDS: std::ops::Range<SliderValue> = 86_400..(1 << 31) - 86_400;

/// The dialect of `mysql:` and `mariadb:` URLs.
pub struct MySql {
    url: MySqlUrl,
    database_address: Arc<str>,
    server: String,
}

impl MySql {
    /// Parses the URL without connecting. Fails on an invalid or unsupported parameter.
    pub fn new(login: &Login, base_directory: &Path) -> Result<Self> {
        let url = MySqlUrl::parse(login, base_directory)?;
        let server = url.address.format_server();
        Ok(Self { database_address: format!("MySQL at {server}/{}", url.address.database).into(), url, server })
    }
}

/// A TIMESTAMP is compared as a wall time, and wall times repeat when daylight saving time ends. So the exact bound
/// applies to its Unix seconds, and this bound, for the index, is a wall time that excludes no matching instant.
fn build_wall_time_bound(slider_value: SliderValue, is_lower_bound: bool) -> Option<String> {
    let seconds = slider_value.div_euclid(ONE) + if is_lower_bound { 0 } else { 1 };
    let (function, shift) = if is_lower_bound { ("LEAST", 7200) } else { ("GREATEST", -7200) };
    let seconds = match seconds {
        _ if CONVERTIBLE_SECONDS.contains(&seconds) => seconds,
        _ if is_lower_bound == (seconds < CONVERTIBLE_SECONDS.start) => return None,
        _ => seconds.clamp(CONVERTIBLE_SECONDS.start, CONVERTIBLE_SECONDS.end),
    };
    Some(format!("{function}(FROM_UNIXTIME({seconds}), FROM_UNIXTIME({}) - INTERVAL {shift} SECOND)", seconds + shift))
}

fn classify_error(error: &dyn DatabaseError) -> Cause {
    match error.try_downcast_ref::<MySqlDatabaseError>().map_or(0, MySqlDatabaseError::number) {
        1040 | 1203 | 1226 => Cause::ConnectionLimit,
        1047 | 1053 | 1158..=1161 | 1205 | 1213 | 1317 | 1412 | 1927 | 4031 => Cause::Transient,
        1044..=1046 | 1049 | 1130 | 1698 | 1820 | 1862 => Cause::Login,
        1142 | 1143 | 1227 | 1345 | 1356 | 1370 => Cause::Privilege,
        1792 => Cause::WriteAttempt,
        _ if error.code().is_some_and(|sqlstate| matches!(sqlstate.get(..2), Some("21" | "22"))) => Cause::Data,
        _ => Cause::Other,
    }
}

#[async_trait]
impl Dialect for MySql {
    fn get_database_address(&self) -> &str {
        &self.database_address
    }

    fn create_parser_dialect(&self) -> Box<dyn sqlparser::dialect::Dialect> {
        Box::new(sqlparser::dialect::MySqlDialect {})
    }

    async fn open_connection(&self) -> Result<Box<dyn Connection>> {
        let convert_error =
            |error| attribute_to_url(driver::convert_error(error, &self.database_address, classify_error));
        let inner = self.url.open_connection().await.map_err(convert_error)?;
        let mut session = Session {
            inner,
            database_address: self.database_address.clone(),
            tinyint1_is_boolean: self.url.tinyint1_is_boolean,
        };
        for statement in &self.url.setup_statements {
            session.query_rows(statement).await.map_err(attribute_to_url)?;
        }
        if !self.url.setup_statements.is_empty() {
            session.query_rows("SET character_set_client = utf8mb4, character_set_results = utf8mb4").await?;
        }
        // A server-wide row limit would truncate a result without an error.
        session.query_rows("SET sql_select_limit = 18446744073709551615").await?;
        // MySQL would report a table's AUTO_INCREMENT from a cache that is up to a day old.
        session.query_rows("SET /*!80003 information_schema_stats_expiry = 0, */ autocommit = 1").await?;
        session.query_rows("SET SESSION TRANSACTION ISOLATION LEVEL REPEATABLE READ, READ ONLY").await?;
        Ok(Box::new(session))
    }

    async fn trace_slider(
        &self,
        connection: &mut dyn Connection,
        sql: &str,
        origin: Option<&ColumnOrigin>,
    ) -> Result<Lineage> {
        lineage::trace_slider(connection, sql, origin).await
    }

    fn build_clock_query(&self, unix_time: Option<i64>) -> String {
        let seconds = unix_time.map_or("CAST(@@timestamp AS DECIMAL(17, 6))".to_owned(), |unix_time| {
            SliderValue::from(unix_time).clamp(CONVERTIBLE_SECONDS.start, CONVERTIBLE_SECONDS.end).to_string()
        });
        format!("SELECT t, FROM_UNIXTIME(t), FROM_UNIXTIME(t + 7200) FROM (SELECT {seconds} AS t) clock")
    }

    fn build_columns_query(&self, table: &str) -> String {
        format!(
            "SELECT column_name, column_type, is_nullable = 'YES',
                    CASE WHEN extra LIKE '%auto_increment%' THEN 'sequence' WHEN extra LIKE '%on update%' THEN 'update' END, NULL
             FROM information_schema.columns WHERE {} ORDER BY ordinal_position",
            build_table_condition(table)
        )
    }

    fn build_indexes_query(&self, table: &str) -> String {
        format!(
            "SELECT index_name, index_name = 'PRIMARY', non_unique = 0, column_name
             FROM information_schema.statistics WHERE {} ORDER BY index_name, seq_in_index",
            build_table_condition(table)
        )
    }

    fn build_liveness_query(&self, query_tag: &str) -> Option<String> {
        Some(format!(
            "SELECT 1, IF(state LIKE 'Waiting for %', state, NULL) FROM information_schema.processlist
             WHERE info LIKE '{query_tag}%' AND COALESCE(state, '') NOT IN ('Writing to net', 'Sending to client')"
        ))
    }

    fn build_table_state_queries(&self, origin: &ColumnOrigin) -> Vec<String> {
        // TRUNCATE and OPTIMIZE both assign a new InnoDB table id, but only OPTIMIZE changes `create_time`. That has
        // a resolution of one second, so a recent value is ambiguous. MariaDB and MySQL name the dictionary
        // differently.
        let find_table_id = |dictionary| {
            format!(
                "(SELECT table_id FROM information_schema.{dictionary} WHERE name = {})",
                quote_text(&origin.table.replacen('.', "/", 1))
            )
        };
        let build_query = |table_id: String| {
            format!(
                "SELECT CONCAT_WS('/', created, id), IF(created < UNIX_TIMESTAMP() - 1, created, NULL), id, counter, NULL
                 FROM (SELECT UNIX_TIMESTAMP(create_time) AS created, {table_id} AS id,
                              IF(table_type = 'VIEW', NULL, GREATEST(COALESCE(auto_increment, 1), 1) - 1) AS counter
                       FROM information_schema.tables WHERE {} LIMIT 1) state",
                build_table_condition(&origin.table)
            )
        };
        [find_table_id("innodb_sys_tables"), find_table_id("innodb_tables"), "NULL".into()].map(build_query).into()
    }

    async fn read_activity(&self, connection: &mut dyn Connection) -> Result<Activity> {
        activity::read_activity(connection).await
    }

    fn get_activity_scope(&self) -> &str {
        &self.server
    }

    fn format_placeholder(&self, value_type: SliderValueType, slider_value: SliderValue, is_quoted: bool) -> String {
        match value_type {
            SliderValueType::Instant => build_wall_time_bound(slider_value, true)
                .unwrap_or_else(|| format_standard_literal(SliderValueType::Local, slider_value.min(-ONE * 86_400))),
            _ if is_quoted => format!("'{}'", format_unquoted_value(value_type, slider_value)),
            _ => format_standard_literal(value_type, slider_value),
        }
    }

    fn build_span_condition(&self, value_type: SliderValueType, column: &str, span: Span) -> String {
        let (from, to) = value_type.get_sql_bounds(span);
        let Some(seconds) = self.build_numeric_expression(value_type, column) else {
            return build_range_condition(column, (from, to), |slider_value| {
                format_standard_literal(value_type, slider_value)
            });
        };
        let lower_condition =
            from.and_then(|from| build_wall_time_bound(from, true)).map(|wall_time| format!("{column} >= {wall_time}"));
        let upper_condition =
            to.and_then(|to| build_wall_time_bound(to, false)).map(|wall_time| format!("{column} < {wall_time}"));
        let exact_condition = build_range_condition(&seconds, (from, to), slider_value::format_decimal);
        [Some(format!("{column} IS NOT NULL")), lower_condition, upper_condition, Some(exact_condition)]
            .into_iter()
            .flatten()
            .collect::<Vec<_>>()
            .join(" AND ")
    }

    fn quote_origin(&self, origin: &ColumnOrigin) -> (String, String) {
        let table: Vec<String> = origin.table.splitn(2, '.').map(|name| quote_name(name, '`')).collect();
        (table.join("."), quote_name(&origin.column, '`'))
    }

    fn build_numeric_expression(&self, value_type: SliderValueType, column: &str) -> Option<String> {
        (value_type == SliderValueType::Instant).then(|| format!("COALESCE(UNIX_TIMESTAMP({column}), 0)"))
    }
}

struct Session {
    inner: MySqlConnection,
    tinyint1_is_boolean: bool,
    database_address: Arc<str>,
}

#[async_trait]
impl Connection for Session {
    async fn describe_query(&mut self, sql: &str) -> Result<Vec<ResultColumn>> {
        let statement = self.inner.prepare(AssertSqlSafe(sql).into_sql_str()).await;
        let statement =
            statement.map_err(|error| driver::convert_error(error, &self.database_address, classify_error))?;
        let unqualify_table = |table: &str| table.split_once('.').map_or(table, |(_, table)| table).to_owned();
        let describe_column = |column| match driver::convert_column(
            column,
            classify_type(column, self.tinyint1_is_boolean),
            unqualify_table,
        ) {
            // Depending on the query plan, 1 is returned as that byte or as the digit, and both are valid values.
            ResultColumn { name, origin: None, value_format: ValueFormat::Bits, .. } => Err(Error::new(
                format!(
                    "\"{name}\" is a computed BIT value, which {} returns in an ambiguous format",
                    self.database_address
                ),
                "convert it to a number in `query`, as in `flag + 0`",
            )),
            column => Ok(column),
        };
        statement.columns().iter().map(describe_column).collect()
    }

    async fn fetch_rows(&mut self, sql: &str, sink: &mut dyn RowSink) -> Result<()> {
        let decode_cell = |row: &MySqlRow, index: usize, sink: &mut dyn RowSink| {
            sink.push_cell(row.try_get_unchecked::<Option<&[u8]>, _>(index)?.map_or(RawValue::Null, RawValue::Text));
            Ok(())
        };
        driver::stream_rows(self.inner.fetch_many(AssertSqlSafe(sql)), sink, decode_cell, |error| {
            driver::convert_error(error, &self.database_address, classify_error)
        })
        .await
    }
}

fn classify_type(column: &MySqlColumn, tinyint1_is_boolean: bool) -> (ValueFormat, &'static [SliderValueType]) {
    let type_info = column.type_info();
    match type_info.name() {
        // BOOLEAN is only another name for TINYINT(1).
        "BOOLEAN" => (ValueFormat::TinyInt1 { is_boolean: tinyint1_is_boolean }, &[]),
        "DECIMAL" => (ValueFormat::Number, &[SliderValueType::Decimal]),
        "DOUBLE" => (ValueFormat::Number, &[SliderValueType::Float]),
        "FLOAT" | "YEAR" => (ValueFormat::Number, &[]),
        "DATE" => (ValueFormat::DateTime, &[SliderValueType::Date]),
        "DATETIME" => (ValueFormat::DateTime, &[SliderValueType::Local]),
        "TIMESTAMP" => (ValueFormat::DateTime, &[SliderValueType::Instant]),
        "BIT" => (ValueFormat::Bits, &[]),
        "JSON" => (ValueFormat::Json, &[]),
        name if name.contains("INT") => (ValueFormat::Number, &[SliderValueType::Integer]),
        // Text with a `_bin` collation has a binary type name.
        _ if <str as Type<sqlx::MySql>>::compatible(type_info) => (ValueFormat::Text, &[]),
        name if ["BINARY", "BLOB", "GEOMETRY", "VECTOR"].iter().any(|word| name.contains(word)) => {
            (ValueFormat::Binary, &[])
        }
        _ => (ValueFormat::Text, &[]),
    }
}
