//! Validates a user's query, and prepares it for paging.

use sqlparser::dialect::Dialect;
use sqlparser::tokenizer::Token;

use super::items::{find_inequality, find_items};
use super::row_limit::RowLimit;
use super::slider_metadata::SliderMetadata;
use super::statement::{PagedQuery, Query};
use super::tokens::{SqlToken, find_closing_bracket, tokenize_sql};
use super::{placeholders, pushdown, validation, volatile};
use crate::diagnostics::{Error, Result};

impl Query {
    /// `placeholder_names` are the placeholders that have a value. Fails on any other placeholder, a bind parameter,
    /// multiple statements, or a statement that writes.
    pub fn parse(text: &str, dialect: &dyn Dialect, placeholder_names: &[&str]) -> Result<Self> {
        let query = Self::from_text(text, dialect, placeholder_names)?;
        validation::reject_bind_parameters(&query, dialect)?;
        Ok(query)
    }

    pub(super) fn from_text(text: &str, dialect: &dyn Dialect, placeholder_names: &[&str]) -> Result<Self> {
        let mut tokens = tokenize_statement(text, dialect)?;
        placeholders::mark_placeholders(text, &mut tokens, placeholder_names)?;
        let outer_select = tokens.iter().position(|token| token.depth == 0 && token.is_keyword("select"));
        let main_index = if tokens[0].is_keyword("with") { find_main_query(&tokens, outer_select) } else { 0 };
        let items = find_items(&tokens);
        let row_limit = RowLimit::from_tokens(&tokens, main_index);
        let mut query = Self {
            text: text.to_owned(),
            placeholder_names: placeholder_names.iter().map(|name| name.to_string()).collect(),
            limit: row_limit.row_count,
            volatile_function: volatile::find_volatile_function(&tokens),
            tokens,
            items,
            main_index,
            row_limit,
            is_inclusive: false,
            table: None,
            is_single_table: false,
        };
        let is_inclusive = |index| {
            find_inequality(&query.tokens, &query.items, index).is_some_and(|inequality| inequality.is_inclusive)
        };
        let has_inclusive_bound = query.get_placeholder_indexes().any(is_inclusive);
        query.is_inclusive = has_inclusive_bound;
        query.read_from_clause(outer_select.filter(|_| main_index > 0).unwrap_or(0));
        Ok(query)
    }

    /// `table` is part of the listener's stored identity, and `is_single_table` affects the identity of its rows.
    fn read_from_clause(&mut self, select_index: usize) {
        let main_tokens: Vec<&SqlToken> = self.tokens[select_index..].iter().filter(|token| token.depth == 0).collect();
        let is_from =
            |index: &usize| main_tokens[*index].is_keyword("from") && !main_tokens[index - 1].is_keyword("distinct");
        let Some(from_index) = (1..main_tokens.len()).find(is_from) else { return };
        let is_end = |token: &&&SqlToken| token.is_any_keyword(&["where", "group", "order", "limit", "fetch"]);
        let clause: Vec<&&SqlToken> = main_tokens[from_index + 1..].iter().take_while(|token| !is_end(token)).collect();
        let dot_count = clause.iter().skip(1).step_by(2).take_while(|token| token.token == Token::Period).count();
        self.table = clause.get(2 * dot_count).and_then(|token| token.get_word()).map(str::to_owned);
        self.is_single_table = self.main_index == 0
            && self.table.is_some()
            && !clause.iter().any(|token| token.token == Token::Comma)
            && !main_tokens
                .iter()
                .any(|token| token.is_any_keyword(&["join", "straight_join", "apply", "union", "group"]));
    }

    /// Fails unless each page of the query can be read with its own value for the placeholders.
    pub fn prepare_paging(&self, slider: &SliderMetadata, dialect: &dyn Dialect) -> Result<PagedQuery> {
        let analysis = pushdown::analyze_placeholders(self, Some(slider), dialect);
        match analysis.violations.first() {
            Some(violation) => {
                Err(validation::describe_violation(self, *violation, Some(slider), dialect).with_location("query"))
            }
            None => Ok(PagedQuery {
                query: self.clone(),
                unfilled_indexes: analysis.unfilled_indexes.into_iter().collect(),
            }),
        }
    }
}

/// The tokens of the one statement in `text`, without semicolons or brackets around it. There is at least one.
fn tokenize_statement(text: &str, dialect: &dyn Dialect) -> Result<Vec<SqlToken>> {
    let mut tokens = tokenize_sql(text, dialect)?;
    while tokens.pop_if(|last| last.token == Token::SemiColon).is_some() {}
    // T-SQL is often written as `;WITH`.
    tokens.drain(..tokens.iter().take_while(|token| token.token == Token::SemiColon).count());
    // Brackets around everything would hide its limit.
    while tokens.first().is_some_and(|first| first.token == Token::LParen)
        && find_closing_bracket(&tokens, 0) + 1 == tokens.len()
    {
        tokens.pop();
        tokens.remove(0);
        tokens.iter_mut().for_each(|token| token.depth -= 1);
    }
    if tokens.iter().any(|token| token.token == Token::SemiColon) {
        return Err(Error::new("contains more than one statement", "keep one SELECT"));
    }
    let Some(first) = tokens.first() else { return Err(Error::new("is empty", "write a SELECT")) };
    if first.is_any_keyword(&["insert", "update", "delete", "merge", "replace", "truncate", "drop", "alter", "create"])
    {
        return Err(Error::new("is a write statement, but rowcast only reads", "write a SELECT"));
    }
    Ok(tokens)
}

/// The query after a WITH clause starts with SELECT, or with a bracket right after that of the last CTE.
fn find_main_query(tokens: &[SqlToken], outer_select: Option<usize>) -> usize {
    let is_bracket_after_cte = |index: &usize| {
        tokens[*index].depth == 0
            && [&tokens[index - 1].token, &tokens[*index].token] == [&Token::RParen, &Token::LParen]
    };
    (1..outer_select.unwrap_or(tokens.len())).find(is_bracket_after_cte).or(outer_select).unwrap_or(0)
}
