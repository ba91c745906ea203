//! Stores the keys of all listeners in one sled tree.
//!
//! sled keeps a few hundred pages of 16 values in memory regardless of its cache size, so values are stored in chunks.
//! The entry under a value's key contains the number of extra chunks, in four big-endian bytes, and the first chunk.

use std::collections::BTreeMap;
use std::io;
use std::path::Path;
use std::sync::Arc;

use rustix::io::Errno;

use super::preallocation::{self, SEGMENT_BYTES};
use super::sled_handle::SledHandle;
use super::usage::Usage;
use crate::state::{Entry, FreeSpace, KeyRange, WriteBatch, WriteOperation};

/// A listener's keys are prefixed with its name and a zero byte. Names are never empty, so these keys are reserved.
const COMMITS_KEY: &[u8] = b"\0commits";
const USAGE_KEY: &[u8] = b"\0usage";
const CHUNK_KEY_PREFIX: &[u8] = b"\0piece/";
const CHUNK_BYTES: usize = 1024;
/// sled rewrites a page after every few writes to it, so its log takes a multiple of the bytes written.
const WRITE_AMPLIFICATION: u64 = 4;
/// The share of an index page's rewrite that one write causes.
const LOG_BYTES_PER_WRITE: u64 = 512;
/// With longer keys a page can become a blob, which is a separate file and cannot be preallocated.
const MAX_INLINE_KEY_BYTES: usize = 400;
const COPY_FLUSH_ENTRY_COUNT: usize = 4096;

/// The writes of one commit, by listener.
pub type CommitParts = Vec<(String, Arc<WriteBatch>)>;

/// An open, verified database with its commit count and usage.
pub struct Database {
    pub sled: SledHandle,
    pub commit_count: u64,
    pub usage: Usage,
    max_key_bytes: usize,
    /// The estimated log space of the batches that were applied since the last sync.
    unsynced_bytes: u64,
}

/// A commit as writes to the tree.
pub struct PreparedBatch {
    writes: sled::Batch,
    usage: Usage,
    max_key_bytes: usize,
    log_bytes: u64,
}

fn build_full_key(listener: &str, key: &[u8]) -> Vec<u8> {
    [listener.as_bytes(), &[0], key].concat()
}

fn build_chunk_key(full_key: &[u8], number: u32) -> Vec<u8> {
    [CHUNK_KEY_PREFIX, full_key, &number.to_be_bytes()].concat()
}

/// Returns the number of extra chunks, and the first chunk.
fn split_head(head: &[u8]) -> sled::Result<(u32, &[u8])> {
    let (extra_chunk_count, first_chunk) = head.split_first_chunk().ok_or_else(create_missing_chunk_error)?;
    Ok((u32::from_be_bytes(*extra_chunk_count), first_chunk))
}

fn create_missing_chunk_error() -> sled::Error {
    sled::Error::Unsupported("a part of a value is missing".into())
}

impl Database {
    /// Reads every entry, and fails unless they match the stored checksum.
    pub fn open_database(path: &Path) -> sled::Result<Self> {
        let sled = SledHandle::open_database(path)?;
        let (mut measured_usage, mut max_key_bytes) = (Usage::default(), 0);
        for entry in sled.iterate_entries() {
            let (key, value) = entry?;
            if key != COMMITS_KEY && key != USAGE_KEY {
                measured_usage.add_entry(&key, &value);
                max_key_bytes = max_key_bytes.max(key.len());
            }
        }
        let commit_count = sled.tree.get(COMMITS_KEY)?.and_then(|value| value[..].try_into().ok());
        let commit_count = commit_count.map_or(0, u64::from_be_bytes);
        let usage = match sled.tree.get(USAGE_KEY)? {
            Some(stored_usage) => Usage::from_bytes(&stored_usage)
                .filter(|stored_usage| stored_usage.has_same_entries(&measured_usage))
                .ok_or_else(|| sled::Error::Unsupported("the entries do not match their checksum".into()))?,
            None if commit_count == 0 => measured_usage,
            // Format 1, whose log can hold the plaintext passwords of deleted router configurations.
            None => measured_usage.require_compaction(),
        };
        Ok(Self { sled, commit_count, usage, max_key_bytes, unsynced_bytes: 0 })
    }

    fn iterate_range(&self, listener: &str, range: &KeyRange) -> sled::Iter {
        self.sled.tree.range(build_full_key(listener, &range.start)..build_full_key(listener, &range.end))
    }

    /// Returns the first `limit` entries of `listener` in `range`, in key order and without the listener prefix.
    pub fn scan_range(&self, listener: &str, range: &KeyRange, limit: usize) -> sled::Result<Vec<Entry>> {
        let read_entry = |(key, head): (sled::IVec, sled::IVec)| {
            let (extra_chunk_count, first_chunk) = split_head(&head)?;
            let mut value = first_chunk.to_vec();
            for number in 0..extra_chunk_count {
                value.extend_from_slice(
                    &self.sled.tree.get(build_chunk_key(&key, number))?.ok_or_else(create_missing_chunk_error)?,
                );
            }
            Ok((key[listener.len() + 1..].to_vec(), value))
        };
        self.iterate_range(listener, range).take(limit).map(|result| read_entry(result?)).collect()
    }

