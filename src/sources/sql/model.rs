//! Tests the slider against a model database, over random interleavings of begin, write, commit, poll and crash.

use super::activity::{Activity, OpenOperation};
use super::deduplication::{self, Entry, Item, SEEN};
use super::slider::{ClockReading, Lookback, Position, ReadRequest, Slider};
use super::slider_value::{MAX_BOUND, MIN_BOUND, SliderValue, Span};
use super::timing::Millis;

const LOOKBACK: Lookback = Lookback { observable_delay: 400, unobservable_delay: 6000 };
/// The size of the backward clock change, which occurs at `CLOCK_SHIFT_TIME`.
const CLOCK_SHIFT: Millis = 3000;
const CLOCK_SHIFT_TIME: Millis = 20_000;

/// A write that allocates its slider value, runs a statement, is listed as a transaction, and commits, in that order.
struct Writer {
    entry: Entry,
    statement_started_at: Millis,
    transaction_started_at: Millis,
    committed_at: Millis,
}

#[derive(Clone, Copy, PartialEq)]
enum ProbeMode {
    Accurate,
    Unobservable,
    /// Probes incorrectly report no open statement or transaction.
    AlwaysEmpty,
}

struct ModelDatabase {
    random: fastrand::Rng,
    now: Millis,
    probe_mode: ProbeMode,
    /// The resolution of a time slider, or `None` for an id slider.
    resolution: Option<Millis>,
    column_lag: Millis,
    has_key: bool,
    writers: Vec<Writer>,
}

impl ModelDatabase {
    fn read_clock(&self) -> ClockReading {
        let get_wall_time =
            |time: Millis| SliderValue::from(if time < CLOCK_SHIFT_TIME { time } else { time - CLOCK_SHIFT });
        match self.resolution {
            Some(_) => {
                let min_future_value =
                    get_wall_time(self.now).min(get_wall_time(self.now + CLOCK_SHIFT) - SliderValue::from(CLOCK_SHIFT));
                ClockReading { now: get_wall_time(self.now), min_future_value, instant: self.now.into() }
            }
            None => ClockReading { now: MAX_BOUND - 1, min_future_value: MAX_BOUND - 1, instant: MAX_BOUND - 1 },
        }
    }

    fn begin_write(&mut self) {
        let writer_index = self.writers.len() as i64;
        let slider_value = match self.resolution {
            None => writer_index.into(),
            Some(_) if self.random.u8(..40) == 0 => 1 << 40,
            Some(resolution) => {
                (self.read_clock().now - SliderValue::from(self.column_lag)).div_euclid(resolution.into())
                    * SliderValue::from(resolution)
            }
        };
        let max_duration = if self.probe_mode == ProbeMode::Unobservable {
            (LOOKBACK.unobservable_delay - LOOKBACK.observable_delay) / 2
        } else {
            8000
        };
        let mut generate_duration = || if self.random.u8(..6) == 0 { self.random.i64(0..max_duration) } else { 0 };
        let statement_duration = generate_duration();
        let transaction_duration = generate_duration();
        let statement_started_at = self.now + self.random.i64(0..LOOKBACK.observable_delay);
        let entry = Entry::from_integer_key(slider_value, if self.has_key { writer_index } else { writer_index % 2 });
        self.writers.push(Writer {
            entry,
            statement_started_at,
            transaction_started_at: statement_started_at + statement_duration,
            committed_at: statement_started_at + statement_duration + transaction_duration,
        });
    }

    fn probe_activity(&mut self) -> Activity {
        let list_open_operations = |get_interval: fn(&Writer) -> std::ops::Range<Millis>| {
            let open_operations =
                self.writers.iter().enumerate().filter(|(_, writer)| get_interval(writer).contains(&self.now));
            open_operations
                .map(|(id, _)| OpenOperation {
                    id: id.to_string(),
                    label: String::new(),
                    has_writes: true,
                    is_recovered: false,
                })
                .collect()
        };
        match self.probe_mode {
            ProbeMode::Unobservable => Activity::Unobservable { reason: String::new(), fix: String::new() },
            ProbeMode::AlwaysEmpty => Activity::Observed { statements: Vec::new(), transactions: Vec::new() },
            ProbeMode::Accurate if self.random.u8(..8) == 0 => Activity::Unknown { reason: String::new() },
            ProbeMode::Accurate => Activity::Observed {
                statements: list_open_operations(|model_writer| {
                    model_writer.statement_started_at..model_writer.transaction_started_at
                }),
                transactions: list_open_operations(|model_writer| {
                    model_writer.transaction_started_at..model_writer.committed_at
                }),
            },
        }
    }

    fn list_committed_rows(&self, span: Span) -> Vec<Entry> {
        let committed_writers = self
            .writers
            .iter()
            .filter(|writer| writer.committed_at <= self.now && span.contains(writer.entry.slider_value));
        let mut rows: Vec<Entry> = committed_writers.map(|writer| writer.entry).collect();
        rows.sort_by_key(|entry| entry.slider_value);
        rows
    }
}

/// The content of a checkpoint. Rows that are emitted after the last committed checkpoint count as unsent.
#[derive(Clone)]
struct StoredState {
    position: Position,
    seen_entries: Vec<Entry>,
    sent_entries: Vec<Entry>,
}

/// A fetched page: its request, its rows with their statuses, its end bound, and the clock reading before the fetch.
type Page = (ReadRequest, Vec<(Entry, u32)>, SliderValue, ClockReading);

