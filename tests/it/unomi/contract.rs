//! The Unomi behavior that rowcast relies on. Run against a real server, these tests validate the fake.

use serde_json::{Value, json};

use crate::support::http::{self, HttpResponse};
use crate::support::unomi::Unomi;

#[test]
fn save_merges_properties_and_is_immediately_readable() {
    let unomi = Unomi::from_env();
    let id = unomi.create_profile(json!({ "email": "ann@", "city": "Oslo", "kids": 1, "o": { "a": 1 }, "l": [1, 2] }));
    unomi.save_profile(&id, json!({ "kids": null, "o": { "b": 2 }, "l": [3] }));
    let build_request_line = |method| format!("{method} /cxs/profiles/{id}");
    let expected = json!({ "email": unomi.qualify_emails("ann@"), "city": "Oslo", "o": { "a": 1, "b": 2 }, "l": [3] });
    assert_eq!(
        unomi.send_request(&build_request_line("GET"), Value::Null).assert_status(200).parse_json()["properties"],
        expected
    );
    for method in ["DELETE", "DELETE", "GET"] {
        unomi.send_request(&build_request_line(method), Value::Null).assert_status(204);
    }
}

#[test]
fn failures_return_204_except_for_authentication() {
    let unomi = Unomi::from_env();
    let profile = json!({ "itemId": unomi.domain, "itemType": "profile", "properties": { "age": "old" } });
    unomi.send_request("POST /cxs/profiles", profile).assert_status(204);
    unomi.send_request("GET /cxs/segments/no-such-segment", Value::Null).assert_status(204);
    unomi
        .send_request("POST /cxs/profiles/search", json!({ "scrollIdentifier": "gone", "scrollTimeValidity": "1m" }))
        .assert_status(204);
    HttpResponse::from_stream(http::send_request(unomi.port, "GET /cxs/profiles/anyone", &[], "")).assert_status(401);
}

#[test]
fn search_ignores_case_and_accents_and_defaults_to_ten_unfiltered_results() {
    let unomi = Unomi::from_env();
    (0..11).for_each(|_| _ = unomi.create_profile(json!({ "email": "José@" })));
    unomi.refresh_index();
    let value = unomi.qualify_emails("jOSE@");
    let parameters =
        json!({ "propertyName": "properties.email", "comparisonOperator": "equals", "propertyValue": value });
    let condition = json!({ "type": "profilePropertyCondition", "parameterValues": parameters });
    let search_profiles =
        |query| unomi.send_request("POST /cxs/profiles/search", query).assert_status(200).parse_json();
    assert_eq!(search_profiles(json!({ "condition": condition }))["totalSize"], 11);
    assert_eq!(search_profiles(json!({}))["list"].as_array().unwrap().len(), 10);
}
