//! Steps between the source and the mapping.

mod expressions;
mod lookup;
mod schemas;
mod split;
mod tables;

use serde_json::Value;

use crate::support::api::{MockApi, MockResponse, RecordedRequest};
use crate::support::environment::TestEnvironment;
use crate::support::rows;

/// Builds the inbox listener's configuration with `steps`, which has one step per line.
fn build_config(api: &MockApi, steps: &str) -> String {
    rows::build_rows_listener(&format!("{}steps = [\n{steps}\n]", api.build_target_block("batch { size = 200 }")))
}

fn create_environment(api: &MockApi, steps: &str, file: &str, content: impl AsRef<[u8]>) -> TestEnvironment {
    let environment = TestEnvironment::new(&build_config(api, steps));
    environment.write_file(&format!("in/{file}"), content);
    environment
}

/// Returns the `data` of each accepted event, sorted by its `id`.
fn list_event_data(api: &MockApi) -> Vec<Value> {
    let mut data: Vec<Value> = api.get_accepted_events().into_iter().map(|mut event| event["data"].take()).collect();
    data.sort_by_key(|data| data["id"].to_string());
    data
}

/// Returns each dead letter as `location: reason`, sorted.
fn list_dead_letter_reasons(environment: &TestEnvironment) -> Vec<String> {
    let format_line = |dead_letter: &Value| {
        format!("{}: {}", dead_letter["place"].as_str().unwrap(), dead_letter["reason"].as_str().unwrap())
    };
    let mut lines: Vec<String> = environment.list_dead_letters().iter().map(format_line).collect();
    lines.sort();
    lines
}

#[track_caller]
fn assert_dead_letters(environment: &TestEnvironment, expected: &[(&str, &str)]) {
    let lines = list_dead_letter_reasons(environment);
    let is_match = |(line, (location, expected_reason)): (&String, &(&str, &str))| {
        line.starts_with(location) && line.contains(expected_reason)
    };
    assert!(lines.len() == expected.len() && lines.iter().zip(expected).all(is_match), "{lines:#?}");
}

/// Returns the product id in the path of a lookup request.
fn get_product_id(request: &RecordedRequest) -> &str {
    request.path.strip_prefix("/products/").unwrap()
}

fn build_product_response(request: &RecordedRequest) -> MockResponse {
    let byte_order_mark = if get_product_id(request).ends_with('1') { "\u{feff}" } else { "" };
    MockResponse::new_ok()
        .with_body(format!(r#"{byte_order_mark}{{"seller":{{"name":"seller of {}"}}}}"#, get_product_id(request)))
}

/// Builds a `lookup` step that fetches `seller` by `column`, with `settings` appended.
fn build_lookup_step(lookup_api: &MockApi, column: &str, settings: &str) -> String {
    let url = format!("{}/products/{{{column}}}", lookup_api.get_base_url());
    format!("{{ lookup {{\n url = \"{url}\"\n fields {{ seller = \"/seller/name\" }}\n {settings}\n}} }}\n")
}
