//! CEL expressions over a response: `status`, `headers`, `body` and, for a batch's results, `item`.

use std::collections::HashMap;
use std::sync::OnceLock;

use cel::common::types::{CelBool, CelDouble, CelInt, CelList, CelMap, CelMapKey, CelNull, CelString, CelUInt};
use cel::common::value::{CowVal, Val};
use cel::context::VariableResolver;
use cel::{ExecutionError, IdedExpr};
use serde_json::Value;

use crate::clients::http::BufferedResponse;
use crate::config::Setting;
use crate::diagnostics::text;
use crate::mapping::{get_environment, program};

/// The variables that are available in `response.rules` and `response.items.list`.
pub const RESPONSE_VARIABLES: &[&str] = &["status", "headers", "body"];
/// The variables that are available in the expressions that are evaluated for each item.
pub const ITEM_VARIABLES: &[&str] = &["status", "headers", "body", "item"];

/// A compiled expression whose variable and function names are validated.
pub struct Expression {
    source: String,
    tree: IdedExpr,
}

/// A run-time failure of an expression. `message` includes the expression's source.
pub struct EvaluationError {
    pub message: String,
    /// The expression read a field, a key or an index that the response does not have.
    pub is_missing_field: bool,
}

impl Expression {
    /// Returns `None` if `setting` is unset, or after reporting a syntax error or a name outside `variables`.
    pub fn parse(setting: &Setting, variables: &[&str]) -> Option<Self> {
        let source = setting.get_text()?;
        let fix = format!("write a CEL expression over {}, such as \"status == 409\"", variables.join(", "));
        let tree = compile_expression(&source, variables).inspect_err(|cause| setting.report_error(cause, fix)).ok()?;
        Some(Self { source, tree })
    }

    /// Returns every quoted string of the source, among other substrings.
    pub fn split_at_quotes(&self) -> impl Iterator<Item = &str> {
        self.source.split(['\'', '"'])
    }

    /// `convert` returns `None` for a result that is not of `expected_type`.
    pub fn evaluate_value<T>(
        &self,
        variables: &dyn VariableResolver,
        expected_type: &str,
        convert: impl FnOnce(&dyn Val) -> Option<T>,
    ) -> Result<T, EvaluationError> {
        let context = program::create_context(variables);
        let build_error = |cause: &str, is_missing_field| EvaluationError {
            message: format!("\"{}\": {}", self.source, text::truncate_text(cause, 200)),
            is_missing_field,
        };
        let value = program::evaluate_tree(&self.tree, &context)
            .map_err(|error| build_error(&error.to_string(), is_missing_field(&error)))?;
        convert(value.as_ref()).ok_or_else(|| {
            build_error(
                &format!("the result has the type {}, expected {expected_type}", value.get_type().name()),
                false,
            )
        })
    }

    /// Fails if the result is not a boolean.
    pub fn evaluate_condition(&self, variables: &dyn VariableResolver) -> Result<bool, EvaluationError> {
        self.evaluate_value(variables, "bool", |value| value.downcast_ref::<CelBool>().map(|boolean| *boolean.inner()))
    }
}

/// Unknown names are errors here, because at run time they would hold the listener at its first response.
fn compile_expression(source: &str, variables: &[&str]) -> Result<IdedExpr, String> {
    let environment = get_environment();
    let tree = program::parse_source(source).map_err(|error| error.to_string())?;
    let references = tree.references();
    let (names, functions) = (references.variables(), references.functions());
    // In `math.abs(x)`, the parser sees a variable `math` and a function `abs`.
    let is_qualified =
        |namespace: &str, function: &str| environment.function(&format!("{namespace}.{function}")).is_some();
    let is_known_name = |name: &str| {
        variables.contains(&name)
            || functions.iter().any(|function| is_qualified(name, function))
            || (references.has_function("type") && program::TYPE_NAMES.contains(&name))
    };
    let is_known_function = |function: &str| {
        !function.starts_with(char::is_alphabetic)
            || environment.function(function).is_some()
            || names.iter().any(|name| is_qualified(name, function))
    };
    if let Some(name) = names.iter().find(|name| !is_known_name(name)) {
        return Err(format!("has the unknown variable `{name}`"));
    }
    if let Some(function) = functions.iter().find(|function| !is_known_function(function)) {
        return Err(format!("has the unknown function `{function}`"));
    }
    Ok(tree)
}

/// Text, null and lists have no fields, so `body.error` is also missing in an empty or plain-text body.
fn is_missing_field(error: &ExecutionError) -> bool {
    match error {
        ExecutionError::NoSuchKey(_) | ExecutionError::IndexOutOfBounds(_) => true,
        ExecutionError::NoSuchOverload(overload) => matches!(overload.function(), "_._" | "_[_]"),
        _ => false,
    }
}

