//! The example configurations for Segment and Mixpanel, against mocks that enforce each API's documented rules.

use std::io::Read;

use serde_json::{Value, json};

use crate::support::api::{MockApi, MockResponse, RecordedRequest};
use crate::support::environment::TestEnvironment;

/// Appends `extra_row_count` large rows to `sample`, so that delivery takes several requests.
fn build_orders_csv(sample: &str, extra_row_count: usize) -> String {
    let coupon = "C".repeat(1200);
    (0..extra_row_count).fold(sample.to_owned(), |csv, index| {
        csv + &format!("{},c-{index},1,{coupon},2026-05-03T00:00:00Z\n", 2000 + index)
    })
}

fn list_accepted_events(api: &MockApi, parse_events: fn(&RecordedRequest) -> Vec<Value>) -> Vec<Value> {
    api.get_requests().iter().filter(|request| request.status == 200).flat_map(parse_events).collect()
}

fn parse_segment_events(request: &RecordedRequest) -> Vec<Value> {
    request.parse_events()[0]["batch"].as_array().cloned().unwrap_or_default()
}

#[test]
fn segment_example_sends_valid_track_batches() {
    let api = MockApi::with_handler(|request| {
        // The credentials encode the write key `abc123`, the example in Segment's documentation.
        let request_head =
            (&*request.method, &*request.path, request.get_header("authorization"), request.get_header("content-type"));
        let is_valid_request = request_head == ("POST", "/v1/batch", "Basic YWJjMTIzOg==", "application/json")
            && request.body.len() <= 500_000;
        let is_track = |event: &Value| {
            event["type"] == "track"
                && event["event"].is_string()
                && event["userId"].as_str().is_some_and(|id| !id.is_empty())
        };
        MockResponse::from_status(if is_valid_request && parse_segment_events(request).iter().all(is_track) {
            200
        } else {
            400
        })
    });
    let environment = TestEnvironment::new(include_str!("../../../conf/examples/segment.conf"))
        .with_env("SEGMENT_URL", &api.get_base_url())
        .with_env("SEGMENT_WRITE_KEY", "abc123");
    let row_without_user = "9,,1,,2026-05-03T00:00:00Z\n";
    environment.write_file(
        "segment/inbox/orders.csv",
        build_orders_csv(include_str!("../../../conf/examples/segment/orders.csv"), 900) + row_without_user,
    );
    environment.run_once().assert_exit_code(3);
    let events = list_accepted_events(&api, parse_segment_events);
    assert!(api.get_requests().iter().all(|request| request.status == 200));
    assert_eq!((events.len(), environment.list_dead_letters().len()), (903, 1));
    assert!(events.contains(&json!({
        "type": "track", "event": "Order Completed", "userId": "c-17", "messageId": "order-1001",
        "timestamp": "2026-05-01T10:00:00Z", "properties": {"order_id": "1001", "revenue": 49.9, "coupon": "SPRING"},
    })));
}

fn parse_mixpanel_events(request: &RecordedRequest) -> Vec<Value> {
    let mut lines = String::new();
    flate2::read::GzDecoder::new(&request.body[..]).read_to_string(&mut lines).unwrap();
    lines.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

#[test]
fn mixpanel_example_sends_valid_gzip_import_batches() {
    let api = MockApi::with_handler(|request| {
        let request_head = ["authorization", "content-type", "content-encoding"].map(|name| request.get_header(name));
        let is_valid_request = request_head == ["Basic c3ZjOnN2Yy1zZWNyZXQ=", "application/x-ndjson", "gzip"]
            && request.path == "/import?strict=1&project_id=42";
        let is_valid = |event: &Value| {
            let properties = &event["properties"];
            event["event"].is_string()
                && properties["time"].is_u64()
                && properties["$insert_id"].as_str().is_some_and(|id| (1..=36).contains(&id.len()))
                && properties["distinct_id"].as_str().is_some_and(|id| id != "anonymous")
        };
        let events = parse_mixpanel_events(request);
        MockResponse::from_status(if is_valid_request && events.len() <= 2000 && events.iter().all(is_valid) {
            200
        } else {
            400
        })
    });
    let environment = TestEnvironment::new(include_str!("../../../conf/examples/mixpanel.conf"))
        .with_env("MIXPANEL_URL", &api.get_base_url())
        .with_env("MIXPANEL_PROJECT", "42")
        .with_env("MIXPANEL_USER", "svc")
        .with_env("MIXPANEL_SECRET", "svc-secret");
    let invalid_row = "9,anonymous,1,,2026-05-03T00:00:00Z\n";
    environment.write_file(
        "mixpanel/inbox/orders.csv",
        build_orders_csv(include_str!("../../../conf/examples/mixpanel/orders.csv"), 2500) + invalid_row,
    );
    environment.run_once().assert_exit_code(3);
    let events = list_accepted_events(&api, parse_mixpanel_events);
    assert_eq!((events.len(), environment.list_dead_letters().len()), (2503, 1));
    let properties =
        json!({"time": 1_777_698_900_000_u64, "distinct_id": "c-17", "$insert_id": "order-1003", "amount": 7.25});
    assert!(events.contains(&json!({"event": "Purchase", "properties": properties})));
}
