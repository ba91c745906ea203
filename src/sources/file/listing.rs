//! Lists a listener's files, in the order in which they are to be read.

use std::collections::HashMap;

use super::overlap;
use super::selection::is_hidden;
use super::settings::Settings;
use crate::clients::directory::{Directory, EntryKind, FileMetadata, join_path};
use crate::diagnostics::{Error, Result};

const MAX_DIRECTORY_DEPTH: usize = 32;
const MAX_DIAGNOSTIC_COUNT: usize = 50;

/// A file of a listing. `path` is relative to the listener's directory.
pub struct ListedFile {
    pub path: String,
    pub metadata: FileMetadata,
    pub marker: MarkerState,
}

impl ListedFile {
    /// Sets `marker` to `Unused`; `list_files` updates it if `doneFileName` is set.
    pub fn new(path: String, metadata: FileMetadata) -> Self {
        Self { path, metadata, marker: MarkerState::Unused }
    }
}

/// The status of a file's `doneFileName` marker.
#[derive(Clone, Copy, PartialEq)]
pub enum MarkerState {
    /// `doneFileName` is not set.
    Unused,
    Missing,
    Present,
    /// Present, but modified before the file.
    Older,
}

/// A path, and a message that explains why it is not read.
pub type PathDiagnostic = (String, String);

/// The result of listing a listener's directory. `files` is in read order.
#[derive(Default)]
pub struct Listing {
    pub files: Vec<ListedFile>,
    /// Selected files with an unsupported extension.
    pub unsupported_files: Vec<ListedFile>,
    /// The errors that prevent reading files that may contain rows, by path.
    pub errors: Vec<(String, Error)>,
    /// The directory may have files that are not listed.
    pub is_incomplete: bool,
    /// The messages for the first `MAX_DIAGNOSTIC_COUNT` skipped links and subdirectories.
    diagnostics: Vec<PathDiagnostic>,
}

impl Listing {
    fn record_skipped_path(&mut self, path: String, reason: impl std::fmt::Display) {
        if self.diagnostics.len() < MAX_DIAGNOSTIC_COUNT {
            let diagnostic = format!("{path} is skipped: {reason}");
            self.diagnostics.push((path, diagnostic));
        }
    }

    /// Returns up to `MAX_DIAGNOSTIC_COUNT` messages about errors, unsupported files and skipped paths, in that order.
    pub fn get_diagnostics(&self) -> Vec<PathDiagnostic> {
        let errors = self.errors.iter().map(|(path, error)| (path.clone(), error.to_string()));
        let cause = "its extension names no known format. Fix: remove it, `exclude` it, or set `format`";
        let unsupported_diagnostics = self
            .unsupported_files
            .iter()
            .map(|ListedFile { path, .. }| (path.clone(), format!("{path} is skipped: {cause}")));
        errors
            .chain(unsupported_diagnostics)
            .chain(self.diagnostics.iter().cloned())
            .take(MAX_DIAGNOSTIC_COUNT)
            .collect()
    }
}

/// Returns `None` if the directory, or `settings.single_file`, does not exist.
pub fn list_files(settings: &Settings, directory: &dyn Directory) -> Result<Option<Listing>> {
    if let Some(path) = settings.single_file.clone() {
        let file = directory.get_metadata(&path)?.map(|metadata| ListedFile::new(path, metadata));
        return Ok(file.map(|file| Listing { files: vec![file], ..Listing::default() }));
    }
    let selection = &settings.selection;
    let is_marker = |name: &str| selection.marker.as_ref().is_some_and(|marker| marker.matches_name(name));
    let is_selected = |name: &str| {
        is_marker(name) || if selection.is_recursive { !is_hidden(name) } else { selection.matches_path(name) }
    };
    let (mut listing, mut markers, mut pending_directories) =
        (Listing::default(), HashMap::new(), vec![(String::new(), 0)]);
    let overlap = overlap::get_overlap(&settings.listener_name);
    while let Some((parent, depth)) = pending_directories.pop() {
        let entries = match directory.list_entries(&parent, &is_selected) {
            Ok(None) if depth == 0 => return Ok(None),
            Err(error) if depth > 0 && !error.is_transient => {
                listing.is_incomplete = true;
                listing.record_skipped_path(parent, error);
                continue;
            }
            entries => entries?.unwrap_or_default(),
        };
        for entry in entries {
            let path = join_path(&parent, &entry.name);
            match entry.kind {
                EntryKind::Omitted(error) => {
                    listing.is_incomplete = true;
                    listing
                        .errors
                        .push((path, error.with_location(join_path(&settings.location.to_string(), &parent))));
                }
                EntryKind::Directory if !settings.should_traverse(&path) => {}
                EntryKind::Directory if depth < MAX_DIRECTORY_DEPTH => pending_directories.push((path, depth + 1)),
                EntryKind::Directory => listing
                    .record_skipped_path(path, format_args!("it is more than {MAX_DIRECTORY_DEPTH} directories deep")),
                EntryKind::File(metadata) if is_marker(&entry.name) => _ = markers.insert(path, metadata.modified_at),
                _ if selection.is_recursive && !selection.matches_path(&path) => {}
                EntryKind::Link => {
                    listing.record_skipped_path(path, "it is a link. Fix: replace it with a regular file")
                }
                EntryKind::InvalidName => {
                    listing.record_skipped_path(path, "its name is not plain UTF-8. Fix: rename it")
                }
                EntryKind::File(metadata) if settings.format.can_read_file(&entry.name) => {
                    match overlap.find_conflict(&path) {
                        Some(error) => listing.errors.push((path, error)),
                        None => listing.files.push(ListedFile::new(path, metadata)),
                    }
                }
                EntryKind::File(_) if settings.is_auxiliary_file(&path) || overlap.is_used_by_other(&path) => {}
                EntryKind::File(metadata) => listing.unsupported_files.push(ListedFile::new(path, metadata)),
            }
        }
    }
    if let Some(marker) = &selection.marker {
        for file in &mut listing.files {
            file.marker = match markers.get(&marker.get_path(&file.path)) {
                None => MarkerState::Missing,
                Some(modified_at) if *modified_at < file.metadata.modified_at => MarkerState::Older,
                Some(_) => MarkerState::Present,
            };
        }
    }
    settings.order.sort_files(&mut listing.files, |file| (file.path.as_str(), &file.metadata));
    Ok(Some(listing))
}

/// Returns the error to report when `list_files` returns `None`.
pub fn build_not_found_error(settings: &Settings) -> Error {
    match &settings.single_file {
        Some(name) => Error::new(format!("{}/{name} no longer exists", settings.location), "restore the file"),
        None => Error::new(format!("the directory {} does not exist", settings.location), "create it, or fix the path"),
    }
}
