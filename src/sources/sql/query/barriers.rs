//! The operators that compute a row from other rows. A lower bound on an expression passes through one only if the rows
//! below the bound have no effect on the rows above it.

use sqlparser::ast::{
    Distinct, Expr, Function, GroupByExpr, NamedWindowExpr, OrderByExpr, OrderBySort, WindowSpec, WindowType,
};

use super::expression::{build_column, find_contents, get_alternatives, get_base_name, get_call, get_column};
use super::scope::Scope;
use super::slider_metadata::SliderMetadata;
use super::tokens::SqlToken;

/// The aggregate functions of MySQL and SQLite, which allow other columns beside an aggregate without GROUP BY.
pub const AGGREGATE_FUNCTIONS: &str = "avg bit_and bit_or bit_xor count group_concat json_arrayagg json_group_array json_group_object \
    json_objectagg jsonb_group_array jsonb_group_object max median min std stddev stddev_pop stddev_samp string_agg sum \
    total var_pop var_samp variance";
/// With the default frame, these still read rows that follow the current one.
const LOOKAHEAD_FUNCTIONS: [&str; 4] = ["lead", "ntile", "percent_rank", "cume_dist"];

/// Tests whether a lower bound can be pushed through the operators of one SELECT.
pub struct Barriers<'a> {
    pub scope: &'a Scope<'a>,
    pub slider: &'a SliderMetadata<'a>,
    pub tokens: &'a [SqlToken],
    /// True when the database rejects a selected column that GROUP BY does not determine.
    pub has_strict_grouping: bool,
}

