//! The part of the configuration file that the supervisor uses.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use crate::pipeline::{ListenerConfig, PipelineSettings};
use crate::stores::settings::StoreSettings;

/// The settings that the supervisor and its listeners use.
#[derive(Clone)]
pub struct AgentConfig {
    pub file: PathBuf,
    pub store: StoreSettings,
    /// The maximum time for which a shutdown waits for in-flight requests.
    pub stop_timeout: Duration,
    pub listeners: Vec<Arc<ListenerConfig>>,
}

impl AgentConfig {
    /// Returns a copy with `additional_listeners` appended.
    pub fn with_listeners(&self, additional_listeners: impl IntoIterator<Item = Arc<ListenerConfig>>) -> Self {
        Self { listeners: self.listeners.iter().cloned().chain(additional_listeners).collect(), ..self.clone() }
    }

    /// Returns the names in configuration order.
    pub fn list_listener_names(&self) -> Vec<String> {
        self.listeners.iter().map(|listener| listener.get_name().to_owned()).collect()
    }

    /// Returns the settings that all pipelines share.
    pub fn get_pipeline_settings(&self) -> PipelineSettings {
        PipelineSettings { configured_names: self.list_listener_names().into(), stop_timeout: self.stop_timeout }
    }
}
