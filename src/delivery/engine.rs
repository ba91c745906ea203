//! The event loop that connects the delivery decisions to the clock, the target and the store.
//!
//! Invariant: at most one commit is in flight.

use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::future::BoxFuture;
use futures_util::stream::FuturesUnordered;
use futures_util::{FutureExt, StreamExt};
use tokio::sync::mpsc;
use tokio_util::sync::CancellationToken;

use super::attachment::{AttachedReplay, ReplayEvent, ReplayPort};
use super::backoff::{Backoff, RetryState};
use super::commit_buffer::{Acknowledgement, Commit, CommitBuffer};
use super::dead_letter_limit::DeadLetterLimit;
use super::dispatch::{DispatchBudget, DispatchDecision, Dispatcher, Job, REJECTION_REASON};
use super::metrics::DeliveryMetrics;
use super::publisher::Publisher;
use super::queue::{InputQueue, LINGER_TIMEOUT, MAX_WINDOW_BYTES, Recorder};
use super::tracker::RowOutcome;
use crate::contracts::{
    Concurrency, Context, Item, RequestLimits, SendOutcome, Target, TransformChain, get_max_uncommitted_rows,
};
use crate::diagnostics::{Component, Error, Monitor, Result, text};
use crate::state::{DeadLetterUsage, ListenerState};

const METRICS_INTERVAL: Duration = Duration::from_millis(250);

#[derive(Clone, Copy, PartialEq)]
enum Input {
    Live,
    Replay,
}

type Attempt = (Input, Job, SendOutcome, Instant);

/// The settings of one listener's engine.
#[derive(Clone)]
pub struct DeliveryOptions {
    pub limits: RequestLimits,
    /// The number of acknowledgements that triggers a commit.
    pub commit_threshold: usize,
    /// Delivery is put on hold when the dead letters reach this count or size.
    pub dead_letter_limit: DeadLetterUsage,
    pub replay_port: ReplayPort,
}

/// Delivers the live rows of one listener, and those of at most one attached replay, to one target.
pub struct Engine {
    options: DeliveryOptions,
    chain: Arc<TransformChain>,
    state: ListenerState,
    monitor: Arc<Monitor>,
    /// Identifies the listener and its generation in idempotency keys.
    idempotency_seed: u64,
    publisher: Publisher,
    live_queue: InputQueue,
    replay: Option<AttachedReplay>,
    /// The inputs alternate, so that neither starves the other of requests.
    last_input: Input,
    commit_buffer: CommitBuffer,
    metrics: DeliveryMetrics,
    max_uncommitted_rows: usize,
    /// The send time that is reserved with the rate limiter.
    reserved_send_time: Option<Instant>,
    dead_letter_limit: DeadLetterLimit,
}

impl Engine {
    /// Loads the committed delivery state. `is_replay_only` is true if the live input will have no rows.
    pub async fn load_state(
        options: DeliveryOptions,
        context: &Context,
        idempotency_seed: u64,
        is_replay_only: bool,
    ) -> Result<Self> {
        let limits = &options.limits;
        Ok(Self {
            state: context.state.clone(),
            monitor: context.monitor.clone(),
            idempotency_seed,
            publisher: Publisher {
                monitor: context.monitor.clone(),
                is_single_run: context.is_single_run,
                is_replay_only,
            },
            live_queue: InputQueue::new(&context.chain, Dispatcher::new(limits), Recorder::Live),
            replay: None,
            chain: context.chain.clone(),
            last_input: Input::Live,
            commit_buffer: CommitBuffer::load_state(&context.state, context.monitor.clone()).await?,
            metrics: DeliveryMetrics::new(context.monitor.clone()),
            max_uncommitted_rows: get_max_uncommitted_rows(limits),
            reserved_send_time: None,
            dead_letter_limit: DeadLetterLimit::new(options.dead_letter_limit, context.monitor.clone()),
            options,
        })
    }

