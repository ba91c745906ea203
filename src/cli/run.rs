//! `rowcast run`: runs the agent until a signal stops it, or for one poll of each listener with `--once`.

use std::path::Path;
use std::sync::Arc;

use futures_util::future::join_all;
use tokio::signal::unix::{Signal, SignalKind};
use tokio_util::sync::CancellationToken;

use super::config::Config;
use super::exit_status::{CommandResult, ExitStatus};
use super::log::{StderrMode, start_file_logging};
use super::output::print_line;
use super::{access, reload, signals, state_guard, systemd};
use crate::admin::{ControlServer, HttpServer};
use crate::agent::{Supervisor, serve_replay_requests};
use crate::diagnostics::{Component, text};
use crate::pipeline::{Listener, RunMode};
use crate::router::{self, ConfigurationService};

#[derive(clap::Args)]
pub struct Args {
    /// Deliver the currently available rows, and exit
    #[arg(long)]
    once: bool,
    /// For start.sh: log to the file only, and print its path after startup
    #[arg(long, hide = true)]
    detached: bool,
}

/// Fails if another agent is using `stateDir`, or if the state is lost while the agent runs.
pub async fn run_command(config_file: &Path, args: Args) -> CommandResult {
    // Registered before any slow operation, because an unhandled SIGHUP terminates the process.
    let reload_signal = if args.once { None } else { Some(signals::register_signal(SignalKind::hangup())?) };
    let config = Config::from_file(config_file)?;
    let stop = signals::create_stop_token()?;
    let _log = start_file_logging(
        &config.log,
        if args.detached { StderrMode::Off } else { StderrMode::detect_foreground_mode() },
    )?;
    let store =
        access::open_exclusive_store(&config.agent.store).await.inspect_err(|error| tracing::error!("{error}"))?;
    let supervisor = Supervisor::new(store, !args.once);
    if let Some(cluster) = supervisor.store.cluster.clone().filter(|_| !args.once) {
        tokio::spawn(serve_replay_requests(Arc::downgrade(&supervisor), cluster));
    }
    let _control = ControlServer::start_server(supervisor.clone(), true)?;
    let configuration_service =
        ConfigurationService::new(supervisor.clone(), config.agent.clone(), config.router.clone());
    let router_routes = axum::Router::new().nest("/cxs", router::build_routes(&configuration_service));
    let admin_settings = config.admin.as_ref().filter(|_| !args.once);
    let mut admin = HttpServer::bind_if_configured(admin_settings, &supervisor, router_routes, &stop).await?;
    if let Some(page_address) = supervisor.page_address.get().filter(|_| config.router.is_some()) {
        tracing::info!("the Unomi router API is at {}cxs", page_address.url);
    }
    let listener_count = text::format_count(config.agent.listeners.len() as u64, "listener");
    tracing::info!(
        "rowcast {} started, with {listener_count} from {}",
        env!("CARGO_PKG_VERSION"),
        config_file.display()
    );
    configuration_service.start_listeners(args.once).await.inspect_err(|error| tracing::error!("{error}"))?;
    admin.start_serving();
    tokio::spawn(systemd::run_status_loop(Arc::downgrade(&supervisor)));
    systemd::notify_ready();
    if args.detached {
        print_line(config.log.get_current_file().display());
    }
    let run_listeners =
        async {
            match reload_signal {
                Some(reload_signal) => run_until_stopped(&configuration_service, &config, reload_signal, &stop).await,
                None => run_once(&supervisor, &stop).await.select_most_severe(
                    if configuration_service.has_listener_errors() { ExitStatus::Failure } else { ExitStatus::Success },
                ),
            }
        };
    let exit_status = state_guard::run_with_state_guard(&supervisor.store, &stop, run_listeners).await?;
    admin.shut_down_server().await;
    tracing::info!("stopped");
    Ok(exit_status)
}

async fn run_until_stopped(
    configuration_service: &ConfigurationService,
    config: &Config,
    mut reload_signal: Signal,
    stop: &CancellationToken,
) -> ExitStatus {
    config.get_empty_config_warning().inspect(|warning| tracing::warn!("{warning}"));
    while stop.run_until_cancelled(reload_signal.recv()).await.flatten().is_some() {
        systemd::notify_reloading();
        reload::reload_config(configuration_service, config).await;
        systemd::notify_ready();
    }
    systemd::notify_stopping(config.agent.stop_timeout);
    tracing::info!("stopping, after the requests in flight");
    configuration_service
        .supervisor
        .shut_down_tasks()
        .await
        .inspect_err(|error| tracing::error!("{error}"))
        .map_or(ExitStatus::Failure, |()| ExitStatus::Success)
}

/// Runs the Kafka senders last, so that they deliver the rows that the readers buffered.
async fn run_once(supervisor: &Arc<Supervisor>, stop: &CancellationToken) -> ExitStatus {
    let is_sender = |listener: &Listener| listener.config.buffer_role.is_sender();
    let (senders, readers) = supervisor.get_listeners().into_iter().partition(is_sender);
    run_concurrently(supervisor, readers, stop)
        .await
        .select_most_severe(run_concurrently(supervisor, senders, stop).await)
}

async fn run_concurrently(
    supervisor: &Arc<Supervisor>,
    listeners: Vec<Listener>,
    stop: &CancellationToken,
) -> ExitStatus {
    let tasks = listeners.into_iter().map(|listener| {
        let (supervisor, stop) = (supervisor.clone(), stop.clone());
        tokio::spawn(async move {
            let lock = stop.run_until_cancelled(supervisor.lock_listener(listener.config.get_name())).await;
            if let Some(Err(error)) = &lock {
                listener.monitor.report_error(Component::Store, error.clone());
            }
            let Some(Ok(_lock)) = lock else { return ExitStatus::Failure };
            run_to_completion(&listener, RunMode::Once(listener.config.source.clone()), &stop).await
        })
    });
    join_all(tasks)
        .await
        .into_iter()
        .map(|exit_status| exit_status.unwrap_or(ExitStatus::Failure))
        .fold(ExitStatus::Success, ExitStatus::select_most_severe)
}

/// Runs `listener` in `mode` until it ends, and derives the exit status from its counts. Errors are logged.
pub async fn run_to_completion(listener: &Listener, mode: RunMode, stop: &CancellationToken) -> ExitStatus {
    if let Err(error) = listener.run_pipeline(mode, stop).await {
        listener.monitor.report_error(Component::Source, error);
        return ExitStatus::Failure;
    }
    let status = listener.monitor.lock_status();
    match status.counts.dead_letter_count + status.rejected_file_count {
        _ if stop.is_cancelled() => ExitStatus::Failure,
        0 => ExitStatus::Success,
        _ => ExitStatus::PartialSuccess,
    }
}
