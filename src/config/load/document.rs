//! Parses a file and its includes into one syntax tree.
//!
//! The resolver discards source locations, so they are passed through it as data: a label is inserted beside each
//! field and before each list item. Invariant: a label is merged, copied and overridden exactly like its value.

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use hocon::parser::{self, AstField, AstNode, Pos};
use hocon::{HoconValue, ScalarType, ScalarValue, Segment, TokenKind};

use super::lint;
use super::parser_errors::{self, SyntaxError};
use crate::config::node::{ConfigError, Location};

const MAX_FILE_BYTES: u64 = 4 << 20;
const MAX_DEPTH: usize = 64;

/// An unresolved syntax tree with labels, and the locations that the labels refer to.
pub struct Document {
    /// The `line` of each position in this tree is replaced by an id in `locations`.
    pub root: AstNode,
    pub locations: LocationTable,
}

/// Maps location ids to files and lines.
#[derive(Default)]
pub struct LocationTable(Vec<Location>);

impl LocationTable {
    /// Ids start at 1, because the resolver uses 0 for an unknown line.
    pub fn get(&self, location_id: usize) -> Option<&Location> {
        self.0.get(location_id.checked_sub(1)?)
    }

    /// Returns `None` if `value` is not a label. A label is a null with numeric text, which HOCON cannot express.
    pub fn resolve_label(&self, value: &HoconValue) -> Option<&Location> {
        match value {
            HoconValue::Scalar(scalar) if scalar.value_type == ScalarType::Null => self.get(scalar.raw.parse().ok()?),
            _ => None,
        }
    }

    fn add_location(&mut self, location: Location) -> usize {
        self.0.push(location);
        self.0.len()
    }

    fn create_label(&mut self, location: Location) -> AstNode {
        let line = self.add_location(location);
        let value = ScalarValue::new(line.to_string(), ScalarType::Null);
        AstNode::Scalar { value, pos: Pos { line, col: 0 }, separator: false }
    }
}

/// Returns the key of the label for `key`. The NUL prefix separates it from the user's keys.
pub fn build_label_key(key: &str) -> String {
    format!("\0{key}")
}

/// Calls `visitor` on `node` and all its descendants, in pre-order.
pub fn visit_nodes(node: &mut AstNode, visitor: &mut impl FnMut(&mut AstNode)) {
    visitor(node);
    match node {
        AstNode::Object { fields, .. } => fields.iter_mut().for_each(|field| visit_nodes(&mut field.value, visitor)),
        AstNode::Array { items: nodes, .. } | AstNode::Concat { nodes, .. } => {
            nodes.iter_mut().for_each(|node| visit_nodes(node, visitor));
        }
        _ => {}
    }
}

impl Document {
    /// Returns the errors of all included files, sorted by location.
    pub fn from_file(file: &Path) -> Result<Self, Vec<ConfigError>> {
        let mut reader = DocumentReader::default();
        let scope = Scope { file: file.into(), key_path: Vec::new(), is_in_list: false };
        let fields = reader.read_file(&scope).unwrap_or_else(|error| {
            let fix = error.suggest_fix("name the file with -c, or write one with `rowcast init`");
            reader.report_error(scope.get_location(1), format!("cannot read this file: {error}"), fix);
            Vec::new()
        });
        reader.errors.sort();
        reader.errors.dedup();
        let root = AstNode::Object { fields: merge_appends(fields), pos: Pos { line: 0, col: 0 } };
        if reader.errors.is_empty() { Ok(Self { root, locations: reader.locations }) } else { Err(reader.errors) }
    }
}

/// Rewrites top-level `key += a`, `key += b` as one `key = ${?key} [a, b]`. The resolver copies the whole list for each
/// `+=`, which takes quadratic time.
fn merge_appends(fields: Vec<AstField>) -> Vec<AstField> {
    let (mut merged_fields, mut list_index_by_key) = (Vec::<AstField>::new(), HashMap::new());
    for field in fields {
        if !field.append {
            list_index_by_key.remove(&field.key);
            merged_fields.push(field);
            continue;
        }
        let AstField { key, value, pos, .. } = field;
        let list_index = *list_index_by_key.entry(key.clone()).or_insert_with(|| {
            let nodes = vec![
                build_optional_substitution(&key[0], &pos),
                AstNode::Array { items: Vec::new(), pos: pos.clone() },
            ];
            merged_fields.push(AstField {
                key,
                value: AstNode::Concat { nodes, pos: pos.clone() },
                append: false,
                pos,
            });
            merged_fields.len() - 1
        });
        if let AstNode::Concat { nodes, .. } = &mut merged_fields[list_index].value
            && let [_, AstNode::Array { items, .. }] = &mut nodes[..]
        {
            items.push(value);
        }
    }
    merged_fields
}

/// Returns `${?key}`. Only the parser can create that kind of node.
fn build_optional_substitution(key: &str, pos: &Pos) -> AstNode {
    let mut node = parse_fields("a = ${?a}").ok().and_then(|mut fields| fields.pop()).expect("the text is valid").value;
    if let AstNode::Substitution { segments, pos: node_pos, .. } = &mut node {
        (segments[0].text, *node_pos) = (key.to_owned(), pos.clone());
    }
    node
}

