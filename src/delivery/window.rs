//! Buffers the rows that have been read and have no outcome yet, with their bodies. A batch is freed with its last row.

use std::collections::VecDeque;

use bytes::Bytes;
use xxhash_rust::xxh3::xxh3_128_with_seed;

use super::keyed_queue::QueuedRow;
use crate::contracts::Request;
use crate::row::{Batch, Row};
use crate::state::RowKeys;

/// The byte offsets of a row's route (`start..body_start`) and body (`body_start..end`) in its chunk's buffer.
#[derive(Clone, Copy, Debug, Default)]
pub struct Extent {
    pub start: usize,
    pub body_start: usize,
    pub end: usize,
}

/// A batch with its encoded rows. `extents` is indexed by row.
pub struct Chunk {
    pub batch: Batch,
    pub buffer: Bytes,
    pub extents: Vec<Extent>,
    /// By row index, or empty if no row has a key.
    pub keys: Vec<RowKeys>,
    /// The number of rows without an outcome.
    pub open_row_count: usize,
    /// The tracker's span that the rows belong to.
    pub span: u64,
}

impl Chunk {
    fn get_byte_count(&self) -> usize {
        self.batch.get_byte_count() + self.buffer.len() + size_of_val(&self.extents[..]) + size_of_val(&self.keys[..])
    }

    #[inline]
    fn get_row(&self, sequence: u64) -> (Row<'_>, RowKeys) {
        let index = get_row_index(sequence);
        (self.batch.get_row(index), self.keys.get(index).copied().unwrap_or_default())
    }
}

/// The chunks of one input in source order, addressed by row sequence.
#[derive(Default)]
pub struct Window {
    chunks: VecDeque<Option<Box<Chunk>>>,
    first_chunk_number: u64,
    open_row_count: usize,
    byte_count: usize,
}

/// A row's sequence has its chunk number in the high bits, and its row index in this many low bits.
const ROW_INDEX_BITS: u32 = 24;

fn get_row_index(sequence: u64) -> usize {
    (sequence & ((1 << ROW_INDEX_BITS) - 1)) as usize
}

impl Window {
    /// Returns the sequence of the first row of the next chunk.
    pub fn get_next_sequence(&self) -> u64 {
        (self.first_chunk_number + self.chunks.len() as u64) << ROW_INDEX_BITS
    }

    /// A chunk without open rows is dropped, and consumes no sequences.
    pub fn push(&mut self, chunk: Chunk) {
        if chunk.open_row_count > 0 {
            self.open_row_count += chunk.open_row_count;
            self.byte_count += chunk.get_byte_count();
            self.chunks.push_back(Some(Box::new(chunk)));
        }
    }

    /// Counts the rows without an outcome, whether queued or in flight.
    pub fn get_open_row_count(&self) -> usize {
        self.open_row_count
    }

    /// Returns the memory usage of all chunks that have an open row.
    pub fn get_byte_count(&self) -> usize {
        self.byte_count
    }

    fn get_chunk_index(&self, sequence: u64) -> usize {
        ((sequence >> ROW_INDEX_BITS) - self.first_chunk_number) as usize
    }

    fn get_chunk(&self, sequence: u64) -> &Chunk {
        self.chunks[self.get_chunk_index(sequence)].as_ref().expect("a chunk outlives its queued rows")
    }

    /// The bodies are in source order. `idempotency_seed` identifies the listener and its generation.
    pub fn build_request(&self, rows: &[QueuedRow], idempotency_seed: u64) -> Request {
        let mut sequences: Vec<u64> = rows.iter().map(|row| row.sequence).collect();
        sequences.sort();
        let mut request = Request {
            route: Bytes::new(),
            bodies: Vec::with_capacity(rows.len()),
            idempotency_key: 0,
            item_retry_count: 0,
        };
        for sequence in sequences {
            let chunk = self.get_chunk(sequence);
            let Extent { start, body_start, end } = chunk.extents[get_row_index(sequence)];
            if request.bodies.is_empty() {
                request.route = chunk.buffer.slice(start..body_start);
            }
            request.bodies.push(chunk.buffer.slice(body_start..end));
            let content_hash = xxh3_128_with_seed(&chunk.buffer[start..end], idempotency_seed);
            let parts = [request.idempotency_key, chunk.batch.get_row(get_row_index(sequence)).get_id(), content_hash];
            request.idempotency_key = xxh3_128_with_seed(parts.map(u128::to_le_bytes).as_flattened(), idempotency_seed);
        }
        request
    }

    /// Panics if the chunk of `sequence` has been freed.
    pub fn get_row(&self, sequence: u64) -> (Row<'_>, RowKeys) {
        self.get_chunk(sequence).get_row(sequence)
    }

    /// Removes a row, after passing it to `callback` with its keys and its span number.
    #[inline]
    pub fn remove_row(&mut self, sequence: u64, callback: impl FnOnce(Row, RowKeys, u64)) {
        let chunk_index = self.get_chunk_index(sequence);
        let chunk = self.chunks[chunk_index].as_mut().expect("a chunk outlives its queued rows");
        let (row, keys) = chunk.get_row(sequence);
        callback(row, keys, chunk.span);
        self.open_row_count -= 1;
        chunk.open_row_count -= 1;
        if chunk.open_row_count == 0 {
            self.byte_count -= chunk.get_byte_count();
            self.chunks[chunk_index] = None;
            while self.chunks.pop_front_if(|chunk| chunk.is_none()).is_some() {
                self.first_chunk_number += 1;
            }
        }
    }
}
