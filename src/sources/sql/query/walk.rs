//! Traverses a syntax tree.
//!
//! Invariant: `Adapter` is the crate's only sqlparser visitor. Each visitor type, including the closure of a
//! `visit_*` function, compiles its own copy of the traversal of every node type, which is very large.

use std::convert::Infallible;
use std::ops::ControlFlow;

use sqlparser::ast::{Expr, ObjectName, Query, TableFactor, ValueWithSpan, VisitMut, VisitorMut};

/// One step of a depth-first traversal. Except for the `Exit` variants, it precedes the steps of the node's children.
pub enum WalkEvent<'a> {
    EnterQuery(&'a Query),
    ExitQuery,
    EnterExpr(&'a Expr),
    /// The callback may replace the expression.
    ExitExpr(&'a mut Expr),
    TableFactor(&'a TableFactor),
    TableName(&'a ObjectName),
    Value(&'a ValueWithSpan),
}

/// Calls `callback` for `node` and all of its descendants.
pub fn walk_tree(node: &mut impl VisitMut, callback: &mut dyn FnMut(WalkEvent)) {
    let ControlFlow::Continue(()) = node.visit(&mut Adapter(callback));
}

struct Adapter<'a>(&'a mut dyn FnMut(WalkEvent));

impl Adapter<'_> {
    fn emit_event(&mut self, event: WalkEvent) -> ControlFlow<Infallible> {
        (self.0)(event);
        ControlFlow::Continue(())
    }
}

impl VisitorMut for Adapter<'_> {
    type Break = Infallible;

    fn pre_visit_query(&mut self, query: &mut Query) -> ControlFlow<Infallible> {
        self.emit_event(WalkEvent::EnterQuery(query))
    }

    fn post_visit_query(&mut self, _query: &mut Query) -> ControlFlow<Infallible> {
        self.emit_event(WalkEvent::ExitQuery)
    }

    fn pre_visit_expr(&mut self, expr: &mut Expr) -> ControlFlow<Infallible> {
        self.emit_event(WalkEvent::EnterExpr(expr))
    }

    fn post_visit_expr(&mut self, expr: &mut Expr) -> ControlFlow<Infallible> {
        self.emit_event(WalkEvent::ExitExpr(expr))
    }

    fn pre_visit_table_factor(&mut self, table: &mut TableFactor) -> ControlFlow<Infallible> {
        self.emit_event(WalkEvent::TableFactor(table))
    }

    fn pre_visit_relation(&mut self, name: &mut ObjectName) -> ControlFlow<Infallible> {
        self.emit_event(WalkEvent::TableName(name))
    }

    fn pre_visit_value(&mut self, value: &mut ValueWithSpan) -> ControlFlow<Infallible> {
        self.emit_event(WalkEvent::Value(value))
    }
}
