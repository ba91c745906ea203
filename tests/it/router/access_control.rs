//! Access control for the router API.

use rustix::process::Signal;

use super::*;

fn list_endpoints() -> Vec<String> {
    let routes = [("GET", ""), ("POST", ""), ("GET", "/a"), ("DELETE", "/a"), ("POST", "/oneshot"), ("GET", "/a/b")];
    [IMPORTS_PATH, EXPORTS_PATH]
        .iter()
        .flat_map(|path| routes.map(|(method, suffix)| format!("{method} {path}{suffix}")))
        .collect()
}

#[test]
fn api_is_disabled_until_configured_and_follows_reloads() {
    let unomi = Unomi::start_mock();
    let environment = TestEnvironment::new(&build_admin_block(""));
    let (agent, client) = RouterClient::start_agent(&environment);
    list_endpoints().iter().for_each(|endpoint| {
        assert_response_contains(client.send_request(endpoint, &[], ""), 404, "the router API is off")
    });
    environment.write_config(&build_config(&unomi, ""));
    agent.send_signal(Signal::HUP);
    environment.wait_for_log("reloaded");
    client.save_config(IMPORTS_PATH, &build_import("a", Some("file:files")));

    environment.write_config(&build_admin_block(""));
    agent.send_signal(Signal::HUP);
    environment.wait_for_log("removed import:a");
    client.send_resource_request("GET", IMPORTS_PATH, "a").assert_status(404);
    environment.write_config(&build_config(&unomi, ""));
    agent.send_signal(Signal::HUP);
    environment.wait_for_log("added import:a");
}

#[test]
fn every_endpoint_requires_router_credentials() {
    let unomi = Unomi::start_mock();
    let (environment, _agent, client) = start_router(&unomi, "");
    let invalid_credentials =
        ["router:", "router:only-for-the-client", "other:only-for-the-clients", ":"].map(encode_basic_auth);
    let other_credentials = [
        format!("Bearer {}", client.0.token),
        encode_basic_auth(&format!("karaf:{}", unomi.password)),
        "Basic !".into(),
    ];
    for endpoint in list_endpoints() {
        assert!(
            client
                .0
                .send_unauthenticated_request(&endpoint, &[])
                .assert_status(401)
                .get_header("www-authenticate")
                .starts_with("Basic ")
        );
        invalid_credentials.iter().chain(&other_credentials).for_each(|authorization| {
            _ = client.0.send_unauthenticated_request(&endpoint, &[("Authorization", authorization)]).assert_status(401)
        });
    }
    // A client that authenticates only after a challenge must receive the 401, even while it sends a large body.
    let large_body = encode_multipart(&[("file", &"x".repeat(9_000_000))]);
    HttpResponse::from_stream(http::send_request(
        client.0.port,
        &format!("POST {IMPORTS_PATH}/oneshot"),
        &[MULTIPART_HEADER],
        &large_body,
    ))
    .assert_status(401);
    assert!(!environment.resolve_path("state/uploads").exists());
    client.send_request("GET /api/listeners", &[], "").assert_status(401);
}

#[test]
fn cross_origin_requests_are_rejected_despite_valid_credentials() {
    let unomi = Unomi::start_mock();
    let (_environment, _agent, client) = start_router(&unomi, "");
    let saved_config = client.save_config(IMPORTS_PATH, &build_import("a", None));
    let (posted_config, upload_body) =
        (build_import("b", None).to_string(), encode_multipart(&[("importConfigId", "a"), ("file", "x,1")]));
    for cross_origin_header in
        [("Origin", "https://other.example"), ("Origin", "null"), ("Sec-Fetch-Site", "same-site")]
    {
        client
            .send_request(&format!("POST {IMPORTS_PATH}"), &[JSON_HEADER, cross_origin_header], &posted_config)
            .assert_status(403);
        client
            .send_request(
                &format!("POST {IMPORTS_PATH}/oneshot"),
                &[MULTIPART_HEADER, cross_origin_header],
                &upload_body,
            )
            .assert_status(403);
        client.send_request(&format!("DELETE {IMPORTS_PATH}/a"), &[cross_origin_header], "").assert_status(403);
        client.send_request(&format!("OPTIONS {IMPORTS_PATH}"), &[cross_origin_header], "").assert_status(403);
        assert_eq!(
            client
                .send_request(&format!("GET {IMPORTS_PATH}"), &[cross_origin_header], "")
                .get_header("access-control-allow-origin"),
            ""
        );
    }
    client
        .send_request(&format!("POST {IMPORTS_PATH}"), &[("Content-Type", "text/plain")], &posted_config)
        .assert_status(415);
    client.send_request(&format!("GET {IMPORTS_PATH}"), &[("Host", "rebound.example")], "").assert_status(421);
    assert_eq!((client.get_config(IMPORTS_PATH, ""), client.list_listener_names().len()), (json!([saved_config]), 0));
}

#[test]
fn check_reports_all_router_block_errors() {
    let block = "router {\n password = short\n folders = [\".\"]\n hosts = [\"*.example\"]\n unomi { user = a }\n}\n";
    TestEnvironment::new(&format!("{block}state.url = \"postgres://127.0.0.1/none\"\n"))
        .run_command(&["check", "--offline"])
        .assert_exit_code(2)
        .assert_output_contains("router: is served by the admin server, which is off")
        .assert_output_contains("router.user: missing")
        .assert_output_contains(":2: router.password: needs at least 12 characters")
        .assert_output_contains("application.conf, which a posted configuration could read or replace")
        .assert_output_contains(":4: router.hosts[0]")
        .assert_output_contains(":5: router.unomi.url: missing")
        .assert_output_contains("router.uploadPath: must be set when the state is shared");
}
