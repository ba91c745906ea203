//! Loads or changes the stored position of a slider.

use std::sync::Arc;

use super::deduplication::Entry;
use super::full_query::has_position;
use super::offset_metadata::{
    OFFSET_METADATA_KEY, OffsetMetadata, POSITION_KEY, create_position_mismatch_error, format_ignored_start_message,
};
use super::pager::Pager;
use super::seen_set::SeenSet;
use super::settings::Settings;
use super::slider::Position;
use super::slider_value::{MAX_BOUND, SliderValue, Span};
use super::start::{StartPosition, resolve_configured_start};
use super::time_migration::migrate_position;
use crate::contracts::{Checkpoint, Context, PositionChange};
use crate::diagnostics::{Result, text};
use crate::state::{self, ListenerState};

/// Returns a pager, which reuses the stored identity columns if possible, and the stored metadata and position.
pub async fn load_offset(
    settings: Arc<Settings>,
    context: &Context,
) -> Result<(Pager, Option<(OffsetMetadata, Position)>)> {
    let stored_offset = match context.state.get_json::<OffsetMetadata>(OFFSET_METADATA_KEY).await? {
        Some(offset_metadata) => Some((
            offset_metadata,
            context.state.get_json(POSITION_KEY).await?.ok_or_else(|| state::create_corruption_error("no position"))?,
        )),
        None => None,
    };
    let stored_columns = stored_offset.as_ref().map(|(offset_metadata, _)| &offset_metadata.identity_columns);
    Ok((Pager::new(settings, &context.chain, stored_columns).await?, stored_offset))
}

/// Returns the metadata and position to continue from. The first run creates and commits them before any row is sent.
pub async fn resolve_offset(
    pager: &Pager,
    stored_offset: Option<(OffsetMetadata, Position)>,
    context: &Context,
) -> Result<(OffsetMetadata, Position)> {
    let listener = context.state.get_listener_name();
    let Some((mut offset_metadata, mut position)) = stored_offset else {
        if has_position(context).await? {
            return Err(create_position_mismatch_error("`lastSchedule`", listener));
        }
        let start = StartPosition::resolve_initial_position(pager, context).await?;
        context.state.commit_writes(start.build_writes(pager).await?).await?;
        context.monitor.log_info(format_args!("starting from {}", start.description));
        return Ok((start.offset_metadata.clone(), start.get_position()));
    };
    offset_metadata.verify_compatibility(pager, &position, listener)?;
    if offset_metadata.start != pager.settings.start && pager.settings.start.is_some() {
        context.monitor.log_info(format_ignored_start_message(listener));
    }
    // Format 1 does not store this flag.
    position.is_explicit |= position.low_watermark == position.high_watermark
        && resolve_configured_start(pager).await? == Some(position.low_watermark);
    if pager.value_type.is_untyped() && !std::mem::replace(&mut offset_metadata.has_applied_utc_offsets, true) {
        let mut writes = migrate_position(pager, &mut position, context).await?;
        writes.put_json(OFFSET_METADATA_KEY, &offset_metadata);
        writes.put_json(POSITION_KEY, &position);
        context.state.commit_writes(writes).await?;
    }
    Ok((offset_metadata, position))
}

/// Returns the checkpoint that moves the position to `destination`, and a message with the affected row counts.
pub async fn reposition_source(
    settings: Arc<Settings>,
    context: &Context,
    destination: PositionChange,
) -> Result<(Checkpoint, String)> {
    let (pager, stored_offset) = load_offset(settings, context).await?;
    let stored_offset = stored_offset.filter(|(offset_metadata, _)| offset_metadata.is_compatible(&pager));
    let preexisting_rows = stored_offset.as_ref().and_then(|(offset_metadata, _)| offset_metadata.preexisting_rows);
    let mut start = match (destination, preexisting_rows.filter(|_| pager.settings.start.is_none())) {
        (PositionChange::Explicit(text), _) => StartPosition::from_text(&pager, text.trim(), false).await?,
        // Rows that were added to the span are indistinguishable from the preexisting ones, so then all are sent.
        (PositionChange::Initial, Some((span, row_count))) => {
            match row_count > 0 && pager.count_rows(span).await? <= row_count {
                true => StartPosition::from_low_watermark(
                    &pager,
                    span.to,
                    format!("after {}", pager.format_position(span.to - 1)),
                ),
                false => StartPosition::from_low_watermark(&pager, span.from, pager.format_position(span.from)),
            }
        }
        (PositionChange::Initial, None) => StartPosition::resolve_initial_position(&pager, context).await?,
    };
    let effect = match &stored_offset {
        Some((_, position)) => {
            describe_reposition_effect(&pager, &context.state, position.low_watermark, &start).await?
        }
        None => {
            let preexisting_count = start.offset_metadata.preexisting_rows.map_or(0, |(_, row_count)| row_count);
            let row_count = pager.count_rows(Span::from_lower_bound(start.low_watermark)).await?;
            format!("{} will be sent", text::format_count(row_count.saturating_sub(preexisting_count), "row"))
        }
    };
    start.offset_metadata.preexisting_rows = preexisting_rows.or(start.offset_metadata.preexisting_rows);
    let message = format!("it continues from {}; {effect}", start.description);
    Ok((Checkpoint::new(start.build_writes(&pager).await?).with_position(start.description), message))
}

async fn describe_reposition_effect(
    pager: &Pager,
    state: &ListenerState,
    old_watermark: SliderValue,
    start: &StartPosition,
) -> Result<String> {
    let new_watermark = start.offset_metadata.preexisting_rows.map_or(start.low_watermark, |(span, _)| span.to);
    let (mut seen_below_count, mut seen_above_count) = (0, 0);
    let count_entry = |entry: Entry| {
        *if entry.slider_value < new_watermark { &mut seen_below_count } else { &mut seen_above_count } += 1;
        Ok(())
    };
    SeenSet::load_from_state(state)
        .await?
        .for_each_entry(Span { from: old_watermark, to: MAX_BOUND }, count_entry)
        .await?;
    let resent_count = pager.count_rows(Span { from: new_watermark, to: old_watermark }).await? + seen_above_count;
    let skipped_count =
        pager.count_rows(Span { from: old_watermark, to: new_watermark }).await?.saturating_sub(seen_below_count);
    Ok(format!(
        "that resends {} and skips {}",
        text::format_count(resent_count, "row"),
        text::format_count(skipped_count, "row")
    ))
}
