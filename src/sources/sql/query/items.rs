//! Splits each clause of a query into its items. sqlparser has no reliable source ranges, so edits use these.

use std::ops::Range;

use sqlparser::tokenizer::Token;

use super::row_limit::{find_top_clause, is_limit_start};
use super::tokens::{SET_OPERATORS, SqlToken, find_closing_bracket};

const JOIN_TYPES: [&str; 7] = ["left", "right", "full", "inner", "outer", "cross", "natural"];
const JOIN_HINTS: [&str; 4] = ["loop", "hash", "merge", "remote"];

/// The kind of clause that an item belongs to.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Role {
    /// In a select list.
    Column,
    Table,
    /// An operand of AND or OR in WHERE, ON or HAVING.
    Condition,
    GroupKey,
    SortKey,
    /// A lock, hint or output clause, which does not change which rows there are.
    Hint,
}

/// One element of a clause, as a range of token indexes.
#[derive(Clone, Debug)]
pub struct Item {
    pub role: Role,
    pub range: Range<usize>,
    /// The index of its SELECT keyword.
    pub select_index: usize,
}

/// Every item at every depth, in order of their first tokens.
pub fn find_items(tokens: &[SqlToken]) -> Vec<Item> {
    let mut items = Vec::new();
    add_items(tokens, 0..tokens.len(), None, 0, &mut items);
    items.sort_by_key(|item| item.range.start);
    items
}

/// The innermost item that holds the token at `index`.
pub fn find_enclosing_item(items: &[Item], index: usize) -> Option<&Item> {
    items.iter().rfind(|item| item.range.contains(&index))
}

/// `range` is the whole query or the content of a bracket, and `role` is that of its first item.
fn add_items(
    tokens: &[SqlToken],
    range: Range<usize>,
    mut role: Option<Role>,
    mut select_index: usize,
    items: &mut Vec<Item>,
) {
    // Outside a query, FROM and ORDER BY belong to a function call.
    let mut is_query = role.is_some();
    let (mut start, mut index, mut is_in_between) = (range.start, range.start, false);
    let mut level_items = Vec::new();
    while index < range.end {
        let token = &tokens[index];
        if token.is_keyword("select") {
            is_query = true;
        }
        let is_between_and = token.is_keyword("and") && std::mem::take(&mut is_in_between);
        is_in_between |= token.is_keyword("between");
        let is_candidate = is_query && token.depth == tokens[range.start].depth && !is_between_and;
        match is_candidate.then(|| match_delimiter(tokens, index, role, index == range.start)).flatten() {
            Some((length, next_role)) => {
                level_items.extend(role.filter(|_| start < index).map(|role| Item {
                    role,
                    range: start..index,
                    select_index,
                }));
                if token.is_keyword("select") {
                    select_index = index;
                }
                (role, start, index) = (next_role, index + length, index + length.max(1));
            }
            None => index += 1,
        }
    }
    level_items.extend(role.filter(|_| start < range.end).map(|role| Item {
        role,
        range: start..range.end,
        select_index,
    }));

    let mut index = range.start;
    while let Some(open_index) = (index..range.end).find(|&open_index| tokens[open_index].token == Token::LParen) {
        let close_index = find_closing_bracket(tokens, open_index);
        let item = level_items.get(level_items.partition_point(|item| item.range.end <= open_index));
        let inner_role = item.filter(|item| item.range.start == open_index).and_then(|item| match item.role {
            Role::Table => Some(Role::Table),
            Role::Condition if item.range.end == close_index + 1 => Some(Role::Condition),
            _ => None,
        });
        add_items(
            tokens,
            open_index + 1..close_index,
            inner_role,
            item.map_or(select_index, |item| item.select_index),
            items,
        );
        index = close_index + 1;
    }
    items.append(&mut level_items);
}

