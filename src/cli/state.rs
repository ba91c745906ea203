//! `rowcast state`: moves the state between `stateDir` and PostgreSQL.

use std::path::Path;

use super::config::{Config, ConfigOutline};
use super::exit_status::{CommandError, CommandResult, ExitStatus};
use super::output::print_line;
use crate::diagnostics::{Error, text};
use crate::router::{self, Keyring};
use crate::state::StateStore;
use crate::stores::transfer::{self, TransferSummary};

#[derive(clap::Subcommand)]
pub enum Command {
    /// Move all the state between stateDir and the database that the `state` block names, with every agent stopped
    Move { to: Destination },
}

#[derive(Clone, Copy, clap::ValueEnum)]
pub enum Destination {
    Postgres,
    Local,
}

/// Requires the `state` block for both directions.
pub async fn run_command(config_file: &Path, Command::Move { to }: Command) -> CommandResult {
    let store = ConfigOutline::from_file(config_file)?.store;
    let Some(shared_settings) = store.shared_store.transpose()? else {
        let fix = "add `state { url = \"postgres://db/rowcast\" }`; a move needs it in either direction";
        return Err(CommandError::Usage(Error::new("the configuration names no database for the state", fix)));
    };
    // The retired local state remains in `stateDir`, so it must contain no plaintext password.
    let encrypt_passwords =
        async |local_store: &dyn StateStore| match Config::from_file(config_file).ok().and_then(|config| config.router)
        {
            Some(settings) => {
                router::encrypt_passwords(local_store, &mut Keyring::from_secrets(&settings.encryption_secrets)).await
            }
            None => Ok(()),
        };
    let (TransferSummary { listener_count, entry_count }, destination_name, next_step) = match to {
        Destination::Postgres => (
            transfer::move_to_postgres(&shared_settings, &store.directory, encrypt_passwords).await?,
            shared_settings.database_address,
            "Start the agents.",
        ),
        Destination::Local => (
            transfer::move_to_local(&shared_settings, &store.directory).await?,
            store.directory.display().to_string(),
            "Remove the `state` block, and start this agent only.",
        ),
    };
    print_line(format_args!(
        "moved {} of {} to {destination_name}",
        text::format_count(entry_count, "key"),
        text::format_count(listener_count, "listener")
    ));
    print_line(next_step);
    Ok(ExitStatus::Success)
}
