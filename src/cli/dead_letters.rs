//! `rowcast dead-letters`: lists, replays or deletes dead letters.

use std::path::Path;

use super::access::StateAccess;
use super::config::{Config, ConfigOutline};
use super::exit_status::{CommandError, CommandResult, ExitStatus};
use super::log::start_stderr_logging;
use super::output::{print_diagnostic, print_line, print_raw_line};
use super::selection::resolve_listener_names;
use super::{router_listeners, signals};
use crate::buffer::build_namespace_pipeline;
use crate::diagnostics::text;
use crate::state::{
    DeadLetterMetadata, StoredDeadLetter, delete_all_dead_letters, is_listener_namespace, read_dead_letter_page,
};

const NO_DEAD_LETTERS_MESSAGE: &str = "there are no dead letters";

#[derive(clap::Subcommand)]
pub enum Command {
    /// Print each dead letter with its source location, its error and the API's response
    List {
        listener: Option<String>,
        /// Print one JSON object per line, including the row's values
        #[arg(long)]
        json: bool,
    },
    /// Resend dead letters with the current mapping and target
    Replay { listener: Option<String> },
    /// Delete dead letters permanently
    Drop { listener: Option<String> },
}

/// Only `replay` loads the full configuration; the other subcommands need no secrets.
pub async fn run_command(config_file: &Path, command: Command) -> CommandResult {
    match command {
        Command::List { listener, json } => {
            list_dead_letters(&router_listeners::load_outline(config_file).await?, listener.as_deref(), json).await
        }
        Command::Replay { listener } => {
            replay_dead_letters(&router_listeners::load_config(config_file).await?, listener.as_deref()).await
        }
        Command::Drop { listener } => {
            drop_dead_letters(&router_listeners::load_outline(config_file).await?, listener.as_deref()).await
        }
    }
}

/// Opens the store and returns the selected listeners that have dead letters, or `None` if there are none.
async fn find_listeners_with_dead_letters(
    outline: &ConfigOutline,
    name: Option<&str>,
) -> Result<Option<(StateAccess, Vec<String>)>, CommandError> {
    let access = StateAccess::open_existing_store(&outline.store).await?;
    let names = resolve_listener_names(outline, access.as_ref(), name).await?;
    let Some(access) = access else { return Ok(None) };
    let mut matching_names = Vec::new();
    for name in names {
        if DeadLetterMetadata::load_metadata(&access.store.get_listener_state(&name)).await?.usage.row_count > 0 {
            matching_names.push(name);
        }
    }
    Ok((!matching_names.is_empty()).then_some((access, matching_names)))
}

async fn list_dead_letters(outline: &ConfigOutline, name: Option<&str>, is_json: bool) -> CommandResult {
    let Some((access, names)) = find_listeners_with_dead_letters(outline, name).await? else {
        if !is_json {
            print_line(NO_DEAD_LETTERS_MESSAGE);
        }
        return Ok(ExitStatus::Success);
    };
    for name in names {
        let (state, mut next_id) = (access.store.get_listener_state(&name), 0);
        while let page @ [.., last_entry] = &read_dead_letter_page(&state, next_id, 256).await?[..] {
            next_id = last_entry.number + 1;
            for StoredDeadLetter { number, dead_letter, .. } in page {
                if !is_json {
                    let time = dead_letter.creation_time.with_timezone(&chrono::Local).format("%Y-%m-%d %H:%M:%S");
                    print_line(format_args!(
                        "{time} {name}: {}: {}",
                        dead_letter.location,
                        dead_letter.format_reason()
                    ));
                } else if !print_raw_line(dead_letter.to_json(&name, *number).to_string().as_bytes()) {
                    return Ok(ExitStatus::Success);
                }
            }
        }
    }
    Ok(ExitStatus::Success)
}

async fn replay_dead_letters(config: &Config, name: Option<&str>) -> CommandResult {
    let Some((mut access, names)) = find_listeners_with_dead_letters(&config.to_outline(), name).await? else {
        print_line(NO_DEAD_LETTERS_MESSAGE);
        return Ok(ExitStatus::Success);
    };
    let stop = signals::create_stop_token()?;
    start_stderr_logging();
    let mut exit_status = ExitStatus::Success;
    for name in names {
        let Some(settings) =
            config.agent.listeners.iter().find(|listener| is_listener_namespace(&name, listener.get_name()))
        else {
            print_line(format_args!("{name}: not in the configuration, so its dead letters are not replayed"));
            exit_status = exit_status.select_most_severe(ExitStatus::PartialSuccess);
            continue;
        };
        let report = access.run_replay(&build_namespace_pipeline(settings, &name), config, &stop).await?;
        print_line(format_args!("{name}: {}", report.format_summary()));
        if let Some(error) = report.error {
            print_diagnostic(format_args!("error: {name}: {error}"));
            exit_status = exit_status.select_most_severe(ExitStatus::Failure);
        } else if report.summary.dead_lettered_count > 0 {
            exit_status = exit_status.select_most_severe(ExitStatus::PartialSuccess);
        }
    }
    Ok(exit_status)
}

async fn drop_dead_letters(outline: &ConfigOutline, name: Option<&str>) -> CommandResult {
    let Some((mut access, names)) = find_listeners_with_dead_letters(outline, name).await? else {
        print_line(NO_DEAD_LETTERS_MESSAGE);
        return Ok(ExitStatus::Success);
    };
    for name in names {
        access.lock_listener(&name).await?;
        let dropped_count = delete_all_dead_letters(&access.store.get_listener_state(&name)).await?;
        print_line(format_args!("{name}: dropped {}", text::format_count(dropped_count, "row")));
    }
    Ok(ExitStatus::Success)
}
