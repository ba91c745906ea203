//! Rendering of the URL, header and body templates from a row.

use std::collections::HashSet;
use std::time::Duration;

use serde_json::json;

use super::{build_config, create_environment};
use crate::support::api::{MockApi, MockResponse};
use crate::support::environment::TestEnvironment;
use crate::support::rows;

fn format_dead_letter_reasons(environment: &TestEnvironment) -> String {
    environment
        .list_dead_letters()
        .iter()
        .map(|dead_letter| format!("{} {}\n", dead_letter["reason"], dead_letter["answer"]))
        .collect()
}

#[test]
fn row_values_fill_url_headers_and_typed_body() {
    let api = MockApi::new();
    let settings = r#"method = put
        headers { X-Tenant = "t-{tenant}", X-Fixed = yes, X-Absent = "{blank}" }
        body {
          id = "{id}", age = "{age:number}", vip = "{vip:boolean}", extra = "{extra:json}", none = "{blank:number}"
          seen = "{seen:epochSeconds}", text = "{{{name}}} is {age}", list = [1.50, true, null, "{name}"], zip = 007, empty {}
        }"#;
    let csv = "id,tenant,name,age,vip,extra,blank,seen\na/b c,x,\"O\"\"Neil & é\",034,yes,\"{\"\"k\"\":\n[1]}\",,2026-05-01\n";
    let environment = create_environment(&api, "/users/{id}?name={name}", settings, csv);
    let preview = environment.run_command(&["preview"]).assert_exit_code(0).parse_json_lines();
    environment
        .run_command(&["check"])
        .assert_exit_code(0)
        .assert_output_contains("PUT http://")
        .assert_output_contains("/users/{id}")
        .assert_output_contains("no row was sent");
    assert!(api.get_requests().is_empty());
    environment.run_once().assert_exit_code(0);

    let [request] = &api.get_requests()[..] else { panic!("{:?}", api.get_requests()) };
    assert_eq!((&*request.method, &*request.path), ("PUT", "/users/a%2Fb%20c?name=O%22Neil%20%26%20%C3%A9"));
    assert_eq!(
        ["x-tenant", "x-fixed", "content-type"].map(|name| request.get_header(name)),
        ["t-x", "yes", "application/json"]
    );
    assert!(!request.headers.contains_key("x-absent"));
    let body = concat!(
        r#"{"id":"a/b c","age":34,"vip":true,"extra":{"k":[1]},"none":null,"seen":1777593600,"#,
        r#""text":"{O\"Neil & é} is 034","list":[1.50,true,null,"O\"Neil & é"],"zip":"007","empty":{}}"#
    );
    assert_eq!(request.get_body_text(), body);
    let url = format!("{}{}", api.get_base_url(), request.path);
    assert_eq!(
        preview,
        [json!({"method": "PUT", "url": url, "headers": {"x-tenant": "t-x"}, "body": request.parse_events()[0]})]
    );
}

