//! The `http` target.

mod auth;
mod recipes;
mod requests;
mod responses;
mod retries;

use crate::support::api::MockApi;
use crate::support::environment::TestEnvironment;

fn build_config(url: &str, settings: &str) -> String {
    let listener = "name = rows\ninterval = 100 ms\ninputPath = in\narchivePath = archive";
    format!("{listener}\ntarget {{\n type = http\n url = \"{url}\"\n {settings}\n}}\n")
}

/// Creates an environment whose listener sends the rows of `csv` to `path` on `api`.
fn create_environment(api: &MockApi, path: &str, settings: &str, csv: &str) -> TestEnvironment {
    let environment = TestEnvironment::new(&build_config(&format!("{}{path}", api.get_base_url()), settings));
    environment.write_file("in/rows.csv", csv);
    environment
}
