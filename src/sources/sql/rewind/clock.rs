//! Detects a database clock that was set back below a time position.

use super::hold::Hold;
use crate::diagnostics::Result;
use crate::sources::sql::settings::Settings;
use crate::sources::sql::slider::{ClockReading, TimeJump};
use crate::sources::sql::slider_value::{DAY, MILLISECOND, ONE, SliderValue};
use crate::sources::sql::timing::{Millis, get_monotonic_time};
use crate::sources::sql::value_type::SliderValueType;

/// A smaller backward step between two readings is attributed to clock drift.
const STEP_TOLERANCE: SliderValue = ONE;

/// A reading of the database's clock, between two readings of the monotonic clock.
#[derive(Clone, Copy)]
struct TimedReading {
    clock: ClockReading,
    started_at: Millis,
    finished_at: Millis,
}

/// The last two readings of the database's clock.
#[derive(Default)]
pub struct ClockMonitor {
    previous_reading: Option<TimedReading>,
    latest_reading: Option<TimedReading>,
}

impl ClockMonitor {
    /// Reads the database's clock, and records the reading for `find_rewind_target`.
    pub async fn read_clock(&mut self, settings: &Settings, value_type: SliderValueType) -> Result<ClockReading> {
        let started_at = get_monotonic_time();
        let clock = settings.get_clock().read_clock(value_type).await?;
        self.previous_reading =
            self.latest_reading.replace(TimedReading { clock, started_at, finished_at: get_monotonic_time() });
        Ok(clock)
    }

    /// The monotonic time by which the latest reading was complete.
    pub fn get_read_time(&self) -> Millis {
        self.latest_reading.map_or(0, |reading| reading.finished_at)
    }

    /// Returns the value to rewind to, if the latest reading shows that new rows can be below `position`.
    pub fn find_rewind_target(
        &self,
        position: SliderValue,
        jump: TimeJump,
        value_type: SliderValueType,
        lookback: Millis,
    ) -> Result<Option<SliderValue>, Hold> {
        let Some(latest_reading) = self.latest_reading.filter(|_| value_type.is_time()) else { return Ok(None) };
        let to_duration = |millis: Millis| SliderValue::from(millis) * MILLISECOND;
        let now = latest_reading.clock.now;
        // The lowest time that the corrected clock can have shown. It is unknown if the agent was stopped.
        let earliest_time = self
            .previous_reading
            .map(|previous_reading| now - to_duration(latest_reading.finished_at - previous_reading.started_at));
        let has_stepped_back = self.previous_reading.is_some_and(|previous_reading| {
            let expected =
                previous_reading.clock.instant + to_duration(latest_reading.started_at - previous_reading.finished_at);
            latest_reading.clock.instant < expected - STEP_TOLERANCE
        });
        if position <= earliest_time.filter(|_| has_stepped_back).unwrap_or(now) {
            return Ok(None);
        }
        // A value at midnight may be a date, which every new row of that day shares.
        let is_date = |value: SliderValue| value.rem_euclid(DAY) == 0;
        if (jump.from..jump.to).contains(&earliest_time.unwrap_or(now)) {
            return Ok(Some(position.min(jump.from + SliderValue::from(!is_date(jump.from)))));
        }
        let Some(earliest_time) = earliest_time else {
            return Err(Hold {
                cause: format!(
                    "the position ({}) is ahead of the database's clock ({}), so the clock was set back or its time \
                     zone changed, and new rows would be skipped",
                    value_type.format_value(position),
                    value_type.format_value(now)
                ),
                resume_value: "TIME".into(),
                advice: "with a time just before the correction, as the corrected clock shows it".into(),
            });
        };
        let target = earliest_time - to_duration(lookback);
        Ok(Some(target - target.rem_euclid(if is_date(position) { DAY } else { ONE })))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::sources::sql::slider_value::HOUR;

    const NOON: SliderValue = 20_000 * DAY + 12 * HOUR;

    /// `readings` are monotonic seconds, the database's instant, and its wall time.
    fn find_target(
        readings: &[(Millis, SliderValue, SliderValue)],
        position: SliderValue,
        jump: TimeJump,
    ) -> Option<Option<SliderValue>> {
        let mut monitor = ClockMonitor::default();
        for &(seconds, instant, now) in readings {
            let clock = ClockReading { now, min_future_value: now, instant };
            let read_at = seconds * 1000;
            monitor.previous_reading =
                monitor.latest_reading.replace(TimedReading { clock, started_at: read_at, finished_at: read_at });
        }
        monitor.find_rewind_target(position, jump, SliderValueType::Local, 60_000).ok()
    }

    #[test]
    fn backward_step_is_detected_after_clock_passes_position_again() {
        let first_reading = (0, NOON + HOUR, NOON + HOUR);
        let second_reading = (7200, NOON + 2 * HOUR, NOON + 2 * HOUR);
        assert_eq!(
            find_target(&[first_reading, second_reading], NOON + HOUR / 2, TimeJump::default()),
            Some(Some(NOON - 60 * ONE))
        );
    }

    #[test]
    fn daylight_saving_end_is_not_detected_as_step() {
        let first_reading = (0, NOON, NOON);
        let second_reading = (86_400, NOON + DAY, NOON + DAY - HOUR);
        assert_eq!(find_target(&[first_reading, second_reading], NOON - ONE, TimeJump::default()), Some(None));
    }

    #[test]
    fn correction_while_stopped_requires_recorded_jump() {
        let (readings, position) = ([(0, NOON, NOON)], NOON + 9 * DAY);
        assert_eq!(find_target(&readings, position, TimeJump::default()), None);
        for (from, expected) in [(NOON - HOUR, NOON - HOUR + 1), (NOON - 12 * HOUR, NOON - 12 * HOUR)] {
            assert_eq!(find_target(&readings, position, TimeJump { from, to: position }), Some(Some(expected)));
        }
    }
}
