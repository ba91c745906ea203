//! Converts sqlx's errors, rows and columns, for PostgreSQL and MySQL.

use futures_util::TryStreamExt;
use futures_util::stream::BoxStream;
use sqlx::error::DatabaseError;
use sqlx::{Column, Either, Row};

use super::contract::{ColumnOrigin, ResultColumn, RowSink};
use super::errors::Cause;
use crate::clients::database::is_tls_error;
use crate::diagnostics::{Error, Result};
use crate::sources::sql::value::ValueFormat;
use crate::sources::sql::value_type::SliderValueType;

/// Prefixes the message with `database_address`. `classify_error` is applied to errors that the server returned.
pub fn convert_error(
    error: sqlx::Error,
    database_address: &str,
    classify_error: fn(&dyn DatabaseError) -> Cause,
) -> Error {
    let cause = match &error {
        sqlx::Error::Database(error) => classify_error(error.as_ref()),
        sqlx::Error::Configuration(_) => Cause::Login,
        _ if is_tls_error(&error) => Cause::Tls,
        _ => Cause::Transient,
    };
    let message = match &error {
        sqlx::Error::Database(error) => error.message().to_owned(),
        sqlx::Error::Io(error) => error.to_string(),
        other => other.to_string(),
    };
    cause.create_error(format!("{database_address}: {message}"))
}

/// Passes each row of `results` to `sink`, and stops at the first error of either.
pub async fn stream_rows<Done, R: Row>(
    mut results: BoxStream<'_, sqlx::Result<Either<Done, R>>>,
    sink: &mut dyn RowSink,
    decode_cell: impl Fn(&R, usize, &mut dyn RowSink) -> sqlx::Result<()>,
    map_error: impl Fn(sqlx::Error) -> Error,
) -> Result<()> {
    while let Some(result) = results.try_next().await.map_err(&map_error)? {
        let Either::Right(row) = &result else { continue };
        (0..row.len()).try_for_each(|index| decode_cell(row, index, sink)).map_err(&map_error)?;
        sink.end_row()?;
    }
    Ok(())
}

/// Converts sqlx's column metadata. `unqualify_table` removes the schema and any quotes from a table name.
pub fn convert_column(
    column: &impl Column,
    (value_format, value_types): (ValueFormat, &'static [SliderValueType]),
    unqualify_table: fn(&str) -> String,
) -> ResultColumn {
    let origin = column.origin().table_column().map(|origin| ColumnOrigin {
        table: origin.table.to_string(),
        unqualified_table: unqualify_table(&origin.table),
        column: origin.name.to_string(),
    });
    ResultColumn { name: column.name().to_owned(), origin, value_format, value_types }
}
