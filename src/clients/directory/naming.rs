//! Computes the destination path of a processed file, and alternative paths for name collisions.

use std::path::Path;

use chrono::DateTime;

use super::path::{canonicalize_path, has_suffix_ignore_case, join_path, split_path};
use super::template::Template;
use crate::diagnostics::Result;

/// Appended to a rejected file's destination path to name the file that describes the error.
pub const ERROR_FILE_SUFFIX: &str = ".error.txt";
/// A file name has at most 255 bytes. This limit allows for a timestamp and `ERROR_FILE_SUFFIX`.
const MAX_STEM_BYTES: usize = 190;

/// The rule that maps a file's path to its archive path or error path.
#[derive(Clone, Debug)]
pub enum Destination {
    /// A directory in which the file retains its path relative to the input directory.
    Directory(String),
    /// A directory, relative to the file's own parent directory.
    SiblingDirectory(String),
    /// A template for the complete destination path.
    PathTemplate(Template),
}

impl Destination {
    /// Parses the value of Camel's `move` or `moveFailed` option.
    pub fn parse(text: &str) -> Result<Self> {
        let template = Template::parse(text)?;
        Ok(if template.has_file_placeholder() || template.has_date_placeholder() {
            Self::PathTemplate(template)
        } else if text.starts_with('/') {
            Self::Directory(text.to_owned())
        } else {
            Self::SiblingDirectory(text.trim_start_matches("./").trim_end_matches('/').to_owned())
        })
    }

    /// Returns the default destination of rejected files, the `failed` subdirectory of this archive. Returns `None` if
    /// the archive has no base directory.
    pub fn get_error_destination(&self) -> Option<Self> {
        match self {
            Self::SiblingDirectory(directory) => Some(Self::SiblingDirectory(join_path(directory, "failed"))),
            _ => Some(self.get_base_directory())
                .filter(|directory| !directory.is_empty())
                .map(|base_directory| Self::Directory(join_path(base_directory, "failed"))),
        }
    }

    /// Returns the destination of `path`. Date placeholders use the current time.
    pub fn resolve_path(&self, path: &str) -> String {
        let (directory, name) = split_path(path);
        match self {
            Self::Directory(archive) => join_path(archive, path),
            Self::SiblingDirectory(archive) => join_path(&join_path(directory, archive), name),
            Self::PathTemplate(template) => match template.render_path(path) {
                archive if archive.ends_with('/') => archive + name,
                rendered_path => rendered_path.trim_start_matches("./").to_owned(),
            },
        }
    }

    /// Returns the directory prefix of every destination path. It is empty for the input directory itself.
    pub fn get_base_directory(&self) -> &str {
        match self {
            Self::Directory(directory) | Self::SiblingDirectory(directory) => directory,
            Self::PathTemplate(template) => split_path(template.get_literal_affixes().0.trim_start_matches("./")).0,
        }
    }

    /// Whether `path` ends in the text that this destination appends to a name, such as `.bak`.
    pub fn matches_suffix(&self, path: &str) -> bool {
        matches!(self, Self::PathTemplate(template) if !template.get_literal_affixes().1.is_empty() && path.ends_with(template.get_literal_affixes().1))
    }

    /// Whether `subdirectory` of the input directory is this destination. `root` is the input directory's path, if it
    /// is local.
    pub fn matches_directory(&self, subdirectory: &str, root: Option<&Path>) -> bool {
        match (self, root) {
            (Self::SiblingDirectory(name), _) if Path::new(subdirectory).ends_with(name) => true,
            (_, Some(root)) => {
                canonicalize_path(&root.join(subdirectory)) == canonicalize_path(&root.join(self.get_base_directory()))
            }
            (_, None) => subdirectory == self.get_base_directory(),
        }
    }
}

/// Returns `path`, followed by alternatives with a timestamp. The timestamp is derived from `id`, so the sequence is
/// the same after a crash.
pub fn generate_candidate_paths(path: &str, id: u64) -> impl Iterator<Item = String> {
    let (directory, name) = split_path(path);
    let uncompressed_length = name.len() - if has_suffix_ignore_case(name, ".gz") { 3 } else { 0 };
    let (stem, extension) = name.split_at(
        name[..uncompressed_length]
            .rfind('.')
            .filter(|dot_index| uncompressed_length - dot_index < 12)
            .unwrap_or(uncompressed_length),
    );
    let stem = &stem[..stem.floor_char_boundary(MAX_STEM_BYTES)];
    let time = DateTime::from_timestamp_nanos(id.cast_signed()).format("%Y%m%d-%H%M%S%3f");
    let original_path = (name.len() + ERROR_FILE_SUFFIX.len() <= 255).then(|| path.to_owned());
    let alternative_paths = (1..100).map(move |attempt| match attempt {
        1 => join_path(directory, &format!("{stem}.{time}{extension}")),
        _ => join_path(directory, &format!("{stem}.{time}-{attempt}{extension}")),
    });
    original_path.into_iter().chain(alternative_paths)
}
