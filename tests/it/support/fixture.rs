//! Reads and writes the archives in `tests/states`, which contain a stopped agent's files for each format and scenario.
//! `CONTRIBUTING.md` describes how to generate them.

use std::path::{Path, PathBuf};
use std::process::Command;

use rowcast::state::FORMAT_VERSION;

use super::environment::{CommandOutput, TestEnvironment};

fn get_archive_path(format: u32, suffix: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join(format!("tests/states/format-{format}{suffix}.tar.gz"))
}

fn run_tar(environment: &TestEnvironment, mode: &str, archive: &Path, members: &[&str]) {
    let mut tar = Command::new("tar");
    tar.arg(mode).arg(archive).args(["--owner=0", "--group=0", "--numeric-owner", "--exclude=*token"]);
    CommandOutput::from_command(tar.arg("-C").arg(environment.get_root()).args(members)).assert_exit_code(0);
}

fn extract_archive(archive: &Path) -> TestEnvironment {
    let environment = TestEnvironment::new("");
    run_tar(&environment, "-xzf", archive, &[]);
    environment
}

pub fn extract_fixture(format: u32, suffix: &str) -> TestEnvironment {
    extract_archive(&get_archive_path(format, suffix))
}

/// Archives the `members` that `create_state` writes. Then runs `assert_resumes` on that archive and on the committed
/// archive of every format.
pub fn test_every_format(
    suffix: &str,
    members: &[&str],
    create_state: impl FnOnce(&TestEnvironment),
    assert_resumes: impl Fn(&TestEnvironment),
) {
    let mut writer = TestEnvironment::new("");
    if let Some(binary) = std::env::var_os("ROWCAST_FIXTURE_BINARY") {
        writer.binary = binary.into();
    }
    create_state(&writer);
    let new_archive = match std::env::var("ROWCAST_FIXTURE_FORMAT") {
        Ok(format) => get_archive_path(format.parse().unwrap(), suffix),
        Err(_) => writer.resolve_path("fixture.tar.gz"),
    };
    run_tar(&writer, "-czf", &new_archive, members);
    let committed_archives = (1..=FORMAT_VERSION).map(|format| get_archive_path(format, suffix));
    for archive in committed_archives.filter(|archive| *archive != new_archive).chain([new_archive.clone()]) {
        eprintln!("resuming from {}", archive.display());
        assert_resumes(&extract_archive(&archive));
    }
}

/// Returns the paths of all regular files in `directory`, recursively.
pub fn list_files(directory: &Path) -> Vec<PathBuf> {
    let paths = std::fs::read_dir(directory).into_iter().flatten().flatten().map(|entry| entry.path());
    paths.flat_map(|path| if path.is_file() { vec![path] } else { list_files(&path) }).collect()
}