impl Barriers<'_> {
    /// DISTINCT ON keeps the first row of each group, which in descending order is the highest.
    pub fn can_pass_distinct_on(&self, expr: &Expr, order: &[OrderByExpr]) -> bool {
        let Some(Distinct::On(keys)) = &self.scope.select.distinct else { return true };
        let keys: Vec<Expr> = keys.iter().flat_map(|key| self.scope.resolve_key(key)).collect();
        let is_key = |order: &&OrderByExpr| {
            self.scope.resolve_key(&order.expr).iter().any(|key| self.scope.is_any_of(key, &keys))
        };
        let is_highest_first = order.iter().find(|order| !is_key(order)).is_some_and(|order| {
            is_descending(order) && self.scope.is_any_of(expr, &self.scope.resolve_key(&order.expr))
        });
        is_highest_first || self.is_determined(expr, &keys, false)
    }

    /// A window must be partitioned by `expr`, or read only rows in which `expr` is at least the current row's value.
    pub fn can_pass_window(&self, expr: &Expr, function: &Function) -> bool {
        let Some(window) = &function.over else { return true };
        let Some(window) = self.resolve_window(window) else { return false };
        let name = get_base_name(&function.name);
        let reads_higher_rows = window.order_by.first().is_some_and(|order| {
            let is_lookbehind = window.window_frame.is_none() && !LOOKAHEAD_FUNCTIONS.contains(&name.as_str());
            self.scope.is_same_expression(expr, &order.expr)
                && if is_descending(order) { is_lookbehind } else { name == "lead" }
        });
        reads_higher_rows || self.is_determined(expr, &window.partition_by, false)
    }

    fn resolve_window(&self, window: &WindowType) -> Option<WindowSpec> {
        let (mut resolved_window, mut base_name) = match window {
            WindowType::WindowSpec(window) => (Some(window.clone()), window.window_name.as_ref()),
            WindowType::NamedWindow(name) => (None, Some(name)),
        };
        // A window can only extend one that is defined before it.
        for definition in self.scope.select.named_window.iter().rev() {
            if let NamedWindowExpr::WindowSpec(base_window) = &definition.1
                && base_name.is_some_and(|name| name.value.eq_ignore_ascii_case(&definition.0.value))
            {
                let window = resolved_window.get_or_insert_with(|| base_window.clone());
                window.partition_by = base_window.partition_by.clone();
                if window.order_by.is_empty() {
                    window.order_by = base_window.order_by.clone();
                }
                base_name = base_window.window_name.as_ref();
            }
        }
        resolved_window
    }

    /// The input expression that is bounded before aggregation if `expr` is bounded after it.
    pub fn pass_aggregation(&self, expr: &Expr) -> Option<Expr> {
        let select = self.scope.select;
        let GroupByExpr::Expressions(keys, modifiers) = &select.group_by else { return None };
        let mut calls = find_contents(&select.projection, self.tokens).calls;
        calls.append(&mut find_contents(&select.having, self.tokens).calls);
        let calls: Vec<Expr> = calls.into_iter().map(Expr::Function).collect();
        if keys.is_empty() && select.having.is_none() && !calls.iter().any(is_aggregate) {
            return Some(expr.clone());
        }
        let mut has_subtotals = !modifiers.is_empty();
        let keys = keys.iter().flat_map(|key| match key {
            Expr::Rollup(sets) | Expr::Cube(sets) | Expr::GroupingSets(sets) => {
                has_subtotals = true;
                sets.iter().flatten().collect()
            }
            key => vec![key],
        });
        let keys: Vec<Expr> = keys.flat_map(|key| self.scope.resolve_key(key)).collect();
        // In a subtotal, only a key itself is NULL.
        let is_key = |expr: &Expr| match has_subtotals {
            true => self.scope.is_any_of(expr, &keys),
            false => self.is_determined(expr, &keys, self.has_strict_grouping),
        };
        if let Some((name, arguments)) = get_call(expr)
            && let (&[argument], "max" | "min" | "any_value") = (&arguments[..], name.as_str())
        {
            let key_calls: Vec<Expr> =
                find_contents(&keys, self.tokens).calls.into_iter().map(Expr::Function).collect();
            let is_only_aggregate = calls
                .iter()
                .all(|call| self.scope.is_same_expression(call, expr) || self.scope.is_any_of(call, &key_calls));
            let can_pass = (name == "max" && is_only_aggregate) || self.is_determined(argument, &keys, false);
            return (can_pass && !has_subtotals).then(|| argument.clone());
        }
        is_key(expr).then(|| expr.clone())
    }

    /// True if rows that have the same `keys` have the same `expr`. With `is_grouped`, that holds for any column.
    fn is_determined(&self, expr: &Expr, keys: &[Expr], is_grouped: bool) -> bool {
        let keys = self.scope.add_equivalents(keys.to_vec(), |_| None);
        let is_determined_column = |expr: &Expr| {
            let Some((qualifier, name)) = get_column(expr) else { return false };
            let mut relations = self.scope.relations.iter().filter(|relation| {
                self.slider.has_column(relation, &name)
                    && qualifier.as_ref().is_none_or(|column_qualifier| *column_qualifier == relation.name)
            });
            let has_unique_key = relations.any(|relation| {
                let is_key = |name: &String| self.scope.is_any_of(&build_column(&relation.name, name), &keys);
                self.slider.table.list_unique_keys().any(|index| index.columns.iter().all(is_key))
            });
            is_grouped || has_unique_key || self.scope.is_any_of(expr, &keys)
        };
        // The branch that CASE takes may depend on any other column.
        self.scope.is_any_of(expr, &keys)
            || (!matches!(expr, Expr::Case { .. }) && get_alternatives(expr).into_iter().all(is_determined_column))
    }
}

fn is_descending(order: &OrderByExpr) -> bool {
    matches!(order.options.sort, Some(OrderBySort::Desc))
}

/// With several arguments, SQLite's `max` and `min` are scalar functions.
fn is_aggregate(call: &Expr) -> bool {
    get_call(call).is_some_and(|(name, arguments)| {
        AGGREGATE_FUNCTIONS.split(' ').any(|aggregate| aggregate == name)
            && !(arguments.len() > 1 && ["max", "min"].contains(&name.as_str()))
    })
}
