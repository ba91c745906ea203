//! Rewrites and classifies a query that has `{lastSchedule}` and no slider column.

use sqlparser::tokenizer::Token;

use super::barriers::AGGREGATE_FUNCTIONS;
use super::items::{Role, find_enclosing_item, find_inequality};
use super::statement::{Edit, Query};
use super::tokens::{find_closing_bracket, find_opening_bracket};

/// A condition equivalent to `column > {lastSchedule}` or `column >= {lastSchedule}`.
pub struct LowerBound {
    pub column: String,
    pub is_inclusive: bool,
    /// True if the column is compared with an expression around the placeholder.
    pub is_computed: bool,
}

impl Query {
    /// Like `fill_placeholders`, but replaces each lower bound for which `build_condition` returns a condition.
    pub fn replace_lower_bounds(
        &self,
        get_value: &dyn Fn(bool) -> String,
        build_condition: &dyn Fn(LowerBound) -> Option<String>,
    ) -> String {
        let replace_bound = |index: usize| -> Option<Edit> {
            let inequality = find_inequality(&self.tokens, &self.items, index)?;
            let (column, value) = (&inequality.column, &inequality.value);
            let is_lower_bound = match value.start > column.start {
                true => !matches!(self.tokens[column.end].token, Token::Lt | Token::LtEq),
                false => matches!(self.tokens[value.end].token, Token::Lt | Token::LtEq),
            };
            let is_negated = self.tokens[inequality.range.clone()].iter().any(|token| token.is_keyword("not"));
            if !is_lower_bound || is_negated || !value.contains(&index) {
                return None;
            }
            let column = self.render_range(column.clone(), &[]);
            let is_computed = value.len() > 1;
            let bound = LowerBound { column: column.clone(), is_inclusive: inequality.is_inclusive, is_computed };
            let condition = build_condition(bound)?;
            Some(match inequality.upper_bound {
                Some(upper_bound) => {
                    (inequality.range.start..upper_bound.start, format!(" {condition} AND {column} <= "))
                }
                None => (inequality.range, format!(" {condition} ")),
            })
        };
        let build_edit = |index| {
            replace_bound(index)
                .unwrap_or_else(|| (index..index + 1, format!(" {} ", get_value(self.is_quoted(index)))))
        };
        self.render_range(0..self.tokens.len(), &self.get_placeholder_indexes().map(build_edit).collect::<Vec<_>>())
    }

    /// True if the placeholder decides the values of result rows, as in a sum, and not only which rows there are.
    pub fn has_bound_dependent_values(&self) -> bool {
        let tokens = &self.tokens;
        let is_aggregation = |index: &usize| {
            let is_call = tokens.get(index + 1).is_some_and(|next| next.token == Token::LParen);
            let name = tokens[*index].get_word().filter(|_| is_call).unwrap_or_default().to_lowercase();
            name.ends_with("_agg")
                || name == "count_big"
                || AGGREGATE_FUNCTIONS.split_whitespace().any(|aggregate| aggregate == name)
                || tokens[*index].is_keyword("over")
        };
        let reads_bounded_rows = |index: usize| {
            let find_parent = |index: &usize| find_opening_bracket(tokens, *index);
            let mut brackets = std::iter::successors(find_parent(&index), find_parent);
            let Some(open_index) =
                brackets.find(|open_index| tokens[open_index + 1].is_any_keyword(&["select", "with"]))
            else {
                return true;
            };
            // A CTE can read any earlier one.
            let start = if open_index < self.main_index { 0 } else { open_index };
            self.get_placeholder_indexes()
                .any(|index| (start..find_closing_bracket(tokens, open_index)).contains(&index))
        };
        let is_selected = |index| find_enclosing_item(&self.items, index).is_some_and(|item| item.role == Role::Column);
        self.get_placeholder_indexes().any(is_selected)
            || (0..tokens.len()).filter(is_aggregation).any(reads_bounded_rows)
    }
}
