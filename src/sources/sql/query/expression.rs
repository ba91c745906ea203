//! Pattern matching on expressions.

use sqlparser::ast::{
    BinaryOperator, DataType, Expr, Function, FunctionArg, FunctionArgExpr, FunctionArguments, Ident, InTarget,
    ObjectName, Query, TableFactor, Value, ValueWithSpan, VisitMut,
};

use super::tokens::{SqlToken, get_token_index};
use super::walk::{WalkEvent, walk_tree};

/// Returns the expression inside any number of enclosing parentheses.
pub fn strip_brackets(mut expr: &Expr) -> &Expr {
    while let Expr::Nested(inner) = expr {
        expr = inner;
    }
    expr
}

/// The operands of a chain of `operator`, or else the expression itself.
pub fn split_operands<'a>(expr: &'a Expr, operator: &BinaryOperator) -> Vec<&'a Expr> {
    let (mut pending_expressions, mut operands) = (vec![expr], Vec::new());
    while let Some(expr) = pending_expressions.pop() {
        match strip_brackets(expr) {
            Expr::BinaryOp { left, op, right } if op == operator => pending_expressions.extend([&**right, &**left]),
            operand => operands.push(operand),
        }
    }
    operands
}

/// Returns the identifier in lower case and without quotes, for comparison.
pub fn fold_identifier(identifier: &Ident) -> String {
    identifier.value.to_lowercase()
}

/// The last part of a qualified name, in lower case.
pub fn get_base_name(name: &ObjectName) -> String {
    name.0.last().and_then(|part| part.as_ident()).map(fold_identifier).unwrap_or_default()
}

/// The qualifier and the name of a column reference, in lower case.
pub fn get_column(expr: &Expr) -> Option<(Option<String>, String)> {
    match strip_brackets(expr) {
        Expr::Identifier(name) => Some((None, fold_identifier(name))),
        Expr::CompoundIdentifier(parts) => {
            let [qualifier, name] = parts.last_chunk()?;
            Some((Some(fold_identifier(qualifier)), fold_identifier(name)))
        }
        _ => None,
    }
}

/// Builds the unquoted column reference `qualifier.name`.
pub fn build_column(qualifier: &str, name: &str) -> Expr {
    Expr::CompoundIdentifier(vec![Ident::new(qualifier), Ident::new(name)])
}

/// The expression's text without qualifiers, quotes and letter case, and the qualifier of each column in it.
pub fn normalize_expression(expr: &Expr) -> (String, Vec<Option<String>>) {
    let (mut expr, mut qualifiers) = (strip_brackets(expr).clone(), Vec::new());
    walk_tree(&mut expr, &mut |event| {
        if let WalkEvent::ExitExpr(part) = event
            && !matches!(part, Expr::Nested(_))
            && let Some((qualifier, name)) = get_column(part)
        {
            qualifiers.push(qualifier);
            *part = Expr::Identifier(Ident::new(name));
        }
    });
    (expr.to_string().to_lowercase(), qualifiers)
}

/// Appends `expr` unless an element has the same SQL text. `==` would compile a comparison of every node type.
pub fn push_distinct(expressions: &mut Vec<Expr>, expr: &Expr) {
    let text = expr.to_string();
    if expressions.iter().map(Expr::to_string).all(|other_text| other_text != text) {
        expressions.push(expr.clone());
    }
}

/// The name and the positional arguments of a call that is not over a window.
pub fn get_call(expr: &Expr) -> Option<(String, Vec<&Expr>)> {
    let Expr::Function(Function { name, args: FunctionArguments::List(list), over: None, .. }) = strip_brackets(expr)
    else {
        return None;
    };
    let arguments = list.args.iter().filter_map(|argument| match argument {
        FunctionArg::Unnamed(FunctionArgExpr::Expr(expr)) => Some(expr),
        _ => None,
    });
    Some((get_base_name(name), arguments.collect()))
}

fn get_cast(expr: &Expr) -> Option<(&Expr, &DataType)> {
    match strip_brackets(expr) {
        Expr::Cast { expr, data_type, .. } | Expr::Convert { expr, data_type: Some(data_type), .. } => {
            Some((expr, data_type))
        }
        _ => None,
    }
}

/// The operand of an expression that rounds down, such as `date_trunc('hour', created)`. It is never below the result.
pub fn get_truncated_operand(expr: &Expr) -> Option<&Expr> {
    use DataType::{BigInt, Date, Int, Int8, Integer, Signed, Timestamp, Unsigned};
    if let Some((operand, data_type)) = get_cast(expr) {
        // Any other cast may round up.
        let is_exact = matches!(data_type, Date | Timestamp(None, _) | Signed | Unsigned)
            || matches!(data_type, Int(_) | Integer(_) | BigInt(_) | Int8(_));
        return (is_exact || get_truncated_operand(operand).is_some()).then_some(operand);
    }
    let is_truncating_format = |format: &Expr| {
        let format = format.to_string();
        format.starts_with("'%Y-%m-") && !format.replace("-01", "").contains(|digit| ('1'..='9').contains(&digit))
    };
    let (name, arguments) = get_call(expr)?;
    match (name.as_str(), &arguments[..]) {
        ("date" | "datetime", &[operand])
        | ("date_trunc" | "datetrunc" | "date_bin" | "time_bucket", &[_, operand, ..]) => Some(operand),
        ("strftime", &[format, operand]) | ("date_format", &[operand, format]) if is_truncating_format(format) => {
            Some(operand)
        }
        _ => None,
    }
}

