//! Functions whose value changes from one read to the next.

use sqlparser::tokenizer::Token;

use super::tokens::SqlToken;

const VOLATILE_FUNCTIONS: [&str; 17] = [
    "now",
    "sysdate",
    "curtime",
    "curdate",
    "getdate",
    "getutcdate",
    "sysdatetime",
    "sysutcdatetime",
    "clock_timestamp",
    "statement_timestamp",
    "transaction_timestamp",
    "random",
    "rand",
    "uuid",
    "gen_random_uuid",
    "newid",
    "row_number",
];
const VOLATILE_KEYWORDS: [&str; 6] =
    ["current_timestamp", "current_time", "current_date", "localtimestamp", "localtime", "utc_timestamp"];

/// Returns the text of the first volatile function in a select list.
pub fn find_volatile_function(tokens: &[SqlToken]) -> Option<String> {
    // The depths of the select lists that are open.
    let mut list_depths = Vec::new();
    for (index, token) in tokens.iter().enumerate() {
        list_depths.retain(|depth| *depth < token.depth || (*depth == token.depth && !token.is_keyword("from")));
        if token.is_keyword("select") {
            list_depths.push(token.depth);
        }
        let is_call = tokens.get(index + 1).is_some_and(|next| next.token == Token::LParen)
            && token.get_word().is_some_and(|name| VOLATILE_FUNCTIONS.contains(&name.to_lowercase().as_str()));
        let is_sqlite_now = token.token == Token::SingleQuotedString("now".into());
        if !list_depths.is_empty() && (token.is_any_keyword(&VOLATILE_KEYWORDS) || is_call || is_sqlite_now) {
            return Some(token.token.to_string());
        }
    }
    None
}
