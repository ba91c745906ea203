//! Tests that messages are validated as untrusted input, because any producer can write to the topic.

use super::broker::KafkaFixture;
use crate::support::api::MockApi;
use crate::support::environment::TestEnvironment;
use crate::support::orion::Orion;

fn create_sender(kafka: &KafkaFixture, settings: &str) -> TestEnvironment {
    TestEnvironment::new(&format!(
        "name = rows, inputPath = in, archivePath = archive\n{settings}\n{}",
        kafka.build_buffer_block("role = send")
    ))
}

/// Writes a message in the format of the first release.
fn write_row(kafka: &KafkaFixture, route: impl AsRef<[u8]>, body: &str) {
    kafka.write_message(&[("rowcast", b"rows"), ("rowcast-id", &[b'1'; 32]), ("rowcast-route", route.as_ref())], body);
}

#[test]
fn message_that_violates_http_templates_is_dead_lettered() {
    let (kafka, api, other_api) = (KafkaFixture::new(1), MockApi::new(), MockApi::new());
    let base_url = api.get_base_url();
    let invalid_routes = [
        format!("{}/users/1?v=\nt-a\n", other_api.get_base_url()),
        format!("{base_url}@127.0.0.1:{}/users/1?v=\nt-a\n", other_api.port),
        format!("{base_url}/admin/1?v=\nt-a\n"),
        format!("{base_url}/users/1/admin?v=\nt-a\n"),
        format!("{base_url}/users/%2E%2E?v=\nt-a\n"),
        format!("{base_url}/users/?v=\nt-a\n"),
        format!("{base_url}/users/1?v=1&admin=1\nt-a\n"),
        format!("{base_url}/users/1?v=\nt-a\rX-Admin: 1\n"),
        format!("{base_url}/users/1?v=\nt-a\nsecond\n"),
        format!("{base_url}/users/1?v=\nadmin\n"),
        format!("{base_url}/users/1?v=\n"),
        "not a URL\nt-a\n".to_owned(),
        "\nt-a\n".to_owned(),
        String::new(),
    ];
    invalid_routes.iter().for_each(|route| write_row(&kafka, route, "{}"));
    write_row(&kafka, b"\xff\n\xff\n", "{}");
    let valid_route = format!("{base_url}/users/%C3%A9%2F1?v=\nt-é\n");
    write_row(&kafka, &valid_route, r#"{}],"admin":[{}"#);
    write_row(&kafka, &valid_route, r#"{"id":1}"#);

    let settings = r#"type = http, headers.X-Tenant = "t-{tenant}", batch.wrapper.rows = "{rows}""#;
    let sender = create_sender(&kafka, &format!("target {{ url = \"{base_url}/users/{{id}}?v={{v}}\", {settings} }}"));
    sender.run_once().assert_exit_code(3);
    assert_eq!(sender.list_dead_letters().len(), invalid_routes.len() + 2);
    sender.run_command(&["dead-letters", "replay"]).assert_exit_code(3);
    let [request] = &api.get_requests()[..] else { panic!("expected one request: {:?}", api.get_requests()) };
    assert_eq!([&*request.path, request.get_body_text()], ["/users/%C3%A9%2F1?v=", r#"{"rows":[{"id":1}]}"#]);
    assert!(other_api.get_requests().is_empty());
}

#[test]
fn route_cannot_override_constant_url_and_binary_header_name_is_ignored() {
    let (kafka, api, other_api) = (KafkaFixture::new(1), MockApi::new(), MockApi::new());
    write_row(&kafka, format!("{}\n", other_api.get_url()), "{}");
    // SAFETY: rdkafka only copies the bytes of a header's name.
    #[allow(unsafe_code)]
    let binary_name = unsafe { String::from_utf8_unchecked(vec![0xff]) };
    kafka.write_message(&[(&binary_name, b"x"), ("rowcast", b"rows"), ("rowcast-id", b"2")], r#"{"id":2}"#);
    let sender = create_sender(&kafka, &api.build_target_block("type = http"));
    sender.run_once().assert_exit_code(3).assert_output_contains("does not match the target's `url`");
    assert_eq!(
        (api.get_requests().len(), api.get_requests()[0].get_body_text(), other_api.get_requests().len()),
        (1, r#"{"id":2}"#, 0)
    );
}

#[test]
fn message_cannot_escape_orion_service_path_or_change_action() {
    let (kafka, orion, entity) = (KafkaFixture::new(1), Orion::start_mock(), r#"{"id":"s1","type":"Spot"}"#);
    for route in ["/other", "/parkingother", "/parking/a\r\nX-Admin: 1", "", "/parking/north"] {
        write_row(&kafka, route, entity);
    }
    write_row(&kafka, "/parking/north", &format!(r#"{entity}],"actionType":"delete","entities":[{entity}"#));
    let sender =
        create_sender(&kafka, &(orion.build_target_block("servicePath = \"/parking\"") + "\nentity-mapper {}"));
    sender.run_once().assert_exit_code(3);
    assert_eq!(
        (sender.list_dead_letters().len(), orion.get_requests().len(), orion.get_entities("/parking/north").len()),
        (5, 1, 1)
    );
}
