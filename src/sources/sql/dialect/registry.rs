//! Selects the dialect of a connection URL.

use std::path::Path;

use super::contract::Dialect;
use super::mysql::MySql;
use super::postgres::Postgres;
use super::sqlite::Sqlite;
use super::sqlserver::{SqlServer, is_ado_string};
use crate::clients::database::Login;
use crate::diagnostics::{Error, Result};

/// Selects the dialect by the URL's scheme, without connecting. Relative paths are resolved against `base_directory`.
pub fn create_dialect(login: &Login, base_directory: &Path) -> Result<Box<dyn Dialect>> {
    let scheme = login.expose_native_url().split(':').next().unwrap_or_default();
    match scheme.to_lowercase().as_str() {
        "postgres" | "postgresql" => Ok(Box::new(Postgres::new(login, base_directory)?)),
        "mysql" | "mariadb" => Ok(Box::new(MySql::new(login, base_directory)?)),
        "sqlite" => Ok(Box::new(Sqlite::new(login, base_directory)?)),
        scheme if ["sqlserver", "mssql", "jtds"].contains(&scheme) || is_ado_string(scheme) => {
            Ok(Box::new(SqlServer::new(login, base_directory)?))
        }
        _ => Err(Error::new(
            "is not the URL of a supported database",
            "begin it with jdbc:postgresql://, jdbc:mysql://, jdbc:mariadb://, jdbc:sqlserver:// or jdbc:sqlite:",
        )),
    }
}