/// The reason why the main file or an included file was not read.
#[derive(Debug, thiserror::Error)]
enum ReadError {
    #[error(transparent)]
    Io(#[from] io::Error),
    #[error("it is larger than 4 MiB")]
    TooLarge,
    #[error("the includes are circular")]
    CircularInclude,
    #[error("the includes nest more than {MAX_DEPTH} deep")]
    IncludeTooDeep,
}

impl ReadError {
    fn suggest_fix(&self, missing_file_fix: &'static str) -> &'static str {
        let kind = if let Self::Io(error) = self { Some(error.kind()) } else { None };
        match kind {
            Some(io::ErrorKind::NotFound) => missing_file_fix,
            Some(io::ErrorKind::PermissionDenied) => "make it readable by this user, or use sudo",
            Some(io::ErrorKind::InvalidData) => "save it as UTF-8",
            _ => "name a configuration file that exists",
        }
    }
}

/// The position of a value in the document's structure.
#[derive(Clone)]
struct Scope {
    file: Arc<Path>,
    key_path: Vec<String>,
    is_in_list: bool,
}

impl Scope {
    fn get_location(&self, line: usize) -> Location {
        Location { file: self.file.clone(), line }
    }
}

#[derive(Default)]
struct DocumentReader {
    locations: LocationTable,
    errors: Vec<ConfigError>,
    /// The chain of includes that leads to the file being read.
    include_stack: Vec<PathBuf>,
    /// The locations of the first `listeners` key, and of the first top-level `name` in an included file.
    first_list_location: Option<Location>,
    first_name_location: Option<Location>,
}

impl DocumentReader {
    fn report_error(&mut self, location: Location, message: impl Into<String>, fix: impl Into<String>) {
        self.errors.push(ConfigError { location, message: message.into(), fix: fix.into() });
    }

    fn read_file(&mut self, scope: &Scope) -> Result<Vec<AstField>, ReadError> {
        let mut text = String::new();
        if File::open(&scope.file)?.take(MAX_FILE_BYTES + 1).read_to_string(&mut text)? as u64 > MAX_FILE_BYTES {
            return Err(ReadError::TooLarge);
        }
        let canonical_path = scope.file.canonicalize().unwrap_or_else(|_| scope.file.to_path_buf());
        if self.include_stack.contains(&canonical_path) {
            return Err(ReadError::CircularInclude);
        }
        if self.include_stack.len() == MAX_DEPTH {
            return Err(ReadError::IncludeTooDeep);
        }
        let mut fields = parse_fields(text.trim_start_matches('\u{feff}')).unwrap_or_else(|errors| {
            errors
                .into_iter()
                .for_each(|error| self.report_error(scope.get_location(error.line), error.message, error.fix));
            Vec::new()
        });
        if !scope.is_in_list {
            reroot_substitutions(&mut fields, &scope.key_path);
        }
        self.include_stack.push(canonical_path);
        let fields = self.label_fields(fields, scope);
        self.include_stack.pop();
        Ok(fields)
    }

    /// Reports a missing file. HOCON ignores missing includes, which would silently drop listeners.
    fn read_include(&mut self, name: &str, line: usize, scope: &Scope) -> Vec<AstField> {
        let base_path = scope.file.with_file_name("").join(name);
        let extended_paths = ["conf", "json"].into_iter().map(|extension| base_path.with_added_extension(extension));
        let file =
            [base_path.clone()].into_iter().chain(extended_paths).find(|file| file.is_file()).unwrap_or(base_path);
        self.read_file(&Scope { file: file.as_path().into(), ..scope.clone() }).unwrap_or_else(|error| {
            let fix = match error {
                ReadError::Io(_) => {
                    error.suggest_fix("correct the path (relative to this file's directory), or remove the line")
                }
                ReadError::TooLarge | ReadError::CircularInclude | ReadError::IncludeTooDeep => "remove this include",
            };
            self.report_error(scope.get_location(line), format!("cannot include {}: {error}", file.display()), fix);
            Vec::new()
        })
    }

    fn label_fields(&mut self, fields: Vec<AstField>, scope: &Scope) -> Vec<AstField> {
        let mut labelled_fields = Vec::new();
        for mut field in fields {
            let location = scope.get_location(field.pos.line);
            if let AstNode::Include { path, .. } = &field.value {
                labelled_fields.extend(self.read_include(path, location.line, scope));
                continue;
            }
            if scope.key_path.len() + field.key.len() > MAX_DEPTH {
                self.report_error(location, format!("keys nest more than {MAX_DEPTH} deep"), "use fewer levels");
                continue;
            }
            // `a.b = 1` becomes `a { b = 1 }`, so that each level gets its label.
            if field.key.len() > 1 {
                let (key, pos) = (vec![field.key.remove(0)], field.pos.clone());
                let value = AstNode::Object { fields: vec![field], pos: pos.clone() };
                field = AstField { key, value, append: false, pos };
            }
            self.reject_overwritten_listeners(&field, scope);
            let mut inner_scope = Scope { is_in_list: scope.is_in_list || field.append, ..scope.clone() };
            inner_scope.key_path.push(field.key[0].clone());
            self.label_value(&mut field.value, &inner_scope);
            field.pos.line = self.locations.add_location(location.clone());
            let key = vec![build_label_key(&field.key[0])];
            let value = self.locations.create_label(location.clone());
            labelled_fields.push(AstField { key, value, append: false, pos: field.pos.clone() });
            if field.append {
                labelled_fields.push(AstField {
                    value: self.locations.create_label(location),
                    key: field.key.clone(),
                    pos: field.pos.clone(),
                    append: true,
                });
            }
            labelled_fields.push(field);
        }
        labelled_fields
    }

