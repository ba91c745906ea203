//! Short-lived messages between the processes on a shared store. A message expires unless its writer repeats it, so a
//! reader also detects a writer that crashed. Expiry uses only the server's clock.
//!
//! Messages are rows of the unlogged table `reports`, with the time of the last write in `epoch`. Their keys begin
//! with a space, which no listener's name does.

use super::pool::PostgresPool;
use crate::diagnostics::Result;
use crate::state::MESSAGE_LIFETIME;

/// Writes or renews the message `key`, and deletes the expired messages.
pub async fn write_message(pool: &PostgresPool, key: &str, json: &str) -> Result<()> {
    const WRITE_MESSAGE_SQL: &str = "
        WITH expired AS (
            DELETE FROM reports WHERE listener IN (
                SELECT listener FROM reports
                WHERE listener LIKE ' %' AND listener <> ' ' || $1 AND epoch < extract(epoch FROM now()) - $3
                FOR UPDATE SKIP LOCKED
            )
        )
        INSERT INTO reports VALUES (' ' || $1, extract(epoch FROM now()), $2)
        ON CONFLICT (listener) DO UPDATE SET epoch = excluded.epoch, status = excluded.status";
    pool.execute_statement(|| sqlx::query(WRITE_MESSAGE_SQL).bind(key).bind(json).bind(MESSAGE_LIFETIME.as_secs_f64()))
        .await
}

/// Returns the unexpired messages whose keys begin with `prefix`.
pub async fn read_messages(pool: &PostgresPool, prefix: &str) -> Result<Vec<String>> {
    const READ_MESSAGES_SQL: &str = "
        SELECT status FROM reports WHERE starts_with(listener, ' ' || $1) AND epoch >= extract(epoch FROM now()) - $2";
    let query = || sqlx::query(READ_MESSAGES_SQL).bind(prefix).bind(MESSAGE_LIFETIME.as_secs_f64());
    let rows: Vec<(String,)> = pool.fetch_rows(query).await?;
    Ok(rows.into_iter().map(|(json,)| json).collect())
}
