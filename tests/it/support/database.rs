//! A temporary database on any engine, and macros that generate one test per engine.

use std::ops::Range;

use futures_util::TryStreamExt;
use rusqlite::fallible_iterator::FallibleIterator;
use rusqlite::types::ValueRef;
use sqlx::{AssertSqlSafe, Connection, Executor, Row};
use url::Url;

use super::tds;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Engine {
    Postgres,
    MariaDb,
    MySql,
    Sqlite,
    SqlServer,
}

/// Generates one test per engine for each listed function, which takes a `&Database`.
#[macro_export]
macro_rules! test_all_databases {
    ($($test:ident),+ $(,)?) => {
        $($crate::test_engines!($test:
            postgres Engine::Postgres, mariadb Engine::MariaDb, mysql_or_sql_server Engine::select_mysql_or_sql_server(),
            sqlite Engine::Sqlite
        );)+
    };
}

/// Like `test_all_databases`, but omits SQLite.
#[macro_export]
macro_rules! test_all_servers {
    ($($test:ident),+ $(,)?) => {
        $($crate::test_engines!($test:
            postgres Engine::Postgres, mariadb Engine::MariaDb,
            mysql_or_sql_server Engine::select_mysql_or_sql_server()
        );)+
    };
}

/// Like `test_all_databases`, but only for MariaDB and Oracle MySQL.
#[macro_export]
macro_rules! test_mysql_variants {
    ($($test:ident),+ $(,)?) => {
        $($crate::test_engines!($test: mariadb Engine::MariaDb, mysql Engine::MySql);)+
    };
}

#[macro_export]
macro_rules! test_engines {
    ($test:ident: $($name:ident $engine:expr),+) => {
        mod $test {
            use $crate::support::database::{Database, Engine};
            $(#[test]
            fn $name() {
                super::$test(&Database::new($engine));
            })+
        }
    };
}

/// The environment variable with the URL of a real SQL Server. No script can install one, so it is usually not set.
const SQL_SERVER_VARIABLE: &str = "ROWCAST_TEST_SQLSERVER";

impl Engine {
    pub fn select_mysql_or_sql_server() -> Self {
        if std::env::var_os(SQL_SERVER_VARIABLE).is_some() { Self::SqlServer } else { Self::MySql }
    }

    fn get_server_url(self) -> Url {
        let variable = match self {
            Self::Postgres => "ROWCAST_TEST_POSTGRES",
            Self::MariaDb => "ROWCAST_TEST_MARIADB",
            Self::MySql => "ROWCAST_TEST_MYSQL",
            Self::SqlServer if std::env::var_os(SQL_SERVER_VARIABLE).is_some() => SQL_SERVER_VARIABLE,
            Self::SqlServer => "ROWCAST_TEST_TDS",
            Self::Sqlite => unreachable!("SQLite has no server"),
        };
        std::env::var(variable)
            .unwrap_or_else(|_| panic!("{variable} is not set: use scripts/test.sh"))
            .parse()
            .unwrap()
    }

    /// Returns the SQL for `$SERIAL` (an auto-increment key), `$STAMP` (a microsecond timestamp, no zone) and `$NOW`.
    fn get_placeholder_values(self) -> [&'static str; 3] {
        match self {
            Self::Postgres => ["bigserial PRIMARY KEY", "timestamp", "now()"],
            Self::SqlServer => ["bigint IDENTITY PRIMARY KEY", "datetime2(6)", "SYSDATETIME()"],
            Self::MariaDb | Self::MySql => ["bigint AUTO_INCREMENT PRIMARY KEY", "datetime(6)", "now(6)"],
            Self::Sqlite => ["INTEGER PRIMARY KEY", "DATETIME", "datetime('now', 'subsec')"],
        }
    }
}

/// A temporary database, which is deleted on drop.
pub struct Database {
    pub engine: Engine,
    /// The URL in the engine's native format, including the credentials.
    pub url: Url,
    pub name: String,
    server_url: Option<Url>,
    _directory: Option<tempfile::TempDir>,
}

