//! Restricts the directories, hosts and key files that a posted URI can access.
//!
//! A local URI is validated here to return a clear error. It is also confined to its allowed directory on every access,
//! since symbolic links can be created later and placeholders can expand to any text.

use std::path::{Path, PathBuf};

use percent_encoding::{NON_ALPHANUMERIC, percent_encode};

use crate::clients::directory::{
    Location, ServerConfig, Template, TrustPolicy, Uri, normalize_path, parse_host_and_port,
};
use crate::config::{Section, Setting};
use crate::diagnostics::{Error, Result};

/// The options whose value is a path relative to the URI's directory.
const PATH_OPTIONS: [&str; 7] =
    ["fileName", "move", "moveFailed", "moveExisting", "doneFileName", "tempPrefix", "tempFileName"];

/// The values of `router.folders`, `router.hosts` and `router.keyFiles`.
pub struct Allowlist {
    directories: Vec<PathBuf>,
    /// An entry without a port allows only the protocol's default port.
    hosts: Vec<(String, Option<u16>)>,
    key_files: Vec<PathBuf>,
}

impl Allowlist {
    /// `protected_paths` are rowcast's own files and directories. An allowed directory that contains one is reported as
    /// an error.
    pub fn parse(section: &Section, protected_paths: &[&Path]) -> Self {
        let get_items = |key| section.get(key).get_list().unwrap_or_default();
        let parse_path = |item: &Setting| item.parse_path().map(|path| normalize_path(&path));
        let key_files: Vec<PathBuf> = get_items("keyFiles").iter().filter_map(parse_path).collect();
        let parse_directory = |item: &Setting| {
            let directory = parse_path(item)?;
            let mut reserved_paths = protected_paths.iter().copied().chain(key_files.iter().map(PathBuf::as_path));
            if let Some(protected_path) =
                reserved_paths.find(|path| resolve_symlinks(path).starts_with(resolve_symlinks(&directory)))
            {
                let message = format!(
                    "contains {}, which a posted configuration could read or replace",
                    protected_path.display()
                );
                item.report_error(message, "list a directory that is only for imports and exports");
            }
            Some(directory)
        };
        let parse_host = |text: &str| parse_host_and_port(text).filter(|_| !text.contains('*'));
        let parse_entry =
            |item: &Setting| item.parse("a host, or a host and a port, such as \"sftp.example:2022\"", parse_host);
        Self {
            directories: get_items("folders").iter().filter_map(parse_directory).collect(),
            hosts: get_items("hosts").iter().filter_map(parse_entry).collect(),
            key_files,
        }
    }

    /// Fails unless the URI `text` is allowed. Returns the URI to use, which has the `within` option if it is local.
    pub fn authorize_uri(&self, text: &str, base: &Path) -> Result<String> {
        let mut uri = Uri::parse(text, base)?;
        let directory = match uri.get_location() {
            Location::Remote(server) => return self.authorize_server(server).map(|()| text.to_owned()),
            Location::Sandboxed { .. } => return Err(Error::new("the option within cannot be posted", "remove it")),
            Location::Local(directory) => normalize_path(directory),
        };
        let sandbox_root = self.find_sandbox_root(&directory)?;
        verify_containment(&sandbox_root, &directory)?;
        for option in PATH_OPTIONS {
            uri.take_parsed_option(option, |value| {
                let sample_path = Template::parse(value)?.render_path("sample.csv");
                verify_containment(&sandbox_root, &normalize_path(&directory.join(sample_path)))
            })?;
        }
        Ok(add_sandbox_option(text, &sandbox_root))
    }

    /// Returns the outermost allowed directory that contains `directory`, in the form (configured or canonical) that
    /// matches.
    fn find_sandbox_root(&self, directory: &Path) -> Result<PathBuf> {
        let candidates = self
            .directories
            .iter()
            .flat_map(|allowed_directory| [allowed_directory.clone(), resolve_symlinks(allowed_directory)]);
        candidates
            .filter(|sandbox_root| directory.starts_with(sandbox_root))
            .min_by_key(|sandbox_root| sandbox_root.as_os_str().len())
            .ok_or_else(|| {
                let fix = "use a listed directory, or ask the operator to add this one to `router.folders`";
                Error::new(format!("{} is not in a listed directory", directory.display()), fix)
            })
    }

    fn authorize_server(&self, server: &ServerConfig) -> Result<()> {
        let is_allowed = |(host, port): &(String, Option<u16>)| {
            *host == server.host && port.unwrap_or(server.protocol.get_default_port()) == server.port
        };
        // The message omits the host and port: if a password contains a slash, part of it is parsed as the port.
        if !self.hosts.iter().any(is_allowed) {
            let fix = "use a listed host, or ask the operator to add \"HOST:PORT\" to `router.hosts`";
            return Err(Error::new("the host and port are not listed", fix));
        }
        let trust_file = if let TrustPolicy::File(file) = &server.trust { Some(file) } else { None };
        match server.key_file.iter().chain(trust_file).find(|file| !self.key_files.contains(file)) {
            Some(file) => Err(Error::new(
                format!("{} is not a listed key file", file.display()),
                "use a listed key file, or ask the operator to add it to `router.keyFiles`",
            )),
            None => Ok(()),
        }
    }
}

/// Inserts `option` before the other options, so that posted text cannot make it part of another value.
pub fn prepend_option(uri: &str, option: &str) -> String {
    let (address, options) = uri.trim().split_once('?').unwrap_or((uri.trim(), ""));
    format!("{address}?{option}&{options}")
}

/// Percent-encodes every non-alphanumeric byte of `path`, for use in a URI.
pub fn encode_path(path: &Path) -> String {
    percent_encode(path.as_os_str().as_encoded_bytes(), NON_ALPHANUMERIC).to_string()
}

fn add_sandbox_option(uri: &str, sandbox_root: &Path) -> String {
    prepend_option(uri, &format!("within={}", encode_path(sandbox_root)))
}

fn verify_containment(sandbox_root: &Path, path: &Path) -> Result<()> {
    if !path.starts_with(sandbox_root) {
        return Err(Error::new(
            format!("the path is outside {}", sandbox_root.display()),
            "use a path inside that directory",
        ));
    }
    match path.ancestors().take_while(|ancestor| *ancestor != sandbox_root).find(|ancestor| ancestor.is_symlink()) {
        Some(link) => Err(Error::new(format!("{} is a link", link.display()), "use a regular directory or file")),
        None => Ok(()),
    }
}

/// Resolves the symbolic links in the longest existing prefix of `path`.
fn resolve_symlinks(path: &Path) -> PathBuf {
    let path = std::path::absolute(path).unwrap_or_else(|_| path.to_owned());
    let resolve_ancestor =
        |ancestor: &Path| Some(ancestor.canonicalize().ok()?.join(path.strip_prefix(ancestor).ok()?));
    normalize_path(&path.ancestors().find_map(resolve_ancestor).unwrap_or_else(|| path.clone()))
}
