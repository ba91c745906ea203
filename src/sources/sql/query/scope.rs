//! Name resolution within one SELECT: its relations, the expressions behind its result columns, and the columns that
//! its conditions make equal. It needs no catalog, because the database has already rejected any ambiguous name.

use std::ops::Range;

use sqlparser::ast::{
    BinaryOperator, Expr, JoinConstraint, JoinOperator, Select, SelectItem, SelectItemQualifiedWildcardKind,
    TableAlias, TableFactor, TableWithJoins,
};

use super::expression::{
    build_column, fold_identifier, get_base_name, get_column, normalize_expression, push_distinct, split_operands,
};

/// A result column of a query, as far as it is known.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct OutputColumn {
    /// In lower case.
    pub name: String,
    pub index: Option<usize>,
    /// The number of columns after it.
    pub following_count: Option<usize>,
    /// The table that it comes from, if another result column has the same name.
    pub table: Option<String>,
}

/// One table, subquery or table function of a FROM clause.
pub struct Relation<'a> {
    /// The alias, or else the table's name.
    pub name: String,
    pub table: Option<String>,
    pub alias: Option<&'a TableAlias>,
    pub factor: &'a TableFactor,
    /// True when it is evaluated once for each row of the relations before it.
    pub is_lateral: bool,
}

/// `from = to` holds wherever `to` is not NULL.
struct Equality {
    from: Expr,
    to: Expr,
}

/// The names that are visible in one SELECT.
pub struct Scope<'a> {
    pub select: &'a Select,
    pub relations: Vec<Relation<'a>>,
    /// The conditions of WHERE and of each ON.
    pub conditions: Vec<&'a Expr>,
    equalities: Vec<Equality>,
}

impl<'a> Scope<'a> {
    /// Collects the relations and conditions of `select`, without those of its subqueries.
    pub fn new(select: &'a Select) -> Self {
        let mut scope = Self { select, relations: Vec::new(), conditions: Vec::new(), equalities: Vec::new() };
        select.from.iter().for_each(|tables| scope.add_joined_tables(tables));
        select.selection.iter().for_each(|condition| scope.add_condition(condition, None));
        scope
    }

    fn add_joined_tables(&mut self, tables: &'a TableWithJoins) {
        use JoinOperator::*;
        let first_index = self.relations.len();
        self.add_relation(&tables.relation, false);
        for join in &tables.joins {
            let joined_index = self.relations.len();
            self.add_relation(&join.relation, matches!(join.join_operator, CrossApply | OuterApply));
            let end = self.relations.len();
            let (constraint, nullable_side) = match &join.join_operator {
                Join(constraint) | Inner(constraint) | CrossJoin(constraint) | StraightJoin(constraint) => {
                    (constraint, None)
                }
                Left(constraint) | LeftOuter(constraint) => (constraint, Some(joined_index..end)),
                Right(constraint) | RightOuter(constraint) => (constraint, Some(first_index..joined_index)),
                FullOuter(constraint) => (constraint, Some(end..end)),
                _ => continue,
            };
            match constraint {
                JoinConstraint::On(condition) => self.add_condition(condition, nullable_side),
                JoinConstraint::Using(names) => {
                    for name in names.iter().map(get_base_name) {
                        let columns: Vec<Expr> = self.relations[first_index..]
                            .iter()
                            .map(|other| build_column(&other.name, &name))
                            .collect();
                        let (left_columns, right_columns) = columns.split_at(joined_index - first_index);
                        for left in left_columns {
                            right_columns.iter().for_each(|right| self.add_equality(left, right, &nullable_side));
                        }
                    }
                }
                _ => {}
            }
        }
    }

    fn add_relation(&mut self, factor: &'a TableFactor, is_applied: bool) {
        let (table, alias) = match factor {
            TableFactor::NestedJoin { table_with_joins, .. } => return self.add_joined_tables(table_with_joins),
            TableFactor::Pivot { table, .. } | TableFactor::Unpivot { table, .. } => {
                // The input is aggregated, so it gets a name that no column reference can have.
                self.add_relation(table, is_applied);
                self.relations.last_mut().expect("a relation was just added").name = "(pivot)".into();
                return;
            }
            TableFactor::Table { name, alias, .. } => (Some(get_base_name(name)), alias.as_ref()),
            TableFactor::Derived { alias, .. }
            | TableFactor::Function { alias, .. }
            | TableFactor::UNNEST { alias, .. }
            | TableFactor::JsonTable { alias, .. }
            | TableFactor::OpenJsonTable { alias, .. } => (None, alias.as_ref()),
            _ => (None, None),
        };
        let name = alias.map(|alias| fold_identifier(&alias.name)).or(table.clone()).unwrap_or_default();
        let is_lateral = is_applied || matches!(factor, TableFactor::Derived { lateral: true, .. });
        self.relations.push(Relation { name, table, alias, factor, is_lateral });
    }

    /// `nullable_side` holds the indexes of the relations that an outer join fills with NULL where `condition` fails.
    fn add_condition(&mut self, condition: &'a Expr, nullable_side: Option<Range<usize>>) {
        self.conditions.push(condition);
        for operand in split_operands(condition, &BinaryOperator::And) {
            if let Expr::BinaryOp { left, op: BinaryOperator::Eq, right } = operand {
                self.add_equality(left, right, &nullable_side);
            }
        }
    }

