//! Builds the tree of located values from a parsed HOCON document.

use std::path::Path;

use hocon::HoconValue;
use hocon::parser::AstNode;
use hocon::resolver::{self, InternalResolveOptions};

use super::document::{self, Document, LocationTable};
use super::{environment, parser_errors};
use crate::config::node::{ConfigError, Location, Node, Value};

/// Delimits the name of an unset variable. It survives concatenation, and no variable can contain its NUL characters.
const UNSET_MARKER: &str = "\0unset\0";

/// Returns the resolved tree, or the errors that prevent building it.
pub fn load_tree(file: &Path) -> Result<Node, Vec<ConfigError>> {
    let Document { mut root, locations } = Document::from_file(file)?;
    let variables = environment::read_variables(file)?;
    document::visit_nodes(&mut root, &mut |node| {
        if let AstNode::Substitution { segments, .. } = node
            && let [name] = &segments[..]
        {
            environment::register_if_secret(&name.text, &variables);
        }
    });
    let options = InternalResolveOptions::new(variables);
    let root_location = Location { file: file.into(), line: 1 };
    loop {
        let error = match resolver::resolve(root.clone(), &options) {
            Ok(value) => return Ok(convert_value(&value, &root_location, &locations)),
            Err(error) => error,
        };
        if !(error.message.starts_with("could not resolve") && mark_unset_variable(&mut root, error.line)) {
            return Err(vec![parser_errors::convert_resolve_error(
                &error,
                locations.get(error.line).unwrap_or(&root_location),
            )]);
        }
    }
}

/// Replaces the substitution at `location_id`, and all others of the same name, with a marker. False if none is there.
fn mark_unset_variable(root: &mut AstNode, location_id: usize) -> bool {
    let get_required_substitution = |node: &AstNode| match node {
        AstNode::Substitution { segments, optional: false, pos, .. } => {
            Some((segments.iter().map(|segment| segment.text.as_str()).collect::<Vec<_>>().join("."), pos.clone()))
        }
        _ => None,
    };
    let mut missing_name = None;
    document::visit_nodes(root, &mut |node| {
        missing_name =
            missing_name.take().or_else(|| get_required_substitution(node).filter(|(_, pos)| pos.line == location_id));
    });
    let Some((missing_name, _)) = missing_name else { return false };
    document::visit_nodes(root, &mut |node| {
        if let Some((name, pos)) = get_required_substitution(node).filter(|(name, _)| *name == missing_name) {
            let value = hocon::ScalarValue::string(format!("{UNSET_MARKER}{name}{UNSET_MARKER}"));
            *node = AstNode::Scalar { value, pos, separator: false };
        }
    });
    true
}

fn convert_value(value: &HoconValue, location: &Location, locations: &LocationTable) -> Node {
    let value = match value {
        HoconValue::Object(fields) => {
            let convert_field = |(key, value): (&String, &HoconValue)| {
                let own_location =
                    fields.get(&document::build_label_key(key)).and_then(|label| locations.resolve_label(label));
                locations
                    .resolve_label(value)
                    .is_none()
                    .then(|| (key.clone(), convert_value(value, own_location.unwrap_or(location), locations)))
            };
            Value::Object(fields.iter().filter_map(convert_field).collect())
        }
        HoconValue::Array(items) => {
            let (mut nodes, mut own_location) = (Vec::new(), location);
            for item in items {
                match locations.resolve_label(item) {
                    Some(next_location) => own_location = next_location,
                    None => nodes.push(convert_value(item, own_location, locations)),
                }
            }
            Value::List(nodes)
        }
        HoconValue::Scalar(scalar) => match (scalar.raw.split(UNSET_MARKER).nth(1), scalar.value_type) {
            (Some(name), _) => Value::Unset(name.to_owned()),
            (_, hocon::ScalarType::Null) => Value::Null,
            (_, hocon::ScalarType::Number) => Value::Number(scalar.raw.clone()),
            (_, hocon::ScalarType::Boolean) => Value::Boolean(scalar.raw == "true"),
            _ => Value::Text(scalar.raw.clone()),
        },
        _ => Value::Null,
    };
    Node { value, location: location.clone() }
}