/// The token count of the delimiter at `index`, and the role of the item that follows it.
fn match_delimiter(
    tokens: &[SqlToken],
    index: usize,
    role: Option<Role>,
    is_first: bool,
) -> Option<(usize, Option<Role>)> {
    let token = &tokens[index];
    let has_keyword_at = |offset: isize, keywords: &[&str]| {
        index
            .checked_add_signed(offset)
            .and_then(|other| tokens.get(other))
            .is_some_and(|other| other.is_any_keyword(keywords))
    };
    let is_before_bracket = tokens.get(index + 1).is_some_and(|next| next.token == Token::LParen);
    let is_join_word = |token: &&SqlToken| token.is_any_keyword(&JOIN_TYPES) || token.is_any_keyword(&JOIN_HINTS);
    let join_word_count = tokens[index..].iter().take_while(is_join_word).count();
    let is_join = has_keyword_at(join_word_count as isize, &["join", "apply", "straight_join"]);
    let word = token.get_word().filter(|word| token.is_keyword(word)).unwrap_or_default().to_lowercase();
    Some(match (word.as_str(), role) {
        ("select", _) => (1 + count_select_modifiers(tokens, index), Some(Role::Column)),
        // MySQL's index hints: USE INDEX FOR JOIN (...), FOR ORDER BY (...).
        _ if has_keyword_at(-1, &["for"]) => return None,
        (_, Some(Role::Condition)) if token.token == Token::Comma => (1, Some(Role::Table)),
        (_, Some(role)) if token.token == Token::Comma && role != Role::Hint => (1, Some(role)),
        _ if token.token == Token::SemiColon || is_limit_start(tokens, index) => (1, None),
        ("from", Some(Role::Column)) if !has_keyword_at(-1, &["distinct"]) => (1, Some(Role::Table)),
        ("loop" | "hash" | "merge" | "remote", _) if is_join && has_keyword_at(-1, &JOIN_TYPES) => {
            (0, Some(Role::Hint))
        }
        ("join" | "apply" | "straight_join", Some(Role::Table | Role::Condition | Role::Hint)) => {
            (1, Some(Role::Table))
        }
        (_, Some(Role::Table | Role::Condition)) if is_join && token.is_any_keyword(&JOIN_TYPES) => {
            (1, Some(Role::Table))
        }
        ("using", Some(Role::Table)) if is_before_bracket => {
            (find_closing_bracket(tokens, index + 1) + 1 - index, Some(Role::Table))
        }
        ("where" | "having", _)
        | ("on", Some(Role::Table | Role::Condition))
        | ("and" | "or", Some(Role::Condition)) => (1, Some(Role::Condition)),
        ("group", _) if has_keyword_at(1, &["by"]) => (2, Some(Role::GroupKey)),
        ("order", _) if has_keyword_at(1, &["by"]) => (2, Some(Role::SortKey)),
        ("window", _) if has_keyword_at(2, &["as"]) => (1, None),
        ("with", Some(Role::GroupKey)) if has_keyword_at(1, &["rollup", "cube"]) => (1, None),
        ("with" | "values" | "table", _) if is_first && !has_keyword_at(1, &["as"]) => (1, None),
        ("for", _) if has_keyword_at(1, &["update", "share", "no", "key", "json", "xml", "browse"]) => {
            (0, Some(Role::Hint))
        }
        ("lock", _) if has_keyword_at(1, &["in"]) => (0, Some(Role::Hint)),
        ("option", _) if is_before_bracket => (0, Some(Role::Hint)),
        _ if token.is_any_keyword(&SET_OPERATORS) => (1, None),
        _ => return None,
    })
}

/// The number of tokens between the SELECT at `select_index` and its first column.
fn count_select_modifiers(tokens: &[SqlToken], select_index: usize) -> usize {
    let is_modifier = |token: &SqlToken| {
        token.is_any_keyword(&["all", "distinct", "distinctrow", "high_priority", "straight_join", "sql_no_cache"])
            || token.is_any_keyword(&["sql_cache", "sql_small_result", "sql_big_result", "sql_buffer_result"])
    };
    let mut index = select_index + 1 + tokens[select_index + 1..].iter().take_while(|token| is_modifier(token)).count();
    if index + 1 < tokens.len() && tokens[index].is_keyword("on") {
        index = find_closing_bracket(tokens, index + 1) + 1;
    }
    find_top_clause(tokens, select_index).map_or(index, |top| top.end).min(tokens.len()) - select_index - 1
}

/// The operands of a condition such as `column > value`, `value <= column` or `column BETWEEN value AND upper`.
#[derive(Clone, Debug)]
pub struct Inequality {
    pub range: Range<usize>,
    pub column: Range<usize>,
    pub value: Range<usize>,
    pub upper_bound: Option<Range<usize>>,
    /// True when a column that equals the value satisfies it as a lower bound.
    pub is_inclusive: bool,
}

/// The inequality whose `value` holds the token at `index`.
pub fn find_inequality(tokens: &[SqlToken], items: &[Item], index: usize) -> Option<Inequality> {
    let range = find_enclosing_item(items, index).filter(|item| item.role == Role::Condition)?.range.clone();
    let mut outer_indexes = range.clone().filter(|&other| tokens[other].depth == tokens[range.start].depth);
    let operator = outer_indexes.find(|&other| tokens[other].is_inequality())?;
    let and_index = outer_indexes.find(|&other| tokens[other].is_keyword("and"));
    let (left, right) = (range.start..operator, operator + 1..and_index.unwrap_or(range.end));
    let is_inclusive = match tokens[operator].token {
        Token::GtEq | Token::Word(_) => right.contains(&index),
        Token::LtEq => left.contains(&index),
        _ => false,
    };
    let (column, value) = if index < operator { (right, left) } else { (left, right) };
    let upper_bound = and_index.map(|and_index| and_index + 1..range.end);
    (!column.is_empty()).then_some(Inequality { range, column, value, upper_bound, is_inclusive })
}
