//! The stored form of the ids of acknowledged rows that no checkpoint covers yet.

use std::ops::RangeInclusive;

use rangemap::RangeInclusiveSet;

use crate::row::RowId;

/// Decodes a value that is stored under `ACKNOWLEDGED_PREFIX`. Returns `None` if it is corrupt.
pub fn decode_acknowledged_ranges(value: &[u8]) -> Option<Vec<RangeInclusive<RowId>>> {
    let ranges: Vec<(RowId, RowId)> = postcard::from_bytes(value).ok()?;
    ranges
        .into_iter()
        .map(|(first_id, successor_count)| Some(first_id..=first_id.checked_add(successor_count)?))
        .collect()
}

/// Encodes each range as its first id and the number of ids that follow it.
pub fn encode_acknowledged_ranges(ranges: &RangeInclusiveSet<RowId>) -> Vec<u8> {
    let ranges: Vec<(RowId, RowId)> =
        ranges.iter().map(|range| (*range.start(), range.end() - range.start())).collect();
    postcard::to_vec(&ranges).expect("numbers always serialize")
}
