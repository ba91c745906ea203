//! Proves that the value of a placeholder cannot change the rows of a page.
//!
//! A page contains the result rows whose slider is at least some value, and each placeholder is set below that value.
//! An expression is *bounded* if a row in which it is below that value cannot affect the page. The slider is bounded,
//! and the analysis follows it down through the query. A placeholder is safe as a lower bound on a bounded expression,
//! because that condition is true for every row that matters.

use std::collections::BTreeSet;

use sqlparser::ast::{
    BinaryOperator, Cte, Expr, Ident, LimitClause, OrderByExpr, OrderByKind, Query, Select, SelectItem, SetExpr,
    TableFactor, Top, TopQuantity,
};
use sqlparser::dialect::{Dialect, MsSqlDialect, PostgreSqlDialect, SQLiteDialect};
use sqlparser::tokenizer::Token;

use super::barriers::Barriers;
use super::expression::{
    build_column, find_contents, fold_identifier, get_alternatives, get_column, get_converted_operand, get_placeholder,
    get_truncated_operand, is_date_conversion, is_number, normalize_expression, push_distinct, split_operands,
    strip_brackets,
};
use super::items::{Inequality, find_inequality};
use super::row_limit::is_limit_start;
use super::scope::{OutputColumn, Relation, Scope, get_item_expression, get_item_name};
use super::slider_metadata::SliderMetadata;
use super::statement;
use super::syntax::parse_tree;
use super::tokens::{SqlToken, get_token_index};
use super::violation::{Barrier, Cause, Violation};
use crate::sources::sql::catalog::Table;

/// The result of `analyze_placeholders`. Placeholders are identified by their token indexes.
#[derive(Default)]
pub struct Analysis {
    pub violations: Vec<Violation>,
    /// The placeholders whose conditions are left to the bound around the query, as where a conversion may round.
    pub unfilled_indexes: BTreeSet<usize>,
}

/// Without a `slider` nothing is bounded, and the causes only show what is around each placeholder.
pub fn analyze_placeholders(
    query: &statement::Query,
    slider: Option<&SliderMetadata>,
    dialect: &dyn Dialect,
) -> Analysis {
    let unknown_slider = SliderMetadata { column: OutputColumn::default(), table_name: None, table: &Table::default() };
    let mut analyzer = Analyzer {
        tokens: &query.tokens,
        slider: slider.unwrap_or(&unknown_slider),
        dialect,
        analysis: Analysis::default(),
        visited_placeholders: BTreeSet::new(),
        visited_ctes: Vec::new(),
    };
    if let Some(tree) = query.has_placeholder().then(|| parse_tree(query, dialect)).flatten() {
        let context = Context { is_row_source: true, ..Context::default() };
        analyzer.analyze_query(&tree, slider.iter().map(|slider| slider.column.clone()).collect(), context);
    }
    let Analyzer { mut analysis, visited_placeholders, .. } = analyzer;
    for index in query.get_placeholder_indexes().filter(|index| !visited_placeholders.contains(index)) {
        if slider.is_some_and(|slider| is_plain_bound(query, index, &slider.column.name)) {
            analysis.unfilled_indexes.insert(index);
        } else {
            analysis.violations.push(Violation { index, cause: Cause::Unparsed });
        }
    }
    analysis
}

/// For a placeholder that the syntax tree lacks: true if it is in `slider > {x}`, beside no OR, and no subquery has a
/// limit. Such a condition is left to the bound around the query, so every page is read from the same result.
fn is_plain_bound(query: &statement::Query, index: usize, slider_name: &str) -> bool {
    let tokens = &query.tokens;
    let Some(Inequality { range, column, value, .. }) = find_inequality(tokens, &query.items, index) else {
        return false;
    };
    let is_inner_limit =
        |other: usize| tokens[other].depth > 0 && (is_limit_start(tokens, other) || tokens[other].is_keyword("top"));
    let mut clause = tokens.iter().filter(|token| token.depth <= tokens[range.start].depth);
    tokens[column.clone()].iter().all(|token| token.get_word().is_some() || token.token == Token::Period)
        && column.len() % 2 == 1
        && tokens[column.end - 1].get_word().is_some_and(|name| name.to_lowercase() == slider_name)
        && value == (index..index + 1)
        && matches!(tokens[index - 1].token, Token::Gt | Token::GtEq)
        && !clause.any(|token| token.is_keyword("or"))
        && !(0..tokens.len()).any(is_inner_limit)
}

