//! Detects syntax errors that hocon-parser would accept with an unintended meaning, or report at the wrong line.

use hocon::Token;
use hocon::TokenKind::{
    self, Colon, Comma, Eof, Equals, LBrace, LBracket, Newline, PlusEquals, QuotedString, RBrace, RBracket,
    Substitution, Unquoted,
};

use super::parser_errors::{QUOTE_VALUE_FIX, SyntaxError};

/// Stops at the first unbalanced bracket. `tokens` must be the tokens of `text`.
pub fn find_syntax_errors(text: &str, tokens: &[Token]) -> Vec<SyntaxError> {
    let lines = text.split('\n').map(|line| line.chars().collect()).collect();
    let mut scanner =
        TokenScanner { lines, tokens, open_brackets: Vec::new(), value_start: None, misaligned_line: None };
    let mut errors: Vec<SyntaxError> = Vec::new();
    for index in 0..tokens.len() {
        // Further errors on the same line are usually caused by the first.
        errors.extend(
            scanner
                .check_token(index)
                .filter(|error| errors.last().is_none_or(|last_error| last_error.line != error.line)),
        );
        if let Err(bracket_error) = scanner.consume_token(index) {
            errors.push(bracket_error);
            break;
        }
    }
    errors
}

struct TokenScanner<'a> {
    lines: Vec<Vec<char>>,
    tokens: &'a [Token],
    /// The unclosed brackets, each with the `value_start` of its enclosing scope.
    open_brackets: Vec<(&'a Token, Option<usize>)>,
    /// The first token of the value being read; `None` within a key.
    value_start: Option<usize>,
    /// The line of the first bracket that was closed at another indentation.
    misaligned_line: Option<usize>,
}

