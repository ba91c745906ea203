//! The connection that holds the advisory locks of a process. The server releases all of them when it closes.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use sqlx::PgConnection;

use super::assignment::{AgentId, ListenerId};
use super::membership::{IDLE_SESSION_TIMEOUT, LEASE_DURATION};
use super::pool::PostgresPool;
use crate::diagnostics::{Error, Result};

/// The two advisory locks of a listener: `Run` grants ownership, and `Claim` reserves it for a command.
#[derive(Clone, Copy)]
pub enum LockKind {
    Run,
    Claim,
}

impl LockKind {
    /// Returns the table whose OID is the first key of the advisory lock.
    fn get_table_name(self) -> &'static str {
        match self {
            Self::Run => "leases",
            Self::Claim => "agents",
        }
    }
}

/// The holders of all advisory locks at one point in time.
#[derive(Default)]
pub struct LockSnapshot {
    pub members: BTreeSet<AgentId>,
    pub holders: BTreeMap<ListenerId, AgentId>,
    pub claims: BTreeMap<ListenerId, AgentId>,
}

/// Returns the rows that `LockSnapshot::from_rows` expects.
pub const LIST_LOCKS_SQL: &str = "SELECT kind, id, backend FROM locks";

impl LockSnapshot {
    /// A row whose kind is neither `run` nor `claim` is the store lock, which every member shares.
    pub fn from_rows(locks: Vec<(String, ListenerId, AgentId)>) -> Self {
        let mut snapshot = Self::default();
        for (kind, id, backend) in locks {
            match &*kind {
                "run" => _ = snapshot.holders.insert(id, backend),
                "claim" => _ = snapshot.claims.insert(id, backend),
                _ => _ = snapshot.members.insert(backend),
            }
        }
        snapshot
    }
}

/// A dedicated connection that is registered in the table `agents`. It must be discarded after any error.
pub struct Session {
    pool: Arc<PostgresPool>,
    connection: PgConnection,
    pub agent_id: AgentId,
    /// Unlike `agent_id`, it is never reused by another session.
    pub holder_id: i64,
    offered_ids: Vec<ListenerId>,
}

impl Session {
    /// Registers this process and acquires the shared store lock. Fails while `rowcast state move` holds that lock.
    pub async fn open_session(pool: &Arc<PostgresPool>, is_agent: bool) -> Result<Self> {
        const REGISTER_AGENT_SQL: &str = "
            WITH ended AS (DELETE FROM agents WHERE backend NOT IN (SELECT pid FROM pg_stat_activity))
            INSERT INTO agents (backend, session, name, pid, version, running)
            VALUES (pg_backend_pid(), $1, $2, $3, $4, $5)
            ON CONFLICT (backend) DO UPDATE
            SET session = $1, name = $2, pid = $3, version = $4, running = $5, offers = '{}', seen = now()";
        const ACQUIRE_STORE_LOCK_SQL: &str = "
            SELECT pg_backend_pid(), set_config('idle_session_timeout', $1, false)
            WHERE pg_try_advisory_lock_shared('store'::regclass::oid::integer, 0)";
        let (mut connection, _) = pool.open_connection().await?;
        let holder_id = getrandom::u64().unwrap_or_else(|_| fastrand::u64(..)).cast_signed();
        let register_statement = sqlx::query(REGISTER_AGENT_SQL)
            .bind(holder_id)
            .bind(&pool.settings.agent_name)
            .bind(i64::from(std::process::id()));
        pool.execute_statement_on(&mut connection, register_statement.bind(env!("CARGO_PKG_VERSION")).bind(is_agent))
            .await?;
        let lock_statement = sqlx::query(ACQUIRE_STORE_LOCK_SQL).bind(IDLE_SESSION_TIMEOUT.as_millis().to_string());
        let create_move_error = || {
            Error::new_transient(format!("{} is being moved", pool.get_description()), "wait for the move to finish")
        };
        let (agent_id,) =
            pool.fetch_rows_on(&mut connection, lock_statement).await?.pop().ok_or_else(create_move_error)?;
        // Only the store lock guarantees that no move has happened since the connection was opened.
        pool.revalidate_identity(&mut connection, is_agent).await?;
        Ok(Self { pool: pool.clone(), connection, agent_id, holder_id, offered_ids: Vec::new() })
    }

    /// Returns the lock id of each of `listeners`, and assigns an id to those that have none.
    pub async fn register_listeners(&mut self, listeners: &[String]) -> Result<Vec<(String, ListenerId)>> {
        const INSERT_LEASES_SQL: &str = "
            INSERT INTO leases (listener)
            SELECT name FROM unnest($1::text[]) name WHERE NOT EXISTS (SELECT FROM leases WHERE listener = name)
            ORDER BY name ON CONFLICT DO NOTHING";
        self.pool.execute_statement_on(&mut self.connection, sqlx::query(INSERT_LEASES_SQL).bind(listeners)).await?;
        let query = sqlx::query("SELECT listener, id FROM leases WHERE listener = ANY($1)").bind(listeners);
        self.pool.fetch_rows_on(&mut self.connection, query).await
    }

