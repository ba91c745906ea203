//! Converts the elements at one path into rows. A field's column is its path below the record: `address.city`, and for
//! a repeated element `tag`, `tag[1]` and so on. An attribute counts as a child element.

use encoding_rs::UTF_8;

use super::events::{ContentHandler, XmlStream};
use super::field::MappedField;
use super::tree::{NodeId, PathTree, ROOT};
use crate::codecs::document::{ColumnSet, ParsedRecord, RecordParser, RowBuffer};
use crate::codecs::record::trim_whitespace;
use crate::codecs::text::{Decoding, TextFile};
use crate::diagnostics::Result;
use crate::row::{ValueKind, fold_name};

struct OpenElement {
    node: NodeId,
    serial: u64,
    /// The offset of the element's text in `RecordState::text`.
    text_start: usize,
    has_children: bool,
    has_text: bool,
    is_nil: bool,
    /// The reason why the element's text cannot be read.
    error: Option<String>,
}

struct RecordState {
    /// The folded names from the root element to a record.
    record_path: Vec<String>,
    fields: Vec<MappedField>,
    decoding: Decoding,
    should_trim: bool,
    /// The number of open elements outside the records.
    outer_depth: usize,
    /// The number of those elements that are on `record_path`.
    matched_depth: usize,
    /// The unfolded name of the last record, cached to avoid folding it for each record.
    record_name: String,
    /// Each node's data is the columns that receive its value.
    tree: PathTree<Option<Vec<usize>>>,
    open_elements: Vec<OpenElement>,
    element_count: u64,
    text: String,
    has_value: bool,
}

/// Yields one record for each element at the record path.
pub struct XmlParser {
    stream: XmlStream,
    state: RecordState,
}

impl XmlParser {
    /// `record_path` contains the folded element names from the root to a record. If it is empty, there are no records.
    pub fn new(text: &TextFile, record_path: &[String], fields: &[MappedField], should_trim: bool) -> Result<Self> {
        let state = RecordState {
            record_path: record_path.to_vec(),
            fields: fields.to_vec(),
            decoding: text.decoding,
            should_trim,
            outer_depth: 0,
            matched_depth: 0,
            record_name: String::new(),
            tree: PathTree::new(),
            open_elements: Vec::new(),
            element_count: 0,
            text: String::new(),
            has_value: false,
        };
        Ok(Self { stream: XmlStream::new(text)?, state })
    }
}

impl RecordParser for XmlParser {
    const DUPLICATE_REASON: &str = "the record has several such elements; select one by its index, as in \"tag[0]\"";

    fn parse_record(&mut self, columns: &mut ColumnSet, buffer: &mut RowBuffer) -> Result<Option<ParsedRecord>> {
        self.state.text.clear();
        self.state.has_value = false;
        let has_record = self.stream.read_content(&mut RecordBuilder { state: &mut self.state, columns, buffer })?;
        Ok(has_record.then_some(if self.state.has_value { ParsedRecord::NonBlank } else { ParsedRecord::Blank }))
    }
}

impl RecordState {
    /// Tracks an element outside the records, and returns true if it starts a record.
    fn enter_outer_element(&mut self, name: &str) -> bool {
        let segment = self.record_path.get(self.outer_depth).filter(|_| self.matched_depth == self.outer_depth);
        let is_last_segment = segment.is_some() && self.outer_depth + 1 == self.record_path.len();
        if is_last_segment && name == self.record_name {
            return true;
        }
        let is_match = segment.is_some_and(|segment| *segment == fold_name(name));
        if is_last_segment && is_match {
            name.clone_into(&mut self.record_name);
            return true;
        }
        self.matched_depth += usize::from(is_match);
        self.outer_depth += 1;
        false
    }

    /// Returns the node of a new child or attribute of the innermost open element.
    #[inline]
    fn add_child(&mut self, name: &str) -> Result<NodeId> {
        let Some(parent) = self.open_elements.last_mut() else { return self.tree.get_child(ROOT, name) };
        parent.has_children = true;
        let node = self.tree.get_child(parent.node, name)?;
        let occurrence = self.tree.count_element(node, parent.serial);
        self.tree.get_occurrence(node, occurrence)
    }

