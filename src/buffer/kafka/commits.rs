//! Commits a sender's state. Delivery writes to a `ListenerState` as usual, but acknowledgements are committed to the
//! consumer group, after all other writes (such as dead letters) are in the store.
//!
//! Invariant: a committed offset never passes a row that is neither delivered nor dead-lettered.
//!
//! A successful commit also proves that the partitions are still assigned to this sender, and renews its lease.

use std::convert::Infallible;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use async_trait::async_trait;
use rdkafka::error::RDKafkaErrorCode as Code;
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;

use super::consumer::GroupConsumer;
use super::offset_tracker::OffsetTracker;
use crate::diagnostics::{Component, Monitor, Result};
use crate::runtime::lock_mutex;
use crate::state::{
    ACKNOWLEDGED_PREFIX, Deadline, Entry, KeyRange, Lease, StateStore, WriteBatch, WriteOperation,
    decode_acknowledged_ranges, decode_json,
};

/// Checkpoint key for the next offset of each partition. `ConsumerGroupStore` never writes it to the store.
pub const NEXT_OFFSETS_KEY: &[u8] = b"source/reached";

/// Tracks and commits the completed offsets of one partition assignment.
pub struct OffsetCommitter {
    consumer: GroupConsumer,
    tracker: Mutex<OffsetTracker>,
    /// Held during each commit, so that an older commit never follows a newer one.
    commit_lock: tokio::sync::Mutex<()>,
    deadline: watch::Sender<Deadline>,
    /// Cancelled when the group has rebalanced without this sender.
    pub assignment_lost: CancellationToken,
}

impl OffsetCommitter {
    /// The lease starts expired, and becomes valid with the first successful commit.
    pub fn new(consumer: GroupConsumer, tracker: OffsetTracker) -> Arc<Self> {
        Arc::new(Self {
            consumer,
            tracker: Mutex::new(tracker),
            commit_lock: tokio::sync::Mutex::default(),
            deadline: watch::Sender::new(Deadline::from_duration(Duration::ZERO)),
            assignment_lost: CancellationToken::new(),
        })
    }

    /// The guard must not be held across an await.
    pub fn lock_tracker(&self) -> MutexGuard<'_, OffsetTracker> {
        lock_mutex(&self.tracker)
    }

    /// The lease duration after a commit. It is below the session timeout, after which the group evicts a member.
    pub fn get_lease_duration(&self) -> Duration {
        self.consumer.stream.settings.session_timeout * 3 / 4
    }

    /// The lease is renewed by each successful commit, and ends when `assignment_lost` is cancelled.
    pub fn create_lease(&self) -> Lease {
        Lease::new(self.deadline.subscribe(), self.assignment_lost.clone())
    }

    /// If the broker rejects the commit because of a rebalance, cancels `assignment_lost` and returns `Ok`.
    pub async fn commit_offsets(&self) -> Result<()> {
        let _guard = self.commit_lock.lock().await;
        let deadline = Deadline::from_duration(self.get_lease_duration());
        let offsets = self.lock_tracker().build_commits();
        let Err(error) = self.consumer.commit_offsets(offsets).await else {
            self.deadline.send_replace(deadline);
            return Ok(());
        };
        match error.rdkafka_error_code() {
            Some(
                Code::RebalanceInProgress | Code::IllegalGeneration | Code::UnknownMemberId | Code::AssignmentLost,
            ) => {
                self.assignment_lost.cancel();
                Ok(())
            }
            _ => Err(self.consumer.convert_error(&error)),
        }
    }

    /// Records the acknowledgements in `writes` as completed offsets.
    fn record_acknowledgements(&self, writes: &WriteBatch) -> Result<()> {
        let mut tracker = self.lock_tracker();
        for write in writes.iter() {
            match write {
                WriteOperation::Put(key, value) if key == NEXT_OFFSETS_KEY => {
                    let next_offsets: Vec<(i32, i64)> = decode_json(key, value)?;
                    next_offsets
                        .into_iter()
                        .for_each(|(partition, offset)| tracker.complete_offsets(partition, 0..offset));
                }
                WriteOperation::Put(key, value) if key.starts_with(ACKNOWLEDGED_PREFIX) => {
                    decode_acknowledged_ranges(value)
                        .into_iter()
                        .flatten()
                        .for_each(|id_range| tracker.complete_rows(id_range));
                }
                _ => {}
            }
        }
        Ok(())
    }
}

/// Calls `commit` now and after each `interval`, and reports each result as the health of the source.
pub async fn run_commit_loop<F: Future<Output = Result<()>>>(
    monitor: &Monitor,
    interval: Duration,
    commit: impl Fn() -> F,
) -> Infallible {
    loop {
        monitor.report_result(Component::Source, commit().await);
        tokio::time::sleep(interval).await;
    }
}

fn is_acknowledgement(write: &WriteOperation) -> bool {
    let (WriteOperation::Put(key, _)
    | WriteOperation::Delete(key)
    | WriteOperation::DeleteRange(KeyRange { start: key, .. })) = write;
    key == NEXT_OFFSETS_KEY || key.starts_with(ACKNOWLEDGED_PREFIX)
}

/// Routes acknowledgements to the consumer group, and all other writes to `store`.
pub struct ConsumerGroupStore {
    pub committer: Arc<OffsetCommitter>,
    pub store: Arc<dyn StateStore>,
}

#[async_trait]
impl StateStore for ConsumerGroupStore {
    async fn scan_range(&self, listener: &str, range: KeyRange, limit: usize) -> Result<Vec<Entry>> {
        self.store.scan_range(listener, range, limit).await
    }

    async fn commit_writes(&self, listener: &str, writes: Arc<WriteBatch>) -> Result<()> {
        let store_writes: WriteBatch = writes.iter().filter(|write| !is_acknowledgement(write)).cloned().collect();
        if !store_writes.is_empty() {
            self.store.commit_writes(listener, store_writes.into()).await?;
        }
        if !writes.iter().any(is_acknowledgement) {
            return Ok(());
        }
        self.committer.record_acknowledgements(&writes)?;
        crate::runtime::check_failpoint!("kafka.before_offset_commit");
        self.committer.commit_offsets().await?;
        crate::runtime::check_failpoint!("kafka.after_offset_commit");
        Ok(())
    }

    async fn list_listeners(&self) -> Result<Vec<String>> {
        self.store.list_listeners().await
    }

    async fn rename_listener(&self, old_name: &str, new_name: &str) -> Result<()> {
        self.store.rename_listener(old_name, new_name).await
    }
}