    /// Delivers rows until `items` closes and all acknowledgements are committed. When `shutdown` is cancelled, starts
    /// no new request, waits up to `stop_timeout` for in-flight requests, and commits their acknowledgements.
    pub async fn run_delivery(
        self,
        target: Arc<dyn Target>,
        items: mpsc::Receiver<Item>,
        shutdown: &CancellationToken,
        stop_timeout: Duration,
    ) -> Result<()> {
        let (publisher, committer) = (self.publisher.clone(), target.get_output_committer());
        let start_delivery = |items| self.deliver_items(target, items, shutdown, stop_timeout);
        match committer {
            Some(committer) => {
                publisher.run_with_publication(committer, items, start_delivery, shutdown, stop_timeout).await
            }
            None => start_delivery(items).await,
        }
    }

    async fn deliver_items(
        mut self,
        target: Arc<dyn Target>,
        mut items: mpsc::Receiver<Item>,
        shutdown: &CancellationToken,
        stop_timeout: Duration,
    ) -> Result<()> {
        let mut attempts = FuturesUnordered::new();
        let mut pending_commit: Option<BoxFuture<'static, Commit>> = None;
        let mut timer = std::pin::pin!(tokio::time::sleep(Duration::ZERO));
        let mut shutdown_signal = std::pin::pin!(shutdown.cancelled());
        let mut metrics_time = Some(Instant::now());
        let mut deadline: Option<Instant> = None;
        let mut result = Ok(());
        let mut is_input_open = true;
        let mut replay_inputs = self.options.replay_port.accept_replays();
        loop {
            let now = Instant::now();
            if metrics_time.is_some_and(|time| time <= now) {
                metrics_time = self.update_metrics(now).then(|| now + METRICS_INTERVAL);
            }
            // A replay is exempt from the dead letter limit, since it reduces the dead letter count.
            let can_send_live = deadline.is_none()
                && !self.publisher.is_replay_only
                && self.dead_letter_limit.check_capacity(self.commit_buffer.get_dead_letter_usage());
            while deadline.is_none()
                && let Some((input, job)) = self.take_job(now, can_send_live, !is_input_open)
            {
                let attempt = self.start_attempt(input, &job, target.as_ref());
                attempts.push(attempt.map(move |outcome| (input, job, outcome, now)));
            }
            if deadline.is_some_and(|deadline| deadline <= now) {
                if attempts.is_empty() && pending_commit.is_some() {
                    let error =
                        Error::new("the last commit did not finish", "its rows are sent again at the next start");
                    self.monitor.report_error(Component::Store, error.clone());
                    return Err(error);
                }
                let requests = text::format_count(attempts.len() as u64, "request");
                self.monitor.log_warning(format_args!(
                    "timed out waiting for {requests}, whose rows are resent at the next start"
                ));
                attempts.clear();
                deadline = Some(now + Duration::from_secs(5));
            }
            let is_finishing = attempts.is_empty()
                && (deadline.is_some() || (!is_input_open && self.live_queue.window.get_open_row_count() == 0));
            if let Some(mut replay) = self.replay.take_if(|replay| is_finishing || replay.is_finished()) {
                replay.prepare_commit(&mut self.commit_buffer);
            }
            let is_urgent = is_finishing
                || 2 * self.commit_buffer.get_uncommitted_row_count()
                    >= self.max_uncommitted_rows - self.count_in_doubt_rows().min(self.max_uncommitted_rows);
            let mut commit_time = self
                .commit_buffer
                .get_commit_time(self.options.commit_threshold, is_urgent)
                .filter(|_| pending_commit.is_none());
            if commit_time.take_if(|time| *time <= now).is_some() {
                let target_writes =
                    target.get_output_committer().map(|committer| committer.get_progress_writes()).unwrap_or_default();
                self.replay.iter_mut().for_each(|replay| replay.prepare_commit(&mut self.commit_buffer));
                let commit = self.commit_buffer.take_commit(now, target_writes);
                pending_commit = Some(commit_with_retry(commit, self.state.clone(), self.monitor.clone()).boxed());
            }
            if is_finishing && pending_commit.is_none() {
                self.update_metrics(now);
                return result;
            }

            let is_batched = self.options.limits.max_batch_rows > 1;
            let get_times = |queue: &InputQueue| {
                [queue.dispatcher.get_wakeup_time(now), is_batched.then_some(queue.linger_deadline)]
            };
            let engine_times = [self.reserved_send_time, commit_time, metrics_time, deadline];
            let times = self.iter_queues().flat_map(get_times).chain(engine_times);
            let wakeup_time = times.flatten().filter(|time| *time > now).min().map(tokio::time::Instant::from_std);
            // An early wakeup is harmless, and cheaper than resetting the timer after every response.
            if let Some(time) = wakeup_time.filter(|time| timer.is_elapsed() || *time < timer.deadline()) {
                timer.as_mut().reset(time);
            }
            let should_read_live =
                is_input_open && (can_send_live || self.publisher.is_replay_only) && self.should_read_rows();
            let can_read_replay = self.commit_buffer.get_uncommitted_row_count() < self.max_uncommitted_rows;
            let replay_event = async {
                match &mut self.replay {
                    Some(replay) => Some(replay.wait_for_event(can_read_replay).await),
                    None => replay_inputs.recv().await.map(ReplayEvent::Attach),
                }
            };
            tokio::select! {
                biased;
                () = &mut shutdown_signal, if deadline.is_none() => deadline = Some(Instant::now() + stop_timeout),
                commit = async { pending_commit.as_mut().expect("a commit is pending").await }, if pending_commit.is_some() => {
                    pending_commit = None;
                    self.commit_buffer.complete_commit(commit);
                }
                Some(attempt) = attempts.next() => {
                    let now = Instant::now();
                    self.handle_outcome(attempt, now);
                    while let Some(Some(attempt)) = attempts.next().now_or_never() {
                        self.handle_outcome(attempt, now);
                    }
                }
                Some(event) = replay_event, if deadline.is_none() => {
                    metrics_time.get_or_insert_with(Instant::now);
                    self.handle_replay_event(event);
                }
                item = items.recv(), if should_read_live => {
                    is_input_open = item.is_some();
                    let has_rows = matches!(item, Some(Item::Rows(_)));
                    if has_rows {
                        metrics_time.get_or_insert_with(Instant::now);
                    }
                    if let Err(mapping_error) = item.map_or(Ok(()), |item| self.live_queue.push_item(item, &mut self.commit_buffer)) {
                        // The earlier rows are valid, so they are delivered and committed. The others are read again.
                        (result, deadline) = (Err(mapping_error), Some(Instant::now() + stop_timeout));
                    }
                    if has_rows {
                        // Requests progress only while this task yields, so they would queue up during the mapping.
                        tokio::task::yield_now().await;
                    }
                }
                () = &mut timer, if wakeup_time.is_some() => {}
            }
        }
    }