    /// Returns the name of every listener that has an entry, in byte order.
    pub fn list_listeners(&self) -> sled::Result<Vec<String>> {
        let mut names = Vec::new();
        let mut lower_bound = vec![1];
        while let Some((key, _)) = self.sled.tree.get_gt(&lower_bound)? {
            let name = key.split(|&byte| byte == 0).next().unwrap_or_default();
            names.push(String::from_utf8_lossy(name).into_owned());
            lower_bound = [name, &[1]].concat();
        }
        Ok(names)
    }

    /// Returns the writes that move all entries of `old_name` to `new_name`. It does not apply them.
    pub fn build_rename_writes(&self, old_name: String, new_name: String) -> sled::Result<CommitParts> {
        let (mut removal, mut copy) = (WriteBatch::default(), WriteBatch::default());
        removal.delete_range(KeyRange::new_unbounded());
        self.scan_range(&old_name, &KeyRange::new_unbounded(), usize::MAX)?
            .into_iter()
            .for_each(|(key, value)| copy.put_value(key, value));
        Ok(vec![(old_name, removal.into()), (new_name, copy.into())])
    }

    /// Converts `parts` to chunk writes against the current entries, so no other batch may be applied before it.
    pub fn prepare_batch(&self, parts: &[(String, Arc<WriteBatch>)]) -> sled::Result<PreparedBatch> {
        let (usage, max_key_bytes) = (self.usage, self.max_key_bytes);
        let mut batch = PreparedBatch { writes: sled::Batch::default(), usage, max_key_bytes, log_bytes: 0 };
        for (key, value) in self.compute_final_values(parts)? {
            let old_head = self.sled.tree.get(&key)?;
            let old_count = old_head.as_ref().map_or(Ok(0), |head| split_head(head).map(|(count, _)| count))?;
            let mut chunks = value.unwrap_or_default().chunks(CHUNK_BYTES);
            let (first_chunk, count) = (chunks.next().unwrap_or_default(), chunks.len() as u32);
            for number in 0..count.max(old_count) {
                let chunk_key = build_chunk_key(&key, number);
                let old_chunk = if number < old_count { self.sled.tree.get(&chunk_key)? } else { None };
                batch.add_write(chunk_key, old_chunk.as_deref(), chunks.next());
            }
            let head = value.map(|_| [&count.to_be_bytes(), first_chunk].concat());
            batch.add_write(key, old_head.as_deref(), head.as_deref());
        }
        Ok(batch)
    }

    /// Measures the file system that contains the log.
    pub fn measure_free_space(&self) -> io::Result<FreeSpace> {
        Ok(rustix::fs::fstatvfs(self.sled.get_log())?.into())
    }

    /// Fails with ENOSPC unless the log has space for `batch`. A batch that shrinks the state may use the margin.
    pub fn reserve_space(&self, batch: &PreparedBatch) -> io::Result<()> {
        let (log, free_space) = (self.sled.get_log(), self.measure_free_space()?);
        let log_bytes = self.unsynced_bytes + batch.log_bytes;
        if batch.usage.live_bytes < self.usage.live_bytes {
            // A deletion frees segments for its own later writes, so it can succeed with less than its estimate.
            return preallocation::preallocate_blocks(log, log_bytes + SEGMENT_BYTES, free_space.available_bytes)
                .or_else(|_| preallocation::preallocate_blocks(log, SEGMENT_BYTES, free_space.available_bytes));
        }
        if batch.max_key_bytes > MAX_INLINE_KEY_BYTES && free_space.is_low() {
            return Err(Errno::NOSPC.into());
        }
        let max_new_bytes = free_space.available_bytes.saturating_sub(free_space.margin_bytes);
        preallocation::preallocate_blocks(log, log_bytes + 2 * SEGMENT_BYTES, max_new_bytes)
    }

    /// Applies `batch` atomically. It is durable only after `sync_writes`.
    pub fn apply_batch(&mut self, mut batch: PreparedBatch) -> sled::Result<()> {
        batch.usage.update_peak();
        batch.writes.insert(COMMITS_KEY, &(self.commit_count + 1).to_be_bytes());
        batch.writes.insert(USAGE_KEY, batch.usage.to_bytes());
        self.sled.tree.apply_batch(batch.writes)?;
        (self.usage, self.max_key_bytes) = (batch.usage, batch.max_key_bytes);
        self.commit_count += 1;
        self.unsynced_bytes += batch.log_bytes;
        Ok(())
    }

    /// Makes all applied batches durable.
    pub fn sync_writes(&mut self) -> sled::Result<()> {
        self.sled.sync_files().map(|()| self.unsynced_bytes = 0)
    }

    /// The estimated disk space that `write_copy` takes.
    pub fn estimate_copy_bytes(&self) -> u64 {
        WRITE_AMPLIFICATION * self.usage.live_bytes + 2 * SEGMENT_BYTES
    }

