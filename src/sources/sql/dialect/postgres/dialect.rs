//! Implements `Dialect` for PostgreSQL.

use std::path::Path;
use std::sync::Arc;

use async_trait::async_trait;

use super::lineage;
use super::session::Connector;
use crate::clients::database::{Login, PostgresUrl, quote_text};
use crate::diagnostics::Result;
use crate::sources::sql::activity::{Activity, OpenOperation};
use crate::sources::sql::dialect::contract::{ColumnOrigin, Connection, Dialect, Lineage};
use crate::sources::sql::value_type::SliderValueType;

/// Every transaction holds a lock that shows its `virtualtransaction`, which also survives PREPARE TRANSACTION.
/// An idle session's advisory lock belongs to no transaction.
const OPEN_TRANSACTIONS_QUERY: &str = "
    SELECT l.virtualtransaction, bool_or(l.mode <> 'AccessShareLock' AND l.locktype <> 'virtualxid'),
           coalesce('a transaction of pid ' || min(l.pid) || ' and user ' || min(a.usename::text), 'a prepared transaction')
    FROM pg_locks l LEFT JOIN pg_stat_activity a ON a.pid = l.pid
    WHERE l.mode <> 'SIReadLock' AND l.locktype <> 'advisory' AND l.pid IS DISTINCT FROM pg_backend_pid()
      AND (a.pid IS NULL OR a.datname = current_database() AND a.usesysid IS NOT NULL
                            AND a.application_name IS DISTINCT FROM 'pg_dump')
    GROUP BY 1";

/// Returns a row on a standby or a logical replication subscriber: the replication lag in milliseconds, if known.
const REPLICATION_LAG_QUERY: &str = "
    SELECT (1000 * extract(epoch FROM clock_timestamp() - replayed_at))::bigint FROM (
        SELECT pg_last_xact_replay_timestamp() AS replayed_at WHERE pg_is_in_recovery()
        UNION ALL
        SELECT (SELECT max(latest_end_time) FROM pg_stat_subscription WHERE subid = s.oid AND relid IS NULL)
        FROM pg_subscription s WHERE NOT pg_is_in_recovery()
         AND subdbid = (SELECT oid FROM pg_database WHERE datname = current_database())) replay
    ORDER BY replayed_at NULLS FIRST";

/// The dialect of `postgres:` and `postgresql:` URLs.
pub struct Postgres {
    connector: Connector,
    database_address: Arc<str>,
}

impl Postgres {
    /// Parses the URL without connecting. Fails on an invalid or unsupported parameter.
    pub fn new(login: &Login, base_directory: &Path) -> Result<Self> {
        let url = PostgresUrl::parse(login, base_directory, "rowcast")?;
        let database = url.options.get_database().unwrap_or(url.options.get_username());
        let database_address: Arc<str> = format!("PostgreSQL at {}/{database}", url.address.format_server()).into();
        Ok(Self { connector: Connector::new(url, database_address.clone()), database_address })
    }
}

#[async_trait]
impl Dialect for Postgres {
    fn get_database_address(&self) -> &str {
        &self.database_address
    }

    fn create_parser_dialect(&self) -> Box<dyn sqlparser::dialect::Dialect> {
        Box::new(sqlparser::dialect::PostgreSqlDialect {})
    }

    async fn open_connection(&self) -> Result<Box<dyn Connection>> {
        Ok(Box::new(self.connector.open_session().await?))
    }

    async fn open_monitoring_connection(&self) -> Result<Box<dyn Connection>> {
        Ok(Box::new(self.connector.open_basic_session().await?))
    }

    async fn trace_slider(
        &self,
        connection: &mut dyn Connection,
        sql: &str,
        origin: Option<&ColumnOrigin>,
    ) -> Result<Lineage> {
        lineage::trace_slider(connection, sql, origin).await
    }

    fn build_clock_query(&self, unix_time: Option<i64>) -> String {
        let time = unix_time.map_or("clock_timestamp()".to_owned(), |unix_time| format!("to_timestamp({unix_time})"));
        format!("SELECT extract(epoch FROM t), t::timestamp, (t + interval '2 hours')::timestamp FROM {time} t")
    }

