//! Switches `rowcast check` to the service's user. As root, it would pass on directories that the service cannot use.

use std::fs::File;
use std::io::{self, ErrorKind};
use std::os::unix::fs::MetadataExt;
use std::process::Command;

use rustix::process::{Gid, Uid};
use rustix::thread::{self, CapabilitySet, CapabilitySets};

use super::config::Config;
use crate::config::environment;
use crate::diagnostics::Error;

/// Gives this thread and its future child threads the service's credentials, and returns the service's user name.
/// Returns `None` unless the process runs as root, root owns the configuration, and another user owns `stateDir`.
pub fn assume_identity(config: &Config) -> Result<Option<String>, Error> {
    let (Ok(config_metadata), Ok(state_metadata)) =
        (config.agent.file.metadata(), config.agent.store.directory.metadata())
    else {
        return Ok(None);
    };
    if !rustix::process::geteuid().is_root() || config_metadata.uid() != 0 || state_metadata.uid() == 0 {
        return Ok(None);
    }
    let user_name = run_id_command("-un", state_metadata.uid()).unwrap_or_else(|| state_metadata.uid().to_string());
    let groups = run_id_command("-G", state_metadata.uid()).unwrap_or_default();
    let groups: Vec<Gid> = groups.split_whitespace().flat_map(str::parse).map(Gid::from_raw).collect();
    switch_credentials(Uid::from_raw(state_metadata.uid()), Gid::from_raw(state_metadata.gid()), &groups).map_err(
        |error| {
            Error::new(
                format!("cannot act as the user {user_name}: {error}"),
                format!("run this with `sudo -u {user_name}`"),
            )
        },
    )?;
    for path in [config.agent.file.clone(), environment::get_secrets_path(&config.agent.file)] {
        if File::open(&path).is_err_and(|error| error.kind() == ErrorKind::PermissionDenied) {
            let message = format!("the service's user, {user_name}, cannot read {}", path.display());
            return Err(Error::new(message, "give the file that user's group, and mode 640"));
        }
    }
    Ok(Some(user_name))
}

/// Uses `id`, because it also resolves the users and groups of a directory service.
fn run_id_command(option: &str, uid: u32) -> Option<String> {
    let output = Command::new("id").args([option, &uid.to_string()]).output().ok()?;
    output.status.success().then(|| String::from_utf8_lossy(&output.stdout).trim().to_owned())
}

fn switch_credentials(uid: Uid, gid: Gid, groups: &[Gid]) -> io::Result<()> {
    thread::set_keep_capabilities(true)?;
    thread::set_thread_groups(groups)?;
    thread::set_thread_res_gid(gid, gid, gid)?;
    thread::set_thread_res_uid(uid, uid, uid)?;
    // `CAP_LEASE` is the only capability that the systemd unit grants.
    let lease_capability = thread::capabilities(None)?.permitted & CapabilitySet::LEASE;
    let sets = CapabilitySets {
        effective: lease_capability,
        permitted: lease_capability,
        inheritable: CapabilitySet::empty(),
    };
    Ok(thread::set_capabilities(None, sets)?)
}
