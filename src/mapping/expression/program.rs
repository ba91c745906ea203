//! Compiles and runs CEL source text. Expressions over rows and over HTTP responses share these functions.

use std::panic::{AssertUnwindSafe, catch_unwind};

use cel::common::value::CowVal;
use cel::context::VariableResolver;
use cel::{Context, ExecutionError, IdedExpr};

use super::library::get_environment;
use crate::diagnostics::text;

/// The message of a panic during an evaluation.
pub const INTERNAL_ERROR: &str = "internal error; please report this as a bug";
/// The identifiers that denote types in an expression that calls `type`.
pub const TYPE_NAMES: [&str; 9] = ["int", "uint", "double", "bool", "string", "bytes", "list", "map", "null_type"];

/// The reason why source text cannot be parsed. The message continues the name of a setting.
#[derive(Debug, thiserror::Error)]
pub enum SyntaxError {
    #[error("nests or chains more than 96 operations")]
    TooDeep,
    #[error("is not a CEL expression, {}", text::truncate_text(.0, 160))]
    Invalid(String),
}

/// Returns the syntax tree of `source`, or its first error.
pub fn parse_source(source: &str) -> Result<IdedExpr, SyntaxError> {
    let program = get_environment().compile(source).map_err(|errors| match errors.errors.first() {
        // The `cel` crate has no error kinds.
        Some(error) if error.msg.contains("Recursion limit") => SyntaxError::TooDeep,
        error => SyntaxError::Invalid(
            error.map(|error| format!("at character {}: {}", error.pos.1, error.msg)).unwrap_or_default(),
        ),
    })?;
    Ok(program.expression().clone())
}

/// Returns a context with rowcast's functions, in which `variables` resolves every identifier.
pub fn create_context<'a>(variables: &'a dyn VariableResolver) -> Context<'a, 'a> {
    let mut context = Context::with_env(get_environment().clone());
    context.set_variable_resolver(variables);
    context
}

/// Converts a panic in the `cel` crate to an error, since it would stop the listener again after every restart.
#[inline]
pub fn evaluate_tree<'b, 'v>(
    tree: &'b IdedExpr,
    context: &'b Context<'_, 'v>,
) -> Result<CowVal<'b, 'v>, ExecutionError> {
    catch_unwind(AssertUnwindSafe(|| cel::Value::resolve_val(tree, context)))
        .unwrap_or_else(|_| Err(ExecutionError::function_error("CEL", INTERNAL_ERROR)))
}
