//! 2xx responses that indicate failure, `response.rules` and `response.items`.

use std::collections::{HashMap, HashSet};
use std::io::Write;
use std::sync::{Arc, Mutex};

use flate2::Compression;
use flate2::write::{GzEncoder, ZlibEncoder};
use serde_json::{Value, json};

use super::{build_config, create_environment};
use crate::support::api::{MockApi, MockResponse, RecordedRequest};
use crate::support::environment::TestEnvironment;
use crate::support::rows::{self, build_user_csv, list_dead_letter_ids};

const ITEMS_SETTINGS: &str =
    r#"response.items { list = "body.items", failed = "item.status >= 300", retry = "item.status == 429" }"#;

fn parse_row_ids(request: &RecordedRequest) -> Vec<usize> {
    request.parse_events().iter().map(|row| row["id"].as_str().unwrap().parse().unwrap()).collect()
}

fn build_gzip_response(body: &str) -> MockResponse {
    let mut encoder = GzEncoder::new(Vec::new(), Compression::fast());
    encoder.write_all(body.as_bytes()).unwrap();
    MockResponse::new_ok().with_header("content-encoding", "gzip").with_body_bytes(encoder.finish().unwrap())
}

/// Sends one row for each response, and returns the indexes of the dead-lettered ones.
fn find_rejected_responses(settings: &str, responses: Vec<MockResponse>) -> Vec<usize> {
    let row_count = responses.len();
    let api = MockApi::with_handler(move |request| responses[parse_row_ids(request)[0]].clone());
    let environment = create_environment(&api, "/rows", settings, &build_user_csv(0..row_count, 1));
    environment.run_once().assert_exit_code(3);
    assert_eq!(api.get_requests().len(), row_count, "no row is retried");
    list_dead_letter_ids(&environment)
}

/// Asserts that `response` to a batch of two rows logs `expected_message`, and that both rows are sent again later.
#[track_caller]
fn assert_batch_is_held(settings: &str, response: MockResponse, expected_message: &str) {
    let api = MockApi::with_handler(move |_| response.clone());
    let environment =
        create_environment(&api, "/rows", &format!("batch.size = 2\n{settings}"), &build_user_csv(0..2, 2));
    let agent = environment.start_agent();
    environment.wait_for_log(expected_message);
    agent.stop_process();
    let recovered_api = MockApi::new();
    environment.write_config(&build_config(&recovered_api.get_url(), ""));
    environment.run_once().assert_exit_code(0);
    assert_eq!((recovered_api.get_event_count(), environment.list_dead_letters().len()), (2, 0));
}

