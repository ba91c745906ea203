//! A temporary directory on each kind of server. Tests also write to it through the file system, to simulate uploads.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use crate::support::api::MockApi;
use crate::support::environment::TestEnvironment;
use crate::support::rows::MAPPER;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum DirectoryKind {
    Local,
    Sftp,
    Ftp,
    Ftps,
    PureFtpd,
    ProFtpd,
}

/// Generates one test for each listed function and each `DirectoryKind`.
macro_rules! test_each_directory_kind {
    ($($test:ident),* $(,)?) => {
        $(mod $test {
            use super::{DirectoryKind, DirectoryFixture};
            #[test]
            fn local() { super::$test(&DirectoryFixture::new(DirectoryKind::Local)) }
            #[test]
            fn sftp() { super::$test(&DirectoryFixture::new(DirectoryKind::Sftp)) }
            #[test]
            fn ftp() { super::$test(&DirectoryFixture::new(DirectoryKind::Ftp)) }
            #[test]
            fn ftps() { super::$test(&DirectoryFixture::new(DirectoryKind::Ftps)) }
            #[test]
            fn pure_ftpd() { super::$test(&DirectoryFixture::new(DirectoryKind::PureFtpd)) }
            #[test]
            fn proftpd() { super::$test(&DirectoryFixture::new(DirectoryKind::ProFtpd)) }
        })*
    };
}
pub(crate) use test_each_directory_kind;

pub struct DirectoryFixture {
    pub kind: DirectoryKind,
    /// The directory that contains the server's keys and settings. Empty for `DirectoryKind::Local`.
    pub server_directory: PathBuf,
    directory: tempfile::TempDir,
}

impl DirectoryFixture {
    pub fn new(kind: DirectoryKind) -> Self {
        let read_variable =
            |name| std::env::var(name).unwrap_or_else(|_| panic!("{name} is not set; run scripts/test.sh"));
        let server_directory = PathBuf::from(match kind {
            DirectoryKind::Local => {
                return Self { kind, server_directory: PathBuf::new(), directory: tempfile::tempdir().unwrap() };
            }
            DirectoryKind::Sftp => read_variable("ROWCAST_TEST_SFTP"),
            DirectoryKind::Ftp | DirectoryKind::Ftps => read_variable("ROWCAST_TEST_FTP"),
            DirectoryKind::PureFtpd | DirectoryKind::ProFtpd => read_variable("ROWCAST_TEST_STOCK_FTP"),
        });
        let directory = tempfile::Builder::new().prefix("site").tempdir_in(server_directory.join("files")).unwrap();
        make_world_writable(directory.path());
        Self { kind, server_directory, directory }
    }

    pub fn read_server_setting(&self, name: &str) -> String {
        fs::read_to_string(self.server_directory.join(name)).unwrap().trim().to_owned()
    }

    pub fn get_scheme(&self) -> String {
        format!("{:?}", self.kind).to_lowercase()
    }

    pub fn get_port(&self) -> u16 {
        self.read_server_setting(&format!("{}.port", self.get_scheme().replace("sftp", "sshd"))).parse().unwrap()
    }

    /// Builds a server URI whose query consists only of `options`.
    pub fn build_uri_without_credentials(&self, options: &str) -> String {
        let user = if matches!(self.kind, DirectoryKind::Ftp | DirectoryKind::Ftps) { "" } else { "rowcast@" };
        let scheme = if matches!(self.kind, DirectoryKind::PureFtpd | DirectoryKind::ProFtpd) {
            "ftp".to_owned()
        } else {
            self.get_scheme()
        };
        let name = self.directory.path().file_name().unwrap().display();
        format!("{scheme}://{user}127.0.0.1:{}/{name}?{options}", self.get_port())
    }

    /// Builds a URI with the password and trust options that the server requires, followed by `options`.
    pub fn build_uri(&self, options: &str) -> String {
        let trust_options = match self.kind {
            DirectoryKind::Local => return format!("file://{}?{options}", self.directory.path().display()),
            DirectoryKind::Sftp => format!("knownHostsFile={}", self.server_directory.join("known_hosts").display()),
            DirectoryKind::Ftp | DirectoryKind::PureFtpd | DirectoryKind::ProFtpd => String::new(),
            DirectoryKind::Ftps => format!("caFile={}", self.server_directory.join("ca.pem").display()),
        };
        self.build_uri_without_credentials(&format!(
            "password=RAW({})&{trust_options}&{options}",
            self.read_server_setting("password")
        ))
    }

    pub fn resolve_path(&self, relative_path: &str) -> PathBuf {
        self.directory.path().join(relative_path)
    }

    /// Creates the file atomically, with permissions that allow the server to move it.
    pub fn write_file(&self, relative_path: &str, content: impl AsRef<[u8]>) -> PathBuf {
        let (path, temp_path) = (self.resolve_path(relative_path), self.resolve_path(".draft"));
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(&temp_path, content).unwrap();
        path.ancestors()
            .skip(1)
            .take_while(|directory| *directory != self.directory.path())
            .for_each(make_world_writable);
        make_world_writable(&temp_path);
        fs::rename(temp_path, &path).unwrap();
        path
    }
}

fn make_world_writable(path: &Path) {
    fs::set_permissions(path, fs::Permissions::from_mode(0o777)).unwrap();
}

pub fn build_config(uri: &str, api: &MockApi, extra_settings: &str) -> String {
    format!(
        "name = rows\ninterval = 200 ms\nsource = {uri:?}\nsettle = 0\n{MAPPER}{}{extra_settings}\n",
        api.build_target_block("")
    )
}

pub fn create_listener_environment(uri: &str, extra_settings: &str) -> (TestEnvironment, MockApi) {
    let api = MockApi::new();
    (TestEnvironment::new(&build_config(uri, &api, extra_settings)), api)
}
