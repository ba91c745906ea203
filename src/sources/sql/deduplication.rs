//! Separates the new rows of a read from those in the seen set. Equal identities are counted, so no row is lost.

use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::{xxh3_64, xxh3_128_with_seed};

use super::slider_value::{ONE, SliderValue};
use crate::row::RowId;

/// A row's identity.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Entry {
    pub slider_value: SliderValue,
    /// An integer key; a 96-bit hash; or, from the highest bit, `COMPOSITE_FLAG`, `EDITS_FLAG`, the key's hash and the
    /// content's hash.
    pub tag: u128,
}

const COMPOSITE_FLAG: u128 = 1 << 127;
const EDITS_FLAG: u128 = 1 << 126;

impl Entry {
    /// For a single integer key column, which is stored without hashing.
    pub fn from_integer_key(slider_value: SliderValue, key: i64) -> Self {
        Self { slider_value, tag: key.cast_unsigned().into() }
    }

    /// For any other key, or for content. Retains the high 96 bits of `hash`.
    pub fn from_hash(slider_value: SliderValue, hash: u128) -> Self {
        Self { slider_value, tag: hash >> 32 }
    }

    /// For a key that may not be unique, or whose edits are events.
    pub fn from_key_and_content(slider_value: SliderValue, key: u64, content: u64, should_emit_edits: bool) -> Self {
        Self {
            slider_value,
            tag: COMPOSITE_FLAG
                | if should_emit_edits { EDITS_FLAG } else { 0 }
                | u128::from(key >> 2) << 64
                | u128::from(content),
        }
    }

    /// Returns the identity without its content hash. Entries are compared only if their group keys are equal.
    fn get_group_key(&self) -> (SliderValue, u128) {
        (self.slider_value, if self.tag & COMPOSITE_FLAG == 0 { self.tag } else { self.tag >> 64 << 64 })
    }

    /// Returns the hash by which entries are partitioned, so that a group is never split.
    pub fn hash_group_key(&self) -> u64 {
        let (slider_value, tag) = self.get_group_key();
        xxh3_64([slider_value.to_le_bytes(), tag.to_le_bytes()].as_flattened())
    }

    /// `occurrence_index` is the number of equal entries before this one.
    #[inline]
    pub fn compute_row_id(&self, occurrence_index: u32) -> RowId {
        // Rows whose slider is their key get consecutive ids, which are stored as ranges.
        if occurrence_index == 0
            && u64::try_from(self.tag).is_ok_and(|key| SliderValue::from(key) * ONE == self.slider_value)
        {
            return self.tag;
        }
        xxh3_128_with_seed(
            [self.slider_value.to_le_bytes(), self.tag.to_le_bytes()].as_flattened(),
            occurrence_index.into(),
        )
    }
}

/// The status of a row that is not new. Any other status is the row's occurrence index.
pub const SEEN: u32 = u32::MAX;
/// A flag on the occurrence index, set if the read has several rows with this key and slider value.
pub const SHARED_KEY: u32 = 1 << 31;

/// An entry with the index of its row in the read, or with `SEEN` if it is from the seen set.
pub type Item = (Entry, u32);

/// `items` contains the seen entries, oldest first, and then the rows. Each row's status is written to its index in
/// `row_statuses`.
pub fn deduplicate_rows(items: &mut [Item], row_statuses: &mut [u32]) {
    items.sort_by_key(|(entry, _)| entry.get_group_key());
    for group in items.chunk_by_mut(|a, b| a.0.get_group_key() == b.0.get_group_key()) {
        match &*group {
            [.., (_, SEEN)] => {}
            [(_, row_index)] => row_statuses[*row_index as usize] = 0,
            // The key is unique in this read and is in the seen set, so different content indicates an edit.
            [.., (latest_entry, SEEN), (entry, row_index)] => {
                let is_edited = entry.tag & EDITS_FLAG != 0 && latest_entry != entry;
                let get_occurrence_index = || group.iter().filter(|(other, _)| other == entry).count() as u32 - 1;
                row_statuses[*row_index as usize] = if is_edited { get_occurrence_index() } else { SEEN };
            }
            _ => {
                group.sort_by_key(|(entry, _)| entry.tag);
                for equal_items in group.chunk_by(|a, b| a.0 == b.0) {
                    let seen_count = equal_items.partition_point(|(_, row_index)| *row_index == SEEN);
                    for (occurrence_index, (_, row_index)) in equal_items[seen_count..].iter().enumerate() {
                        row_statuses[*row_index as usize] =
                            if occurrence_index < seen_count { SEEN } else { occurrence_index as u32 | SHARED_KEY };
                    }
                }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn compute_statuses(seen_entries: &[Entry], rows: &[Entry]) -> Vec<u32> {
        let mut items: Vec<Item> =
            seen_entries.iter().map(|entry| (*entry, SEEN)).chain(rows.iter().copied().zip(0..)).collect();
        let mut row_statuses = vec![77; rows.len()];
        deduplicate_rows(&mut items, &mut row_statuses);
        row_statuses
    }

    #[test]
    fn equal_rows_are_counted() {
        let (a, b) = (Entry::from_integer_key(1, 1), Entry::from_integer_key(2, 1));
        assert_eq!(compute_statuses(&[a], &[a, a, a, b]), [SEEN, 1 | SHARED_KEY, 2 | SHARED_KEY, 0]);
        assert_eq!(compute_statuses(&[a, a], &[a]), [SEEN]);
    }

    #[test]
    fn duplicate_keys_are_distinguished_by_content() {
        let [a, b] = [1, 2].map(|content| Entry::from_key_and_content(1, 8, content, false));
        assert_eq!(compute_statuses(&[a], &[b]), [SEEN]);
        assert_eq!(compute_statuses(&[a], &[b, a]), [SHARED_KEY, SEEN]);
    }

    #[test]
    fn edit_to_earlier_version_is_new_event_with_new_id() {
        let [a, b] = [1, 2].map(|content| Entry::from_key_and_content(1, 8, content, true));
        assert_eq!(compute_statuses(&[a, b], &[a]), [1]);
        assert_eq!(compute_statuses(&[a, b, a], &[a]), [SEEN]);
        assert_ne!(a.compute_row_id(0), a.compute_row_id(1));
    }
}
