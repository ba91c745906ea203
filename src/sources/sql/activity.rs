//! The operations on a database server that could still commit a row.

use super::timing::Millis;

/// A statement or a transaction that has not ended.
#[derive(Clone, Debug, PartialEq)]
pub struct OpenOperation {
    pub id: String,
    /// The description in messages, by which an operator can identify it.
    pub label: String,
    /// False for a transaction that has only read so far.
    pub has_writes: bool,
    /// True if its id may have changed, in which case every wait includes it.
    pub is_recovered: bool,
}

/// The result of probing a server for operations that could still commit a row.
#[derive(Clone, Debug)]
pub enum Activity {
    /// The statements were listed before the transactions.
    Observed { statements: Vec<OpenOperation>, transactions: Vec<OpenOperation> },
    /// The user's privileges or the server do not allow listing them.
    Unobservable { reason: String, fix: String },
    /// The writes occur on another server. `lag` is the replication lag, or the reason why it is unknown.
    Replica { lag: Result<Millis, String> },
    /// This probe's result is unreliable, but a later one may be usable.
    Unknown { reason: String },
}

impl Activity {
    /// How far the visible data is behind the server that writes it, if that is known.
    pub fn get_lag(&self) -> Option<Millis> {
        if let Self::Replica { lag } = self { lag.as_ref().ok().map(|lag| (*lag).max(0)) } else { Some(0) }
    }
}
