//! Selects a target by its `type`. `TARGET_TYPES` is the only list of targets.

use std::sync::Arc;

use crate::config::{Section, Setting};
use crate::contracts::TargetConfig;

/// Reports errors on the settings, and returns a target regardless.
type TargetParser = fn(&Section) -> Arc<dyn TargetConfig>;

/// Each value of `type`, and the parser of its block.
const TARGET_TYPES: &[(&str, TargetParser)] = &[
    ("events", super::http::parse_events),
    ("http", super::http::parse),
    ("file", super::file::parse),
    ("orion", super::orion::parse),
    ("unomi", super::unomi::parse),
];

/// Returns a target even if its settings are invalid, so that the listener's mapping is still validated.
pub fn parse_target(setting: &Setting) -> Arc<dyn TargetConfig> {
    let Some(section) = setting.get_optional_section() else { return super::http::create_placeholder() };
    let type_setting = section.get("type");
    match type_setting.parse_choice(TARGET_TYPES) {
        Some(parse) => parse(&section),
        None if type_setting.is_set() => {
            section.ignore_unknown_keys();
            super::http::create_placeholder()
        }
        None => super::http::parse_events(&section),
    }
}
