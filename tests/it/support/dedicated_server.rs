//! A database server for one test, which is stopped on drop.

use std::path::Path;
use std::process::Command;

use url::Url;

use super::environment::CommandOutput;

/// A server that a test may stop. The fields are its script in `scripts/servers` and its directory.
pub struct DedicatedServer(pub &'static str, pub tempfile::TempDir);

impl DedicatedServer {
    /// Starts a new server with `script`, and returns it with its URL.
    pub fn start_server(script: &'static str, arguments: &[&str]) -> (Self, Url) {
        let server = Self(script, tempfile::tempdir().unwrap());
        let output = server.run_script("start", arguments).assert_exit_code(0);
        (server, output.stdout.split_once('=').unwrap().1.parse().unwrap())
    }

    pub fn control_server(&self, action: &str) -> CommandOutput {
        self.run_script(action, &[])
    }

    pub fn run_script(&self, action: &str, arguments: &[&str]) -> CommandOutput {
        let script = Path::new(env!("CARGO_MANIFEST_DIR")).join("scripts/servers").join(self.0);
        CommandOutput::from_command(Command::new(script).arg(action).arg(self.1.path().join("server")).args(arguments))
    }
}

impl Drop for DedicatedServer {
    fn drop(&mut self) {
        self.control_server("stop");
    }
}
