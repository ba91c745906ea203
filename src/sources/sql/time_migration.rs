//! Migrates state format 1, whose position and seen set ignore the UTC offset of an untyped time.

use std::collections::BTreeMap;

use super::deduplication::Entry;
use super::pager::{PageCursor, Pager};
use super::seen_set::SeenSet;
use super::slider::Position;
use super::slider_value::{self, MIN_BOUND, Span};
use crate::contracts::Context;
use crate::diagnostics::Result;
use crate::state::WriteBatch;

/// Lowers `position` below every row that was not delivered, and returns the writes that make the seen set match it.
pub async fn migrate_position(pager: &Pager, position: &mut Position, context: &Context) -> Result<WriteBatch> {
    let (min_shift, max_shift) = pager.time_format_cache.get_scan().time_formats.get_shifts();
    if (min_shift, max_shift) == (0, 0) {
        return Ok(WriteBatch::default());
    }
    let mut seen_set = SeenSet::load_from_state(&context.state).await?;
    let mut old_counts = BTreeMap::<Entry, usize>::new();
    let count_entry = |entry| {
        *old_counts.entry(entry).or_default() += 1;
        Ok(())
    };
    seen_set.for_each_entry(Span::ALL, count_entry).await?;
    seen_set.replace_entries(&[])?;
    let Position { low_watermark: old_low_watermark, is_explicit, .. } = *position;
    let old_end = old_counts.last_key_value().map_or(old_low_watermark, |(entry, _)| entry.slider_value + 1);
    *position = Position::from_low_watermark((old_low_watermark - max_shift.max(0)).max(MIN_BOUND));
    position.is_explicit = is_explicit;

    let to = if old_end > MIN_BOUND { old_end - min_shift.min(0) } else { MIN_BOUND };
    let mut cursor = PageCursor::new(pager, Span { from: position.low_watermark, to }, &context.temp_directory);
    while let Some(page) = cursor.fetch_next_page().await? {
        for chunk in page.into_all_chunks() {
            let mut chunk = chunk?;
            let mut rows = chunk.batch.iter_rows();
            chunk.entries.retain(|entry| {
                let unadjusted_time =
                    rows.next().and_then(|row| slider_value::parse_timestamp(row.get(pager.slider_index).text));
                let old_entry = Entry {
                    slider_value: unadjusted_time.map_or(entry.slider_value, |(unadjusted_time, _)| unadjusted_time),
                    ..*entry
                };
                let count = old_counts.get_mut(&old_entry).filter(|count| **count > 0);
                count.map(|count| *count -= 1).is_some() || old_entry.slider_value < old_low_watermark
            });
            seen_set.add_entries(&chunk.entries)?;
        }
    }
    Ok(seen_set.take_writes(0).0)
}
