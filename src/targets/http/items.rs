//! `response.items`: the outcome of each row, from a list in a 2xx response. A row is delivered only if the whole list
//! can be evaluated and every failure in it can be attributed to a row.

use cel::common::types::CelList;
use cel::common::value::Val;

use super::expression::{
    EvaluationError, Expression, ITEM_VARIABLES, ItemVariables, RESPONSE_VARIABLES, ResponseVariables, convert_to_json,
};
use crate::clients::http::{BufferedResponse, MAX_EXCERPT_CHARS};
use crate::config::Setting;
use crate::contracts::ItemOutcome;
use crate::diagnostics::{secret, text};

/// The compiled expressions of `response.items`.
pub struct ItemRules {
    list: Expression,
    failure_condition: Option<Expression>,
    retry_condition: Option<Expression>,
    index: Option<Expression>,
}

fn format_error(key: &str, error: &EvaluationError) -> String {
    format!("`response.items.{key}` cannot be evaluated ({})", error.message)
}

impl ItemRules {
    /// Returns `None` if `setting` is unset, or after reporting a missing or invalid `list`.
    pub fn parse(setting: &Setting) -> Option<Self> {
        let block = setting.get_optional_section()?;
        let list = Expression::parse(&block.get("list").require_value("list = \"body.items\""), RESPONSE_VARIABLES);
        let [failure_condition, retry_condition, index] =
            ["failed", "retry", "index"].map(|key| Expression::parse(&block.get(key), ITEM_VARIABLES));
        Some(Self { list: list?, failure_condition, retry_condition, index })
    }

    /// True if `retry` is set, so that rows may be retried individually.
    pub fn can_retry(&self) -> bool {
        self.retry_condition.is_some()
    }

    /// Returns `list` and each optional expression that is set.
    pub fn iter_expressions(&self) -> impl Iterator<Item = &Expression> {
        [&self.failure_condition, &self.retry_condition, &self.index].into_iter().flatten().chain([&self.list])
    }

    /// Returns `None` for an empty list, and the cause when the outcomes are not known.
    pub fn classify_rows(
        &self,
        response: &BufferedResponse,
        variables: &ResponseVariables,
        row_count: usize,
    ) -> Result<Option<Vec<ItemOutcome>>, String> {
        let classify_list = |list: &dyn Val| {
            let items: Vec<&dyn Val> = list.downcast_ref::<CelList>()?.inner().iter().map(AsRef::as_ref).collect();
            Some(self.classify_items(&items, response, variables, row_count))
        };
        self.list.evaluate_value(variables, "list", classify_list).map_err(|error| format_error("list", &error))?
    }

    fn classify_items(
        &self,
        items: &[&dyn Val],
        response: &BufferedResponse,
        variables: &ResponseVariables,
        row_count: usize,
    ) -> Result<Option<Vec<ItemOutcome>>, String> {
        // A list of failures needs no index where it is empty, or where the request had one row.
        let is_unambiguous = self.failure_condition.is_none() && (items.is_empty() || row_count == 1);
        if self.index.is_none() && items.len() != row_count && !is_unambiguous {
            let items = text::format_count(items.len() as u64, "item");
            let rows = text::format_count(row_count as u64, "row");
            return Err(format!("`response.items.list` has {items} for {rows}, and `response.items.index` is not set"));
        }
        let mut outcomes = vec![ItemOutcome::Delivered; row_count];
        for (item_index, &item) in items.iter().enumerate() {
            let variables = ItemVariables { response: variables, item };
            let evaluate_condition = |key, expression: &Option<Expression>, default| match expression {
                Some(expression) => {
                    expression.evaluate_condition(&variables).map_err(|error| format_error(key, &error))
                }
                None => Ok(default),
            };
            if !evaluate_condition("failed", &self.failure_condition, true)? {
                continue;
            }
            let row_index = match &self.index {
                Some(expression) => evaluate_index(expression, &variables, row_count)?,
                None => item_index.min(row_count - 1),
            };
            let excerpt = secret::redact_secrets(format!("{} {}", response.status, convert_to_json(item)));
            let excerpt = text::truncate_text(&excerpt, MAX_EXCERPT_CHARS).into_owned();
            // A row with several failures is retried only if all of them are temporary.
            outcomes[row_index] =
                match (evaluate_condition("retry", &self.retry_condition, false)?, &outcomes[row_index]) {
                    (_, ItemOutcome::Rejected(_)) => continue,
                    (true, _) => ItemOutcome::Retry { response: excerpt, retry_after: response.get_retry_after() },
                    (false, _) => ItemOutcome::Rejected(excerpt),
                };
        }
        Ok((!items.is_empty()).then_some(outcomes))
    }
}

fn evaluate_index(expression: &Expression, variables: &ItemVariables, row_count: usize) -> Result<usize, String> {
    let index = expression.evaluate_value(variables, "int", |value| convert_to_json(value).as_f64());
    let index = index.map_err(|error| format_error("index", &error))?;
    if index.fract() != 0.0 || !(0.0..row_count as f64).contains(&index) {
        return Err(format!("`response.items.index` is {index}, expected an integer from 0 to {}", row_count - 1));
    }
    Ok(index as usize)
}
