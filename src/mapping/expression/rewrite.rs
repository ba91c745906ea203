//! Replaces each column reference with a slot, and infers the cell's coercion from the surrounding expression.
//!
//! In standard CEL, `qty == 5` is false for the string "5", so a filter would silently drop every row.

use cel::IdedExpr;
use cel::common::ast::{CallExpr, ComprehensionExpr, EntryExpr, Expr, LiteralValue, operators as op};

use super::coercion::Coercion;
use super::inferred_type::{InferredType, get_signature};
use super::program::TYPE_NAMES;
use super::{arithmetic, library};
use crate::diagnostics::{Error, Result};
use crate::row::fold_name;

const ROW: &str = "row";
const FILE_NAME: &str = "fileName";
const ROW_NUMBER: &str = "rowNumber";

/// One reference to a column, `fileName()` or `rowNumber()` in an expression.
pub struct Slot {
    /// `None` denotes the file name, or the row number if `coercion` is `Coercion::RowNumber`.
    pub column: Option<String>,
    pub coercion: Coercion,
    /// True if the expression guards its use of the column, so rows without the column are not rejected.
    pub is_optional: bool,
}

/// Parses a slot variable such as `#3`. No user identifier can begin with `#`.
pub fn parse_slot_index(variable: &str) -> Option<usize> {
    variable.strip_prefix('#')?.parse().ok()
}

/// Rewrites `tree` in place and returns its slots. `result_coercion` applies to a cell that is the result.
pub fn replace_columns_with_slots(tree: &mut IdedExpr, result_coercion: Coercion) -> Result<Vec<Slot>> {
    let mut rewriter = Rewriter { has_type_names: tree.references().has_function("type"), ..Rewriter::default() };
    let inferred_type = rewriter.visit_node(tree)?;
    if result_coercion == Coercion::Boolean
        && inferred_type.get_coercion().is_some_and(|coercion| coercion != result_coercion)
    {
        return Err(Error::new("does not evaluate to true or false", "use a comparison, such as \"amount > 0\""));
    }
    rewriter.apply_coercion(&inferred_type, result_coercion);
    let mut slots = rewriter.slots;
    let get_folded_name = |slot: &Slot| slot.column.as_deref().map(fold_name);
    let presence_tested_columns: Vec<_> =
        slots.iter().filter(|slot| slot.coercion == Coercion::Presence).map(get_folded_name).collect();
    slots.iter_mut().for_each(|slot| slot.is_optional |= presence_tested_columns.contains(&get_folded_name(slot)));
    Ok(slots)
}

#[derive(Default)]
struct Rewriter {
    slots: Vec<Slot>,
    /// The variables of the macros that enclose the current node.
    bound_variables: Vec<String>,
    /// True if the expression calls `type`, so that `int` and `string` are type names, not columns.
    has_type_names: bool,
}

impl Rewriter {
    fn allocate_slot(&mut self, node: &mut IdedExpr, column: Option<String>, coercion: Coercion) -> InferredType {
        node.expr = Expr::Ident(format!("#{}", self.slots.len()));
        self.slots.push(Slot { column, coercion, is_optional: false });
        InferredType::Cells(vec![self.slots.len() - 1])
    }

    fn apply_coercion(&mut self, inferred_type: &InferredType, requested: Coercion) {
        let InferredType::Cells(slots) = inferred_type else { return };
        for &slot in slots {
            let coercion = &mut self.slots[slot].coercion;
            *coercion = match (*coercion, requested) {
                (Coercion::NumberOrText, Coercion::Number | Coercion::Double) => Coercion::Double,
                (Coercion::NumberOrText, requested) if requested != Coercion::Text => Coercion::NumberOrText,
                _ => requested,
            };
        }
    }

    fn visit_with_coercion(&mut self, node: &mut IdedExpr, coercion: Coercion) -> Result<InferredType> {
        self.visit_node(node).inspect(|inferred_type| self.apply_coercion(inferred_type, coercion))
    }

