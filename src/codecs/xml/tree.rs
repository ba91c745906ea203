//! Interns the distinct element paths of a document, so that each path is processed once rather than per element.

use rustc_hash::FxHashMap;

use crate::codecs::limits::{MAX_XML_PATH_BYTES, MAX_XML_PATHS};
use crate::diagnostics::{Error, Result, text};

/// An index into `PathTree::nodes`.
pub type NodeId = usize;

/// The parent of the outermost elements.
pub const ROOT: NodeId = 0;

/// One distinct element path, with the caller's `data`.
#[derive(Default)]
pub struct Node<T> {
    pub name: Box<str>,
    pub parent: NodeId,
    /// The number of preceding siblings with the same name. Only `get_occurrence` adds nodes for which it is not 0.
    pub occurrence: usize,
    pub data: T,
    children: FxHashMap<Box<str>, NodeId>,
    later_occurrences: Vec<NodeId>,
    path_bytes: usize,
    /// The node that last followed this node in a lookup. Records repeat, so this avoids most hash lookups.
    successor: NodeId,
    /// The serial number of the parent element to which `element_count` applies.
    parent_serial: u64,
    element_count: usize,
}

/// A tree of at most `MAX_XML_PATHS` element paths. Nodes are never removed.
pub struct PathTree<T> {
    pub nodes: Vec<Node<T>>,
    previous_node: NodeId,
}

impl<T: Default> PathTree<T> {
    /// Creates a tree that contains only `ROOT`.
    pub fn new() -> Self {
        Self { nodes: vec![Node { parent: NodeId::MAX, ..Node::default() }], previous_node: ROOT }
    }

    /// Returns the node for `name` under `parent`, and adds it if it is new.
    #[inline]
    pub fn get_child(&mut self, parent: NodeId, name: &str) -> Result<NodeId> {
        let mut child = self.nodes[self.previous_node].successor;
        if self.nodes[child].parent != parent || *self.nodes[child].name != *name {
            child = match self.nodes[parent].children.get(name) {
                Some(&child) => child,
                None => self.add_node(parent, name, 0)?,
            };
            self.nodes[self.previous_node].successor = child;
        }
        self.previous_node = child;
        Ok(child)
    }

    /// Counts an element of `node` in the element numbered `parent_serial`, and returns how many preceded it there.
    #[inline]
    pub fn count_element(&mut self, node: NodeId, parent_serial: u64) -> usize {
        let node = &mut self.nodes[node];
        node.element_count = if node.parent_serial == parent_serial { node.element_count + 1 } else { 1 };
        node.parent_serial = parent_serial;
        node.element_count - 1
    }

    /// Returns a separate node for each `occurrence` of `node`.
    #[inline]
    pub fn get_occurrence(&mut self, node: NodeId, occurrence: usize) -> Result<NodeId> {
        let Some(index) = occurrence.checked_sub(1) else { return Ok(node) };
        if index == self.nodes[node].later_occurrences.len() {
            let new_node = self.add_node(self.nodes[node].parent, &self.nodes[node].name.clone(), occurrence)?;
            self.nodes[node].later_occurrences.push(new_node);
        }
        Ok(self.nodes[node].later_occurrences[index])
    }

    #[cold]
    fn add_node(&mut self, parent: NodeId, name: &str, occurrence: usize) -> Result<NodeId> {
        let (node, path_bytes) = (self.nodes.len(), self.nodes[parent].path_bytes + name.len() + 1);
        if node > MAX_XML_PATHS || path_bytes > MAX_XML_PATH_BYTES {
            return Err(Error::new(
                format!(
                    "at <{}>, the file exceeds the limit of {} different element paths of \
                     {MAX_XML_PATH_BYTES} bytes",
                    text::truncate_text(name, 80),
                    text::format_number(MAX_XML_PATHS as u64)
                ),
                "set `recordPath` to the element that repeats for each row",
            ));
        }
        if occurrence == 0 {
            self.nodes[parent].children.insert(name.into(), node);
        }
        self.nodes.push(Node { name: name.into(), parent, occurrence, path_bytes, ..Node::default() });
        Ok(node)
    }

    /// Yields the first occurrence of each child of `node`, in arbitrary order.
    pub fn get_children(&self, node: NodeId) -> impl Iterator<Item = NodeId> {
        self.nodes[node].children.values().copied()
    }

    /// Returns the nodes from the outermost element to `node`, inclusive.
    pub fn get_path(&self, node: NodeId) -> Vec<NodeId> {
        let ancestors = std::iter::successors(Some(node), |&node| Some(self.nodes.get(node)?.parent));
        let mut path: Vec<NodeId> = ancestors.take_while(|&node| node != ROOT).collect();
        path.reverse();
        path
    }
}
