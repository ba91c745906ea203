//! The slider's state machine, without I/O: which span to read next, and when the low watermark may advance.
//!
//! Invariant: every row below the low watermark is finalized, and is never read again. Rows at or above it are
//! deduplicated by the seen set. Reading a value that is not in the future makes it a candidate, which becomes the low
//! watermark after these steps, in order:
//!
//! 1. `lookback` elapses, counted from the read;
//! 2. the statements that are running at that time end;
//! 3. the transactions that are open at that time end;
//! 4. a subsequent read of every value below the candidate is emitted.
//!
//! A tail read has no upper bound, and finds new rows. A rescan reads between the watermarks, and finds late rows.

use serde::{Deserialize, Serialize};

use super::activity::{Activity, OpenOperation};
use super::slider_value::{MAX_BOUND, MIN_BOUND, SliderValue, Span};
use super::timing::{Millis, Throttle};

/// The number of candidates per `lookback`. A row stays in the seen set only slightly longer than `lookback`.
const CANDIDATES_PER_LOOKBACK: Millis = 8;
/// A replica that has just reconnected reports no lag until it has fetched the missing log.
const REPLICA_RECOVERY_DELAY: Millis = 10_000;
/// Limits the stored position while a replica is stalled.
const MAX_CANDIDATES: usize = 64;
/// The maximum interval between tail reads while a large span is being finalized.
const TAIL_READ_INTERVAL: Millis = 1000;
/// The interval is capped, since a rescan's duration includes any backpressure from the target.
const RESCAN_THROTTLE: Throttle = Throttle { duration_factor: 20, max_interval: 60_000 };

/// The stored position of a slider.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Position {
    #[serde(rename = "floor")]
    pub low_watermark: SliderValue,
    /// The highest value read that was not in the future.
    #[serde(rename = "top")]
    pub high_watermark: SliderValue,
    /// The pending low watermarks, in ascending order.
    candidates: Vec<Candidate>,
    /// True while `low_watermark` is a value that the user set, which may be ahead of the source.
    #[serde(default)]
    pub is_explicit: bool,
    /// How many times the source has reused its ids. It keeps the row ids of each use distinct.
    #[serde(default)]
    pub generation: u32,
    #[serde(default)]
    pub jump: TimeJump,
}

