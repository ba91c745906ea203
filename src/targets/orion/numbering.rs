//! Allocates the numbers of the entity ids `ID0`, `ID1`, ...
//!
//! Invariant: each number is committed before it is sent, so a resent row keeps its number, and no number is assigned
//! to two rows.
//!
//! Stored under `target/numbers/` and a big-endian serial, oldest first: the next free number (8 bytes), and then
//! pairs of a row's id (16 bytes) and its number (8 bytes), all big-endian.

use std::collections::VecDeque;
use std::sync::Arc;

use rustc_hash::FxHashMap;

use crate::diagnostics::Result;
use crate::row::RowId;
use crate::state::{self, KeyRange, ListenerState, WriteBatch};

const PREFIX: &[u8] = b"target/numbers/";
const PAIR_BYTES: usize = 24;
const ROWS_PER_PAGE: usize = 128;

struct NumberAssignment {
    number: u64,
    /// The next free number at the time when this assignment was last written.
    next_number_at_write: u64,
    /// True if the row was sent by this process and is not yet acknowledged.
    is_pending: bool,
}

struct Page {
    serial: u64,
    next_number_at_write: u64,
    rows: Vec<RowId>,
}

/// A persistent map from recent row ids to consecutive numbers.
pub struct NumberAllocator {
    state: ListenerState,
    /// A row is evicted after this many later rows, which must exceed the number of rows that a crash can repeat.
    retained_row_count: u64,
    next_number: u64,
    rows: FxHashMap<RowId, NumberAssignment>,
    pages: VecDeque<Page>,
    next_serial: u64,
    /// Retained until a commit succeeds, because a failed commit may have been applied.
    uncommitted_writes: WriteBatch,
}

fn build_page_key(serial: u64) -> Vec<u8> {
    [PREFIX, &serial.to_be_bytes()].concat()
}

impl NumberAllocator {
    /// Restores the assignments from `state`. Fails if a page is corrupt.
    pub async fn load_pages(state: ListenerState, retained_row_count: u64) -> Result<Self> {
        let (next_number, rows, pages, next_serial, uncommitted_writes) = Default::default();
        let mut allocator = Self {
            state: state.clone(),
            retained_row_count,
            next_number,
            rows,
            pages,
            next_serial,
            uncommitted_writes,
        };
        let create_corruption_error = || state::create_corruption_error("the numbers of Orion entities");
        state
            .visit_entries(KeyRange::from_prefix(PREFIX), |key, value| {
                allocator.read_page(key, value).ok_or_else(create_corruption_error)
            })
            .await?;
        Ok(allocator)
    }

    fn read_page(&mut self, key: &[u8], value: &[u8]) -> Option<()> {
        let serial = u64::from_be_bytes(key[PREFIX.len()..].try_into().ok()?);
        let (next_number, pairs) = value.split_first_chunk()?;
        let (pairs, []) = pairs.as_chunks::<PAIR_BYTES>() else { return None };
        (self.next_number, self.next_serial) = (u64::from_be_bytes(*next_number), serial + 1);
        let mut page = Page { serial, next_number_at_write: self.next_number, rows: Vec::with_capacity(pairs.len()) };
        for pair in pairs {
            let (row, number) = (RowId::from_be_bytes(*pair.first_chunk()?), u64::from_be_bytes(*pair.last_chunk()?));
            self.rows
                .insert(row, NumberAssignment { number, next_number_at_write: self.next_number, is_pending: false });
            page.rows.push(row);
        }
        self.pages.push_back(page);
        Some(())
    }

