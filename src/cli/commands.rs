//! Parses the command line and dispatches to one command.

use std::path::PathBuf;
use std::process::ExitCode;

use clap::{CommandFactory, Parser, Subcommand};

use super::exit_status::{CommandResult, EXIT_STATUS_HELP, report_error};
use super::manual::{self, CompletionArgs};
use super::output::print_diagnostic;
use super::{check, dead_letters, demo, init, offsets, preview, receive, run, send, state, status};
use crate::buffer::wait_for_client_shutdown;
use crate::config::{get_default_file, get_shadowed_file_warning};
use crate::diagnostics::Error;
use crate::runtime::{descriptors, threads};
use crate::stores::leave_cluster;

/// Watches SQL tables and directories of files, and sends each new row to an HTTP API at least once.
#[derive(Parser)]
#[command(name = "rowcast", version)]
#[command(after_help = format!("Exit status: {EXIT_STATUS_HELP}"))]
struct Cli {
    /// The configuration file [default: conf/application.conf, else /etc/rowcast/application.conf]
    #[arg(short, long, global = true, env = "ROWCAST_CONFIG", value_name = "FILE")]
    config: Option<PathBuf>,
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Run every listener in the foreground, until SIGTERM or SIGINT; SIGHUP reloads the configuration
    Run(run::Args),
    /// List every error in the configuration, then test each source and target without sending
    Check(check::Args),
    /// Print the request bodies for real rows, without sending them or changing any file or state
    Preview(preview::Args),
    /// Send one file through a listener's mapping, without moving the file
    Send(send::Args),
    /// Show each listener's state, position, backlog, rate and last error
    Status(status::Args),
    /// Read or change a listener's position
    #[command(subcommand)]
    Offsets(offsets::Command),
    /// List, replay or drop dead letters
    #[command(subcommand)]
    DeadLetters(dead_letters::Command),
    /// Move the state between stateDir and PostgreSQL
    #[command(subcommand)]
    State(state::Command),
    /// Write a commented, working configuration from a sample file or a table
    Init(Box<init::Args>),
    /// Run a local events API that prints the events it receives, to test a configuration
    Receive(receive::Args),
    /// Print a shell's completion script
    Completions(CompletionArgs),
    /// Print the man page
    Man,
    #[command(hide = true)]
    DemoOrders(demo::Args),
}

/// Parses the process arguments, runs the command on a new async runtime, and prints any error.
pub fn main() -> ExitCode {
    let Cli { config, command } = Cli::parse();
    if config.is_none()
        && command.should_read_configuration()
        && let Some(warning) = get_shadowed_file_warning()
    {
        print_diagnostic(format_args!("warning: {warning}"));
    }
    descriptors::raise_soft_limit();
    let config_file = config.unwrap_or_else(get_default_file);
    let exit_status = match threads::build_runtime() {
        Ok(runtime) => {
            let result = runtime.block_on(command.run_command(config_file));
            runtime.block_on(async { tokio::join!(leave_cluster(), wait_for_client_shutdown()) });
            runtime.shutdown_timeout(std::time::Duration::from_millis(500));
            result.unwrap_or_else(report_error)
        }
        Err(error) => {
            report_error(Error::new(format!("cannot start: {error}"), "raise the limit on open files").into())
        }
    };
    ExitCode::from(exit_status as u8)
}

impl Command {
    fn should_read_configuration(&self) -> bool {
        !matches!(self, Self::Receive(_) | Self::Completions(_) | Self::Man | Self::DemoOrders(_))
    }

    async fn run_command(self, config_file: PathBuf) -> CommandResult {
        match self {
            Self::Run(args) => run::run_command(&config_file, args).await,
            Self::Check(args) => check::run_command(&config_file, args).await,
            Self::Preview(args) => preview::run_command(&config_file, args).await,
            Self::Send(args) => send::run_command(&config_file, args).await,
            Self::Status(args) => status::run_command(&config_file, args).await,
            Self::State(command) => state::run_command(&config_file, command).await,
            Self::Offsets(command) => offsets::run_command(&config_file, command).await,
            Self::DeadLetters(command) => dead_letters::run_command(&config_file, command).await,
            Self::Init(args) => init::run_command(&config_file, *args).await,
            Self::Receive(args) => receive::run_command(args).await,
            Self::Completions(args) => manual::print_completions(args, Cli::command()),
            Self::Man => manual::print_man_page(Cli::command()),
            Self::DemoOrders(args) => demo::run_command(args).await,
        }
    }
}
