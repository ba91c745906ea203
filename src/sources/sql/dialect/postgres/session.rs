//! One connection to PostgreSQL. It keeps no session state, because behind a pooler in transaction mode each
//! transaction can run on a different server connection, which other clients use too.

use std::sync::Arc;

use async_trait::async_trait;
use sqlx::error::DatabaseError;
use sqlx::postgres::{PgColumn, PgConnection, PgRow};
use sqlx::{AssertSqlSafe, Column, Executor, Row, SqlSafeStr, Statement, TypeInfo, ValueRef};
use tokio::sync::Mutex;

use super::encoding::{self, RecordSink, Transcoder};
use super::time_zone;
use crate::clients::database::{PostgresUrl, quote_text};
use crate::diagnostics::{Error, Result};
use crate::sources::sql::dialect::contract::{Connection, ResultColumn, RowSink};
use crate::sources::sql::dialect::driver;
use crate::sources::sql::dialect::errors::{Cause, attribute_to_url};
use crate::sources::sql::value::{RawValue, ValueFormat};
use crate::sources::sql::value_type::SliderValueType;

const BASE_PREAMBLE: &str = "SET TRANSACTION READ ONLY; ";

/// Opens the sessions of one database, which share a transcoder.
pub struct Connector {
    url: PostgresUrl,
    database_address: Arc<str>,
    /// The most recently loaded transcoder. Loading one can take the server a second.
    transcoder: Mutex<Option<Arc<Transcoder>>>,
}

impl Connector {
    /// `database_address` is the prefix of error messages.
    pub fn new(mut url: PostgresUrl, database_address: Arc<str>) -> Self {
        // Without a cache sqlx uses the unnamed statement, which does not outlive the next query.
        url.options = url.options.statement_cache_capacity(0);
        Self { url, database_address, transcoder: Mutex::default() }
    }

    fn convert_error(&self, error: sqlx::Error) -> Error {
        driver::convert_error(error, &self.database_address, classify_error)
    }

    /// Opens a read-only session without the URL's settings or the default time zone.
    pub async fn open_basic_session(&self) -> Result<Session> {
        let inner = self.url.open_connection().await.map_err(|error| self.convert_error(error))?;
        Ok(Session {
            inner,
            database_address: self.database_address.clone(),
            preamble: BASE_PREAMBLE.into(),
            transcoder: None,
        })
    }

    /// Opens a read-only session with the URL's settings, the default time zone and any transcoder.
    pub async fn open_session(&self) -> Result<Session> {
        let mut settings = self.url.format_settings(true);
        if !self.url.has_time_zone() {
            let time_zone = Box::pin(time_zone::query_default_time_zone(&self.url)).await;
            let time_zone = time_zone.map_err(|error| self.convert_error(error))?;
            settings += &format!("SET LOCAL TimeZone = {}; ", quote_text(&time_zone));
        }
        let mut session = self.open_basic_session().await?;
        session.preamble += &format!("{settings}SET LOCAL bytea_output = hex; SET LOCAL extra_float_digits = 2; ");
        let encoding = encoding::query_encoding(&mut session, self.url.client_encoding.as_deref()).await;
        if let Some(encoding) = encoding.map_err(attribute_to_url)? {
            let mut cached_transcoder = self.transcoder.lock().await;
            if cached_transcoder.as_ref().is_none_or(|transcoder| transcoder.encoding != encoding) {
                *cached_transcoder = Some(Arc::new(Transcoder::load_character_map(&mut session, encoding).await?));
            }
            session.transcoder = cached_transcoder.clone();
        }
        Ok(session)
    }
}

/// A connection whose queries each run in their own read-only transaction.
pub struct Session {
    inner: PgConnection,
    /// Applies the settings. It is sent with each query, in that query's transaction.
    preamble: String,
    database_address: Arc<str>,
    transcoder: Option<Arc<Transcoder>>,
}

