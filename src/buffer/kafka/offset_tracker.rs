//! Tracks completed offsets. A commit contains the first incomplete offset and, as metadata, the completed ranges
//! after it, so that a shutdown or rebalance causes no duplicates even while one slow key blocks the offset.
//!
//! The metadata is `rowcast` followed by the gap and the length of each range: `rowcast 2+5 1+9`. If that is too long,
//! it may be `rowcast =` followed by a base64 bitmap with one bit for each offset, least significant first.

use std::collections::BTreeMap;
use std::ops::{Range, RangeInclusive};

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use rangemap::RangeSet;

use crate::row::RowId;

const METADATA_PREFIX: &str = "rowcast";
/// Brokers accept 4,096 bytes by default. Rows in ranges that do not fit are sent again.
const MAX_METADATA_BYTES: usize = 4000;
const BITMAP_PREFIX: &str = "rowcast =";
const MAX_BITMAP_BITS: i64 = 6 * MAX_METADATA_BYTES as i64;

/// The high 64 bits of the id are `partition`, and the low 64 bits are `offset`.
pub fn build_row_id(partition: i32, offset: i64) -> RowId {
    RowId::from(partition.cast_unsigned()) << 64 | RowId::from(offset.cast_unsigned())
}

/// The set of offsets that need no further delivery, by partition.
#[derive(Clone, Default)]
pub struct OffsetTracker {
    completed_offsets: BTreeMap<i32, RangeSet<i64>>,
}

impl OffsetTracker {
    /// Adds the offsets that a commit covers: all below `offset`, and the ranges in `metadata`.
    pub fn restore_commit(&mut self, partition: i32, offset: i64, metadata: &str) {
        self.completed_offsets.entry(partition).or_default();
        self.complete_offsets(partition, 0..offset);
        if let Some(bits) = metadata.strip_prefix(BITMAP_PREFIX).and_then(|text| STANDARD.decode(text).ok()) {
            let completed_offsets = (0..8 * bits.len())
                .filter(|index| bits[index / 8] >> (index % 8) & 1 == 1)
                .map(|index| offset + index as i64);
            return completed_offsets.for_each(|index| self.complete_offsets(partition, index..index + 1));
        }
        let mut end = offset;
        for range in metadata.strip_prefix(METADATA_PREFIX).unwrap_or_default().split_whitespace() {
            let parse_number = |text: &str| text.parse::<u32>().ok().map(i64::from);
            let Some((Some(gap), Some(length))) =
                range.split_once('+').map(|(a, b)| (parse_number(a), parse_number(b)))
            else {
                return;
            };
            self.complete_offsets(partition, end + gap..end + gap + length);
            end += gap + length;
        }
    }

    /// Marks `offsets` as completed. An empty range has no effect.
    pub fn complete_offsets(&mut self, partition: i32, offsets: Range<i64>) {
        if !offsets.is_empty() {
            self.completed_offsets.entry(partition).or_default().insert(offsets);
        }
    }

    /// Ignores `ids` that do not belong to a message, such as those of replayed rows.
    pub fn complete_rows(&mut self, ids: RangeInclusive<RowId>) {
        if let Ok(partition) = i32::try_from(ids.start() >> 64) {
            self.complete_offsets(partition, *ids.start() as i64..*ids.end() as i64 + 1);
        }
    }

    /// Marks `offset` and all later offsets as incomplete, after the partition's log was truncated.
    pub fn truncate_offsets(&mut self, partition: i32, offset: i64) {
        self.completed_offsets.entry(partition).or_default().remove(offset..i64::MAX);
    }

    /// Returns false for an unknown `partition`.
    pub fn is_completed(&self, partition: i32, offset: i64) -> bool {
        self.completed_offsets.get(&partition).is_some_and(|completed_offsets| completed_offsets.contains(&offset))
    }

    /// Returns (partition, offset to commit, metadata) for each partition.
    pub fn build_commits(&self) -> Vec<(i32, i64, String)> {
        let build_commit = |(partition, completed_offsets): (&i32, &RangeSet<i64>)| {
            let mut ranges = completed_offsets.iter().peekable();
            let offset = ranges.next_if(|range| range.start == 0).map_or(0, |range| range.end);
            let (mut metadata, mut end) = (METADATA_PREFIX.to_owned(), offset);
            while let Some(range) = ranges.next().filter(|_| metadata.len() <= MAX_METADATA_BYTES) {
                metadata += &format!(" {}+{}", range.start - end, range.end - range.start);
                end = range.end;
            }
            if metadata.len() > MAX_METADATA_BYTES && end - offset < MAX_BITMAP_BITS {
                let mut bits = [0_u8; MAX_BITMAP_BITS as usize / 8];
                let bitmap_range = offset..offset + MAX_BITMAP_BITS;
                let offsets = completed_offsets
                    .overlapping(&bitmap_range)
                    .flat_map(|range| range.start..range.end.min(bitmap_range.end));
                offsets.map(|index| (index - offset) as usize).for_each(|index| bits[index / 8] |= 1 << (index % 8));
                metadata = format!("{BITMAP_PREFIX}{}", STANDARD.encode(bits));
            }
            (*partition, offset, metadata)
        };
        self.completed_offsets.iter().map(build_commit).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn commit_metadata_round_trips_only_completed_offsets_up_to_size_limit() {
        let mut rng = fastrand::Rng::with_seed(3);
        for length in [0, 1, 10, 300, 20_000, 40_000] {
            let mut original_tracker = OffsetTracker::default();
            let mut restored_tracker = OffsetTracker::default();
            let completed_offsets: Vec<bool> = (0..length).map(|offset| offset < length / 4 || rng.bool()).collect();
            let offsets = || (0..).zip(&completed_offsets);
            offsets()
                .filter(|(_, is_completed)| **is_completed)
                .for_each(|(index, _)| original_tracker.complete_rows(build_row_id(2, index)..=build_row_id(2, index)));
            let (_, offset, metadata) = original_tracker.build_commits().pop().unwrap_or_default();
            assert!(metadata.len() <= 4096);
            assert_eq!(offset as usize, completed_offsets.iter().take_while(|is_completed| **is_completed).count());
            restored_tracker.restore_commit(2, offset, &metadata);
            assert!(offsets().all(|(index, is_completed)| restored_tracker.is_completed(2, index) == *is_completed
                || (*is_completed && index >= offset + 24_000)));
        }
    }
}
