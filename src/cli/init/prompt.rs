//! Interactive prompts for `rowcast init`. Without a terminal, no prompt is shown and the defaults apply.

use std::io::{IsTerminal, stderr, stdin};

use dialoguer::{Input, Password, Select};

use super::source_profile::build_usage_error;
use crate::cli::exit_status::CommandError;
use crate::diagnostics::{Error, escape_control_characters};

/// Prompts on standard error, and reads from standard input.
pub struct Prompter {
    pub is_interactive: bool,
}

impl Prompter {
    /// Interactive only if both streams are terminals and `should_accept_defaults` is false.
    pub fn new(should_accept_defaults: bool) -> Self {
        Self { is_interactive: !should_accept_defaults && stdin().is_terminal() && stderr().is_terminal() }
    }

    /// Returns `option_value` without prompting if it is set. Empty input selects `default_value`.
    pub fn prompt_text(
        &self,
        prompt: &str,
        option_value: Option<&str>,
        default_value: &str,
    ) -> Result<String, CommandError> {
        if option_value.is_some() || !self.is_interactive {
            return Ok(option_value.unwrap_or(default_value).to_owned());
        }
        let input =
            Input::new().with_prompt(prompt).default(default_value.to_owned()).show_default(!default_value.is_empty());
        Ok(input.interact_text().map_err(convert_prompt_error)?.trim().to_owned())
    }

    /// Prompts for a value that has no default. If not interactive, fails with a usage error that names `option_name`.
    pub fn prompt_required_text(
        &self,
        prompt: &str,
        option_value: Option<&str>,
        option_name: &str,
    ) -> Result<String, CommandError> {
        match option_value {
            Some(text) => Ok(text.to_owned()),
            None if self.is_interactive => Ok(Input::<String>::new()
                .with_prompt(prompt)
                .interact_text()
                .map_err(convert_prompt_error)?
                .trim()
                .to_owned()),
            None => {
                Err(build_usage_error(format!("{option_name} is missing"), "specify it, or run init on a terminal"))
            }
        }
    }

    /// Returns the index of the selected item, or `None` if not interactive.
    pub fn prompt_selection(
        &self,
        prompt: &str,
        items: &[impl AsRef<str>],
        default_index: usize,
    ) -> Result<Option<usize>, CommandError> {
        let items = items.iter().map(|item| escape_control_characters(item.as_ref()));
        let show_prompt = || Select::new().with_prompt(prompt).items(items).default(default_index).interact();
        self.is_interactive.then(show_prompt).transpose().map_err(convert_prompt_error)
    }

    /// Reads a password without echo. Returns `None` if not interactive.
    pub fn prompt_password(&self, prompt: &str) -> Result<Option<String>, CommandError> {
        let show_prompt = || Password::new().with_prompt(prompt).allow_empty_password(true).interact();
        self.is_interactive.then(show_prompt).transpose().map_err(convert_prompt_error)
    }
}

fn convert_prompt_error(error: dialoguer::Error) -> CommandError {
    Error::new(format!("the prompt failed, so nothing was written: {error}"), "rerun init, or pass options").into()
}
