//! The writes of one commit.

use serde::{Deserialize, Serialize};

/// The half-open range `start..end`, in lexicographic byte order.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct KeyRange {
    pub start: Vec<u8>,
    pub end: Vec<u8>,
}

impl KeyRange {
    /// Covers all keys. Every key begins with an ASCII word, so none reaches the end `0xFF`.
    pub fn new_unbounded() -> Self {
        Self { start: Vec::new(), end: vec![u8::MAX] }
    }

    /// Covers the keys that start with `prefix`.
    pub fn from_prefix(prefix: impl AsRef<[u8]>) -> Self {
        let start = prefix.as_ref().to_vec();
        let Some(last_index) = start.iter().rposition(|&byte| byte != u8::MAX) else {
            return Self { start, ..Self::new_unbounded() };
        };
        let mut end = start[..=last_index].to_vec();
        end[last_index] += 1;
        Self { start, end }
    }

    /// Covers exactly `key`.
    pub fn from_key(key: impl AsRef<[u8]>) -> Self {
        Self { start: key.as_ref().to_vec(), end: [key.as_ref(), &[0]].concat() }
    }

    /// Returns the part of the range that follows `key`, for pagination.
    pub fn with_start_after(self, key: &[u8]) -> Self {
        Self { start: [key, &[0]].concat(), ..self }
    }
}

/// One write to a listener's state. `Put` has the key and then the value.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum WriteOperation {
    Put(Vec<u8>, Vec<u8>),
    Delete(Vec<u8>),
    DeleteRange(KeyRange),
}

/// Writes that are applied atomically and in order, so a later write to a key overrides an earlier one.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct WriteBatch(Vec<WriteOperation>);

impl FromIterator<WriteOperation> for WriteBatch {
    fn from_iter<I: IntoIterator<Item = WriteOperation>>(operations: I) -> Self {
        Self(operations.into_iter().collect())
    }
}

impl WriteBatch {
    /// Inserts `key`, or replaces its value.
    pub fn put_value(&mut self, key: impl Into<Vec<u8>>, value: impl Into<Vec<u8>>) {
        self.0.push(WriteOperation::Put(key.into(), value.into()));
    }

    /// Stores `value` as JSON. Panics if `value` contains a map whose keys cannot be JSON strings.
    pub fn put_json(&mut self, key: impl Into<Vec<u8>>, value: &impl Serialize) {
        self.put_value(key, serde_json::to_vec(value).expect("stored types have text keys, so they always serialize"));
    }

    /// A key that does not exist is ignored.
    pub fn delete_key(&mut self, key: impl Into<Vec<u8>>) {
        self.0.push(WriteOperation::Delete(key.into()));
    }

    /// Also deletes the keys in `range` that earlier writes of this batch insert.
    pub fn delete_range(&mut self, range: KeyRange) {
        self.0.push(WriteOperation::DeleteRange(range));
    }

    /// The writes of `other` are applied after the existing writes.
    pub fn append_writes(&mut self, mut other: Self) {
        self.0.append(&mut other.0);
    }

    /// True if a commit of this batch would contain no operation.
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Yields the operations in the order in which they are applied.
    pub fn iter(&self) -> impl Iterator<Item = &WriteOperation> {
        self.0.iter()
    }

    /// Returns the approximate memory usage of the batch.
    pub fn get_byte_count(&self) -> usize {
        let get_size = |operation: &WriteOperation| match operation {
            WriteOperation::Put(key, value) => key.len() + value.len(),
            WriteOperation::Delete(key) => key.len(),
            WriteOperation::DeleteRange(range) => range.start.len() + range.end.len(),
        };
        self.iter().map(get_size).sum::<usize>() + size_of_val(&self.0[..])
    }
}