struct ModelAgent {
    slider: Slider,
    state: StoredState,
    is_resuming: bool,
    is_polling: bool,
    page: Option<Page>,
}

impl ModelAgent {
    fn from_state(state: StoredState, now: Millis) -> Self {
        let slider = Slider::new(state.position.clone(), LOOKBACK, true, now);
        Self { slider, state, is_resuming: true, is_polling: false, page: None }
    }

    fn run_step(&mut self, database: &mut ModelDatabase) {
        if let Some((request, mut rows, end_bound, clock)) = self.page.take() {
            let remaining_rows = rows.split_off(database.random.usize(1..4).min(rows.len()));
            let chunk_end =
                rows.last().filter(|_| !remaining_rows.is_empty()).map_or(end_bound, |(entry, _)| entry.slider_value);
            let max_value =
                rows.iter().map(|(entry, _)| entry.slider_value).rfind(|slider_value| *slider_value <= clock.now);
            self.slider.complete_read(request, chunk_end, max_value, database.now);
            let new_entries = rows.iter().filter(|(_, row_status)| *row_status != SEEN).map(|(entry, _)| *entry);
            self.state.sent_entries.extend(new_entries.clone());
            self.state.seen_entries.extend(new_entries);
            self.state.position = self.slider.position.clone();
            self.state.seen_entries.retain(|entry| entry.slider_value >= self.slider.position.low_watermark);
            self.page = (!remaining_rows.is_empty()).then_some((request, remaining_rows, end_bound, clock));
        } else if !self.is_polling {
            self.slider.set_clock(database.read_clock());
            self.slider.begin_poll(self.is_resuming, database.now);
            self.is_polling = true;
        } else {
            if self.slider.should_probe(database.now) {
                self.slider.apply_probe(database.now, &database.probe_activity());
            }
            match self.slider.plan_next_read(database.now) {
                Some(request) => self.read_page(request, database),
                None => (self.is_polling, self.is_resuming) = (false, false),
            }
        }
    }

    fn read_page(&mut self, request: ReadRequest, database: &mut ModelDatabase) {
        let mut rows = database.list_committed_rows(request.span);
        let clock = database.read_clock();
        self.slider.set_clock(clock);
        let end_bound = rows.get(database.random.usize(..12)).map_or(request.span.to, |last| last.slider_value + 1);
        rows.retain(|entry| entry.slider_value < end_bound);
        if request.span.to == MAX_BOUND && end_bound < MAX_BOUND {
            database
                .list_committed_rows(Span::from_upper_bound(clock.now + 1))
                .last()
                .inspect(|max_entry| self.slider.add_candidate(max_entry.slider_value, database.now));
        }
        let seen_entries = self
            .state
            .seen_entries
            .iter()
            .filter(|entry| Span { to: end_bound, ..request.span }.contains(entry.slider_value));
        let mut items: Vec<Item> =
            seen_entries.map(|entry| (*entry, SEEN)).chain(rows.iter().copied().zip(0..)).collect();
        let mut row_statuses = vec![0; rows.len()];
        deduplication::deduplicate_rows(&mut items, &mut row_statuses);
        self.page = Some((request, rows.into_iter().zip(row_statuses).collect(), end_bound, clock));
    }
}

/// True when each row was sent exactly once.
fn run_simulation(seed: u64, probe_mode: ProbeMode) -> bool {
    let mut random = fastrand::Rng::with_seed(seed);
    let resolution = random.choice([None, Some(1), Some(250), Some(2500)]).unwrap();
    // A column that lags the clock shifts back at a different clock reading, so it requires `sliderTimezone`.
    let (now, column_lag) =
        if random.bool() { (0, 0) } else { (CLOCK_SHIFT_TIME + CLOCK_SHIFT, random.i64(0..2) * 9000) };
    let mut database =
        ModelDatabase { now, probe_mode, resolution, column_lag, has_key: random.bool(), writers: Vec::new(), random };
    let mut stored_state = StoredState {
        position: Position::from_low_watermark(MIN_BOUND),
        seen_entries: Vec::new(),
        sent_entries: Vec::new(),
    };
    let mut agent = ModelAgent::from_state(stored_state.clone(), database.now);
    while database.now < now + 35_000 {
        match database.random.u8(..100) {
            0 => agent = ModelAgent::from_state(stored_state.clone(), database.now),
            1..10 => stored_state = agent.state.clone(),
            10..16 => database.begin_write(),
            16..36 => database.now += database.random.i64(0..200),
            _ => agent.run_step(&mut database),
        }
    }
    for _ in 0..1500 {
        database.now += 25;
        agent.run_step(&mut database);
    }
    let StoredState { position, seen_entries, mut sent_entries } = agent.state;
    assert_eq!(
        position.low_watermark, position.high_watermark,
        "seed {seed}: the low watermark did not reach the high watermark"
    );
    assert!(seen_entries.iter().all(|entry| entry.slider_value >= position.high_watermark));
    let mut rows = database.list_committed_rows(Span::ALL);
    rows.sort();
    sent_entries.sort();
    rows.len() == database.writers.len() && sent_entries == rows
}

#[test]
fn every_row_is_sent_exactly_once() {
    for seed in 0..240 {
        assert!(
            run_simulation(seed, if seed % 4 == 0 { ProbeMode::Unobservable } else { ProbeMode::Accurate }),
            "seed {seed}"
        );
    }
}

#[test]
fn simulation_loses_rows_without_waiting_for_open_transactions() {
    assert!((0..20).filter(|seed| !run_simulation(*seed, ProbeMode::AlwaysEmpty)).count() >= 10);
}
