//! One connection to SQL Server.

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use futures_util::TryStreamExt;
use rustix::net::sockopt;
use sqlparser::dialect::MsSqlDialect;
use tiberius::error::Error as DriverError;
use tiberius::{Client, SqlBrowser};
use tokio::net::TcpStream;
use tokio_util::compat::{Compat, TokioAsyncWriteCompatExt};

use super::cell;
use super::errors::{convert_error, convert_login_error};
use super::quoting::{quote_identifier, quote_text};
use super::settings::Settings;
use crate::diagnostics::{Error, Result};
use crate::sources::sql::dialect::contract::{ColumnOrigin, Connection, ResultColumn, RowSink};
use crate::sources::sql::query::tokenize_sql;

const KEEPALIVE_INTERVAL: Duration = Duration::from_secs(5);

/// The first six settings match Microsoft's drivers, since the server's `user options` could differ. This session is
/// the preferred deadlock victim. Lock waits time out, so that `status` can report them.
const SETUP_SQL: &str =
    "SET ANSI_NULLS ON; SET ANSI_WARNINGS ON; SET QUOTED_IDENTIFIER ON; SET CONCAT_NULL_YIELDS_NULL ON;
    SET IMPLICIT_TRANSACTIONS OFF; SET TEXTSIZE 2147483647; SET ARITHABORT ON; SET XACT_ABORT ON;
    SET DEADLOCK_PRIORITY LOW; SET LOCK_TIMEOUT 30000; SET TRANSACTION ISOLATION LEVEL READ COMMITTED";

const ROLLBACK_SQL: &str = "IF @@TRANCOUNT > 0 ROLLBACK TRANSACTION";
const RESET_SQL: &str = "IF @@TRANCOUNT > 0 ROLLBACK TRANSACTION; SET TRANSACTION ISOLATION LEVEL READ COMMITTED";

/// These hints skip committed rows, or return rows that are later rolled back.
const UNSAFE_HINTS: [&str; 3] = ["NOLOCK", "READUNCOMMITTED", "READPAST"];

/// Returns a row if readers avoid blocking on writers only under an explicit SNAPSHOT isolation level.
const EXPLICIT_SNAPSHOT_QUERY: &str = "SELECT 1 FROM sys.databases
    WHERE name = DB_NAME() AND is_read_committed_snapshot_on = 0 AND snapshot_isolation_state = 1";

/// The reserved words with which a T-SQL batch can have an effect. A second statement needs no semicolon.
const WRITING_KEYWORDS: &str = "ALTER BACKUP BEGIN CHECKPOINT CREATE DBCC DELETE DENY DROP EXEC EXECUTE GRANT INSERT \
    INTO KILL MERGE RECONFIGURE RESTORE REVOKE SET SHUTDOWN TRIGGER TRUNCATE UPDATE UPDATETEXT USE WRITETEXT";

/// How a statement runs. SQL Server has no read-only sessions, so the first two modes roll back any writes.
#[derive(Clone, Copy, PartialEq)]
enum TransactionMode {
    Snapshot,
    ReadCommitted,
    Autocommit,
}

impl TransactionMode {
    /// One batch, so that between calls no transaction is open and the level is READ COMMITTED.
    fn build_batch(self, sql: &str) -> String {
        match self {
            Self::Snapshot => {
                format!("SET TRANSACTION ISOLATION LEVEL SNAPSHOT; BEGIN TRANSACTION;\n{sql}\n;{RESET_SQL}")
            }
            Self::ReadCommitted => format!("BEGIN TRANSACTION;\n{sql}\n;{ROLLBACK_SQL}"),
            Self::Autocommit => sql.to_owned(),
        }
    }

    /// The mode in which `sql` can read the table that caused the error `code`.
    fn find_fallback(self, code: u32, sql: &str) -> Option<Self> {
        match (self, code) {
            // A database without snapshot isolation, a linked server, a memory-optimized table.
            (Self::Snapshot, 3952 | 3956 | 3957 | 7420 | 41332 | 41333) => Some(Self::ReadCommitted),
            // A linked server without a distributed transaction, a memory-optimized table.
            (Self::Snapshot | Self::ReadCommitted, 7390 | 7391 | 8501 | 41317 | 41368) if !can_write(sql) => {
                Some(Self::Autocommit)
            }
            _ => None,
        }
    }
}

/// A connection that has no open transaction between calls.
pub struct Session {
    client: Client<Compat<TcpStream>>,
    database_address: Arc<str>,
    preferred_mode: TransactionMode,
}

impl Session {
    /// Logs in, following at most one redirect, and selects snapshot isolation if it must be requested.
    pub async fn open_connection(settings: &Settings, database_address: Arc<str>) -> Result<Self> {
        let client = match connect_client(settings).await {
            // Azure's gateway and an availability group's listener redirect to the server that hosts the database.
            Err(DriverError::Routing { host, port }) => connect_client(&settings.with_redirect(&host, port)).await,
            result => result,
        };
        let client = client.map_err(|error| convert_login_error(error, &database_address))?;
        let mut session = Self { client, database_address, preferred_mode: TransactionMode::ReadCommitted };
        session.execute_sql(SETUP_SQL).await?;
        if !session.execute_sql(EXPLICIT_SNAPSHOT_QUERY).await?.is_empty() {
            session.preferred_mode = TransactionMode::Snapshot;
        }
        Ok(session)
    }