#[test]
fn failure_flags_reject_row_in_any_encoding_and_content_type() {
    let mut deflate = ZlibEncoder::new(Vec::new(), Compression::fast());
    deflate.write_all(br#"{"ok":false}"#).unwrap();
    let utf16: Vec<u8> = "\u{feff}{\"ok\":false}".encode_utf16().flat_map(u16::to_le_bytes).collect();
    let failures = [
        MockResponse::from_status(207),
        MockResponse::new_ok().with_body(r#"{"ok":false,"error":"invalid_auth"}"#),
        MockResponse::from_status(202).with_header("content-type", "text/html").with_body("\n{ \"success\" : false }"),
        MockResponse::new_ok().with_header("content-type", "text/plain").with_body(r#"{"errors":true}"#),
        MockResponse::new_ok().with_body("\u{feff}{\"data\":null,\"errors\":[{\"message\":\"<html>\"}]}"),
        MockResponse::new_ok().with_body(json!({ "echo": "x".repeat(3 << 20), "ok": false })),
        MockResponse::new_ok().with_body("{\"ok\":true}\n{\"ok\":false}\n"),
        MockResponse::new_ok().with_body(r#"{"ok":false,"message":"trunca"#),
        MockResponse::new_ok().with_body_bytes(b"{\"message\":\"caf\xe9\",\"ok\":false}".to_vec()),
        MockResponse::new_ok().with_body_bytes(utf16),
        build_gzip_response(r#"{"ok":false}"#),
        MockResponse::new_ok().with_header("content-encoding", "deflate").with_body_bytes(deflate.finish().unwrap()),
    ];
    let successes = [
        MockResponse::from_status(204),
        MockResponse::from_status(202).with_header("retry-after", 3600),
        MockResponse::new_ok().with_body(r#"{"ok":true,"success":1,"errors":false}"#),
        MockResponse::new_ok().with_body(r#"{"errors":[ ],"data":{"ok":false,"errors":true},"note":"\"ok\":false"}"#),
        MockResponse::new_ok().with_body(r#"{"errors":null,"success":null}"#),
        MockResponse::new_ok().with_header("content-type", "text/html").with_body("OK"),
        MockResponse::new_ok().with_header("content-type", "text/html").with_body(r#"{"preview":"<p>Hello</p>"}"#),
        MockResponse::new_ok().with_body("<?xml version=\"1.0\"?><result><title>stored</title></result>"),
        MockResponse::new_ok().with_header("content-encoding", "UTF-8").with_body("stored"),
        MockResponse::new_ok().with_body("x".repeat(3 << 20)),
        build_gzip_response(r#"{"ok":true}"#),
    ];
    assert_eq!(find_rejected_responses("", [&failures[..], &successes].concat()), Vec::from_iter(0..failures.len()));
}

#[test]
fn partial_batch_failure_holds_delivery_and_suggests_response_items() {
    assert_batch_is_held("", MockResponse::from_status(207), "set `response.items`");
    assert_batch_is_held(
        "",
        MockResponse::new_ok().with_body(r#"{"success":false,"errors":[1]}"#),
        "set `response.items`",
    );
}

#[test]
fn html_response_holds_delivery_and_suggests_response_rules() {
    for response in [
        MockResponse::new_ok()
            .with_header("content-type", "application/json")
            .with_body("\n<!-- proxy --><!DOCTYPE HTML><p>Sign in"),
        MockResponse::new_ok()
            .with_header("content-type", "text/html")
            .with_body("Session expired<br/><a href=/login>Sign in</a>"),
        build_gzip_response("<?xml version=\"1.0\"?>\n<html lang=\"en\"></html>"),
    ] {
        assert_batch_is_held("", response, "accept it in `response.rules`");
    }
}

#[test]
fn unreadable_body_holds_delivery() {
    let brotli = MockResponse::new_ok()
        .with_header("content-encoding", "br")
        .with_body_bytes(b"\x0b\x05\x80{\"ok\":false}\x03".to_vec());
    assert_batch_is_held("", brotli, "cannot be decoded (Content-Encoding: br)");
    assert_batch_is_held(ITEMS_SETTINGS, build_gzip_response(&" ".repeat(65 << 20)), "larger than 64 MiB");
}

#[test]
fn first_matching_rule_applies_and_missing_field_does_not_match() {
    let settings = r#"response.rules = [
        { when = "headers['X-Result'] == 'invalid' || headers['x-reason'] == 'spam'", action = reject }
        { when = "status == 409", action = accept }
        { when = "body.error.code == 7 || body[0].code > 1.5", action = reject }
        { when = "body.error == 'duplicate'", action = accept }
        { when = "type(body) == string && (body.lowerAscii().contains('thanks') || math.abs(status) == 0)", action = accept }
    ]"#;
    let failures = [
        MockResponse::from_status(409).with_header("x-result", "invalid"),
        MockResponse::new_ok().with_header("X-Reason", "spam"),
        MockResponse::new_ok().with_body(r#"{"error":{"code":7}}"#),
        MockResponse::new_ok().with_body(r#"[{"code":2}]"#),
        MockResponse::new_ok().with_body(r#"{"ok":false,"error":"other"}"#),
        MockResponse::from_status(422),
    ];
    let successes = [
        MockResponse::from_status(409),
        MockResponse::from_status(204),
        MockResponse::new_ok().with_body("OK"),
        MockResponse::new_ok().with_body("[]"),
        MockResponse::new_ok().with_body(r#"{"error":null}"#),
        MockResponse::new_ok().with_body(r#"{"ok":false,"error":"duplicate"}"#),
        MockResponse::new_ok().with_body("<html>Thanks</html>"),
    ];
    let rejected_indexes = find_rejected_responses(settings, [&failures[..], &successes].concat());
    assert_eq!(rejected_indexes, Vec::from_iter(0..failures.len()));
}

#[test]
fn retry_rule_applies_to_events_target_with_same_idempotency_key() {
    let mut responses =
        vec![MockResponse::from_status(400), MockResponse::new_ok().with_body(r#"{"ok":false,"error":"ratelimited"}"#)];
    let api = MockApi::with_handler(move |_| responses.pop().unwrap_or_else(MockResponse::new_ok));
    let rule = r#"response.rules = [{ when = "body.error == 'ratelimited' || status == 400", action = retry }]"#;
    rows::create_rows_environment(&api.build_target_block(rule), 1, 1).run_once().assert_exit_code(0);
    let keys: Vec<String> =
        api.get_requests().iter().map(|request| request.get_header("idempotency-key").to_owned()).collect();
    assert_eq!(keys, [&*keys[0]; 3]);
}

#[test]
fn hold_rule_and_rule_evaluation_error_hold_delivery() {
    let hold_rule = r#"response.rules = [{ when = "status == 422", action = hold }]"#;
    assert_batch_is_held(hold_rule, MockResponse::from_status(422), "`response.rules[0]` matched");
    let failing_rule = r#"response.rules = [{ when = "body.failed > 0", action = reject }]"#;
    assert_batch_is_held(
        failing_rule,
        MockResponse::new_ok().with_body(r#"{"failed":"2"}"#),
        "`response.rules[0]` cannot be evaluated",
    );
}

#[test]
fn only_failed_items_are_retried_and_each_key_stays_in_order() {
    let stored_ids = Arc::new(Mutex::new(Vec::new()));
    let (store, mut attempt_counts, mut responses_by_key) = (stored_ids.clone(), HashMap::new(), HashMap::new());
    let api = MockApi::with_handler(move |request| {
        let process_row = |id: usize| {
            let attempt_count = *attempt_counts.entry(id).and_modify(|count| *count += 1).or_insert(1);
            match id % 50 {
                7 => json!({ "status": 400, "error": format!("invalid {id}") }),
                3 if attempt_count <= 2 => json!({ "status": 429 }),
                _ => {
                    store.lock().unwrap().push(id);
                    json!({ "status": 201 })
                }
            }
        };
        // As the Idempotency-Key draft requires, a completed request's response is replayed.
        let response = responses_by_key.entry(request.get_header("idempotency-key").to_owned()).or_insert_with(
            || json!({ "errors": true, "items": Value::from_iter(parse_row_ids(request).into_iter().map(process_row)) }),
        );
        MockResponse::from_status(207).with_body(response)
    });
    let environment = create_environment(
        &api,
        "/rows",
        &format!("batch.size = 40, orderingKey = user\n{ITEMS_SETTINGS}"),
        &build_user_csv(0..200, 30),
    );
    environment.run_once().assert_exit_code(3);
    let mut stored_ids = stored_ids.lock().unwrap().clone();
    assert!((0..30).all(|user| stored_ids.iter().filter(|id| *id % 30 == user).is_sorted()), "{stored_ids:?}");
    stored_ids.sort();
    assert_eq!(stored_ids, Vec::from_iter((0..200).filter(|id| id % 50 != 7)));
    assert_eq!(list_dead_letter_ids(&environment), [7, 57, 107, 157]);
    let responses: HashSet<Value> =
        environment.list_dead_letters().iter().map(|dead_letter| dead_letter["answer"].clone()).collect();
    assert!(responses.contains(&json!(r#"207 Multi-Status {"error":"invalid 57","status":400}"#)), "{responses:?}");
}

#[test]
fn list_of_failures_is_attributed_by_index() {
    let api = MockApi::with_handler(|request| {
        let failed_rows = parse_row_ids(request).into_iter().enumerate().filter(|(_, id)| [4, 13].contains(id));
        let errors: Vec<Value> = failed_rows.map(|(index, _)| json!({ "line": index + 1 })).collect();
        MockResponse::new_ok().with_body(if errors.is_empty() { json!({}) } else { json!({ "errors": errors }) })
    });
    let items = r#"response.items { list = "has(body.errors) ? body.errors : []", index = "item.line - 1" }"#;
    let environment = create_environment(
        &api,
        "/rows",
        &format!("batch.size = 10, orderingKey = user\n{items}"),
        &build_user_csv(0..30, 3),
    );
    environment.run_once().assert_exit_code(3);
    assert_eq!((list_dead_letter_ids(&environment), api.get_event_count()), (vec![4, 13], 30));
}

#[test]
fn item_list_not_matching_batch_holds_delivery() {
    let indexed_items = r#"response.items { list = "body.errors", index = "item.row" }"#;
    for (settings, body, expected_message) in [
        (ITEMS_SETTINGS, json!({}), "`response.items.list` cannot be evaluated"),
        (ITEMS_SETTINGS, json!({ "items": [{ "status": 201 }] }), "has 1 item for 2 rows"),
        (ITEMS_SETTINGS, json!({ "items": [{ "status": 201 }, {}] }), "`response.items.failed` cannot be evaluated"),
        (indexed_items, json!({ "errors": [{ "row": 2 }] }), "is 2, expected an integer from 0 to 1"),
    ] {
        assert_batch_is_held(settings, MockResponse::new_ok().with_body(body), expected_message);
    }
}

#[test]
fn invalid_response_block_is_configuration_error() {
    let settings = r#"response {
        rules = [{ when = "code == 1", action = accept }, { when = "status ==", action = drop }, { when = "nope(body)" }]
        items { failed = "item.failed" }
    }"#;
    TestEnvironment::new(&build_config("http://127.0.0.1:1/rows", settings))
        .run_command(&["check", "--offline"])
        .assert_exit_code(2)
        .assert_output_contains("rules[0].when: has the unknown variable `code`")
        .assert_output_contains("rules[1].when: is not a CEL expression")
        .assert_output_contains("one of accept, retry, reject, hold")
        .assert_output_contains("rules[2].when: has the unknown function `nope`")
        .assert_output_contains("rules[2].action: missing")
        .assert_output_contains("items.list: missing");
}
