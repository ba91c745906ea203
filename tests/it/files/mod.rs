//! File listeners: directory access and the file lifecycle. File formats are tested in `formats`.

pub mod archive;
mod camel;
mod claims;
mod commands;
mod concurrent_writers;
mod directories;
pub mod fault_proxy;
pub mod fixtures;
mod ftp_servers;
mod herogi;
mod overlap;
mod parsers;
mod remote;
mod scalability;
mod selection;

use std::fs::{self, File};
use std::io::Write;
use std::path::Path;
use std::time::{Duration, SystemTime};

use crate::support::api::{MockApi, MockResponse};
use crate::support::environment::{TestEnvironment, wait_for_poll};
use crate::support::rows::{self, accept_ids_below, build_user_csv};
use crate::support::wait_until;

/// Creates an environment with the input directory `in`, and its mock API.
fn create_inbox_environment(settings: &str) -> (TestEnvironment, MockApi) {
    let api = MockApi::new();
    let environment =
        TestEnvironment::new(&rows::build_rows_listener(&format!("{}{settings}", api.build_target_block(""))));
    fs::create_dir(environment.resolve_path("in")).unwrap();
    (environment, api)
}

/// Returns the sorted entry names of `directory`, or an empty list if it cannot be read.
pub fn list_file_names(directory: impl AsRef<Path>) -> Vec<String> {
    let entries = fs::read_dir(directory).into_iter().flatten();
    let mut names: Vec<_> = entries.map(|entry| entry.unwrap().file_name().to_string_lossy().into_owned()).collect();
    names.sort();
    names
}

/// Builds one CSV row for each of `ids`, without a header line.
fn build_headerless_csv(ids: std::ops::Range<usize>) -> String {
    build_user_csv(ids, 1).split_once('\n').unwrap().1.to_owned()
}

fn append_text(path: impl AsRef<Path>, text: &str) {
    File::options().append(true).open(path).unwrap().write_all(text.as_bytes()).unwrap();
}

fn set_file_age(path: impl AsRef<Path>, age_seconds: u64) {
    File::open(path).unwrap().set_modified(SystemTime::now() - Duration::from_secs(age_seconds)).unwrap();
}

#[track_caller]
fn wait_for_file(path: impl AsRef<Path>) {
    wait_until(&format!("{} exists", path.as_ref().display()), || path.as_ref().exists());
}