    fn is_row(&self, node: &IdedExpr) -> bool {
        matches!(&node.expr, Expr::Ident(name) if name == ROW && !self.bound_variables.contains(name))
    }

    fn visit_node(&mut self, node: &mut IdedExpr) -> Result<InferredType> {
        Ok(match &mut node.expr {
            Expr::Literal(LiteralValue::Int(_) | LiteralValue::UInt(_)) => InferredType::Int,
            Expr::Literal(LiteralValue::Double(_)) => InferredType::Double,
            Expr::Literal(LiteralValue::String(_)) => InferredType::Text,
            Expr::Literal(LiteralValue::Boolean(_)) => InferredType::Boolean,
            Expr::Literal(LiteralValue::Null) => InferredType::Null,
            Expr::Literal(_) => InferredType::Unknown,
            Expr::Ident(name) if self.bound_variables.contains(name) => InferredType::Unknown,
            Expr::Ident(name) if self.has_type_names && TYPE_NAMES.contains(&name.as_str()) => InferredType::Unknown,
            Expr::Ident(name) => {
                let name = name.clone();
                self.allocate_slot(node, Some(name), Coercion::TextOrJson)
            }
            Expr::Select(select) if self.is_row(&select.operand) => {
                let (name, is_presence_test) = (Some(select.field.clone()), select.test);
                let cell = self.allocate_slot(
                    node,
                    name,
                    if is_presence_test { Coercion::Presence } else { Coercion::TextOrJson },
                );
                if is_presence_test { InferredType::Boolean } else { cell }
            }
            Expr::Select(select) => {
                self.visit_with_coercion(&mut select.operand, Coercion::Json)?;
                if select.test { InferredType::Boolean } else { InferredType::Unknown }
            }
            Expr::List(list) => {
                let items = list.elements.iter_mut().map(|item| self.visit_with_coercion(item, Coercion::SourceType));
                let first_type = items.collect::<Result<Vec<_>>>()?.into_iter().next();
                InferredType::List(Box::new(first_type.unwrap_or(InferredType::Unknown)))
            }
            Expr::Map(map) => {
                for entry in &mut map.entries {
                    if let EntryExpr::MapEntry(entry) = &mut entry.expr {
                        self.visit_with_coercion(&mut entry.key, Coercion::Text)?;
                        self.visit_with_coercion(&mut entry.value, Coercion::SourceType)?;
                    }
                }
                InferredType::List(Box::new(InferredType::Unknown))
            }
            Expr::Comprehension(comprehension) => self.visit_comprehension(comprehension)?,
            Expr::Call(call) => match (call.func_name.as_str(), &call.args[..]) {
                (FILE_NAME, []) if call.target.is_none() => {
                    self.allocate_slot(node, None, Coercion::Text);
                    InferredType::Text
                }
                (ROW_NUMBER, []) if call.target.is_none() => {
                    self.allocate_slot(node, None, Coercion::RowNumber);
                    InferredType::Int
                }
                (op::INDEX, [row, key]) if self.is_row(row) => {
                    let name = get_column_name(key)?;
                    self.allocate_slot(node, Some(name), Coercion::TextOrJson)
                }
                (op::IN, [key, row]) if self.is_row(row) => {
                    let name = get_column_name(key)?;
                    self.allocate_slot(node, Some(name), Coercion::Presence);
                    InferredType::Boolean
                }
                _ => self.visit_call(call)?,
            },
            Expr::Struct(_) | Expr::Unspecified => {
                return Err(Error::new("builds a message, which is not a column type", "write a map: {'a': b}"));
            }
        })
    }

