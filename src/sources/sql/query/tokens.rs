//! The tokens of a query, each with its location in the text and its nesting depth.

use std::ops::Range;

use sqlparser::dialect::{Dialect, MsSqlDialect, MySqlDialect};
use sqlparser::tokenizer::{Location, Span, Token, Tokenizer};

use crate::diagnostics::{Error, Result};

/// Bounds the recursion over nested tokens.
const MAX_DEPTH: usize = 100;

/// Whether a placeholder is written as `{name}` or as `'{name}'`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Placeholder {
    Unquoted,
    Quoted,
}

/// A token with its byte range in the query's text.
#[derive(Clone, Debug)]
pub struct SqlToken {
    pub token: Token,
    pub bytes: Range<usize>,
    /// The number of brackets and CASE expressions around it. A bracket has the depth of its surroundings.
    pub depth: usize,
    pub placeholder: Option<Placeholder>,
    /// True for a word that cannot be a keyword, as in `t.order`.
    is_identifier: bool,
}

impl SqlToken {
    /// Ignores letter case. A quoted or qualified name is never a keyword.
    pub fn is_keyword(&self, keyword: &str) -> bool {
        !self.is_identifier && self.get_word().is_some_and(|word| word.eq_ignore_ascii_case(keyword))
    }

    /// True if `is_keyword` holds for one of `keywords`.
    pub fn is_any_keyword(&self, keywords: &[&str]) -> bool {
        keywords.iter().any(|keyword| self.is_keyword(keyword))
    }

    /// The text of a keyword, or of an identifier without its quotes.
    pub fn get_word(&self) -> Option<&str> {
        if let Token::Word(word) = &self.token { Some(&word.value) } else { None }
    }

    /// Returns the value of an integer literal, and `None` for any other token.
    pub fn get_number(&self) -> Option<usize> {
        if let Token::Number(digits, _) = &self.token { digits.parse().ok() } else { None }
    }

    /// True for `>`, `>=`, `<`, `<=` and BETWEEN.
    pub fn is_inequality(&self) -> bool {
        matches!(self.token, Token::Gt | Token::GtEq | Token::Lt | Token::LtEq) || self.is_keyword("between")
    }
}

/// Omits whitespace and comments. Fails on invalid tokens, unmatched brackets, or nesting beyond `MAX_DEPTH`.
pub fn tokenize_sql(text: &str, dialect: &dyn Dialect) -> Result<Vec<SqlToken>> {
    let spanned_tokens = Tokenizer::new(dialect, text).tokenize_with_location();
    let spanned_tokens =
        spanned_tokens.map_err(|error| Error::new(format!("cannot be read: {error}"), "correct the SQL"))?;
    let (mut line, mut column) = (1, 1);
    let mut locations = Vec::new();
    for (offset, character) in text.char_indices() {
        locations.push((Location { line, column }, offset));
        (line, column) = if character == '\n' { (line + 1, 1) } else { (line, column + 1) };
    }
    let get_offset = |location| {
        locations.get(locations.partition_point(|(other, _)| *other < location)).map_or(text.len(), |entry| entry.1)
    };
    let foreign_keywords: &[&str] = if dialect.is::<MsSqlDialect>() { &["limit"] } else { &["top", "option"] };
    // For each enclosing level, whether it is a CASE expression.
    let mut levels: Vec<bool> = Vec::new();
    let mut tokens: Vec<SqlToken> = Vec::new();
    for spanned_token in
        spanned_tokens.into_iter().filter(|spanned_token| !matches!(spanned_token.token, Token::Whitespace(_)))
    {
        let bytes = get_offset(spanned_token.span.start)..get_offset(spanned_token.span.end);
        let token = match spanned_token.token {
            Token::Overlap if dialect.is::<MySqlDialect>() => Token::make_keyword("AND"),
            token => token,
        };
        let is_identifier = matches!(&token, Token::Word(word) if word.quote_style.is_some())
            || tokens.last().is_some_and(|previous| previous.token == Token::Period);
        let mut token = SqlToken { token, bytes, depth: 0, placeholder: None, is_identifier };
        token.is_identifier |= token.is_any_keyword(foreign_keywords)
            || (token.is_keyword("case") && tokens.last().is_some_and(|previous| previous.is_keyword("as")));
        if matches!(token.token, Token::RParen | Token::RBracket | Token::RBrace) {
            if levels.pop() != Some(false) {
                return Err(build_bracket_error());
            }
        } else if token.is_keyword("end") {
            levels.pop_if(|is_case| *is_case);
        }
        token.depth = levels.len();
        if matches!(token.token, Token::LParen | Token::LBracket | Token::LBrace) || token.is_keyword("case") {
            levels.push(token.is_keyword("case"));
        }
        if levels.len() > MAX_DEPTH {
            return Err(Error::new(format!("is nested more than {MAX_DEPTH} levels deep"), "move a part into a view"));
        }
        tokens.push(token);
    }
    if levels.is_empty() { Ok(tokens) } else { Err(build_bracket_error()) }
}

fn build_bracket_error() -> Error {
    Error::new("has an unmatched bracket, or a CASE without END", "correct the SQL")
}

/// The index of the bracket that closes the one at `open_index`.
pub fn find_closing_bracket(tokens: &[SqlToken], open_index: usize) -> usize {
    (open_index + 1..tokens.len())
        .find(|&index| tokens[index].depth <= tokens[open_index].depth)
        .unwrap_or(tokens.len())
}

/// The index of the bracket or CASE around the token at `index`.
pub fn find_opening_bracket(tokens: &[SqlToken], index: usize) -> Option<usize> {
    tokens[..index].iter().rposition(|token| token.depth < tokens[index].depth)
}

/// The tokens on one line, for an error message. A literal that may hold a password is redacted.
pub fn format_tokens(text: &str, tokens: &[SqlToken]) -> String {
    let mut line = String::new();
    for (index, token) in tokens.iter().enumerate() {
        if index > 0
            && tokens[index - 1].bytes.end < token.bytes.start
            && !matches!(token.token, Token::RParen | Token::Comma)
        {
            line.push(' ');
        }
        let source = &text[token.bytes.clone()];
        let is_secret = ["password=", "pwd="].iter().any(|key| source.to_lowercase().replace(' ', "").contains(key));
        line += if is_secret { "'...'" } else { source };
    }
    line
}

/// The keywords that combine two queries.
pub const SET_OPERATORS: [&str; 3] = ["union", "intersect", "except"];

/// The index in `Query::tokens` of the token that has `span` in the tree.
pub fn get_token_index(span: Span) -> Option<usize> {
    (span.start.line as usize).checked_sub(1)
}
