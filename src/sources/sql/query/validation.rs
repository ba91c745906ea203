//! Rejects queries whose meaning paging would change. Each error suggests a corrected query.

use std::ops::Range;

use sqlparser::dialect::Dialect;
use sqlparser::tokenizer::Token;

use super::items::{self, Role, find_enclosing_item, find_inequality};
use super::placeholders::find_bind_parameters;
use super::pushdown::analyze_placeholders;
use super::row_limit::{RowLimit, find_top_clause};
use super::slider_metadata::SliderMetadata;
use super::statement::{Edit, Query};
use super::tokens::{find_opening_bracket, format_tokens};
use super::violation::{Barrier, Cause, Violation};
use crate::diagnostics::{Error, Result};

/// The name that is suggested for a slider made of two columns.
const COMBINED_SLIDER: &str = "last_change";

impl Query {
    /// Fails if the query cannot be paged on any slider column.
    pub fn check_pageable(&self, dialect: &dyn Dialect) -> Result<()> {
        if self.row_limit.has_offset {
            let fix = format!("{}, and use `start` to exclude old rows", self.suggest_without_limit(dialect));
            return Err(Error::new("has an OFFSET, which would skip rows", fix));
        }
        if self.row_limit.is_percentage {
            return Err(Error::new(
                "has a PERCENT limit, which cannot be used as a page size",
                self.suggest_without_limit(dialect),
            ));
        }
        if let Some(variable) = self.find_row_variable() {
            return Err(Error::new(
                format!("assigns {variable} for each row, so its values would depend on the page"),
                "use a window function, such as ROW_NUMBER() OVER (ORDER BY id)",
            ));
        }
        self.reject_inner_limit(dialect)
    }

    /// Fails on any limit on the rows that a placeholder selects, for a listener that does not page.
    pub fn check_unlimited(&self, dialect: &dyn Dialect) -> Result<()> {
        if self.row_limit.is_limited || self.row_limit.has_offset {
            let fix = format!("{}, or add a `sliderColumn`", self.suggest_without_limit(dialect));
            return Err(Error::new("has a limit, and the rows beyond it would never be sent", fix));
        }
        self.reject_inner_limit(dialect)
    }

    fn reject_inner_limit(&self, dialect: &dyn Dialect) -> Result<()> {
        find_violation(self, None, dialect)
            .map_or(Ok(()), |violation| Err(describe_violation(self, violation, None, dialect)))
    }

    /// A MySQL user variable that a SELECT with a FROM clause assigns.
    fn find_row_variable(&self) -> Option<&str> {
        let has_table =
            |select_index| self.items.iter().any(|item| item.role == Role::Table && item.select_index == select_index);
        (1..self.tokens.len()).filter(|&index| self.tokens[index].token == Token::Assignment).find_map(|index| {
            let name = self.tokens[index - 1].get_word().filter(|name| name.starts_with('@'))?;
            has_table(find_enclosing_item(&self.items, index)?.select_index).then_some(name)
        })
    }

    fn suggest_without_limit(&self, dialect: &dyn Dialect) -> String {
        format_suggestion(self.apply_edits(&build_removals(&self.row_limit.ranges), dialect))
    }

    fn apply_edits(&self, edits: &[Edit], dialect: &dyn Dialect) -> Option<Self> {
        let names: Vec<&str> = self.placeholder_names.iter().map(String::as_str).chain([COMBINED_SLIDER]).collect();
        Self::from_text(&self.render_range(0..self.tokens.len(), edits), dialect, &names).ok()
    }

    fn format_range(&self, range: Range<usize>) -> String {
        format_tokens(&self.text, &self.tokens[range])
    }

    fn format_placeholder(&self, index: usize) -> String {
        self.format_range(index..index + 1).trim_matches(|character| character != '{' && character != '}').to_owned()
    }
}

fn build_removals(ranges: &[Range<usize>]) -> Vec<Edit> {
    ranges.iter().map(|range| (range.clone(), String::new())).collect()
}

fn format_suggestion(query: Option<Query>) -> String {
    match query {
        Some(query) => format!("write `{}`", query.format_range(0..query.tokens.len())),
        None => "remove the placeholder".to_owned(),
    }
}

