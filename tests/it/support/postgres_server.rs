//! A dedicated PostgreSQL server, which is stopped on drop.

use std::process::Command;

pub struct PostgresServer(tempfile::TempDir);

impl PostgresServer {
    /// Returns the running server and its URL.
    pub fn start_server() -> (Self, String) {
        let server = Self(tempfile::tempdir().unwrap());
        let url = server.run_script("start").trim().split_once('=').unwrap().1.to_owned();
        (server, url)
    }

    pub fn run_script(&self, action: &str) -> String {
        let script = concat!(env!("CARGO_MANIFEST_DIR"), "/scripts/servers/postgres.sh");
        let output = Command::new(script).arg(action).arg(self.0.path().join("server")).output().unwrap();
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        String::from_utf8(output.stdout).unwrap()
    }
}

impl Drop for PostgresServer {
    fn drop(&mut self) {
        self.run_script("stop");
    }
}
