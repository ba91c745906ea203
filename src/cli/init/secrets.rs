//! Stores secrets in `secrets.env`, which `check` and the service read. The configuration contains only references.

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use super::hocon::HoconBuilder;
use super::prompt::Prompter;
use super::source_profile::build_usage_error;
use crate::cli::exit_status::CommandError;
use crate::config::environment;
use crate::diagnostics::Secret;

/// The variables of `secrets.env`, and those to append to it.
pub struct Secrets {
    pub file: PathBuf,
    stored_variables: HashMap<String, String>,
    /// The variables that `file` does not contain yet.
    pub new_variables: Vec<(String, Secret)>,
}

impl Secrets {
    /// Reads the `secrets.env` in the directory of `config_file`. A missing file counts as empty.
    pub fn from_config_file(config_file: &Path) -> Result<Self, CommandError> {
        Ok(Self {
            file: environment::get_secrets_path(config_file),
            stored_variables: environment::read_secrets_file(config_file)?,
            new_variables: Vec::new(),
        })
    }

    /// Reads `variable` from the environment, else from a prompt, else from the file. An empty value yields `None`.
    pub fn resolve_secret(
        &self,
        variable: &str,
        prompt: &str,
        prompter: &Prompter,
    ) -> Result<Option<Secret>, CommandError> {
        let value = match std::env::var(variable) {
            Ok(value) => Some(value),
            Err(_) => prompter.prompt_password(prompt)?.or_else(|| self.stored_variables.get(variable).cloned()),
        };
        Ok(value.filter(|value| !value.is_empty()).map(Secret::new))
    }

    /// Appends `key = ${VARIABLE}` to `builder`. If `variable` already has another value, a numeric suffix is added.
    pub fn add_secret_setting(
        &mut self,
        builder: &mut HoconBuilder,
        key: &str,
        variable: &str,
        value: &str,
    ) -> Result<(), CommandError> {
        let secret = Secret::new(value);
        if value.contains(['\n', '\r']) {
            return Err(build_usage_error(
                format!("the value for `{key}` contains a line break"),
                "give it on one line",
            ));
        }
        let is_available = |name: &String| {
            self.stored_variables.get(name).is_none_or(|existing_value| existing_value == value)
                && std::env::var_os(name).is_none_or(|existing_value| existing_value == value)
        };
        let mut names =
            (1..).map(|number| if number == 1 { variable.to_owned() } else { format!("{variable}_{number}") });
        let name = names.find(is_available).expect("the range is unbounded");
        builder.add_comment("From secrets.env beside this file, unless the environment sets it.");
        builder.add_line(&format!("{key} = ${{{name}}}"));
        if !self.stored_variables.contains_key(&name) {
            self.new_variables.push((name, secret));
        }
        Ok(())
    }

    /// Returns the lines to append to `file`. The parser strips one pair of quotes and processes no escapes.
    pub fn format_new_variables(&self) -> String {
        self.new_variables.iter().map(|(name, secret)| format!("{name}='{}'\n", secret.expose_secret())).collect()
    }
}