#[derive(Clone, Default)]
struct Context {
    ctes: Vec<Cte>,
    /// The bounded columns of enclosing queries, which a correlated subquery can name.
    outer_columns: Vec<Expr>,
    barrier: Option<Barrier>,
    /// True when the result is built from this query's rows, and it is not evaluated for each row.
    is_row_source: bool,
}

/// A condition equivalent to `column > value` or `column >= value`, where `value` contains a placeholder.
struct Comparison<'a> {
    column: &'a Expr,
    index: usize,
    is_computed: bool,
    is_inclusive: bool,
}

struct Analyzer<'a> {
    tokens: &'a [SqlToken],
    slider: &'a SliderMetadata<'a>,
    dialect: &'a dyn Dialect,
    analysis: Analysis,
    visited_placeholders: BTreeSet<usize>,
    /// Each CTE's token index, with the bounded columns and the barrier of a reference to it.
    visited_ctes: Vec<(Option<usize>, Vec<OutputColumn>, Option<Barrier>)>,
}

impl Analyzer<'_> {
    /// `columns` are the query's bounded result columns.
    fn analyze_query(&mut self, query: &Query, mut columns: Vec<OutputColumn>, mut context: Context) {
        context.ctes.extend(query.with.iter().flat_map(|with| with.cte_tables.iter().cloned()));
        if let Some(select) = get_first_select(&query.body) {
            if has_limit(query) {
                stop_at_limit(select, &mut columns, &mut context);
            }
            // The operands of a set operation are matched by position.
            for column in columns.iter_mut().filter(|column| column.index.is_none()) {
                let mut items = select.projection.iter().take_while(|item| get_item_expression(item).is_some());
                column.index = items.position(|item| get_item_name(item).as_ref() == Some(&column.name));
            }
        }
        let order = match query.order_by.as_ref().map(|order| &order.kind) {
            Some(OrderByKind::Expressions(order)) => &order[..],
            _ => &[],
        };
        self.analyze_body(&query.body, order, &columns, &context);
    }

    fn analyze_body(&mut self, body: &SetExpr, order: &[OrderByExpr], columns: &[OutputColumn], context: &Context) {
        match body {
            SetExpr::Select(select) => self.analyze_select(select, order, columns.to_vec(), context.clone()),
            SetExpr::Query(query) => self.analyze_query(query, columns.to_vec(), context.clone()),
            SetExpr::SetOperation { left, right, .. } => {
                [left, right].iter().for_each(|operand| self.analyze_body(operand, &[], columns, context));
            }
            other => self.add_violations(&find_contents(other, self.tokens).placeholders, |_| Cause::NotLowerBound),
        }
    }

    fn analyze_select(
        &mut self,
        select: &Select,
        order: &[OrderByExpr],
        mut columns: Vec<OutputColumn>,
        mut context: Context,
    ) {
        if select.top.as_ref().is_some_and(is_limiting_top) {
            stop_at_limit(select, &mut columns, &mut context);
        }
        let (scope, contents) = (Scope::new(select), find_contents(select, self.tokens));
        let has_strict_grouping = self.dialect.is::<PostgreSqlDialect>() || self.dialect.is::<MsSqlDialect>();
        let barriers = Barriers { scope: &scope, slider: self.slider, tokens: self.tokens, has_strict_grouping };
        let mut pass_barrier = |barrier, expressions: &[Expr], pass: &dyn Fn(&Expr) -> Option<Expr>| {
            let passed_expressions: Vec<Expr> = expressions.iter().filter_map(pass).collect();
            if passed_expressions.is_empty() && !expressions.is_empty() {
                context.barrier = Some(barrier);
            }
            add_truncated_operands(passed_expressions)
        };
        // The operators in reverse order of evaluation.
        let selected_expressions =
            add_truncated_operands(columns.iter().flat_map(|column| scope.resolve_column(column)).collect());
        let distinct_expressions = pass_barrier(Barrier::DistinctOn, &selected_expressions, &|expr| {
            barriers.can_pass_distinct_on(expr, order).then(|| expr.clone())
        });
        let mut grouped_expressions = pass_barrier(Barrier::Window, &distinct_expressions, &|expr| {
            contents.calls.iter().all(|call| barriers.can_pass_window(expr, call)).then(|| expr.clone())
        });
        let mut bounded_expressions =
            pass_barrier(Barrier::Aggregation, &grouped_expressions, &|expr| barriers.pass_aggregation(expr));
        let is_visible = |column: &&Expr| {
            get_column(column)
                .is_some_and(|(qualifier, _)| !qualifier.is_some_and(|qualifier| scope.has_relation(&qualifier)))
        };
        bounded_expressions.extend(context.outer_columns.iter().filter(is_visible).cloned());
        let bounded_expressions = scope.add_equivalents(bounded_expressions, get_truncated_operand);

        let mut comparisons = Vec::new();
        let mut safe_placeholders = Vec::new();
        let filter_expressions =
            [&bounded_expressions[..], &self.find_where_aliases(&scope, &bounded_expressions)].concat();
        grouped_expressions.extend(
            find_aliases(&scope, &grouped_expressions)
                .into_iter()
                .map(|(alias, _)| alias)
                .chain(bounded_expressions.clone()),
        );
        let conditions = scope.conditions.iter().map(|condition| (*condition, &filter_expressions));
        for (condition, bounded_expressions) in
            conditions.chain(select.having.iter().map(|condition| (condition, &grouped_expressions)))
        {
            self.analyze_condition(condition, &scope, bounded_expressions, &mut safe_placeholders, &mut comparisons);
        }
        self.visited_placeholders.extend(&safe_placeholders);
        let unsafe_placeholders: Vec<usize> =
            contents.placeholders.into_iter().filter(|index| !safe_placeholders.contains(index)).collect();
        self.add_violations(&unsafe_placeholders, |index| {
            let comparison_cause = comparisons.iter().find(|(other, _)| *other == index).map(|(_, cause)| *cause);
            context.barrier.map(Cause::Barrier).or(comparison_cause).unwrap_or(Cause::NotLowerBound)
        });

        context.outer_columns = qualify_columns(&scope, &bounded_expressions);
        scope.relations.iter().for_each(|relation| self.analyze_relation(relation, &context));
        for (subquery, operand) in &contents.subqueries {
            let is_bounded = operand.as_ref().is_some_and(|operand| scope.is_any_of(operand, &bounded_expressions));
            let columns = is_bounded.then(|| OutputColumn { index: Some(0), ..OutputColumn::default() });
            let context = Context { barrier: None, is_row_source: false, ..context.clone() };
            self.analyze_query(subquery, columns.into_iter().collect(), context);
        }
    }

    fn add_violations(&mut self, placeholders: &[usize], get_cause: impl Fn(usize) -> Cause) {
        self.visited_placeholders.extend(placeholders);
        self.analysis.violations.extend(placeholders.iter().map(|&index| Violation { index, cause: get_cause(index) }));
    }

    /// SQLite resolves a name in WHERE to an alias, unless a table has such a column.
    fn find_where_aliases(&self, scope: &Scope, bounded_expressions: &[Expr]) -> Vec<Expr> {
        let ([relation], true) = (&scope.relations[..], self.dialect.is::<SQLiteDialect>()) else { return Vec::new() };
        let is_column = |alias: &Expr, expr: &Expr| {
            let (name, (text, _)) = (alias.to_string(), normalize_expression(expr));
            self.slider.has_column(relation, &name)
                || text
                    .split(|character: char| !character.is_alphanumeric() && character != '_')
                    .any(|word| word == name)
        };
        let aliases = find_aliases(scope, bounded_expressions).into_iter();
        aliases.filter(|(alias, expr)| !is_column(alias, expr)).map(|(alias, _)| alias).collect()
    }

    fn analyze_relation(&mut self, relation: &Relation, context: &Context) {
        let mut context = context.clone();
        let relation_columns = context.outer_columns.iter().filter_map(get_column);
        let relation_columns = relation_columns.filter(|(qualifier, _)| qualifier.as_ref() == Some(&relation.name));
        let mut names: Vec<String> = relation_columns.map(|(_, name)| name).collect();
        names.sort();
        names.dedup();
        let cte_index = match relation.factor {
            TableFactor::Table { name, .. } if name.0.len() == 1 => {
                context.ctes.iter().rposition(|cte| Some(fold_identifier(&cte.alias.name)) == relation.table)
            }
            _ => None,
        };
        let cte = cte_index.map(|index| context.ctes[index].clone());
        let aliases = relation.alias.into_iter().chain(cte.as_ref().map(|cte| &cte.alias));
        let column_list = aliases.map(|alias| &alias.columns).find(|columns| !columns.is_empty());
        let build_output_column = |name: String| OutputColumn {
            index: column_list.and_then(|list| list.iter().position(|column| fold_identifier(&column.name) == name)),
            following_count: None,
            table: self.slider.column.table.clone().filter(|_| name == self.slider.column.name),
            name,
        };
        let columns: Vec<OutputColumn> = names.into_iter().map(build_output_column).collect();
        if let Some((index, cte)) = cte_index.zip(cte.as_ref()) {
            let visit = (get_token_index(cte.alias.name.span), columns.clone(), context.barrier);
            if !self.visited_ctes.contains(&visit) {
                self.visited_ctes.push(visit);
                // A recursive CTE is a set operation. In any other, its own name means a stored table.
                context.ctes.truncate(index + usize::from(matches!(*cte.query.body, SetExpr::SetOperation { .. })));
                self.analyze_query(&cte.query, columns, Context { outer_columns: Vec::new(), ..context });
            }
        } else if let TableFactor::Derived { subquery, .. } = relation.factor {
            context.is_row_source &= !relation.is_lateral;
            self.analyze_query(subquery, columns, context);
        }
    }

    /// Adds the safe placeholders of `condition` to `safe_indexes`, and to `causes` the cause to report for each
    /// comparison that ends up unsafe. Returns true if every row that satisfies `condition` is above a placeholder.
    fn analyze_condition(
        &mut self,
        condition: &Expr,
        scope: &Scope,
        bounded_expressions: &[Expr],
        safe_indexes: &mut Vec<usize>,
        causes: &mut Vec<(usize, Cause)>,
    ) -> bool {
        let conjuncts = split_operands(condition, &BinaryOperator::And);
        let disjuncts = split_operands(condition, &BinaryOperator::Or);
        let mut count_bounds = |operands: &[&Expr], safe_indexes: &mut Vec<usize>| {
            operands
                .iter()
                .filter(|operand| self.analyze_condition(operand, scope, bounded_expressions, safe_indexes, causes))
                .count()
        };
        if conjuncts.len() > 1 {
            return count_bounds(&conjuncts, safe_indexes) > 0;
        }
        if disjuncts.len() > 1 {
            let mut inner_safe_indexes = Vec::new();
            if count_bounds(&disjuncts, &mut inner_safe_indexes) < disjuncts.len() {
                let Some(indexes) = self.match_alternatives(&disjuncts, scope, bounded_expressions) else {
                    return false;
                };
                inner_safe_indexes = indexes;
            }
            safe_indexes.append(&mut inner_safe_indexes);
            return true;
        }
        // `{id} IS NULL` is false for every row.
        if let Expr::IsNull(operand) = strip_brackets(condition)
            && let Some(index) = get_placeholder(operand, self.tokens)
        {
            safe_indexes.push(index);
            return true;
        }
        let Some(Comparison { column, index, is_computed, is_inclusive }) = self.match_comparison(condition) else {
            return false;
        };
        // `date(created) > {created}` excludes the remainder of a day.
        let operand = get_converted_operand(column).filter(|_| is_inclusive || !is_date_conversion(column));
        let is_direct = scope.is_any_of(column, bounded_expressions);
        let is_bounded = is_direct || operand.is_some_and(|operand| scope.is_any_of(operand, bounded_expressions));
        let cause = match (is_bounded, is_computed) {
            (false, _) => Cause::OtherColumn,
            (true, true) => Cause::Arithmetic,
            (true, false) => Cause::Disjunction,
        };
        causes.push((index, cause));
        if is_bounded && !is_computed {
            safe_indexes.push(index);
            self.analysis.unfilled_indexes.extend((!is_direct).then_some(index));
        }
        is_bounded && !is_computed
    }

    /// If `GREATEST(a, b)` is bounded, then `a > {x} OR b > {x}` is true for every row that matters.
    fn match_alternatives(
        &self,
        disjuncts: &[&Expr],
        scope: &Scope,
        bounded_expressions: &[Expr],
    ) -> Option<Vec<usize>> {
        let comparisons =
            disjuncts.iter().map(|disjunct| self.match_comparison(disjunct).filter(|candidate| !candidate.is_computed));
        let comparisons: Vec<Comparison> = comparisons.collect::<Option<_>>()?;
        let columns: Vec<Expr> = comparisons.iter().map(|comparison| comparison.column.clone()).collect();
        let is_covered = bounded_expressions.iter().any(|expr| {
            let alternatives: Vec<Expr> = get_alternatives(expr).into_iter().cloned().collect();
            alternatives.iter().all(|alternative| scope.is_any_of(alternative, &columns))
                && columns.iter().all(|column| scope.is_any_of(column, &alternatives))
        });
        is_covered.then(|| comparisons.iter().map(|comparison| comparison.index).collect())
    }

    fn match_comparison<'a>(&self, condition: &'a Expr) -> Option<Comparison<'a>> {
        use BinaryOperator::{Gt, GtEq, Lt, LtEq};
        let (column, value, is_inclusive) = match strip_brackets(condition) {
            Expr::BinaryOp { left, op: op @ (Gt | GtEq), right } => (left, right, *op == GtEq),
            Expr::BinaryOp { left, op: op @ (Lt | LtEq), right } => (right, left, *op == LtEq),
            Expr::Between { expr, negated: false, low, .. } => (expr, low, true),
            _ => return None,
        };
        let index = *find_contents(value, self.tokens).placeholders.first()?;
        Some(Comparison {
            column,
            index,
            is_computed: get_placeholder(value, self.tokens) != Some(index),
            is_inclusive,
        })
    }
}

