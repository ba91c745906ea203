//! Parses a listener's `steps`. `ACTIONS` is the only list of them.

use std::sync::Arc;

use super::compute::RowTransform;
use super::lookup::Lookup;
use super::split::Split;
use crate::config::{Section, Setting};
use crate::contracts::{FileCondition, Step, StepAction};
use crate::mapping::Expression;

const EXAMPLE: &str = "{ filter = \"amount > 0\" }";

/// Returns `None` after reporting an invalid setting.
type StepParser = fn(&Setting) -> Option<Arc<dyn StepAction>>;

/// The key of each step, and the parser of its value.
const ACTIONS: &[(&str, StepParser)] = &[
    ("compute", |setting| Some(Arc::new(RowTransform::parse_compute(setting)?))),
    ("filter", |setting| Some(Arc::new(RowTransform::parse_filter(setting)?))),
    ("rename", |setting| Some(Arc::new(RowTransform::parse_rename(setting)?))),
    ("split-csv", |setting| Some(Arc::new(Split::parse(&setting.get_optional_section()?)?))),
    ("lookup", |setting| Some(Arc::new(Lookup::parse(&setting.get_optional_section()?)?))),
];

/// Returns the steps of `listener` in execution order. Invalid steps are reported and omitted.
pub fn parse_steps(listener: &Section) -> Vec<Step> {
    let mut steps: Vec<Step> = Vec::new();
    for item in listener.get("steps").get_list().unwrap_or_default() {
        let split_count = steps.iter().filter(|step| step.action.is_split()).count();
        steps.extend(item.get_optional_section().and_then(|section| parse_step(&section, split_count)));
    }
    steps
}

fn parse_step(section: &Section, preceding_split_count: usize) -> Option<Step> {
    let condition = section.get("when");
    let condition = Expression::parse_condition(&condition).inspect(|expression| {
        if expression.iter_column_accesses().next().is_some() {
            let fix = "use only fileName(), as in \"fileName().contains('_V2')\"; to select rows, use a `filter`";
            condition.report_error("cannot use a column", fix);
        } else if let Err(cause) = expression.matches_file("sample.csv") {
            condition
                .report_error(format!("fails for a file named sample.csv: {cause}"), "return a boolean for any name");
        }
    });
    let action_settings = ACTIONS
        .iter()
        .map(|(key, parse)| (section.get(key), parse))
        .filter(|(action_setting, _)| action_setting.is_set());
    let mut actions: Vec<_> = action_settings.map(|(setting, parse)| parse(&setting)).collect();
    match actions.len() {
        0 => {
            let keys: Vec<&str> = ACTIONS.iter().map(|(key, _)| *key).collect();
            section.report_error("is not a step", format!("use one of {}: {EXAMPLE}", keys.join(", ")));
        }
        1 => {}
        _ => section.report_error("contains several steps", "write each step in its own braces, in execution order"),
    }
    Some(Step::new(actions.pop()??, condition.map(|condition| Box::new(condition) as _), preceding_split_count))
}
