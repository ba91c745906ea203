//! The value type of `{lastSchedule}`. SQL Server has no session time zone: it compares a local time with a
//! `datetimeoffset` as if the local time were UTC, so there the placeholder must have the type of the other operand.

use std::sync::atomic::Ordering;

use super::query::TypeProbe;
use super::result_metadata::ResultMetadata;
use super::settings::Settings;
use super::slider_value::{MIN_BOUND, SliderValue};
use super::value_type::SliderValueType;
use crate::contracts::TransformChain;
use crate::diagnostics::{Error, Result};

/// Returns the value type of `{lastSchedule}`.
pub fn get_bound_type(settings: &Settings) -> SliderValueType {
    // A column with `sliderTimezone` is compared with that zone's wall time.
    match settings.database.dialect.get_last_schedule_type() {
        _ if settings.has_instant_bound() => SliderValueType::Instant,
        SliderValueType::Instant if settings.zone.is_some() => SliderValueType::Local,
        value_type => value_type.with_zone(settings.zone),
    }
}

/// Makes `{lastSchedule}` an instant if the query requires one. Converts `bounds` if that differs from their current
/// type, `has_instant_bounds`, which is updated.
pub async fn adopt_bound_type(
    settings: &Settings,
    chain: &TransformChain,
    has_instant_bounds: &mut bool,
    bounds: [&mut Option<SliderValue>; 2],
) -> Result<()> {
    let is_instant = resolve_bound_type(settings, chain).await?;
    if std::mem::replace(has_instant_bounds, is_instant) != is_instant {
        let clock = settings.get_clock();
        for bound in bounds.into_iter().flatten() {
            *bound = match is_instant {
                _ if *bound == MIN_BOUND => continue,
                true => clock.convert_to_instant(*bound).await?,
                false => clock.convert_to_wall_time(*bound).await?,
            };
        }
    }
    Ok(())
}

/// Returns true if every placeholder is compared with an instant, and records that in `settings`.
pub async fn resolve_bound_type(settings: &Settings, chain: &TransformChain) -> Result<bool> {
    if settings.database.dialect.has_session_time_zone() || !settings.query.has_placeholder() {
        return Ok(false);
    }
    // Some probes are expected to fail, which must not hide an error in the query itself.
    ResultMetadata::query_database(settings, chain).await?;
    let mut value_types = Vec::new();
    for probes in settings.query.build_type_probes() {
        value_types.extend(find_time_type(settings, probes).await?);
    }
    let is_instant = value_types.contains(&SliderValueType::Instant);
    if is_instant && value_types.iter().any(|value_type| *value_type != SliderValueType::Instant) {
        return Err(Error::new(
            "query: the placeholder {lastSchedule} is compared both with a datetimeoffset and with a local time",
            "convert the local column, as in `created AT TIME ZONE 'W. Europe Standard Time' > {lastSchedule}`",
        ));
    }
    settings.has_instant_bound.store(is_instant, Ordering::Relaxed);
    Ok(is_instant)
}

/// Returns the value type of the time column in the first of `probes` that has one.
async fn find_time_type(settings: &Settings, probes: Vec<TypeProbe>) -> Result<Option<SliderValueType>> {
    for TypeProbe { sql, column_names } in probes {
        let mut columns = match settings.database.describe_query(&sql).await {
            Err(error) if !error.is_transient => continue,
            columns => columns?,
        };
        columns.retain(|column| column_names.as_ref().is_none_or(|names| names.contains(&column.name.to_lowercase())));
        if let Some(value_type) =
            columns.iter().flat_map(|column| column.value_types).find(|value_type| value_type.is_time())
        {
            return Ok(Some(*value_type));
        }
    }
    Ok(None)
}