    async fn execute_sql(&mut self, sql: &str) -> Result<Vec<tiberius::Row>> {
        let query = async { self.client.simple_query(sql).await?.into_first_result().await };
        query.await.map_err(|error| convert_error(error, &self.database_address))
    }

    /// The outer error is the server's or the connection's, and the inner one is the sink's.
    async fn read_rows(
        &mut self,
        batch: String,
        sink: &mut dyn RowSink,
        has_rows: &mut bool,
    ) -> tiberius::Result<Result<()>> {
        let mut rows = self.client.simple_query(batch).await?.into_row_stream();
        let mut buffer = String::new();
        while let Some(row) = rows.try_next().await? {
            if row.result_index() == 0 {
                *has_rows = true;
                for (column, data) in row.cells() {
                    sink.push_cell(cell::decode_cell(column, data, &mut buffer));
                }
                if let Err(error) = sink.end_row() {
                    return Ok(Err(error));
                }
            }
        }
        Ok(Ok(()))
    }
}

async fn connect_client(settings: &Settings) -> tiberius::Result<Client<Compat<TcpStream>>> {
    let config = settings.build_config();
    let stream = TcpStream::connect_named(&config).await?;
    let enable_keepalive = || {
        sockopt::set_socket_keepalive(&stream, true)?;
        sockopt::set_tcp_keepidle(&stream, KEEPALIVE_INTERVAL)?;
        sockopt::set_tcp_keepintvl(&stream, KEEPALIVE_INTERVAL)?;
        sockopt::set_tcp_keepcnt(&stream, 3)
    };
    enable_keepalive().map_err(std::io::Error::from)?;
    Client::connect(config, stream.compat_write()).await
}

/// The first of `keywords` that occurs in `sql`, outside literals, comments and quoted names.
fn find_keyword<'a>(sql: &str, keywords: &[&'a str]) -> Result<Option<&'a str>> {
    let tokens = tokenize_sql(sql, &MsSqlDialect {})?;
    Ok(keywords.iter().copied().find(|keyword| tokens.iter().any(|token| token.is_keyword(keyword))))
}

/// True unless `sql` is a query without `WRITING_KEYWORDS`. A batch that starts with a name calls a procedure.
fn can_write(sql: &str) -> bool {
    let is_query = ["SELECT", "WITH"]
        .iter()
        .any(|start| sql.split_whitespace().next().is_some_and(|word| word.eq_ignore_ascii_case(start)));
    !is_query || find_keyword(sql, &WRITING_KEYWORDS.split(' ').collect::<Vec<_>>()) != Ok(None)
}

fn reject_unsafe_hints(sql: &str) -> Result<()> {
    match find_keyword(sql, &UNSAFE_HINTS)? {
        Some(hint) => Err(Error::new(
            format!("the query has the hint {hint}, with which SQL Server can skip committed rows"),
            "remove it; with snapshot isolation a poll waits for no lock",
        )),
        None => Ok(()),
    }
}

/// Parses a row of `sp_describe_first_result_set`. Returns `None` for the hidden columns that browse mode adds.
fn parse_result_column(row: &tiberius::Row) -> Option<ResultColumn> {
    let get_text = |name: &str| row.try_get::<&str, _>(name).ok().flatten();
    let get_origin = || {
        let path = [get_text("source_database")?, get_text("source_schema")?, get_text("source_table")?];
        let table = path.map(quote_identifier).join(".");
        let unqualified_table = path[2].to_owned();
        Some(ColumnOrigin { table, unqualified_table, column: get_text("source_column")?.to_owned() })
    };
    let (value_format, value_types) = cell::classify_type(get_text("system_type_name").unwrap_or_default());
    let name = get_text("name").unwrap_or_default().to_owned();
    (row.try_get("is_hidden") != Ok(Some(true))).then(|| ResultColumn {
        name,
        origin: get_origin(),
        value_format,
        value_types,
    })
}

#[async_trait]
impl Connection for Session {
    async fn describe_query(&mut self, sql: &str) -> Result<Vec<ResultColumn>> {
        reject_unsafe_hints(sql)?;
        let build_describe_query =
            |mode| format!("EXEC sp_describe_first_result_set {}, NULL, {mode}", quote_text(sql));
        // Mode 2 reports each column's table or view, but only for a query that a cursor could read.
        let rows = match self.execute_sql(&build_describe_query(2)).await {
            Err(error) if !error.is_transient => self.execute_sql(&build_describe_query(0)).await?,
            result => result?,
        };
        Ok(rows.iter().filter_map(parse_result_column).collect())
    }

    async fn fetch_rows(&mut self, sql: &str, sink: &mut dyn RowSink) -> Result<()> {
        let mut mode = self.preferred_mode;
        let mut has_rows = false;
        loop {
            let error = match self.read_rows(mode.build_batch(sql), sink, &mut has_rows).await {
                Ok(result) => return result,
                Err(error) => error,
            };
            // A compilation error leaves the transaction open, and any error leaves the isolation level set.
            if error.code().is_some() {
                _ = self.execute_sql(RESET_SQL).await;
            }
            let fallback = error.code().filter(|_| !has_rows).and_then(|code| mode.find_fallback(code, sql));
            mode = fallback.ok_or_else(|| convert_error(error, &self.database_address))?;
        }
    }
}
