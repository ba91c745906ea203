//! The Orion behavior that the other tests assume. Run against a real broker, these tests validate the fake.

use serde_json::{Value, json};

use crate::support::orion::Orion;

const UPDATE_ENDPOINT: &str = "POST /v2/op/update";

/// Sends `body` and returns the response status, followed by the error name if there is one.
fn send_update(orion: &Orion, headers: &[(&str, &str)], body: &str) -> String {
    let response = orion.send_request(UPDATE_ENDPOINT, headers, body);
    let error = serde_json::from_str::<Value>(&response.body).unwrap_or_default();
    format!("{} {}", response.status, error["error"].as_str().unwrap_or_default()).trim().to_owned()
}

fn build_batch(action: &str, entities: Value) -> String {
    json!({"actionType": action, "entities": entities}).to_string()
}

#[test]
fn malformed_entity_or_header_rejects_entire_batch() {
    let orion = Orion::from_env();
    let build_entity = |attribute: Value| json!({"id": "a", "x": attribute});
    let malformed_entities = [
        json!({"id": "a b"}),
        json!({"id": "a".repeat(257)}),
        json!({"id": "a", "type": ""}),
        json!({"id": "a", "é": {"value": 1}}),
        build_entity(json!(1)),
        build_entity(json!({"value": "O'Brien"})),
        build_entity(json!({"value": {"deep": ["a=b"]}})),
        build_entity(json!({"value": 1, "type": "a/b"})),
        build_entity(json!({"value": "2026-02-30", "type": "DateTime"})),
        build_entity(json!({"value": "2026-05-01T10:00:00.123456+03:00", "type": "DateTime"})),
        build_entity(json!({"value": "1,2", "type": "geo:json"})),
    ];
    for entity in malformed_entities {
        assert_eq!(
            send_update(&orion, &[], &build_batch("append", json!([{"id": "good"}, entity]))),
            "400 BadRequest",
            "{entity}"
        );
    }
    let valid_batch = build_batch("append", json!([{"id": "good"}]));
    let deep_service_path = "/a".repeat(11);
    for header in [
        ("Fiware-Service", "a-b"),
        ("Fiware-ServicePath", "a"),
        ("Fiware-ServicePath", "/a.b"),
        ("Fiware-ServicePath", &deep_service_path),
    ] {
        assert_eq!(send_update(&orion, &[header], &valid_batch), "400 BadRequest", "{header:?}");
    }
    assert_eq!(send_update(&orion, &[], &build_batch("append", json!([]))), "400 BadRequest");
    assert_eq!(send_update(&orion, &[], "{"), "400 ParseError");
    assert_eq!(send_update(&orion, &[], ""), "411 ContentLengthRequired");
    assert_eq!(send_update(&orion, &[], &(valid_batch.clone() + &" ".repeat(1 << 20))), "413 RequestEntityTooLarge");
    assert_eq!(
        send_update(&orion, &[("Content-Type", "application/x-ndjson")], &valid_batch),
        "415 UnsupportedMediaType"
    );
    assert!(orion.get_entities("/").is_empty());
}

#[test]
fn batch_is_applied_in_order_and_may_be_partially_applied() {
    let orion = Orion::from_env();
    let build_entity =
        |id: &str, entity_type: &str, value: i32| json!({"id": id, "type": entity_type, "x": {"value": value}});
    let steps = [
        ("update", json!([build_entity("a", "T", 0)]), "404 NotFound"),
        (
            "APPEND",
            json!([
                build_entity("a", "T", 1),
                build_entity("a", "T", 2),
                build_entity("b", "T", 1),
                build_entity("b", "U", 1)
            ]),
            "204",
        ),
        ("append", json!([{"id": "b", "x": {"value": 3}}]), "409 TooManyResults"),
        ("appendStrict", json!([build_entity("a", "T", 4)]), "422 Unprocessable"),
        ("appendStrict", json!([build_entity("a", "T", 5), build_entity("c", "T", 6)]), "422 PartialUpdate"),
        ("delete", json!([{"id": "b", "type": "T"}, {"id": "b", "type": "U"}]), "204"),
    ];
    for (action, entities, expected) in steps {
        assert_eq!(send_update(&orion, &[], &build_batch(action, entities)), expected, "{action}");
    }
    assert_eq!(
        orion.get_entities("/").values().map(|build_entity| build_entity["x"]["value"].clone()).collect::<Vec<_>>(),
        [2, 6]
    );
}
