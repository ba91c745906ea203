//! Detects superseded dead letters. The index has one entry for each row key and resource key that has dead letters,
//! so the dead letter limit bounds it.
//!
//! Versions of a key are compared by rank: the number of the first dead letter that stored the version. Delivery
//! completes the versions of a key in source order, so a live row outranks every earlier version's dead letter.

use rustc_hash::{FxHashMap, FxHashSet};
use serde::{Deserialize, Serialize};
use tokio_util::sync::CancellationToken;

use super::keys::decode_dead_letter_number;
use crate::diagnostics::Result;
use crate::row::RowVersion;
use crate::state::backend::decode_json;
use crate::state::listener_state::ListenerState;
use crate::state::write_batch::{KeyRange, WriteBatch};

const KEY_PREFIX: &[u8] = b"replay/key/";

/// The keys that `BoundResource::compute_keys` derives from a row.
#[derive(Clone, Copy, Debug, Default)]
pub struct ResourceKeys {
    pub primary_key: Option<u64>,
    pub secondary_key: Option<u64>,
    /// Equal for rows that overwrite each other completely. It may equal `primary_key`, and orders no further rows.
    pub write_key: Option<u64>,
}

/// The keys under which a row is a version of other rows.
#[derive(Clone, Copy, Debug, Default)]
pub struct RowKeys {
    pub version: Option<RowVersion>,
    pub resource: ResourceKeys,
}

impl RowKeys {
    /// Each key that orders rows, with the version id if other rows can share the version.
    pub fn iter(&self) -> impl Iterator<Item = (u64, Option<u64>)> + use<> {
        let row_key = self.version.map(|version| (version.key, Some(version.id)));
        let resource_keys = self.resource.primary_key.into_iter().chain(self.resource.secondary_key);
        row_key.into_iter().chain(resource_keys.map(|key| (key, None)))
    }

    /// Yields the keys of `iter` and the write key, which are all the keys that the `VersionIndex` stores.
    pub fn iter_indexed(&self) -> impl Iterator<Item = (u64, Option<u64>)> + use<> {
        let write_key = self.resource.write_key.filter(|key| self.resource.primary_key != Some(*key));
        self.iter().chain(write_key.map(|key| (key, None)))
    }

    /// True if a newer row with `key` overwrites everything that this row sets. False for a stored key that the
    /// current mapping no longer produces.
    pub fn is_replaced_under(&self, key: u64) -> bool {
        self.resource.write_key == Some(key) || self.version.is_some_and(|version| version.key == key)
    }
}

/// The order of one version among the versions of `key`. A higher `rank` is newer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct KeyRank {
    pub key: u64,
    pub rank: u64,
}

#[derive(Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct IndexEntry {
    dead_letter_count: u64,
    /// The rank and the version id of the newest dead letter.
    newest_rank: u64,
    newest_version: Option<u64>,
    delivered_rank: u64,
    /// The highest rank that was sent and not rejected. The target may have it, even after a restart.
    sent_rank: u64,
    /// Each is cancelled when a replay's request with this key ends.
    #[serde(skip)]
    replay_requests: Vec<CancellationToken>,
}

impl IndexEntry {
    fn get_sibling_rank(&self, version: Option<u64>) -> Option<u64> {
        (version.is_some() && version == self.newest_version).then_some(self.newest_rank)
    }
}

/// The in-memory copy of the index. Changes become durable through `write_changes`.
#[derive(Default)]
pub struct VersionIndex {
    entries: FxHashMap<u64, IndexEntry>,
    changed_keys: FxHashSet<u64>,
}

impl VersionIndex {
    /// Reads every stored entry. Fails if one is corrupt.
    pub async fn load_index(state: &ListenerState) -> Result<Self> {
        let mut index = Self::default();
        let insert_entry = |key: &[u8], value: &[u8]| {
            index.entries.insert(decode_dead_letter_number(key), decode_json(key, value)?);
            Ok(())
        };
        state.visit_entries(KeyRange::from_prefix(KEY_PREFIX), insert_entry).await?;
        Ok(index)
    }

    /// True if no dead letter has a key, so that rows need no version checks.
    pub fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    /// The ranks of a live row, under those of its keys that have dead letters.
    pub fn rank_live_row(&self, keys: RowKeys) -> Vec<KeyRank> {
        let rank_key = |(key, version)| {
            let entry: &IndexEntry = self.entries.get(&key)?;
            Some(KeyRank { key, rank: entry.get_sibling_rank(version).unwrap_or(entry.newest_rank + 1) })
        };
        keys.iter_indexed().filter_map(rank_key).collect()
    }

