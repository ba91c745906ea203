//! Parses the `state` block.

use std::path::{Path, PathBuf};

use crate::clients::database::{Login, PostgresUrl};
use crate::config::Section;
use crate::diagnostics::Result;

/// The validated `state` block.
#[derive(Clone, Debug, PartialEq)]
pub struct SharedStoreSettings {
    login: Login,
    /// The directory against which relative paths in the URL are resolved.
    base_directory: PathBuf,
    pub(super) schema: String,
    /// The URL of the database, without secrets.
    pub database_address: String,
    /// The name of this agent in the cluster.
    pub agent_name: String,
}

impl SharedStoreSettings {
    /// Returns `None` if `url` is missing or invalid. Errors are reported through `state`.
    pub fn parse(state: &Section, state_directory: &Path) -> Option<Self> {
        let is_schema =
            |name: &str| regex::Regex::new("^[a-z_][a-z0-9_]{0,62}$").is_ok_and(|pattern| pattern.is_match(name));
        let schema =
            state.get("schema").parse("lower-case letters, digits and _", |text| is_schema(text).then(|| text.into()));
        let is_name = |name: &str| (1..=100).contains(&name.len()) && !name.contains(char::is_control);
        let agent_name =
            state.get("agentName").parse("1 to 100 printable characters", |value| is_name(value).then(|| value.into()));
        let (user, password) = (state.get("user").get_text(), state.get("password").read_secret());
        let url = state.get("url").require_value("url = \"postgres://db/rowcast\"");
        let mut settings = Self {
            login: Login { url: url.read_database_url()?, user, password },
            base_directory: state.get_base_directory().to_owned(),
            schema: schema.unwrap_or_else(|| "rowcast".into()),
            database_address: String::new(),
            agent_name: agent_name.unwrap_or_else(|| get_default_agent_name(state_directory)),
        };
        let options =
            settings.parse_url().inspect_err(|error| url.report_error(&error.message, &error.fix)).ok()?.options;
        let database = options.get_database().unwrap_or(options.get_username());
        settings.database_address = format!("postgres://{}:{}/{database}", options.get_host(), options.get_port());
        Some(settings)
    }

    pub(super) fn parse_url(&self) -> Result<PostgresUrl> {
        PostgresUrl::parse(&self.login, &self.base_directory, "rowcast state")
    }
}

/// Includes a hash of `state_directory`, which distinguishes two agents on one machine.
fn get_default_agent_name(state_directory: &Path) -> String {
    let host = std::fs::read_to_string("/proc/sys/kernel/hostname").unwrap_or_else(|_| "agent".into());
    format!("{}-{:04x}", host.trim(), xxhash_rust::xxh3::xxh3_64(state_directory.as_os_str().as_encoded_bytes()) as u16)
}