    /// Returns the column named by the path of `node`, and the mapped columns that select it in another spelling.
    #[cold]
    fn resolve_columns(&self, node: NodeId, columns: &mut ColumnSet) -> Vec<usize> {
        let path = self.tree.get_path(node);
        // A record's own text is named after the record.
        let nodes: Vec<_> = path[usize::from(path.len() > 1)..].iter().map(|&node| &self.tree.nodes[node]).collect();
        let segments: Vec<(String, usize)> =
            nodes.iter().map(|node| (fold_name(&node.name), node.occurrence)).collect();
        let names = nodes.iter().map(|node| match node.occurrence {
            0 => node.name.to_string(),
            occurrence => format!("{}[{occurrence}]", node.name),
        });
        let mut column_indexes = Vec::from_iter(columns.get_column(&names.collect::<Vec<_>>().join(".")));
        for field in self.fields.iter().filter(|field| field.has_names(&segments)) {
            // The column is added even for another index, so that an index past the last element gives NULL.
            let column = columns.get_column(&field.name);
            column_indexes
                .extend(column.filter(|column| field.has_indexes(&segments) && !column_indexes.contains(column)));
        }
        column_indexes
    }
}

struct RecordBuilder<'a> {
    state: &'a mut RecordState,
    columns: &'a mut ColumnSet,
    buffer: &'a mut RowBuffer,
}

impl RecordBuilder<'_> {
    #[inline]
    fn push_value(&mut self, node: NodeId, kind: ValueKind, text: &str) {
        let state = &mut *self.state;
        if state.decoding.0 != UTF_8 && kind == ValueKind::Text && state.decoding.decode_text(text.as_bytes()).is_none()
        {
            let reason = state.decoding.format_invalid_row_reason();
            return self.push_value(node, ValueKind::Error, &reason);
        }
        if state.tree.nodes[node].data.is_none() {
            state.tree.nodes[node].data = Some(state.resolve_columns(node, self.columns));
        }
        let text = if state.should_trim { trim_whitespace(text) } else { text };
        state.has_value |= !text.is_empty();
        for &column in state.tree.nodes[node].data.iter().flatten() {
            self.buffer.push_value(column, |output| {
                output.push_str(text);
                kind
            });
        }
    }
}

impl ContentHandler for RecordBuilder<'_> {
    #[inline]
    fn start_element(&mut self, name: &str) -> Result<()> {
        let state = &mut *self.state;
        if state.open_elements.is_empty() && !state.enter_outer_element(name) {
            return Ok(());
        }
        let node = state.add_child(name)?;
        state.element_count += 1;
        state.open_elements.push(OpenElement {
            node,
            serial: state.element_count,
            text_start: state.text.len(),
            has_children: false,
            has_text: false,
            is_nil: false,
            error: None,
        });
        Ok(())
    }

    #[inline]
    fn add_attribute(&mut self, name: &str, value: Result<&str, String>) -> Result<()> {
        if self.is_in_record() {
            let node = self.state.add_child(name)?;
            match value {
                Ok(text) => self.push_value(node, ValueKind::Text, text),
                Err(reason) => self.push_value(node, ValueKind::Error, &reason),
            }
        }
        Ok(())
    }

    fn set_nil(&mut self) {
        self.state.open_elements.last_mut().into_iter().for_each(|element| element.is_nil = true);
    }

    #[inline]
    fn add_text(&mut self, text: Result<&str, String>) {
        let Some(element) = self.state.open_elements.last_mut() else { return };
        match text {
            Ok(text) => {
                element.has_text |= !text.trim_ascii_start().is_empty();
                self.state.text.push_str(text);
            }
            Err(reason) => element.error = Some(reason),
        }
    }

    #[inline]
    fn end_element(&mut self) -> bool {
        let state = &mut *self.state;
        let Some(element) = state.open_elements.pop() else {
            state.outer_depth -= 1;
            state.matched_depth = state.matched_depth.min(state.outer_depth);
            return false;
        };
        let is_record = state.open_elements.is_empty();
        if let Some(reason) = &element.error {
            self.push_value(element.node, ValueKind::Error, reason);
        } else if element.is_nil && !is_record {
            self.push_value(element.node, ValueKind::Null, "");
        } else if element.has_text || !(element.has_children || is_record) {
            // With mixed content this includes the text of the children, as the string value in XPath does.
            let text = std::mem::take(&mut state.text);
            self.push_value(element.node, ValueKind::Text, &text[element.text_start..]);
            self.state.text = text;
        }
        is_record
    }

    #[inline]
    fn is_in_record(&self) -> bool {
        !self.state.open_elements.is_empty()
    }
}
