//! The marker file that signals that another file is complete.

use super::path::{join_path, split_path};
use super::template::Template;
use crate::diagnostics::{Error, Result};

/// The value of `doneFileName`: a sibling file whose existence indicates that a data file is complete.
#[derive(Clone)]
pub struct Marker(Template);

impl Marker {
    /// Fails if `text` contains a date placeholder or a `/`, or has neither a literal prefix nor a literal suffix.
    pub fn parse(text: &str) -> Result<Self> {
        let template = Template::parse(text)?;
        if template.has_date_placeholder() || text.contains('/') || template.get_literal_affixes() == ("", "") {
            let fix = "use a fixed name, or one such as \"${file:name}.done\"";
            return Err(Error::new(format!("\"{text}\" cannot name a marker in the file's directory"), fix));
        }
        Ok(Self(template))
    }

    /// Returns the path of the marker for the data file at `path`.
    pub fn get_path(&self, path: &str) -> String {
        let (directory, name) = split_path(path);
        join_path(directory, &self.0.render_path(name))
    }

    /// Whether `name` can be the marker of some data file.
    pub fn matches_name(&self, name: &str) -> bool {
        let (prefix, suffix) = self.0.get_literal_affixes();
        if self.0.has_file_placeholder() { name.starts_with(prefix) && name.ends_with(suffix) } else { name == prefix }
    }
}