    fn add_equality(&mut self, left: &Expr, right: &Expr, nullable_side: &Option<Range<usize>>) {
        for (from, to) in [(left, right), (right, left)] {
            let Some((qualifier, _)) = get_column(to) else { continue };
            let is_column_relation = |relation: &Relation| qualifier.as_ref() == Some(&relation.name);
            if nullable_side.clone().is_none_or(|side| self.relations[side].iter().any(is_column_relation)) {
                self.equalities.push(Equality { from: from.clone(), to: to.clone() });
            }
        }
    }

    /// `name` is an alias or an unaliased table name, in lower case.
    pub fn has_relation(&self, name: &str) -> bool {
        self.relations.iter().any(|relation| relation.name == name)
    }

    /// Compares two expressions. An unqualified column belongs to a relation of this SELECT, never to an outer query.
    pub fn is_same_expression(&self, left: &Expr, right: &Expr) -> bool {
        let [(left_text, left_qualifiers), (right_text, right_qualifiers)] = [left, right].map(normalize_expression);
        left_text == right_text
            && left_qualifiers.iter().zip(&right_qualifiers).all(|pair| match pair {
                (Some(qualifier), None) | (None, Some(qualifier)) => self.has_relation(qualifier),
                (left, right) => left == right,
            })
    }

    /// True if `is_same_expression` holds for `expr` and one of `others`.
    pub fn is_any_of(&self, expr: &Expr, others: &[Expr]) -> bool {
        others.iter().any(|other| self.is_same_expression(expr, other))
    }

    /// Adds the columns that equal one of `expressions`, and whatever `derive` returns for one, until none is new.
    pub fn add_equivalents(&self, mut expressions: Vec<Expr>, derive: fn(&Expr) -> Option<&Expr>) -> Vec<Expr> {
        let mut index = 0;
        while let Some(expression) = expressions.get(index).cloned() {
            let equalities =
                self.equalities.iter().filter(|equality| self.is_same_expression(&equality.from, &expression));
            for expr in equalities.map(|equality| &equality.to).chain(derive(&expression)) {
                push_distinct(&mut expressions, expr);
            }
            index += 1;
        }
        expressions
    }

    /// The expression behind `column`. Behind a wildcard, it is that name in each relation that may have it.
    pub fn resolve_column(&self, column: &OutputColumn) -> Vec<Expr> {
        let items = &self.select.projection[..];
        let leading_count = items.iter().map_while(get_item_expression).count();
        let trailing_count = items.iter().rev().map_while(get_item_expression).count();
        let item = match (column.index, column.following_count) {
            (Some(index), _) if index < leading_count => items.get(index),
            (_, Some(count)) if count < trailing_count => items.get(items.len() - 1 - count),
            _ if column.table.is_some() => None,
            _ => items.iter().find(|item| get_item_name(item).as_ref() == Some(&column.name)),
        };
        if let Some(expr) = item.and_then(get_item_expression) {
            return vec![expr.clone()];
        }
        let is_selected = |relation: &&Relation| {
            items.iter().any(|item| match item {
                SelectItem::Wildcard(_) => true,
                SelectItem::QualifiedWildcard(SelectItemQualifiedWildcardKind::ObjectName(name), _) => {
                    get_base_name(name) == relation.name
                }
                _ => false,
            })
        };
        let mut relations: Vec<&Relation> = self.relations.iter().filter(is_selected).collect();
        if column.table.is_some() && relations.len() > 1 {
            let is_stored = relations.iter().any(|relation| relation.table == column.table);
            relations.retain(|relation| relation.table.as_ref() == column.table.as_ref().filter(|_| is_stored));
            relations.truncate(usize::from(relations.len() == 1));
        }
        relations.iter().map(|relation| build_column(&relation.name, &column.name)).collect()
    }

    /// A key of GROUP BY, DISTINCT ON or ORDER BY, with the select item that it names by alias or position.
    pub fn resolve_key(&self, key: &Expr) -> Vec<Expr> {
        let items = &self.select.projection;
        let item = match (get_column(key), key.to_string().parse::<usize>()) {
            (Some((None, name)), _) => items.iter().find(|item| get_item_name(item).as_ref() == Some(&name)),
            (_, Ok(position @ 1..)) if items.iter().map_while(get_item_expression).count() >= position => {
                items.get(position - 1)
            }
            _ => None,
        };
        std::iter::once(key).chain(item.and_then(get_item_expression)).cloned().collect()
    }
}

/// Returns `None` for a wildcard.
pub fn get_item_expression(item: &SelectItem) -> Option<&Expr> {
    match item {
        SelectItem::UnnamedExpr(expr) | SelectItem::ExprWithAlias { expr, .. } => Some(expr),
        _ => None,
    }
}

/// Returns the alias or the column name in lower case, or `None` for a wildcard or an unnamed expression.
pub fn get_item_name(item: &SelectItem) -> Option<String> {
    match item {
        SelectItem::UnnamedExpr(expr) => get_column(expr).map(|(_, name)| name),
        SelectItem::ExprWithAlias { alias, .. } => Some(fold_identifier(alias)),
        _ => None,
    }
}
