//! Pools the connections to the shared store, runs statements with a timeout, and classifies their errors.

use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use sqlx::postgres::{PgArguments, PgRow};
use sqlx::{AssertSqlSafe, FromRow, PgConnection, Postgres};
use tokio::sync::{OnceCell, Semaphore};

use super::settings::SharedStoreSettings;
use crate::clients::database::is_tls_error;
use crate::diagnostics::{Error, Result, format_root_cause, text};
use crate::runtime::lock_mutex;
use crate::state::create_lease_lost_error;

/// Each agent has one additional connection for its leases.
const MAX_CONNECTIONS: usize = 8;
pub const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
pub const STATEMENT_TIMEOUT: Duration = Duration::from_secs(20);
/// Raised by the `fence` function.
const FENCED_SQLSTATE: &str = "RC001";

/// A query that owns its SQL text and its bound arguments.
pub type Statement = sqlx::query::Query<'static, Postgres, PgArguments>;

/// The single row of the table `store`. `destination_agent` is set after `rowcast state move local`.
pub struct StoreIdentity {
    pub id: String,
    pub destination_agent: Option<String>,
}

/// A connection pool that closes a connection whose statement failed or was cancelled, without waiting for it.
pub struct PostgresPool {
    pub settings: SharedStoreSettings,
    pub(super) state_directory: PathBuf,
    /// True only for `rowcast state move`, which must be able to access a stale copy.
    pub(super) is_moving_state: bool,
    idle_connections: Mutex<Vec<PgConnection>>,
    permits: Semaphore,
    /// Set once `verify_session_affinity` has succeeded.
    pub(super) affinity_check: OnceCell<()>,
}

impl PostgresPool {
    /// Connects lazily, at the first statement.
    pub fn new(settings: &SharedStoreSettings, state_directory: &Path, is_moving_state: bool) -> Arc<Self> {
        let (idle_connections, permits) = (Mutex::default(), Semaphore::new(MAX_CONNECTIONS));
        Arc::new(Self {
            settings: settings.clone(),
            state_directory: state_directory.to_owned(),
            is_moving_state,
            idle_connections,
            permits,
            affinity_check: OnceCell::new(),
        })
    }

    /// Call after a connection failure, since the idle connections may also have failed undetected.
    pub fn close_idle_connections(&self) {
        lock_mutex(&self.idle_connections).clear();
    }

    /// `statement` must be idempotent, since a failure on an idle connection is retried on a new connection.
    pub async fn fetch_rows<T: for<'r> FromRow<'r, PgRow>>(&self, statement: impl Fn() -> Statement) -> Result<Vec<T>> {
        let _permit = self.permits.acquire().await;
        let mut idle_connection = lock_mutex(&self.idle_connections).pop();
        loop {
            let is_new_connection = idle_connection.is_none();
            let mut connection = match idle_connection.take() {
                Some(connection) => connection,
                None => self.open_connection().await?.0,
            };
            match self.fetch_rows_on(&mut connection, statement()).await {
                Ok(rows) => {
                    lock_mutex(&self.idle_connections).push(connection);
                    return Ok(rows);
                }
                Err(error) if is_new_connection => return Err(error),
                Err(_) => self.close_idle_connections(),
            }
        }
    }

    /// Like `fetch_rows`, but discards the rows.
    pub async fn execute_statement(&self, statement: impl Fn() -> Statement) -> Result<()> {
        self.fetch_rows::<()>(statement).await.map(drop)
    }

    /// Runs `statement` once on `connection`, with `STATEMENT_TIMEOUT`.
    pub async fn fetch_rows_on<T>(&self, connection: &mut PgConnection, statement: Statement) -> Result<Vec<T>>
    where
        T: for<'r> FromRow<'r, PgRow>,
    {
        let rows = self.run_with_timeout(STATEMENT_TIMEOUT, statement.fetch_all(connection)).await?;
        rows.iter().map(|row| T::from_row(row).map_err(|error| self.convert_error(error))).collect()
    }

    /// Like `fetch_rows_on`, but discards the rows.
    pub async fn execute_statement_on(&self, connection: &mut PgConnection, statement: Statement) -> Result<()> {
        self.fetch_rows_on::<()>(connection, statement).await.map(drop)
    }

    pub(super) async fn execute_script(&self, connection: &mut PgConnection, script: String) -> Result<()> {
        self.run_with_timeout(STATEMENT_TIMEOUT, sqlx::raw_sql(AssertSqlSafe(script)).execute(connection))
            .await
            .map(drop)
    }

    /// Returns a noun phrase for messages. It contains no secrets.
    pub fn get_description(&self) -> String {
        format!("the state in {}", self.settings.database_address)
    }

    pub(super) async fn run_with_timeout<T>(
        &self,
        timeout: Duration,
        operation: impl Future<Output = sqlx::Result<T>>,
    ) -> Result<T> {
        let create_timeout_error =
            |_| Err(std::io::Error::other(format!("no response in {}", text::format_duration(timeout))).into());
        tokio::time::timeout(timeout, operation)
            .await
            .unwrap_or_else(create_timeout_error)
            .map_err(|error| self.convert_error(error))
    }

    fn convert_error(&self, error: sqlx::Error) -> Error {
        let database_error = error.as_database_error();
        let code = database_error.and_then(|database_error| database_error.code()).unwrap_or_default();
        let cause = database_error
            .map_or_else(|| format_root_cause(&error), |database_error| database_error.message().to_owned());
        let message = format!("cannot use {}: {cause}", self.get_description());
        let schema = &self.settings.schema;
        match &*code {
            FENCED_SQLSTATE => create_lease_lost_error(),
            "28P01" | "28000" => Error::new(message, "correct `state.user` and `state.password`"),
            "3D000" => Error::new(message, "create the database, or correct `state.url`"),
            "42501" => Error::new(message, format!("run `CREATE SCHEMA {schema} AUTHORIZATION <the user>` in it")),
            "25006" => Error::new_transient(message, "point `state.url` at the primary server, not at a replica"),
            "53100" => Error::new(message, "free some disk space on the server; no commit succeeds until then"),
            "42704" | "42883" => Error::new(message, "use PostgreSQL 14 or later"),
            "42P07" | "42703" | "42P01" => Error::new(message, "set `state.schema` to one that only rowcast uses"),
            "" if is_tls_error(&error) => {
                Error::new(message, "set `sslrootcert` or `sslmode` in `state.url` to suit the server")
            }
            _ => Error::new_transient(
                message,
                "delivery is on hold and no data is lost; if it persists, check the server",
            ),
        }
    }
}
