//! The complete configuration file, which is split here into the settings of each layer.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use super::log::LogSettings;
use crate::admin::AdminSettings;
use crate::agent::{AgentConfig, listener_parser};
use crate::config::{ConfigError, parse_file};
use crate::diagnostics::Error;
use crate::pipeline::ListenerOutline;
use crate::router::RouterSettings;
use crate::stores::settings::StoreSettings;

const RESTART_REQUIRED_KEYS: [&str; 6] = ["stateDir", "state", "admin", "stopTimeout", "log.dir", "log.maxFiles"];

/// The complete, validated configuration, including secrets.
#[derive(Clone)]
pub struct Config {
    pub agent: AgentConfig,
    pub log: LogSettings,
    pub admin: Option<AdminSettings>,
    pub router: Option<Arc<RouterSettings>>,
    /// A fingerprint of each setting that a reload cannot apply.
    pub restart_required_fingerprints: Vec<(&'static str, u64)>,
}

/// The settings that read-only commands need. They contain no secrets, so they load without the service's environment.
pub struct ConfigOutline {
    pub store: StoreSettings,
    pub log: LogSettings,
    pub listeners: Vec<ListenerOutline>,
    /// Whether the store may contain additional listeners that were created through the router API.
    pub has_router: bool,
}

impl Config {
    /// Returns all errors in `file`, sorted by location.
    pub fn from_file(file: &Path) -> Result<Self, Vec<ConfigError>> {
        parse_file(file, |root, defaults| {
            root.get("vars");
            let listeners = listener_parser::parse_listeners(root);
            let log = LogSettings::parse(&root.get("log").get_section(), defaults.logs);
            let agent = AgentConfig {
                file: file.to_owned(),
                store: StoreSettings::parse(root, defaults.state).with_loss_marker_in(&log.directory),
                stop_timeout: root.get("stopTimeout").parse_duration().unwrap_or(Duration::from_secs(30)),
                listeners,
            };
            Self {
                admin: AdminSettings::parse(&root.get("admin")),
                router: RouterSettings::parse(root, &agent, &log.get_current_file()).map(Arc::new),
                restart_required_fingerprints: RESTART_REQUIRED_KEYS
                    .map(|path| (path, root.compute_fingerprint(path)))
                    .to_vec(),
                agent,
                log,
            }
        })
    }

    /// Returns a warning if neither a listener nor the router is configured.
    pub fn get_empty_config_warning(&self) -> Option<Error> {
        let fix = format!("add a listener to {}, by hand or with `rowcast init`", self.agent.file.display());
        (self.agent.listeners.is_empty() && self.router.is_none()).then(|| Error::new("there is nothing to watch", fix))
    }

    /// Returns the subset of the settings that read-only commands use.
    pub fn to_outline(&self) -> ConfigOutline {
        let listeners = self.agent.listeners.iter().map(|listener| listener.outline.clone()).collect();
        ConfigOutline {
            store: self.agent.store.clone(),
            log: self.log.clone(),
            listeners,
            has_router: self.router.is_some(),
        }
    }
}

impl ConfigOutline {
    /// Compares the exact name, so the name of a Kafka sender does not match.
    pub fn has_listener(&self, listener: &str) -> bool {
        self.listeners.iter().any(|outline| outline.name == listener)
    }

    /// Ignores unknown keys, and errors in settings that the outline does not contain.
    pub fn from_file(file: &Path) -> Result<Self, Vec<ConfigError>> {
        parse_file(file, |root, defaults| {
            root.ignore_unknown_keys();
            let log = LogSettings::parse(&root.get("log").get_section(), defaults.logs);
            Self {
                store: StoreSettings::parse_lenient(root, defaults.state).with_loss_marker_in(&log.directory),
                log,
                listeners: listener_parser::parse_outlines(root),
                has_router: root.has_key("router"),
            }
        })
    }
}
