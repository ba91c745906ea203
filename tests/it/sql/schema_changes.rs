//! Tests a change of a query's columns while its result is being read.

use super::{SqlFixture, create_table, insert_rows_at};
use crate::support::database::{Database, Engine};
use crate::support::wait_until;

#[test]
fn single_run_retries_full_query_whose_columns_change() {
    let db = Database::new(Engine::Postgres);
    create_table(&db, "$STAMP");
    insert_rows_at(&db, 0..2, "NULL");
    let query = "query = \"SELECT * FROM t WHERE pg_advisory_xact_lock_shared(1) IS NOT NULL\"";
    let fixture = SqlFixture::new(&db, &["sliderType = none", query]);
    let mut lock_holder = db.open_session();
    lock_holder.execute_sql("SELECT pg_advisory_lock(1)");

    let process = fixture.environment.spawn_command(&["run", "--once"]);
    let blocked_sessions_query =
        "SELECT pid FROM pg_stat_activity WHERE datname = current_database() AND wait_event = 'advisory'";
    wait_until("the query waits for the lock", || !db.query_column(blocked_sessions_query).is_empty());
    // ALTER TABLE would wait for the query. The user's schema precedes `public`, so this view hides the table.
    db.execute_sql("CREATE SCHEMA AUTHORIZATION CURRENT_USER CREATE VIEW t AS SELECT 1 AS extra, * FROM public.t");
    lock_holder.execute_sql("SELECT pg_advisory_unlock(1)");

    assert_eq!(process.wait_for_exit(), 0);
    fixture.environment.wait_for_log("the query's columns changed");
    fixture.assert_rows_sent(0..2);
}
