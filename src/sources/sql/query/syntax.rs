//! Builds the syntax tree of a query. sqlparser lacks some valid syntax, so each item is parsed alone first, and one
//! that fails is replaced by a call of an unknown function. Nothing can be proved about that call, or about a
//! placeholder that was in it, so the analysis stays sound.

use std::iter::Peekable;
use std::ops::Range;

use sqlparser::ast;
use sqlparser::dialect::Dialect;
use sqlparser::parser::Parser;
use sqlparser::tokenizer::{Location, Span, Token, TokenWithSpan};

use super::items::{Item, Role};
use super::statement::Query;

/// The tree of the query as it is paged: without its outer order and limit.
pub fn parse_tree(query: &Query, dialect: &dyn Dialect) -> Option<Box<ast::Query>> {
    let parse_from = |start: usize| {
        let items = query.items.iter().filter(|item| item.range.start >= start).peekable();
        let tokens = Converter { query, dialect, items }.convert_range(start..query.tokens.len());
        let mut parser = Parser::new(dialect).with_tokens_with_locations(tokens);
        parser.parse_query().ok().filter(|_| parser.peek_token_ref().token == Token::EOF)
    };
    // Without the WITH clause, each of its tables counts as a stored one.
    parse_from(0).or_else(|| parse_from(query.main_index))
}

struct Converter<'a, I: Iterator<Item = &'a Item>> {
    query: &'a Query,
    dialect: &'a dyn Dialect,
    items: Peekable<I>,
}

impl<'a, I: Iterator<Item = &'a Item>> Converter<'a, I> {
    fn convert_range(&mut self, range: Range<usize>) -> Vec<TokenWithSpan> {
        let (mut converted_tokens, mut index) = (Vec::new(), range.start);
        while index < range.end {
            let is_omitted = self.query.row_limit.ranges.iter().any(|clause| clause.contains(&index));
            let (tokens, end) = match self.items.next_if(|item| item.range.start == index) {
                Some(item) => {
                    let tokens = self.convert_range(item.range.clone());
                    (self.convert_item(item.role, tokens), item.range.end)
                }
                None if self.is_comma_join(index) => {
                    (vec![TokenWithSpan::wrap(Token::make_keyword("JOIN"))], index + 1)
                }
                None => (vec![self.convert_token(index)], index + 1),
            };
            converted_tokens.extend(tokens.into_iter().filter(|_| !is_omitted));
            index = end;
        }
        converted_tokens
    }

    /// True for the comma in MySQL's `FROM (a, b)`.
    fn is_comma_join(&mut self, index: usize) -> bool {
        let tokens = &self.query.tokens;
        let is_nested_table = |item: &&Item| {
            item.role == Role::Table
                && item.range.start == index + 1
                && tokens[index].depth > tokens[item.select_index].depth
        };
        tokens[index].token == Token::Comma && self.items.peek().is_some_and(is_nested_table)
    }

    fn convert_token(&self, index: usize) -> TokenWithSpan {
        let token = &self.query.tokens[index];
        let location = Location::new(index as u64 + 1, 1);
        let token = token.placeholder.map_or_else(|| token.token.clone(), |_| Token::SingleQuotedString(String::new()));
        TokenWithSpan::new(token, Span::new(location, location))
    }

    fn convert_item(&self, role: Role, tokens: Vec<TokenWithSpan>) -> Vec<TokenWithSpan> {
        let alias = match &tokens[..] {
            [.., keyword, _] if is_keyword(keyword, "as") => &tokens[tokens.len() - 2..],
            _ => &[],
        };
        match role {
            Role::Hint => Vec::new(),
            // The brackets prevent an operator to which sqlparser assigns too low a precedence from consuming the
            // next item.
            Role::Condition if self.is_valid(role, &tokens) => add_brackets(tokens),
            _ if self.is_valid(role, &tokens) => tokens,
            Role::GroupKey
                if let [key @ .., order] = &tokens[..]
                    && ["asc", "desc"].iter().any(|word| is_keyword(order, word)) =>
            {
                self.convert_item(role, key.to_vec())
            }
            Role::Table => (1..tokens.len())
                .rev()
                .map(|length| [&tokens[..length], alias].concat())
                .find(|prefix| self.is_valid(role, prefix))
                .unwrap_or_else(|| build_unknown_call(&tokens)),
            Role::Column if tokens.iter().any(|token| is_keyword(token, "over")) => {
                let window =
                    [vec![TokenWithSpan::wrap(Token::make_keyword("OVER"))], add_brackets(Vec::new())].concat();
                [&build_unknown_call(&tokens)[..], &window, alias].concat()
            }
            Role::Column => [&build_unknown_call(&tokens)[..], alias].concat(),
            Role::Condition | Role::GroupKey | Role::SortKey => build_unknown_call(&tokens),
        }
    }

    fn is_valid(&self, role: Role, tokens: &[TokenWithSpan]) -> bool {
        let mut parser = Parser::new(self.dialect).with_tokens_with_locations(tokens.to_vec());
        let is_parsed = match role {
            Role::Column => parser.parse_select_item().is_ok(),
            Role::Table => parser.parse_table_factor().is_ok(),
            Role::SortKey => parser.parse_order_by_expr().is_ok(),
            Role::Condition | Role::GroupKey | Role::Hint => parser.parse_expr().is_ok(),
        };
        is_parsed && parser.peek_token_ref().token == Token::EOF
    }
}

fn is_keyword(token: &TokenWithSpan, keyword: &str) -> bool {
    matches!(&token.token, Token::Word(word) if word.quote_style.is_none() && word.value.eq_ignore_ascii_case(keyword))
}

fn add_brackets(tokens: Vec<TokenWithSpan>) -> Vec<TokenWithSpan> {
    [vec![TokenWithSpan::wrap(Token::LParen)], tokens, vec![TokenWithSpan::wrap(Token::RParen)]].concat()
}

/// A call whose arguments are the subqueries in `tokens`, which still have to be analyzed.
fn build_unknown_call(tokens: &[TokenWithSpan]) -> Vec<TokenWithSpan> {
    let (mut arguments, mut depth) = (Vec::new(), 0);
    for (index, token) in tokens.iter().enumerate() {
        let is_query = |next: &TokenWithSpan| is_keyword(next, "select") || is_keyword(next, "with");
        let starts_subquery = depth == 0 && token.token == Token::LParen && tokens.get(index + 1).is_some_and(is_query);
        if starts_subquery && !arguments.is_empty() {
            arguments.push(TokenWithSpan::wrap(Token::Comma));
        }
        if starts_subquery || depth > 0 {
            depth += i32::from(token.token == Token::LParen) - i32::from(token.token == Token::RParen);
            arguments.push(token.clone());
        }
    }
    [vec![TokenWithSpan::wrap(Token::make_word("unparsed", None))], add_brackets(arguments)].concat()
}
