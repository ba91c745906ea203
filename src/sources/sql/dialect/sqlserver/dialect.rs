//! Implements `Dialect` for SQL Server.

use std::path::Path;
use std::sync::Arc;

use async_trait::async_trait;

use super::dependencies;
use super::quoting::{quote_identifier, quote_text};
use super::session::Session;
use super::settings::Settings;
use crate::clients::database::Login;
use crate::diagnostics::Result;
use crate::sources::sql::activity::{Activity, OpenOperation};
use crate::sources::sql::dialect::contract::{ColumnOrigin, Connection, Dialect, Lineage};
use crate::sources::sql::dialect::standard_sql::format_standard_literal;
use crate::sources::sql::slider_value::{self, MILLISECOND, ONE, SliderValue};
use crate::sources::sql::value_type::SliderValueType;

/// The resolution of `datetime2` and `datetimeoffset`, in nanoseconds.
const TIME_RESOLUTION: SliderValue = 100;
/// 1753-01-01, the minimum value of `datetime`.
const MIN_DATETIME: SliderValue = -6_847_804_800 * ONE;

const AZURE_SQL_DATABASE: &str = "5";
const CAN_VIEW_SESSIONS_CONDITION: &str = "(HAS_PERMS_BY_NAME(NULL, NULL, 'VIEW SERVER STATE') = 1
    OR HAS_PERMS_BY_NAME(NULL, NULL, 'VIEW SERVER PERFORMANCE STATE') = 1
    OR SERVERPROPERTY('EngineEdition') = 5 AND HAS_PERMS_BY_NAME(DB_NAME(), 'DATABASE', 'VIEW DATABASE STATE') = 1)";

/// Lists the transactions of sessions; those of single statements, which appear only in their requests; and distributed
/// ones, which may have no session. A query can read any database, so none is filtered by database. The excluded wait
/// types belong to monitoring sessions, which never end.
const OPEN_TRANSACTIONS_QUERY: &str = "
    SELECT transaction_id, MAX(session_id) FROM (
        SELECT transaction_id, session_id FROM sys.dm_tran_session_transactions
        UNION ALL
        SELECT r.transaction_id, r.session_id
        FROM sys.dm_exec_requests r JOIN sys.dm_exec_sessions s ON s.session_id = r.session_id
        WHERE s.is_user_process = 1 AND r.transaction_id <> 0
          AND COALESCE(r.wait_type, '') NOT IN ('SP_SERVER_DIAGNOSTICS_SLEEP', 'XE_LIVE_TARGET_TVF', 'TRACEWRITE')
        UNION ALL
        SELECT transaction_id, 0 FROM sys.dm_tran_active_transactions WHERE transaction_type = 4
    ) opened GROUP BY transaction_id HAVING MAX(session_id) <> @@SPID";

/// Azure SQL Database lists only the current connection in `sys.dm_exec_requests`. There, a single statement is found
/// by its read/write transaction, and its session is unknown.
const AZURE_OPEN_TRANSACTIONS_QUERY: &str = "
    SELECT transaction_id, MAX(session_id) FROM (
        SELECT transaction_id, session_id FROM sys.dm_tran_session_transactions
        UNION ALL
        SELECT transaction_id, 0 FROM sys.dm_tran_active_transactions WHERE transaction_type IN (1, 4)
    ) opened GROUP BY transaction_id HAVING MAX(session_id) <> @@SPID";

/// The dialect of `sqlserver:`, `mssql:` and `jtds:` URLs, and of ADO.NET connection strings.
pub struct SqlServer {
    settings: Settings,
    database_address: Arc<str>,
    activity_scope: String,
}

impl SqlServer {
    /// Parses the connection string without connecting. Fails on an invalid or unsupported parameter.
    pub fn new(login: &Login, base_directory: &Path) -> Result<Self> {
        let settings = Settings::parse(login, base_directory)?;
        let database_address: Arc<str> =
            format!("SQL Server at {}/{}", settings.format_server(), settings.database).into();
        Ok(Self { activity_scope: format!("{database_address} as {}", settings.user), settings, database_address })
    }
}

/// Returns the `sys` schema of the database of `table`. Object ids are unique only within one database.
fn format_catalog_schema(table: &str) -> String {
    match table.split("].[").collect::<Vec<_>>()[..] {
        [database, _, _] => format!("{database}].sys"),
        _ => "sys".to_owned(),
    }
}

/// `datetime` counts in three-hundredths of a second, and shows them as milliseconds that end in 0, 3 or 7.
fn is_tick(millis: &SliderValue) -> bool {
    matches!(millis.rem_euclid(10), 0 | 3 | 7)
}