    fn visit_comprehension(&mut self, comprehension: &mut ComprehensionExpr) -> Result<InferredType> {
        self.visit_with_coercion(&mut comprehension.iter_range, Coercion::Json)?;
        let accumulator_type = self.visit_with_coercion(&mut comprehension.accu_init, Coercion::SourceType)?;
        let outer_variable_count = self.bound_variables.len();
        self.bound_variables.extend(
            [comprehension.accu_var.clone(), comprehension.iter_var.clone()]
                .into_iter()
                .chain(comprehension.iter_var2.clone()),
        );
        for operand in [&mut comprehension.loop_cond, &mut comprehension.loop_step, &mut comprehension.result] {
            self.visit_with_coercion(operand, Coercion::SourceType)?;
        }
        self.bound_variables.truncate(outer_variable_count);
        Ok(if accumulator_type == InferredType::Boolean { accumulator_type } else { InferredType::Unknown })
    }

    fn visit_call(&mut self, call: &mut CallExpr) -> Result<InferredType> {
        match (call.func_name.as_str(), &mut call.args[..]) {
            (op::CONDITIONAL, [condition, first, second]) => {
                let branches = self.visit_guarded_operands(condition, [first, second])?;
                Ok(self.unify_branch_types(branches))
            }
            (op::LOGICAL_AND | op::LOGICAL_OR, [left, right]) => {
                let [right] = self.visit_guarded_operands(left, [right])?;
                self.apply_coercion(&right, Coercion::Boolean);
                Ok(InferredType::Boolean)
            }
            (op::LOGICAL_NOT | op::NOT_STRICTLY_FALSE, [operand]) => {
                self.visit_with_coercion(operand, Coercion::Boolean).and(Ok(InferredType::Boolean))
            }
            (op::NEGATE, [operand]) => Ok(match self.visit_with_coercion(operand, Coercion::Double)? {
                InferredType::Cells(_) => InferredType::Double,
                inferred_type => inferred_type,
            }),
            (op::EQUALS | op::NOT_EQUALS, [left, right]) => self.visit_comparison(left, right, false),
            (op::LESS | op::LESS_EQUALS | op::GREATER | op::GREATER_EQUALS, [left, right]) => {
                self.visit_comparison(left, right, true)
            }
            (op::IN, [item, collection]) => {
                let coercion = match self.visit_with_coercion(collection, Coercion::Json)? {
                    InferredType::List(items) => items.get_coercion(),
                    _ => None,
                };
                self.visit_with_coercion(item, coercion.unwrap_or(Coercion::SourceType)).and(Ok(InferredType::Boolean))
            }
            (op::INDEX | op::OPT_INDEX | op::OPT_SELECT, [container, key]) => {
                self.visit_with_coercion(container, Coercion::Json)?;
                self.visit_with_coercion(key, Coercion::SourceType).and(Ok(InferredType::Unknown))
            }
            (operator @ (op::ADD | op::SUBSTRACT | op::MULTIPLY | op::DIVIDE | op::MODULO), [left, right]) => {
                let inferred_type = self.visit_arithmetic(operator, left, right)?;
                match (operator, &inferred_type) {
                    (op::ADD, InferredType::Double | InferredType::Cells(_) | InferredType::Unknown) => {
                        call.func_name = arithmetic::ADD.into()
                    }
                    (op::SUBSTRACT, InferredType::Double) => call.func_name = arithmetic::SUBTRACT.into(),
                    _ => {}
                }
                Ok(inferred_type)
            }
            _ => self.visit_function(call),
        }
    }

    /// If `condition` tests the file name or a column's presence, the columns in `operands` become optional.
    fn visit_guarded_operands<const N: usize>(
        &mut self,
        condition: &mut IdedExpr,
        operands: [&mut IdedExpr; N],
    ) -> Result<[InferredType; N]> {
        let condition_start = self.slots.len();
        self.visit_with_coercion(condition, Coercion::Boolean)?;
        let is_guard_slot =
            |slot: &Slot| matches!((&slot.column, slot.coercion), (None, Coercion::Text) | (_, Coercion::Presence));
        let is_guarded = self.slots[condition_start..].iter().any(is_guard_slot);
        let operands_start = self.slots.len();
        let mut inferred_types = [const { InferredType::Unknown }; N];
        for (inferred_type, operand) in inferred_types.iter_mut().zip(operands) {
            *inferred_type = self.visit_node(operand)?;
        }
        self.slots[operands_start..].iter_mut().for_each(|slot| slot.is_optional |= is_guarded);
        Ok(inferred_types)
    }

