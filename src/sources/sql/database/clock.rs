//! Reads a database's clock, and converts between its wall time and UTC.

use chrono_tz::Tz;

use super::pool::Database;
use crate::diagnostics::{Error, Result};
use crate::sources::sql::slider::ClockReading;
use crate::sources::sql::slider_value::{self, HOUR, ONE, SliderValue, to_wall_time};
use crate::sources::sql::value_type::SliderValueType;

/// The clock from which a column's times are taken.
pub struct DatabaseClock<'a> {
    pub database: &'a Database,
    /// The time zone of a column that stores none, if it differs from the database's.
    pub zone: Option<Tz>,
}

impl DatabaseClock<'_> {
    /// Returns an instant (now, or near `reference_instant`), its wall time, and the wall time two hours later.
    async fn query_times(&self, reference_instant: Option<SliderValue>) -> Result<[SliderValue; 3]> {
        let query = self.database.dialect.build_clock_query(
            reference_instant
                .map(|reference_instant| slider_value::to_datetime(reference_instant).and_utc().timestamp()),
        );
        let [instant, wall_time, future_wall_time] = self.database.query_row(&query).await?;
        let create_parse_error = || {
            Error::new(
                format!("{}: invalid clock value \"{wall_time}\"", self.database.dialect.get_database_address()),
                "check the database's time zone",
            )
        };
        let instant = slider_value::parse_number(&instant)
            .or_else(|| SliderValueType::Instant.parse_value(&instant))
            .ok_or_else(create_parse_error)?;
        let get_wall_time = |instant, text: &str| match self.zone {
            Some(zone) => Ok(to_wall_time(zone, instant)),
            None => SliderValueType::Local.parse_value(text).ok_or_else(create_parse_error),
        };
        let wall_time = get_wall_time(instant, &wall_time)?;
        let is_known = self.zone.is_some() || !future_wall_time.is_empty();
        Ok([
            instant,
            wall_time,
            if is_known {
                get_wall_time(instant + 2 * HOUR, &future_wall_time)?
            } else {
                estimate_earliest_future_time(instant, wall_time)
            },
        ])
    }

    /// Reads the database's clock as a value of `value_type`.
    pub async fn read_clock(&self, value_type: SliderValueType) -> Result<ClockReading> {
        if !value_type.is_time() {
            let max_value = value_type.get_limits().1 - ONE;
            let Some(query) = self.database.dialect.get_commit_bound_query(value_type) else {
                return Ok(ClockReading { now: max_value, min_future_value: max_value, instant: max_value });
            };
            let [commit_bound] = self.database.query_row(query).await?;
            return Ok(ClockReading {
                now: max_value,
                min_future_value: slider_value::parse_number(&commit_bound).unwrap_or(max_value),
                instant: max_value,
            });
        }
        let [instant, wall_time, future_wall_time] = self.query_times(None).await?;
        Ok(match value_type {
            SliderValueType::Instant => ClockReading { now: instant, min_future_value: instant, instant },
            _ => ClockReading { now: wall_time, min_future_value: wall_time.min(future_wall_time - 2 * HOUR), instant },
        })
    }

    /// Returns the offset of wall time from UTC at `reference_instant`, rounded to the minute.
    async fn query_utc_offset(&self, reference_instant: SliderValue) -> Result<SliderValue> {
        let [instant, wall_time, _] = self.query_times(Some(reference_instant)).await?;
        Ok((wall_time - instant + 30 * ONE).div_euclid(60 * ONE) * 60 * ONE)
    }

    /// Converts the UTC `instant` to wall time.
    pub async fn convert_to_wall_time(&self, instant: SliderValue) -> Result<SliderValue> {
        Ok(instant + self.query_utc_offset(instant).await?)
    }

    /// Converts `wall_time` to UTC. The offset depends on the instant, so the instant is estimated first.
    pub async fn convert_to_instant(&self, wall_time: SliderValue) -> Result<SliderValue> {
        let estimated_instant = wall_time - self.query_utc_offset(wall_time).await?;
        Ok(wall_time - self.query_utc_offset(estimated_instant).await?)
    }
}

/// For a database that does not report its time zone: returns the earliest wall time two hours after `instant` among
/// the zones whose offset matches `wall_time`.
fn estimate_earliest_future_time(instant: SliderValue, wall_time: SliderValue) -> SliderValue {
    let candidate_zones =
        chrono_tz::TZ_VARIANTS.into_iter().filter(|zone| (to_wall_time(*zone, instant) - wall_time).abs() < 60 * ONE);
    candidate_zones.map(|zone| to_wall_time(zone, instant + 2 * HOUR)).min().unwrap_or(wall_time + HOUR)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn unnamed_zone_assumes_backward_transition_of_any_zone_with_same_offset() {
        // New York went from UTC-4 to UTC-5 at 06:00 UTC.
        for (utc, offset, hours) in
            [("2025-11-02T05:30", -4, 1), ("2025-11-01T05:30", -4, 2), ("2025-11-02T05:30", 0, 2)]
        {
            let instant = SliderValueType::Instant.parse_value(utc).unwrap();
            let wall_time = instant + offset * HOUR;
            assert_eq!(estimate_earliest_future_time(instant, wall_time), wall_time + hours * HOUR, "{utc} +{offset}");
        }
    }
}
