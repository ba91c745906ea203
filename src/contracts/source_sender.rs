//! The bounded channel from a source to the rest of the pipeline. The source waits while it is full.

use serde::{Deserialize, Serialize};
use tokio::sync::{mpsc, oneshot};

use crate::diagnostics::{Error, Result, RowCounts};
use crate::row::Batch;
use crate::state::{DeadLetterHeader, WriteBatch};

/// A message in the pipeline. Every stage preserves the order of items.
pub enum Item {
    Rows(Batch),
    Checkpoint(Checkpoint),
    /// No more rows are currently available, so a partial batch may be sent.
    Flush,
}

/// The way in which a run ended, for a target that publishes each run atomically. The value is persisted.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum RunEnd {
    /// A poll has returned all new rows. The listener sets this, not the source.
    Poll,
    /// The run contained the complete data set, possibly empty, and the next run does too. The source must set this on
    /// the last checkpoint of its run, or a crash could merge two runs.
    Snapshot,
    /// The preceding rows belong to a run that will restart, and must not be published.
    Abandoned,
}

/// Committed atomically and in order, once every preceding row is delivered or dead-lettered.
/// It must cover those rows: a source that resumes from it must not send them again.
#[derive(Default)]
pub struct Checkpoint {
    pub writes: WriteBatch,
    /// The human-readable position, for `status` and `offsets show`.
    pub position: Option<String>,
    /// In a replay, the dead letters whose rows follow.
    pub dead_letters: Vec<DeadLetterHeader>,
    /// Runs once the commit is durable, with the counts since the last checkpoint that had a callback.
    /// It is dropped without being called if the listener stops first. It must not block.
    pub on_commit: Option<Box<dyn FnOnce(RowCounts) + Send>>,
    /// Notified once the commit is durable. Unlike `on_commit`, it does not reset the counts.
    pub commit_notifier: Option<oneshot::Sender<()>>,
    pub run_end: Option<RunEnd>,
}

impl Checkpoint {
    /// Creates a checkpoint that only commits `writes`.
    pub fn new(writes: WriteBatch) -> Self {
        Self { writes, ..Self::default() }
    }

    /// Sets the human-readable position.
    pub fn with_position(self, position: impl Into<String>) -> Self {
        Self { position: Some(position.into()), ..self }
    }

    /// Marks this checkpoint as the end of a run.
    pub fn with_run_end(self, end: RunEnd) -> Self {
        Self { run_end: Some(end), ..self }
    }

    /// Sets the `callback` that runs once the commit is durable. It must not block.
    pub fn with_commit_callback(self, callback: impl FnOnce(RowCounts) + Send + 'static) -> Self {
        Self { on_commit: Some(Box::new(callback)), ..self }
    }
}

/// The sending end of a source's channel. Its methods fail only if the listener is stopping.
#[derive(Clone)]
pub struct SourceSender(mpsc::Sender<Item>);

impl SourceSender {
    /// Creates a channel with the default capacity of 4 items.
    pub fn create_channel() -> (Self, mpsc::Receiver<Item>) {
        Self::with_capacity(4)
    }

    /// Creates a channel that buffers `capacity` items. Panics if `capacity` is 0.
    pub fn with_capacity(capacity: usize) -> (Self, mpsc::Receiver<Item>) {
        let (sender, receiver) = mpsc::channel(capacity);
        (Self(sender), receiver)
    }

    /// Waits while the channel is full.
    pub async fn send_item(&self, item: Item) -> Result<()> {
        self.0.send(item).await.map_err(|_| create_shutdown_error())
    }

    /// Like `send_item`, for a thread outside the async runtime.
    pub fn send_item_blocking(&self, item: Item) -> Result<()> {
        self.0.blocking_send(item).map_err(|_| create_shutdown_error())
    }

    /// Queues `batch` without waiting for its delivery.
    pub async fn send_rows(&self, batch: Batch) -> Result<()> {
        self.send_item(Item::Rows(batch)).await
    }

    /// Queues `checkpoint` without waiting for its commit.
    pub async fn send_checkpoint(&self, checkpoint: Checkpoint) -> Result<()> {
        self.send_item(Item::Checkpoint(checkpoint)).await
    }

    /// Sends `checkpoint` and a `Flush`, waits for the commit, and returns the counts since the previous callback.
    pub async fn commit_checkpoint(&self, checkpoint: Checkpoint) -> Result<RowCounts> {
        let (counts_sender, counts) = oneshot::channel();
        self.send_checkpoint(checkpoint.with_commit_callback(|counts| _ = counts_sender.send(counts))).await?;
        self.send_item(Item::Flush).await?;
        counts.await.map_err(|_| create_shutdown_error())
    }

    /// True if the listener is stopping. A long operation that sends no items uses it to detect shutdown.
    pub fn is_closed(&self) -> bool {
        self.0.is_closed()
    }
}

/// The error of an operation that a shutdown interrupts.
pub fn create_shutdown_error() -> Error {
    Error::new_transient("the listener is stopping", "")
}
