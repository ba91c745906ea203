//! The `file` target.

mod crashes;
mod example;
mod existing_files;
mod row_encoding;
mod tables;

use std::fs;
use std::path::Path;

use crate::files::fixtures::{DirectoryFixture, DirectoryKind, test_each_directory_kind};
use crate::files::list_file_names;
use crate::support::environment::TestEnvironment;
use crate::support::rows::build_user_csv;
use crate::support::wait_until;

/// Builds a listener on the directory `in`, with `target_settings` appended to its target block.
fn build_config(destination: &str, target_settings: &str) -> String {
    let target = format!("target {{\n type = file\n destination = {destination:?}\n {target_settings}\n}}");
    format!("name = rows\ninterval = 100 ms\ninputPath = in\narchivePath = archive\n{target}\n")
}

fn create_environment(destination: &str, target_settings: &str) -> TestEnvironment {
    TestEnvironment::new(&build_config(destination, target_settings))
}

/// Delivers one input file.
#[track_caller]
fn deliver_input(environment: &TestEnvironment, input: impl AsRef<[u8]>) {
    environment.write_file("in/a.csv", input);
    environment.run_once().assert_exit_code(0);
}

fn read_text(path: impl AsRef<Path>) -> String {
    fs::read_to_string(path).unwrap_or_default()
}