    fn handle_replay_event(&mut self, event: ReplayEvent) {
        match (event, &mut self.replay) {
            (ReplayEvent::Attach(input), replay) => {
                *replay = Some(AttachedReplay::new(input, &self.chain, &self.options.limits))
            }
            (ReplayEvent::Item(item), Some(replay)) => replay.push_item(item, &mut self.commit_buffer),
            (ReplayEvent::Cancel, Some(replay)) => replay.is_cancelled = true,
            (_, None) => unreachable!("only an attached replay has items or is cancelled"),
        }
    }

    fn iter_queues(&self) -> impl Iterator<Item = &InputQueue> {
        std::iter::once(&self.live_queue).chain(self.replay.iter().map(|replay| &replay.queue))
    }

    fn count_in_doubt_rows(&self) -> usize {
        self.iter_queues().map(|queue| queue.dispatcher.get_in_doubt_row_count()).sum()
    }

    fn update_metrics(&mut self, now: Instant) -> bool {
        self.commit_buffer.publish_counts();
        let backlog = self.iter_queues().map(|queue| queue.window.get_open_row_count()).sum();
        self.metrics.update_status(
            now,
            backlog,
            self.live_queue.dispatcher.get_concurrency_limit(),
            self.live_queue.dispatcher.is_healthy(),
        )
    }

    fn is_full(&self) -> bool {
        self.live_queue.is_full()
            || self.commit_buffer.get_uncommitted_row_count() >= self.max_uncommitted_rows
            // With no open row, only a later checkpoint can release the retained bytes, so reading must continue.
            || (self.commit_buffer.tracker.get_retained_bytes() >= MAX_WINDOW_BYTES
            && (self.live_queue.window.get_open_row_count() > 0 || self.commit_buffer.tracker.can_advance()))
    }

