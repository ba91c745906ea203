//! A connection pool for one database, shared by the listeners that have the same URL and credentials.
//!
//! Invariant: a connection runs one query at a time, and returns to the pool only if that query succeeded.

use std::collections::HashMap;
use std::path::Path;
use std::sync::{Arc, LazyLock, Mutex, PoisonError, Weak};
use std::time::{Duration, Instant};

use tokio::sync::{Semaphore, SemaphorePermit};

use super::liveness::{LivenessCheck, create_timeout_error};
use crate::clients::database::Login;
use crate::diagnostics::{Error, Result};
use crate::sources::sql::activity::Activity;
use crate::sources::sql::catalog::Table;
use crate::sources::sql::dialect::{
    ColumnOrigin, Connection, Dialect, Lineage, ResultColumn, RowSink, TextRows, create_dialect,
};
use crate::sources::sql::timing::{Millis, get_monotonic_time};

const MAX_CONNECTIONS: usize = 8;
const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
/// A firewall may have dropped a connection that was idle for longer.
const IDLE_TIMEOUT: Duration = Duration::from_secs(90);
/// A probe takes several statements, which have no liveness check.
const PROBE_TIMEOUT: Duration = Duration::from_secs(10);
/// MySQL's list of transactions refreshes only after 0.1 s without a reader.
const MIN_PROBE_INTERVAL: Millis = 150;

/// Shared values by key. An entry exists while a strong reference to its value does.
struct Registry<T>(LazyLock<Mutex<HashMap<String, Weak<T>>>>);

impl<T> Registry<T> {
    const fn new() -> Self {
        Self(LazyLock::new(Mutex::default))
    }

    fn get_or_create(&self, key: String, create_value: impl FnOnce() -> T) -> Arc<T> {
        let mut entries = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        entries.retain(|_, value| value.strong_count() > 0);
        entries.get(&key).and_then(Weak::upgrade).unwrap_or_else(|| {
            let value = Arc::new(create_value());
            entries.insert(key, Arc::downgrade(&value));
            value
        })
    }
}

struct Probe {
    started_at: Millis,
    activity: Activity,
    expires_at: Millis,
}

type LatestProbe = tokio::sync::Mutex<Option<Arc<Probe>>>;

/// A pool of at most `MAX_CONNECTIONS` connections, with the latest activity probe of their server.
pub struct Database {
    pub dialect: Box<dyn Dialect>,
    connection_permits: Semaphore,
    idle_connections: Mutex<Vec<(Box<dyn Connection>, Instant)>>,
    latest_probe: Arc<LatestProbe>,
}

/// A connection that is acquired for one query. Dropping it closes the connection.
struct PooledConnection<'a> {
    connection: Box<dyn Connection>,
    _permit: SemaphorePermit<'a>,
}

impl Database {
    /// Returns the shared pool for `login`, without connecting. Fails if the URL is invalid.
    pub fn open_shared(login: &Login, base_directory: &Path) -> Result<Arc<Self>> {
        static DATABASES: Registry<Database> = Registry::new();
        static PROBES: Registry<LatestProbe> = Registry::new();
        let dialect = create_dialect(login, base_directory)?;
        let url = login.url.expose_secret();
        let user = (
            &login.user,
            url.rsplit_once('@').map(|(user, _)| user),
            url.split_once('?').map(|(_, parameters)| parameters),
        );
        let probe = PROBES.get_or_create(format!("{:?}", (dialect.get_activity_scope(), user)), LatestProbe::default);
        let key = format!(
            "{:?}",
            (url, base_directory, &login.user, login.password.as_ref().map(|password| password.expose_secret()))
        );
        Ok(DATABASES.get_or_create(key, || Self {
            dialect,
            connection_permits: Semaphore::new(MAX_CONNECTIONS),
            idle_connections: Mutex::default(),
            latest_probe: probe,
        }))
    }

    async fn open_connection(&self) -> Result<Box<dyn Connection>> {
        tokio::time::timeout(CONNECT_TIMEOUT, self.dialect.open_connection())
            .await
            .unwrap_or_else(|_| Err(create_timeout_error(&*self.dialect)))
    }

