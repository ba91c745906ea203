//! Detects a query that will never complete, without limiting the duration of one that is running. A query that waits
//! for a lock is reported to its listener.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use crate::diagnostics::{Component, Error, ErrorCode, Monitor, Result};
use crate::sources::sql::dialect::{Cause, Dialect, RowSink};
use crate::sources::sql::value::RawValue;

/// After this long without a row, the server is queried for whether the statement is still running.
const CHECK_INTERVAL: Duration = Duration::from_secs(3);
const MAX_CONSECUTIVE_FAILURES: usize = 2;

tokio::task_local! {
    /// Listeners share connections, so the monitor belongs to the task.
    static MONITOR: Arc<Monitor>;
}

/// Runs `future`, and reports the lock waits of its queries to `monitor`.
pub fn report_lock_waits<F: Future>(monitor: Arc<Monitor>, future: F) -> impl Future<Output = F::Output> {
    MONITOR.scope(monitor, future)
}

/// Returns the transient error for a server that did not respond.
pub fn create_timeout_error(dialect: &dyn Dialect) -> Error {
    Cause::Transient.create_error(format!("{}: timed out waiting for a response", dialect.get_database_address()))
}

/// The liveness check of one query.
pub struct LivenessCheck<'a> {
    dialect: &'a dyn Dialect,
    /// A random comment, which identifies the query in the server's session list.
    query_tag: String,
    has_new_rows: AtomicBool,
    has_reported_lock_wait: AtomicBool,
}

impl<'a> LivenessCheck<'a> {
    /// Returns the check, and the text to execute in place of `sql`.
    pub fn new(dialect: &'a dyn Dialect, sql: &str) -> (Self, String) {
        let query_tag = format!("/* rowcast {:012x} */", fastrand::u64(..1 << 48));
        let tagged_sql = dialect.add_query_tag(&query_tag, sql);
        (Self { dialect, query_tag, has_new_rows: false.into(), has_reported_lock_wait: false.into() }, tagged_sql)
    }

    /// Returns a sink that forwards to `sink`, and counts each row as a successful check.
    pub fn wrap_sink<'b>(&'b self, sink: &'b mut dyn RowSink) -> ProgressSink<'b> {
        ProgressSink { sink, has_new_rows: &self.has_new_rows }
    }

    /// Awaits `query` without a timeout, while rows arrive or the server lists it as running.
    pub async fn run_query<T>(&self, query: impl Future<Output = Result<T>>) -> Result<T> {
        let result = tokio::select! {
            biased;
            result = query => result,
            () = self.wait_until_unresponsive() => Err(create_timeout_error(self.dialect)),
        };
        if result.is_ok() && self.has_reported_lock_wait.load(Ordering::Relaxed) {
            _ = MONITOR.try_with(|monitor| monitor.clear_error(Component::Source));
        }
        result
    }

    async fn wait_until_unresponsive(&self) {
        let mut failure_count = 0;
        while failure_count < MAX_CONSECUTIVE_FAILURES {
            tokio::time::sleep(CHECK_INTERVAL).await;
            let is_alive = self.has_new_rows.swap(false, Ordering::Relaxed) || Box::pin(self.is_query_running()).await;
            failure_count = if is_alive { 0 } else { failure_count + 1 };
        }
    }

    async fn is_query_running(&self) -> bool {
        let Some(sql) = self.dialect.build_liveness_query(&self.query_tag) else { return true };
        let mut has_logged_in = false;
        let liveness_query = async {
            let mut connection = self.dialect.open_monitoring_connection().await?;
            has_logged_in = true;
            connection.query_rows(&sql).await
        };
        match tokio::time::timeout(CHECK_INTERVAL, liveness_query).await {
            Ok(Ok(rows)) => {
                if let Some(detail) = rows.iter().filter_map(|row| row.get(1)).find(|detail| !detail.is_empty()) {
                    self.report_lock_wait(detail);
                }
                !rows.is_empty()
            }
            // A server that has reached its connection limit is still reachable.
            Ok(Err(error)) => !error.is_transient || error.code == Some(ErrorCode::ConnectionLimit),
            // A pooler that accepts the login and queues the query is also reachable.
            Err(_) => has_logged_in,
        }
    }

    /// `detail` is the server's description of the lock or of its holder.
    fn report_lock_wait(&self, detail: &str) {
        let message = format!("{}: the query is waiting for a lock ({detail})", self.dialect.get_database_address());
        self.has_reported_lock_wait.store(true, Ordering::Relaxed);
        _ = MONITOR.try_with(|monitor| monitor.report_error(Component::Source, Cause::LockWait.create_error(message)));
    }
}

/// Sets a flag after each row.
pub struct ProgressSink<'a> {
    sink: &'a mut dyn RowSink,
    has_new_rows: &'a AtomicBool,
}

impl RowSink for ProgressSink<'_> {
    fn push_cell(&mut self, raw_value: RawValue) {
        self.sink.push_cell(raw_value);
    }

    fn end_row(&mut self) -> Result<()> {
        self.has_new_rows.store(true, Ordering::Relaxed);
        self.sink.end_row()
    }
}