/// With a `T`, the text means the same under every language and DATEFORMAT.
fn format_time_literal(
    slider_value: SliderValue,
    fraction_digit_count: usize,
    offset: &str,
    type_name: &str,
) -> String {
    let time = slider_value::to_datetime(slider_value).format("%Y-%m-%dT%H:%M:%S%.9f").to_string();
    format!("CAST('{}{offset}' AS {type_name})", &time[..20 + fraction_digit_count])
}

#[async_trait]
impl Dialect for SqlServer {
    fn get_database_address(&self) -> &str {
        &self.database_address
    }

    fn create_parser_dialect(&self) -> Box<dyn sqlparser::dialect::Dialect> {
        Box::new(sqlparser::dialect::MsSqlDialect {})
    }

    async fn open_connection(&self) -> Result<Box<dyn Connection>> {
        Ok(Box::new(Session::open_connection(&self.settings, self.database_address.clone()).await?))
    }

    /// Only recent versions report their time zone, so the query uses the current UTC offset.
    fn build_clock_query(&self, unix_time: Option<i64>) -> String {
        let instant = unix_time.map_or("SYSUTCDATETIME()".to_owned(), |unix_time| {
            self.format_literal(SliderValueType::Local, SliderValue::from(unix_time) * ONE)
        });
        format!(
            "SELECT instant, DATEADD(minute, ahead, instant), NULL FROM (
                 SELECT {instant} AS instant, DATEPART(tzoffset, SYSDATETIMEOFFSET()) AS ahead) clock"
        )
    }

    fn get_commit_bound_query(&self, value_type: SliderValueType) -> Option<&'static str> {
        (value_type == SliderValueType::RowVersion).then_some("SELECT CAST(MIN_ACTIVE_ROWVERSION() AS bigint)")
    }

    fn build_columns_query(&self, table: &str) -> String {
        format!(
            "SELECT c.name, t.name, c.is_nullable,
                    CASE WHEN c.is_identity = 1 OR d.definition LIKE '%NEXT VALUE FOR%' THEN 'sequence'
                         WHEN t.name = 'timestamp' THEN 'update' END, NULL
             FROM {0}.columns c LEFT JOIN {0}.types t ON t.user_type_id = c.user_type_id
             LEFT JOIN {0}.default_constraints d ON d.object_id = c.default_object_id
             WHERE c.object_id = OBJECT_ID({1}) ORDER BY c.column_id",
            format_catalog_schema(table),
            quote_text(table)
        )
    }

    fn build_indexes_query(&self, table: &str) -> String {
        format!(
            "SELECT i.index_id, i.is_primary_key, i.is_unique, c.name
             FROM {0}.indexes i JOIN {0}.index_columns k ON k.object_id = i.object_id AND k.index_id = i.index_id
             JOIN {0}.columns c ON c.object_id = k.object_id AND c.column_id = k.column_id
             WHERE i.object_id = OBJECT_ID({1}) AND k.key_ordinal > 0
               AND i.has_filter = 0 AND i.is_disabled = 0 AND i.is_hypothetical = 0
             ORDER BY i.index_id, k.key_ordinal",
            format_catalog_schema(table),
            quote_text(table)
        )
    }

    /// The server caches a plan for each statement text, so a unique tag on every query would fill its plan cache.
    fn add_query_tag(&self, _query_tag: &str, sql: &str) -> String {
        sql.to_owned()
    }

    /// Queries have no tag, so any request of this login matches. If requests are not visible,
    /// as in Azure SQL Database, only TCP keepalive detects a dead connection.
    fn build_liveness_query(&self, _query_tag: &str) -> Option<String> {
        Some(format!(
            "SELECT 1 WHERE CASE WHEN {CAN_VIEW_SESSIONS_CONDITION} THEN 1 ELSE 0 END = 0
               OR CAST(SERVERPROPERTY('EngineEdition') AS int) = {AZURE_SQL_DATABASE} OR EXISTS (
                 SELECT 1 FROM sys.dm_exec_requests r JOIN sys.dm_exec_sessions s ON s.session_id = r.session_id
                 WHERE r.session_id <> @@SPID AND s.login_name = SUSER_SNAME()
                   AND COALESCE(r.wait_type, '') <> 'ASYNC_NETWORK_IO')"
        ))
    }

    /// No documented catalog value changes on TRUNCATE, apart from the identity column's last value.
    fn build_table_state_queries(&self, origin: &ColumnOrigin) -> Vec<String> {
        vec![format!(
            "SELECT c.object_id, NULL, NULL,
                    CASE WHEN c.system_type_id = 189 THEN CAST(@@DBTS AS bigint)
                         WHEN c.is_identity = 1 THEN COALESCE(CAST(i.last_value AS decimal(38)), 0) END, NULL
             FROM {0}.columns c LEFT JOIN {0}.identity_columns i ON i.object_id = c.object_id
             WHERE c.object_id = OBJECT_ID({1}) AND c.name = {2}",
            format_catalog_schema(&origin.table),
            quote_text(&origin.table),
            quote_text(&origin.column)
        )]
    }

    async fn read_activity(&self, connection: &mut dyn Connection) -> Result<Activity> {
        let server_query = format!(
            "SELECT CASE WHEN {CAN_VIEW_SESSIONS_CONDITION} THEN 1 ELSE 0 END, CAST(SERVERPROPERTY('EngineEdition') AS int),
                    CAST(DATABASEPROPERTYEX(DB_NAME(), 'Updateability') AS nvarchar(20))"
        );
        let [permission_flag, edition, updateability] =
            connection.query_rows(&server_query).await?.concat().try_into().unwrap_or_default();
        if updateability == "READ_ONLY" {
            return Ok(Activity::Unobservable {
                reason: "this database is a replica".into(),
                fix: "connect to the primary".into(),
            });
        }
        // Without the permission, some of the views list only the current session, and report no error.
        if permission_flag != "1" {
            let user = quote_identifier(&self.settings.user);
            let fix = match edition == AZURE_SQL_DATABASE {
                true => format!("ALTER SERVER ROLE ##MS_ServerStateReader## ADD MEMBER {user}"),
                false => format!("USE master; GRANT VIEW SERVER STATE TO {user}"),
            };
            return Ok(Activity::Unobservable {
                reason: "the user lacks the permission to view other sessions".into(),
                fix,
            });
        }
        let parse_transaction = |row: Vec<String>| {
            let [id, session] = row.try_into().ok()?;
            let label = if session == "0" { format!("transaction {id}") } else { format!("session {session}") };
            // An identity value is allocated before the transaction is listed as writing.
            Some(OpenOperation { id, label, has_writes: true, is_recovered: false })
        };
        let query = if edition == AZURE_SQL_DATABASE { AZURE_OPEN_TRANSACTIONS_QUERY } else { OPEN_TRANSACTIONS_QUERY };
        let transactions = connection.query_rows(query).await?.into_iter().filter_map(parse_transaction).collect();
        Ok(Activity::Observed { statements: Vec::new(), transactions })
    }

    async fn trace_slider(
        &self,
        connection: &mut dyn Connection,
        sql: &str,
        _origin: Option<&ColumnOrigin>,
    ) -> Result<Lineage> {
        dependencies::trace_tables(connection, sql, &self.settings.user).await
    }

    fn has_session_time_zone(&self) -> bool {
        false
    }

    fn get_activity_scope(&self) -> &str {
        &self.activity_scope
    }

    fn get_warnings_query(&self) -> Option<&'static str> {
        Some(
            "SELECT 'the database has no snapshot isolation, so a poll may wait for any transaction that has written a row',
                    'ALTER DATABASE ' + QUOTENAME(name) + ' SET ALLOW_SNAPSHOT_ISOLATION ON'
             FROM sys.databases WHERE name = DB_NAME() AND is_read_committed_snapshot_on = 0 AND snapshot_isolation_state <> 1",
        )
    }

    fn build_numeric_expression(&self, value_type: SliderValueType, column: &str) -> Option<String> {
        (value_type == SliderValueType::RowVersion).then(|| format!("CAST({column} AS bigint)"))
    }

    fn quote_origin(&self, origin: &ColumnOrigin) -> (String, String) {
        (origin.table.clone(), quote_identifier(&origin.column))
    }

    fn build_select(&self, columns: &str, clauses: &str, limit: Option<usize>) -> String {
        format!(
            "SELECT {}{columns} {clauses}",
            limit.map(|row_count| format!("TOP ({row_count}) ")).unwrap_or_default()
        )
    }

    /// The literal has the column's type. Compared with `datetime2`, a `datetime` of .003 equals .0033333 or .003,
    /// depending on the database's compatibility level.
    fn format_literal(&self, value_type: SliderValueType, slider_value: SliderValue) -> String {
        match value_type {
            SliderValueType::Ticks => {
                let tick = (slider_value::round_up_to_multiple(slider_value.max(MIN_DATETIME), MILLISECOND)
                    / MILLISECOND..)
                    .find(is_tick);
                format_time_literal(tick.unwrap_or_default() * MILLISECOND, 3, "", "datetime")
            }
            SliderValueType::Instant => format_time_literal(
                slider_value::round_up_to_multiple(slider_value, TIME_RESOLUTION),
                7,
                "+00:00",
                "datetimeoffset",
            ),
            _ if value_type.is_time() => format_time_literal(
                slider_value::round_up_to_multiple(slider_value, TIME_RESOLUTION),
                7,
                "",
                "datetime2",
            ),
            SliderValueType::RowVersion => format!(
                "0x{:016X}",
                (slider_value::round_up_to_multiple(slider_value, ONE) / ONE).clamp(0, u64::MAX.into())
            ),
            _ => format_standard_literal(value_type, slider_value),
        }
    }

    /// Never rounds up, since `created > {created}` would then skip the next tick. Quotes are dropped, because no
    /// single time format converts to every type.
    fn format_placeholder(&self, value_type: SliderValueType, slider_value: SliderValue, _is_quoted: bool) -> String {
        match value_type {
            SliderValueType::Ticks if slider_value < MIN_DATETIME => {
                self.format_literal(SliderValueType::Local, slider_value)
            }
            SliderValueType::Ticks => {
                let tick = (MIN_DATETIME / MILLISECOND..=slider_value.div_euclid(MILLISECOND)).rfind(is_tick);
                self.format_literal(value_type, tick.unwrap_or_default() * MILLISECOND)
            }
            _ => self.format_literal(value_type, slider_value),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::diagnostics::Secret;

    fn create_dialect() -> SqlServer {
        SqlServer::new(&Login { url: Secret::new("Server=db;UID=me"), ..Login::default() }, Path::new("/")).unwrap()
    }

    #[test]
    fn datetime_bound_rounds_up_and_placeholder_rounds_down() {
        for (time, previous_tick, next_tick) in [
            ("2026-05-01T10:00:00.003", "2026-05-01T10:00:00.000", "2026-05-01T10:00:00.003"),
            ("2026-05-01T10:00:00.003000001", "2026-05-01T10:00:00.003", "2026-05-01T10:00:00.007"),
            ("2026-12-31T23:59:59.9971", "2026-12-31T23:59:59.997", "2027-01-01T00:00:00.000"),
            ("1899-12-31T23:59:59.994", "1899-12-31T23:59:59.993", "1899-12-31T23:59:59.997"),
        ] {
            let slider_value = SliderValueType::Ticks.parse_value(time).unwrap();
            assert_eq!(
                create_dialect().format_literal(SliderValueType::Ticks, slider_value),
                format!("CAST('{next_tick}' AS datetime)")
            );
            let placeholder = create_dialect().format_placeholder(
                SliderValueType::Ticks,
                SliderValueType::Ticks.get_previous_value(slider_value),
                true,
            );
            assert_eq!(placeholder, format!("CAST('{previous_tick}' AS datetime)"));
        }
    }

    #[test]
    fn minimum_datetime_is_not_skipped() {
        let min_datetime = SliderValueType::Ticks.parse_value("1753-01-01").unwrap();
        assert_eq!(
            create_dialect().format_literal(SliderValueType::Ticks, min_datetime - ONE),
            "CAST('1753-01-01T00:00:00.000' AS datetime)"
        );
        let placeholder = create_dialect().format_placeholder(
            SliderValueType::Ticks,
            SliderValueType::Ticks.get_previous_value(min_datetime),
            false,
        );
        assert_eq!(placeholder, "CAST('1752-12-31T23:59:59.9999990' AS datetime2)");
    }

    #[test]
    fn other_bounds_preserve_full_precision() {
        let slider_value = SliderValueType::Instant.parse_value("2026-05-01T13:00:00.1234567+03:00").unwrap();
        assert_eq!(
            create_dialect().format_literal(SliderValueType::Local, slider_value),
            "CAST('2026-05-01T10:00:00.1234567' AS datetime2)"
        );
        assert_eq!(
            create_dialect().format_literal(SliderValueType::Instant, slider_value + 1),
            "CAST('2026-05-01T10:00:00.1234568+00:00' AS datetimeoffset)"
        );
        assert_eq!(create_dialect().format_literal(SliderValueType::RowVersion, 2001 * ONE + 1), "0x00000000000007D2");
        assert_eq!(
            create_dialect().format_placeholder(SliderValueType::RowVersion, slider_value::MIN_BOUND, false),
            "0x0000000000000000"
        );
    }
}
