//! Finds the element that repeats for each row, from an outline of the document's element paths.

use super::events::{ContentHandler, XmlStream};
use super::field::{MappedField, remove_prefix};
use super::tree::{NodeId, PathTree, ROOT};
use crate::codecs::document::create_ambiguity_error;
use crate::codecs::text::TextFile;
use crate::diagnostics::{Error, Result, text};
use crate::row::fold_name;

/// With `recordPath`, the outline ends after this many elements at or below that path.
const MAX_SAMPLE_ELEMENTS: u64 = 10_000;

#[derive(Default)]
struct PathInfo {
    folded_name: String,
    is_attribute: bool,
    is_repeated: bool,
    has_text: bool,
    /// True at and below `recordPath`.
    is_selected: bool,
}

struct Outline {
    tree: PathTree<PathInfo>,
    record_path: Vec<String>,
    /// Each open element's node and serial number. The first entry represents the document.
    open_elements: Vec<(NodeId, u64)>,
    element_count: u64,
    selected_count: u64,
    /// The mapped columns, as element names joined with dots.
    field_paths: Vec<String>,
}

impl ContentHandler for Outline {
    #[inline]
    fn start_element(&mut self, name: &str) -> Result<()> {
        let (node, parent_serial) = self.get_child(name)?;
        let is_repeated = self.tree.count_element(node, parent_serial) > 0;
        let info = &mut self.tree.nodes[node].data;
        (info.is_repeated, info.is_attribute) = (info.is_repeated || is_repeated, false);
        self.selected_count += u64::from(info.is_selected);
        self.element_count += 1;
        self.open_elements.push((node, self.element_count));
        Ok(())
    }

    #[inline]
    fn add_attribute(&mut self, name: &str, _value: Result<&str, String>) -> Result<()> {
        self.get_child(name).map(drop)
    }

    #[inline]
    fn add_text(&mut self, text: Result<&str, String>) {
        let (node, _) = self.open_elements[self.open_elements.len() - 1];
        let info = &mut self.tree.nodes[node].data;
        info.has_text = info.has_text || text.is_err() || text.is_ok_and(|text| !text.trim_ascii().is_empty());
    }

    #[inline]
    fn end_element(&mut self) -> bool {
        self.open_elements.pop();
        self.selected_count >= MAX_SAMPLE_ELEMENTS
    }
}

impl Outline {
    /// Returns the node for `name` in the innermost open element, and that element's serial number.
    #[inline]
    fn get_child(&mut self, name: &str) -> Result<(NodeId, u64)> {
        let (parent, parent_serial) = self.open_elements[self.open_elements.len() - 1];
        let (node_count, node) = (self.tree.nodes.len(), self.tree.get_child(parent, name)?);
        if node == node_count {
            let info = PathInfo { folded_name: fold_name(name), is_attribute: true, ..PathInfo::default() };
            self.tree.nodes[node].data = info;
            self.tree.nodes[node].data.is_selected =
                self.get_info(parent).is_selected || self.get_segments(node) == self.record_path;
        }
        Ok((node, parent_serial))
    }

    fn get_info(&self, node: NodeId) -> &PathInfo {
        &self.tree.nodes[node].data
    }

    fn get_segments(&self, node: NodeId) -> Vec<String> {
        self.tree.get_path(node).into_iter().map(|node| self.get_info(node).folded_name.clone()).collect()
    }

    fn format_path(&self, node: NodeId) -> String {
        self.tree.get_path(node).into_iter().map(|node| format!("/{}", self.tree.nodes[node].name)).collect()
    }

    /// Yields every element path, in order of first occurrence.
    fn get_elements(&self) -> impl Iterator<Item = NodeId> {
        (ROOT + 1..self.tree.nodes.len()).filter(|&node| !self.get_info(node).is_attribute)
    }

    fn get_child_elements(&self, node: NodeId) -> Vec<NodeId> {
        self.tree.get_children(node).filter(|&child| !self.get_info(child).is_attribute).collect()
    }

    fn has_fields(&self, node: NodeId) -> bool {
        self.tree.get_children(node).next().is_some()
    }

    fn is_list(&self, node: NodeId) -> bool {
        self.get_info(node).is_repeated && self.has_fields(node)
    }

    fn is_ancestor(&self, node: NodeId, descendant: NodeId) -> bool {
        node != descendant && self.tree.get_path(descendant).contains(&node)
    }

    fn has_path(&self, node: NodeId, path: &str) -> bool {
        self.tree.get_children(node).any(|child| match path.strip_prefix(&self.get_info(child).folded_name) {
            Some("") => true,
            Some(suffix) => suffix.strip_prefix('.').is_some_and(|suffix| self.has_path(child, suffix)),
            None => false,
        })
    }

    /// Counts the mapped columns that the elements of `node` have.
    fn count_mapped_columns(&self, node: NodeId) -> usize {
        let info = self.get_info(node);
        let has_own_column = info.has_text && (info.is_repeated || self.has_fields(node));
        let is_present = |path: &&String| self.has_path(node, path) || (has_own_column && **path == info.folded_name);
        self.field_paths.iter().filter(is_present).count()
    }

    fn has_mapped_columns(&self, node: NodeId) -> bool {
        !self.field_paths.is_empty() && self.count_mapped_columns(node) == self.field_paths.len()
    }

    /// Returns the child of `node`, if `node` occurs once and has exactly one distinct child element, which has fields.
    fn get_wrapped_element(&self, node: NodeId) -> Option<NodeId> {
        let [child] = self.get_child_elements(node)[..] else { return None };
        (!self.get_info(node).is_repeated && self.has_fields(child)).then_some(child)
    }

