//! A real PgBouncer in front of one test database. The process is killed on drop.

use std::fs;
use std::net::TcpStream;
use std::os::unix::fs::PermissionsExt;
use std::process::{Command, Stdio};

use url::Url;

use super::database::{Database, Session, decode_password};
use super::environment::ChildProcess;
use super::{find_free_port, wait_until};

pub struct PgBouncer {
    /// The database's URL, with PgBouncer's port.
    pub url: Url,
    _process: ChildProcess,
    _directory: tempfile::TempDir,
}

impl PgBouncer {
    /// `settings` contains lines for the `[pgbouncer]` section. All other settings keep their defaults.
    pub fn start_server(database: &Database, settings: &str) -> Self {
        let directory = tempfile::tempdir().unwrap();
        fs::set_permissions(directory.path(), fs::Permissions::from_mode(0o755)).unwrap();
        let (users_path, config_path) = (directory.path().join("users"), directory.path().join("pgbouncer.ini"));
        let port = find_free_port();
        let mut url = database.url.clone();
        fs::write(&users_path, format!("\"{}\" \"{}\"\n", url.username(), decode_password(&url))).unwrap();
        let config = format!(
            "[databases]\n{} = host={} port={}\n[pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {port}\n\
             unix_socket_dir =\nauth_file = {}\n{settings}\n",
            database.name,
            url.host_str().unwrap(),
            url.port().unwrap(),
            users_path.display()
        );
        fs::write(&config_path, config).unwrap();
        let mut command = Command::new("/usr/sbin/pgbouncer");
        if rustix::process::getuid().is_root() {
            command.args(["--user", "nobody"]);
        }
        let mut process = ChildProcess(command.arg(config_path).stderr(Stdio::null()).spawn().unwrap());
        wait_until("PgBouncer listens", || {
            assert!(process.is_alive(), "PgBouncer exited");
            TcpStream::connect(("127.0.0.1", port)).is_ok()
        });
        url.set_host(Some("127.0.0.1")).unwrap();
        url.set_port(Some(port)).unwrap();
        Self { url, _process: process, _directory: directory }
    }

    pub fn open_session(&self) -> Session {
        Session::open_pooled_connection(&self.url)
    }
}
