//! A read-only SQLite connection. Every call into SQLite runs on a blocking thread.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use async_trait::async_trait;
use rusqlite::{OpenFlags, ffi};
use tokio::sync::{Mutex, mpsc};

use super::{functions, rows};
use crate::diagnostics::Result;
use crate::sources::sql::dialect::contract::{ColumnOrigin, Connection, ResultColumn, RowSink};
use crate::sources::sql::dialect::errors::Cause;
use crate::sources::sql::value::ValueFormat;
use crate::sources::sql::value_type::SliderValueType;

/// An open database file, with its inode at the time of opening.
pub struct Session {
    /// Shared with a blocking thread, which can outlive the call that started it.
    database: Arc<Mutex<rusqlite::Connection>>,
    database_address: Arc<str>,
    path: PathBuf,
    inode: Option<u64>,
}

impl Session {
    /// Opens `path` read-only and executes `pragmas`. `database_address` is the prefix of error messages.
    pub async fn open_file(path: PathBuf, database_address: Arc<str>, pragmas: String) -> Result<Self> {
        let (inode, database_path) = (get_inode(&path), path.clone());
        let database = spawn_call(database_address.clone(), move || {
            let flags = OpenFlags::SQLITE_OPEN_READ_ONLY | OpenFlags::SQLITE_OPEN_NO_MUTEX;
            let database = rusqlite::Connection::open_with_flags(database_path, flags)?;
            database.pragma_update(None, "cache_size", -512)?;
            database.execute_batch(&pragmas)?;
            functions::register_functions(&database)?;
            Ok(database)
        });
        Ok(Self { database: Arc::new(Mutex::new(database.await?)), database_address, path, inode })
    }
}

#[async_trait]
impl Connection for Session {
    async fn describe_query(&mut self, sql: &str) -> Result<Vec<ResultColumn>> {
        // Only running a statement makes SQLite reload a changed schema.
        self.query_rows("SELECT 1 FROM sqlite_master LIMIT 1").await?;
        let (database, sql) = (self.database.clone().lock_owned().await, sql.to_owned());
        spawn_call(self.database_address.clone(), move || describe_columns(&database, &sql)).await
    }

    async fn fetch_rows(&mut self, sql: &str, sink: &mut dyn RowSink) -> Result<()> {
        let (mut database, sql) = (self.database.clone().lock_owned().await, sql.to_owned());
        let (sender, mut receiver) = mpsc::channel(2);
        let query = spawn_call(self.database_address.clone(), move || rows::read_rows(&mut database, &sql, sender));
        while let Some(chunk) = receiver.recv().await {
            chunk.write_rows(sink)?;
            // All SQL listeners share this thread, and the next chunk is usually ready.
            tokio::task::yield_now().await;
        }
        query.await
    }

    /// A file that was replaced would otherwise still be read through its old descriptor.
    fn is_current(&self) -> bool {
        get_inode(&self.path) == self.inode
    }
}

/// Starts `call` on a blocking thread immediately, before the returned future is polled.
fn spawn_call<T: Send + 'static>(
    database_address: Arc<str>,
    call: impl FnOnce() -> rusqlite::Result<T> + Send + 'static,
) -> impl Future<Output = Result<T>> {
    let task = tokio::task::spawn_blocking(call);
    async move {
        task.await.unwrap_or_else(|error| std::panic::resume_unwind(error.into_panic())).map_err(|error| {
            let code = error.sqlite_extended_error_code().unwrap_or(0);
            let message = match error {
                // Its Display output would repeat the whole statement.
                rusqlite::Error::SqlInputError { msg, .. } => msg,
                other => other.to_string(),
            };
            classify_error_code(code).create_error(format!("{database_address}: {message}"))
        })
    }
}

fn classify_error_code(code: i32) -> Cause {
    match code & 0xff {
        ffi::SQLITE_BUSY => Cause::LockWait,
        ffi::SQLITE_LOCKED | ffi::SQLITE_IOERR | ffi::SQLITE_PROTOCOL => Cause::Transient,
        ffi::SQLITE_READONLY => Cause::WriteAttempt,
        ffi::SQLITE_CANTOPEN | ffi::SQLITE_NOTADB => Cause::Login,
        _ => Cause::Other,
    }
}

fn get_inode(path: &Path) -> Option<u64> {
    std::fs::metadata(path).ok().map(|metadata| metadata.ino())
}

fn describe_columns(database: &rusqlite::Connection, sql: &str) -> rusqlite::Result<Vec<ResultColumn>> {
    let statement = database.prepare(sql)?;
    let describe_column = |(index, (column, metadata)): (usize, (rusqlite::Column, rusqlite::ColumnMetadata))| {
        let origin = metadata.table_name().zip(metadata.origin_name()).map(|(table, column)| ColumnOrigin {
            table: table.to_owned(),
            unqualified_table: table.to_owned(),
            column: column.to_owned(),
        });
        let is_primary_key = matches!(statement.column_metadata(index), Ok(Some((.., true, _))));
        let (value_format, value_types) =
            classify_declared_type(column.decl_type().unwrap_or_default(), is_primary_key);
        ResultColumn { name: column.name().to_owned(), origin, value_format, value_types }
    };
    Ok(statement.columns().zip(statement.columns_with_metadata()).enumerate().map(describe_column).collect())
}

/// Follows SQLite's type affinity rules, plus the conventional names of booleans and dates.
fn classify_declared_type(declared_type: &str, is_primary_key: bool) -> (ValueFormat, &'static [SliderValueType]) {
    let name = declared_type.to_ascii_lowercase();
    let contains_any = |fragments: &[&str]| fragments.iter().any(|fragment| name.contains(fragment));
    match name.as_str() {
        "boolean" | "bool" => (ValueFormat::Boolean, &[]),
        "date" | "datetime" | "timestamp" => (ValueFormat::DateTime, &[SliderValueType::Text, SliderValueType::Float]),
        "integer" if is_primary_key => (ValueFormat::Text, &[SliderValueType::Integer]),
        _ if contains_any(&["int"]) => (ValueFormat::Text, &[SliderValueType::Integer, SliderValueType::Text]),
        _ if contains_any(&["char", "clob", "text"]) => (ValueFormat::Text, &[SliderValueType::Text]),
        _ if contains_any(&["real", "floa", "doub"]) => {
            (ValueFormat::Text, &[SliderValueType::Float, SliderValueType::Text])
        }
        _ => (ValueFormat::Text, &[SliderValueType::Text, SliderValueType::Float]),
    }
}