    fn unify_branch_types(&mut self, branches: [InferredType; 2]) -> InferredType {
        match branches {
            [InferredType::Cells(first), InferredType::Cells(second)] => InferredType::Cells([first, second].concat()),
            [InferredType::Null, inferred_type] | [inferred_type, InferredType::Null] => inferred_type,
            [cells @ InferredType::Cells(_), inferred_type] | [inferred_type, cells @ InferredType::Cells(_)] => {
                let is_number = inferred_type.get_coercion() == Some(Coercion::Number);
                self.apply_coercion(&cells, inferred_type.get_coercion().unwrap_or(Coercion::SourceType));
                if is_number { InferredType::Number } else { inferred_type }
            }
            [InferredType::Int, InferredType::Double] | [InferredType::Double, InferredType::Int] => {
                InferredType::Number
            }
            [first, second] if first == second => first,
            _ => InferredType::Unknown,
        }
    }

    fn visit_comparison(
        &mut self,
        left: &mut IdedExpr,
        right: &mut IdedExpr,
        is_ordered: bool,
    ) -> Result<InferredType> {
        let (left, right) = (self.visit_comparison_operand(left)?, self.visit_comparison_operand(right)?);
        let is_sum = |inferred_type: &InferredType| matches!(inferred_type, InferredType::Cells(slot_indexes) if self.slots[slot_indexes[0]].coercion == Coercion::NumberOrText);
        let is_numeric = is_ordered || is_sum(&left) || is_sum(&right);
        if left.get_coercion().zip(right.get_coercion()).is_some_and(|(left, right)| left != right) {
            let fix = "convert one side with number(), string() or date()";
            return Err(Error::new("compares values of different types, which are never equal", fix));
        }
        for (operand, other) in [(&left, &right), (&right, &left)] {
            let coercion = match (operand, other) {
                (InferredType::Cells(slot_indexes), InferredType::Cells(other))
                    if slot_indexes.len() + other.len() == 2 =>
                {
                    Coercion::Comparison { other_slot: other[0], is_ordered }
                }
                (_, InferredType::Cells(_)) if is_numeric => Coercion::Number,
                (_, InferredType::Cells(_) | InferredType::Null) => Coercion::Text,
                (_, other) => other.get_coercion().unwrap_or(Coercion::SourceType),
            };
            self.apply_coercion(operand, coercion);
        }
        Ok(InferredType::Boolean)
    }

    fn visit_comparison_operand(&mut self, operand: &mut IdedExpr) -> Result<InferredType> {
        let inferred_type = self.visit_node(operand)?;
        if inferred_type == InferredType::Double && matches!(operand.expr, Expr::Call(_)) {
            wrap_in_call(operand, arithmetic::ROUND);
        }
        Ok(inferred_type)
    }

