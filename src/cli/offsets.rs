//! `rowcast offsets`: prints, sets, resets or transfers a listener's position.

use std::path::Path;

use super::access::StateAccess;
use super::config::{Config, ConfigOutline};
use super::exit_status::{CommandError, CommandResult, ExitStatus};
use super::output::print_line;
use super::router_listeners;
use super::selection::{resolve_listener_names, select_single_listener};
use crate::agent::delete_listener_state;
use crate::contracts::PositionChange;
use crate::diagnostics::Error;
use crate::pipeline::offsets;
use crate::state::{Summary, is_listener_namespace};

#[derive(clap::Subcommand)]
pub enum Command {
    /// Print each listener's position
    Show { listener: Option<String> },
    /// Continue after this slider value, and print how many rows will be resent or skipped
    Set {
        listener: String,
        #[arg(allow_negative_numbers = true)]
        value: String,
    },
    /// Reset to the listener's initial position, or delete the position of a listener that is no longer configured
    Reset { listener: Option<String> },
    /// Transfer the position and dead letters of a renamed listener to its new name
    Move { old: String, new: String },
}

/// Subcommands that change a position lock the listener first, so they are safe while an agent runs.
pub async fn run_command(config_file: &Path, command: Command) -> CommandResult {
    match command {
        Command::Show { listener } => {
            print_positions(&router_listeners::load_outline(config_file).await?, listener.as_deref()).await
        }
        Command::Set { listener, value } => {
            set_position(
                &router_listeners::load_config(config_file).await?,
                Some(&listener),
                PositionChange::Explicit(value),
            )
            .await
        }
        Command::Reset { listener } => reset_position(config_file, listener.as_deref()).await,
        Command::Move { old, new } => {
            rename_listener(&router_listeners::load_outline(config_file).await?, &old, &new).await
        }
    }
}

async fn print_positions(outline: &ConfigOutline, name: Option<&str>) -> CommandResult {
    let access = StateAccess::open_existing_store(&outline.store).await?;
    for name in resolve_listener_names(outline, access.as_ref(), name).await? {
        let position = match &access {
            Some(access) => Summary::load_summary(&access.store.get_listener_state(&name)).await?.position,
            None => None,
        };
        let is_configured = outline.listeners.iter().any(|listener| is_listener_namespace(&name, &listener.name));
        let suffix = if is_configured { "" } else { " (not in the configuration)" };
        print_line(format_args!("{name}{suffix}: {}", position.as_deref().unwrap_or("no position yet")));
    }
    Ok(ExitStatus::Success)
}

async fn set_position(config: &Config, name: Option<&str>, new_position: PositionChange) -> CommandResult {
    let settings = select_single_listener(config, name)?;
    let mut access = StateAccess::open_store(&config.agent.store).await?;
    let listener = access.acquire_listener(&settings, config).await?;
    print_line(format_args!("{}: {}", settings.get_name(), offsets::set_position(&listener, new_position).await?));
    Ok(ExitStatus::Success)
}

async fn reset_position(config_file: &Path, name: Option<&str>) -> CommandResult {
    let outline = router_listeners::load_outline(config_file).await?;
    let Some(removed_name) = name.filter(|name| !outline.has_listener(name)) else {
        return set_position(&router_listeners::load_config(config_file).await?, name, PositionChange::Initial).await;
    };
    let access = lock_removed_listener(&outline, removed_name).await?;
    delete_listener_state(&access.store, removed_name).await?;
    print_line(format_args!("{removed_name}: its position was deleted"));
    Ok(ExitStatus::Success)
}

async fn rename_listener(outline: &ConfigOutline, old_name: &str, new_name: &str) -> CommandResult {
    resolve_listener_names(outline, None, Some(new_name)).await?;
    if outline.has_listener(old_name) {
        let message = format!("\"{old_name}\" is still in the configuration, and would restart without a position");
        return Err(CommandError::Usage(Error::new(
            message,
            "rename it there first; the order is `offsets move OLD NEW`",
        )));
    }
    let mut access = lock_removed_listener(outline, old_name).await?;
    access.lock_listener(new_name).await?;
    offsets::rename_listener(&access.store, old_name, new_name).await?;
    print_line(format_args!(
        "{new_name} now has the position and dead letters of {old_name}; no row is resent or skipped"
    ));
    Ok(ExitStatus::Success)
}

/// Locks the state of a listener that is no longer configured. Fails if an agent still runs that listener.
async fn lock_removed_listener(outline: &ConfigOutline, removed_name: &str) -> Result<StateAccess, CommandError> {
    let mut access = StateAccess::open_store(&outline.store).await?;
    resolve_listener_names(outline, Some(&access), Some(removed_name)).await?;
    if access
        .fetch_agent_overview()
        .await?
        .is_some_and(|agent| agent.listeners.iter().any(|listener| listener.name == removed_name))
    {
        let message = format!("the agent is still running \"{removed_name}\", from before the configuration changed");
        return Err(Error::new(message, "reload or restart it first").into());
    }
    access.lock_listener(removed_name).await?;
    Ok(access)
}
