//! Resolves the listener names in a command's arguments.

use std::sync::Arc;

use super::access::StateAccess;
use super::config::{Config, ConfigOutline};
use super::exit_status::CommandError;
use crate::diagnostics::{Error, text};
use crate::pipeline::ListenerConfig;
use crate::state::{ROUTER_NAMESPACE, is_listener_namespace};

fn build_unknown_listener_error<'a>(name: &str, known_names: impl IntoIterator<Item = &'a String>) -> CommandError {
    let known_names: Vec<&str> = known_names.into_iter().map(String::as_str).collect();
    let fix = match text::find_closest_match(name, known_names.iter().copied()) {
        Some(suggestion) => format!("did you mean \"{suggestion}\"?"),
        None if known_names.is_empty() => "add a listener to the configuration".to_owned(),
        None => format!("use one of {}", known_names.join(", ")),
    };
    CommandError::Usage(Error::new(format!("there is no listener \"{name}\""), fix))
}

/// Returns the listener called `name`, or all listeners if `name` is `None`.
pub fn select_listeners(config: &Config, name: Option<&str>) -> Result<Vec<Arc<ListenerConfig>>, CommandError> {
    let is_selected = |listener: &&Arc<ListenerConfig>| name.is_none_or(|name| listener.get_name() == name);
    let listeners: Vec<_> = config.agent.listeners.iter().filter(is_selected).cloned().collect();
    match name {
        Some(name) if listeners.is_empty() => {
            Err(build_unknown_listener_error(name, &config.agent.list_listener_names()))
        }
        _ => Ok(listeners),
    }
}

/// Returns the listener called `name`, which may be `None` if the configuration has exactly one listener.
pub fn select_single_listener(config: &Config, name: Option<&str>) -> Result<Arc<ListenerConfig>, CommandError> {
    match &select_listeners(config, name)?[..] {
        [listener] => Ok(listener.clone()),
        _ => Err(CommandError::Usage(Error::new(
            "this command requires exactly one listener",
            format!("name one of: {}", config.agent.list_listener_names().join(", ")),
        ))),
    }
}

/// Returns `name` and the names of its Kafka senders, or all names if `name` is `None`. Includes listeners that have
/// stored state but are no longer configured.
pub async fn resolve_listener_names(
    outline: &ConfigOutline,
    access: Option<&StateAccess>,
    name: Option<&str>,
) -> Result<Vec<String>, CommandError> {
    let mut names: Vec<String> = outline.listeners.iter().map(|listener| listener.name.clone()).collect();
    if let Some(access) = access {
        let stored_names = access.store.backend.list_listeners().await?;
        names.extend(
            stored_names
                .into_iter()
                .filter(|stored_name| !outline.has_listener(stored_name) && stored_name != ROUTER_NAMESPACE),
        );
    }
    match name {
        Some(name) if names.iter().any(|known_name| known_name == name) => {
            Ok(names.into_iter().filter(|state_name| is_listener_namespace(state_name, name)).collect())
        }
        Some(name) => Err(build_unknown_listener_error(name, &names)),
        None => Ok(names),
    }
}
