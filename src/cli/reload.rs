//! Reloads the configuration file on SIGHUP. The new configuration is applied only if all of it is valid.

use super::config::Config;
use super::log::set_level;
use crate::agent::ReloadSummary;
use crate::buffer::verify_buffer_changes;
use crate::diagnostics::{Error, text};
use crate::router::ConfigurationService;
use crate::runtime::run_blocking;

/// Logs errors instead of returning them. `initial_config` is used to detect changes that require a restart.
pub async fn reload_config(configuration_service: &ConfigurationService, initial_config: &Config) {
    let file = initial_config.agent.file.clone();
    let config = match run_blocking(move || Ok(Config::from_file(&file))).await {
        Ok(Ok(config)) => config,
        Err(error) => return log_rejected_reload(&error),
        Ok(Err(errors)) => {
            errors.iter().for_each(|config_error| tracing::error!("{config_error}"));
            let error_count = text::format_count(errors.len() as u64, "error");
            tracing::error!("not reloaded, because of {error_count}; the earlier configuration keeps running");
            return;
        }
    };
    if let Err(error) = verify_buffer_changes(&config.agent.listeners, &configuration_service.supervisor.store).await {
        return log_rejected_reload(&error);
    }
    set_level(config.log.level);
    for ((key, initial_fingerprint), (_, current_fingerprint)) in
        initial_config.restart_required_fingerprints.iter().zip(&config.restart_required_fingerprints)
    {
        if initial_fingerprint != current_fingerprint {
            tracing::warn!("`{key}` has changed, but a reload cannot apply it. Fix: restart rowcast");
        }
    }
    let changes = configuration_service.reload_config(config.agent.clone(), config.router.clone()).await;
    tracing::info!("reloaded {}: {}", config.agent.file.display(), format_changes(&changes));
}

fn log_rejected_reload(error: &Error) {
    tracing::error!("not reloaded, and the earlier configuration keeps running: {error}");
}

fn format_changes(changes: &ReloadSummary) -> String {
    let groups = [
        ("added", &changes.added_listeners),
        ("restarted", &changes.changed_listeners),
        ("removed", &changes.removed_listeners),
    ];
    let nonempty_groups = groups.iter().filter(|(_, names)| !names.is_empty());
    let parts: Vec<String> = nonempty_groups.map(|(verb, names)| format!("{verb} {}", names.join(", "))).collect();
    if parts.is_empty() { "no listener changed".to_owned() } else { parts.join("; ") }
}
