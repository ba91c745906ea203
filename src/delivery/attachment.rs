//! Attaches a replay to a running engine, whose target, rate limit, concurrency limit and commits it shares.

use std::sync::Arc;

use tokio::sync::{mpsc, watch};
use tokio_util::sync::CancellationToken;

use super::commit_buffer::CommitBuffer;
use super::dispatch::Dispatcher;
use super::queue::{InputQueue, Recorder};
use super::replay::{ReplayInput, ReplayRecorder};
use crate::contracts::{Item, RequestLimits, TransformChain};
use crate::diagnostics::{Component, Monitor};

/// Connects replays to whichever engine currently runs for a listener.
#[derive(Clone, Default)]
pub struct ReplayPort(watch::Sender<Option<mpsc::Sender<ReplayInput>>>);

impl ReplayPort {
    /// Waits until an engine runs, and returns the channel that attaches a replay to it.
    pub async fn wait_for_engine(&self) -> mpsc::Sender<ReplayInput> {
        let mut engines = self.0.subscribe();
        let engine = engines.wait_for(|engine| engine.as_ref().is_some_and(|engine| !engine.is_closed())).await;
        engine.ok().and_then(|engine| engine.clone()).expect("`self` keeps the channel open")
    }

    /// Registers the calling engine as the current one, and returns the channel on which replays attach.
    pub(super) fn accept_replays(&self) -> mpsc::Receiver<ReplayInput> {
        let (sender, receiver) = mpsc::channel(1);
        self.0.send_replace(Some(sender));
        receiver
    }
}

/// An event that the engine handles for a replay. `Item(None)` is the end of the replay's input.
pub enum ReplayEvent {
    Attach(ReplayInput),
    Item(Option<Item>),
    Cancel,
}

/// The engine's state for one replay, which has its own queue and monitor.
pub struct AttachedReplay {
    pub queue: InputQueue,
    pub monitor: Arc<Monitor>,
    pub is_exclusive: bool,
    pub is_input_closed: bool,
    /// True once it may start no further request.
    pub is_cancelled: bool,
    items: mpsc::Receiver<Item>,
    cancellation: CancellationToken,
}

impl AttachedReplay {
    /// Encodes the rows of `input` with the mapping and the request limits of `config`.
    pub fn new(input: ReplayInput, chain: &Arc<TransformChain>, limits: &RequestLimits) -> Self {
        let ReplayInput { items, cancellation, monitor, summary, is_exclusive } = input;
        let recorder = Recorder::Replay(Box::new(ReplayRecorder::new(monitor.clone(), summary)));
        // These rows are dead letters already, so a hold after repeated rejections would protect nothing.
        let dispatcher = Dispatcher::new(limits).disable_rejection_hold();
        let queue = InputQueue::new(chain, dispatcher, recorder);
        Self { queue, monitor, is_exclusive, is_input_closed: false, is_cancelled: false, items, cancellation }
    }

    /// Cancellation-safe. Rows are read only if `can_read` is true.
    pub async fn wait_for_event(&mut self, can_read: bool) -> ReplayEvent {
        let should_read_rows =
            !self.is_input_closed && !self.queue.is_full() && self.queue.dispatcher.should_read_rows();
        tokio::select! {
            biased;
            () = self.cancellation.cancelled(), if !self.is_cancelled => ReplayEvent::Cancel,
            item = self.items.recv(), if can_read && should_read_rows && !self.is_cancelled => ReplayEvent::Item(item),
            else => std::future::pending().await,
        }
    }

    /// `None` closes the input. A mapping error cancels the replay.
    pub fn push_item(&mut self, item: Option<Item>, commit_buffer: &mut CommitBuffer) {
        self.is_input_closed = item.is_none();
        if let Some(Err(error)) = item.map(|item| self.queue.push_item(item, commit_buffer)) {
            self.monitor.report_error(Component::Mapping, error);
            self.is_cancelled = true;
        }
    }

    /// True if no request is in flight, and the replay is cancelled or all of its rows have an outcome.
    pub fn is_finished(&self) -> bool {
        let is_drained = self.is_input_closed && self.queue.window.get_open_row_count() == 0;
        self.queue.in_flight_count == 0 && (self.is_cancelled || is_drained)
    }

    /// Adds the replay's progress to the next commit of `commit_buffer`.
    pub fn prepare_commit(&mut self, commit_buffer: &mut CommitBuffer) {
        if let Recorder::Replay(recorder) = &mut self.queue.recorder {
            recorder.prepare_commit(commit_buffer);
        }
    }
}
