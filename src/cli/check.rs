//! `rowcast check`: validates the configuration, then tests each source, step and target without sending rows.

use std::path::Path;

use futures_util::StreamExt;

use super::config::Config;
use super::exit_status::{CommandResult, ExitStatus};
use super::output::{print_diagnostic, print_line};
use super::{router_listeners, service_user};
use crate::diagnostics::{Finding, Report, text};
use crate::pipeline::ListenerConfig;

/// Limits concurrency, so that the checks do not exhaust a database's connections.
const MAX_CONCURRENT_CHECKS: usize = 8;

/// Command-line arguments of `rowcast check`.
#[derive(clap::Args)]
pub struct Args {
    /// Validate the configuration only, without connecting to anything
    #[arg(long)]
    offline: bool,
}

/// Prints every finding. Returns `ExitStatus::Failure` if any check failed.
pub async fn run_command(config_file: &Path, args: Args) -> CommandResult {
    let config = Config::from_file(config_file)?;
    print_line(format_args!(
        "{} is valid, with {}",
        config_file.display(),
        text::format_count(config.agent.listeners.len() as u64, "listener")
    ));
    config.get_empty_config_warning().inspect(|error| print_diagnostic(format_args!("warning: {error}")));
    if let Some(user) = service_user::assume_identity(&config)? {
        print_line(format_args!("checking as the service's user, {user}"));
    }
    let (config, mut router_errors) =
        if args.offline { (config, Vec::new()) } else { router_listeners::merge_into_config(config).await };
    if let Some(router) = config.router.as_ref().filter(|_| !args.offline) {
        router_errors
            .extend(router.check_connection().await.map(|text| print_line(format_args!("router: {text}"))).err());
    }
    router_errors.iter().for_each(|error| print_line(format_args!("router: FAILED: {error}")));
    let mut failure_count = router_errors.len() as u64;
    let build_report =
        async |listener| (listener, if args.offline { Report::default() } else { check_listener(listener).await });
    let mut reports = futures_util::stream::iter(config.agent.listeners.iter().map(AsRef::as_ref))
        .map(build_report)
        .buffered(MAX_CONCURRENT_CHECKS);
    match if args.offline { Ok(None) } else { config.agent.store.check_store().await } {
        Ok(None) => {}
        Ok(Some(text)) => print_line(format_args!("state: {text}")),
        Err(error) => {
            failure_count += 1;
            print_line(format_args!("state: FAILED: {error}"));
        }
    }
    while let Some((listener, report)) = reports.next().await {
        let (source, target) = (listener.source.get_description(), listener.target.get_description());
        print_line(format_args!(
            "{}: {source}, {}, to {target}",
            listener.get_name(),
            listener.schedule.get_description()
        ));
        for (index, step) in listener.chain.steps.iter().enumerate() {
            print_line(format_args!("  {:<8} {}", format!("step {}", index + 1), step.get_description()));
        }
        for finding in report.findings {
            let (label, message, fix) = match finding {
                Finding::Success(text) => ("ok", text, String::new()),
                Finding::Note(text) => ("note", text, String::new()),
                Finding::Warning(error) => ("warning", error.message, error.fix),
                Finding::Failure(error) => {
                    failure_count += 1;
                    ("FAILED", error.message, error.fix)
                }
            };
            print_line(format_args!("  {label:<8} {message}"));
            if !fix.is_empty() {
                print_line(format_args!("  {:<8} Fix: {fix}", ""));
            }
        }
    }
    if args.offline {
        print_line("No source or target was checked; `rowcast check` does that.");
    } else if failure_count > 0 {
        print_line(format_args!("{} found", text::format_count(failure_count, "error")));
    }
    Ok(if failure_count > 0 { ExitStatus::Failure } else { ExitStatus::Success })
}

async fn check_listener(listener: &ListenerConfig) -> Report {
    let mut report = Report::default();
    if !listener.buffer_role.is_send_only()
        && let Err(error) = listener.source.check_source(&listener.chain, &mut report).await
    {
        report.add_failure(error);
    }
    for step in &listener.chain.steps {
        if let Err(error) = step.action.check_dependencies(&mut report).await {
            report.add_failure(error);
        }
    }
    if let Err(error) = listener.target.check_target(&mut report).await {
        report.add_failure(error);
    }
    report
}
