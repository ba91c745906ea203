//! Compiles a CEL expression, and evaluates it on rows.

use std::sync::atomic::{AtomicUsize, Ordering};

use cel::common::types::{CelBool, CelInt, CelNull, CelString};
use cel::common::value::{CowVal, Val};
use cel::context::VariableResolver;
use cel::{Context, ExecutionError, IdedExpr};

use super::coercion::Coercion;
use super::program::{self, SyntaxError};
use super::result;
use super::rewrite::{self, Slot};
use crate::config::Setting;
use crate::contracts::{ColumnAccess, ColumnView, FileCondition};
use crate::diagnostics::{Error, text};
use crate::row::{Batch, Value, ValueKind};

const MAX_SOURCE_BYTES: usize = 4000;
const SYNTAX_FIX: &str = "write operators as ==, && and ||, text as 'pro', and a name with spaces as row['Unit price']";
const SPLIT_EXPRESSION_FIX: &str = "split it into several expressions";

/// A compiled expression, which is independent of any schema.
pub struct Expression {
    pub source: String,
    tree: IdedExpr,
    slots: Vec<Slot>,
}

impl Expression {
    /// Compiles an expression of any result type. Returns `None` if `setting` is unset or invalid.
    pub fn parse_value(setting: &Setting) -> Option<Self> {
        Self::parse(setting, Coercion::Verbatim)
    }

    /// Compiles a boolean expression. Returns `None` if `setting` is unset or invalid.
    pub fn parse_condition(setting: &Setting) -> Option<Self> {
        Self::parse(setting, Coercion::Boolean)
    }

    fn parse(setting: &Setting, result_coercion: Coercion) -> Option<Self> {
        Self::compile_source(&setting.get_text()?, result_coercion)
            .map_err(|error| setting.report_error(error.message, error.fix))
            .ok()
    }

    pub(super) fn compile_source(source: &str, result_coercion: Coercion) -> Result<Self, Error> {
        if source.len() > MAX_SOURCE_BYTES {
            return Err(Error::new(format!("is longer than {MAX_SOURCE_BYTES} bytes"), SPLIT_EXPRESSION_FIX));
        }
        let mut tree = program::parse_source(source).map_err(|error| match error {
            SyntaxError::TooDeep => Error::new(error, SPLIT_EXPRESSION_FIX),
            SyntaxError::Invalid(_) => Error::new(error, SYNTAX_FIX),
        })?;
        let slots = rewrite::replace_columns_with_slots(&mut tree, result_coercion)?;
        Ok(Self { source: source.trim().to_owned(), tree, slots })
    }

    /// Returns the columns that the expression reads, in the order in which `with_evaluator` expects them.
    pub fn iter_column_accesses(&self) -> impl Iterator<Item = ColumnAccess> {
        let to_access =
            |slot: &Slot| Some(ColumnAccess::Read { name: slot.column.clone()?, is_optional: slot.is_optional });
        self.slots.iter().filter_map(to_access)
    }

    /// Calls `callback` with an evaluator over `columns`, in which `None` is a column that the rows lack.
    pub fn with_evaluator<'a, T>(
        &self,
        file_name: &str,
        batch: Option<&'a Batch>,
        columns: &mut impl Iterator<Item = Option<ColumnView<'a>>>,
        callback: impl FnOnce(&Evaluator) -> T,
    ) -> T {
        let cells = self.slots.iter().map(|slot| slot.column.as_ref().and_then(|_| columns.next().flatten())).collect();
        let variables = Variables { slots: &self.slots, cells, file_name, batch, row_index: AtomicUsize::new(0) };
        let context = program::create_context(&variables);
        callback(&Evaluator { tree: &self.tree, variables: &variables, context })
    }
}

impl FileCondition for Expression {
    fn get_source_text(&self) -> &str {
        &self.source
    }

    fn matches_file(&self, file_name: &str) -> Result<bool, String> {
        self.with_evaluator(file_name, None, &mut std::iter::empty(), |evaluator| evaluator.evaluate_condition(0))
    }
}

/// Evaluates an expression for the rows of one batch. Each error is the row's dead letter reason.
pub struct Evaluator<'a> {
    tree: &'a IdedExpr,
    variables: &'a Variables<'a>,
    context: Context<'a, 'a>,
}

impl<'a> Evaluator<'a> {
    fn evaluate_row(&self, row_index: usize) -> Result<CowVal<'_, 'a>, String> {
        self.variables.row_index.store(row_index, Ordering::Relaxed);
        program::evaluate_tree(self.tree, &self.context).map_err(|error| self.variables.format_error(&error))
    }

    /// Fails if the result is not a boolean.
    pub fn evaluate_condition(&self, row_index: usize) -> Result<bool, String> {
        let value = self.evaluate_row(row_index)?;
        let boolean = value.downcast_ref::<CelBool>().map(|boolean| *boolean.inner());
        boolean.ok_or_else(|| format!("the result is a {}, not true or false", value.get_type().name()))
    }

