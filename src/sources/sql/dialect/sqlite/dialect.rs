//! Implements `Dialect` for SQLite.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use async_trait::async_trait;

use super::functions::{
    SORT_KEY_FUNCTION, STRICT_SORT_KEY_FUNCTION, TIME_FORMATS_FUNCTION, format_call, format_sort_key,
};
use super::session::Session;
use super::url;
use crate::clients::database::Login;
use crate::diagnostics::{Error, Result};
use crate::sources::sql::activity::Activity;
use crate::sources::sql::dialect::contract::{ColumnOrigin, Connection, Dialect};
use crate::sources::sql::dialect::standard_sql::{build_range_condition, format_standard_literal, quote_name};
use crate::sources::sql::slider_value::{self, DAY, SliderValue, Span};
use crate::sources::sql::value_type::SliderValueType;

/// The dialect of `sqlite:` URLs.
pub struct Sqlite {
    path: PathBuf,
    resolved_address: Arc<str>,
    /// The address with the unresolved path, so that moving the base directory does not invalidate stored positions.
    configured_address: String,
    /// The statements that apply the URL's parameters.
    pragmas: String,
}

impl Sqlite {
    /// Parses the URL without opening the file. Fails if it has no file path, or an unsupported parameter.
    pub fn new(login: &Login, base_directory: &Path) -> Result<Self> {
        let remainder = login.expose_native_url().split_once(':').map_or("", |(_, remainder)| remainder);
        let remainder = remainder.strip_prefix("file:").unwrap_or(remainder);
        let remainder = remainder.strip_prefix("//").unwrap_or(remainder);
        let (configured_path, parameters) = remainder.split_once('?').unwrap_or((remainder, ""));
        if configured_path.is_empty() || configured_path == ":memory:" {
            return Err(Error::new("has no file path", "write it as jdbc:sqlite:data/shop.db"));
        }
        let path = base_directory.join(configured_path);
        Ok(Self {
            resolved_address: format!("SQLite at {}", path.display()).into(),
            path,
            pragmas: url::parse_pragmas(parameters)?,
            configured_address: format!("SQLite at {configured_path}"),
        })
    }
}

fn quote_text(text: &str) -> String {
    format!("'{}'", text.replace('\'', "''"))
}

/// Uses the shortest format that SQLite's date functions accept. Every longer text of the same time sorts after it.
fn format_time(slider_value: SliderValue) -> String {
    let full_text = slider_value::to_datetime(slider_value).format("%Y-%m-%d %H:%M:%S%.9f").to_string();
    let short_text = full_text.trim_end_matches('0').trim_end_matches('.');
    let short_text = short_text.strip_suffix(":00").unwrap_or(short_text);
    short_text.strip_suffix(" 00:00").unwrap_or(short_text).to_owned()
}

#[async_trait]
impl Dialect for Sqlite {
    fn get_database_address(&self) -> &str {
        &self.configured_address
    }

    fn create_parser_dialect(&self) -> Box<dyn sqlparser::dialect::Dialect> {
        Box::new(sqlparser::dialect::SQLiteDialect {})
    }

    async fn open_connection(&self) -> Result<Box<dyn Connection>> {
        Ok(Box::new(Session::open_file(self.path.clone(), self.resolved_address.clone(), self.pragmas.clone()).await?))
    }

    fn build_clock_query(&self, unix_time: Option<i64>) -> String {
        let time = unix_time.map_or("'now'".to_owned(), |unix_time| format!("{unix_time}, 'unixepoch'"));
        format!(
            "SELECT unixepoch({time}, 'subsec'), datetime({time}, 'subsec'), datetime({time}, '+2 hours', 'subsec')"
        )
    }

    fn build_columns_query(&self, table: &str) -> String {
        // SQLite has one writer at a time, so the row ids that it assigns increase in commit order.
        format!(
            "SELECT name, type, NOT (\"notnull\" OR pk), CASE WHEN pk AND upper(type) = 'INTEGER'
                    AND (SELECT max(pk) FROM pragma_table_xinfo({0})) = 1 THEN 'commit' END, NULL
             FROM pragma_table_xinfo({0}) ORDER BY cid",
            quote_text(table)
        )
    }