    async fn acquire_connection(&self) -> Result<PooledConnection<'_>> {
        let _permit = self.connection_permits.acquire().await.expect("the semaphore is never closed");
        let idle_connection = {
            let mut idle_connections = self.idle_connections.lock().unwrap_or_else(PoisonError::into_inner);
            idle_connections
                .retain(|(connection, released_at)| released_at.elapsed() < IDLE_TIMEOUT && connection.is_current());
            idle_connections.pop()
        };
        let connection = match idle_connection {
            Some((connection, _)) => connection,
            None => self.open_connection().await?,
        };
        Ok(PooledConnection { connection, _permit })
    }

    fn release_connection<T>(&self, pooled_connection: PooledConnection, result: Result<T>) -> Result<T> {
        let mut idle_connections = self.idle_connections.lock().unwrap_or_else(PoisonError::into_inner);
        match &result {
            Ok(_) => idle_connections.push((pooled_connection.connection, Instant::now())),
            // The cause of a transient error most likely affects the idle connections too.
            Err(error) if error.is_transient => idle_connections.clear(),
            Err(_) => {}
        }
        result
    }

    /// Streams the rows of `sql`, which must be valid as a subquery, to `sink`.
    pub async fn fetch_rows(&self, sql: &str, sink: &mut dyn RowSink) -> Result<()> {
        let mut pooled_connection = self.acquire_connection().await?;
        let (liveness_check, sql) = LivenessCheck::new(&*self.dialect, sql);
        let mut sink = liveness_check.wrap_sink(sink);
        let result = liveness_check.run_query(pooled_connection.connection.fetch_user_rows(&sql, &mut sink)).await;
        self.release_connection(pooled_connection, result)
    }

    /// Returns a small result in memory, with NULL as an empty string.
    pub async fn query_rows(&self, sql: &str) -> Result<Vec<Vec<String>>> {
        let mut text_rows = TextRows::default();
        self.fetch_rows(sql, &mut text_rows).await?;
        Ok(text_rows.rows)
    }

    /// Returns the first row of a small result. Missing values are empty strings.
    pub async fn query_row<const N: usize>(&self, sql: &str) -> Result<[String; N]> {
        let mut values = self.query_rows(sql).await?.into_iter().flatten();
        Ok(std::array::from_fn(|_| values.next().unwrap_or_default()))
    }

    /// Returns the result columns of `sql` without running it.
    pub async fn describe_query(&self, sql: &str) -> Result<Vec<ResultColumn>> {
        let mut pooled_connection = self.acquire_connection().await?;
        let (liveness_check, sql) = LivenessCheck::new(&*self.dialect, sql);
        let result = liveness_check.run_query(pooled_connection.connection.describe_query(&sql)).await;
        self.release_connection(pooled_connection, result)
    }

    /// Queries the definition of the table `name`, which has the format of `ColumnOrigin::table`.
    pub async fn read_table(&self, name: &str) -> Result<Table> {
        let column_rows = self.query_rows(&self.dialect.build_columns_query(name)).await?;
        let index_rows = self.query_rows(&self.dialect.build_indexes_query(name)).await?;
        Ok(Table::from_catalog_rows(column_rows, index_rows))
    }

    /// See `Dialect::trace_slider`. A slider that cannot be traced is unobservable.
    pub async fn trace_slider(&self, sql: &str, origin: Option<&ColumnOrigin>) -> Result<Lineage> {
        let mut pooled_connection = self.acquire_connection().await?;
        let (liveness_check, sql) = LivenessCheck::new(&*self.dialect, sql);
        let trace = self.dialect.trace_slider(pooled_connection.connection.as_mut(), &sql, origin);
        let result = liveness_check.run_query(trace).await;
        match self.release_connection(pooled_connection, result) {
            Err(error) if !error.is_transient => Ok(Lineage { visibility_error: Some(error), ..Lineage::default() }),
            result => result,
        }
    }

    /// Returns the probe's start time and the server's open statements and transactions. A permanent error becomes
    /// `Activity::Unobservable`.
    pub async fn read_activity(&self) -> Result<(Millis, Activity)> {
        match self.probe_activity().await {
            Ok(probe) => Ok((probe.started_at, probe.activity.clone())),
            Err(error) if error.is_transient => Err(error),
            Err(Error { message: reason, .. }) => Ok((
                get_monotonic_time(),
                Activity::Unobservable { reason, fix: "grant the user access to the server's session list".into() },
            )),
        }
    }

    /// Returns the cached probe, which listeners share, or runs a new one if it has expired.
    async fn probe_activity(&self) -> Result<Arc<Probe>> {
        let mut latest_probe = self.latest_probe.lock().await;
        if let Some(probe) = latest_probe.as_ref().filter(|probe| get_monotonic_time() < probe.expires_at) {
            return Ok(probe.clone());
        }
        let mut pooled_connection = self.acquire_connection().await?;
        let started_at = get_monotonic_time();
        let result =
            tokio::time::timeout(PROBE_TIMEOUT, self.dialect.read_activity(pooled_connection.connection.as_mut()))
                .await;
        let activity = self.release_connection(
            pooled_connection,
            result.unwrap_or_else(|_| Err(create_timeout_error(&*self.dialect))),
        )?;
        // Jitter desynchronizes agents whose probes prevent the server's transaction list from refreshing.
        let interval = if matches!(activity, Activity::Unknown { .. }) {
            fastrand::i64(MIN_PROBE_INTERVAL..2000)
        } else {
            MIN_PROBE_INTERVAL
        };
        Ok(latest_probe
            .insert(Arc::new(Probe { started_at, activity, expires_at: get_monotonic_time() + interval }))
            .clone())
    }
}
