//! Opens a connection to the shared store, and creates, identifies and migrates its tables.
//!
//! Invariant: no statement runs on a store whose identity or format has not been validated.

use sqlx::{Executor, PgConnection, Row};

use super::migration;
use super::pool::{CONNECT_TIMEOUT, PostgresPool, STATEMENT_TIMEOUT, StoreIdentity};
use crate::clients::database::PostgresUrl;
use crate::diagnostics::{Error, Result};
use crate::runtime::run_blocking;
use crate::state::{self, FORMAT_VERSION};
use crate::stores::state_directory::{self, SharedStoreMarker};

impl PostgresPool {
    /// Connects and validates the store's identity. Creates the tables if they do not exist, or else migrates them.
    pub async fn open_connection(&self) -> Result<(PgConnection, StoreIdentity)> {
        let (mut connection, identity) = self.inspect_database().await?;
        if let Some(identity) = identity {
            migration::migrate_format(self, &mut connection).await?;
            return Ok((connection, identity));
        }
        self.create_tables(&mut connection).await?;
        let identity = self.fetch_identity(&mut connection).await?;
        Ok((connection, identity.ok_or_else(|| state::create_corruption_error("the table `store` is empty"))?))
    }

    /// Connects without changing the database. The identity is `None` if the tables do not exist.
    pub async fn inspect_database(&self) -> Result<(PgConnection, Option<StoreIdentity>)> {
        let url = self.settings.parse_url()?;
        let mut connection = self.run_with_timeout(CONNECT_TIMEOUT, url.open_connection()).await?;
        self.affinity_check.get_or_try_init(|| self.verify_session_affinity(&url, &mut connection)).await?;
        // A plan that was cached while a table was small must stay efficient as it grows, so index scans are forced.
        let setup_script = format!(
            "{}SET search_path = \"{}\"; SET enable_seqscan = off; SET enable_bitmapscan = off; SET enable_sort = off;
             SET jit = off; SET default_transaction_isolation = 'read committed'; SET client_min_messages = error;
             SET tcp_keepalives_idle = 10; SET tcp_keepalives_interval = 2; SET tcp_keepalives_count = 5;
             SELECT set_config('synchronous_commit', 'on', false) WHERE current_setting('synchronous_commit') = 'off'",
            url.format_settings(false),
            self.settings.schema
        );
        self.execute_script(&mut connection, setup_script).await?;
        let identity = self.fetch_identity(&mut connection).await?;
        self.validate_identity(identity.as_ref())?;
        Ok((connection, identity))
    }

    /// Leases are session-level advisory locks, so each connection needs a dedicated server process. Behind a pooler
    /// in transaction mode, two connections either share a process or change processes between queries.
    /// This sets and prepares nothing, since other clients would inherit it.
    async fn verify_session_affinity(&self, url: &PostgresUrl, connection: &mut PgConnection) -> Result<()> {
        let connections = [connection, &mut self.run_with_timeout(CONNECT_TIMEOUT, url.open_connection()).await?];
        let mut first_pids = [None, None];
        // Repeating a connection reveals round-robin assignment, and alternating reveals last-in-first-out.
        for index in [0, 0, 1, 0, 1, 1, 0, 1] {
            let query_pid = async { connections[index].fetch_one("SELECT pg_backend_pid()").await?.try_get(0) };
            let pid: i32 = self.run_with_timeout(STATEMENT_TIMEOUT, query_pid).await?;
            if *first_pids[index].get_or_insert(pid) != pid || first_pids[1 - index] == Some(pid) {
                return Err(Error::new(
                    format!(
                        "cannot use {}: it is behind a pooler in transaction or statement mode",
                        self.get_description()
                    ),
                    "point `state.url` at PostgreSQL directly, or at a pooler in session mode",
                ));
            }
        }
        Ok(())
    }

    async fn has_tables(&self, connection: &mut PgConnection) -> Result<bool> {
        let query = sqlx::query("SELECT FROM pg_tables WHERE schemaname = $1 AND tablename = 'store'");
        Ok(!self.fetch_rows_on::<()>(connection, query.bind(&self.settings.schema)).await?.is_empty())
    }

    async fn fetch_identity(&self, connection: &mut PgConnection) -> Result<Option<StoreIdentity>> {
        if !self.has_tables(connection).await? {
            return Ok(None);
        }
        let query = sqlx::query("SELECT id, format, moved_to FROM store");
        match self.fetch_rows_on::<(String, i32, Option<String>)>(connection, query).await?.pop() {
            Some((_, format, _)) if i64::from(format) > FORMAT_VERSION.into() => {
                Err(state::create_newer_format_error(&self.settings.database_address, format))
            }
            row => Ok(row.map(|(id, _, destination_agent)| StoreIdentity { id, destination_agent })),
        }
    }

    /// Validates the store's identity again. If `should_write_marker` is true, a missing marker file is written.
    pub async fn revalidate_identity(&self, connection: &mut PgConnection, should_write_marker: bool) -> Result<()> {
        let identity = self.fetch_identity(connection).await?;
        self.validate_identity(identity.as_ref())?;
        let is_marker_missing = should_write_marker && state_directory::read_marker(&self.state_directory)?.is_none();
        let Some(StoreIdentity { id, .. }) = identity.filter(|_| is_marker_missing) else { return Ok(()) };
        let state_directory = self.state_directory.clone();
        let marker = SharedStoreMarker { id, database_address: self.settings.database_address.clone() };
        run_blocking(move || state_directory::write_marker(&state_directory, &marker)).await
    }

    fn validate_identity(&self, identity: Option<&StoreIdentity>) -> Result<()> {
        if let Some(agent_name) =
            identity.and_then(|identity| identity.destination_agent.as_ref()).filter(|_| !self.is_moving_state)
        {
            return Err(Error::new(
                format!("{} was moved to the `stateDir` of {agent_name}", self.get_description()),
                "run only that agent, without the `state` block; or run `rowcast state move postgres` there",
            ));
        }
        match state_directory::read_marker(&self.state_directory)? {
            Some(marker) if identity.is_none_or(|identity| identity.id != marker.id) => Err(Error::new(
                format!(
                    "{} is not the state that this agent used, which was in {}",
                    self.get_description(),
                    marker.database_address
                ),
                format!(
                    "correct `state.url`, or restore that database; to use this one instead, which can resend or skip \
                     rows, delete {}",
                    state_directory::get_marker_path(&self.state_directory).display()
                ),
            )),
            _ => Ok(()),
        }
    }

    /// An advisory lock serializes agents that start concurrently.
    async fn create_tables(&self, connection: &mut PgConnection) -> Result<()> {
        let schema = &self.settings.schema;
        self.execute_script(connection, format!("BEGIN; SELECT pg_advisory_xact_lock(hashtext('rowcast {schema}'))"))
            .await?;
        if !self.has_tables(connection).await? {
            // Even with IF NOT EXISTS, creating a schema requires a privilege that using an existing schema does not.
            let query = sqlx::query("SELECT FROM pg_namespace WHERE nspname = $1").bind(schema);
            if self.fetch_rows_on::<()>(connection, query).await?.is_empty() {
                self.execute_script(connection, format!("CREATE SCHEMA \"{schema}\"")).await?;
            }
            let tables = include_str!("schema.sql");
            self.execute_script(connection, format!("{tables} INSERT INTO store (format) VALUES ({FORMAT_VERSION})"))
                .await?;
        }
        crate::runtime::check_failpoint!("postgres_store.during_table_creation");
        self.execute_script(connection, "COMMIT".into()).await
    }
}