impl TokenScanner<'_> {
    fn get_token_kind(&self, index: usize) -> &TokenKind {
        self.tokens.get(index).map_or(&Eof, |token| &token.kind)
    }

    fn is_in_list(&self) -> bool {
        self.open_brackets.last().is_some_and(|(bracket, _)| bracket.kind == LBracket)
    }

    fn get_line(&self, token: &Token) -> &[char] {
        self.lines.get(token.line.wrapping_sub(1)).map_or(&[], Vec::as_slice)
    }

    fn get_indentation(&self, token: &Token) -> usize {
        self.get_line(token).iter().take_while(|c| c.is_whitespace()).count()
    }

    fn consume_token(&mut self, index: usize) -> Result<(), SyntaxError> {
        let token = &self.tokens[index];
        match token.kind {
            Equals | Colon | PlusEquals if self.value_start.is_none() => self.value_start = Some(index + 1),
            // A value may start on the line after its key.
            Newline if self.value_start == Some(index) && (self.is_in_list() || !self.is_setting_start(index + 1)) => {
                self.value_start = Some(index + 1);
            }
            Newline | Comma => self.value_start = self.is_in_list().then_some(index + 1),
            LBrace | LBracket => {
                let is_root =
                    self.open_brackets.is_empty() && self.tokens[..index].iter().all(|token| token.kind == Newline);
                self.open_brackets.push((token, self.value_start.or((!is_root).then_some(index))));
                self.value_start = self.is_in_list().then_some(index + 1);
            }
            RBrace | RBracket | Eof => return self.close_bracket(token),
            _ => {}
        }
        Ok(())
    }

    fn close_bracket(&mut self, token: &Token) -> Result<(), SyntaxError> {
        let add_indentation_hint = |fix: &str| match self.misaligned_line {
            Some(line) => format!("{fix}; the indentation points to the block that starts on line {line}"),
            None => fix.to_owned(),
        };
        match (self.open_brackets.pop(), &token.kind) {
            (None, Eof) => Ok(()),
            (None, _) => {
                let message = format!("this `{}` has no opening bracket", token.value);
                Err(SyntaxError::new(
                    token.line,
                    message,
                    add_indentation_hint("remove it, or add the bracket that opens it"),
                ))
            }
            (Some((opening_token, outer_value_start)), closing_kind) => {
                let (expected, closing_bracket) =
                    if opening_token.kind == LBrace { (RBrace, '}') } else { (RBracket, ']') };
                if *closing_kind == Eof {
                    let message = format!("this `{}` is never closed", opening_token.value);
                    return Err(SyntaxError::new(
                        opening_token.line,
                        message,
                        add_indentation_hint(&format!("add the missing `{closing_bracket}`")),
                    ));
                }
                if *closing_kind != expected {
                    let message = format!(
                        "`{}` does not match the `{}` on line {}",
                        token.value, opening_token.value, opening_token.line
                    );
                    return Err(SyntaxError::new(token.line, message, add_indentation_hint("add or remove a bracket")));
                }
                if self.get_indentation(token) + 1 == token.col
                    && self.get_indentation(token) != self.get_indentation(opening_token)
                {
                    self.misaligned_line.get_or_insert(opening_token.line);
                }
                self.value_start = outer_value_start;
                Ok(())
            }
        }
    }

    fn is_setting_start(&self, index: usize) -> bool {
        matches!(self.get_token_kind(index), Unquoted | QuotedString)
            && matches!(self.get_token_kind(index + 1), Equals | Colon | LBrace)
    }

    fn check_token(&self, index: usize) -> Option<SyntaxError> {
        let (message, fix) = match self.value_start {
            Some(start) => self.check_value_token(index, index == start)?,
            None => self.check_key_token(index)?,
        };
        Some(SyntaxError::new(self.tokens[index].line, message, fix))
    }

    fn check_key_token(&self, index: usize) -> Option<(&'static str, &'static str)> {
        let line = self.tokens[index].line;
        let is_line_end = *self.get_token_kind(index + 1) == Newline
            && !matches!(self.get_token_kind(index + 2), Equals | Colon | LBrace);
        let is_include = || {
            let mut preceding_tokens = self.tokens[..=index].iter().rev().take_while(|token| token.line == line);
            preceding_tokens.any(|token| token.kind == Unquoted && token.value == "include")
        };
        (matches!(self.get_token_kind(index), Unquoted | QuotedString) && is_line_end && !is_include()).then_some((
            "this line ends in a key with no value",
            "write `key = value`; a value with a comma needs double quotes, a list [ ], and a comment #",
        ))
    }

    fn check_value_token(&self, index: usize, is_first: bool) -> Option<(&'static str, &'static str)> {
        const MISSING_SEPARATOR_ERROR: (&str, &str) = (
            "this value is followed by another setting without a separator",
            "put a comma or a new line between settings; if it is one value, put it in double quotes",
        );
        const MISSING_COMMA_ERROR: (&str, &str) =
            ("two items of this list would be joined into one", "put a comma between them");
        let (token, previous_token) = (&self.tokens[index], &self.tokens[index.saturating_sub(1)]);
        Some(match token.kind {
            Colon if self.has_adjacent_comment(token) => ("a URL outside quotes is truncated at `//`", QUOTE_VALUE_FIX),
            Unquoted | Substitution if self.has_adjacent_comment(token) => (
                "this value is truncated where `#` or `//` starts a comment",
                "put the whole value in double quotes, or a space before the comment",
            ),
            Newline if is_first && !self.is_in_list() && self.is_setting_start(index + 1) => {
                ("this key has no value", "add one; a value that starts with `#` or `//` needs double quotes")
            }
            Equals if self.is_in_list() => ("a list has `key = value` outside a block", "put { } around the settings"),
            Equals | PlusEquals if !is_first => MISSING_SEPARATOR_ERROR,
            // `10:30` and `host:8080` are single values, but in `a: 1 b: 2` the key `b` follows a space.
            Colon if previous_token.preceding_space && Some(index - 1) > self.value_start => {
                previous_token.value.starts_with(char::is_alphabetic).then_some(MISSING_SEPARATOR_ERROR)?
            }
            LBrace if !is_first && matches!(previous_token.kind, Unquoted | QuotedString) => MISSING_SEPARATOR_ERROR,
            LBrace if self.is_in_list() && previous_token.kind == RBrace => MISSING_COMMA_ERROR,
            QuotedString if self.is_in_list() && previous_token.kind == QuotedString => MISSING_COMMA_ERROR,
            QuotedString if has_variable_reference(&token.value) => (
                "${...} is not replaced inside quotes",
                "move it outside, as in \"text\"${NAME}\"text\"; to keep it as it is, use \"\"\" as the quotes",
            ),
            Unquoted if is_first && token.value.starts_with(['\'', '‘', '“', '„']) => {
                ("these quotes would become part of the value", "use straight double quotes")
            }
            Unquoted if !is_first && token.value == ";" && matches!(self.get_token_kind(index + 1), Newline | Eof) => {
                ("this `;` would become part of the value", "remove it")
            }
            _ => return None,
        })
    }

    fn has_adjacent_comment(&self, token: &Token) -> bool {
        let remainder = self.get_line(token).get(token.col - 1..).unwrap_or_default();
        let length = match token.kind {
            Substitution => remainder.iter().position(|&c| c == '}').map_or(0, |end| end + 1),
            _ => token.value.chars().count(),
        };
        matches!(remainder.get(length..), Some(['#', ..] | ['/', '/', ..]))
    }
}

/// Matches `${DB_PASSWORD}` and `${vars.host}`, but not Camel's `${file:name}`, which must be quoted.
fn has_variable_reference(text: &str) -> bool {
    let mut names =
        text.split("${").skip(1).filter_map(|remainder| Some(remainder.split_once('}')?.0.trim_start_matches('?')));
    names.any(|name| {
        let is_upper = name.chars().all(|c| c.is_ascii_uppercase() || c.is_ascii_digit() || c == '_');
        name.starts_with("vars.") || (is_upper && name.starts_with(char::is_alphabetic))
    })
}
