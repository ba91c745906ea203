//! Enforces the layers of ARCHITECTURE.md on the source text. Unit test modules may import from any layer.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::Path;

use regex::Regex;

/// Lowest first. A top-level module imports only from lower layers.
const LAYERS: [&[&str]; 11] = [
    &["diagnostics"],
    &["config", "row", "runtime"],
    &["state"],
    &["contracts"],
    &["codecs", "mapping", "delivery"],
    &["clients", "pipeline"],
    &["sources", "steps", "targets", "stores", "buffer"],
    &["agent"],
    &["admin"],
    &["router"],
    &["cli"],
];

/// Imports from a lower layer that are still forbidden, as `(importer, imported)`. An implementation knows only its
/// contract, and the engine knows no protocol or file format.
const FORBIDDEN_IMPORTS: [(&str, &str); 6] = [
    ("sources", "pipeline"),
    ("steps", "pipeline"),
    ("targets", "pipeline"),
    ("stores", "pipeline"),
    ("pipeline", "codecs"),
    ("pipeline", "mapping"),
];

type ModulePath = Vec<String>;

struct SourceFile {
    /// Relative to `src`.
    path: String,
    module: ModulePath,
    /// Without comment lines and without the unit test module.
    code: String,
}

impl SourceFile {
    fn new(path: &str, text: &str) -> Self {
        let module = path.trim_end_matches(".rs").split('/').filter(|name| *name != "mod").map(str::to_owned).collect();
        let code = text.split("#[cfg(test)]\nmod tests {").next().unwrap();
        let code = code.lines().filter(|line| !line.trim_start().starts_with("//")).collect::<Vec<_>>().join("\n");
        Self { path: path.to_owned(), module, code }
    }

    /// Returns each `crate::` and `super::` path, in a `use` declaration or inline, as an absolute path.
    fn list_imports(&self, path_pattern: &Regex) -> Vec<ModulePath> {
        let paths = path_pattern.find_iter(&self.code).flat_map(|path| expand_braces(path.as_str()));
        let resolve_path = |path: String| {
            path.split("::").fold(self.module.clone(), |mut resolved, segment| {
                match segment {
                    "crate" => resolved.clear(),
                    "super" => _ = resolved.pop(),
                    "self" => {}
                    name => resolved.push(name.to_owned()),
                }
                resolved
            })
        };
        paths.map(resolve_path).collect()
    }
}

/// Expands `a::{b, c::{d, e as f}}` to `a::b`, `a::c::d` and `a::c::e`.
fn expand_braces(path: &str) -> Vec<String> {
    let Some((prefix, list)) = path.split_once('{') else {
        return path.split_whitespace().take(1).map(str::to_owned).collect();
    };
    let mut depth = 0;
    let is_separator = |character| {
        depth += i32::from(character == '{') - i32::from(character == '}');
        character == ',' && depth == 0
    };
    let items = list.trim_end().strip_suffix('}').unwrap().split(is_separator).flat_map(expand_braces);
    items.map(|item| format!("{}{item}", prefix.trim())).collect()
}

/// Returns every file below `src`, except the crate roots and the modules that only tests compile.
fn read_source_files() -> Vec<SourceFile> {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("src");
    let (mut directories, mut files) = (vec![root.clone()], Vec::new());
    while let Some(directory) = directories.pop() {
        let declarations = fs::read_to_string(directory.join("mod.rs")).unwrap_or_default();
        for path in fs::read_dir(&directory).unwrap().map(|entry| entry.unwrap().path()) {
            let name = path.file_stem().unwrap().to_str().unwrap();
            if declarations.contains(&format!("#[cfg(test)]\nmod {name};")) {
                continue;
            }
            let relative_path = path.strip_prefix(&root).unwrap().to_str().unwrap();
            if path.is_dir() {
                directories.push(path);
            } else if relative_path.ends_with(".rs") && !matches!(relative_path, "lib.rs" | "main.rs") {
                files.push(SourceFile::new(relative_path, &fs::read_to_string(&path).unwrap()));
            }
        }
    }
    assert!(files.len() > 100, "only {} source files were found", files.len());
    files
}

/// For each module, the sibling modules that it or its descendants import, each with one importing file. If no
/// siblings form a cycle, no files do.
type ImportGraph<'a> = BTreeMap<ModulePath, BTreeMap<ModulePath, &'a str>>;

