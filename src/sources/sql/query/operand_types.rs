//! Builds statements whose result metadata shows the type that a placeholder is compared with.

use super::items::{Item, Role, find_enclosing_item, find_inequality};
use super::statement::Query;
use super::tokens::{SET_OPERATORS, find_opening_bracket};

/// A statement that is described, but never run, to find the type of an operand.
pub struct TypeProbe {
    pub sql: String,
    /// The names of the relevant result columns, in lower case, or `None` for all.
    pub column_names: Option<Vec<String>>,
}

impl Query {
    /// For each placeholder, its probes from the most to the least exact. Some may be invalid SQL.
    pub fn build_type_probes(&self) -> Vec<Vec<TypeProbe>> {
        self.get_placeholder_indexes().map(|index| self.build_placeholder_probes(index)).collect()
    }

    fn build_placeholder_probes(&self, index: usize) -> Vec<TypeProbe> {
        let render_tokens = |range| self.fill_range(range, &|_| "NULL".into());
        let find_parent =
            |item: &&Item| find_enclosing_item(&self.items, find_opening_bracket(&self.tokens, item.range.start)?);
        // A correlated subquery may compare with a column of any query around it.
        let items: Vec<&Item> = std::iter::successors(find_enclosing_item(&self.items, index), find_parent).collect();
        let Some(innermost_item) = items.first() else { return Vec::new() };
        let words = self.tokens[innermost_item.range.clone()].iter().filter_map(|token| token.get_word());
        let column_names: Vec<String> = words.map(str::to_lowercase).collect();
        let operand =
            find_inequality(&self.tokens, &self.items, index).map(|inequality| render_tokens(inequality.column));
        let with_clause = render_tokens(0..self.main_index);
        let mut probes = Vec::new();
        for tables in items.iter().filter_map(|item| self.find_from_clause(item.select_index)).map(render_tokens) {
            let build_sql = |columns: &str| format!("{with_clause} SELECT {columns} FROM {tables}");
            probes.extend(operand.iter().map(|operand| TypeProbe { sql: build_sql(operand), column_names: None }));
            probes.push(TypeProbe { sql: build_sql("*"), column_names: Some(column_names.clone()) });
        }
        probes
    }

    fn find_from_clause(&self, select_index: usize) -> Option<std::ops::Range<usize>> {
        let start =
            self.items.iter().find(|item| item.role == Role::Table && item.select_index == select_index)?.range.start;
        let depth = self.tokens[start].depth;
        let is_end = |index: &usize| {
            let token = &self.tokens[*index];
            let is_clause = token.is_any_keyword(&["where", "group", "having", "order", "option"])
                || token.is_any_keyword(&SET_OPERATORS);
            token.depth < depth || (token.depth == depth && is_clause)
        };
        Some(start..(start..self.tokens.len()).find(is_end).unwrap_or(self.tokens.len()))
    }
}
