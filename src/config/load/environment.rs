//! The variables for `${NAME}`: the environment, which takes precedence, and `secrets.env` beside the configuration.
//!
//! The file is read here, not by a systemd unit or a script, so `check`, a reload and the service get the same values.

use std::collections::HashMap;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use crate::config::node::{ConfigError, Location};
use crate::diagnostics::Secret;

/// Returns the path of the `secrets.env` beside `config_file`, which need not exist.
pub fn get_secrets_path(config_file: &Path) -> PathBuf {
    config_file.with_file_name("secrets.env")
}

/// Merges `secrets.env` with the environment. Skips environment variables that are not valid UTF-8.
pub fn read_variables(config_file: &Path) -> Result<HashMap<String, String>, Vec<ConfigError>> {
    let mut variables = read_secrets_file(config_file)?;
    let process_variables = std::env::vars_os();
    variables
        .extend(process_variables.filter_map(|(name, value)| name.into_string().ok().zip(value.into_string().ok())));
    Ok(variables)
}

/// Registers the value for redaction if `name` suggests a secret, even if it is used in a body or a URL path.
pub fn register_if_secret(name: &str, variables: &HashMap<String, String>) {
    let is_secret = ["KEY", "TOKEN", "SECRET", "PASSWORD"].iter().any(|suffix| name.to_uppercase().ends_with(suffix));
    if let Some(value) = variables.get(name).filter(|_| is_secret) {
        Secret::new(value);
    }
}

/// Returns only the variables of `secrets.env`. A missing or inaccessible file counts as empty.
pub fn read_secrets_file(config_file: &Path) -> Result<HashMap<String, String>, Vec<ConfigError>> {
    let file = get_secrets_path(config_file);
    let build_error = |line, message: &str, fix: &str| ConfigError {
        location: Location { file: file.as_path().into(), line },
        message: message.into(),
        fix: fix.into(),
    };
    let text = match std::fs::read_to_string(&file) {
        Ok(text) => text,
        // A user without access to the secrets can still run the commands that need none.
        Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::PermissionDenied) => String::new(),
        Err(error) => return Err(vec![build_error(1, &format!("cannot read this file: {error}"), "save it as UTF-8")]),
    };
    let (mut variables, mut errors) = (HashMap::new(), Vec::new());
    let lines = (1..).zip(text.trim_start_matches('\u{feff}').lines().map(str::trim));
    for (line_number, line) in lines.filter(|(_, line)| !line.is_empty() && !line.starts_with('#')) {
        match parse_assignment(line) {
            Some((name, value)) => _ = variables.insert(name.to_owned(), value.to_owned()),
            None => errors.push(build_error(line_number, "this line sets no variable", "write it as NAME=value")),
        }
    }
    if errors.is_empty() { Ok(variables) } else { Err(errors) }
}

/// Performs no expansion or unescaping, because passwords can contain `$`, `#` and backslashes.
fn parse_assignment(line: &str) -> Option<(&str, &str)> {
    let (name, value) = line.strip_prefix("export ").unwrap_or(line).split_once('=')?;
    let (name, value) = (name.trim(), value.trim());
    let unquoted_value = ['"', '\''].into_iter().find_map(|quote| value.strip_prefix(quote)?.strip_suffix(quote));
    let is_valid_name = !name.is_empty() && name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_');
    is_valid_name.then_some((name, unquoted_value.unwrap_or(value)))
}