    /// Returns the number of each of `rows`, after all new assignments are committed.
    pub async fn assign_numbers(&mut self, rows: &[RowId]) -> Result<Vec<u64>> {
        let (mut numbers, mut rows_to_write) = (Vec::with_capacity(rows.len()), Vec::new());
        for &row in rows {
            let assignment = self.rows.entry(row).or_insert(NumberAssignment {
                number: self.next_number,
                next_number_at_write: 0,
                is_pending: true,
            });
            let is_new = assignment.number == self.next_number;
            self.next_number += u64::from(is_new);
            // A resent old row is rewritten, so that it is not evicted before its acknowledgement is committed.
            if is_new || assignment.next_number_at_write + self.retained_row_count / 2 < self.next_number {
                rows_to_write.push(row);
            }
            assignment.is_pending = true;
            numbers.push(assignment.number);
        }
        if !rows_to_write.is_empty() {
            self.write_pages(&rows_to_write);
            let pending_rows = self.evict_old_pages();
            self.write_pages(&pending_rows);
        }
        if !self.uncommitted_writes.is_empty() {
            self.state.commit_writes(Arc::new(self.uncommitted_writes.clone())).await?;
            self.uncommitted_writes = WriteBatch::default();
        }
        Ok(numbers)
    }

    /// Marks `rows` as delivered or dead-lettered, which allows their eviction.
    pub fn acknowledge_rows(&mut self, rows: &[RowId]) {
        for row in rows {
            self.rows.entry(*row).and_modify(|assignment| assignment.is_pending = false);
        }
    }

    fn write_pages(&mut self, rows: &[RowId]) {
        for rows in rows.chunks(ROWS_PER_PAGE) {
            let mut value = self.next_number.to_be_bytes().to_vec();
            for row in rows {
                let assignment = self.rows.get_mut(row).expect("only numbered rows are stored");
                assignment.next_number_at_write = self.next_number;
                value.extend(row.to_be_bytes().into_iter().chain(assignment.number.to_be_bytes()));
            }
            self.uncommitted_writes.put_value(build_page_key(self.next_serial), value);
            self.pages.push_back(Page {
                serial: self.next_serial,
                next_number_at_write: self.next_number,
                rows: rows.to_vec(),
            });
            self.next_serial += 1;
        }
    }

    /// Returns the pending rows of the evicted pages, which must be written again.
    fn evict_old_pages(&mut self) -> Vec<RowId> {
        let mut pending_rows = Vec::new();
        while let Some(page) =
            self.pages.pop_front_if(|page| page.next_number_at_write + self.retained_row_count < self.next_number)
        {
            self.uncommitted_writes.delete_key(build_page_key(page.serial));
            for row in page.rows {
                match self
                    .rows
                    .get(&row)
                    .filter(|assignment| assignment.next_number_at_write == page.next_number_at_write)
                {
                    Some(NumberAssignment { is_pending: true, .. }) => pending_rows.push(row),
                    Some(_) => _ = self.rows.remove(&row),
                    None => {}
                }
            }
        }
        pending_rows
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::{self, ParseContext};
    use crate::stores::registry::open_store;
    use crate::stores::settings::StoreSettings;

    #[tokio::test]
    async fn eviction_removes_old_rows_but_retains_pending_row() {
        let directory = tempfile::tempdir().unwrap();
        let parse_context = ParseContext::new(directory.path().to_owned());
        let location = config::Location { file: directory.path().into(), line: 1 };
        let root = config::Node { value: config::Value::Null, location };
        let settings = StoreSettings::parse(&parse_context.get_root_section(&root), directory.path().join("state"));
        let state = open_store(&settings).unwrap().unwrap().get_listener_state("spots");
        let mut allocator = NumberAllocator::load_pages(state.clone(), 20).await.unwrap();
        assert_eq!(allocator.assign_numbers(&[7]).await.unwrap(), [0]);
        for first_row in (100..200).step_by(10) {
            let rows: Vec<RowId> = (first_row..first_row + 10).collect();
            allocator.assign_numbers(&rows).await.unwrap();
            allocator.acknowledge_rows(&rows);
        }
        let mut reloaded_allocator = NumberAllocator::load_pages(state, 20).await.unwrap();
        assert!(reloaded_allocator.rows.len() <= 31, "{}", reloaded_allocator.rows.len());
        assert_eq!(reloaded_allocator.assign_numbers(&[7, 199, 500]).await.unwrap(), [0, 100, 101]);
    }
}
