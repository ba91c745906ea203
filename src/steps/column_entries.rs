//! Parses the blocks in which a step names its output columns.

use crate::config::Setting;

/// Parses a block whose keys are column names. Reports a configuration error if the block is empty.
pub fn parse_column_entries<T>(
    setting: &Setting,
    example: &str,
    parse: impl Fn(&Setting) -> Option<T>,
) -> Option<Vec<(String, T)>> {
    let entries = setting.get_entries()?;
    if entries.is_empty() {
        setting.report_error("names no column", format!("write it as `{example}`"));
    }
    let parse_entry = |(name, value): (&str, Setting)| Some((name.to_owned(), parse(&value.require_value(example))?));
    Some(entries.into_iter().filter_map(parse_entry).collect())
}
