//! A user's query as tokens, and the paged statements that are built from it.

use std::ops::Range;

use super::items::{Item, Role, find_enclosing_item, find_inequality};
use super::row_limit::RowLimit;
use super::tokens::{Placeholder, SqlToken};

/// Replaces a range of tokens with a text.
pub type Edit = (Range<usize>, String);

/// One tokenized SQL statement, which retains its original text.
#[derive(Clone, Debug)]
pub struct Query {
    pub(super) text: String,
    /// The placeholders that have a value.
    pub(super) placeholder_names: Vec<String>,
    pub(super) tokens: Vec<SqlToken>,
    pub(super) items: Vec<Item>,
    /// The index of the first token after any WITH clause.
    pub(super) main_index: usize,
    pub(super) row_limit: RowLimit,
    /// The outer limit, which becomes the page size.
    pub limit: Option<usize>,
    /// True if a placeholder is compared with `>=`, so that the rows at `start` itself are expected.
    pub is_inclusive: bool,
    /// The first table named after the main `FROM`.
    pub table: Option<String>,
    /// True when each result row comes from one row of `table`.
    pub is_single_table: bool,
    /// A function in a select list whose value changes from one read to the next.
    pub volatile_function: Option<String>,
}

/// A query whose placeholders are proved to be lower bounds on its slider.
pub struct PagedQuery {
    pub(super) query: Query,
    /// The placeholders whose conditions are left to the bound around the query.
    pub(super) unfilled_indexes: Vec<usize>,
}

impl Query {
    /// True if the query has a placeholder, quoted or unquoted.
    pub fn has_placeholder(&self) -> bool {
        self.get_placeholder_indexes().next().is_some()
    }

    pub(super) fn get_placeholder_indexes(&self) -> impl Iterator<Item = usize> {
        (0..self.tokens.len()).filter(|&index| self.tokens[index].placeholder.is_some())
    }

    /// Returns the original text with each placeholder replaced. `get_value` receives whether the placeholder is
    /// quoted.
    pub fn fill_placeholders(&self, get_value: &dyn Fn(bool) -> String) -> String {
        self.fill_range(0..self.tokens.len(), &|index| get_value(self.is_quoted(index)))
    }

    pub(super) fn is_quoted(&self, index: usize) -> bool {
        self.tokens[index].placeholder == Some(Placeholder::Quoted)
    }

    /// Like `fill_placeholders`, for `range`. `get_value` receives the token index of each placeholder.
    pub(super) fn fill_range(&self, range: Range<usize>, get_value: &dyn Fn(usize) -> String) -> String {
        let edits = self.get_placeholder_indexes().map(|index| (index..index + 1, format!(" {} ", get_value(index))));
        self.render_range(range, &edits.collect::<Vec<_>>())
    }

    /// The text of `range`, with comments, after those of `edits` that start in it. An edit within another is dropped.
    pub(super) fn render_range(&self, range: Range<usize>, edits: &[Edit]) -> String {
        if range.is_empty() {
            return String::new();
        }
        let mut edits: Vec<&Edit> = edits.iter().filter(|(edit_range, _)| range.contains(&edit_range.start)).collect();
        edits.sort_by_key(|(edit_range, _)| edit_range.start);
        let mut rendered_text = String::new();
        let mut offset = self.tokens[range.start].bytes.start;
        for (edit_range, replacement) in edits {
            let start = self.tokens[edit_range.start].bytes.start;
            if start >= offset {
                rendered_text.extend([&self.text[offset..start], replacement.as_str()]);
                offset = self.tokens[edit_range.end - 1].bytes.end;
            }
        }
        rendered_text + &self.text[offset..self.tokens[range.end - 1].bytes.end.max(offset)]
    }
}

impl PagedQuery {
    /// A statement that runs `select` on the table `name`, which is the query without its order and limit. The table
    /// has at least the rows whose slider is above the literal `lower_bound`, or without one, every row that has a
    /// slider.
    pub fn build_statement(&self, name: &str, lower_bound: Option<&str>, select: &str) -> String {
        let query = &self.query;
        let mut edits: Vec<Edit> = query.row_limit.ranges.iter().map(|range| (range.clone(), " ".into())).collect();
        edits.extend(query.get_placeholder_indexes().filter_map(|index| self.build_bound(index, lower_bound)));
        let with_clause = match query.main_index {
            0 => "WITH".to_owned(),
            main_index => query.render_range(0..main_index, &edits) + ",",
        };
        let body = query.render_range(query.main_index..query.row_limit.end, &edits);
        // T-SQL allows OPTION only at the end of a statement.
        let option = query.render_range(query.row_limit.end..query.tokens.len(), &[]);
        // The line break ends any comment.
        format!("{with_clause} {name} AS ({body}\n) {select} {option}").trim_end().to_owned()
    }

    /// Also removes any conversion of the placeholder: the literal has the slider's type, and a cast could round it up.
    fn build_bound(&self, index: usize, lower_bound: Option<&str>) -> Option<Edit> {
        let query = &self.query;
        let Some(inequality) = find_inequality(&query.tokens, &query.items, index) else {
            let null_test = find_enclosing_item(&query.items, index).filter(|item| item.role == Role::Condition)?;
            return Some((null_test.range.clone(), " 1 = 0 ".into()));
        };
        let column = query.render_range(inequality.column, &[]);
        Some(match (lower_bound.filter(|_| !self.unfilled_indexes.contains(&index)), inequality.upper_bound) {
            (Some(literal), _) => (inequality.value, format!(" {literal} ")),
            (None, Some(upper_bound)) => (inequality.range.start..upper_bound.start, format!("{column} <= ")),
            (None, None) => (inequality.range, format!(" {column} IS NOT NULL ")),
        })
    }
}
