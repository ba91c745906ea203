//! Prevents two listeners from selecting the same file, which the first to finish would remove before the other reads
//! it.
//!
//! Settings under which both would select a typical file name are a configuration error. Patterns that overlap only for
//! some names are valid, and a file with such a name is read by neither listener.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use super::sample_paths::generate_sample_paths;
use super::settings::{CompletionAction, Settings};
use crate::clients::directory::{Location, canonicalize_path, normalize_path, split_path};
use crate::diagnostics::Error;
use crate::runtime::lock_mutex;

const OVERLAP_FIX: &str =
    "give the listeners separate directories, or `include` patterns that no file name matches twice";

/// Keyed by listener name. It is global because a reload changes it for listeners that keep running.
static OVERLAPS: Mutex<BTreeMap<String, Overlap>> = Mutex::new(BTreeMap::new());

/// The set of files that one listener selects.
pub struct FileScope {
    settings: Arc<Settings>,
    /// The account and server, or empty for a local directory.
    server: String,
    /// The directory, with symbolic links, `.` and `..` resolved.
    root: PathBuf,
}

impl FileScope {
    /// Resolves the symbolic links of a local directory once, at construction.
    pub(super) fn new(settings: Arc<Settings>) -> Self {
        let (server, root) = match &settings.location {
            Location::Local(path) | Location::Sandboxed { path, .. } => (String::new(), canonicalize_path(path)),
            Location::Remote(server) => {
                let host = if matches!(server.host.as_str(), "localhost" | "::1") { "127.0.0.1" } else { &server.host };
                let root = normalize_path(&Path::new("/~").join(&server.directory));
                (format!("{}@{host}:{}", server.user, server.port), root)
            }
        };
        Self { settings, server, root }
    }

    fn get_relative_path<'a>(&self, path: &'a Path) -> Option<&'a str> {
        path.strip_prefix(&self.root).ok()?.to_str()
    }

    fn is_file_selected(&self, path: &Path) -> bool {
        self.get_relative_path(path).is_some_and(|path| self.settings.should_read_path(path))
    }

    /// False if no file or marker is moved or deleted, so that several listeners can read the same file.
    fn can_remove_files(&self) -> bool {
        let settings = &self.settings;
        !matches!(settings.completion_action, CompletionAction::Retain)
            || settings.error_destination.is_some()
            || (settings.selection.marker.is_some() && !settings.should_keep_markers)
    }

    fn has_shared_directory(&self, other: &Self) -> bool {
        let contains = |outer_scope: &Self, inner_scope: &Self| {
            if outer_scope.settings.selection.is_recursive {
                inner_scope.root.starts_with(&outer_scope.root)
            } else {
                inner_scope.root == outer_scope.root
            }
        };
        self.server == other.server && (contains(self, other) || contains(other, self))
    }

    fn can_conflict_with(&self, other: &Self) -> bool {
        self.can_remove_files() || other.can_remove_files()
    }

    /// Returns an error if both listeners select a sample path generated from the patterns of either.
    pub fn find_conflict(&self, other: &Self) -> Option<Error> {
        if !self.has_shared_directory(other) || !self.can_conflict_with(other) {
            return None;
        }
        let names = [self, other].map(|scope| generate_sample_paths(&scope.settings.selection)).concat();
        let mut paths = names.iter().flat_map(|name| [self.root.join(name), other.root.join(name)]);
        let path = paths.find(|path| self.is_file_selected(path) && other.is_file_selected(path))?;
        let (first_name, second_name) = (&other.settings.listener_name, &self.settings.listener_name);
        let (name, directory) = (self.get_relative_path(&path)?, &self.settings.location);
        let message = format!(
            "the listeners \"{first_name}\" and \"{second_name}\" would both read a file such as {name} in {directory}, \
             and the first to finish would remove it from the other"
        );
        Some(Error::new(message, OVERLAP_FIX))
    }
}

/// The scope of one listener, and the scopes of the other listeners that list its directories.
#[derive(Clone, Default)]
pub struct Overlap {
    own_scope: Option<Arc<FileScope>>,
    other_scopes: Vec<Arc<FileScope>>,
}

impl Overlap {
    /// Returns an error if a competing listener also selects `path`, which is relative to this listener's directory.
    pub fn find_conflict(&self, path: &str) -> Option<Error> {
        let own_scope = self.own_scope.as_ref()?;
        let full_path = own_scope.root.join(path);
        let other = self
            .other_scopes
            .iter()
            .find(|other| own_scope.can_conflict_with(other) && other.is_file_selected(&full_path))?;
        let (first_name, second_name) = (&own_scope.settings.listener_name, &other.settings.listener_name);
        let message =
            format!("{path} is refused, because the listeners \"{first_name}\" and \"{second_name}\" both match it");
        Some(Error::new(message, format!("rename the file, or {OVERLAP_FIX}")))
    }

    /// Whether `path` is another listener's input or marker.
    pub fn is_used_by_other(&self, path: &str) -> bool {
        let Some(full_path) = self.own_scope.as_ref().map(|own_scope| own_scope.root.join(path)) else { return false };
        let is_marker = |other: &FileScope| {
            other.settings.selection.marker.as_ref().is_some_and(|marker| marker.matches_name(split_path(path).1))
        };
        self.other_scopes.iter().any(|other| other.is_file_selected(&full_path) || is_marker(other))
    }
}

/// Replaces the set of listeners that this process runs, or would run if they were not paused or on another agent.
pub fn register_file_scopes(scopes: &[Arc<FileScope>]) {
    let find_overlap = |own_scope: &Arc<FileScope>| {
        let is_other =
            |other: &&Arc<FileScope>| !Arc::ptr_eq(own_scope, other) && own_scope.has_shared_directory(other);
        let other_scopes: Vec<_> = scopes.iter().filter(is_other).cloned().collect();
        (!other_scopes.is_empty()).then(|| {
            (own_scope.settings.listener_name.clone(), Overlap { own_scope: Some(own_scope.clone()), other_scopes })
        })
    };
    *lock_mutex(&OVERLAPS) = scopes.iter().filter_map(find_overlap).collect();
}

/// Returns an empty `Overlap` if no other listener shares a directory with `listener_name`.
pub fn get_overlap(listener_name: &str) -> Overlap {
    lock_mutex(&OVERLAPS).get(listener_name).cloned().unwrap_or_default()
}