impl Position {
    /// Returns a position with equal watermarks and no candidates.
    pub fn from_low_watermark(low_watermark: SliderValue) -> Self {
        Self {
            low_watermark,
            high_watermark: low_watermark,
            candidates: Vec::new(),
            is_explicit: false,
            generation: 0,
            jump: TimeJump::default(),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
struct Candidate {
    value: SliderValue,
    #[serde(rename = "read")]
    read_at: Millis,
}

/// The minimum age of a candidate before it can become the low watermark.
#[derive(Clone, Copy, Debug)]
pub struct Lookback {
    /// Applies if the server lists its open transactions.
    pub observable_delay: Millis,
    /// Applies if open transactions cannot be listed.
    pub unobservable_delay: Millis,
}

/// The database's time, as slider values.
#[derive(Clone, Copy, Debug)]
pub struct ClockReading {
    pub now: SliderValue,
    /// A lower bound on all future readings. It is below `now` shortly before daylight saving time ends.
    pub min_future_value: SliderValue,
    /// `now` in UTC.
    pub instant: SliderValue,
}

struct TransactionWait {
    value: SliderValue,
    started_at: Millis,
    is_statement_phase: bool,
    open_operations: Vec<OpenOperation>,
}

/// A span to read, which is passed to `Slider::complete_read` afterwards.
#[derive(Clone, Copy, Debug)]
pub struct ReadRequest {
    pub span: Span,
    /// This read finalizes the rows below this value, so they are not added to the seen set.
    finalization_bound: SliderValue,
    started_at: Millis,
    is_rescan: bool,
}

/// A position, with the in-memory state of its waits and of the current poll.
pub struct Slider {
    pub position: Position,
    lookback: Lookback,
    /// False if a transaction cannot allocate a slider value before its first write.
    should_wait_for_readers: bool,
    is_unobservable: bool,
    /// The time of the latest usable probe, less any replication lag.
    observed_at: Millis,
    /// The time of the latest probe that found replication stalled.
    stalled_at: Option<Millis>,
    clock: ClockReading,
    /// The highest candidate that has passed its waits.
    eligible_watermark: SliderValue,
    wait: Option<TransactionWait>,
    /// The start of this poll's next tail read, or `MAX_BOUND` if the tail has been read completely.
    tail_cursor: SliderValue,
    tail_read_at: Millis,
    rescan_cursor: SliderValue,
    next_rescan_at: Millis,
    is_rescan_due: bool,
}

impl Slider {
    /// Candidate times later than `now` are clamped to it, since the system clock may have been set back.
    pub fn new(mut position: Position, lookback: Lookback, should_wait_for_readers: bool, now: Millis) -> Self {
        position.candidates.iter_mut().for_each(|candidate| candidate.read_at = candidate.read_at.min(now));
        Self {
            position,
            lookback,
            should_wait_for_readers,
            is_unobservable: false,
            observed_at: 0,
            stalled_at: None,
            clock: ClockReading { now: MIN_BOUND, min_future_value: MIN_BOUND, instant: MIN_BOUND },
            eligible_watermark: MIN_BOUND,
            wait: None,
            tail_cursor: MAX_BOUND,
            tail_read_at: now,
            rescan_cursor: MIN_BOUND,
            next_rescan_at: now,
            is_rescan_due: false,
        }
    }

    /// Records `clock`, and lowers the high watermark and drops the candidates that are in its future.
    pub fn set_clock(&mut self, clock: ClockReading) {
        self.clock = clock;
        self.position.high_watermark = self.position.high_watermark.min(clock.now).max(self.position.low_watermark);
        self.drop_candidates_above(clock.now);
    }

    /// Lowers both watermarks to at most `target`, because new rows can have any value at or above it.
    pub fn rewind_position(&mut self, target: SliderValue) {
        let position = &mut self.position;
        (position.low_watermark, position.high_watermark) =
            (position.low_watermark.min(target), position.high_watermark.min(target));
        (position.is_explicit, position.jump) = (false, TimeJump::default());
        self.tail_cursor = position.low_watermark;
        self.drop_candidates_above(target);
    }

    fn drop_candidates_above(&mut self, limit: SliderValue) {
        self.position.candidates.retain(|candidate| candidate.value <= limit);
        self.wait.take_if(|wait| wait.value > limit);
        if self.eligible_watermark > limit {
            self.eligible_watermark = MIN_BOUND;
        }
    }

    /// If `is_full_read`, the poll reads from the low watermark. Otherwise it reads the tail and any due rescan.
    pub fn begin_poll(&mut self, is_full_read: bool, now: Millis) {
        self.tail_cursor = if is_full_read { self.position.low_watermark } else { self.position.high_watermark };
        self.tail_read_at = now;
        self.is_rescan_due = !is_full_read && now >= self.next_rescan_at;
    }

    /// Starts this poll's tail read at `to` if that is lower, but not below the low watermark.
    pub fn lower_tail_cursor(&mut self, to: SliderValue) {
        self.tail_cursor = self.tail_cursor.min(to.max(self.position.low_watermark));
        self.is_rescan_due &= self.tail_cursor > self.position.low_watermark;
    }

    /// Returns the delay that applies according to the latest usable probe.
    pub fn get_lookback(&self) -> Millis {
        if self.is_unobservable { self.lookback.unobservable_delay } else { self.lookback.observable_delay }
    }

    /// True if the poll is unfinished, and a wait is in progress or a candidate's `lookback` has elapsed.
    pub fn should_probe(&self, now: Millis) -> bool {
        self.tail_cursor < MAX_BOUND
            && (self.wait.is_some() || self.find_elapsed_candidate(now, self.lookback.observable_delay).is_some())
    }

    /// Returns the operations that block the low watermark, and the start time of the wait.
    pub fn get_blocking_operations(&self) -> Option<(&[OpenOperation], Millis)> {
        self.wait.as_ref().map(|wait| (&wait.open_operations[..], wait.started_at))
    }

    fn find_elapsed_candidate(&self, time: Millis, lookback: Millis) -> Option<SliderValue> {
        let candidate = self.position.candidates.iter().rfind(|candidate| candidate.read_at + lookback < time)?;
        Some(candidate.value).filter(|value| *value > self.eligible_watermark)
    }

    /// Advances the waits with `activity`. `started_at` must not be earlier than that of the previous probe.
    pub fn apply_probe(&mut self, started_at: Millis, activity: &Activity) {
        let (statements, transactions) = match activity {
            Activity::Observed { statements, transactions } => (statements, transactions),
            Activity::Unknown { .. } => return,
            Activity::Unobservable { .. } | Activity::Replica { .. } => {
                (self.is_unobservable, self.wait) = (true, None);
                if activity.get_lag().is_none() {
                    self.stalled_at = Some(started_at);
                }
                self.stalled_at
                    .take_if(|time| started_at - *time > REPLICA_RECOVERY_DELAY.min(self.lookback.unobservable_delay));
                if let Some(lag) = activity.get_lag().filter(|_| self.stalled_at.is_none()) {
                    self.observed_at = started_at - lag;
                    self.eligible_watermark = self
                        .find_elapsed_candidate(self.observed_at, self.lookback.unobservable_delay)
                        .unwrap_or(self.eligible_watermark);
                }
                return;
            }
        };
        (self.is_unobservable, self.observed_at) = (false, started_at);
        let transactions = transactions.iter().filter(|operation| operation.has_writes || self.should_wait_for_readers);
        loop {
            let create_wait = |value| TransactionWait {
                value,
                started_at,
                is_statement_phase: true,
                open_operations: statements.clone(),
            };
            let Some(mut wait) = self
                .wait
                .take()
                .or_else(|| self.find_elapsed_candidate(started_at, self.lookback.observable_delay).map(create_wait))
            else {
                return;
            };
            let is_still_open = |operation: &&OpenOperation| {
                operation.is_recovered
                    || wait.open_operations.iter().any(|awaited_operation| awaited_operation.id == operation.id)
            };
            wait.open_operations = match wait.is_statement_phase {
                true => statements.iter().filter(is_still_open).cloned().collect(),
                false => transactions.clone().filter(is_still_open).cloned().collect(),
            };
            if wait.is_statement_phase && wait.open_operations.is_empty() {
                (wait.is_statement_phase, wait.open_operations) = (false, transactions.clone().cloned().collect());
            }
            if !wait.open_operations.is_empty() {
                self.wait = Some(wait);
                return;
            }
            self.eligible_watermark = wait.value;
        }
    }

    /// Replaces the delays, also for existing candidates.
    pub fn set_lookback(&mut self, lookback: Lookback) {
        self.lookback = lookback;
    }

    /// Like `apply_probe`, for a `value` whose `lookback` has elapsed. Returns the highest value past its waits.
    pub fn apply_probe_to_value(&mut self, value: SliderValue, started_at: Millis, activity: &Activity) -> SliderValue {
        self.position.candidates = vec![Candidate { value, read_at: 0 }];
        self.apply_probe(started_at, activity);
        self.eligible_watermark
    }

    /// Records that the table contained `value` at the time `now`.
    pub fn add_candidate(&mut self, value: SliderValue, now: Millis) {
        let value = value.min(self.clock.min_future_value);
        let lookback = self.get_lookback();
        let bucket_duration = (self.get_lookback() / CANDIDATES_PER_LOOKBACK).max(1);
        let Position { low_watermark, candidates, .. } = &mut self.position;
        if value <= candidates.last().map_or(*low_watermark, |last| last.value) {
            return;
        }
        // Dropping a candidate is always safe, since a later one covers it.
        candidates.pop_if(|last| last.read_at / bucket_duration == now / bucket_duration);
        let elapsed_count =
            candidates.partition_point(|candidate| candidate.read_at + lookback + bucket_duration < self.observed_at);
        candidates.drain(..elapsed_count.saturating_sub(1));
        candidates.truncate(MAX_CANDIDATES - 1);
        candidates.push(Candidate { value, read_at: now });
    }

    /// Returns `None` when the poll is complete.
    pub fn plan_next_read(&mut self, now: Millis) -> Option<ReadRequest> {
        let Position { low_watermark, high_watermark, .. } = self.position;
        let create_request = |from, to, is_rescan| {
            let finalization_bound =
                if from == low_watermark { self.eligible_watermark.max(low_watermark) } else { low_watermark };
            Some(ReadRequest { span: Span { from, to }, finalization_bound, started_at: now, is_rescan })
        };
        if low_watermark < self.eligible_watermark && low_watermark < self.tail_cursor {
            if now - self.tail_read_at < TAIL_READ_INTERVAL {
                return create_request(low_watermark, self.eligible_watermark, false);
            }
            self.tail_cursor = self.tail_cursor.min(high_watermark);
        } else if std::mem::take(&mut self.is_rescan_due) && low_watermark < high_watermark {
            return create_request(
                if (low_watermark..high_watermark).contains(&self.rescan_cursor) {
                    self.rescan_cursor
                } else {
                    low_watermark
                },
                high_watermark,
                true,
            );
        }
        if self.tail_cursor < MAX_BOUND {
            create_request(self.tail_cursor.max(low_watermark), MAX_BOUND, false)
        } else {
            None
        }
    }

    /// Records that every row of `request` below `end_bound` was emitted. `max_value` is their highest value that was
    /// not in the future.
    pub fn complete_read(
        &mut self,
        request: ReadRequest,
        end_bound: SliderValue,
        max_value: Option<SliderValue>,
        now: Millis,
    ) {
        if request.span.to == MAX_BOUND {
            (self.tail_cursor, self.tail_read_at) = (end_bound, now);
        }
        if request.is_rescan {
            self.rescan_cursor = end_bound;
            self.next_rescan_at = now + RESCAN_THROTTLE.compute_interval(now - request.started_at);
        }
        let position = &mut self.position;
        position.is_explicit &= request.finalization_bound.min(end_bound) <= position.low_watermark;
        position.low_watermark = position.low_watermark.max(request.finalization_bound.min(end_bound));
        position.jump.record_advance(position.high_watermark, max_value.unwrap_or(MIN_BOUND));
        position.high_watermark =
            position.high_watermark.max(position.low_watermark).max(max_value.unwrap_or(MIN_BOUND));
        position.candidates.retain(|candidate| candidate.value > position.low_watermark);
        if let Some(max_value) = max_value {
            self.add_candidate(max_value, now);
        }
    }
}

/// The longest single advance of a position. If the clock jumped ahead, `from` is the last value before the jump.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct TimeJump {
    pub from: SliderValue,
    pub to: SliderValue,
}

impl TimeJump {
    /// Records the advance if it is the longest so far. An advance from `MIN_BOUND` is ignored.
    pub fn record_advance(&mut self, from: SliderValue, to: SliderValue) {
        if from > MIN_BOUND && to - from > self.to - self.from {
            *self = Self { from, to };
        }
    }
}
