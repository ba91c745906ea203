//! Numbered test rows, a listener that sends them, and assertions for the delivery guarantee.

use std::collections::HashMap;
use std::fmt::Write;
use std::ops::Range;

use super::api::{MockApi, MockResponse, RecordedRequest};
use super::environment::TestEnvironment;

/// Maps every column, and orders the events by the session column `user`.
pub const MAPPER: &str = "event-mapper {
    sessionId { type = name, value = user }
    scenarios { type = static, values = [welcome] }
    name { type = static, value = signup }
}
";

/// Returns the mapper of the examples in Herogi's documentation, with the original formatting.
pub fn build_herogi_mapper(params: &str) -> String {
    format!(
        r#"event-mapper {{
          sessionId {{
            type = name
            value = "username"
          }}
          scenarios {{
            type = static
            values = ["scenario1", "scenario2"]
          }}
          name {{
            type = static
            value = "registerEvent"
          }}
          {params}
        }}"#
    )
}

/// Configures a listener named `rows` on the directory `in`. `settings` contains the target and any other settings.
pub fn build_rows_listener(settings: &str) -> String {
    format!("name = rows\ninterval = 100 ms\ninputPath = in\narchivePath = archive\n{MAPPER}{settings}\n")
}

/// Returns CSV with the columns `id` and `user`. Rows are assigned round-robin to `user_count` users.
pub fn build_user_csv(ids: Range<usize>, user_count: usize) -> String {
    ids.fold("id,user\n".to_owned(), |mut text, id| {
        writeln!(text, "{id},u{}", id % user_count).unwrap();
        text
    })
}

/// Creates an environment with the `rows` listener, and `row_count` rows in `in/rows.csv`.
pub fn create_rows_environment(settings: &str, row_count: usize, user_count: usize) -> TestEnvironment {
    let environment = TestEnvironment::new(&build_rows_listener(settings));
    environment.write_file("in/rows.csv", build_user_csv(0..row_count, user_count));
    environment
}

pub fn parse_event_ids(request: &RecordedRequest) -> Vec<usize> {
    request.parse_events().iter().map(|event| event["data"]["id"].as_str().unwrap().parse().unwrap()).collect()
}

/// Returns the ids of the accepted events, in arrival order.
pub fn get_accepted_ids(api: &MockApi) -> Vec<usize> {
    api.get_event_values("/data/id").iter().map(|id| id.parse().unwrap()).collect()
}

#[track_caller]
pub fn assert_ids_delivered_once(api: &MockApi, expected_ids: impl IntoIterator<Item = usize>) {
    let mut count_differences: HashMap<usize, i64> = expected_ids.into_iter().map(|id| (id, -1)).collect();
    get_accepted_ids(api).into_iter().for_each(|id| *count_differences.entry(id).or_default() += 1);
    let mismatches: Vec<_> = count_differences.into_iter().filter(|(_, difference)| *difference != 0).collect();
    assert!(
        mismatches.is_empty(),
        "{} ids are missing (-1) or extra: {:?}",
        mismatches.len(),
        &mismatches[..mismatches.len().min(20)]
    );
}

/// Asserts that each session's ids arrived in ascending order, ignoring duplicates.
#[track_caller]
pub fn assert_sessions_in_order(api: &MockApi) {
    let (mut last_ids, mut seen_ids) = (HashMap::new(), std::collections::HashSet::new());
    for (session, id) in api.get_event_values("/sessionId").into_iter().zip(get_accepted_ids(api)) {
        if seen_ids.insert(id) {
            let previous_id = last_ids.insert(session.clone(), id);
            assert!(previous_id < Some(id), "in session {session}, id {id} arrived after id {previous_id:?}");
        }
    }
}

/// Returns short random strings of characters that are special in URLs, headers, JSON and templates.
pub fn generate_special_strings(string_count: usize, seed: u64) -> Vec<String> {
    const FRAGMENTS: [&str; 32] = [
        ".", "..", "/", "\\", "?", "#", "@", ":", "%", "%2e", "&", "=", ";", " ", "\r\n", "\0", "{id}", "}", "]", ",",
        "a", "b", "7", "é", "🙂", "+", "'", "\"", "<", "(", "$", "_",
    ];
    let mut random = fastrand::Rng::with_seed(seed);
    (0..string_count).map(|_| (0..random.usize(..5)).map(|_| random.choice(FRAGMENTS).unwrap()).collect()).collect()
}

/// Returns one JSON line for each entry of `texts`, with its index as `id`.
pub fn build_text_json_lines(texts: &[String]) -> String {
    texts.iter().enumerate().map(|(id, text)| format!("{}\n", serde_json::json!({"id": id, "text": text}))).collect()
}

/// Configures `api` to accept requests whose ids are all below `limit`, and to return 503 otherwise.
pub fn accept_ids_below(api: &MockApi, limit: usize) {
    api.set_handler(move |request| {
        if parse_event_ids(request).iter().all(|id| *id < limit) {
            MockResponse::new_ok()
        } else {
            MockResponse::from_status(503)
        }
    });
}

/// Returns the sorted `id` values of the dead letters.
pub fn list_dead_letter_ids(environment: &TestEnvironment) -> Vec<usize> {
    let dead_letters = environment.list_dead_letters();
    let mut ids: Vec<usize> =
        dead_letters.iter().map(|dead_letter| dead_letter["row"]["id"].as_str().unwrap().parse().unwrap()).collect();
    ids.sort();
    ids
}