/// Fails if `query` has a parameter such as `?` or `$1`, and suggests a placeholder or a literal instead.
pub fn reject_bind_parameters(query: &Query, dialect: &dyn Dialect) -> Result<()> {
    let parameters = find_bind_parameters(&query.tokens, dialect);
    let Some(first) = parameters.first() else { return Ok(()) };
    let build_edit = |range: &Range<usize>| {
        let is_bound = matches!(query.tokens[range.start - 1].token, Token::Gt | Token::GtEq);
        let name = query.placeholder_names.first().filter(|_| is_bound);
        (range.clone(), name.map_or("VALUE".to_owned(), |name| format!("{{{name}}}")))
    };
    let edits: Vec<Edit> = parameters.iter().map(build_edit).collect();
    let note = if edits.iter().any(|(_, text)| text == "VALUE") { ", with a literal for VALUE" } else { "" };
    Err(Error::new(
        format!("the bind parameter {} has no value, since it is not a placeholder", query.format_range(first.clone())),
        format_suggestion(query.apply_edits(&edits, dialect)) + note,
    ))
}

/// Returns the first violation. Without a `slider`, only a limit is a definite violation.
fn find_violation(query: &Query, slider: Option<&SliderMetadata>, dialect: &dyn Dialect) -> Option<Violation> {
    let is_definite =
        |violation: &Violation| slider.is_some() || matches!(violation.cause, Cause::Barrier(Barrier::Limit(_)));
    analyze_placeholders(query, slider, dialect).violations.into_iter().find(is_definite)
}

/// Returns the error for `violation`, whose fix contains a corrected query if one can be derived.
pub fn describe_violation(
    query: &Query,
    violation: Violation,
    slider: Option<&SliderMetadata>,
    dialect: &dyn Dialect,
) -> Error {
    let name = slider.map_or("", |slider| &slider.column.name);
    let inequality = find_inequality(&query.tokens, &query.items, violation.index);
    let column = inequality.map(|inequality| query.format_range(inequality.column)).unwrap_or_default();
    let describe_barrier =
        |operator| format!("filters rows before {operator}, so the result would differ from page to page");
    let cause = match violation.cause {
        Cause::Barrier(Barrier::Limit(_)) => {
            "filters rows before a limit in a subquery, which would skip rows".to_owned()
        }
        Cause::Barrier(Barrier::Aggregation) => describe_barrier(format!("an aggregate without GROUP BY {name}")),
        Cause::Barrier(Barrier::Window) => describe_barrier(format!("a window function without PARTITION BY {name}")),
        Cause::Barrier(Barrier::DistinctOn) => describe_barrier(format!("a DISTINCT ON without {name}")),
        Cause::Arithmetic => "is inside an expression, but only the position itself can bound the slider".to_owned(),
        Cause::Disjunction => {
            format!("is an operand of OR, whose other rows would not be sent once {name} has passed them")
        }
        Cause::OtherColumn => format!("is compared with {column}, which is not the source of the slider column {name}"),
        Cause::NotLowerBound => {
            format!("is not a lower bound on the slider column {name}, and its value changes with each page")
        }
        Cause::Unparsed => "is in a clause that rowcast cannot analyze".to_owned(),
    };
    let fix = match (violation.cause, suggest_combined_slider(query, violation, dialect)) {
        (_, combined_query @ Some(_)) => {
            format!("set `sliderColumn = {COMBINED_SLIDER}` and {}", format_suggestion(combined_query))
        }
        (cause, None) => {
            let note = match cause {
                _ if slider.is_none() => "",
                Cause::Arithmetic => ", and set `lookback` to allow for late rows",
                _ => "; rowcast applies the position to the result",
            };
            format_suggestion(correct_violations(query, violation, slider, dialect)) + note
        }
    };
    Error::new(format!("the placeholder {} {cause}", query.format_placeholder(violation.index)), fix)
}

/// Each correction removes a placeholder, a computation or a limit, so the loop ends.
fn correct_violations(
    query: &Query,
    first: Violation,
    slider: Option<&SliderMetadata>,
    dialect: &dyn Dialect,
) -> Option<Query> {
    // A correction may remove a result column.
    let mut slider = slider.cloned();
    if let Some(slider) = &mut slider {
        (slider.column.index, slider.column.following_count) = (None, None);
    }
    let (mut query, mut next_violation) = (query.clone(), Some(first));
    while let Some(violation) = next_violation {
        let corrected_query = query.apply_edits(&build_correction(&query, violation)?, dialect)?;
        query = Some(corrected_query).filter(|corrected_query| corrected_query.text != query.text)?;
        next_violation = find_violation(&query, slider.as_ref(), dialect);
    }
    Some(query)
}

