//! Implements `SourceConfig` and `Source` for the export of a Unomi segment.

use std::sync::Arc;
use std::time::{Duration, Instant};

use async_trait::async_trait;
use chrono::{SecondsFormat, Utc};

use super::columns::ExportColumns;
use super::scroll::{self, Scroll};
use crate::clients::unomi::{UnomiClient, create_unregistered_error};
use crate::config::Section;
use crate::contracts::{
    Checkpoint, Context, PositionChange, RunEnd, Source, SourceConfig, SourceSender, SourceType, TransformChain,
};
use crate::diagnostics::{Error, Report, Result, text};
use crate::row::RowId;

#[derive(Clone)]
struct SegmentConfig {
    listener_name: String,
    api: UnomiClient,
    id: String,
    columns: ExportColumns,
    period: Option<Duration>,
    initial_delay: Duration,
    is_recurring: bool,
}

/// Exports the profiles of a Unomi segment.
pub const SOURCE_TYPE: SourceType =
    SourceType { description: "a Unomi segment", keys: &["unomi", "segment"], parse: |listener, _| parse(listener) };

/// Returns `None` after reporting a missing or invalid `unomi` or `segment` setting.
fn parse(listener: &Section) -> Option<Arc<dyn SourceConfig>> {
    let example = "unomi { url = \"http://unomi:8181\", user = karaf, password = ${UNOMI_PASSWORD} }";
    let api =
        listener.get("unomi").require_value(example).get_optional_section().map(|block| UnomiClient::parse(&block));
    let id = listener.get("segment").require_value("segment = contacts");
    let id = id.parse("a segment's id", |id| (!matches!(id, "" | "." | "..")).then(|| id.to_owned()));
    let period = listener.get("period");
    let conflicting_key = ["interval", "schedule"].into_iter().find(|key| listener.has_key(key));
    if let Some(conflicting_key) = conflicting_key.filter(|_| period.is_set()) {
        period.report_error(format!("cannot be used with `{conflicting_key}`"), "keep one of them");
    }
    Some(Arc::new(SegmentConfig {
        listener_name: listener.get("name").get_text().unwrap_or_default(),
        columns: ExportColumns::parse(listener),
        is_recurring: period.is_set() || conflicting_key.is_some(),
        period: period.parse_nonzero_duration(),
        initial_delay: listener.get("delay").parse_duration().unwrap_or_default(),
        api: api?,
        id: id?,
    }))
}

impl SegmentConfig {
    /// Sends every profile to `output`, and returns their count. `run_id` makes the row ids unique across runs.
    async fn send_profiles(&self, run_id: u64, chain: &TransformChain, output: &SourceSender) -> Result<u64> {
        chain.validate_schema(self.columns.get_schema())?;
        let (mut scroll, mut row_count) = (Scroll::start_scroll(&self.api, &self.id).await?, 0);
        while let Some(profiles) = scroll.fetch_next_page().await? {
            output
                .send_rows(self.columns.build_batch(
                    &self.get_origin_name(),
                    &profiles,
                    RowId::from(run_id) << 64 | RowId::from(row_count),
                ))
                .await?;
            row_count += profiles.len() as u64;
        }
        Ok(row_count)
    }

    fn get_origin_name(&self) -> String {
        format!("segment {}", self.id)
    }
}

#[async_trait]
impl SourceConfig for SegmentConfig {
    fn get_description(&self) -> String {
        format!("the {} of {}", self.get_origin_name(), self.api.description)
    }

    /// Depends on the listener name, because an export has no position that a rename could lose.
    fn get_identity(&self) -> String {
        format!("unomi export {}", self.listener_name)
    }

    fn get_poll_interval(&self) -> Option<Duration> {
        self.period
    }

    fn is_recurring(&self) -> bool {
        self.is_recurring
    }

    fn is_export(&self) -> bool {
        true
    }

    async fn open_source(&self, context: Context) -> Result<Box<dyn Source>> {
        let start_time = Instant::now() + if context.is_single_run { Duration::ZERO } else { self.initial_delay };
        Ok(Box::new(ExportSource { segment: self.clone(), context, start_time, first_attempt_id: None }))
    }

    async fn check_source(&self, chain: &Arc<TransformChain>, report: &mut Report) -> Result<()> {
        chain.validate_schema(self.columns.get_schema())?;
        let profile_count = scroll::fetch_profile_count(&self.api, &self.id).await?;
        report.add_success(format!("{} has {profile_count}", self.get_description()));
        let property_types = self.api.fetch_property_types().await?;
        for name in self.columns.get_schema().columns.iter().map(|column| &column.name) {
            if !property_types.iter().any(|property| property.metadata.id == *name) {
                report.add_warning(create_unregistered_error(name, &property_types));
            }
        }
        Ok(())
    }

    async fn preview_rows(&self, chain: &Arc<TransformChain>, output: &SourceSender) -> Result<()> {
        self.send_profiles(0, chain, output).await.map(drop)
    }

    async fn prepare_position_change(&self, _: Context, _: PositionChange) -> Result<(Checkpoint, String)> {
        let message = "an export has no position, because each run reads the whole segment";
        Err(Error::new(message, "to export now, use `rowcast run --once`, or restart"))
    }
}

struct ExportSource {
    segment: SegmentConfig,
    context: Context,
    start_time: Instant,
    /// The first attempt of an export that has not succeeded yet. The history records all attempts as one execution.
    first_attempt_id: Option<u64>,
}

#[async_trait]
impl Source for ExportSource {
    async fn poll_rows(&mut self, output: &SourceSender) -> Result<()> {
        tokio::time::sleep_until(self.start_time.into()).await;
        let Context { chain, monitor, state, run_observer, .. } = &self.context;
        let (start_time, now, origin) = (Instant::now(), Utc::now(), self.segment.get_origin_name());
        output.commit_checkpoint(Checkpoint::default().with_run_end(RunEnd::Abandoned)).await?;
        let attempt_id = now.timestamp_micros().unsigned_abs();
        let execution = match run_observer {
            Some(observer) => {
                Some(observer.begin_run(state, *self.first_attempt_id.get_or_insert(attempt_id), &origin, 0).await?)
            }
            None => None,
        };
        let row_count = self.segment.send_profiles(attempt_id, chain, output).await?;
        let position = format!(
            "{} at {}",
            text::format_count(row_count, "profile"),
            now.to_rfc3339_opts(SecondsFormat::Secs, true)
        );
        let mut checkpoint = Checkpoint::default().with_position(position).with_run_end(RunEnd::Snapshot);
        if let Some(execution) = execution {
            execution.end_run(row_count, None, &mut checkpoint.writes);
        }
        let counts = output.commit_checkpoint(checkpoint).await?;
        self.first_attempt_id = None;
        monitor.log_info(format_args!("{origin}: {}", counts.format_summary(start_time.elapsed())));
        Ok(())
    }
}