#[test]
fn default_body_contains_all_columns_with_original_types() {
    let api = MockApi::new();
    let environment = TestEnvironment::new(&build_config(&api.get_url(), "omitNulls = true"));
    environment
        .write_file("in/rows.jsonl", r#"{"n":12345678901234567890.10,"ok":false,"tags":["a"],"s":"7","gone":null}"#);
    environment.run_once().assert_exit_code(0);
    assert_eq!(
        api.get_requests()[0].get_body_text(),
        r#"{"n":12345678901234567890.10,"ok":false,"tags":["a"],"s":"7"}"#
    );
}

#[test]
fn invalid_template_value_dead_letters_only_its_row() {
    let api = MockApi::new();
    let settings = "headers { X-Note = \"{note}\" }\n body { n = \"{n:number}\" }\n required = [n]";
    let csv = "id,note,n\n..,a,1\n,a,1\n3,\"a\nX-Other: 1\",1\n4,a,1;5\n5,a,\n6,a,1\n";
    let environment = create_environment(&api, "/users/{id}/notes", settings, csv);
    environment.run_once().assert_exit_code(3);
    assert_eq!(api.get_requests().iter().map(|request| &*request.path).collect::<Vec<_>>(), ["/users/6/notes"]);
    let reasons = format_dead_letter_reasons(&environment);
    for reason in [". or ..", "path needs it", "line break", "which is not a number", "required value is empty"] {
        assert!(reasons.contains(reason), "{reason} in {reasons}");
    }
}

#[test]
fn delete_has_no_body_and_404_for_row_path_dead_letters_row() {
    let api =
        MockApi::with_handler(|request| MockResponse::from_status(if request.path == "/users/2" { 404 } else { 204 }));
    let environment = create_environment(&api, "/users/{id}", "method = DELETE", &rows::build_user_csv(0..5, 5));
    environment.run_once().assert_exit_code(3);
    assert_eq!(api.get_requests().len(), 5);
    assert!(api.get_requests().iter().all(|request| request.method == "DELETE" && request.body.is_empty()));
    assert!(format_dead_letter_reasons(&environment).contains("404") && environment.list_dead_letters().len() == 1);
}

#[test]
fn batches_respect_max_size_and_are_grouped_by_url() {
    let api = MockApi::new();
    let settings =
        r#"batch { maxSize = 300 B, wrapper { api_key = wrapped-secret, data { rows = "{rows}" }, v = 2 } }"#;
    create_environment(&api, "/of/{user}", settings, &rows::build_user_csv(0..100, 2)).run_once().assert_exit_code(0);
    let mut ids = HashSet::new();
    for request in api.get_requests() {
        let body = &request.parse_events()[0];
        assert!(
            request.body.len() <= 300 && body["api_key"] == "wrapped-secret" && body["v"] == 2,
            "{}",
            request.get_body_text()
        );
        for row in body["data"]["rows"].as_array().unwrap() {
            assert_eq!(request.path, format!("/of/{}", row["user"].as_str().unwrap()));
            assert!(ids.insert(row["id"].to_string()));
        }
    }
    assert!(ids.len() == 100 && api.get_requests().len() <= 14, "{} requests", api.get_requests().len());
}

#[test]
fn rows_with_same_key_or_path_wait_for_retry_with_same_idempotency_key() {
    let user_ordering = "orderingKey = user";
    for (path, target_settings, listener_settings) in
        [("/rows", user_ordering, ""), ("/rows", "orderingKey = id", user_ordering), ("/users/{user}", "", "")]
    {
        let mut has_failed = false;
        let api = MockApi::with_handler(move |request| {
            match request.parse_events()[0]["id"] == "0" && !std::mem::replace(&mut has_failed, true) {
                true => MockResponse::from_status(502).with_delay(Duration::from_millis(200)),
                false => MockResponse::new_ok(),
            }
        });
        let environment = create_environment(
            &api,
            path,
            &format!("concurrency = 8\n{target_settings}"),
            &rows::build_user_csv(0..8, 2),
        );
        environment.write_config(&(environment.read_file("conf/application.conf") + listener_settings));
        environment.run_once().assert_exit_code(0);
        let requests: Vec<_> =
            api.get_requests().into_iter().filter(|request| request.parse_events()[0]["user"] == "u0").collect();
        assert_eq!(
            requests.iter().map(|request| request.parse_events()[0]["id"].clone()).collect::<Vec<_>>(),
            ["0", "0", "2", "4", "6"]
        );
        let keys: Vec<&str> = requests.iter().map(|request| request.get_header("idempotency-key")).collect();
        assert!(keys[0].len() == 32 && keys[0] == keys[1] && keys[1] != keys[2], "{keys:?}");
    }
}

#[test]
fn all_target_configuration_errors_are_reported() {
    let settings = r#"method = "two words"
        headers { Host = x }
        body { a = "{open", b = "n is {n:number}" }
        batch { wrapper { events = "{row}" } }
        auth { bearer = "", basic { user = u } }"#;
    let output = TestEnvironment::new(&build_config("http://{host}/x", settings))
        .run_command(&["check", "--offline"])
        .assert_exit_code(2);
    let expected = [
        "choose the host",
        "an HTTP method",
        "set by rowcast",
        "never closed",
        "whole value",
        "{rows}",
        "exactly one",
        "empty",
    ];
    expected.into_iter().fold(output, |output, text| output.assert_output_contains(text));
}

#[test]
fn unknown_placeholder_type_is_reported_and_body_secret_is_redacted() {
    let api = MockApi::new();
    let environment = create_environment(&api, "/x", "body { n = \"{id:integer}\" }", "id,user\n1,a\n");
    assert_ne!(environment.run_command(&["preview"]).assert_output_contains("id:integer").exit_code, 0);
    environment.write_config(&build_config(&api.get_url(), "body { writeKey = body-secret, id = \"{id}\" }"));
    assert_eq!(
        environment.run_command(&["preview"]).assert_exit_code(0).parse_json_lines(),
        [json!({"writeKey": "***", "id": "1"})]
    );
}

#[test]
fn arbitrary_text_round_trips_in_path_query_header_and_body_or_is_dead_lettered() {
    const ROW_COUNT: usize = 600;
    let (api, texts) = (MockApi::new(), rows::generate_special_strings(ROW_COUNT, 11));
    let settings = r#"headers { X-Note = "<{text}>" }, body { id = "{id}", whole = "{text}", within = ["<{text}>"] }"#;
    let environment = TestEnvironment::new(&build_config(
        &format!("{}/a/{{text}}/z?q={{text}}&last=1", api.get_base_url()),
        settings,
    ));
    environment.write_file("in/rows.jsonl", rows::build_text_json_lines(&texts));
    environment.write_config(&(environment.read_file("conf/application.conf") + "trim = false"));
    environment.run_once().assert_exit_code(3);
    for request in api.get_requests() {
        let body = &request.parse_events()[0];
        let text = &texts[body["id"].as_u64().unwrap() as usize];
        assert_eq!((&body["whole"], &body["within"]), (&json!(text), &json!([format!("<{text}>")])));
        assert_eq!(request.headers["x-note"].as_bytes(), format!("<{text}>").as_bytes());
        let url = url::Url::parse(&format!("{}{}", api.get_base_url(), request.path)).unwrap();
        let decode_segment = |part| percent_encoding::percent_decode_str(part).decode_utf8().unwrap();
        assert_eq!(url.path_segments().unwrap().map(decode_segment).collect::<Vec<_>>(), ["a", text, "z"]);
        assert_eq!(url.query_pairs().collect::<Vec<_>>(), [("q".into(), text.into()), ("last".into(), "1".into())]);
    }
    assert_eq!(api.get_event_count() + environment.list_dead_letters().len(), ROW_COUNT);
    assert!(api.get_event_count() > ROW_COUNT / 2, "only {} rows were delivered", api.get_event_count());
}
