//! The ORDER BY, LIMIT, OFFSET, FETCH and TOP clauses of one query level.

use std::ops::Range;

use sqlparser::tokenizer::Token;

use super::tokens::{SET_OPERATORS, SqlToken, find_closing_bracket};

/// The order and limit of one query level, and the token ranges that paging removes.
#[derive(Clone, Debug, Default)]
pub struct RowLimit {
    /// The token ranges of the clauses. An ORDER BY that decides which rows DISTINCT ON keeps is not among them.
    pub ranges: Vec<Range<usize>>,
    /// The index of T-SQL's OPTION clause, or else of the end of the level.
    pub end: usize,
    pub is_limited: bool,
    /// The limit, if it is a number of rows and a literal.
    pub row_count: Option<usize>,
    pub has_offset: bool,
    /// True for a percentage other than 100.
    pub is_percentage: bool,
}

impl RowLimit {
    /// Parses the level that begins at `start`, the index of the first token after any WITH clause.
    pub fn from_tokens(tokens: &[SqlToken], start: usize) -> Self {
        let depth = tokens[start].depth;
        let is_end = |token: &SqlToken| token.depth < depth || (token.depth == depth && token.is_keyword("option"));
        let end = (start..tokens.len()).find(|&index| is_end(&tokens[index])).unwrap_or(tokens.len());
        let outer_indexes = || (start..end).filter(|&index| tokens[index].depth == depth);
        let is_pair = |index: usize, first, second| {
            tokens[index].is_keyword(first) && tokens.get(index + 1).is_some_and(|next| next.is_keyword(second))
        };
        // Before UNION, TOP and DISTINCT ON belong to the first operand.
        let is_single_select = !outer_indexes().any(|index| tokens[index].is_any_keyword(&SET_OPERATORS));
        let is_order_required = is_single_select && start + 1 < end && is_pair(start + 1, "distinct", "on");
        let mut limit = Self { end, ..Self::default() };
        if let Some(top) = find_top_clause(tokens, start).filter(|_| is_single_select) {
            limit.read_quantity(&tokens[top.start + 1..top.end]);
            limit.ranges.push(top);
        }
        let clause_starts: Vec<usize> = outer_indexes().filter(|&index| is_limit_start(tokens, index)).collect();
        for (position, &index) in clause_starts.iter().enumerate() {
            let clause = &tokens[index + 1..clause_starts.get(position + 1).map_or(end, |next| *next)];
            let comma = clause.iter().position(|token| token.token == Token::Comma && token.depth == depth);
            if tokens[index].is_keyword("offset") || comma.is_some() {
                limit.has_offset |= get_literal_count(&clause[..comma.unwrap_or(clause.len())]) != Some(0);
            }
            if !tokens[index].is_keyword("offset") {
                limit.read_quantity(&clause[comma.map_or(0, |comma| comma + 1)..]);
            }
        }
        // FOR ORDER BY is part of an index hint.
        let is_order =
            |index: usize| index > 0 && is_pair(index, "order", "by") && !tokens[index - 1].is_keyword("for");
        let order_start = outer_indexes().find(|&index| is_order(index) && !is_order_required);
        limit.ranges.extend(order_start.or(clause_starts.first().copied()).map(|index| index..end));
        limit
    }

    fn read_quantity(&mut self, clause: &[SqlToken]) {
        let count = get_literal_count(clause);
        let is_unlimited = |token: &SqlToken| token.is_any_keyword(&["all", "null"]) || token.token == Token::Minus;
        if clause.iter().any(|token| token.is_keyword("percent")) {
            self.is_percentage = count != Some(100);
            self.is_limited = self.is_percentage;
        } else if !clause.first().is_some_and(is_unlimited) {
            (self.is_limited, self.row_count) = (true, count);
        }
    }
}

/// The number in a clause that holds no other operand or operator.
fn get_literal_count(clause: &[SqlToken]) -> Option<usize> {
    let mut operands =
        clause.iter().filter(|token| !matches!(token.token, Token::Word(_) | Token::LParen | Token::RParen));
    operands.next()?.get_number().filter(|_| operands.next().is_none())
}

/// LIMIT, OFFSET and FETCH are also valid column names in some dialects.
pub fn is_limit_start(tokens: &[SqlToken], index: usize) -> bool {
    let (token, Some(next)) = (&tokens[index], tokens.get(index + 1)) else { return false };
    let is_count = matches!(next.token, Token::Number(..) | Token::LParen);
    (token.is_keyword("limit") && (is_count || next.token == Token::Minus || next.is_any_keyword(&["all", "null"])))
        || (token.is_keyword("offset") && is_count)
        || (token.is_keyword("fetch") && next.is_any_keyword(&["first", "next"]))
}

/// The token range of `TOP count [PERCENT] [WITH TIES]` in the SELECT at `select_index`.
pub fn find_top_clause(tokens: &[SqlToken], select_index: usize) -> Option<Range<usize>> {
    let has_keyword_at =
        |index: usize, keywords: &[&str]| tokens.get(index).is_some_and(|token| token.is_any_keyword(keywords));
    let start = select_index + 1 + usize::from(has_keyword_at(select_index + 1, &["all", "distinct"]));
    if !has_keyword_at(select_index, &["select"]) || !has_keyword_at(start, &["top"]) {
        return None;
    }
    let mut end = 1 + match tokens.get(start + 1)?.token {
        Token::LParen => find_closing_bracket(tokens, start + 1),
        _ => start + 1,
    };
    end += usize::from(has_keyword_at(end, &["percent"]));
    end += if has_keyword_at(end, &["with"]) && has_keyword_at(end + 1, &["ties"]) { 2 } else { 0 };
    Some(start..end.min(tokens.len()))
}
