//! Locates the configuration file, and parses it with a caller's function.

use std::path::{Path, PathBuf};

use super::load::load_tree;
use super::node::ConfigError;
use super::section::{ParseContext, Section};
use crate::diagnostics::Error;

const LOCAL_FILE: &str = "conf/application.conf";
const SYSTEM_FILE: &str = "/etc/rowcast/application.conf";
const PACKAGED_EXECUTABLE: &str = "/usr/bin/rowcast";

/// Returns `LOCAL_FILE`, or `SYSTEM_FILE` if the local file is missing and `/etc/rowcast` exists.
pub fn get_default_file() -> PathBuf {
    let should_use_system_file =
        !Path::new(LOCAL_FILE).exists() && Path::new(SYSTEM_FILE).parent().is_some_and(Path::exists);
    PathBuf::from(if should_use_system_file { SYSTEM_FILE } else { LOCAL_FILE })
}

/// Returns a warning if the packaged executable would use a local file instead of the service's. This happens in the
/// checkout in which the package was built.
pub fn get_shadowed_file_warning() -> Option<Error> {
    detect_shadowed_file(&std::env::current_exe().ok()?, &get_default_file())
}

fn detect_shadowed_file(executable: &Path, config_file: &Path) -> Option<Error> {
    (executable == Path::new(PACKAGED_EXECUTABLE) && config_file == Path::new(LOCAL_FILE)).then(|| {
        Error::new(
            format!("this uses {LOCAL_FILE} in the current directory, and the service uses {SYSTEM_FILE}"),
            "for the service, run this in another directory; or select a file with -c",
        )
    })
}

/// Returns the base for relative paths in `file`: its directory, or the parent if that directory is named `conf`.
pub fn get_base_directory(file: &Path) -> PathBuf {
    let absolute_path = std::path::absolute(file).unwrap_or_else(|_| file.to_owned());
    let directory = absolute_path.parent().unwrap_or(&absolute_path);
    let directory = directory.canonicalize().unwrap_or_else(|_| directory.to_owned());
    directory.parent().filter(|_| directory.ends_with("conf")).unwrap_or(&directory).to_owned()
}

/// The defaults of `stateDir` and `log.dir`, which depend on the location of the configuration file.
pub struct DefaultDirectories {
    pub state: PathBuf,
    pub logs: PathBuf,
}

/// Loads `file` and passes its root to `parse`. Fails with every error that was reported, sorted by location.
pub fn parse_file<T>(
    file: &Path,
    parse: impl FnOnce(&Section, DefaultDirectories) -> T,
) -> Result<T, Vec<ConfigError>> {
    let tree = load_tree(file)?;
    let base_directory = get_base_directory(file);
    let defaults = if base_directory.starts_with("/etc") {
        DefaultDirectories { state: "/var/lib/rowcast".into(), logs: "/var/log/rowcast".into() }
    } else {
        DefaultDirectories { state: base_directory.join("state"), logs: base_directory.join("logs") }
    };
    let context = ParseContext::new(base_directory);
    let settings = parse(&context.get_root_section(&tree), defaults);
    let mut errors = context.into_errors();
    errors.sort();
    errors.dedup();
    if errors.is_empty() { Ok(settings) } else { Err(errors) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn shadowed_file_warning_requires_packaged_executable_and_local_file() {
        let get_warning =
            |executable: &str, config_file: &str| detect_shadowed_file(Path::new(executable), Path::new(config_file));
        assert!(get_warning(PACKAGED_EXECUTABLE, LOCAL_FILE).unwrap().message.contains(SYSTEM_FILE));
        assert!(get_warning(PACKAGED_EXECUTABLE, SYSTEM_FILE).is_none());
        assert!(get_warning("/home/me/rowcast/target/release/rowcast", LOCAL_FILE).is_none());
    }
}