    /// Limiting the read-ahead to what sending requires keeps memory usage low and the rows in the CPU cache.
    fn should_read_rows(&self) -> bool {
        !self.is_full() && self.live_queue.dispatcher.should_read_rows()
    }

    /// Returns the next request of either input, within the limits that they share.
    fn take_job(&mut self, now: Instant, can_send_live: bool, is_input_closed: bool) -> Option<(Input, Job)> {
        let limits = &self.options.limits;
        let max_in_flight = if let Concurrency::Fixed(count) = limits.concurrency { count } else { usize::MAX };
        let has_live_rows = can_send_live && self.live_queue.window.get_open_row_count() > 0;
        let has_replayed_rows = self.replay.as_ref().is_some_and(|replay| replay.queue.window.get_open_row_count() > 0);
        if !has_live_rows && !has_replayed_rows {
            return None;
        }
        if let Some(rate_limit) = &limits.rate_limit {
            // An unused reservation expires, or it would form a burst together with a later one.
            self.reserved_send_time.take_if(|send_time| now > *send_time + LINGER_TIMEOUT);
            if *self.reserved_send_time.get_or_insert_with(|| rate_limit.reserve_send_time(now)) > now {
                return None;
            }
        }
        if self.iter_queues().map(|queue| queue.in_flight_count).sum::<usize>() >= max_in_flight {
            return None;
        }
        let max_row_count = self
            .max_uncommitted_rows
            .saturating_sub(self.commit_buffer.get_uncommitted_row_count() + self.count_in_doubt_rows());
        let inputs =
            if self.last_input == Input::Live { [Input::Replay, Input::Live] } else { [Input::Live, Input::Replay] };
        let (input, job) = inputs.into_iter().find_map(|input| match input {
            Input::Live if !has_live_rows => None,
            Input::Live => {
                let can_send_partial_batch =
                    is_input_closed || now >= self.live_queue.linger_deadline || self.is_full();
                let budget = DispatchBudget { max_row_count, can_send_partial_batch };
                Some((input, self.live_queue.take_job(now, budget, &mut self.commit_buffer)?))
            }
            Input::Replay => Some((input, self.take_replay_job(now, max_row_count, max_in_flight)?)),
        })?;
        (self.reserved_send_time, self.last_input) = (None, input);
        Some((input, job))
    }

    /// A non-exclusive replay gets half of each limit, so that its stalled or failing requests cannot exhaust one.
    fn take_replay_job(&mut self, now: Instant, max_row_count: usize, max_in_flight: usize) -> Option<Job> {
        let replay = self.replay.as_mut().filter(|replay| !replay.is_cancelled)?;
        let (queue, divisor) = (&mut replay.queue, if replay.is_exclusive { 1 } else { 2 });
        if queue.in_flight_count >= max_in_flight.div_ceil(divisor) || self.live_queue.dispatcher.is_paused(now) {
            return None;
        }
        let max_row_count = max_row_count
            .min((self.max_uncommitted_rows / divisor).saturating_sub(queue.dispatcher.get_in_doubt_row_count()));
        let can_send_partial_batch = replay.is_input_closed || now >= queue.linger_deadline || queue.is_full();
        queue.take_job(now, DispatchBudget { max_row_count, can_send_partial_batch }, &mut self.commit_buffer)
    }