impl Database {
    pub fn new(engine: Engine) -> Self {
        if engine != Engine::Sqlite {
            return Self::from_server(engine, engine.get_server_url());
        }
        let directory = tempfile::tempdir().unwrap();
        let url = format!("sqlite://{}/test.db", directory.path().display()).parse().unwrap();
        Self { engine, url, name: "main".into(), server_url: None, _directory: Some(directory) }
    }

    pub fn from_server(engine: Engine, server_url: Url) -> Self {
        let (name, mut url) = (format!("test_{:x}", fastrand::u64(..)), server_url.clone());
        Session::open_connection(engine, &server_url).execute_sql(&format!("CREATE DATABASE {name}"));
        if engine == Engine::SqlServer {
            Session::open_connection(engine, &server_url)
                .execute_sql(&format!("ALTER DATABASE {name} SET ALLOW_SNAPSHOT_ISOLATION ON"));
        }
        url.set_path(&name);
        Self { engine, url, name, server_url: Some(server_url), _directory: None }
    }

    /// Opens a dedicated connection, which can keep a transaction open.
    pub fn open_session(&self) -> Session {
        Session::open_connection(self.engine, &self.url)
    }

    /// Opens a connection to another server of this engine, such as a replica.
    pub fn open_session_at(&self, url: &Url) -> Session {
        Session::open_connection(self.engine, url)
    }

    #[track_caller]
    pub fn execute_sql(&self, statements: &str) {
        self.open_session().execute_sql(statements);
    }

    /// Returns the first column of the result of `query`, as text.
    #[track_caller]
    pub fn query_column(&self, query: &str) -> Vec<String> {
        self.open_session().query_column(query)
    }

    /// `table` may list columns, as in `orders (id, total)`. `format_values` returns one row's comma-separated values.
    #[track_caller]
    pub fn insert_rows(&self, table: &str, rows: Range<usize>, format_values: impl Fn(usize) -> String) {
        let (mut session, rows) =
            (self.open_session(), rows.map(|row| format!("({})", format_values(row))).collect::<Vec<_>>());
        rows.chunks(1000)
            .for_each(|chunk| session.execute_sql(&format!("INSERT INTO {table} VALUES {}", chunk.join(","))));
    }

    /// Returns a listener's `connection` block, with a JDBC URL.
    pub fn build_connection_block(&self) -> String {
        let url = &self.url;
        let (scheme, name_prefix) = match self.engine {
            Engine::Sqlite => return format!("connection {{ url = \"jdbc:sqlite:{}\" }}\n", url.path()),
            Engine::Postgres => ("postgresql", "/"),
            Engine::MariaDb | Engine::MySql => ("mysql", "/"),
            Engine::SqlServer => ("sqlserver", ";trustServerCertificate=true;databaseName="),
        };
        let (host, port, user) = (url.host_str().unwrap(), url.port().unwrap(), url.username());
        let (jdbc_url, password) =
            (format!("jdbc:{scheme}://{host}:{port}{name_prefix}{}", self.name), decode_password(url));
        format!("connection {{ url = \"{jdbc_url}\", user = \"{user}\", password = \"{password}\" }}\n")
    }
}

pub fn decode_password(url: &Url) -> String {
    percent_encoding::percent_decode_str(url.password().unwrap()).decode_utf8_lossy().into_owned()
}

impl Drop for Database {
    fn drop(&mut self) {
        // After a panic, a transaction that the test left open could block `DROP DATABASE` indefinitely.
        if let Some(server_url) = self.server_url.as_ref().filter(|_| !std::thread::panicking()) {
            let force_clause = if self.engine == Engine::Postgres { " WITH (FORCE)" } else { "" };
            let mut session = Session::open_connection(self.engine, server_url);
            if self.engine == Engine::SqlServer {
                session.execute_sql(&format!("ALTER DATABASE {} SET SINGLE_USER WITH ROLLBACK IMMEDIATE", self.name));
            }
            session.execute_sql(&format!("DROP DATABASE {}{force_clause}", self.name));
        }
    }
}