    /// Records liveness and `offers`, the listeners that this process can run. Success proves that its locks are held.
    pub async fn send_heartbeat(&mut self, offers: Vec<ListenerId>) -> Result<LockSnapshot> {
        const HEARTBEAT_SQL: &str = "
            WITH heartbeat AS (
                UPDATE agents SET seen = now(), offers = coalesce($1, offers) WHERE backend = pg_backend_pid()
            )
            SELECT kind, id, backend FROM locks WHERE pg_backend_pid() = $2";
        let statement =
            sqlx::query(HEARTBEAT_SQL).bind((offers != self.offered_ids).then_some(&offers)).bind(self.agent_id);
        let snapshot = LockSnapshot::from_rows(self.pool.fetch_rows_on(&mut self.connection, statement).await?);
        self.offered_ids = offers;
        if !snapshot.members.contains(&self.agent_id) {
            return Err(Error::new(
                format!("the session on {} did not keep its locks", self.pool.get_description()),
                "connect to PostgreSQL directly, or through a pooler in session mode",
            ));
        }
        Ok(snapshot)
    }

    /// Returns the listeners that each agent with a recent heartbeat can run, excluding paused and claimed listeners.
    pub async fn fetch_offers(&mut self, snapshot: &LockSnapshot) -> Result<BTreeMap<AgentId, BTreeSet<ListenerId>>> {
        const LIST_OFFERS_SQL: &str = "
            SELECT backend, offers, ARRAY(SELECT id FROM leases WHERE paused) FROM agents
            WHERE backend = pg_backend_pid() OR seen > now() - make_interval(secs => $1)";
        let rows: Vec<(AgentId, Vec<ListenerId>, Vec<ListenerId>)> = self
            .pool
            .fetch_rows_on(&mut self.connection, sqlx::query(LIST_OFFERS_SQL).bind(LEASE_DURATION.as_secs_f64()))
            .await?;
        let filter_offers = |(agent, offers, paused_ids): (AgentId, Vec<ListenerId>, Vec<ListenerId>)| {
            let paused_ids = BTreeSet::from_iter(paused_ids);
            (
                agent,
                offers.into_iter().filter(|id| !paused_ids.contains(id) && !snapshot.claims.contains_key(id)).collect(),
            )
        };
        Ok(rows.into_iter().filter(|(agent, ..)| snapshot.members.contains(agent)).map(filter_offers).collect())
    }

    /// Returns the ids that were acquired. The session must not already hold any of `ids`, since locks are reentrant.
    pub async fn try_acquire_locks(&mut self, kind: LockKind, ids: &[ListenerId]) -> Result<Vec<ListenerId>> {
        const ACQUIRE_LOCKS_SQL: &str =
            "SELECT id FROM unnest($2::integer[]) id WHERE pg_try_advisory_lock($1::text::regclass::oid::integer, id)";
        self.execute_lock_statement(ACQUIRE_LOCKS_SQL, kind, ids).await
    }

    /// Releases one acquisition of the lock of each of `ids`.
    pub async fn release_locks(&mut self, kind: LockKind, ids: &[ListenerId]) -> Result<()> {
        const RELEASE_LOCKS_SQL: &str =
            "SELECT id FROM unnest($2::integer[]) id WHERE pg_advisory_unlock($1::text::regclass::oid::integer, id)";
        self.execute_lock_statement(RELEASE_LOCKS_SQL, kind, ids).await.map(drop)
    }

    async fn execute_lock_statement(
        &mut self,
        statement: &'static str,
        kind: LockKind,
        ids: &[ListenerId],
    ) -> Result<Vec<ListenerId>> {
        if ids.is_empty() {
            return Ok(Vec::new());
        }
        let statement = sqlx::query(statement).bind(kind.get_table_name()).bind(ids);
        let rows: Vec<(ListenerId,)> = self.pool.fetch_rows_on(&mut self.connection, statement).await?;
        Ok(rows.into_iter().map(|(id,)| id).collect())
    }

    /// Acquires the run locks of those `ids` that are free, and fences their previous holders. Returns each acquired
    /// id with its new epoch, and whether it had been released cleanly.
    pub async fn acquire_listeners(&mut self, ids: &[ListenerId]) -> Result<Vec<(ListenerId, i64, bool)>> {
        const INCREMENT_EPOCHS_SQL: &str = "
            UPDATE leases SET epoch = leases.epoch + 1, holder = $2, saves = 0 FROM leases before
            WHERE before.id = leases.id AND leases.id = ANY($1) RETURNING leases.id, leases.epoch, before.holder IS NULL";
        match &self.try_acquire_locks(LockKind::Run, ids).await?[..] {
            [] => Ok(Vec::new()),
            acquired_ids => {
                self.pool
                    .fetch_rows_on(
                        &mut self.connection,
                        sqlx::query(INCREMENT_EPOCHS_SQL).bind(acquired_ids).bind(self.holder_id),
                    )
                    .await
            }
        }
    }

    /// Marks `ids` as released cleanly, so that the next holder need not wait.
    pub async fn clear_holder(&mut self, ids: &[ListenerId]) -> Result<()> {
        if ids.is_empty() {
            return Ok(());
        }
        let statement = sqlx::query("UPDATE leases SET holder = NULL WHERE id = ANY($1) AND holder = $2");
        self.pool.execute_statement_on(&mut self.connection, statement.bind(ids).bind(self.holder_id)).await
    }

    /// Releases every lock before it returns, which closing the connection alone does not guarantee.
    pub async fn close_session(mut self) -> Result<()> {
        self.pool.execute_statement_on(&mut self.connection, sqlx::query("SELECT pg_advisory_unlock_all()")).await?;
        _ = sqlx::Connection::close(self.connection).await;
        Ok(())
    }
}
