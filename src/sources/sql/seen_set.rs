//! The identities of the rows that were read at or above the low watermark, in chunks. At most `MAX_CACHE_BYTES` of
//! committed chunks stay in memory; the others are loaded from the store when a read overlaps their span.
//!
//! A chunk is stored under `source/seen/` and its big-endian id, as concatenated postcard `EncodedEntries`.
//!
//! Invariant: a chunk is evicted from memory only after its latest version is committed.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::deduplication::Entry;
use super::delta_encoding::DeltaEncoding;
use super::slider_value::Span;
use crate::diagnostics::{Error, Result};
use crate::state::{self, KeyRange, ListenerState, WriteBatch};

const CHUNK_KEY_PREFIX: &[u8] = b"source/seen/";
const MAX_CACHE_BYTES: usize = 512 * 1024;
/// Entries are appended to the newest chunk while it is smaller than this. The store's compaction moves a few values at
/// a time, and falls far behind if they are very small.
const MIN_CHUNK_BYTES: usize = 2048;
const MAX_CHUNK_ENTRIES: usize = 10_000;
/// A chunk with at most this many entries is re-encoded together with the appended entries.
const MAX_REENCODED_ENTRIES: usize = 512;

struct Chunk {
    span: Span,
    entry_count: usize,
    cached_bytes: Option<Vec<u8>>,
    /// The checkpoint that writes the latest version. Until it is committed, `cached_bytes` is the only copy.
    checkpoint_number: u64,
}

/// A persistent multiset of row identities, in insertion order.
pub struct SeenSet {
    state: ListenerState,
    chunks: BTreeMap<u64, Chunk>,
    cached_byte_count: usize,
    /// Every chunk with a lower id has been evicted from memory, or was reloaded since.
    eviction_cursor: u64,
    pending_writes: WriteBatch,
    checkpoint_number: u64,
}

impl SeenSet {
    /// Creates an empty set, without reading or deleting any chunks in `state`.
    pub fn new(state: ListenerState) -> Self {
        Self {
            state,
            chunks: BTreeMap::new(),
            cached_byte_count: 0,
            eviction_cursor: 0,
            pending_writes: WriteBatch::default(),
            checkpoint_number: 1,
        }
    }

    /// Reads the span and entry count of every stored chunk. Fails if a chunk is corrupt.
    pub async fn load_from_state(state: &ListenerState) -> Result<Self> {
        let mut seen_set = Self::new(state.clone());
        let load_chunk = |key: &[u8], value: &[u8]| {
            let chunk_id = key[CHUNK_KEY_PREFIX.len()..]
                .try_into()
                .map(u64::from_be_bytes)
                .map_err(|_| create_corruption_error())?;
            let cached_bytes = (seen_set.cached_byte_count + value.len() <= MAX_CACHE_BYTES).then(|| value.to_vec());
            let entries = decode_chunk(value)?;
            seen_set.insert_chunk(
                chunk_id,
                Chunk { span: compute_span(&entries), entry_count: entries.len(), cached_bytes, checkpoint_number: 0 },
            );
            Ok(())
        };
        state.visit_entries(KeyRange::from_prefix(CHUNK_KEY_PREFIX), load_chunk).await?;
        Ok(seen_set)
    }

    /// Returns an upper bound on the number of entries in `span`, without I/O.
    pub fn estimate_count(&self, span: Span) -> usize {
        self.find_overlapping_chunks(span).map(|(_, chunk)| chunk.entry_count).sum()
    }

    fn find_overlapping_chunks(&self, span: Span) -> impl Iterator<Item = (&u64, &Chunk)> {
        self.chunks.iter().filter(move |(_, chunk)| chunk.span.from < span.to && span.from < chunk.span.to)
    }

    /// Visits the entries in `span`, oldest first.
    pub async fn for_each_entry(&self, span: Span, mut visit: impl FnMut(Entry) -> Result<()>) -> Result<()> {
        for chunk_id in self.find_overlapping_chunks(span).map(|(chunk_id, _)| *chunk_id).collect::<Vec<_>>() {
            self.read_chunk(chunk_id)
                .await?
                .into_iter()
                .filter(|entry| span.contains(entry.slider_value))
                .try_for_each(&mut visit)?;
        }
        Ok(())
    }

    async fn read_chunk(&self, chunk_id: u64) -> Result<Vec<Entry>> {
        match &self.chunks[&chunk_id].cached_bytes {
            Some(bytes) => decode_chunk(bytes),
            None => {
                decode_chunk(&self.state.get(build_chunk_key(chunk_id)).await?.ok_or_else(create_corruption_error)?)
            }
        }
    }

