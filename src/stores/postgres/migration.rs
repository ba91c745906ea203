//! Migrates the shared store from format 1. The additions of format 2 are optional when reading, so this is one update.

use sqlx::PgConnection;

use super::pool::PostgresPool;
use crate::diagnostics::{Error, Result};
use crate::state::FORMAT_VERSION;

/// Every session shares the advisory lock. An older agent checks the format only when it connects, so it would misread
/// what is written after the migration. The row lock serializes agents that start concurrently.
const MIGRATE_FORMAT_SQL: &str = "
    WITH locked AS MATERIALIZED (SELECT format FROM store FOR UPDATE)
    UPDATE store SET format = $1 FROM locked
    WHERE CASE WHEN locked.format < $1 THEN pg_try_advisory_xact_lock('store'::regclass::oid::integer, 0) END";

/// Has no effect on a current store. Returns a transient error while an older agent has a session.
pub async fn migrate_format(pool: &PostgresPool, connection: &mut PgConnection) -> Result<()> {
    if is_current(pool, connection).await? {
        return Ok(());
    }
    pool.execute_statement_on(connection, sqlx::query(MIGRATE_FORMAT_SQL).bind(FORMAT_VERSION.cast_signed())).await?;
    crate::runtime::check_failpoint!("postgres_store.after_format_update");
    if is_current(pool, connection).await? {
        return Ok(());
    }
    Err(Error::new_transient(
        format!(
            "{} cannot be migrated to format {FORMAT_VERSION} while an older rowcast uses it",
            pool.get_description()
        ),
        "stop the older agents; an agent of this version then migrates the state and takes over",
    ))
}

async fn is_current(pool: &PostgresPool, connection: &mut PgConnection) -> Result<bool> {
    let query = sqlx::query("SELECT FROM store WHERE format < $1").bind(FORMAT_VERSION.cast_signed());
    Ok(pool.fetch_rows_on::<()>(connection, query).await?.is_empty())
}
