//! `rowcast preview`: prints request bodies to standard output, and all other messages to standard error.

use std::path::{Path, PathBuf};

use indicatif::ProgressBar;
use tokio::sync::mpsc;

use super::exit_status::{CommandError, CommandResult, ExitStatus};
use super::output::{print_diagnostic, print_raw_line};
use super::selection::{select_listeners, select_single_listener};
use super::{progress, router_listeners};
use crate::contracts::{EncoderCache, Item, SourceConfig, SourceSender};
use crate::diagnostics::{Result, text};
use crate::pipeline::{ListenerConfig, Stages};
use crate::row::ExclusionReason;

#[derive(clap::Args)]
pub struct Args {
    /// The listener [default: all]
    listener: Option<String>,
    /// Read this file instead of the listener's source
    #[arg(long, value_name = "PATH")]
    file: Option<PathBuf>,
    /// The maximum number of rows to show per listener
    #[arg(short, default_value_t = 10)]
    n: usize,
}

impl Args {
    /// Returns the arguments that preview one row of `listener`, from `file` if it is set.
    pub fn for_first_row(listener: &str, file: Option<PathBuf>) -> Self {
        Self { listener: Some(listener.to_owned()), file, n: 1 }
    }
}

/// Returns `ExitStatus::PartialSuccess` if a previewed row would be dead-lettered.
pub async fn run_command(config_file: &Path, args: Args) -> CommandResult {
    let config = router_listeners::load_config(config_file).await?;
    config.get_empty_config_warning().inspect(|error| print_diagnostic(format_args!("warning: {error}")));
    let name = args.listener.as_deref();
    let listeners = if args.file.is_some() {
        vec![select_single_listener(&config, name)?]
    } else {
        select_listeners(&config, name)?
    };
    let mut exit_status = ExitStatus::Success;
    for listener in &listeners {
        if listeners.len() > 1 {
            print_diagnostic(format_args!("{}:", listener.get_name()));
        }
        let source = match &args.file {
            Some(path) => listener.source.create_file_source(path).map_err(CommandError::Usage)?,
            None => listener.source.clone(),
        };
        let spinner = args.file.as_deref().map_or_else(ProgressBar::hidden, progress::create_spinner);
        exit_status = exit_status.select_most_severe(
            preview_listener(listener, source.as_ref(), args.n, spinner).await.unwrap_or_else(|error| {
                print_diagnostic(format_args!("error: {}", error.with_location(listener.get_name())));
                ExitStatus::Failure
            }),
        );
    }
    Ok(exit_status)
}

async fn preview_listener(
    listener: &ListenerConfig,
    source: &dyn SourceConfig,
    row_limit: usize,
    spinner: ProgressBar,
) -> Result<ExitStatus> {
    let (output, items) = SourceSender::create_channel();
    let (stages, items) = Stages::spawn_tasks(&listener.chain, items, None);
    let read_future = async move { source.preview_rows(&listener.chain, &output).await };
    let mut print_future = std::pin::pin!(print_rows(listener, items, row_limit, spinner));
    let (summary, read_result) = tokio::select! {
        biased;
        summary = &mut print_future => (summary?, Ok(())),
        read_result = read_future => (print_future.await?, read_result),
    };
    if summary.row_count < row_limit {
        stages.stop_tasks().await.and(read_result)?;
    }
    if summary.filtered_count > 0 {
        print_diagnostic(format_args!("{} would be filtered out", text::format_count(summary.filtered_count, "row")));
    } else if summary.row_count == 0 && row_limit > 0 {
        print_diagnostic(format_args!(
            "{}: there are no rows to show from {}",
            listener.get_name(),
            source.get_description()
        ));
    }
    Ok(if summary.has_dead_letters { ExitStatus::PartialSuccess } else { ExitStatus::Success })
}

#[derive(Default)]
struct PreviewSummary {
    row_count: usize,
    filtered_count: u64,
    has_dead_letters: bool,
}

async fn print_rows(
    listener: &ListenerConfig,
    mut items: mpsc::Receiver<Item>,
    row_limit: usize,
    spinner: ProgressBar,
) -> Result<PreviewSummary> {
    let mut summary = PreviewSummary::default();
    let mut encoder_cache = EncoderCache::default();
    let mut buffer = Vec::new();
    while summary.row_count < row_limit
        && let Some(item) = items.recv().await
    {
        let Item::Rows(batch) = item else { continue };
        let mut lines = Vec::new();
        for row in batch.iter_rows() {
            if summary.row_count == row_limit {
                break;
            }
            if row.get_exclusion_reason() == Some(&ExclusionReason::Filtered) {
                summary.filtered_count += 1;
                continue;
            }
            spinner.finish_and_clear();
            summary.row_count += 1;
            buffer.clear();
            let encode_result = match row.get_exclusion_reason() {
                Some(ExclusionReason::Malformed { reason, .. } | ExclusionReason::Failed { reason }) => {
                    Err(reason.clone())
                }
                _ => encoder_cache.get_encoder(listener.chain.mapper.as_ref(), &batch)?.encode_row(row, &mut buffer),
            };
            match encode_result {
                Ok(mapped_row) => {
                    let (route, body) = buffer.split_at(mapped_row.route_length);
                    lines.push(listener.target.format_preview(route, body));
                }
                Err(reason) => {
                    summary.has_dead_letters = true;
                    print_diagnostic(format_args!("{} would be dead-lettered: {reason}", row.format_location()));
                }
            }
        }
        if !lines.is_empty() && !print_raw_line(&lines.join(&b'\n')) {
            summary.row_count = row_limit;
        }
    }
    Ok(summary)
}