    fn build_indexes_query(&self, table: &str) -> String {
        format!(
            "SELECT i, p, u, c FROM (
                 SELECT '' i, 1 p, 1 u, name c, pk ordinal FROM pragma_table_xinfo({0}) WHERE pk
                 UNION ALL SELECT l.name, 0, l.\"unique\", k.name, k.seqno
                 FROM pragma_index_list({0}) l, pragma_index_info(l.name) k WHERE NOT l.partial AND l.origin <> 'pk')
             ORDER BY i, ordinal",
            quote_text(table)
        )
    }

    fn build_liveness_query(&self, _query_tag: &str) -> Option<String> {
        None
    }

    fn build_table_state_queries(&self, origin: &ColumnOrigin) -> Vec<String> {
        // `sqlite_sequence` exists only once a table is declared with AUTOINCREMENT.
        let table = quote_text(&origin.table);
        let counter = format!(
            "(SELECT coalesce((SELECT seq FROM sqlite_sequence WHERE name = {table}), 0) FROM sqlite_master
              WHERE name = {table} AND sql LIKE '%AUTOINCREMENT%')"
        );
        let build_query =
            |counter| format!("SELECT schema_version, NULL, NULL, {counter}, NULL FROM pragma_schema_version");
        [counter.as_str(), "NULL"].map(build_query).into()
    }

    async fn read_activity(&self, _connection: &mut dyn Connection) -> Result<Activity> {
        let reason = "SQLite does not expose open transactions to readers";
        Ok(Activity::Unobservable {
            reason: reason.into(),
            fix: "use the table's INTEGER PRIMARY KEY as `sliderColumn`".into(),
        })
    }

    fn format_literal(&self, value_type: SliderValueType, slider_value: SliderValue) -> String {
        if value_type.is_time() {
            quote_text(&format_time(slider_value))
        } else {
            format_standard_literal(value_type, slider_value)
        }
    }

    fn format_placeholder(&self, value_type: SliderValueType, slider_value: SliderValue, _is_quoted: bool) -> String {
        self.format_literal(value_type, slider_value)
    }

    fn build_span_condition(&self, value_type: SliderValueType, column: &str, span: Span) -> String {
        let format_bound = |slider_value| {
            if value_type.is_time() {
                format_sort_key(slider_value)
            } else {
                self.format_literal(value_type, slider_value)
            }
        };
        build_range_condition(
            &self.build_sort_expression(value_type, column),
            value_type.get_sql_bounds(span),
            format_bound,
        )
    }

    fn build_sort_expression(&self, value_type: SliderValueType, column: &str) -> String {
        if value_type.is_time() { format_call(SORT_KEY_FUNCTION, column, value_type) } else { column.to_owned() }
    }

    fn build_time_formats_aggregate(&self, value_type: SliderValueType, column: &str) -> Option<String> {
        value_type.is_time().then(|| format_call(TIME_FORMATS_FUNCTION, column, value_type))
    }

    fn build_lower_bound(&self, value_type: SliderValueType, column: &str, from: SliderValue) -> Option<String> {
        // The ranges can use an index. The first contains all numbers, and the second allows for any UTC offset.
        let ranges = format!("{column} < '1970-' OR {column} >= {}", self.format_literal(value_type, from - 2 * DAY));
        Some(format!(
            "({ranges}) AND {} >= {}",
            format_call(STRICT_SORT_KEY_FUNCTION, column, value_type),
            format_sort_key(from)
        ))
    }

    fn quote_origin(&self, origin: &ColumnOrigin) -> (String, String) {
        (quote_name(&origin.table, '"'), quote_name(&origin.column, '"'))
    }

    fn get_last_schedule_type(&self) -> SliderValueType {
        SliderValueType::Text
    }
}
