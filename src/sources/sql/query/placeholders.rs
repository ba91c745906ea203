//! Distinguishes placeholders from braces in literals, and finds the bind parameters of other tools.

use std::ops::Range;

use sqlparser::dialect::{Dialect, MsSqlDialect, MySqlDialect, PostgreSqlDialect};
use sqlparser::tokenizer::Token;

use super::tokens::{Placeholder, SqlToken, find_opening_bracket};
use crate::diagnostics::{Error, Result};
use crate::row::fold_name;

/// The name of both the placeholder and the `sliderType`.
pub const LAST_SCHEDULE: &str = "lastSchedule";
/// The keywords that start an expression, and so end the one before.
const EXPRESSION_KEYWORDS: [&str; 15] = [
    "select", "from", "join", "where", "on", "having", "by", "and", "or", "case", "when", "then", "else", "limit",
    "offset",
];

/// Marks each placeholder, which becomes one token. `names` are the placeholders that have a value.
pub fn mark_placeholders(text: &str, tokens: &mut Vec<SqlToken>, names: &[&str]) -> Result<()> {
    let mut index = 0;
    while index < tokens.len() {
        if tokens[index].token == Token::LBrace
            && let Some(length) = tokens[index + 1..].iter().position(|next| !is_name_part(next))
            && tokens[index + 1 + length].token == Token::RBrace
        {
            let closing_brace =
                tokens.drain(index + 1..index + 2 + length).next_back().expect("the closing brace").bytes;
            require_known_name(text[tokens[index].bytes.end..closing_brace.start].trim(), names)?;
            tokens[index].bytes.end = closing_brace.end;
            (tokens[index].token, tokens[index].placeholder) =
                (Token::SingleQuotedString(String::new()), Some(Placeholder::Unquoted));
        }
        index += 1;
    }
    for index in 1..tokens.len() {
        let Some(name) = get_quoted_name(&tokens[index].token).filter(|_| !is_json_or_array(tokens, index)) else {
            continue;
        };
        // A misspelled name would be compared as text, and match no row.
        if matches!(tokens[index - 1].token, Token::Gt | Token::GtEq) && !names.is_empty() {
            require_known_name(name, names)?;
        }
        if is_known_name(name, names) && (name.eq_ignore_ascii_case(LAST_SCHEDULE) || is_in_inequality(tokens, index)) {
            tokens[index].placeholder = Some(Placeholder::Quoted);
        }
    }
    Ok(())
}

fn is_name_part(token: &SqlToken) -> bool {
    matches!(token.token, Token::Word(_) | Token::Period)
}

/// `{created}`, `{users_created}` and `{users.created}` all name one column.
fn is_known_name(written_name: &str, names: &[&str]) -> bool {
    let normalize_name = |name: &str| fold_name(name).replace('.', "_");
    let written_name = normalize_name(written_name);
    names.iter().map(|name| normalize_name(name)).any(|name| {
        name == written_name
            || name.ends_with(&format!("_{written_name}"))
            || written_name.ends_with(&format!("_{name}"))
    })
}

fn require_known_name(name: &str, names: &[&str]) -> Result<()> {
    if is_known_name(name, names) {
        return Ok(());
    }
    let fix = match names.first() {
        Some(known_name) => format!("write {{{known_name}}}, or change `sliderColumn`"),
        None => "remove it, or set `sliderType` and `sliderColumn`".to_owned(),
    };
    Err(Error::new(format!("the placeholder {{{name}}} has no value"), fix))
}

fn get_quoted_name(token: &Token) -> Option<&str> {
    let content = match token {
        Token::SingleQuotedString(content)
        | Token::DoubleQuotedString(content)
        | Token::NationalStringLiteral(content)
        | Token::EscapedStringLiteral(content) => content,
        Token::Word(word) if word.quote_style == Some('"') => &word.value,
        _ => return None,
    };
    let is_name = |name: &&str| !name.is_empty() && !name.contains([',', '"', '{', ':']);
    content.strip_prefix('{')?.strip_suffix('}').filter(is_name)
}

