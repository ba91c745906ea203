//! Selects a listener's source by its keys.

use std::sync::Arc;

use super::{file, sql, unomi};
use crate::config::Section;
use crate::contracts::{SourceConfig, SourceType, TransformChain};

const SOURCE_TYPES: &[SourceType] = &[file::SOURCE_TYPE, sql::SOURCE_TYPE, unomi::SOURCE_TYPE];

/// Parses the source type that the keys of `listener` select. Returns `None` after reporting a configuration error.
pub fn parse_source(listener: &Section, chain: &TransformChain) -> Option<Arc<dyn SourceConfig>> {
    let is_selected = |source_type: &&SourceType| source_type.keys.iter().any(|key| listener.has_key(key));
    match SOURCE_TYPES.iter().filter(is_selected).collect::<Vec<_>>()[..] {
        [source_type] => return (source_type.parse)(listener, chain),
        [] => listener.report_error(
            "this listener has no source",
            "add `inputPath` for files, or `connection` and `query` for SQL",
        ),
        [first, second, ..] => listener.report_error(
            format!("this listener has both {} and {}", first.description, second.description),
            "use two listeners",
        ),
    }
    listener.ignore_unknown_keys();
    None
}
