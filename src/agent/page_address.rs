//! The address of the status page, which the supervisor reports to commands.

use std::fmt;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

/// The URL of the status page and the location of its token. Never contains the token itself.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct PageAddress {
    pub url: String,
    pub token_file: Option<PathBuf>,
}

impl fmt::Display for PageAddress {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "the status page is at {} and asks for the token in ", self.url)?;
        match &self.token_file {
            Some(file) => write!(formatter, "{}", file.display()),
            None => formatter.write_str("the setting `admin.token`"),
        }
    }
}
