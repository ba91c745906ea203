//! The order in which the files of one listing are read: by Camel's `sortBy`, then oldest first, then by path.

use chrono::{DateTime, Local};

use crate::clients::directory::{FileMetadata, Template};
use crate::diagnostics::{Error, Result};

/// The keys of `sortBy`, most significant first. The default has none.
#[derive(Clone, Default)]
pub struct SortOrder(Vec<SortKey>);

#[derive(Clone)]
struct SortKey {
    field: SortField,
    is_reversed: bool,
    is_case_insensitive: bool,
}

#[derive(Clone)]
enum SortField {
    ModificationTime,
    Size,
    /// Rendered with the file's path and modification time.
    Text(Template),
}

impl SortOrder {
    /// Parses keys such as `reverse:file:modified;ignoreCase:file:name`.
    pub fn parse(text: &str) -> Result<Self> {
        text.split(';').map(SortKey::parse).collect::<Result<_>>().map(Self)
    }

    /// Sorts `files` by the keys, and resolves ties by mtime and then by path.
    pub fn sort_files<T>(&self, files: &mut [T], get_attributes: fn(&T) -> (&str, &FileMetadata)) {
        files.sort_unstable_by(|a, b| {
            let ((a_path, a_metadata), (b_path, b_metadata)) = (get_attributes(a), get_attributes(b));
            (a_metadata.modified_at, a_path).cmp(&(b_metadata.modified_at, b_path))
        });
        // Each sort is stable, so the first key is applied last.
        for key in self.0.iter().rev() {
            match key.is_reversed {
                true => files.sort_by_cached_key(|file| std::cmp::Reverse(key.get_value(get_attributes(file)))),
                false => files.sort_by_cached_key(|file| key.get_value(get_attributes(file))),
            }
        }
    }
}

impl SortKey {
    fn parse(text: &str) -> Result<Self> {
        let mut remainder = text.trim();
        let mut take_prefix = |prefix| remainder.strip_prefix(prefix).map(|suffix| remainder = suffix).is_some();
        let (is_reversed, is_case_insensitive) = (take_prefix("reverse:"), take_prefix("ignoreCase:"));
        let expression =
            remainder.strip_prefix("${").and_then(|inner_text| inner_text.strip_suffix('}')).unwrap_or(remainder);
        let field = match expression {
            "file:modified" => SortField::ModificationTime,
            "file:length" | "file:size" => SortField::Size,
            _ => SortField::Text(Template::parse(&format!("${{{}}}", expression.replace("date:file:", "date:now:"))).map_err(|_| {
                let fix = "use file:name, file:modified, file:length or date:file:PATTERN, after any reverse: and ignoreCase:";
                Error::new(format!("\"{text}\" is not a known sort key"), fix)
            })?),
        };
        Ok(Self { field, is_reversed, is_case_insensitive })
    }

    fn get_value(&self, (path, metadata): (&str, &FileMetadata)) -> (i128, String) {
        match &self.field {
            SortField::ModificationTime => (metadata.modified_at.into(), String::new()),
            SortField::Size => (metadata.size.into(), String::new()),
            SortField::Text(template) => {
                let modified_at = DateTime::from_timestamp_nanos(metadata.modified_at).with_timezone(&Local);
                let text = template.render_path_at(path, modified_at.fixed_offset());
                (0, if self.is_case_insensitive { text.to_lowercase() } else { text })
            }
        }
    }
}