fn build_correction(query: &Query, Violation { index, cause }: Violation) -> Option<Vec<Edit>> {
    let (tokens, item) = (&query.tokens, find_enclosing_item(&query.items, index));
    Some(match (cause, item) {
        (Cause::Barrier(Barrier::Limit(select_index)), _) => {
            let mut levels = std::iter::successors(Some(select_index), |&start| find_opening_bracket(tokens, start));
            let top = find_top_clause(tokens, select_index);
            let limit = levels.find_map(|start| {
                Some(RowLimit::from_tokens(tokens, start))
                    .filter(|limit| limit.is_limited || limit.has_offset || top.is_some())
            })?;
            build_removals(&if limit.is_limited || limit.has_offset { limit.ranges } else { vec![top?] })
        }
        (Cause::Arithmetic, _) => {
            vec![(find_inequality(tokens, &query.items, index)?.value, query.format_placeholder(index))]
        }
        (_, Some(item)) if item.role == Role::Condition => vec![remove_condition(query, item.range.clone())],
        (_, Some(item)) if item.role != Role::Table => {
            let Range { start, end } = item.range;
            let has_next = tokens.get(end).is_some_and(|next| next.token == Token::Comma);
            let start =
                if has_next { start } else { (tokens[start - 1].token == Token::Comma).then_some(start - 1)? };
            vec![(start..end + usize::from(has_next), String::new())]
        }
        _ => return None,
    })
}

/// Makes the condition at `range` true, which removes it together with any OR that it is an operand of.
fn remove_condition(query: &Query, range: Range<usize>) -> Edit {
    let (previous, next) = (&query.tokens[range.start - 1], query.tokens.get(range.end));
    match next {
        Some(next) if next.is_keyword("and") => (range.start..range.end + 1, String::new()),
        _ if previous.is_keyword("and") => (range.start - 1..range.end, String::new()),
        _ if let [first, .., last] = &find_operands(query, &range)[..] => {
            remove_condition(query, first.start..last.end)
        }
        _ if previous.token == Token::LParen => remove_condition(query, range.start - 1..range.end + 1),
        _ if previous.is_keyword("on") => (range, "1 = 1".into()),
        _ => (range.start - 1..range.end, String::new()),
    }
}

/// The conditions that AND and OR join to the one at `range`, itself included.
fn find_operands(query: &Query, range: &Range<usize>) -> Vec<Range<usize>> {
    let is_sibling = |item: &&items::Item| {
        item.role == Role::Condition && query.tokens[item.range.start].depth == query.tokens[range.start].depth
    };
    let conditions: Vec<Range<usize>> = query.items.iter().filter(is_sibling).map(|item| item.range.clone()).collect();
    let mut chains = conditions
        .chunk_by(|left, right| left.end + 1 == right.start && query.tokens[left.end].is_any_keyword(&["and", "or"]));
    chains.find(|chain| chain.contains(range)).unwrap_or_default().to_vec()
}

/// For `a > {x} OR b > {x}` in an ungrouped main query: that query with the later of the two as a new column.
fn suggest_combined_slider(
    query: &Query,
    Violation { index, cause }: Violation,
    dialect: &dyn Dialect,
) -> Option<Query> {
    let (tokens, item) = (&query.tokens, find_enclosing_item(&query.items, index)?);
    let is_plain = !tokens.iter().any(|token| token.depth == 0 && token.is_any_keyword(&["group", "union"]));
    let [left, right] = &find_operands(query, &item.range)[..] else { return None };
    let [left_index, right_index] = query.get_placeholder_indexes().collect::<Vec<_>>()[..] else { return None };
    if !(matches!(cause, Cause::Disjunction | Cause::OtherColumn) && is_plain && item.select_index == query.main_index)
        || !(tokens[left.end].is_keyword("or") && left.contains(&left_index) && right.contains(&right_index))
    {
        return None;
    }
    let [left, right] = [left_index, right_index].map(|index| find_inequality(tokens, &query.items, index));
    let (left, right) = (left?, right?);
    let [first, second] = [left.column, right.column].map(|column| query.format_range(column));
    let last_column =
        query.items.iter().rfind(|other| other.role == Role::Column && other.select_index == item.select_index)?;
    let last_token = last_column.range.end - 1..last_column.range.end;
    let column = format!(
        "{}, CASE WHEN {second} > {first} OR {first} IS NULL THEN {second} ELSE {first} END AS {COMBINED_SLIDER}",
        query.format_range(last_token.clone())
    );
    let placeholder = format!("{{{COMBINED_SLIDER}}}");
    query.apply_edits(&[(last_token, column), (left.value, placeholder.clone()), (right.value, placeholder)], dialect)
}
