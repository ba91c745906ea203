//! The filters that select a listener's files by name and path.

use regex::{Regex, RegexBuilder};

use crate::clients::directory::{Marker, Template, Uri, has_suffix_ignore_case, split_path};
use crate::diagnostics::{Error, Result};

/// The suffixes that browsers, editors and upload tools use for incomplete files.
const TEMPORARY_SUFFIXES: [&str; 9] =
    [".part", ".partial", ".filepart", ".tmp", ".temp", ".crdownload", ".download", ".camellock", "~"];

/// The file filters of one listener. A file must satisfy all of them.
#[derive(Clone, Default)]
pub struct Selection {
    pub include: Option<Regex>,
    pub exclude: Option<Regex>,
    /// The value of `fileName`, which is the only name to accept.
    pub name: Option<Template>,
    pub is_recursive: bool,
    pub marker: Option<Marker>,
    /// From `antInclude` and `includeExt`. A path must match each.
    pub path_includes: Vec<Regex>,
    pub path_excludes: Vec<Regex>,
    /// A file directly in the directory has depth 1.
    pub min_depth: usize,
    pub max_depth: Option<usize>,
}

impl Selection {
    /// Consumes Camel's Ant pattern, extension and depth options from `uri`.
    pub fn read_path_filters(&mut self, uri: &mut Uri) -> Result<()> {
        let is_case_sensitive = uri.take_bool("antFilterCaseSensitive")?.unwrap_or(true);
        let parse_ant = |text: &str| parse_ant_patterns(text.split(','), is_case_sensitive);
        let parse_extensions = |text: &str| {
            parse_ant_patterns(text.split(',').map(|extension| format!("**/*.{}", extension.trim())), false)
        };
        self.path_includes.extend(uri.take_parsed_option("antInclude", parse_ant)?);
        self.path_includes.extend(uri.take_parsed_option("includeExt", parse_extensions)?);
        self.path_excludes.extend(uri.take_parsed_option("antExclude", parse_ant)?);
        self.path_excludes.extend(uri.take_parsed_option("excludeExt", parse_extensions)?);
        (self.min_depth, self.max_depth) = (uri.take_count("minDepth")?.unwrap_or(0), uri.take_count("maxDepth")?);
        Ok(())
    }

    /// Returns false for a file that is skipped silently. `path` is relative to the listener's directory.
    pub fn matches_path(&self, path: &str) -> bool {
        let (name, depth) = (split_path(path).1, 1 + path.matches('/').count());
        (self.min_depth..=self.max_depth.unwrap_or(usize::MAX)).contains(&depth)
            && self.path_includes.iter().all(|include| include.is_match(path))
            && !self.path_excludes.iter().any(|exclude| exclude.is_match(path))
            && !is_hidden(name)
            && !TEMPORARY_SUFFIXES.iter().any(|suffix| has_suffix_ignore_case(name, suffix))
            && !self.marker.as_ref().is_some_and(|marker| marker.matches_name(name))
            && self.name.as_ref().is_none_or(|template| template.render_path(name) == name)
            && self.include.as_ref().is_none_or(|include| include.is_match(name))
            && !self.exclude.as_ref().is_some_and(|exclude| exclude.is_match(name))
    }

    /// Returns a string that distinguishes listeners on the same directory. Part of the stored format.
    pub fn get_identity(&self) -> String {
        let [include, exclude] = [&self.include, &self.exclude].map(|regex| regex.as_ref().map_or("", Regex::as_str));
        let path_patterns =
            self.path_includes.iter().chain(&self.path_excludes).flat_map(|regex| [" ", regex.as_str()]);
        let name = self.name.as_ref().map_or("", |name| name.get_literal_affixes().0);
        format!("{include} {exclude} {name}{}", path_patterns.collect::<String>())
    }
}

/// In an Ant pattern, `?` and `*` match within one name, and `**` matches any number of directories.
fn parse_ant_patterns(patterns: impl Iterator<Item = impl AsRef<str>>, is_case_sensitive: bool) -> Result<Regex> {
    let convert_pattern = |pattern: &str| {
        let escaped_pattern = regex::escape(pattern.trim()).replace(r"\?", "[^/]");
        escaped_pattern.replace(r"\*\*/", "(?:.+/)?").replace(r"\*\*", ".*").replace(r"\*", "[^/]*")
    };
    let branches: Vec<String> = patterns.map(|pattern| convert_pattern(pattern.as_ref())).collect();
    let regex =
        RegexBuilder::new(&format!("^(?:{})$", branches.join("|"))).case_insensitive(!is_case_sensitive).build();
    regex.map_err(|error| Error::new(error, "write patterns such as **/*.csv, separated by commas"))
}

/// Whether `name` is a completion marker that producers write even if `doneFileName` is not set.
pub fn is_conventional_marker(name: &str) -> bool {
    name == "_SUCCESS" || has_suffix_ignore_case(name, ".done")
}

/// Whether `name` is a dotfile or a Microsoft Office lock file.
pub fn is_hidden(name: &str) -> bool {
    name.starts_with('.') || name.starts_with("~$")
}

/// Compiles `text` as a case-insensitive regular expression that must match the whole name.
pub fn parse_name_pattern(text: &str) -> Result<Regex> {
    let build_regex =
        |pattern: &str| RegexBuilder::new(pattern).case_insensitive(true).dot_matches_new_line(true).build();
    let fix = "write a regular expression for the whole name, such as \".*[.]csv\"";
    // `text` is first compiled unanchored, which rejects the leading `*` of a shell glob, the most common error.
    build_regex(text).and_then(|_| build_regex(&format!("^(?:{text})$"))).map_err(|error| {
        let error = error.to_string();
        let cause = error.lines().last().unwrap_or_default().trim_start_matches("error: ");
        Error::new(format!("\"{text}\" is not a regular expression ({cause})"), fix)
    })
}
