//! A real, size-limited file system. It is mounted in a user and mount namespace, which requires no privilege.

use std::fs::{self, File};
use std::io::{Read, Write};
use std::path::PathBuf;
use std::process::{Command, Stdio};

use super::environment::ChildProcess;

pub struct Tmpfs {
    /// The path of the mount point for processes outside the namespace.
    pub root: PathBuf,
    _namespace_holder: ChildProcess,
    _mount_point: tempfile::TempDir,
}

impl Tmpfs {
    pub fn mount_file_system(size_megabytes: u32) -> Self {
        let mount_point = tempfile::tempdir().unwrap();
        let script = format!("mount -t tmpfs -o size={size_megabytes}m tmpfs \"$0\" && echo && exec cat");
        let mut command = Command::new("unshare");
        command.args(["--map-root-user", "--mount", "sh", "-c", &script]).arg(mount_point.path());
        let mut holder = ChildProcess(command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap());
        holder.0.stdout.as_mut().unwrap().read_exact(&mut [0]).expect("unshare must be able to mount a tmpfs");
        let root = format!("/proc/{}/root{}", holder.0.id(), mount_point.path().display()).into();
        Self { root, _namespace_holder: holder, _mount_point: mount_point }
    }

    pub fn build_state_setting(&self) -> String {
        format!("stateDir = {:?}\n", self.root.join("state"))
    }

    pub fn get_available_bytes(&self) -> u64 {
        let statistics = rustix::fs::statvfs(&self.root).unwrap();
        statistics.f_bavail * statistics.f_frsize
    }

    /// Allocates every free block to the file `filler`.
    pub fn fill_space(&self) {
        let mut filler = File::options().create(true).append(true).open(self.root.join("filler")).unwrap();
        while filler.write_all(&[0; 1 << 16]).is_ok() {}
    }

    pub fn release_space(&self) {
        fs::remove_file(self.root.join("filler")).unwrap();
    }
}
