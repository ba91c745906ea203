//! The start position of a slider source: on its first run, and after `offsets set` or `offsets reset`.

use chrono::Utc;

use super::offset_metadata::{OFFSET_METADATA_KEY, OffsetMetadata, POSITION_KEY, build_reset_writes};
use super::pager::Pager;
use super::rewind::IdMonitor;
use super::seen_set::SeenSet;
use super::slider::Position;
use super::slider_value::{MIN_BOUND, SliderValue, Span};
use crate::contracts::Context;
use crate::diagnostics::Result;
use crate::state::WriteBatch;

/// Returns the lowest value that `start` includes, or `None` if it is not set.
pub async fn resolve_configured_start(pager: &Pager) -> Result<Option<SliderValue>> {
    Ok(StartPosition::from_settings(pager).await?.map(|start| start.low_watermark))
}

/// A position that is not stored yet, with the state that must be committed together with it.
pub struct StartPosition {
    pub offset_metadata: OffsetMetadata,
    pub low_watermark: SliderValue,
    is_explicit: bool,
    seen_set_writes: WriteBatch,
    /// The position as it is displayed in messages and in `status`.
    pub description: String,
}

impl StartPosition {
    /// Starts at `low_watermark`, with an empty seen set.
    pub fn from_low_watermark(pager: &Pager, low_watermark: SliderValue, description: String) -> Self {
        Self {
            offset_metadata: OffsetMetadata::from_pager(pager),
            low_watermark,
            is_explicit: false,
            seen_set_writes: WriteBatch::default(),
            description,
        }
    }

    /// Parses a value of `start` or `offsets set`. Rows with that value are sent only if `is_inclusive`.
    pub async fn from_text(pager: &Pager, text: &str, is_inclusive: bool) -> Result<Self> {
        let start = match pager.settings.parse_slider_value(text, pager.value_type).await? {
            slider_value if slider_value == MIN_BOUND || is_inclusive => {
                Self::from_low_watermark(pager, slider_value, pager.format_position(slider_value))
            }
            slider_value => Self::from_low_watermark(
                pager,
                pager.value_type.get_next_value(slider_value),
                format!("after {}", pager.format_position(slider_value)),
            ),
        };
        Ok(Self { is_explicit: true, ..start })
    }

    async fn from_settings(pager: &Pager) -> Result<Option<Self>> {
        let Some(text) = &pager.settings.start else { return Ok(None) };
        Self::from_text(pager, text, pager.settings.query.is_inclusive).await.map(Some)
    }

    /// Without a `start`, the table's newest rows define the position. The clock would be wrong for a column that lags
    /// it. Those rows are added to the seen set, since a later row may have the same value.
    pub async fn resolve_initial_position(pager: &Pager, context: &Context) -> Result<Self> {
        if let Some(start) = Self::from_settings(pager).await? {
            return Ok(start);
        }
        // Rows written since the agent's first attempt are new, even if the database was unreachable then.
        let first_attempt_at = context.monitor.lock_status().first_start_time.filter(|_| pager.value_type.is_time());
        let startup_delay =
            first_attempt_at.and_then(|started_at| (Utc::now() - started_at).num_nanoseconds()).unwrap_or(0).max(0);
        let clock = pager.read_clock().await?;
        let Some(max_value) = pager.query_max_value(clock.now - SliderValue::from(startup_delay) + 1).await? else {
            let mut start = Self::from_low_watermark(pager, MIN_BOUND, pager.format_position(MIN_BOUND));
            start.offset_metadata.preexisting_rows = Some((Span::from_upper_bound(MIN_BOUND), 0));
            return Ok(start);
        };
        let span = Span { from: max_value.min(clock.min_future_value), to: pager.value_type.get_next_value(max_value) };
        let page = pager.fetch_span(span, None, &context.temp_directory).await?;
        let row_count = page.row_count as u64;
        let mut seen_set = SeenSet::new(context.state.clone());
        page.into_all_chunks().try_for_each(|chunk| seen_set.add_entries(&chunk?.entries))?;
        let mut start =
            Self::from_low_watermark(pager, span.from, format!("after {}", pager.format_position(max_value)));
        start.offset_metadata.preexisting_rows = Some((span, row_count));
        start.seen_set_writes = seen_set.take_writes(0).0;
        Ok(start)
    }

    /// Returns the position to store.
    pub fn get_position(&self) -> Position {
        let mut position = Position::from_low_watermark(self.low_watermark);
        position.is_explicit = self.is_explicit;
        position
    }

    /// Includes the table's fingerprint, since the table may be truncated before the first poll.
    pub async fn build_writes(&self, pager: &Pager) -> Result<WriteBatch> {
        let mut id_monitor = IdMonitor::default();
        _ = id_monitor.find_rewind_target(pager, &self.get_position()).await?;
        let mut writes = build_reset_writes();
        writes.append_writes(self.seen_set_writes.clone());
        writes.put_json(OFFSET_METADATA_KEY, &self.offset_metadata);
        writes.put_json(POSITION_KEY, &self.get_position());
        id_monitor.write_fingerprint(&mut writes);
        Ok(writes)
    }
}
