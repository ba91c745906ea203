//! The size and the checksum of the local store's entries. Every commit stores them.

use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

const MIN_FREED_BYTES: u64 = 512 << 10;

/// Incrementally maintained totals. Sizes include both keys and values.
#[derive(Clone, Copy, Default)]
pub struct Usage {
    pub live_bytes: u64,
    /// The highest `live_bytes` since the last compaction. sled's log does not shrink automatically.
    peak_bytes: u64,
    /// The sum of the entries' hashes, which a commit updates without reading the other entries.
    checksum: u64,
}

fn hash_entry(key: &[u8], value: &[u8]) -> u64 {
    xxh3_64_with_seed(value, xxh3_64(key))
}

impl Usage {
    /// Returns `None` unless `bytes` has exactly the length that `to_bytes` produces.
    pub fn from_bytes(bytes: &[u8]) -> Option<Self> {
        let (&[live_bytes, peak_bytes, checksum], []) = bytes.as_chunks() else { return None };
        let [live_bytes, peak_bytes, checksum] = [live_bytes, peak_bytes, checksum].map(u64::from_be_bytes);
        Some(Self { live_bytes, peak_bytes, checksum })
    }

    /// Returns the three fields as big-endian 64-bit integers.
    pub fn to_bytes(self) -> Vec<u8> {
        [self.live_bytes, self.peak_bytes, self.checksum].map(u64::to_be_bytes).concat()
    }

    /// Updates `live_bytes` and `checksum`, but not `peak_bytes`; see `update_peak`.
    pub fn add_entry(&mut self, key: &[u8], value: &[u8]) {
        self.live_bytes += (key.len() + value.len()) as u64;
        self.checksum = self.checksum.wrapping_add(hash_entry(key, value));
    }

    /// `key` and `value` must be those of an entry that was added.
    pub fn remove_entry(&mut self, key: &[u8], value: &[u8]) {
        self.live_bytes -= (key.len() + value.len()) as u64;
        self.checksum = self.checksum.wrapping_sub(hash_entry(key, value));
    }

    /// Compares the size and the checksum, and ignores `peak_bytes`.
    pub fn has_same_entries(&self, other: &Self) -> bool {
        (self.live_bytes, self.checksum) == (other.live_bytes, other.checksum)
    }

    /// Call once per commit, after all of its entries are counted.
    pub fn update_peak(&mut self) {
        self.peak_bytes = self.peak_bytes.max(self.live_bytes);
    }

    /// Returns the usage of a compacted copy.
    pub fn reset_peak(self) -> Self {
        Self { peak_bytes: self.live_bytes, ..self }
    }

    /// Makes `should_compact` return true until `reset_peak`.
    pub fn require_compaction(self) -> Self {
        Self { peak_bytes: u64::MAX, ..self }
    }

    /// A compaction copies at most twice the bytes that were freed, so its cost is linear in the deletions.
    pub fn should_compact(self) -> bool {
        self.peak_bytes.saturating_sub(self.live_bytes) >= MIN_FREED_BYTES.max(self.live_bytes / 2)
    }
}
