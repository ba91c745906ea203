//! `rowcast status`: prints the status of each listener, from the running agent or from the store.

use std::path::Path;

use chrono::{DateTime, Utc};

use super::access::StateAccess;
use super::config::ConfigOutline;
use super::exit_status::{CommandError, CommandResult, ExitStatus};
use super::output::{print_line, print_raw_line};
use super::router_listeners;
use super::selection::resolve_listener_names;
use crate::agent::PageAddress;
use crate::diagnostics::{State, Status, format_elapsed_time, text};
use crate::state::{AgentStatus, is_listener_namespace, load_stored_status};

#[derive(clap::Args)]
#[command(after_help = "Exit status: 0 healthy, 1 the agent is stopped or a listener is failing or overdue, \
                        3 running with dead letters, or with rejected or unreadable files.")]
pub struct Args {
    /// Print one JSON document
    #[arg(long)]
    json: bool,
}

/// The exit status reflects the least healthy listener, and is a failure if no agent runs.
pub async fn run_command(config_file: &Path, args: Args) -> CommandResult {
    let StatusReport { pid, page, agents, listeners } = collect_status(ConfigOutline::from_file(config_file)?).await?;
    let exit_status = listeners
        .iter()
        .map(get_exit_status)
        .fold(if pid.is_some() { ExitStatus::Success } else { ExitStatus::Failure }, ExitStatus::select_most_severe);
    if args.json {
        let document = serde_json::json!({
            "running": pid.is_some(), "pid": pid, "healthy": exit_status != ExitStatus::Failure, "page": page,
            "agents": agents, "listeners": listeners,
        });
        print_raw_line(document.to_string().as_bytes());
    } else {
        match pid {
            None => print_line("rowcast is not running"),
            Some(pid) if agents.is_empty() => print_line(format_args!("rowcast is running (pid {pid})")),
            Some(_) => print_agents(&agents),
        }
        page.iter().for_each(print_line);
        listeners.iter().for_each(print_listener_status);
    }
    Ok(exit_status)
}

struct StatusReport {
    pid: Option<u32>,
    page: Option<PageAddress>,
    agents: Vec<AgentStatus>,
    listeners: Vec<Status>,
}

/// Returns the status from the running agent, or from the store if no agent runs.
async fn collect_status(mut outline: ConfigOutline) -> Result<StatusReport, CommandError> {
    let access = StateAccess::open_existing_store(&outline.store).await?;
    if let Some(access) = &access
        && let Some(overview) = access.fetch_agent_overview().await?
    {
        return Ok(StatusReport {
            pid: Some(overview.pid),
            page: overview.page,
            agents: overview.agents,
            listeners: overview.listeners,
        });
    }
    router_listeners::merge_into_outline(&mut outline, access.as_ref()).await?;
    let mut statuses = Vec::new();
    let state_names = resolve_listener_names(&outline, access.as_ref(), None).await?;
    for listener in &outline.listeners {
        for name in state_names.iter().filter(|state_name| is_listener_namespace(state_name, &listener.name)) {
            let mut status = Status { name: name.clone(), ..Status::default() };
            if let Some(access) = &access {
                status = load_stored_status(&access.store.get_listener_state(name), status).await?;
            }
            status.update_derived_fields(listener.expected_row_interval.filter(|_| *name == listener.name));
            statuses.push(status);
        }
    }
    Ok(StatusReport { pid: None, page: None, agents: Vec::new(), listeners: statuses })
}

fn get_exit_status(status: &Status) -> ExitStatus {
    match status.dead_letter_count + status.rejected_file_count + status.unread_file_count {
        _ if status.is_overdue || matches!(status.state, State::Retrying | State::Holding) => ExitStatus::Failure,
        0 => ExitStatus::Success,
        _ => ExitStatus::PartialSuccess,
    }
}

fn print_agents(agents: &[AgentStatus]) {
    print_line(format_args!("rowcast is running as {}", text::format_count(agents.len() as u64, "agent")));
    for AgentStatus { name, pid, version, is_unresponsive, listeners } in agents {
        let listener_count = text::format_count(listeners.len() as u64, "listener");
        let suffix = if *is_unresponsive { ", UNRESPONSIVE" } else { "" };
        print_line(format_args!("  {name} (pid {pid}, version {version}): {listener_count}{suffix}"));
    }
}

fn print_listener_status(status: &Status) {
    let print_field = |label: &str, value: &dyn std::fmt::Display| print_line(format_args!("  {label:<13} {value}"));
    let format_age = |time: DateTime<Utc>| format!("{} ago", format_elapsed_time(time));
    print_line("");
    print_line(format_args!("{}: {}", status.name, status.state.as_str()));
    status.agent.iter().for_each(|agent| print_field("agent", agent));
    print_field("position", &status.position.as_deref().unwrap_or("none yet"));
    if status.state != State::Stopped {
        let mut backlog = text::format_count(status.backlog_row_count, "row");
        if status.pending_file_count > 0 {
            backlog += &format!(", and {} not yet read", text::format_count(status.pending_file_count, "file"));
        }
        if status.pending_row_count > 0 {
            backlog += &format!(", and about {} not yet read", text::format_number(status.pending_row_count));
        }
        print_field("backlog", &backlog);
        if let Some(progress) = &status.progress {
            let progress_suffix =
                progress.fraction.map_or(String::new(), |fraction| format!(", {:.0}% read", fraction * 100.0));
            print_field("working on", &format_args!("{}{progress_suffix}", progress.label));
        }
        let rate = text::format_count(status.rows_per_second.round() as u64, "row");
        let delivered_count = text::format_number(status.counts.delivered_count);
        print_field("rate", &format_args!("{rate} a second; {delivered_count} sent since the start"));
        if status.counts.skipped_count > 0 {
            print_field("skipped", &format_args!("{} of those sent", text::format_number(status.counts.skipped_count)));
        }
        if status.counts.filtered_count > 0 {
            print_field(
                "filtered out",
                &format_args!("{} since the start", text::format_count(status.counts.filtered_count, "row")),
            );
        }
    }
    print_field("last success", &status.last_success_time.map_or("never".to_owned(), format_age));
    if status.is_overdue {
        let last_row_text = status
            .last_row_time
            .map_or("there has been none".to_owned(), |time| format!("the last came {}", format_age(time)));
        print_field("overdue", &format_args!("no row within `expectEvery`; {last_row_text}"));
    }
    if status.dead_letter_count > 0 {
        print_field(
            "dead letters",
            &format_args!("{}; see `rowcast dead-letters list`", text::format_count(status.dead_letter_count, "row")),
        );
    }
    if status.rejected_file_count > 0 {
        print_field(
            "rejected",
            &format_args!("{} since the start", text::format_count(status.rejected_file_count, "file")),
        );
    }
    for active_error in &status.active_errors {
        print_field(
            "error",
            &format_args!("for {}: {}", format_elapsed_time(active_error.start_time), active_error.error.message),
        );
        print_field("fix", &active_error.error.fix);
    }
    if let Some(active_error) = status.last_error.as_ref().filter(|_| status.active_errors.is_empty()) {
        print_field("last error", &format_args!("{}: {}", format_age(active_error.start_time), active_error.error));
    }
    status.notes.values().for_each(|note| print_field("note", note));
}
