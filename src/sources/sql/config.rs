//! Implements `SourceConfig` for a SQL query.

use std::sync::Arc;

use async_trait::async_trait;
use tokio::sync::Mutex;

use super::database::report_lock_waits;
use super::full_query::{self, FullQuerySource};
use super::settings::{Mode, Settings};
use super::slider_source::SliderSource;
use super::{inspect, offset, worker};
use crate::config::Section;
use crate::contracts::{
    Checkpoint, Context, PositionChange, Source, SourceConfig, SourceSender, SourceType, TransformChain,
};
use crate::diagnostics::{Monitor, Report, Result};

struct SqlSourceConfig(Arc<Settings>);

/// Polls a SQL query.
pub const SOURCE_TYPE: SourceType =
    SourceType { description: "a query", keys: &["connection", "query"], parse: |listener, _| parse_config(listener) };

/// Returns `None` if a setting is invalid, after reporting the error to `listener`.
fn parse_config(listener: &Section) -> Option<Arc<dyn SourceConfig>> {
    Some(Arc::new(SqlSourceConfig(Arc::new(Settings::parse(listener)?))))
}

#[async_trait]
impl SourceConfig for SqlSourceConfig {
    fn get_description(&self) -> String {
        let description = format!("{} in {}", self.0.get_table_label(), self.0.database.dialect.get_database_address());
        match &self.0.mode {
            Mode::Column(column) => format!("{description} by {}", column.name),
            Mode::LastSchedule | Mode::Snapshot => description,
        }
    }

    fn get_identity(&self) -> String {
        match &self.0.mode {
            Mode::Column(_) => self.get_description(),
            Mode::LastSchedule => format!("{} since the last run", self.get_description()),
            Mode::Snapshot => format!("all {}", self.get_description()),
        }
    }

    async fn open_source(&self, context: Context) -> Result<Box<dyn Source>> {
        let (settings, monitor) = (self.0.clone(), context.monitor.clone());
        let source = worker::run_task(report_lock_waits(monitor.clone(), async move {
            Result::<Box<dyn Source>>::Ok(match settings.mode {
                Mode::Column(_) => Box::new(SliderSource::open_source(settings, context).await?),
                Mode::LastSchedule | Mode::Snapshot => Box::new(FullQuerySource::open_source(settings, context).await?),
            })
        }));
        Ok(Box::new(WorkerSource { source: Arc::new(Mutex::new(source.await?)), monitor }))
    }

    async fn check_source(&self, chain: &Arc<TransformChain>, report: &mut Report) -> Result<()> {
        let (settings, chain) = (self.0.clone(), chain.clone());
        let (worker_report, result) = worker::run_task(async move {
            let mut report = Report::default();
            let result = inspect::check_source(settings, &chain, &mut report).await;
            (report, result)
        })
        .await;
        report.findings.extend(worker_report.findings);
        result
    }

    async fn preview_rows(&self, chain: &Arc<TransformChain>, output: &SourceSender) -> Result<()> {
        let (settings, chain) = (self.0.clone(), chain.clone());
        worker::run_producer(
            output,
            move |output| async move { inspect::preview_rows(settings, &chain, &output).await },
        )
        .await
    }

    async fn prepare_position_change(
        &self,
        context: Context,
        destination: PositionChange,
    ) -> Result<(Checkpoint, String)> {
        let settings = self.0.clone();
        worker::run_task(async move {
            match settings.mode {
                Mode::Column(_) => offset::reposition_source(settings, &context, destination).await,
                Mode::LastSchedule | Mode::Snapshot => {
                    full_query::reposition_source(&settings, &context, destination).await
                }
            }
        })
        .await
    }
}

/// A source whose polls run on the worker's thread.
struct WorkerSource {
    source: Arc<Mutex<Box<dyn Source>>>,
    monitor: Arc<Monitor>,
}

#[async_trait]
impl Source for WorkerSource {
    async fn poll_rows(&mut self, output: &SourceSender) -> Result<()> {
        let mut source = self.source.clone().lock_owned().await;
        let monitor = self.monitor.clone();
        worker::run_producer(output, move |output| {
            report_lock_waits(monitor, async move { source.poll_rows(&output).await })
        })
        .await
    }
}
