//! Parsing of every supported file format, including the variants that common applications produce.

mod cells;
mod csv;
mod fuzz;
mod headers;
mod json;
mod limits;
mod non_data;
mod reader_harness;
mod round_trip;
mod workbooks;
mod write;
mod xml;
mod zip_archives;

use serde_json::Value;

use crate::support::environment::{CommandOutput, TestEnvironment};
use crate::support::rows;

/// A target block for commands that send no requests.
const UNUSED_TARGET: &str = "target { url = \"http://127.0.0.1:9/event\" }";

/// Creates an environment that maps `user` to `sessionId` and sends every column, unless `settings` override that.
fn create_environment(settings: &str) -> TestEnvironment {
    TestEnvironment::new(&rows::build_rows_listener(&format!("{UNUSED_TARGET}\n{settings}")))
}

fn run_preview(settings: &str, name: &str, content: impl AsRef<[u8]>) -> CommandOutput {
    let environment = create_environment(settings);
    environment.write_file(name, content);
    environment.run_command(&["preview", "--file", name, "-n", "1000000"])
}

/// Previews a file for an `http` target that sends every column and maps none by name.
fn preview_all_columns(name: &str, content: &str) -> CommandOutput {
    let environment = TestEnvironment::new(
        "name = rows, inputPath = in, archivePath = archive\ntarget { type = http, url = \"http://127.0.0.1:9/\" }",
    );
    environment.write_file(name, content);
    environment.run_command(&["preview", "--file", name])
}

/// Returns the `data` of each previewed event in `output`, as one array.
fn extract_event_data(output: &CommandOutput) -> Value {
    output.parse_json_lines().iter_mut().map(|event| event["data"].take()).collect()
}

#[track_caller]
fn assert_parsed_rows(settings: &str, name: &str, content: impl AsRef<[u8]>, expected: &Value) {
    let output = run_preview(settings, name, &content);
    let content_prefix = content.as_ref()[..content.as_ref().len().min(200)].escape_ascii();
    assert_eq!(
        (output.exit_code, &extract_event_data(&output)),
        (0, expected),
        "{name}, {settings}: {content_prefix}\n{}",
        output.stderr
    );
}

/// Asserts that the preview prints no rows, and that its error contains `name` and each of `expected_fragments`.
#[track_caller]
fn assert_file_rejected(settings: &str, name: &str, content: impl AsRef<[u8]>, expected_fragments: &[&str]) {
    let output = expected_fragments.iter().fold(
        run_preview(settings, name, content).assert_exit_code(1).assert_output_contains(name),
        |output, fragment| output.assert_output_contains(fragment),
    );
    assert_eq!(output.stdout, "");
}