    fn label_value(&mut self, node: &mut AstNode, scope: &Scope) {
        match node {
            AstNode::Object { fields, .. } => *fields = self.label_fields(std::mem::take(fields), scope),
            AstNode::Array { items, .. } => {
                let inner_scope = Scope { is_in_list: true, ..scope.clone() };
                for mut item in std::mem::take(items) {
                    items.push(self.locations.create_label(scope.get_location(get_position_mut(&mut item).line)));
                    self.label_value(&mut item, &inner_scope);
                    items.push(item);
                }
            }
            AstNode::Concat { nodes, .. } => nodes.iter_mut().for_each(|node| self.label_value(node, scope)),
            _ => {}
        }
        let pos = get_position_mut(node);
        pos.line = self.locations.add_location(scope.get_location(pos.line));
    }

    /// Rejects valid HOCON in which `field` would overwrite an earlier listener or list item.
    fn reject_overwritten_listeners(&mut self, field: &AstField, scope: &Scope) {
        let location = scope.get_location(field.pos.line);
        let top_key = if scope.key_path.is_empty() { field.key[0].as_str() } else { "" };
        if field.append && scope.is_in_list {
            self.report_error(
                location,
                "`+=` does not work inside a list or another `+=`",
                "write one list: key = [a, b]",
            );
        } else if top_key == "listeners" {
            let is_replacement = !field.append && matches!(field.value, AstNode::Array { .. } | AstNode::Object { .. });
            match self.first_list_location.clone() {
                Some(first_location) if is_replacement => {
                    let message = format!("this replaces the listeners at {first_location}");
                    self.report_error(location, message, "add each further one with `listeners += { ... }`");
                }
                None if !matches!(&field.value, AstNode::Array { items, .. } if items.is_empty()) => {
                    self.first_list_location = Some(location);
                }
                _ => {}
            }
        } else if top_key == "name" && self.include_stack.len() == 2 {
            let first_location = self.first_name_location.get_or_insert(location.clone()).clone();
            if first_location.file != location.file {
                let message = format!("this listener would be merged with the one at {first_location}");
                self.report_error(location, message, "include each as `listeners += { include \"FILE\" }`");
            }
        }
    }
}

fn parse_fields(text: &str) -> Result<Vec<AstField>, Vec<SyntaxError>> {
    let mut tokens = hocon::tokenize(text).map_err(|error| vec![parser_errors::convert_parse_error(&error)])?;
    // `include` is a HOCON keyword, but before `=` or `:` it is a key of the file source.
    for index in 1..tokens.len() {
        let is_include_keyword = tokens[index - 1].kind == TokenKind::Unquoted && tokens[index - 1].value == "include";
        if is_include_keyword && matches!(tokens[index].kind, TokenKind::Equals | TokenKind::Colon) {
            tokens[index - 1].kind = TokenKind::QuotedString;
        }
    }
    let errors = lint::find_syntax_errors(text, &tokens);
    if !errors.is_empty() {
        return Err(errors);
    }
    match parser::parse_tokens(&tokens).map_err(|error| vec![parser_errors::convert_parse_error(&error)])? {
        AstNode::Object { fields, .. } => Ok(fields),
        mut list => {
            let line = get_position_mut(&mut list).line;
            Err(vec![SyntaxError::new(line, "the file is a list", "put `listeners =` before it")])
        }
    }
}

/// Prefixes `path` to each substitution that refers to a key of the included file itself.
fn reroot_substitutions(fields: &mut [AstField], path: &[String]) {
    let local_keys: Vec<String> = fields.iter().filter_map(|field| field.key.first().cloned()).collect();
    let mut reroot_node = |node: &mut AstNode| {
        if let AstNode::Substitution { segments, .. } = node
            && segments.first().is_some_and(|first_segment| local_keys.contains(&first_segment.text))
        {
            segments.splice(..0, path.iter().map(|key| Segment { text: key.clone(), line: 0, col: 0 }));
        }
    };
    fields.iter_mut().for_each(|field| visit_nodes(&mut field.value, &mut reroot_node));
}

fn get_position_mut(node: &mut AstNode) -> &mut Pos {
    match node {
        AstNode::Object { pos, .. }
        | AstNode::Array { pos, .. }
        | AstNode::Scalar { pos, .. }
        | AstNode::Concat { pos, .. }
        | AstNode::Substitution { pos, .. }
        | AstNode::Include { pos, .. } => pos,
    }
}