fn add_truncated_operands(expressions: Vec<Expr>) -> Vec<Expr> {
    let operands =
        expressions.iter().flat_map(|expr| std::iter::successors(Some(expr), |expr| get_truncated_operand(expr)));
    let mut distinct_operands = Vec::new();
    operands.for_each(|operand| push_distinct(&mut distinct_operands, operand));
    distinct_operands
}

/// The alias of each select item that is among `expressions`, with the item.
fn find_aliases<'a>(scope: &Scope<'a>, expressions: &[Expr]) -> Vec<(Expr, &'a Expr)> {
    let aliases = scope.select.projection.iter().filter_map(|item| match item {
        SelectItem::ExprWithAlias { expr, alias } if scope.is_any_of(expr, expressions) => {
            Some((Expr::Identifier(Ident::new(fold_identifier(alias))), expr))
        }
        _ => None,
    });
    aliases.collect()
}

/// The columns among `expressions`. An unqualified one exists in only one relation, so it is listed for each.
fn qualify_columns(scope: &Scope, expressions: &[Expr]) -> Vec<Expr> {
    let qualify_column = |(qualifier, name): (Option<String>, String)| match qualifier {
        Some(qualifier) => vec![build_column(&qualifier, &name)],
        None => scope.relations.iter().map(|relation| build_column(&relation.name, &name)).collect(),
    };
    expressions.iter().filter_map(get_column).flat_map(qualify_column).collect()
}