    /// Appends `entries`. They are durable once the result of the next `take_writes` is committed.
    pub fn add_entries(&mut self, entries: &[Entry]) -> Result<()> {
        match self.chunks.last_key_value() {
            _ if entries.is_empty() => {}
            Some((&chunk_id, Chunk { cached_bytes: Some(bytes), entry_count, span, .. }))
                if bytes.len() < MIN_CHUNK_BYTES && entry_count + entries.len() <= MAX_CHUNK_ENTRIES =>
            {
                if *entry_count <= MAX_REENCODED_ENTRIES {
                    self.write_chunk(chunk_id, &[&decode_chunk(bytes)?, entries].concat());
                } else {
                    let added_span = compute_span(entries);
                    let span = Span { from: span.from.min(added_span.from), to: span.to.max(added_span.to) };
                    self.put_encoded_chunk(
                        chunk_id,
                        [&bytes[..], &encode_entries(entries)].concat(),
                        span,
                        entry_count + entries.len(),
                    );
                }
            }
            last => self.write_chunk(last.map_or(0, |(chunk_id, _)| chunk_id + 1), entries),
        }
        Ok(())
    }

    /// Removes the entries in `span`, and rewrites the chunks that it overlaps partially.
    pub async fn remove_span(&mut self, span: Span) -> Result<()> {
        for chunk_id in self.find_overlapping_chunks(span).map(|(chunk_id, _)| *chunk_id).collect::<Vec<_>>() {
            let chunk_span = self.chunks[&chunk_id].span;
            let mut retained_entries = if chunk_span.from < span.from || chunk_span.to > span.to {
                self.read_chunk(chunk_id).await?
            } else {
                Vec::new()
            };
            retained_entries.retain(|entry| !span.contains(entry.slider_value));
            self.write_chunk(chunk_id, &retained_entries);
        }
        Ok(())
    }

    /// Replaces the whole set with `entries`, and discards the pending writes of the previous content.
    pub fn replace_entries(&mut self, entries: &[Entry]) -> Result<()> {
        if !self.chunks.is_empty() {
            self.pending_writes = WriteBatch::default();
            self.pending_writes.delete_range(KeyRange::from_prefix(CHUNK_KEY_PREFIX));
        }
        (self.chunks, self.cached_byte_count) = (BTreeMap::new(), 0);
        entries.chunks(MAX_CHUNK_ENTRIES).try_for_each(|chunk| self.add_entries(chunk))
    }

    fn write_chunk(&mut self, chunk_id: u64, entries: &[Entry]) {
        if entries.is_empty() {
            self.remove_chunk(chunk_id);
            self.pending_writes.delete_key(build_chunk_key(chunk_id));
        } else {
            self.put_encoded_chunk(chunk_id, encode_entries(entries), compute_span(entries), entries.len());
        }
    }

    fn put_encoded_chunk(&mut self, chunk_id: u64, bytes: Vec<u8>, span: Span, entry_count: usize) {
        self.remove_chunk(chunk_id);
        self.pending_writes.put_value(build_chunk_key(chunk_id), bytes.clone());
        self.eviction_cursor = self.eviction_cursor.min(chunk_id);
        self.insert_chunk(
            chunk_id,
            Chunk { span, entry_count, cached_bytes: Some(bytes), checkpoint_number: self.checkpoint_number },
        );
    }

    fn remove_chunk(&mut self, chunk_id: u64) {
        self.cached_byte_count -=
            self.chunks.remove(&chunk_id).and_then(|chunk| chunk.cached_bytes).map_or(0, |bytes| bytes.len());
    }

    fn insert_chunk(&mut self, chunk_id: u64, chunk: Chunk) {
        self.cached_byte_count += chunk.cached_bytes.as_ref().map_or(0, Vec::len);
        self.chunks.insert(chunk_id, chunk);
    }

    /// Returns the writes since the last call, and their checkpoint number. Evicts chunks up to `committed_number`, the
    /// highest number that is known to be durable.
    pub fn take_writes(&mut self, committed_number: u64) -> (WriteBatch, u64) {
        let mut is_prefix_evicted = true;
        for (chunk_id, chunk) in self.chunks.range_mut(self.eviction_cursor..) {
            if self.cached_byte_count <= MAX_CACHE_BYTES {
                break;
            }
            is_prefix_evicted &= chunk.checkpoint_number <= committed_number;
            self.cached_byte_count -= chunk
                .cached_bytes
                .take_if(|_| chunk.checkpoint_number <= committed_number)
                .map_or(0, |bytes| bytes.len());
            if is_prefix_evicted {
                self.eviction_cursor = *chunk_id;
            }
        }
        self.checkpoint_number += 1;
        (std::mem::take(&mut self.pending_writes), self.checkpoint_number - 1)
    }
}

fn compute_span(entries: &[Entry]) -> Span {
    let slider_values = entries.iter().map(|entry| entry.slider_value);
    Span { from: slider_values.clone().min().unwrap_or(0), to: slider_values.max().unwrap_or(0) + 1 }
}