/// The operand of an expression that only changes its type.
pub fn get_converted_operand(expr: &Expr) -> Option<&Expr> {
    get_cast(expr).map(|(operand, _)| operand).or_else(|| {
        let (name, arguments) = get_call(expr)?;
        match (name.as_str(), &arguments[..]) {
            ("date" | "datetime" | "timestamp" | "julianday" | "unixepoch" | "unix_timestamp", &[operand])
            | ("to_timestamp" | "to_date" | "str_to_date", &[operand, _]) => Some(operand),
            _ => None,
        }
    })
}

/// True for a cast to DATE or a call of `date`, which discard the time of day.
pub fn is_date_conversion(expr: &Expr) -> bool {
    get_cast(expr).is_some_and(|(_, data_type)| matches!(data_type, DataType::Date))
        || get_call(expr).is_some_and(|(name, _)| name == "date")
}

/// The expressions of which `expr` selects one, as GREATEST, COALESCE and CASE do; or else `expr` itself.
pub fn get_alternatives(expr: &Expr) -> Vec<&Expr> {
    let operands = match (strip_brackets(expr), get_call(expr)) {
        (Expr::Case { conditions, else_result, .. }, _) => {
            conditions.iter().map(|branch| &branch.result).chain(else_result.as_deref()).collect()
        }
        (_, Some((name, arguments)))
            if arguments.len() > 1 && ["greatest", "max", "coalesce", "ifnull", "isnull"].contains(&name.as_str()) =>
        {
            arguments
        }
        (expr, _) => return vec![expr],
    };
    operands.into_iter().flat_map(get_alternatives).collect()
}

fn get_value_placeholder(value: &ValueWithSpan, tokens: &[SqlToken]) -> Option<usize> {
    get_token_index(value.span).filter(|&index| tokens[index].placeholder.is_some())
}

/// The token index of the placeholder whose value `expr` has, after any conversion.
pub fn get_placeholder(expr: &Expr, tokens: &[SqlToken]) -> Option<usize> {
    match (strip_brackets(expr), get_call(expr)) {
        (Expr::Value(value), _) => get_value_placeholder(value, tokens),
        (Expr::TypedString(literal), _) => get_value_placeholder(&literal.value, tokens),
        // A placeholder is never NULL.
        (_, Some((name, arguments))) if ["coalesce", "ifnull", "isnull"].contains(&name.as_str()) => {
            get_placeholder(arguments.first()?, tokens)
        }
        _ => get_placeholder(get_converted_operand(expr)?, tokens),
    }
}

/// True for a numeric literal whose text equals `expected_digits`.
pub fn is_number(expr: &Expr, expected_digits: &str) -> bool {
    matches!(strip_brackets(expr), Expr::Value(ValueWithSpan { value: Value::Number(digits, _), .. }) if digits == expected_digits)
}

/// The placeholders, calls and subqueries of a syntax node, excluding those inside its subqueries.
#[derive(Default)]
pub struct NodeContents {
    /// Token indexes.
    pub placeholders: Vec<usize>,
    pub calls: Vec<Function>,
    /// The subqueries in expressions, each with its left operand if it follows IN.
    pub subqueries: Vec<(Query, Option<Expr>)>,
}

/// Traverses `node`. `tokens` are those from which its tree was parsed.
pub fn find_contents(node: &(impl VisitMut + Clone), tokens: &[SqlToken]) -> NodeContents {
    let mut collector = ContentCollector::default();
    walk_tree(&mut node.clone(), &mut |event| collector.handle_event(event, tokens));
    collector.contents
}

#[derive(Default)]
struct ContentCollector {
    contents: NodeContents,
    query_depth: usize,
    /// Derived tables and the operands of IN, which are recognized at their parent node.
    handled_queries: Vec<*const Query>,
}

impl ContentCollector {
    fn handle_event(&mut self, event: WalkEvent, tokens: &[SqlToken]) {
        match event {
            WalkEvent::EnterQuery(query) => {
                if self.query_depth == 0 && !self.handled_queries.contains(&std::ptr::from_ref(query)) {
                    self.contents.subqueries.push((query.clone(), None));
                }
                self.query_depth += 1;
            }
            WalkEvent::ExitQuery => self.query_depth -= 1,
            _ if self.query_depth > 0 => {}
            WalkEvent::TableFactor(TableFactor::Derived { subquery, .. }) => {
                self.handled_queries.push(&raw const **subquery)
            }
            WalkEvent::EnterExpr(Expr::In { expr, target: InTarget::Subquery(subquery), .. }) => {
                self.handled_queries.push(&raw const **subquery);
                self.contents.subqueries.push(((**subquery).clone(), Some((**expr).clone())));
            }
            WalkEvent::EnterExpr(Expr::Function(function)) => self.contents.calls.push(function.clone()),
            WalkEvent::Value(value) => self.contents.placeholders.extend(get_value_placeholder(value, tokens)),
            _ => {}
        }
    }
}
