//! Sends service notifications to systemd. Every function is a no-op if `NOTIFY_SOCKET` is not set.

use std::sync::Weak;
use std::time::Duration;

use sd_notify::NotifyState;

use crate::agent::Supervisor;
use crate::diagnostics::text;

const STATUS_INTERVAL: Duration = Duration::from_secs(5);

fn send_notification(states: &[NotifyState]) {
    if let Err(error) = sd_notify::notify(states) {
        tracing::debug!("cannot notify systemd: {error}");
    }
}

/// Signals the end of startup or of a reload.
pub fn notify_ready() {
    send_notification(&[NotifyState::Ready]);
}

/// Signals the start of a reload, with the timestamp that `Type=notify-reload` requires.
pub fn notify_reloading() {
    let states = [NotifyState::Reloading].into_iter().chain(NotifyState::monotonic_usec_now());
    send_notification(&states.collect::<Vec<_>>());
}

/// Extends systemd's stop timeout: `stop_timeout` for requests, `stop_timeout` for archiving, and 30 s for commits.
pub fn notify_stopping(stop_timeout: Duration) {
    let extended_timeout = stop_timeout * 2 + Duration::from_secs(30);
    send_notification(&[
        NotifyState::Stopping,
        NotifyState::ExtendTimeoutUsec(extended_timeout.as_micros().try_into().unwrap_or(u32::MAX)),
    ]);
}

/// Sends the status line and the watchdog keep-alive until `supervisor` is dropped.
///
/// Runs on the listeners' thread and takes each listener's lock first, so a blocked thread or a deadlock triggers the
/// watchdog. An outage does not, because a restart would not fix it.
pub async fn run_status_loop(supervisor: Weak<Supervisor>) {
    if std::env::var_os("NOTIFY_SOCKET").is_none() {
        return;
    }
    let watchdog_timeout = sd_notify::watchdog_enabled();
    while let Some(status) = supervisor.upgrade().map(|supervisor| format_status_line(&supervisor)) {
        let states = [NotifyState::Status(&status)].into_iter().chain(watchdog_timeout.map(|_| NotifyState::Watchdog));
        send_notification(&states.collect::<Vec<_>>());
        tokio::time::sleep(watchdog_timeout.map_or(STATUS_INTERVAL, |timeout| STATUS_INTERVAL.min(timeout / 4))).await;
    }
}

/// Returns the line that `systemctl status` shows.
fn format_status_line(supervisor: &Supervisor) -> String {
    let listeners = supervisor.get_listeners();
    let (mut delivered_count, mut errors) = (0, Vec::new());
    for listener in &listeners {
        let status = listener.monitor.lock_status();
        delivered_count += status.counts.delivered_count;
        errors.extend(
            status.active_errors.first().map(|active_error| format!("{}: {}", status.name, active_error.error.message)),
        );
    }
    let line = format!(
        "{}, {} sent",
        text::format_count(listeners.len() as u64, "listener"),
        text::format_count(delivered_count, "row")
    );
    match errors.first() {
        Some(first_error) => format!(
            "{line}; {} failing; {}",
            errors.len(),
            text::escape_control_characters(&text::truncate_text(first_error, 200))
        ),
        None => line,
    }
}