    /// CEL cannot multiply an int by a double, and a cell may be either, so arithmetic on cells uses doubles.
    fn visit_arithmetic(&mut self, operator: &str, left: &mut IdedExpr, right: &mut IdedExpr) -> Result<InferredType> {
        let inferred_types = [self.visit_node(left)?, self.visit_node(right)?];
        let has_type = |inferred_type: InferredType| inferred_types.contains(&inferred_type);
        let has_cell = inferred_types.iter().any(|inferred_type| matches!(inferred_type, InferredType::Cells(_)));
        let (coercion, result_type) = match &inferred_types {
            [InferredType::Cells(first), InferredType::Cells(second)] if operator == op::ADD => {
                (Coercion::NumberOrText, InferredType::Cells([&first[..], second].concat()))
            }
            [InferredType::Duration, InferredType::Duration] => (Coercion::Timestamp, InferredType::Duration),
            _ if has_type(InferredType::Duration) => (Coercion::Timestamp, InferredType::Timestamp),
            _ if has_type(InferredType::Timestamp) => (Coercion::Timestamp, InferredType::Unknown),
            _ if has_type(InferredType::Text) => (Coercion::Text, InferredType::Text),
            _ if operator == op::MODULO => (Coercion::Number, InferredType::Int),
            [InferredType::Int, InferredType::Int] => (Coercion::Number, InferredType::Int),
            _ if has_type(InferredType::Double)
                || has_type(InferredType::Number)
                || (has_cell && (has_type(InferredType::Int) || operator != op::ADD)) =>
            {
                (Coercion::Double, InferredType::Double)
            }
            _ => (Coercion::NumberOrText, InferredType::Unknown),
        };
        for (inferred_type, operand) in inferred_types.iter().zip([left, right]) {
            self.apply_coercion(inferred_type, coercion);
            if result_type == InferredType::Double
                && matches!(inferred_type, InferredType::Int | InferredType::Number | InferredType::Unknown)
            {
                wrap_in_call(operand, "double");
            }
        }
        Ok(result_type)
    }

    fn visit_function(&mut self, call: &mut CallExpr) -> Result<InferredType> {
        let env = library::get_environment();
        if let Some(Expr::Ident(namespace)) = call.target.as_ref().map(|target| &target.expr)
            && let qualified_name = format!("{namespace}.{}", call.func_name)
            && env.function(&qualified_name).is_some()
        {
            (call.func_name, call.target) = (qualified_name, None);
        }
        if env.function(&call.func_name).is_none() {
            let fix = "use one of CEL's own, or number, date, formatDate, now, sha256, fileName or rowNumber; see docs/reference/steps.md";
            return Err(Error::new(format!("there is no function {}()", call.func_name), fix));
        }
        let (mut first_coercion, result_type) = get_signature(&call.func_name);
        if call.func_name == "number" && call.args.len() == 2 {
            // The decimal separator applies to text only, not to a cell that its source typed as a number.
            first_coercion = Coercion::NumberOrText;
        }
        for (index, argument) in call.target.as_deref_mut().into_iter().chain(&mut call.args).enumerate() {
            let coercion =
                if index == 0 || first_coercion == Coercion::Double { first_coercion } else { Coercion::TextOrJson };
            if self.visit_with_coercion(argument, coercion)? == InferredType::Double && call.func_name == "string" {
                call.func_name = library::DECIMAL.into();
            }
        }
        if call.func_name == "matches" {
            compile_pattern(call)?;
        }
        Ok(result_type)
    }
}

fn wrap_in_call(node: &mut IdedExpr, function: &str) {
    let args = vec![std::mem::take(node)];
    node.expr = Expr::Call(CallExpr { func_name: function.into(), target: None, args });
}

fn get_string_literal(node: &IdedExpr) -> Option<&str> {
    if let Expr::Literal(LiteralValue::String(text)) = &node.expr { Some(text.inner()) } else { None }
}

fn get_column_name(key: &IdedExpr) -> Result<String> {
    let create_error = || Error::new("a column name must be a string literal", "write it as row['Unit price']");
    get_string_literal(key).map(str::to_owned).ok_or_else(create_error)
}

fn compile_pattern(call: &mut CallExpr) -> Result<()> {
    let Some(last_argument) = call.args.last_mut() else { return Ok(()) };
    let Some(pattern) = get_string_literal(last_argument) else { return Ok(()) };
    let pattern_index = library::compile_pattern(pattern).map_err(|error| {
        let cause = error.to_string().lines().last().unwrap_or_default().to_owned();
        Error::new(format!("'{pattern}' is not a regular expression ({cause})"), "correct the pattern")
    })?;
    last_argument.expr = Expr::Literal(LiteralValue::Int((pattern_index as i64).into()));
    call.args.splice(..0, call.target.take().map(|target| *target));
    call.func_name = library::MATCHES_COMPILED.into();
    Ok(())
}
