//! Distinguishes a repeated DELETE from a first one, also across restarts. A 404 to a repeated DELETE means that the
//! earlier attempt removed the resource. A 404 to a first one can mean a wrong URL, so it is never a delivery.
//!
//! Each idempotency key is committed, under `target/deletes/`, before its first attempt.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex};

use rustc_hash::FxHashMap;

use crate::contracts::{RetryCause, SendOutcome};
use crate::diagnostics::Result;
use crate::runtime::lock_mutex;
use crate::state::{self, KeyRange, ListenerState, WriteBatch};

const PREFIX: &[u8] = b"target/deletes/";

/// The persisted idempotency keys of the DELETE requests that may have been applied.
pub struct DeleteLog {
    listener_state: ListenerState,
    /// The number of completed keys to retain, which must exceed the number of rows that a crash can repeat.
    max_completed_count: usize,
    state: Mutex<State>,
    /// The highest `State::version` that is committed. The lock is held during a commit.
    committed_version: tokio::sync::Mutex<u64>,
}

#[derive(Default)]
struct State {
    /// Each key that may have been applied, and whether its row is still being retried.
    is_pending_by_key: FxHashMap<u128, bool>,
    /// Oldest first.
    completed_keys: VecDeque<u128>,
    uncommitted_writes: WriteBatch,
    version: u64,
}

fn build_store_key(key: u128) -> Vec<u8> {
    [PREFIX, &key.to_be_bytes()].concat()
}

impl State {
    fn remove_key(&mut self, key: u128) {
        self.is_pending_by_key.remove(&key);
        self.uncommitted_writes.delete_key(build_store_key(key));
    }
}

impl DeleteLog {
    /// Treats every stored key as completed. Fails if a key is corrupt.
    pub async fn load_keys(listener_state: ListenerState, max_completed_count: usize) -> Result<Self> {
        let mut state = State::default();
        let add_key = |store_key: &[u8], _: &[u8]| {
            let key = store_key[PREFIX.len()..]
                .try_into()
                .map_err(|_| state::create_corruption_error("the keys of DELETE requests"))?;
            state.completed_keys.push_back(u128::from_be_bytes(key));
            Ok(())
        };
        listener_state.visit_entries(KeyRange::from_prefix(PREFIX), add_key).await?;
        state.is_pending_by_key.extend(state.completed_keys.iter().map(|key| (*key, false)));
        Ok(Self {
            listener_state,
            max_completed_count,
            state: Mutex::new(state),
            committed_version: Default::default(),
        })
    }

    /// Call before each attempt. Returns true if an earlier attempt may have been applied.
    pub async fn begin_attempt(&self, key: u128) -> Result<bool> {
        {
            let mut state = lock_mutex(&self.state);
            if state.is_pending_by_key.insert(key, true).is_some() {
                return Ok(true);
            }
            state.uncommitted_writes.put_value(build_store_key(key), []);
        }
        self.commit_writes().await.map(|()| false).inspect_err(|_| lock_mutex(&self.state).remove_key(key))
    }

    /// Records `outcome`, and removes `key` if no attempt was applied. `is_repeat` is the result of `begin_attempt`.
    pub async fn end_attempt(&self, key: u128, is_repeat: bool, outcome: &SendOutcome) {
        let was_not_applied = match outcome {
            SendOutcome::Retry { cause, .. } => !matches!(cause, RetryCause::Unknown | RetryCause::ServerError),
            outcome => matches!(outcome, SendOutcome::Hold(_) | SendOutcome::Rejected { .. }),
        };
        if was_not_applied && !is_repeat {
            lock_mutex(&self.state).remove_key(key);
            // After a failure, the removal stays in `uncommitted_writes` for the next commit.
            _ = self.commit_writes().await;
        } else if !outcome.is_retry() {
            let mut state = lock_mutex(&self.state);
            state.is_pending_by_key.insert(key, false);
            state.completed_keys.push_back(key);
        }
    }

    /// Concurrent callers share one commit.
    async fn commit_writes(&self) -> Result<()> {
        let required_version = {
            let mut state = lock_mutex(&self.state);
            state.version += 1;
            state.version
        };
        let mut committed_version = self.committed_version.lock().await;
        if *committed_version >= required_version {
            return Ok(());
        }
        let (writes, version) = {
            let mut state = lock_mutex(&self.state);
            self.evict_keys(&mut state);
            (Arc::new(std::mem::take(&mut state.uncommitted_writes)), state.version)
        };
        let result = self.listener_state.commit_writes(writes.clone()).await;
        match result {
            Ok(()) => *committed_version = version,
            Err(_) => {
                let mut state = lock_mutex(&self.state);
                let later_writes = std::mem::replace(&mut state.uncommitted_writes, Arc::unwrap_or_clone(writes));
                state.uncommitted_writes.append_writes(later_writes);
            }
        }
        result
    }

    fn evict_keys(&self, state: &mut State) {
        while state.completed_keys.len() > self.max_completed_count
            && let Some(key) = state.completed_keys.pop_front()
        {
            if state.is_pending_by_key.get(&key) == Some(&false) {
                state.remove_key(key);
            }
        }
    }
}