    /// A live row that supersedes a dead letter is sent only after that fact is committed, and after the replay's
    /// in-flight requests with its keys have ended. So no older version follows it, even after a crash.
    fn start_attempt<'a>(&mut self, input: Input, job: &Job, target: &'a dyn Target) -> BoxFuture<'a, SendOutcome> {
        let (queue, _) = select_input(input, &mut self.live_queue, &mut self.replay, &self.monitor);
        queue.in_flight_count += 1;
        let mut request = queue.window.build_request(&job.rows, self.idempotency_seed);
        request.item_retry_count = job.get_item_retry_count();
        let attempt = target.send_request(request);
        if self.commit_buffer.versions.is_empty() {
            return attempt;
        }
        let ranks: Vec<_> = job.rows.iter().flat_map(|row| queue.rank_row(row, &self.commit_buffer)).collect();
        let is_superseding = self.commit_buffer.versions.record_send(&ranks);
        if input == Input::Replay {
            let request_ended = CancellationToken::new();
            self.commit_buffer.versions.add_replay_request(&ranks, &request_ended);
            let guard = request_ended.drop_guard();
            return attempt.inspect(move |_| drop(guard)).boxed();
        }
        let mut preconditions: Vec<_> = self.commit_buffer.versions.get_replay_requests(&ranks).collect();
        if is_superseding {
            let commit_completed = CancellationToken::new();
            preconditions.push(commit_completed.clone());
            self.commit_buffer.call_after_commit(move || commit_completed.cancel());
        }
        Box::pin(async move {
            for precondition in preconditions {
                precondition.cancelled().await;
            }
            attempt.await
        })
    }

    fn handle_outcome(&mut self, (input, job, outcome, send_time): Attempt, now: Instant) {
        self.metrics.record_response(now - send_time, outcome.is_retry());
        let row_outcome =
            if matches!(outcome, SendOutcome::Skipped) { RowOutcome::Skipped } else { RowOutcome::Delivered };
        let (queue, monitor) = select_input(input, &mut self.live_queue, &mut self.replay, &self.monitor);
        queue.in_flight_count -= 1;
        match queue.dispatcher.apply_outcome(job, outcome, now - send_time, now) {
            DispatchDecision::Delivered(rows) => {
                for row in rows {
                    queue.complete_row(row, Acknowledgement::Delivered(row_outcome), &mut self.commit_buffer);
                }
            }
            DispatchDecision::DeadLettered { row, reason, response } => {
                let hold_error = queue.dispatcher.get_rejection_hold_error(&response);
                let acknowledgement = Acknowledgement::DeadLettered { reason, response: Some(response) };
                queue.complete_row(row, acknowledgement, &mut self.commit_buffer);
                if let Some(error) = hold_error {
                    monitor.report_error(Component::Target, error);
                }
            }
            DispatchDecision::PerRow { completed_rows, error } => {
                for (row, response) in completed_rows {
                    let acknowledgement = match response {
                        None => Acknowledgement::Delivered(row_outcome),
                        Some(_) => Acknowledgement::DeadLettered { reason: REJECTION_REASON, response },
                    };
                    queue.complete_row(row, acknowledgement, &mut self.commit_buffer);
                }
                if let Some(error) = error {
                    monitor.report_error(Component::Target, error);
                }
            }
            DispatchDecision::Retry(Some(error)) => monitor.report_error(Component::Target, error),
            DispatchDecision::Retry(None) => {}
        }
        if input == Input::Replay && queue.dispatcher.is_healthy() {
            monitor.clear_error(Component::Target);
        }
    }
}

/// Returns the queue of `input`, and the monitor that receives its errors.
fn select_input<'a>(
    input: Input,
    live_queue: &'a mut InputQueue,
    replay: &'a mut Option<AttachedReplay>,
    listener_monitor: &'a Monitor,
) -> (&'a mut InputQueue, &'a Monitor) {
    match (input, replay) {
        (Input::Live, _) => (live_queue, listener_monitor),
        (Input::Replay, Some(replay)) => (&mut replay.queue, &replay.monitor),
        (Input::Replay, None) => unreachable!("a replay stays attached while it has requests in flight"),
    }
}

/// Retries `commit` until it succeeds. Meanwhile, sending pauses automatically at `max_uncommitted_rows`.
async fn commit_with_retry(commit: Commit, state: ListenerState, monitor: Arc<Monitor>) -> Commit {
    let mut retry_state = RetryState::new(&monitor, Component::Store, Backoff::RECONNECT);
    while !commit.writes.is_empty()
        && let Err(error) = state.commit_writes(commit.writes.clone()).await
    {
        tokio::time::sleep(retry_state.record_failure(error)).await;
    }
    monitor.clear_error(Component::Store);
    commit
}
