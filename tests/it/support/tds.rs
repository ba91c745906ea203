//! The test client for SQL Server or its mock, and the translation of other SQL dialects to T-SQL.

use regex::Regex;
use tiberius::{AuthMethod, ColumnData, Config};
use tokio::net::TcpStream;
use tokio_util::compat::{Compat, TokioAsyncWriteCompatExt};
use url::Url;

pub type Client = tiberius::Client<Compat<TcpStream>>;

pub async fn open_connection(url: &Url) -> Client {
    let mut config = Config::new();
    config.host(url.host_str().unwrap());
    config.port(url.port().unwrap());
    config.database(url.path().trim_start_matches('/'));
    config.authentication(AuthMethod::sql_server(url.username(), super::database::decode_password(url)));
    config.trust_cert();
    let stream = TcpStream::connect(config.get_addr()).await.unwrap();
    Client::connect(config, stream.compat_write()).await.unwrap()
}

pub fn translate_sql(sql: &str) -> String {
    let substitutions = [
        ("BEGIN;", "BEGIN TRANSACTION;"),
        ("CURRENT_DATE", "CAST(GETDATE() AS date)"),
        ("now()", "SYSDATETIME()"),
        ("repeat(", "REPLICATE("),
        ("ADD COLUMN", "ADD"),
    ];
    let sql =
        substitutions.into_iter().fold(sql.to_owned(), |sql, (pattern, replacement)| sql.replace(pattern, replacement));
    Regex::new(r#"(?i)SELECT ([^"]*) LIMIT (\d+)"#).unwrap().replace_all(&sql, "SELECT TOP ($2) $1").into_owned()
}

pub async fn query_first_column(client: &mut Client, sql: &str) -> Vec<String> {
    let rows = async { client.simple_query(translate_sql(sql)).await?.into_first_result().await }.await;
    let convert_row = |row: tiberius::Row| match row.into_iter().next().unwrap() {
        ColumnData::I16(Some(number)) => number.to_string(),
        ColumnData::I32(Some(number)) => number.to_string(),
        ColumnData::String(text) => text.unwrap_or_default().into_owned(),
        unsupported_value => panic!("expected an integer or text column, got {unsupported_value:?}"),
    };
    rows.unwrap_or_else(|error| panic!("{error}, in {sql:.300}")).into_iter().map(convert_row).collect()
}
