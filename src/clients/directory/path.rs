//! Operations on local and remote paths.

use std::path::{Component, Path, PathBuf};

const MAX_LINK_DEPTH: usize = 40;

/// Removes the `.` and `..` components of an absolute `path` lexically, without accessing the file system.
pub fn normalize_path(path: &Path) -> PathBuf {
    let mut normalized_path = PathBuf::new();
    for component in path.components() {
        match component {
            Component::ParentDir => _ = normalized_path.pop(),
            component => normalized_path.push(component),
        }
    }
    normalized_path
}

/// Returns the parent directory of `path`, which is empty if there is no separator, and the file name.
pub fn split_path(path: &str) -> (&str, &str) {
    match path.rsplit_once('/') {
        Some(("", name)) => ("/", name),
        Some(parts) => parts,
        None => ("", path),
    }
}

/// Appends `path` to `directory`. An absolute `path` is returned unchanged.
pub fn join_path(directory: &str, path: &str) -> String {
    match (directory, path) {
        (_, "") => directory.to_owned(),
        _ if directory.is_empty() || path.starts_with('/') => path.to_owned(),
        _ => format!("{}/{path}", directory.trim_end_matches('/')),
    }
}

/// Compares ASCII letters case-insensitively, and all other bytes exactly.
pub fn has_suffix_ignore_case(name: &str, suffix: &str) -> bool {
    name.len() >= suffix.len() && name.as_bytes()[name.len() - suffix.len()..].eq_ignore_ascii_case(suffix.as_bytes())
}

/// Makes `path` absolute and resolves its symbolic links, even if it or the target of a link does not exist yet.
pub fn canonicalize_path(path: &Path) -> PathBuf {
    resolve_links(std::path::absolute(path).as_deref().unwrap_or(path), 0)
}

fn resolve_links(path: &Path, depth: usize) -> PathBuf {
    let mut resolved_path = PathBuf::new();
    for component in path.components() {
        let next_path = normalize_path(&resolved_path.join(component));
        resolved_path = match next_path.read_link() {
            Ok(target) if depth < MAX_LINK_DEPTH => resolve_links(&resolved_path.join(target), depth + 1),
            _ => next_path,
        };
    }
    resolved_path
}