    /// The ranks of a live row that becomes the dead letter `number`.
    pub fn rank_dead_letter(&self, keys: RowKeys, number: u64) -> Vec<KeyRank> {
        let get_rank = |key, version| self.entries.get(&key)?.get_sibling_rank(version);
        keys.iter_indexed()
            .map(|(key, version)| KeyRank { key, rank: get_rank(key, version).unwrap_or(number) })
            .collect()
    }

    /// Adds a reference to the entry of each key in `ranks`, and creates the entries that are missing.
    pub fn add_dead_letter(&mut self, ranks: &[KeyRank], version: Option<RowVersion>) {
        for &KeyRank { key, rank } in ranks {
            let entry = self.entries.entry(key).or_default();
            entry.dead_letter_count += 1;
            if rank >= entry.newest_rank {
                entry.newest_rank = rank;
                entry.newest_version = version.filter(|version| version.key == key).map(|version| version.id);
            }
            self.changed_keys.insert(key);
        }
    }

    /// An entry without dead letters is deleted by the next `write_changes`.
    pub fn remove_dead_letter(&mut self, ranks: &[KeyRank]) {
        self.update_entries(ranks, |entry, _| {
            entry.dead_letter_count = entry.dead_letter_count.saturating_sub(1);
            true
        });
    }

    /// True if a row that outranks `rank` under `key` was sent and not rejected.
    pub fn has_newer_row(&self, KeyRank { key, rank }: KeyRank) -> bool {
        self.entries.get(&key).is_some_and(|entry| entry.delivered_rank.max(entry.sent_rank) > rank)
    }

    /// Returns true if this supersedes a dead letter that was current.
    pub fn record_send(&mut self, ranks: &[KeyRank]) -> bool {
        self.update_entries(ranks, |entry, rank| {
            let is_newer = rank > entry.sent_rank.max(entry.delivered_rank);
            entry.sent_rank = entry.sent_rank.max(rank);
            is_newer
        })
    }

    /// A delivered version permanently supersedes the dead letters with a lower rank.
    pub fn record_delivery(&mut self, ranks: &[KeyRank]) {
        self.update_entries(ranks, |entry, rank| {
            let is_newer = rank > entry.delivered_rank;
            entry.delivered_rank = entry.delivered_rank.max(rank);
            is_newer
        });
    }

    /// A rejected version supersedes nothing.
    pub fn record_rejection(&mut self, ranks: &[KeyRank]) {
        self.update_entries(ranks, |entry, rank| {
            let is_last_sent = entry.sent_rank == rank;
            if is_last_sent {
                entry.sent_rank = 0;
            }
            is_last_sent
        });
    }

    /// Registers a replay's request, which is in flight until `request_ended` is cancelled.
    pub fn add_replay_request(&mut self, ranks: &[KeyRank], request_ended: &CancellationToken) {
        self.update_entries(ranks, |entry, _| {
            entry.replay_requests.retain(|request| !request.is_cancelled());
            entry.replay_requests.push(request_ended.clone());
            false
        });
    }

    /// The replay's in-flight requests that share a key with `ranks`.
    pub fn get_replay_requests(&self, ranks: &[KeyRank]) -> impl Iterator<Item = CancellationToken> {
        let entries = ranks.iter().filter_map(|rank| self.entries.get(&rank.key));
        entries.flat_map(|entry| &entry.replay_requests).filter(|request| !request.is_cancelled()).cloned()
    }

    /// `update` returns true if the stored entry must change. Returns true if any must.
    fn update_entries(&mut self, ranks: &[KeyRank], update: impl Fn(&mut IndexEntry, u64) -> bool) -> bool {
        let mut is_changed = false;
        for &KeyRank { key, rank } in ranks {
            if self.entries.get_mut(&key).is_some_and(|entry| update(entry, rank)) {
                self.changed_keys.insert(key);
                is_changed = true;
            }
        }
        is_changed
    }

    /// Appends the changes since the last call to `writes`.
    pub fn write_changes(&mut self, writes: &mut WriteBatch) {
        for key in std::mem::take(&mut self.changed_keys) {
            let stored_key = [KEY_PREFIX, &key.to_be_bytes()].concat();
            match self.entries.get(&key).filter(|entry| entry.dead_letter_count > 0) {
                Some(entry) => writes.put_json(stored_key, entry),
                None => {
                    self.entries.remove(&key);
                    writes.delete_key(stored_key);
                }
            }
        }
    }
}