fn find_cycle(graph: &ImportGraph, stack: &mut Vec<ModulePath>, visited: &mut BTreeSet<ModulePath>) -> Option<String> {
    let module = stack.last().unwrap().clone();
    for imported in graph.get(&module).into_iter().flat_map(BTreeMap::keys) {
        stack.push(imported.clone());
        let start_index = stack.iter().position(|module| module == imported).unwrap();
        if start_index < stack.len() - 1 {
            let format_edge = |[from, to]: &[ModulePath; 2]| format!("{} imports {}", graph[from][to], to.join("::"));
            return Some(stack[start_index..].array_windows().map(format_edge).collect::<Vec<_>>().join(", "));
        }
        if visited.insert(imported.clone())
            && let Some(cycle) = find_cycle(graph, stack, visited)
        {
            return Some(cycle);
        }
        stack.pop();
    }
    None
}

fn find_violations(files: &[SourceFile]) -> BTreeSet<String> {
    let path_pattern = Regex::new(r"\b(crate|super)(::\w+)*::(\{([^{}]|\{[^{}]*\})*\}|\w+|\*)").unwrap();
    let modules: BTreeSet<&ModulePath> = files.iter().map(|file| &file.module).collect();
    let get_layer = |module: &ModulePath| LAYERS.iter().position(|layer| layer.contains(&module[0].as_str()));
    let (mut graph, mut violations) = (ImportGraph::new(), BTreeSet::new());
    for file @ SourceFile { path, module, .. } in files {
        if get_layer(module).is_none() {
            violations.insert(format!("{} is in no layer", module[0]));
        }
        for import in file.list_imports(&path_pattern).iter().filter(|import| !import.starts_with(module)) {
            let common_length = module.iter().zip(import).take_while(|(a, b)| a == b).count();
            let sibling = import[..import.len().min(common_length + 1)].to_vec();
            let is_forbidden = FORBIDDEN_IMPORTS.contains(&(&module[0], &import[0]));
            if !modules.contains(&sibling) || sibling.len() == common_length {
                violations.insert(format!("{path} imports {} through its own parent module", import.join("::")));
            } else if common_length == 0 && (get_layer(import) >= get_layer(module) || is_forbidden) {
                violations.insert(format!("{path} may not import {}", import[0]));
            } else {
                graph.entry(module[..=common_length].to_vec()).or_default().insert(sibling, path);
            }
        }
    }
    let mut visited = BTreeSet::new();
    let cycle = graph.keys().find_map(|module| find_cycle(&graph, &mut vec![module.clone()], &mut visited));
    violations.extend(cycle.map(|cycle| format!("import cycle: {cycle}")));
    violations
}

#[test]
fn imports_follow_layers_without_cycles() {
    let violations = find_violations(&read_source_files());
    assert!(violations.is_empty(), "{violations:#?}");
}

#[test]
fn upward_imports_and_cycles_are_detected() {
    let files = [
        ("row/mod.rs", ""),
        ("row/batch.rs", "fn parse_row() { crate::state::load_row() }"),
        ("state/mod.rs", "pub use store::Store;"),
        ("state/store.rs", "use super::{keys::{self, Key as StateKey}, Store};\n// use crate::cli::Config;"),
        ("state/keys/mod.rs", ""),
        ("state/keys/prefix.rs", "use crate::row::Batch;\nuse crate::state::store::Store;"),
        ("utils.rs", ""),
    ];
    let expected = [
        "import cycle: state/keys/prefix.rs imports state::store, state/store.rs imports state::keys",
        "row/batch.rs may not import state",
        "state/store.rs imports state::Store through its own parent module",
        "utils is in no layer",
    ];
    assert_eq!(Vec::from_iter(find_violations(&files.map(|(path, text)| SourceFile::new(path, text)))), expected);
}

#[test]
fn parent_modules_only_declare_and_reexport() {
    let files = read_source_files();
    let item_pattern = Regex::new(r"(?m)^(pub\S* )?(async )?(fn|struct|enum|trait|impl|const|static|type)\b").unwrap();
    let is_parent = |file: &SourceFile| {
        files.iter().any(|other| other.module.len() > file.module.len() && other.module.starts_with(&file.module))
    };
    let paths: Vec<_> = files
        .iter()
        .filter(|file| is_parent(file) && item_pattern.is_match(&file.code))
        .map(|file| &file.path)
        .collect();
    assert!(paths.is_empty(), "move the items of {paths:?} to child modules");
}

#[test]
fn no_directory_is_named_like_build_output() {
    for file in read_source_files() {
        assert!(!file.path.split('/').any(|name| name == "target"), "tools ignore the directory of {}", file.path);
    }
}
