//! Tracks the columns of a file whose records name their own fields, in order of first occurrence.

use rustc_hash::FxHashMap;

use crate::codecs::limits::MAX_DOCUMENT_COLUMNS;
use crate::contracts::RequiredColumns;
use crate::diagnostics::{Error, Result};
use crate::row::{Schema, fold_name};

/// Up to this column count, every batch contains all columns.
const MAX_DENSE_COLUMNS: usize = 64;

/// Assigns a column index to each field name.
pub struct ColumnSet {
    names: Vec<String>,
    /// `None` caches that a key has no column.
    column_by_key: FxHashMap<String, Option<usize>>,
    /// Keyed by folded name, because one mapped key may have several spellings.
    mapped_columns: FxHashMap<String, Option<usize>>,
    sends_all_columns: bool,
    /// True if a batch can omit an unmapped column for which none of its rows has a value.
    allows_sparse_batches: bool,
    /// The column count when sampling ended.
    sampled_count: Option<usize>,
}

impl ColumnSet {
    /// Creates an empty set in the sampling phase, during which every new key adds a column.
    pub fn new(required_columns: &RequiredColumns) -> Self {
        Self {
            names: Vec::new(),
            column_by_key: FxHashMap::default(),
            mapped_columns: required_columns
                .names
                .iter()
                .chain(&required_columns.optional_names)
                .map(|name| (fold_name(name), None))
                .collect(),
            sends_all_columns: required_columns.sends_all_columns,
            allows_sparse_batches: required_columns.indexes.is_empty()
                && (!required_columns.sends_all_columns || required_columns.omits_nulls),
            sampled_count: None,
        }
    }

    /// Returns the number of columns discovered so far.
    pub fn len(&self) -> usize {
        self.names.len()
    }

    /// After this call, a new key adds a column only if it is sent.
    pub fn finish_sampling(&mut self) {
        self.sampled_count = Some(self.names.len());
    }

    /// True when each batch should have only the mapped columns and those that its rows use.
    pub fn is_sparse(&self) -> bool {
        self.allows_sparse_batches && self.len() > MAX_DENSE_COLUMNS
    }

    /// Returns the indexes of the mapped columns discovered so far, in arbitrary order.
    pub fn get_mapped_columns(&self) -> impl Iterator<Item = usize> {
        self.mapped_columns.values().flatten().copied()
    }

    /// Sorts `columns` into schema order. Columns discovered after sampling are sorted by name, so that a row has the
    /// same body, and therefore the same idempotency key, regardless of where reading resumed.
    pub fn sort_columns(&self, columns: &mut [usize]) {
        let sampled_count = self.sampled_count.unwrap_or(self.len());
        columns.sort_unstable_by_key(|&column| (column.min(sampled_count), &self.names[column]));
    }

    /// Builds a schema from the column indexes `columns`, in that order.
    pub fn build_schema(&self, columns: impl IntoIterator<Item = usize>) -> Schema {
        Schema::from_names(columns.into_iter().map(|column| &self.names[column]))
    }

    /// Returns the column for `key`, and adds it if it is new. `None` means that the key's values are discarded.
    #[inline]
    pub fn get_column(&mut self, key: &str) -> Option<usize> {
        self.column_by_key.get(key).copied().unwrap_or_else(|| self.add_key(key))
    }

    #[cold]
    fn add_key(&mut self, key: &str) -> Option<usize> {
        let next_column = self.len();
        let is_retained =
            (self.sends_all_columns || self.sampled_count.is_none()) && next_column <= MAX_DOCUMENT_COLUMNS;
        let column = match self.mapped_columns.get_mut(&fold_name(key)) {
            Some(column) => Some(*column.get_or_insert(next_column)),
            None => is_retained.then_some(next_column),
        };
        if column == Some(next_column) {
            self.names.push(key.to_owned());
        }
        if column == Some(next_column) || self.column_by_key.len() < 2 * MAX_DOCUMENT_COLUMNS {
            self.column_by_key.insert(key.to_owned(), column);
        }
        column
    }

    /// Fails if all columns are sent and their count exceeds `MAX_DOCUMENT_COLUMNS`.
    pub fn check_limit(&self) -> Result<()> {
        if self.sends_all_columns && self.len() > MAX_DOCUMENT_COLUMNS {
            return Err(Error::new(
                format!("the records have more than the limit of {MAX_DOCUMENT_COLUMNS} different keys"),
                "list the keys to send in the mapping",
            ));
        }
        Ok(())
    }

    /// Removes the columns that a malformed record added.
    pub fn truncate(&mut self, column_count: usize) {
        if self.len() > column_count {
            self.names.truncate(column_count);
            self.column_by_key.retain(|_, column| column.is_some_and(|column| column < column_count));
            self.mapped_columns.values_mut().for_each(|column| _ = column.take_if(|column| *column >= column_count));
        }
    }
}
