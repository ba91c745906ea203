//! The shared store: the listeners' ordered maps in PostgreSQL. The server rejects writes under an outdated lease.

use std::fs::File;
use std::sync::Arc;

use async_trait::async_trait;

use super::pool::{PostgresPool, Statement};
use crate::diagnostics::Result;
use crate::runtime::run_blocking;
use crate::state::{Entry, KeyRange, Replacement, StateStore, WriteBatch, WriteOperation};
use crate::stores::file_identity::FileIdentity;

/// Proves to the server that a write comes from the current lease holder of a listener.
pub struct Fence {
    pub holder_id: i64,
    pub epoch: i64,
    /// The number of commits started. It is locked during each commit, so that they reach the server in order.
    commit_count: tokio::sync::Mutex<i64>,
}

impl Fence {
    /// `holder_id` and `epoch` must match the listener's row in the table `leases`.
    pub fn new(holder_id: i64, epoch: i64) -> Arc<Self> {
        Arc::new(Self { holder_id, epoch, commit_count: tokio::sync::Mutex::default() })
    }
}

/// The holder id and the epoch of a fence, and the sequence number of one commit.
type FencingToken = Option<(i64, i64, i64)>;

/// Returns the fence for writes to a listener's state, or `None` if this process has no lease on it.
pub type FenceProvider = Box<dyn Fn(&str) -> Option<Arc<Fence>> + Send + Sync>;

/// A `StateStore` whose commits carry the fencing token of the listener's lease.
pub struct PostgresStore {
    pub pool: Arc<PostgresPool>,
    pub fence_provider: FenceProvider,
    /// Set in the store of an agent.
    pub directory_lock: Option<DirectoryLock>,
}

/// The open lock file of `stateDir`, and the identity of that directory.
pub type DirectoryLock = Arc<(File, FileIdentity)>;

async fn acquire_fencing_token(fence: Option<&Fence>) -> (FencingToken, Option<tokio::sync::MutexGuard<'_, i64>>) {
    let Some(fence) = fence else { return (None, None) };
    let mut commit_count = fence.commit_count.lock().await;
    *commit_count += 1;
    (Some((fence.holder_id, fence.epoch, *commit_count)), Some(commit_count))
}

fn bind_fencing_token(statement: Statement, listener: &str, token: FencingToken) -> Statement {
    statement
        .bind(listener)
        .bind(token.map(|fields| fields.0))
        .bind(token.map(|fields| fields.1))
        .bind(token.map(|fields| fields.2))
}

/// Builds one statement that validates `token` and applies `writes` atomically.
pub fn build_commit_statement(listener: &str, token: FencingToken, writes: &WriteBatch) -> Statement {
    let (mut put_flags, mut first_operands, mut second_operands) = (Vec::new(), Vec::new(), Vec::new());
    for operation in writes.iter() {
        let (is_put, KeyRange { start, end }) = match operation {
            WriteOperation::Put(key, value) => (true, KeyRange { start: key.clone(), end: value.clone() }),
            WriteOperation::Delete(key) => (false, KeyRange::from_key(key)),
            WriteOperation::DeleteRange(range) => (false, range.clone()),
        };
        put_flags.push(is_put);
        first_operands.push(start);
        second_operands.push(end);
    }
    let statement = sqlx::query("SELECT true FROM save($1, $2, $3, $4, $5, $6, $7)");
    bind_fencing_token(statement, listener, token).bind(put_flags).bind(first_operands).bind(second_operands)
}

#[async_trait]
impl StateStore for PostgresStore {
    async fn scan_range(&self, listener: &str, range: KeyRange, limit: usize) -> Result<Vec<Entry>> {
        const SCAN_RANGE_SQL: &str = "
            SELECT key, value FROM entries
            WHERE listener = $1 AND head BETWEEN substr($2::bytea, 1, 1000) AND substr($3::bytea, 1, 1000)
                AND key >= $2 AND key < $3
            ORDER BY head, key LIMIT $4";
        let limit = i64::try_from(limit).unwrap_or(i64::MAX);
        self.pool
            .fetch_rows(|| sqlx::query(SCAN_RANGE_SQL).bind(listener).bind(&range.start).bind(&range.end).bind(limit))
            .await
    }

    async fn commit_writes(&self, listener: &str, writes: Arc<WriteBatch>) -> Result<()> {
        let fence = (self.fence_provider)(listener);
        let (token, _ordering_guard) = acquire_fencing_token(fence.as_deref()).await;
        crate::runtime::check_failpoint!("postgres_store.before_commit");
        self.pool.execute_statement(|| build_commit_statement(listener, token, &writes)).await?;
        crate::runtime::check_failpoint!("postgres_store.after_commit");
        Ok(())
    }

    async fn list_listeners(&self) -> Result<Vec<String>> {
        // One index lookup per name, regardless of its number of entries.
        const LIST_LISTENERS_SQL: &str = "
            WITH RECURSIVE names (name) AS (
                SELECT min(listener) FROM entries
                UNION ALL
                SELECT (SELECT min(listener) FROM entries WHERE listener > name) FROM names WHERE name IS NOT NULL
            )
            SELECT name FROM names WHERE name IS NOT NULL";
        let names: Vec<(String,)> = self.pool.fetch_rows(|| sqlx::query(LIST_LISTENERS_SQL)).await?;
        Ok(names.into_iter().map(|(name,)| name).collect())
    }

    async fn rename_listener(&self, old_name: &str, new_name: &str) -> Result<()> {
        const RENAME_LISTENER_SQL: &str = "
            UPDATE entries SET listener = $5
            WHERE listener = $1 AND (SELECT fence($1, $2, $3, $4) AND fence($5, $6, $7, $8))";
        let (old_fence, new_fence) = ((self.fence_provider)(old_name), (self.fence_provider)(new_name));
        let old_fence = acquire_fencing_token(old_fence.as_deref()).await.0;
        let new_fence = acquire_fencing_token(new_fence.as_deref()).await.0;
        self.pool
            .execute_statement(|| {
                bind_fencing_token(
                    bind_fencing_token(sqlx::query(RENAME_LISTENER_SQL), old_name, old_fence),
                    new_name,
                    new_fence,
                )
            })
            .await?;
        crate::runtime::check_failpoint!("postgres_store.after_listener_rename");
        Ok(())
    }

    async fn replace_values(&self, listener: &str, replacements: Vec<Replacement>) -> Result<()> {
        const REPLACE_VALUES_SQL: &str = "
            UPDATE entries SET value = new_value
            FROM unnest($2::bytea[], $3::bytea[], $4::bytea[]) AS replacements (replaced_key, old_value, new_value)
            WHERE listener = $1 AND head = substr(replaced_key, 1, 1000) AND key = replaced_key AND value = old_value";
        let (keys, old_values, new_values): (Vec<_>, Vec<_>, Vec<_>) = replacements
            .into_iter()
            .map(|replacement| (replacement.key, replacement.old_value, replacement.new_value))
            .collect();
        self.pool
            .execute_statement(|| {
                sqlx::query(REPLACE_VALUES_SQL).bind(listener).bind(&keys).bind(&old_values).bind(&new_values)
            })
            .await?;
        crate::runtime::check_failpoint!("postgres_store.after_value_replacement");
        Ok(())
    }

    async fn verify_files(&self) -> Result<()> {
        let Some(lock) = self.directory_lock.clone() else { return Ok(()) };
        run_blocking(move || lock.1.verify_identity()).await
    }
}
