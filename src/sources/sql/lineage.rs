//! Keeps a slider's lineage current, since a view, a partition or a sequence can change while the listener runs.

use std::time::{Duration, Instant};

use tokio::sync::Mutex;

use super::database::Database;
use super::dialect::{ColumnOrigin, Lineage};
use super::value_type::SliderValueType;
use crate::diagnostics::{Error, Result};

/// Far below the default `lookback`, so that a change is detected before any later row is finalized.
const MAX_AGE: Duration = Duration::from_secs(3);

/// The latest lineage of one slider, which expires after `MAX_AGE`.
#[derive(Default)]
pub struct LineageCache(Mutex<Option<(Instant, Lineage)>>);

impl LineageCache {
    /// Fails if no `lookback` can cover the slider. See `Dialect::trace_slider` for `sql` and `origin`.
    pub async fn get_lineage(
        &self,
        database: &Database,
        sql: &str,
        origin: Option<&ColumnOrigin>,
        value_type: SliderValueType,
    ) -> Result<Lineage> {
        let mut cached_lineage = self.0.lock().await;
        if let Some((_, lineage)) = cached_lineage.as_ref().filter(|(traced_at, _)| traced_at.elapsed() < MAX_AGE) {
            return Ok(lineage.clone());
        }
        let lineage = database.trace_slider(sql, origin).await?;
        if let Some(sequence) = lineage.cached_sequence.as_ref().filter(|_| !value_type.is_time()) {
            return Err(Error::new(
                format!(
                    "each session caches a range of the sequence {sequence}, so a low id can appear at any later time"
                ),
                format!("run ALTER SEQUENCE {sequence} CACHE 1, or set `sliderColumn` to a timestamp column"),
            ));
        }
        *cached_lineage = Some((Instant::now(), lineage.clone()));
        Ok(lineage)
    }
}