/// True if the literal at `index` is an operand of a JSON, array or text operator or function.
fn is_json_or_array(tokens: &[SqlToken], index: usize) -> bool {
    use Token::*;
    let is_operator = |token: &SqlToken| {
        matches!(token.token, Arrow | LongArrow | HashArrow | HashLongArrow | HashMinus | StringConcat)
            || matches!(token.token, AtArrow | ArrowAt | Overlap | QuestionAnd | QuestionPipe)
            || token.is_any_keyword(&["like", "ilike"])
    };
    let following_tokens = &tokens[index + 1..];
    let is_array_cast = following_tokens.first().is_some_and(|next| next.token == DoubleColon || next.is_keyword("as"))
        && following_tokens.get(2).is_some_and(|bracket| bracket.token == LBracket);
    let function = find_opening_bracket(tokens, index).and_then(|open_index| tokens[..open_index].last()?.get_word());
    let is_argument = function.map(str::to_lowercase).is_some_and(|name| {
        ["json", "array"].iter().any(|prefix| name.starts_with(prefix))
            || ["any", "all", "some", "cardinality", "unnest", "replace"].contains(&name.as_str())
    });
    is_operator(&tokens[index - 1]) || following_tokens.first().is_some_and(is_operator) || is_array_cast || is_argument
}

/// True if the token at `index` is anywhere in an operand of `>`, `>=`, `<`, `<=` or BETWEEN.
fn is_in_inequality(tokens: &[SqlToken], index: usize) -> bool {
    let depth = tokens[index].depth;
    let find_boundary = |adjacent_tokens: &mut dyn Iterator<Item = &SqlToken>| {
        let is_boundary = |token: &&SqlToken| {
            token.is_inequality() || token.token == Token::Comma || token.is_any_keyword(&EXPRESSION_KEYWORDS)
        };
        let mut level_tokens =
            adjacent_tokens.take_while(|token| token.depth >= depth).filter(|token| token.depth == depth);
        level_tokens.find(is_boundary).cloned()
    };
    let boundaries = [find_boundary(&mut tokens[..index].iter().rev()), find_boundary(&mut tokens[index..].iter())];
    if boundaries.iter().flatten().any(SqlToken::is_inequality) {
        return true;
    }
    boundaries.iter().flatten().all(|boundary| boundary.token == Token::Comma)
        && find_opening_bracket(tokens, index).is_some_and(|open_index| is_in_inequality(tokens, open_index))
}

/// The token ranges of bind parameters, such as `?`, `$1`, `:name` and `@name`. Nothing binds them, and SQLite and
/// MySQL read them as NULL without an error.
pub fn find_bind_parameters(tokens: &[SqlToken], dialect: &dyn Dialect) -> Vec<Range<usize>> {
    let is_sql_server = dialect.is::<MsSqlDialect>();
    // A T-SQL batch may declare variables, or pass named arguments to a procedure.
    let has_variables = is_sql_server && !tokens[0].is_any_keyword(&["select", "with"]);
    let is_assigned = |name: &str| {
        tokens.windows(2).any(|pair| pair[0].is_keyword(name) && pair[1].token == Token::Assignment) || has_variables
    };
    let get_length = |index: usize| {
        let (previous, token) = (&tokens[index - 1], &tokens[index]);
        let has_name = tokens.get(index + 1).is_some_and(|next| next.bytes.start == token.bytes.end);
        let is_subscript = || {
            find_opening_bracket(tokens, index).is_some_and(|open_index| tokens[open_index].token == Token::LBracket)
        };
        match &token.token {
            // In T-SQL, $1 is an amount of money.
            Token::Placeholder(name) if !(is_sql_server && name.starts_with('$')) => Some(1),
            Token::Question if is_operand_expected(previous) => Some(1),
            Token::Colon if has_name && is_operand_expected(previous) && !is_subscript() => Some(2),
            Token::AtSign if has_name && !dialect.is::<PostgreSqlDialect>() && !dialect.is::<MySqlDialect>() => Some(2),
            Token::SingleQuotedString(content) if content == ":sql_last_value" => Some(1),
            Token::Word(word) if word.quote_style.is_none() => {
                let name = word.value.as_str();
                let is_variable = name.starts_with('@') && !name.starts_with("@@") && !is_assigned(name);
                let is_numbered = name.strip_prefix('$').is_some_and(|digits| digits.parse::<u16>().is_ok());
                (is_variable || is_numbered).then_some(1)
            }
            _ => None,
        }
    };
    (1..tokens.len()).filter_map(|index| Some(index..index + get_length(index)?)).collect()
}

fn is_operand_expected(previous: &SqlToken) -> bool {
    use Token::*;
    matches!(previous.token, Eq | Neq | Comma | LParen | Plus | Minus)
        || previous.is_inequality()
        || previous.is_any_keyword(&EXPRESSION_KEYWORDS)
}