fn build_chunk_key(chunk_id: u64) -> Vec<u8> {
    [CHUNK_KEY_PREFIX, &chunk_id.to_be_bytes()].concat()
}

fn create_corruption_error() -> Error {
    state::create_corruption_error("the seen set")
}

#[derive(Serialize, Deserialize)]
struct EncodedEntries {
    slider_values: DeltaEncoding,
    tags: Tags,
}

#[derive(Serialize, Deserialize)]
enum Tags {
    Keys(DeltaEncoding),
    /// The byte width of each tag, and the little-endian tags.
    Hashes(u8, Vec<u8>),
}

fn encode_entries(entries: &[Entry]) -> Vec<u8> {
    let encode_field =
        |get_field: fn(&Entry) -> i128| DeltaEncoding::from_numbers(&entries.iter().map(get_field).collect::<Vec<_>>());
    let width = 16 - entries.iter().fold(0, |bits, entry| bits | entry.tag).leading_zeros() as usize / 8;
    let tags = if width <= 8 {
        Tags::Keys(encode_field(|entry| entry.tag.cast_signed()))
    } else {
        let mut bytes = Vec::with_capacity(width * entries.len());
        entries.iter().for_each(|entry| bytes.extend_from_slice(&entry.tag.to_le_bytes()[..width]));
        Tags::Hashes(width as u8, bytes)
    };
    let encoded_entries = EncodedEntries { slider_values: encode_field(|entry| entry.slider_value), tags };
    postcard::to_vec(&encoded_entries).expect("numbers always serialize")
}

fn decode_chunk(mut bytes: &[u8]) -> Result<Vec<Entry>> {
    let mut entries = Vec::new();
    while !bytes.is_empty() {
        let (encoded_entries, remainder) = postcard::take_from_bytes(bytes).map_err(|_| create_corruption_error())?;
        entries.append(&mut decode_entries(&encoded_entries)?);
        bytes = remainder;
    }
    Ok(entries)
}

fn decode_entries(encoded_entries: &EncodedEntries) -> Result<Vec<Entry>> {
    let tags: Vec<u128> = match &encoded_entries.tags {
        Tags::Keys(encoding) => encoding
            .decode_numbers()
            .ok_or_else(create_corruption_error)?
            .into_iter()
            .map(i128::cast_unsigned)
            .collect(),
        Tags::Hashes(width @ 1..=16, bytes) => {
            let decode_tag = |bytes: &[u8]| {
                let mut tag = [0; 16];
                tag[..bytes.len()].copy_from_slice(bytes);
                u128::from_le_bytes(tag)
            };
            bytes.chunks(usize::from(*width)).map(decode_tag).collect()
        }
        Tags::Hashes(..) => return Err(create_corruption_error()),
    };
    let slider_values = encoded_entries
        .slider_values
        .decode_numbers()
        .filter(|slider_values| slider_values.len() == tags.len())
        .ok_or_else(create_corruption_error)?;
    Ok(slider_values.into_iter().zip(tags).map(|(slider_value, tag)| Entry { slider_value, tag }).collect())
}

#[cfg(test)]
mod tests {

    use super::*;
    use crate::sources::sql::slider_value::{MAX_BOUND, MIN_BOUND, ONE, SliderValue};

    #[test]
    fn consecutive_keys_have_compact_stable_encoding() {
        let entries: Vec<Entry> =
            (5..1005).map(|key| Entry::from_integer_key(SliderValue::from(key) * ONE, key)).collect();
        let expected_bytes =
            [128, 200, 175, 160, 37, 128, 168, 214, 185, 7, 0, 1, 2, 231, 7, 0, 10, 2, 0, 1, 2, 231, 7];
        assert_eq!(encode_entries(&entries), expected_bytes);
        assert_eq!(decode_chunk(&expected_bytes).unwrap(), entries);
        assert_eq!(decode_chunk(&expected_bytes.repeat(2)).unwrap(), entries.repeat(2));
    }

    #[test]
    fn random_entries_round_trip() {
        let mut random = fastrand::Rng::with_seed(1);
        for iteration in 0..300 {
            let generate_entry = |_| {
                let slider_value = [random.i128(MIN_BOUND..MAX_BOUND), random.i128(0..3) * 1000][iteration % 2];
                match random.usize(..=iteration % 3) {
                    0 => Entry::from_integer_key(slider_value, random.i64(-2..2)),
                    1 => Entry::from_hash(slider_value, random.u128(..)),
                    _ => Entry::from_key_and_content(slider_value, random.u64(..), random.u64(..), random.bool()),
                }
            };
            let entries: Vec<Entry> = (0..=iteration).map(generate_entry).collect();
            assert_eq!(decode_chunk(&encode_entries(&entries)).unwrap(), entries);
        }
    }
}