fn get_first_select(body: &SetExpr) -> Option<&Select> {
    match body {
        SetExpr::Select(select) => Some(select),
        SetExpr::Query(query) => get_first_select(&query.body),
        SetExpr::SetOperation { left, .. } => get_first_select(left),
        _ => None,
    }
}

fn has_limit(query: &Query) -> bool {
    query.fetch.is_some()
        || query.limit_clause.as_ref().is_some_and(|clause| match clause {
            LimitClause::LimitOffset { limit, offset, .. } => {
                limit.is_some() || offset.as_ref().is_some_and(|offset| !is_number(&offset.value, "0"))
            }
            LimitClause::OffsetCommaLimit { .. } => true,
        })
}

fn is_limiting_top(top: &Top) -> bool {
    !top.percent
        || top.quantity.as_ref().is_none_or(|quantity| match quantity {
            TopQuantity::Constant(percentage) => *percentage != 100,
            TopQuantity::Expr(percentage) => !is_number(percentage, "100"),
        })
}

fn stop_at_limit(select: &Select, columns: &mut Vec<OutputColumn>, context: &mut Context) {
    if context.is_row_source || !columns.is_empty() {
        context.barrier = get_token_index(select.select_token.0.span).map(Barrier::Limit);
    }
    columns.clear();
}