    fn select_unique_candidate(&self, candidates: &[NodeId]) -> Result<Option<NodeId>> {
        match candidates {
            [] | [_] => Ok(candidates.first().copied()),
            _ => {
                Err(create_ambiguity_error(&candidates.iter().map(|&node| self.format_path(node)).collect::<Vec<_>>()))
            }
        }
    }

    /// `record_path` may select the records or their parent element.
    fn find_configured_record(&self) -> Result<Option<NodeId>> {
        if let Some(node) = self.get_elements().find(|&node| self.get_info(node).is_selected) {
            return Ok(self.get_wrapped_element(node).filter(|_| !self.has_mapped_columns(node)).or(Some(node)));
        }
        // An export without rows lacks the path too, but it has the expected root and nothing else that could be rows.
        let is_unexpected = |&node: &NodeId| match self.tree.nodes[node].parent {
            ROOT => self.get_info(node).folded_name != self.record_path[0],
            _ if self.field_paths.is_empty() => self.has_fields(node),
            _ => self.is_list(node) || self.has_mapped_columns(node),
        };
        if !self.get_elements().any(|node| is_unexpected(&node)) {
            return Ok(None);
        }
        let paths: Vec<String> =
            self.get_elements().filter(|&node| self.has_fields(node)).map(|node| self.format_path(node)).collect();
        Err(Error::new(
            "the file has no element at `recordPath`",
            format!("correct `recordPath`; the file has {}", text::truncate_text(&paths.join(", "), 1000)),
        ))
    }

    fn find_record_by_columns(&self) -> Result<Option<NodeId>> {
        let mut candidates: Vec<NodeId> = self.get_elements().filter(|&node| self.has_mapped_columns(node)).collect();
        let lists: Vec<NodeId> = candidates.iter().copied().filter(|&node| self.get_info(node).is_repeated).collect();
        // A single ancestor of a list remains a candidate: it may be the only record of this file.
        let is_unrelated_to_lists =
            |node| !lists.is_empty() && !lists.iter().any(|&list| list == node || self.is_ancestor(node, list));
        candidates.retain(|&node| !is_unrelated_to_lists(node));
        if !candidates.is_empty() {
            return self.select_unique_candidate(&candidates);
        }
        let has_data = self.get_elements().any(|node| {
            self.tree.nodes[node].parent != ROOT && (self.get_info(node).has_text || self.has_attributes(node))
        });
        // The closest match is sampled, so that the error lists its columns.
        let get_score = |&node: &NodeId| {
            (self.count_mapped_columns(node), self.is_list(node), self.tree.get_children(node).count())
        };
        let best_match = self.get_elements().max_by_key(get_score);
        Ok(best_match.filter(|&node| has_data || self.count_mapped_columns(node) > 0))
    }

    fn has_attributes(&self, node: NodeId) -> bool {
        self.tree.get_children(node).any(|child| self.get_info(child).is_attribute)
    }

    /// Without mapped names, only the structure can distinguish a wrapper from a record.
    fn find_record_by_structure(&self) -> Result<Option<NodeId>> {
        let Some(mut node) = self.select_unique_candidate(&self.get_child_elements(ROOT))? else { return Ok(None) };
        while let Some(child) = self.get_wrapped_element(node) {
            node = child;
        }
        let children = self.get_child_elements(node);
        if self.get_info(node).is_repeated {
            return Ok(Some(node));
        }
        if children.is_empty() && self.tree.nodes[node].parent == ROOT {
            return self.select_empty_root(node);
        }
        let is_outermost_list =
            |&list: &NodeId| self.tree.get_path(list).into_iter().find(|&node| self.is_list(node)) == Some(list);
        let mut candidates: Vec<NodeId> = self.get_elements().filter(is_outermost_list).collect();
        let has_own_values = children.is_empty() || children.iter().any(|&child| self.get_info(child).has_text);
        if let [child] = children[..]
            && self.get_info(child).is_repeated
        {
            candidates.push(child);
        } else if has_own_values {
            candidates.push(node);
        } else if candidates.is_empty() {
            candidates.extend(self.get_elements().filter(|&node| self.has_fields(node)));
        }
        self.select_unique_candidate(&candidates)
    }

    /// `<rows/>` has no rows, but `<row id="1"/>` and `<rows count="0"/>` are indistinguishable.
    fn select_empty_root(&self, node: NodeId) -> Result<Option<NodeId>> {
        if !self.has_fields(node) && !self.get_info(node).has_text {
            return Ok(None);
        }
        let path = self.format_path(node);
        Err(Error::new(
            format!("{path} is the only element, so it is either one row or an empty list"),
            format!("set `recordPath` to \"{path}\", or to the path that rows inside it would have"),
        ))
    }
}

/// Returns the folded element names from the root to a record, or none if the file has no records. Without
/// `record_path` the whole file is scanned, because a second matching list may be anywhere.
pub fn locate_records(text: &TextFile, record_path: &[String], fields: &[MappedField]) -> Result<Vec<String>> {
    let mut outline = Outline {
        tree: PathTree::new(),
        record_path: record_path.iter().map(|segment| remove_prefix(segment).to_owned()).collect(),
        open_elements: vec![(ROOT, 1)],
        element_count: 1,
        selected_count: 0,
        field_paths: fields.iter().map(MappedField::build_path).collect(),
    };
    XmlStream::new(text)?.read_content(&mut outline)?;
    let record = match (record_path, fields) {
        ([], []) => outline.find_record_by_structure(),
        ([], _) => outline.find_record_by_columns(),
        _ => outline.find_configured_record(),
    };
    Ok(record?.map(|node| outline.get_segments(node)).unwrap_or_default())
}
