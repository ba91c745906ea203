//! Interprets the name of a mapped column as a path below an XML record.

use crate::codecs::document::parse_field_path;
use crate::row::fold_name;

/// A mapped column and the element path that it selects.
#[derive(Clone)]
pub struct MappedField {
    pub name: String,
    /// Each folded element name, with the index that selects one of several such elements.
    segments: Vec<(String, Option<usize>)>,
}

impl MappedField {
    /// Parses `name` as a path such as `items[0].@sku`. Namespace prefixes and `@` are ignored.
    pub fn new(name: &str) -> Self {
        let mut segments: Vec<(String, Option<usize>)> = Vec::new();
        for segment in parse_field_path(name).unwrap_or_else(|| vec![fold_name(name)]) {
            // No XML name starts with a digit, so a number is an index.
            match (segment.parse(), segments.last_mut()) {
                (Ok(index), Some((_, previous_index))) => *previous_index = Some(index),
                _ => segments.push((remove_prefix(segment.trim_start_matches('@')).to_owned(), None)),
            }
        }
        Self { name: name.to_owned(), segments }
    }

    /// Returns the element names joined with dots, without indexes.
    pub fn build_path(&self) -> String {
        self.segments.iter().map(|(name, _)| name.as_str()).collect::<Vec<_>>().join(".")
    }

    /// `path` contains each element's folded name and its index among the siblings of that name.
    pub fn has_names(&self, path: &[(String, usize)]) -> bool {
        self.segments.iter().map(|(name, _)| name).eq(path.iter().map(|(name, _)| name))
    }

    /// A segment without an index matches every occurrence, so that a repeated element is reported and not dropped.
    pub fn has_indexes(&self, path: &[(String, usize)]) -> bool {
        self.segments
            .iter()
            .zip(path)
            .all(|((_, index), (_, occurrence))| index.is_none_or(|index| index == *occurrence))
    }
}

/// Removes a namespace prefix.
pub fn remove_prefix(name: &str) -> &str {
    name.split_once(':').map_or(name, |(_, local_name)| local_name)
}