    fn build_columns_query(&self, table: &str) -> String {
        format!(
            "SELECT a.attname, format_type(a.atttypid, a.atttypmod), (NOT a.attnotnull)::int,
                    CASE WHEN s.seqrelid IS NOT NULL THEN 'sequence' END,
                    CASE WHEN s.seqcache > 1 THEN s.seqrelid::regclass::text END
             FROM pg_attribute a
             LEFT JOIN pg_attrdef d ON (d.adrelid, d.adnum) = (a.attrelid, a.attnum)
             LEFT JOIN LATERAL (
                 SELECT * FROM pg_sequence WHERE seqrelid IN (
                     SELECT refobjid FROM pg_depend WHERE classid = 'pg_attrdef'::regclass AND objid = d.oid
                     UNION SELECT objid FROM pg_depend WHERE classid = 'pg_class'::regclass AND deptype = 'i'
                         AND (refobjid, refobjsubid) = (a.attrelid, a.attnum))
                 ORDER BY seqcache DESC LIMIT 1) s ON true
             WHERE a.attrelid = to_regclass({}) AND a.attnum > 0 AND NOT a.attisdropped ORDER BY a.attnum",
            quote_text(table)
        )
    }

    fn build_indexes_query(&self, table: &str) -> String {
        format!(
            "SELECT i.indexrelid::regclass, i.indisprimary::int, i.indisunique::int, a.attname
             FROM pg_index i CROSS JOIN unnest(i.indkey::int2[]) WITH ORDINALITY k(attnum, ordinal)
             LEFT JOIN pg_attribute a ON (a.attrelid, a.attnum) = (i.indrelid, k.attnum)
             WHERE i.indrelid = to_regclass({}) AND i.indisvalid AND i.indpred IS NULL AND k.ordinal <= i.indnkeyatts
             ORDER BY i.indexrelid, k.ordinal",
            quote_text(table)
        )
    }

    fn build_liveness_query(&self, query_tag: &str) -> Option<String> {
        Some(format!(
            "SELECT 1, CASE WHEN wait_event_type = 'Lock'
                            THEN 'blocked by pid ' || array_to_string(pg_blocking_pids(pid), ', ') END
             FROM pg_stat_activity WHERE pid <> pg_backend_pid() AND (state = 'disabled'
             OR state = 'active' AND wait_event_type IS DISTINCT FROM 'Client' AND strpos(query, '{query_tag}') > 0)"
        ))
    }

    fn build_table_state_queries(&self, origin: &ColumnOrigin) -> Vec<String> {
        // VACUUM FULL replaces the table's file, and RESTART IDENTITY also the sequence's.
        vec![format!(
            "SELECT concat(c.oid, '/', pg_relation_filenode(c.oid), '/',
                           (SELECT sum(pg_relation_filenode(relid)::bigint) FROM pg_partition_tree(c.oid))),
                    c.oid, CASE WHEN c.relkind IN ('r', 'p') THEN concat('/', pg_relation_filenode(s.oid)) END,
                    CASE WHEN has_sequence_privilege(s.oid, 'SELECT, USAGE')
                         THEN coalesce(pg_sequence_last_value(s.oid), 0) END,
                    CASE WHEN s.oid IS NOT NULL THEN pg_stat_get_tuples_updated(c.oid) END
             FROM pg_class c LEFT JOIN pg_class s ON s.oid = to_regclass(pg_get_serial_sequence({0}, {1}))
             WHERE c.oid = to_regclass({0})",
            quote_text(&origin.table),
            quote_text(&origin.column)
        )]
    }

    async fn read_activity(&self, connection: &mut dyn Connection) -> Result<Activity> {
        if let Some(row) = connection.query_rows(REPLICATION_LAG_QUERY).await?.first() {
            let lag = row[0].parse().map_err(|_| "replication is stopped, or has not replayed a commit yet".to_owned());
            return Ok(Activity::Replica { lag });
        }
        let parse_transaction = |row: Vec<String>| {
            let [id, write_flag, label] = row.try_into().ok()?;
            Some(OpenOperation { is_recovered: id.starts_with('-'), id, label, has_writes: write_flag == "t" })
        };
        let transactions =
            connection.query_rows(OPEN_TRANSACTIONS_QUERY).await?.into_iter().filter_map(parse_transaction).collect();
        Ok(Activity::Observed { statements: Vec::new(), transactions })
    }

    fn get_last_schedule_type(&self) -> SliderValueType {
        SliderValueType::Instant
    }
}
