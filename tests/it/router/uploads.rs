//! `POST /cxs/importConfiguration/oneshot`.

use super::*;
use crate::files::list_file_names;
use crate::support::api::MockResponse;

fn build_oneshot_request_line() -> String {
    format!("POST {IMPORTS_PATH}/oneshot")
}

#[test]
fn acknowledged_uploads_survive_crash_and_are_imported_in_order() {
    let unomi = Unomi::start_mock();
    unomi.lock_server().set_interceptor(|_| Some(MockResponse::from_status(503)));
    let (environment, agent, client) = start_router(&unomi, "");
    client.save_config(IMPORTS_PATH, &with_field(build_import("../a b", None), "active", false));
    assert_eq!(client.upload_file("../a b", &unomi.qualify_emails("ann@,1\nbob@,1\n")).assert_status(200).body, "");
    let file_first_body =
        encode_multipart(&[("file", &unomi.qualify_emails("ann@,2")), ("other", "x"), ("importConfigId", "../a b")]);
    client.send_request(&build_oneshot_request_line(), &[MULTIPART_HEADER], &file_first_body).assert_status(200);
    agent.kill_process();
    let directory = environment.resolve_path("state/uploads/%2E%2E%2Fa%20b");
    assert_eq!(list_file_names(&directory).len(), 2);

    unomi.lock_server().set_interceptor(|_| None);
    let (_agent, client) = RouterClient::start_agent(&environment);
    let stored_config = client.wait_for_executions(2, IMPORTS_PATH, "..%2Fa%20b");
    assert_eq!([0, 1].map(|index| extract_row_counts(&stored_config["executions"][index])), [[2, 2, 0], [1, 1, 0]]);
    assert_eq!(unomi.list_profile_properties(), json!([{ "email": "ann@", "age": 2 }, { "email": "bob@", "age": 1 }]));
    wait_until("the uploads are deleted", || list_file_names(&directory).is_empty());
}

#[test]
fn invalid_upload_is_rejected_and_leaves_no_files() {
    let unomi = Unomi::start_mock();
    let (environment, _agent, client) = start_router(&unomi, "maxUpload = 3 MB");
    client.save_config(IMPORTS_PATH, &build_import("a", None));
    client.save_config(IMPORTS_PATH, &json!({ "itemId": "draft" }));
    assert_response_contains(client.upload_file("b", "x"), 404, "no import configuration");
    assert_response_contains(client.upload_file("draft", "x"), 400, "missing");
    assert_response_contains(client.upload_file("a", &"\n".repeat(3_000_001)), 413, "router.maxUpload");
    assert_response_contains(client.upload_file("a", &"\n".repeat(9_000_000)), 413, "router.maxUpload");
    assert_response_contains(
        client.send_request(&build_oneshot_request_line(), &[MULTIPART_HEADER], &encode_multipart(&[("file", "x")])),
        400,
        "a part is missing",
    );
    let duplicate_part_body = encode_multipart(&[("importConfigId", "a"), ("file", "x"), ("file", "y")]);
    assert_response_contains(
        client.send_request(&build_oneshot_request_line(), &[MULTIPART_HEADER], &duplicate_part_body),
        400,
        "two parts",
    );
    let complete_body = encode_multipart(&[("importConfigId", "a"), ("file", "ann@a.example,1\n")]);
    assert_response_contains(
        client.send_request(
            &build_oneshot_request_line(),
            &[MULTIPART_HEADER],
            &complete_body[..complete_body.len() - 20],
        ),
        400,
        "cannot be read",
    );
    assert_response_contains(
        client.send_request(&build_oneshot_request_line(), &[MULTIPART_HEADER], &"x".repeat(1_100_000)),
        400,
        "boundary is missing",
    );
    assert_response_contains(
        client.post_config(&format!("{IMPORTS_PATH}/oneshot"), &json!({})),
        400,
        "exportConfiguration/oneshot",
    );
    assert!(
        list_file_names(environment.resolve_path("state/uploads/.drafts")).is_empty()
            && client.list_listener_names().is_empty()
    );

    client.upload_file("a", &"\n".repeat(3_000_000)).assert_status(200);
    assert_eq!(extract_row_counts(&client.wait_for_executions(1, IMPORTS_PATH, "a")["executions"][0]), [0, 0, 0]);
}

#[test]
fn pending_upload_of_deleted_config_is_retained_and_not_imported_by_recreated_config() {
    let unomi = Unomi::start_mock();
    unomi.lock_server().set_interceptor(|_| Some(MockResponse::from_status(503)));
    let (environment, _agent, client) = start_router(&unomi, "");
    client.save_config(IMPORTS_PATH, &build_import("a", None));
    client.upload_file("a", &unomi.qualify_emails("ann@,1\n")).assert_status(200);
    client.send_resource_request("DELETE", IMPORTS_PATH, "a").assert_status(204);
    environment.wait_for_log("not imported in full are kept in");
    let log = environment.read_log();
    let retained_directory = log.split_once("are kept in ").unwrap().1.lines().next().unwrap();
    assert_eq!(list_file_names(retained_directory).len(), 1);

    unomi.lock_server().set_interceptor(|_| None);
    client.save_config(IMPORTS_PATH, &build_import("a", None));
    client.upload_file("a", &unomi.qualify_emails("bob@,2\n")).assert_status(200);
    client.wait_for_executions(1, IMPORTS_PATH, "a");
    assert_eq!(unomi.list_profile_properties(), json!([{ "email": "bob@", "age": 2 }]));
}
