//! The open statements and transactions of a MySQL or MariaDB server, or its replication lag.

use crate::diagnostics::{ErrorCode, Result};
use crate::sources::sql::activity::{Activity, OpenOperation};
use crate::sources::sql::dialect::contract::Connection;
use crate::sources::sql::timing::Millis;

/// MySQL assigns ids at or above this one to transactions that have not written. MariaDB assigns them 0.
const MIN_READ_ONLY_TRANSACTION_ID: u64 = 1 << 48;

/// Returns `Activity::Unobservable` without the PROCESS privilege, and `Activity::Unknown` if the list is stale.
pub async fn read_activity(connection: &mut dyn Connection) -> Result<Activity> {
    let server_query = "SELECT VERSION() LIKE '%MariaDB%', CURRENT_USER(), CONCAT(@@read_only) IN ('1', 'ON')";
    let [is_mariadb, user, is_read_only] =
        connection.query_rows(server_query).await?.concat().try_into().unwrap_or_default();
    let is_mariadb = is_mariadb == "1";
    let (name, host) = user.rsplit_once('@').unwrap_or((&user, "%"));
    let format_grant = |privilege| format!("GRANT {privilege} ON *.* TO '{name}'@'{host}'");
    let status_grant = format_grant(if is_mariadb { "SLAVE MONITOR" } else { "REPLICATION CLIENT" });
    if let Some(lag) = read_replication_lag(connection, is_mariadb, is_read_only == "1", &status_grant).await? {
        return Ok(Activity::Replica { lag });
    }
    // Without a statement id, repetitions of one statement appear as one long statement, which only extends the wait.
    let statement_id = if is_mariadb { "query_id" } else { "CRC32(info)" };
    let statements = format!(
        "SELECT CONCAT(id, '/', {statement_id}), CONCAT('a statement on connection ', id, ' of user ', user)
         FROM information_schema.processlist WHERE info IS NOT NULL AND id <> CONNECTION_ID()"
    );
    let parse_statement = |row: &Vec<String>| OpenOperation {
        id: row[0].clone(),
        label: row[1].clone(),
        has_writes: true,
        is_recovered: false,
    };
    let statements = connection.query_rows(&statements).await?.iter().map(parse_statement).collect();

    // The table is a cache that refreshes only after 0.1 s with no reader. The nonce in this connection's row shows
    // whether it refreshed.
    let nonce = format!("{:016x}", fastrand::u64(..));
    let transactions_query = format!(
        "SELECT /*{nonce}*/ trx_mysql_thread_id = CONNECTION_ID(), trx_query,
                trx_id, trx_mysql_thread_id, trx_started, trx_is_read_only FROM information_schema.innodb_trx"
    );
    connection.query_rows("START TRANSACTION WITH CONSISTENT SNAPSHOT, READ ONLY").await?;
    let result = connection.query_rows(&transactions_query).await;
    connection.query_rows("COMMIT").await?;
    let rows = match result {
        // Without the grant, `statements` silently omits those of other users.
        Err(error) if error.code == Some(ErrorCode::PermissionDenied) => {
            let reason = "the user lacks the PROCESS privilege".into();
            return Ok(Activity::Unobservable { reason, fix: format_grant("PROCESS") });
        }
        result => result?,
    };
    if !rows.iter().any(|row| row[0] == "1" && row[1].contains(&nonce)) {
        let reason = "another program reads information_schema.innodb_trx so often that it never refreshes";
        return Ok(Activity::Unknown { reason: reason.into() });
    }
    let transactions = rows.iter().filter(|row| row[0] != "1").filter_map(|row| parse_transaction(&row[2..])).collect();
    Ok(Activity::Observed { statements, transactions })
}

/// Returns `None` for a transaction that cannot write.
fn parse_transaction(row: &[String]) -> Option<OpenOperation> {
    let [trx_id, connection_id, started_at, is_read_only] = row else { return None };
    let has_writes = trx_id.parse().is_ok_and(|id| (1..MIN_READ_ONLY_TRANSACTION_ID).contains(&id));
    // A prepared XA transaction outlives its connection.
    let is_detached = connection_id == "0";
    // `trx_id` changes at the first write, so it cannot identify a transaction that has only read so far.
    let id = format!("{connection_id}/{started_at}");
    let label = format!("a transaction on connection {connection_id}");
    (has_writes || (is_read_only != "1" && !is_detached)).then_some(OpenOperation {
        id,
        label,
        has_writes,
        is_recovered: is_detached,
    })
}

/// Returns `None` on a server that is not a replica, and otherwise its lag or the reason why that is unknown.
async fn read_replication_lag(
    connection: &mut dyn Connection,
    is_mariadb: bool,
    is_read_only: bool,
    status_grant: &str,
) -> Result<Option<Result<Millis, String>>> {
    let threads_query = "SELECT COALESCE(state, '') FROM information_schema.processlist WHERE user = 'system user' AND command <> 'Daemon'";
    let thread_states = connection.query_rows(threads_query).await?.concat();
    let is_replica = is_read_only || !thread_states.is_empty();
    // Each statement, and the index of its `Seconds_Behind_Source` column. MySQL renamed it in 8.0.22.
    let statements: &[(&str, usize)] = match is_mariadb {
        true => &[("SHOW ALL SLAVES STATUS", 34)],
        false => &[("SHOW REPLICA STATUS", 32), ("SHOW SLAVE STATUS", 32)],
    };
    for (statement, index) in statements {
        match connection.query_rows(statement).await {
            Ok(channels) if channels.is_empty() => return Ok(is_replica.then_some(Ok(0))),
            Ok(channels) => {
                let add_channel =
                    |lag: Millis, row: &Vec<String>| Some(lag.max(1000 * row.get(*index)?.parse::<Millis>().ok()?));
                return Ok(Some(
                    channels.iter().try_fold(0, add_channel).ok_or_else(|| "replication is stopped".into()),
                ));
            }
            Err(error) if error.is_transient => return Err(error),
            Err(_) => {}
        }
    }
    // Without the privilege: MariaDB shows a stopped replica by its heartbeat period, and idle threads show no lag.
    let heartbeat = connection.query_rows("SHOW STATUS LIKE 'Slave_heartbeat_period'").await?;
    let has_primary = heartbeat.iter().any(|row| row[1].parse().is_ok_and(|seconds: f64| seconds > 0.0));
    let has_state = |fragment| thread_states.iter().any(|state| state.contains(fragment));
    let is_current = has_state("has read all relay log") && has_state("to send event");
    let reason = || format!("replication is behind or stopped, or is not visible without `{status_grant}`");
    Ok((is_replica || has_primary).then(|| if is_current { Ok(0) } else { Err(reason()) }))
}