    /// Appends the result to the current row of `output`.
    pub fn write_result(&self, row_index: usize, output: &mut Batch) -> Result<(), String> {
        let value = self.evaluate_row(row_index)?;
        match self.variables.find_unchanged_cell(value.as_ref()) {
            Some(cell) => output.push(cell.kind, cell.text),
            None => result::write_value(value.as_ref(), output)?,
        }
        Ok(())
    }
}

struct Variables<'a> {
    slots: &'a [Slot],
    cells: Vec<Option<ColumnView<'a>>>,
    file_name: &'a str,
    /// `None` in a step's `when`, which is evaluated for a file.
    batch: Option<&'a Batch>,
    /// Atomic only because the `cel` crate requires a resolver that is `Sync`.
    row_index: AtomicUsize,
}

impl<'a> Variables<'a> {
    fn get_cell(&self, slot: usize) -> Option<Value<'a>> {
        match self.slots[slot].column {
            Some(_) => Some(self.cells[slot]?.get(self.row_index.load(Ordering::Relaxed))),
            None => Some(Value { kind: ValueKind::Text, text: self.file_name }),
        }
    }

    fn read_slot(&self, slot: usize) -> Result<CowVal<'a, 'a>, &'static str> {
        let coercion = match self.slots[slot].coercion {
            Coercion::Comparison { other_slot, is_ordered } => {
                Coercion::from_operands(self.get_cell(slot), self.get_cell(other_slot), is_ordered)
            }
            Coercion::RowNumber => return self.read_row_number(),
            coercion => coercion,
        };
        coercion.convert_cell(self.get_cell(slot))
    }

    fn read_row_number(&self) -> Result<CowVal<'a, 'a>, &'static str> {
        let number =
            self.batch.and_then(|batch| batch.get_row(self.row_index.load(Ordering::Relaxed)).get_file_row_number());
        Ok(CowVal::owned(CelInt::from(number.ok_or("is defined only for a row of a file")?.get().cast_signed())))
    }

    /// Returns the cell that `result` borrows unchanged, so that its kind and exact digits are preserved.
    fn find_unchanged_cell(&self, result: &dyn Val) -> Option<Value<'a>> {
        let text = result.downcast_ref::<CelString>()?.as_borrowed().filter(|text| !text.is_empty())?;
        let verbatim_slots = (0..self.slots.len()).filter(|&slot| self.slots[slot].coercion == Coercion::Verbatim);
        verbatim_slots.filter_map(|slot| self.get_cell(slot)).find(|cell| std::ptr::eq(cell.text, text))
    }

    fn format_error(&self, error: &ExecutionError) -> String {
        let format_slot = |slot: usize| {
            if self.slots[slot].coercion == Coercion::RowNumber {
                return Some("rowNumber()".to_owned());
            }
            let name = self.slots[slot].column.as_deref()?;
            Some(match self.get_cell(slot) {
                None => format!("the column \"{name}\""),
                Some(Value { kind: ValueKind::Null, .. }) => format!("{name} = null"),
                Some(cell) => format!("{name} = \"{}\"", text::truncate_text(cell.text, 60)),
            })
        };
        if let ExecutionError::UndeclaredReference(name) = error
            && let Some(slot) = rewrite::parse_slot_index(name)
            && let (Some(slot_description), Err(cause)) = (format_slot(slot), self.read_slot(slot))
        {
            return format!("{slot_description} {cause}");
        }
        let mut values: Vec<String> =
            (0..self.slots.len()).filter(|&slot| self.get_cell(slot).is_some()).filter_map(format_slot).collect();
        values.sort();
        values.dedup();
        let error = match error {
            ExecutionError::FunctionError { function, message } => format!("in {function}, {message}"),
            error => error.to_string(),
        };
        let error = text::truncate_text(&error, 200).into_owned();
        let is_null = |slot: &usize| self.read_slot(*slot).is_ok_and(|value| value.downcast_ref::<CelNull>().is_some());
        let fix = (0..self.slots.len()).filter(is_null).find_map(|slot| {
            let name = self.slots[slot].column.as_deref()?;
            let is_empty_string = self.get_cell(slot)?.kind != ValueKind::Null;
            Some(format!(
                "; {name} has no value, so test for that first: {name} == {}",
                if is_empty_string { "''" } else { "null" }
            ))
        });
        if values.is_empty() {
            error
        } else {
            format!("{error}, with {}{}", values.join(", "), fix.unwrap_or_default())
        }
    }
}

impl VariableResolver for Variables<'_> {
    fn resolve<'b>(&'b self, variable: &str) -> Option<CowVal<'b, 'b>> {
        self.read_slot(rewrite::parse_slot_index(variable)?).ok()
    }
}
