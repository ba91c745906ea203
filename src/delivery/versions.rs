//! Orders the versions of a row or resource, independently of the ordering key. A row is blocked while an earlier
//! version with one of its keys has no outcome. Rows of the same version, such as a split's children, are concurrent.

use std::collections::VecDeque;
use std::collections::hash_map::Entry;

use rustc_hash::FxHashMap;

/// The rows of one key that have no outcome.
struct KeyState {
    version: u64,
    open_row_count: usize,
    /// The version and the sequence of each later row, in source order.
    #[expect(clippy::box_collection, reason = "most keys have no second version, and small entries keep the map fast")]
    blocked_rows: Option<Box<VecDeque<(u64, u64)>>>,
}

/// Tracks the open rows of each row key and resource key. A key is removed with its last row.
#[derive(Default)]
pub struct VersionQueue {
    keys: FxHashMap<u64, KeyState>,
    /// The number of keys that block each blocked row, by sequence.
    blocker_counts: FxHashMap<u64, usize>,
}

impl VersionQueue {
    /// Adds a row under each `(key, version)`. Returns true if the row is blocked.
    pub fn push_row(&mut self, sequence: u64, versions: impl Iterator<Item = (u64, u64)>) -> bool {
        let mut blocker_count = 0;
        for (key, version) in versions {
            let state = self.keys.entry(key).or_insert(KeyState { version, open_row_count: 0, blocked_rows: None });
            if state.version == version
                && state.blocked_rows.as_ref().is_none_or(|blocked_rows| blocked_rows.is_empty())
            {
                state.open_row_count += 1;
            } else {
                state.blocked_rows.get_or_insert_default().push_back((version, sequence));
                blocker_count += 1;
            }
        }
        if blocker_count > 0 {
            self.blocker_counts.insert(sequence, blocker_count);
        }
        blocker_count > 0
    }

    /// Removes a row that has an outcome, and appends the rows that only it blocked to `unblocked_sequences`.
    pub fn remove_row(&mut self, keys: impl Iterator<Item = u64>, unblocked_sequences: &mut Vec<u64>) {
        for key in keys {
            let Entry::Occupied(mut entry) = self.keys.entry(key) else { continue };
            let KeyState { version, open_row_count, blocked_rows } = entry.get_mut();
            *open_row_count -= 1;
            if *open_row_count > 0 {
                continue;
            }
            let Some(blocked_rows) = blocked_rows.as_mut().filter(|blocked_rows| !blocked_rows.is_empty()) else {
                entry.remove();
                continue;
            };
            *version = blocked_rows[0].0;
            while let Some((_, sequence)) = blocked_rows.pop_front_if(|(next_version, _)| next_version == version) {
                *open_row_count += 1;
                let blocker_count = self.blocker_counts.get_mut(&sequence).expect("a blocked row has a count");
                *blocker_count -= 1;
                if *blocker_count == 0 {
                    self.blocker_counts.remove(&sequence);
                    unblocked_sequences.push(sequence);
                }
            }
        }
    }
}

#[cfg(test)]
mod tests {

    use super::*;
    use crate::delivery::keyed_queue::{KeyedQueue, QueuedRow};

    #[test]
    fn rows_are_sent_in_version_order_and_ordering_key_order() {
        for seed in 0..200 {
            let mut random = fastrand::Rng::with_seed(seed);
            let mut create_row =
                |sequence| (random.u64(..6), [(random.u64(..8), random.u64(..3)), (random.u64(100..130), sequence)]);
            let rows: Vec<(u64, [(u64, u64); 2])> = (0..100).map(&mut create_row).collect();
            let (mut queue, mut keyed_queue) = (VersionQueue::default(), KeyedQueue::default());
            let (mut next_sequence, mut in_flight_batches, mut is_completed) = (0, Vec::new(), vec![false; rows.len()]);
            while is_completed.contains(&false) {
                assert!(
                    next_sequence < rows.len() || keyed_queue.has_ready() || !in_flight_batches.is_empty(),
                    "seed {seed} deadlocks"
                );
                match random.u8(..3) {
                    0 if next_sequence < rows.len() => {
                        let (sequence, (key, versions)) = (next_sequence as u64, rows[next_sequence]);
                        if queue.push_row(sequence, versions.into_iter()) {
                            keyed_queue.block_row(sequence);
                        }
                        keyed_queue.push(QueuedRow { sequence, key, route: 0, byte_count: 1 });
                        next_sequence += 1;
                    }
                    1 if keyed_queue.has_ready() => {
                        let batch = keyed_queue.take_batch(random.usize(1..5), usize::MAX, false);
                        for index in batch.iter().map(|row| row.sequence as usize) {
                            for earlier_index in (0..index).filter(|earlier_index| !is_completed[*earlier_index]) {
                                let is_in_batch = batch.iter().any(|row| row.sequence == earlier_index as u64);
                                assert!(
                                    rows[earlier_index].0 != rows[index].0 || is_in_batch,
                                    "seed {seed}, row {index}"
                                );
                                let mut pairs = rows[earlier_index].1.iter().zip(&rows[index].1);
                                assert!(pairs.all(|(a, b)| a.0 != b.0 || a.1 == b.1), "seed {seed}, row {index}");
                            }
                        }
                        in_flight_batches.push(batch);
                    }
                    2 if !in_flight_batches.is_empty() => {
                        let (batch, mut unblocked_sequences) =
                            (in_flight_batches.swap_remove(random.usize(..in_flight_batches.len())), vec![]);
                        keyed_queue.release_keys(&batch);
                        for index in batch.iter().map(|row| row.sequence as usize) {
                            is_completed[index] = true;
                            queue.remove_row(rows[index].1.iter().map(|(key, _)| *key), &mut unblocked_sequences);
                        }
                        unblocked_sequences.into_iter().for_each(|sequence| keyed_queue.unblock_row(sequence));
                    }
                    _ => {}
                }
            }
            assert_eq!((queue.keys.len(), queue.blocker_counts.len(), keyed_queue.get_queued_row_count()), (0, 0, 0));
        }
    }
}