/// Converts the headers and the body when an expression first reads them.
pub struct ResponseVariables<'a> {
    response: &'a BufferedResponse,
    /// Additional spellings of header names, besides the lower-case name.
    header_aliases: &'a [String],
    headers: OnceLock<CelMap<'static>>,
    body: OnceLock<Box<dyn Val>>,
}

impl<'a> ResponseVariables<'a> {
    /// Each of `header_aliases` that names a header of `response` is added as a key of `headers`.
    pub fn new(response: &'a BufferedResponse, header_aliases: &'a [String]) -> Self {
        Self { response, header_aliases, headers: OnceLock::new(), body: OnceLock::new() }
    }

    fn convert_headers(&self) -> CelMap<'static> {
        let headers = &self.response.headers;
        let names = headers.keys().map(|name| name.as_str()).chain(self.header_aliases.iter().map(String::as_str));
        let entries = names.filter(|name| headers.contains_key(*name)).map(|name| {
            let values: Vec<_> =
                headers.get_all(name).iter().map(|value| String::from_utf8_lossy(value.as_bytes())).collect();
            (CelMapKey::from(name.to_owned()), convert_to_cel(values.join(", ").into()))
        });
        entries.collect::<HashMap<_, _>>().into()
    }

    fn convert_body(&self) -> Box<dyn Val> {
        let text = self.response.decode_text();
        convert_to_cel(serde_json::from_str(&text).unwrap_or_else(|_| text.into_owned().into()))
    }
}

impl VariableResolver for ResponseVariables<'_> {
    fn resolve<'b>(&'b self, name: &str) -> Option<CowVal<'b, 'b>> {
        match name {
            "status" => Some(CowVal::owned(CelInt::from(i64::from(self.response.status.as_u16())))),
            "headers" => Some(CowVal::Borrowed(self.headers.get_or_init(|| self.convert_headers()))),
            // An incomplete body is undefined, which fails every expression that depends on it.
            "body" if self.response.body_error.is_none() => {
                Some(CowVal::Borrowed(self.body.get_or_init(|| self.convert_body()).as_ref()))
            }
            _ => None,
        }
    }
}

/// Resolves `item` in addition to the variables of `response`.
pub struct ItemVariables<'a> {
    pub response: &'a ResponseVariables<'a>,
    pub item: &'a dyn Val,
}

impl VariableResolver for ItemVariables<'_> {
    fn resolve<'b>(&'b self, name: &str) -> Option<CowVal<'b, 'b>> {
        if name == "item" { Some(CowVal::Borrowed(self.item)) } else { self.response.resolve(name) }
    }
}

fn convert_to_cel(value: Value) -> Box<dyn Val> {
    match value {
        Value::Null => Box::new(CelNull),
        Value::Bool(boolean) => Box::new(CelBool::from(boolean)),
        Value::Number(number) => match (number.as_i64(), number.as_u64()) {
            (Some(signed), _) => Box::new(CelInt::from(signed)),
            (None, Some(unsigned)) => Box::new(CelUInt::from(unsigned)),
            (None, None) => Box::new(CelDouble::from(number.as_f64().unwrap_or(f64::NAN))),
        },
        Value::String(text) => Box::new(CelString::from(text)),
        Value::Array(items) => Box::new(CelList::from(Vec::from_iter(items.into_iter().map(convert_to_cel)))),
        Value::Object(members) => {
            let entries = members.into_iter().map(|(name, value)| (CelMapKey::from(name), convert_to_cel(value)));
            Box::new(CelMap::from(entries.collect::<HashMap<_, _>>()))
        }
    }
}

/// Converts `value` for messages. Members are sorted by name, and a value without a JSON type becomes null.
pub fn convert_to_json(value: &dyn Val) -> Value {
    if let Some(list) = value.downcast_ref::<CelList>() {
        return list.inner().iter().map(|item| convert_to_json(item.as_ref())).collect();
    }
    if let Some(map) = value.downcast_ref::<CelMap>() {
        let mut members = serde_json::Map::new();
        for (key, member) in map.inner() {
            let key = convert_to_json(key.inner());
            members
                .insert(key.as_str().map_or_else(|| key.to_string(), str::to_owned), convert_to_json(member.as_ref()));
        }
        members.sort_keys();
        return members.into();
    }
    match cel::Value::try_from(value) {
        Ok(cel::Value::Bool(boolean)) => boolean.into(),
        Ok(cel::Value::Int(number)) => number.into(),
        Ok(cel::Value::UInt(number)) => number.into(),
        Ok(cel::Value::Float(number)) => number.into(),
        Ok(cel::Value::String(text)) => text.as_str().into(),
        _ => Value::Null,
    }
}
