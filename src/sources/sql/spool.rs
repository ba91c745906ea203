//! Temporary storage for results that do not fit in memory.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::Path;

use serde::{Deserialize, Serialize};

use super::deduplication::Item;
use crate::diagnostics::{Error, Result};

/// The approximate number of items that are compared in memory at a time.
const ITEMS_PER_PARTITION: usize = 30_000;
const MAX_PARTITIONS: usize = 1024;
const ITEMS_PER_WRITE: usize = 128;

/// The location of one value in a `Spool`.
#[derive(Clone, Copy)]
pub struct Extent {
    offset: u64,
    length: usize,
}

/// An unlinked, append-only file, which the first write creates.
pub struct Spool<'a> {
    pub directory: &'a Path,
    file: Option<File>,
    length: u64,
}

impl<'a> Spool<'a> {
    /// Performs no I/O. The file will be created in `directory`.
    pub fn new(directory: &'a Path) -> Self {
        Self { directory, file: None, length: 0 }
    }

    /// Serializes `value` at the end of the file. An I/O error is transient.
    pub fn append_value(&mut self, value: &impl Serialize) -> Result<Extent> {
        let bytes = postcard::to_vec(value).map_err(|error| self.convert_error(error))?;
        let file = self.file.take().map_or_else(|| tempfile::tempfile_in(self.directory), Ok);
        let write_result = file.and_then(|file| self.file.insert(file).write_all_at(&bytes, self.length));
        write_result.map_err(|error| self.convert_error(error))?;
        let extent = Extent { offset: self.length, length: bytes.len() };
        self.length += bytes.len() as u64;
        Ok(extent)
    }

    /// The value may borrow from `buffer`, which is overwritten.
    pub fn read_value<'b, T: Deserialize<'b>>(&self, extent: Extent, buffer: &'b mut Vec<u8>) -> Result<T> {
        buffer.resize(extent.length, 0);
        let file = self.file.as_ref().expect("an extent exists only after a write");
        file.read_exact_at(buffer, extent.offset).map_err(|error| self.convert_error(error))?;
        postcard::from_bytes(buffer).map_err(|error| self.convert_error(error))
    }

    fn convert_error(&self, error: impl std::fmt::Display) -> Error {
        let message = format!("cannot spool a large result in {}: {error}", self.directory.display());
        Error::new_transient(message, "free space on that filesystem")
    }
}

#[derive(Clone, Default)]
struct Partition {
    spooled_extents: Vec<Extent>,
    buffered_items: Vec<Item>,
}

/// Items, hash-partitioned by group key so that each partition fits in memory. A partition keeps insertion order.
pub struct Partitions<'a> {
    partitions: Vec<Partition>,
    spool: Spool<'a>,
}

impl<'a> Partitions<'a> {
    /// `item_count` is an estimate, which determines the number of partitions.
    pub fn new(item_count: usize, directory: &'a Path) -> Self {
        let partition_count = item_count.div_ceil(ITEMS_PER_PARTITION).clamp(1, MAX_PARTITIONS);
        Self { partitions: vec![Partition::default(); partition_count], spool: Spool::new(directory) }
    }

    /// Buffers `item`, and spools a full buffer unless there is only one partition.
    #[inline]
    pub fn add_item(&mut self, item: Item) -> Result<()> {
        if let [partition] = &mut self.partitions[..] {
            partition.buffered_items.push(item);
            return Ok(());
        }
        let index = item.0.hash_group_key() as usize % self.partitions.len();
        let Partition { spooled_extents, buffered_items } = &mut self.partitions[index];
        buffered_items.push(item);
        if buffered_items.len() >= ITEMS_PER_WRITE {
            spooled_extents.push(self.spool.append_value(buffered_items)?);
            buffered_items.clear();
        }
        Ok(())
    }

    /// Yields between partitions, because all SQL listeners share this thread.
    pub async fn for_each_partition(mut self, mut visit: impl FnMut(&mut [Item])) -> Result<()> {
        let mut buffer = Vec::new();
        while let Some(Partition { spooled_extents, mut buffered_items }) = self.partitions.pop() {
            if !spooled_extents.is_empty() {
                tokio::task::yield_now().await;
                let mut items = Vec::with_capacity((spooled_extents.len() + 1) * ITEMS_PER_WRITE);
                for extent in spooled_extents {
                    items.append(&mut self.spool.read_value(extent, &mut buffer)?);
                }
                items.append(&mut buffered_items);
                buffered_items = items;
            }
            visit(&mut buffered_items);
        }
        Ok(())
    }
}