#[async_trait]
impl Connection for Session {
    async fn describe_query(&mut self, sql: &str) -> Result<Vec<ResultColumn>> {
        let convert_error = |error| driver::convert_error(error, &self.database_address, classify_error);
        self.inner.execute(AssertSqlSafe(format!("BEGIN; {}", self.preamble))).await.map_err(convert_error)?;
        let statement = self.inner.prepare(AssertSqlSafe(sql).into_sql_str()).await;
        // Also after an error, since a pooler discards a server connection that is left in a transaction.
        let rollback = self.inner.execute("ROLLBACK").await;
        let statement = statement.and_then(|statement| rollback.map(|_| statement)).map_err(convert_error)?;
        let describe_column = |column| driver::convert_column(column, classify_type(column), strip_schema);
        Ok(statement.columns().iter().map(describe_column).collect())
    }

    async fn fetch_rows(&mut self, sql: &str, sink: &mut dyn RowSink) -> Result<()> {
        let decode_cell = |row: &PgRow, index: usize, sink: &mut dyn RowSink| {
            let value = row.try_get_raw(index)?;
            sink.push_cell(if value.is_null() {
                RawValue::Null
            } else {
                RawValue::Text(value.as_bytes().map_err(sqlx::Error::Decode)?)
            });
            Ok(())
        };
        let results = self.inner.fetch_many(AssertSqlSafe(format!("{}{sql}", self.preamble)));
        driver::stream_rows(results, sink, decode_cell, |error| {
            driver::convert_error(error, &self.database_address, classify_error)
        })
        .await
    }

    async fn fetch_user_rows(&mut self, sql: &str, sink: &mut dyn RowSink) -> Result<()> {
        match self.transcoder.clone() {
            Some(transcoder) => {
                self.fetch_rows(&encoding::wrap_query(sql), &mut RecordSink::new(&transcoder, sink)).await
            }
            None => self.fetch_rows(sql, sink).await,
        }
    }
}

fn classify_error(error: &dyn DatabaseError) -> Cause {
    let sqlstate = error.code().unwrap_or_default();
    match (sqlstate.get(..2).unwrap_or_default(), &*sqlstate) {
        (_, "25006") => Cause::WriteAttempt,
        (_, "0A000") => Cause::Unsupported,
        (_, "42501") => Cause::Privilege,
        (_, "53300") => Cause::ConnectionLimit,
        // PgBouncer uses this code for all of its own errors.
        (_, "08P01") => Cause::Pooler,
        ("28" | "3D", _) => Cause::Login,
        ("08" | "40" | "53" | "57", _) | (_, "55P03") => Cause::Transient,
        ("21" | "22", _) => Cause::Data,
        _ => Cause::Other,
    }
}

fn classify_type(column: &PgColumn) -> (ValueFormat, &'static [SliderValueType]) {
    match column.type_info().name() {
        "INT2" | "INT4" | "INT8" => (ValueFormat::Number, &[SliderValueType::Integer]),
        "NUMERIC" => (ValueFormat::Number, &[SliderValueType::Decimal]),
        "FLOAT8" => (ValueFormat::Number, &[SliderValueType::Float]),
        "FLOAT4" | "OID" => (ValueFormat::Number, &[]),
        "DATE" => (ValueFormat::DateTime, &[SliderValueType::Date]),
        "TIMESTAMP" => (ValueFormat::DateTime, &[SliderValueType::Local]),
        "TIMESTAMPTZ" => (ValueFormat::DateTime, &[SliderValueType::Instant]),
        "BOOL" => (ValueFormat::Boolean, &[]),
        "JSON" | "JSONB" => (ValueFormat::Json, &[]),
        "BYTEA" => (ValueFormat::Hex, &[]),
        _ => (ValueFormat::Text, &[]),
    }
}

/// Returns the name of `table` without its schema and quotes.
fn strip_schema(table: &str) -> String {
    match table.strip_suffix('"') {
        Some(quoted_name) => {
            quoted_name.rsplit(".\"").next().unwrap_or(quoted_name).trim_start_matches('"').replace("\"\"", "\"")
        }
        None => table.rsplit('.').next().unwrap_or(table).to_owned(),
    }
}
