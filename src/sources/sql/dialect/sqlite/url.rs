//! The parameters of a SQLite URL: those of SQLite's own URIs, and the pragmas and options of sqlite-jdbc.

use crate::clients::database::Parameters;
use crate::diagnostics::Result;

/// These affect only writers, caches, or the JDBC driver's conversion to Java types.
const IGNORED_PARAMETERS: &str = "
    application_id auto_vacuum cache cache_size count_changes date_class date_precision date_string_format
    default_cache_size defer_foreign_keys empty_result_callbacks enable_load_extension encoding foreign_keys fullsync
    incremental_vacuum jdbc.explicit_readonly jdbc.get_generated_keys journal_mode journal_size_limit legacy_alter_table
    legacy_file_format locking_mode max_page_count mmap_size modeof open_mode page_size psow query_only
    read_uncommitted recursive_triggers secure_delete shared_cache synchronous temp_store transaction_mode user_version
    wal_autocheckpoint";

/// Returns the `PRAGMA` statements that apply the parameters in `query`.
pub fn parse_pragmas(query: &str) -> Result<String> {
    let mut parameters = Parameters::parse(query);
    parameters.restrict_values(&["mode"], &["ro", "rw", "rwc"], "specify a database file")?;
    for name in ["immutable", "nolock"] {
        let fix = "remove it; without locks a reader can miss rows that are being written";
        parameters.restrict_values(&[name], &["0", "false", "no", "off"], fix)?;
    }
    let busy_timeout = parameters.take_parsed(&["busy_timeout"], "milliseconds", |text| text.parse::<u32>().ok())?;
    let case_sensitive_like = parameters.take_flag(&["case_sensitive_like"])?.map(u32::from);
    parameters.reject_remaining(IGNORED_PARAMETERS)?;
    let pragmas = [("busy_timeout", busy_timeout), ("case_sensitive_like", case_sensitive_like)];
    Ok(pragmas.into_iter().filter_map(|(name, value)| Some(format!("PRAGMA {name} = {};", value?))).collect())
}
