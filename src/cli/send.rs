//! `rowcast send`: delivers one file through a listener, without moving the file.

use std::path::{Path, PathBuf};
use std::time::Instant;

use super::access::StateAccess;
use super::exit_status::{CommandError, CommandResult, ExitStatus};
use super::log::start_progress_bar_logging;
use super::output::{print_diagnostic, print_line};
use super::selection::select_single_listener;
use super::{progress, router_listeners, run, signals};
use crate::pipeline::RunMode;

#[derive(clap::Args)]
pub struct Args {
    /// The listener whose mapping and target are used
    listener: String,
    file: PathBuf,
}

/// Locks the listener while it sends. An interrupted run resumes from its stored position.
pub async fn run_command(config_file: &Path, args: Args) -> CommandResult {
    let config = router_listeners::load_config(config_file).await?;
    let settings = select_single_listener(&config, Some(&args.listener))?;
    let source = settings.source.create_file_source(&args.file).map_err(CommandError::Usage)?;
    let stop = signals::create_stop_token()?;
    let bar = progress::create_bar(&args.file);
    start_progress_bar_logging(bar.clone());
    let mut access = StateAccess::open_store(&config.agent.store).await?;
    let listener = access.acquire_listener(&settings, &config).await?;
    let start_time = Instant::now();
    let exit_status = tokio::select! {
        exit_status = run::run_to_completion(&listener, RunMode::Once(source), &stop) => exit_status,
        () = progress::track_progress(&bar, &listener.monitor) => unreachable!("`track_progress` never returns"),
    };
    bar.finish_and_clear();
    print_line(listener.monitor.lock_status().counts.format_summary(start_time.elapsed()));
    if exit_status == ExitStatus::Failure {
        print_diagnostic("The file is not finished; run the same command to resume.");
    }
    Ok(exit_status)
}