enum EngineConnection {
    Postgres(sqlx::PgConnection),
    MySql(sqlx::MySqlConnection),
    Sqlite(rusqlite::Connection),
    SqlServer(Box<tds::Client>),
}

pub struct Session {
    engine: Engine,
    connection: EngineConnection,
    runtime: tokio::runtime::Runtime,
}

impl Session {
    fn open_connection(engine: Engine, url: &Url) -> Self {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
        let connection: sqlx::Result<EngineConnection> = runtime.block_on(async {
            match engine {
                Engine::Postgres => sqlx::PgConnection::connect(url.as_str()).await.map(EngineConnection::Postgres),
                Engine::SqlServer => Ok(EngineConnection::SqlServer(Box::new(tds::open_connection(url).await))),
                Engine::MariaDb | Engine::MySql => {
                    sqlx::MySqlConnection::connect(url.as_str()).await.map(EngineConnection::MySql)
                }
                Engine::Sqlite => Ok(EngineConnection::Sqlite(open_sqlite(url.path()))),
            }
        });
        Self { engine, connection: connection.unwrap(), runtime }
    }

    /// Connects to PostgreSQL through PgBouncer, which rejects sqlx's `extra_float_digits` startup parameter.
    pub fn open_pooled_connection(url: &Url) -> Self {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
        let options = url.as_str().parse::<sqlx::postgres::PgConnectOptions>().unwrap().extra_float_digits(None);
        let connection =
            EngineConnection::Postgres(runtime.block_on(sqlx::PgConnection::connect_with(&options)).unwrap());
        Self { engine: Engine::Postgres, connection, runtime }
    }

    #[track_caller]
    pub fn execute_sql(&mut self, statements: &str) {
        self.query_column(statements);
    }

    #[track_caller]
    pub fn query_column(&mut self, query: &str) -> Vec<String> {
        let substitutions = ["$SERIAL", "$STAMP", "$NOW"].into_iter().zip(self.engine.get_placeholder_values());
        let query = substitutions
            .fold(query.to_owned(), |query, (placeholder, replacement)| query.replace(placeholder, replacement));
        macro_rules! fetch_first_column {
            ($connection:expr) => {
                self.runtime.block_on(
                    $connection
                        .fetch(AssertSqlSafe(query.as_str()))
                        .map_ok(|row| row.get_unchecked::<Option<String>, _>(0).unwrap_or_default())
                        .try_collect(),
                )
            };
        }
        let values: sqlx::Result<Vec<String>> = match &mut self.connection {
            EngineConnection::Postgres(connection) => fetch_first_column!(connection),
            EngineConnection::MySql(connection) => fetch_first_column!(connection),
            EngineConnection::Sqlite(connection) => {
                return read_sqlite_column(connection, &query)
                    .unwrap_or_else(|error| panic!("{error}, in {query:.300}"));
            }
            EngineConnection::SqlServer(connection) => {
                Ok(self.runtime.block_on(tds::query_first_column(connection, &query)))
            }
        };
        values.unwrap_or_else(|error| panic!("{error}, in {query:.300}"))
    }
}

fn open_sqlite(path: &str) -> rusqlite::Connection {
    let connection = rusqlite::Connection::open(path).unwrap();
    read_sqlite_column(&connection, "PRAGMA journal_mode = WAL; PRAGMA synchronous = OFF").unwrap();
    connection
}

/// Runs each of `statements`, and returns the first column of their rows as text.
fn read_sqlite_column(connection: &rusqlite::Connection, statements: &str) -> rusqlite::Result<Vec<String>> {
    let (mut batch, mut values) = (rusqlite::Batch::new(connection, statements), Vec::new());
    while let Some(mut statement) = batch.next()? {
        let mut rows = statement.raw_query();
        while let Some(row) = rows.next()? {
            values.push(match row.get_ref(0)? {
                ValueRef::Null => String::new(),
                ValueRef::Integer(number) => number.to_string(),
                ValueRef::Real(number) => number.to_string(),
                ValueRef::Text(bytes) | ValueRef::Blob(bytes) => String::from_utf8_lossy(bytes).into_owned(),
            });
        }
    }
    Ok(values)
}
