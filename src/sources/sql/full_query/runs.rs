//! The stored position of a listener without a slider column.

use serde::{Deserialize, Serialize};

use super::reader::Reader;
use crate::contracts::{Checkpoint, Context, PositionChange, TransformChain};
use crate::diagnostics::{Error, Result, text};
use crate::sources::sql::bound_type::{adopt_bound_type, get_bound_type};
use crate::sources::sql::offset_metadata::build_reset_writes;
use crate::sources::sql::settings::{Mode, Settings};
use crate::sources::sql::slider::TimeJump;
use crate::sources::sql::slider_value::{MIN_BOUND, SliderValue};

const RUN_STATE_KEY: &str = "source/runs";

/// The run count, and the bounds of `{lastSchedule}`, which are `None` with `sliderType = none`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct RunState {
    pub database: String,
    /// Part of each row id. It is incremented whenever entries leave the seen set, so that no id is used twice.
    #[serde(rename = "count")]
    pub run_count: u64,
    /// The value of `{lastSchedule}` in the first run, to which `offsets reset` returns.
    #[serde(rename = "first")]
    pub initial_bound: Option<SliderValue>,
    #[serde(rename = "last")]
    pub current_bound: Option<SliderValue>,
    pub start: Option<String>,
    /// True while `current_bound` is a value from `offsets set`, which may be in the future.
    #[serde(default)]
    pub is_explicit: bool,
    #[serde(default)]
    pub jump: TimeJump,
    /// True if the bounds are UTC instants instead of local times. See `bound_type`.
    #[serde(default)]
    pub is_instant: bool,
}

impl RunState {
    /// Returns `None` if no run state is stored.
    pub async fn load_from_state(context: &Context) -> Result<Option<Self>> {
        context.state.get_json(RUN_STATE_KEY).await
    }

    /// Returns the initial state, whose bound is `start` or else the database's current time.
    pub async fn from_settings(settings: &Settings) -> Result<Self> {
        let value_type = get_bound_type(settings);
        let initial_bound = match (&settings.mode, &settings.start) {
            (Mode::LastSchedule, Some(text)) => Some(settings.parse_slider_value(text, value_type).await?),
            (Mode::LastSchedule, None) => Some(settings.get_clock().read_clock(value_type).await?.now),
            _ => None,
        };
        let database = settings.database.dialect.get_database_address().to_owned();
        let start = settings.start.clone();
        let (jump, is_instant) = (TimeJump::default(), settings.has_instant_bound());
        Ok(Self {
            database,
            run_count: 0,
            initial_bound,
            current_bound: initial_bound,
            start,
            is_explicit: false,
            jump,
            is_instant,
        })
    }

    /// Converts both bounds between local time and UTC if the query requires the other type.
    pub async fn adopt_bound_type(&mut self, settings: &Settings, chain: &TransformChain) -> Result<()> {
        adopt_bound_type(settings, chain, &mut self.is_instant, [&mut self.initial_bound, &mut self.current_bound])
            .await
    }

    /// True while `current_bound` is a value that the user set.
    pub fn has_explicit_bound(&self) -> bool {
        self.is_explicit || (self.start.is_some() && self.current_bound == self.initial_bound)
    }

    /// Sets `current_bound`, and records the advance for clock rewind detection.
    pub fn advance_bound(&mut self, bound: SliderValue) {
        let previous_bound = self.current_bound.replace(bound).unwrap_or(MIN_BOUND);
        self.jump.record_advance(previous_bound, bound);
        self.is_explicit &= bound == previous_bound;
    }

    /// Adds this state and its display text to `checkpoint`.
    pub fn add_to_checkpoint(&self, mut checkpoint: Checkpoint, settings: &Settings) -> Checkpoint {
        checkpoint.writes.put_json(RUN_STATE_KEY, self);
        checkpoint.with_position(match self.current_bound {
            Some(MIN_BOUND) => "the beginning".into(),
            Some(current_bound) => format!("lastSchedule = {}", get_bound_type(settings).format_value(current_bound)),
            None => format!("{} sent whole", text::format_count(self.run_count, "result")),
        })
    }
}

/// True if the listener has a stored `{lastSchedule}`.
pub async fn has_position(context: &Context) -> Result<bool> {
    Ok(RunState::load_from_state(context).await?.is_some_and(|runs| runs.current_bound.is_some()))
}

/// Returns the checkpoint that moves the bound to `destination`, and a message with the next run's row count.
pub async fn reposition_source(
    settings: &Settings,
    context: &Context,
    destination: PositionChange,
) -> Result<(Checkpoint, String)> {
    let mut runs = RunState::from_settings(settings).await?;
    runs.adopt_bound_type(settings, &context.chain).await?;
    let stored_runs =
        RunState::load_from_state(context).await?.filter(|stored_runs| stored_runs.database == runs.database);
    if let Some(mut stored_runs) = stored_runs.filter(|_| settings.start.is_none() && runs.initial_bound.is_some()) {
        stored_runs.adopt_bound_type(settings, &context.chain).await?;
        runs.initial_bound = stored_runs.initial_bound.or(runs.initial_bound);
    }
    runs.is_explicit = matches!(destination, PositionChange::Explicit(_));
    runs.current_bound = match destination {
        PositionChange::Initial => runs.initial_bound,
        PositionChange::Explicit(text) if runs.initial_bound.is_some() => {
            Some(settings.parse_slider_value(text.trim(), get_bound_type(settings)).await?)
        }
        PositionChange::Explicit(_) => {
            return Err(Error::new(
                "this listener has no position, since its `sliderType` is none",
                "set `sliderType` to dateColumn, numericColumn or lastSchedule",
            ));
        }
    };
    let checkpoint = runs.add_to_checkpoint(Checkpoint::new(build_reset_writes()), settings);
    let row_count = Reader::new(settings, &context.chain, 0, &context.temp_directory)
        .await?
        .fetch_result(runs.current_bound)
        .await?
        .row_count;
    Ok((checkpoint, format!("its next run would send {} now", text::format_count(row_count as u64, "row"))))
}
