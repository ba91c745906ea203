//! Addition, subtraction and comparison with decimal rounding, which removes binary floating-point error.

use cel::ExecutionError;
use cel::common::types::{CelDouble, CelString};
use cel::common::value::CowVal;

use super::coercion;

/// Replaces `+` if an operand is a cell or a double.
pub const ADD: &str = "@add";
/// Replaces `-` if the result is a double.
pub const SUBTRACT: &str = "@subtract";
/// Wraps a computed double in a comparison, so that 1.1 * 3 equals 3.3.
pub const ROUND: &str = "@round";

const AMBIGUOUS_ADDITION_MESSAGE: &str =
    "two texts that are numbers could be added or joined; write number(a) + b to add, or string(a) + b to join";

fn as_double(value: &CowVal) -> Option<f64> {
    value.downcast_ref::<CelDouble>().map(|number| *number.inner())
}

/// Rounds `value` at the 15th significant digit of `magnitude`.
fn round_to_precision<'b, 'v>(value: f64, magnitude: f64) -> FunctionResult<'b, 'v> {
    let decimal_count = 14.0 - magnitude.log10().floor();
    // Only the powers of ten from 10^0 to 10^22 are exact in a double.
    let scale = (0.0..=22.0).contains(&decimal_count).then(|| 10_f64.powi(decimal_count as i32));
    Ok(CowVal::owned(CelDouble::from(scale.map_or(value, |scale| (value * scale).round() / scale))))
}

/// Rounds to the precision of the larger operand. Otherwise 100.1 - 100 would be 0.0999999999999943.
fn add_doubles<'b, 'v>(left: f64, right: f64) -> FunctionResult<'b, 'v> {
    round_to_precision(left + right, left.abs().max(right.abs()))
}

/// Implements `ADD`. Fails if both operands are numeric strings, because the operation is then ambiguous.
pub fn add_values<'b, 'v>(operands: Vec<CowVal<'b, 'v>>) -> FunctionResult<'b, 'v> {
    let (left, right) = (&operands[0], &operands[1]);
    if let Some((left, right)) = as_double(left).zip(as_double(right)) {
        return add_doubles(left, right);
    }
    // Numeric strings may be amounts to add, or an area code and a phone number to concatenate.
    let is_numeric_string =
        |operand: &CowVal| operand.downcast_ref::<CelString>().is_some_and(|text| coercion::is_numeric(text.inner()));
    if operands.iter().all(is_numeric_string) {
        return Err(ExecutionError::function_error("+", AMBIGUOUS_ADDITION_MESSAGE));
    }
    let adder = left.as_adder().ok_or_else(|| ExecutionError::function_error("+", "these values cannot be added"))?;
    Ok(CowVal::Owned(adder.add(right.as_ref())?.into_owned()))
}

/// Implements `SUBTRACT`. Fails unless both operands are doubles.
pub fn subtract_values<'b, 'v>(operands: Vec<CowVal<'b, 'v>>) -> FunctionResult<'b, 'v> {
    let numbers = as_double(&operands[0]).zip(as_double(&operands[1]));
    let (left, right) = numbers.ok_or_else(|| ExecutionError::function_error("-", "both operands must be numbers"))?;
    add_doubles(left, -right)
}

/// Implements `ROUND`: rounds a double to 15 significant digits, and returns any other value unchanged.
pub fn round_value<'b, 'v>(mut arguments: Vec<CowVal<'b, 'v>>) -> FunctionResult<'b, 'v> {
    match as_double(&arguments[0]) {
        Some(value) => round_to_precision(value, value.abs()),
        None => Ok(arguments.remove(0)),
    }
}

/// The return type of a CEL function implementation.
pub type FunctionResult<'b, 'v> = Result<CowVal<'b, 'v>, ExecutionError>;
