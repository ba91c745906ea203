//! Generates the admin token if `admin.token` is not set, and stores it as one line in `stateDir/admin-token`.

use std::fs;
use std::io::{self, Write};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::Path;

use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};

use super::settings::is_valid_token;
use crate::diagnostics::{Error, Result, Secret};

/// Relative to `stateDir`.
pub const TOKEN_FILE_NAME: &str = "admin-token";

/// Reuses the stored token if there is one, so that open pages and scripts remain authenticated after a restart.
pub fn load_or_generate_token(state_directory: &Path) -> Result<Secret> {
    let file = state_directory.join(TOKEN_FILE_NAME);
    let fix = "delete the file to generate a new token, or set `admin.token`";
    let text = match fs::read_to_string(&file) {
        Ok(text) => fs::set_permissions(&file, fs::Permissions::from_mode(0o600)).map(|()| text),
        Err(error) if error.kind() == io::ErrorKind::NotFound => generate_token(state_directory),
        Err(error) => Err(error),
    };
    let text = text.map_err(|error| Error::new(format!("cannot use {}: {error}", file.display()), fix))?;
    match text.trim() {
        token if is_valid_token(token) => Ok(Secret::new(token)),
        _ => Err(Error::new(format!("{} does not contain a valid token", file.display()), fix)),
    }
}

fn generate_token(state_directory: &Path) -> io::Result<String> {
    let mut random_bytes = [0; 24];
    getrandom::fill(&mut random_bytes).map_err(|error| io::Error::other(error.to_string()))?;
    let token = BASE64_URL_SAFE_NO_PAD.encode(random_bytes);
    // A temporary file is created with mode 600, and the rename publishes it atomically.
    let mut temp_file = tempfile::NamedTempFile::new_in(state_directory)?;
    writeln!(temp_file, "{token}")?;
    // The service must still be able to read the file after a run under sudo.
    _ = std::os::unix::fs::fchown(&temp_file, Some(fs::metadata(state_directory)?.uid()), None);
    temp_file.as_file().sync_all()?;
    crate::runtime::check_failpoint!("admin_token.before_rename");
    temp_file.persist(state_directory.join(TOKEN_FILE_NAME))?;
    Ok(token)
}
