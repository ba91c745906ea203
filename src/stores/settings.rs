//! The settings that select and configure the store.

use std::path::{Path, PathBuf};

use super::local::version;
use super::postgres::{PostgresPool, SharedStoreSettings};
use super::state_directory;
use crate::config::{ParseContext, Section};
use crate::diagnostics::{Error, Result};

/// The settings `stateDir` and `state`.
#[derive(Clone, Debug, PartialEq)]
pub struct StoreSettings {
    pub directory: PathBuf,
    /// The `state` block. It is an error only after `parse_lenient`, for example if its secrets are unavailable.
    pub shared_store: Option<Result<SharedStoreSettings>>,
    /// A file outside `directory` that records that the local state was removed while in use. It prevents a start with
    /// empty state.
    pub loss_marker: Option<PathBuf>,
}

impl StoreSettings {
    /// Reports configuration errors through `root`. `default_directory` applies if `stateDir` is not set.
    pub fn parse(root: &Section, default_directory: PathBuf) -> Self {
        let directory = root.get("stateDir").parse_path().unwrap_or(default_directory);
        let shared_settings = root
            .get("state")
            .get_optional_section()
            .and_then(|state| SharedStoreSettings::parse(&state, &directory))
            .map(Ok);
        Self { shared_store: shared_settings, directory, loss_marker: None }
    }

    /// Defers an error in the `state` block, since a running local agent can serve a command without that block.
    pub fn parse_lenient(root: &Section, default_directory: PathBuf) -> Self {
        let directory = root.get("stateDir").parse_path().unwrap_or(default_directory);
        let parse_block = |node| {
            let parse_context = ParseContext::new(root.get_base_directory().to_owned());
            let settings = SharedStoreSettings::parse(&parse_context.get_root_section(node), &directory);
            match parse_context.into_errors().into_iter().next() {
                Some(config_error) => {
                    Some(Err(Error::new(config_error.message, config_error.fix).with_location("in the `state` block")))
                }
                None => settings.map(Ok),
            }
        };
        Self { shared_store: root.get("state").get_node().and_then(parse_block), directory, loss_marker: None }
    }

    /// The marker's name has a hash of `stateDir`, since agents can share `log_directory`.
    pub fn with_loss_marker_in(self, log_directory: &Path) -> Self {
        let hash = xxhash_rust::xxh3::xxh3_64(self.directory.as_os_str().as_encoded_bytes()) as u32;
        Self { loss_marker: Some(log_directory.join(format!("state-lost-{hash:08x}"))), ..self }
    }

    /// True if it is certain that no state exists yet.
    pub fn is_unused(&self) -> bool {
        let has_marker = self
            .loss_marker
            .iter()
            .chain([&state_directory::get_marker_path(&self.directory)])
            .any(|path| path.exists());
        self.shared_store.is_none() && !has_marker && !version::has_state_files(&self.directory)
    }

    /// Validates the state without changing it. Returns a description of the shared store, or `None` for a local one.
    pub async fn check_store(&self) -> Result<Option<String>> {
        state_directory::reject_store_switch(&self.directory, self.shared_store.is_some())?;
        let Some(shared_settings) = self.shared_store.clone().transpose()? else {
            return version::reject_lost_state(&self.directory, self.loss_marker.as_deref()).map(|()| None);
        };
        let table_status = match PostgresPool::new(&shared_settings, &self.directory, false).inspect_database().await?.1
        {
            Some(_) => "its tables exist",
            None => "the first start creates its tables, which was not tested",
        };
        Ok(Some(format!(
            "{} is reachable, and {table_status}; this agent is {}",
            shared_settings.database_address, shared_settings.agent_name
        )))
    }
}