    /// Writes the live entries to a new database at `path`.
    pub fn write_copy(&self, path: &Path) -> sled::Result<()> {
        let mut copy = SledHandle::open_database(path)?;
        let copy_entries = || {
            for (index, entry) in self.sled.iterate_entries().enumerate() {
                let (key, value) = entry?;
                copy.tree.insert(key, value)?;
                if index % COPY_FLUSH_ENTRY_COUNT == 0 {
                    copy.tree.flush()?;
                    crate::runtime::check_failpoint!("compaction.during_copy");
                }
            }
            copy.tree.insert(USAGE_KEY, self.usage.reset_peak().to_bytes())
        };
        copy_entries().inspect_err(|_| _ = copy.prepare_close())?;
        copy.sync_files()
    }

    /// Returns the final value of each key that `parts` modify. `None` is a deletion.
    fn compute_final_values<'a>(
        &self,
        parts: &'a [(String, Arc<WriteBatch>)],
    ) -> sled::Result<BTreeMap<Vec<u8>, Option<&'a [u8]>>> {
        let mut values = BTreeMap::new();
        for (listener, writes) in parts {
            for operation in writes.iter() {
                match operation {
                    WriteOperation::Put(key, value) => {
                        _ = values.insert(build_full_key(listener, key), Some(&value[..]))
                    }
                    WriteOperation::Delete(key) => _ = values.insert(build_full_key(listener, key), None),
                    WriteOperation::DeleteRange(range) if range.start >= range.end => {}
                    WriteOperation::DeleteRange(range) => {
                        // The tree does not yet contain the earlier writes of this commit.
                        let pending_values = values
                            .range_mut(build_full_key(listener, &range.start)..build_full_key(listener, &range.end));
                        pending_values.for_each(|(_, value)| *value = None);
                        for key in self.iterate_range(listener, range).keys() {
                            values.insert(key?.to_vec(), None);
                        }
                    }
                }
            }
        }
        Ok(values)
    }
}

impl PreparedBatch {
    fn add_write(&mut self, key: Vec<u8>, old_value: Option<&[u8]>, new_value: Option<&[u8]>) {
        old_value.inspect(|value| self.usage.remove_entry(&key, value));
        let value_bytes = new_value.or(old_value).unwrap_or_default().len();
        self.log_bytes += WRITE_AMPLIFICATION * (key.len() + value_bytes) as u64 + LOG_BYTES_PER_WRITE;
        let Some(value) = new_value else { return self.writes.remove(key) };
        self.usage.add_entry(&key, value);
        self.max_key_bytes = self.max_key_bytes.max(key.len());
        self.writes.insert(key, value);
    }

    /// Records in the same commit that the replaced values must be erased from the log.
    pub fn require_compaction(&mut self) {
        self.usage = self.usage.require_compaction();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn database_matches_map_model_for_any_value_size_without_orphaned_chunks() {
        let directory = tempfile::tempdir().unwrap();
        let mut database = Database::open_database(directory.path()).unwrap();
        let (mut random, mut model) = (fastrand::Rng::with_seed(1), BTreeMap::<Vec<u8>, Vec<u8>>::new());
        for _ in 0..300 {
            let mut writes = WriteBatch::default();
            for _ in 0..random.usize(1..6) {
                // Some keys are prefixes of others.
                let [key, end] = [(); 2].map(|()| (0..random.usize(1..6)).map(|_| random.u8(..2)).collect::<Vec<_>>());
                match random.usize(..8) {
                    0 => {
                        model.retain(|stored_key, _| *stored_key < key || *stored_key >= end);
                        writes.delete_range(KeyRange { start: key, end });
                    }
                    1 | 2 => {
                        model.remove(&key);
                        writes.delete_key(key);
                    }
                    _ => {
                        let mut value =
                            vec![0; (random.usize(..5) * CHUNK_BYTES + 1).saturating_sub(random.usize(..3))];
                        random.fill(&mut value);
                        model.insert(key.clone(), value.clone());
                        writes.put_value(key, value);
                    }
                }
            }
            database.apply_batch(database.prepare_batch(&[("rows".into(), writes.into())]).unwrap()).unwrap();
            assert!(
                database.scan_range("rows", &KeyRange::new_unbounded(), usize::MAX).unwrap()
                    == Vec::from_iter(model.clone())
            );
            let chunk_count: usize = model.values().map(|value| value.len().div_ceil(CHUNK_BYTES).max(1)).sum();
            assert_eq!(database.sled.tree.len(), 2 + chunk_count);
        }
        assert_eq!(database.list_listeners().unwrap(), ["rows"]);
        drop(database);

        let database = Database::open_database(directory.path()).unwrap();
        assert_eq!(database.commit_count, 300);
        database.sled.tree.pop_max().unwrap();
        drop(database);
        assert!(Database::open_database(directory.path()).err().unwrap().to_string().contains("checksum"));
    }
}
