//! Credentials, tokens and client certificates.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use serde_json::json;

use super::{build_config, create_environment};
use crate::support::api::{MockApi, MockResponse, RecordedRequest};
use crate::support::environment::TestEnvironment;
use crate::support::rows::build_user_csv;
use crate::support::tls::CertificateAuthority;
use crate::support::wait_until;

/// Starts a server that issues `token-1`, `token-2` and so on, each valid for `lifetime_seconds`.
fn start_token_server(lifetime_seconds: f64) -> MockApi {
    let mut issued_count = 0;
    MockApi::with_handler(move |_| {
        issued_count += 1;
        MockResponse::new_ok().with_body(json!({"access_token": format!("token-{issued_count}"), "token_type": "Bearer", "expires_in": lifetime_seconds}))
    })
}

fn build_oauth2_settings(token_server: &MockApi, extra_settings: &str) -> String {
    let client = "clientId = \"row cast\", clientSecret = \"s3cret:&+\", scope = [read, write]";
    format!("concurrency = 16\nauth.oauth2 {{ tokenUrl = \"{}\", {client}\n{extra_settings} }}", token_server.get_url())
}

fn parse_token_number(request: &RecordedRequest) -> usize {
    request.get_header("authorization").strip_prefix("Bearer token-").unwrap().parse().unwrap()
}

#[test]
fn static_credentials_are_sent_in_header_or_query_and_never_logged() {
    let cases = [
        ("basic { user = ann, password = top-secret }", "authorization", "Basic YW5uOnRvcC1zZWNyZXQ=", "/x?a=1"),
        ("bearer = top-secret", "authorization", "Bearer top-secret", "/x?a=1"),
        ("apiKey { header = X-Api-Key, value { file = key.txt } }", "x-api-key", "top-secret", "/x?a=1"),
        ("apiKey { query = k, value = top-secret }", "authorization", "", "/x?a=1&k=top-secret"),
    ];
    for (auth, header, value, path) in cases {
        let api = MockApi::with_handler(|_| MockResponse::from_status(401).with_body("top-secret is not known"));
        let environment = create_environment(&api, "/x?a=1", &format!("auth {{ {auth} }}"), &build_user_csv(0..1, 1));
        environment.write_file("key.txt", "top-secret\n");
        let agent = environment.start_agent();
        environment.wait_for_log("*** is not known. Fix: correct the target's `auth`");
        agent.stop_process();
        assert_eq!((api.get_requests()[0].get_header(header), &*api.get_requests()[0].path), (value, path));
        assert!(!environment.read_log().contains("top-secret") && environment.list_dead_letters().is_empty());
    }
}

#[test]
fn token_is_shared_by_all_rows_and_refreshed_once_after_401() {
    let (token_server, mut request_count) = (start_token_server(3600.0), 0);
    let api = MockApi::with_handler(move |request| {
        request_count += 1;
        MockResponse::from_status(if request_count > 100 && parse_token_number(request) == 1 { 401 } else { 200 })
    });
    let environment =
        create_environment(&api, "/x", &build_oauth2_settings(&token_server, ""), &build_user_csv(0..300, 300));
    environment.run_once().assert_exit_code(0);
    assert_eq!((api.get_event_count(), token_server.get_requests().len()), (300, 2));
    assert!(!environment.read_log().contains("returned 401"), "a token refresh must not be logged as an error");
    let token_request = &token_server.get_requests()[0];
    assert_eq!(token_request.get_body_text(), "grant_type=client_credentials&scope=read+write");
    // row+cast:s3cret%3A%26%2B
    assert_eq!(token_request.get_header("authorization"), "Basic cm93K2Nhc3Q6czNjcmV0JTNBJTI2JTJC");
}

#[test]
fn token_is_refreshed_before_expiry() {
    let (token_server, max_token_number) = (start_token_server(0.4), Arc::new(AtomicUsize::new(0)));
    let shared_max_token_number = max_token_number.clone();
    let api = MockApi::with_handler(move |request| {
        shared_max_token_number.fetch_max(parse_token_number(request), SeqCst);
        MockResponse::new_ok()
    });
    let settings = format!("rateLimit = 20\n{}", build_oauth2_settings(&token_server, "clientAuth = body"));
    create_environment(&api, "/x", &settings, &build_user_csv(0..30, 30)).run_once().assert_exit_code(0);
    assert!(max_token_number.load(SeqCst) >= 3, "{max_token_number:?}");
    assert!(
        token_server.get_requests()[0].get_body_text().ends_with("&client_id=row+cast&client_secret=s3cret%3A%26%2B")
    );
}

#[test]
fn rejected_client_credentials_hold_delivery_until_accepted() {
    let (token_server, api) = (
        MockApi::with_handler(|_| MockResponse::from_status(400).with_body(json!({"error": "invalid_client"}))),
        MockApi::new(),
    );
    let environment =
        create_environment(&api, "/x", &build_oauth2_settings(&token_server, ""), &build_user_csv(0..40, 40));
    environment
        .run_command(&["check"])
        .assert_exit_code(1)
        .assert_output_contains("cannot get a token")
        .assert_output_contains("invalid_client")
        .assert_output_contains("`clientSecret`");
    let agent = environment.start_agent();
    environment.wait_for_log("invalid_client");
    assert!(api.get_requests().is_empty() && environment.list_dead_letters().is_empty());
    token_server.set_handler(|_| MockResponse::new_ok().with_body(json!({"access_token": "token-1"})));
    api.wait_for_events(40);
    agent.stop_process();
    environment.run_command(&["check"]).assert_exit_code(0).assert_output_contains("issued a token");
}

#[test]
fn client_certificate_authenticates_mutual_tls() {
    let (api, server_ca, client_ca) = (MockApi::new(), CertificateAuthority::new(), CertificateAuthority::new());
    let url = format!(
        "https://127.0.0.1:{}/x",
        server_ca.start_tls_proxy(api.port, "127.0.0.1", b"http/1.1", Some(&client_ca))
    );
    let environment = TestEnvironment::new(&build_config(&url, "caFile = ca.pem"));
    environment.write_file("ca.pem", server_ca.to_pem());
    environment.write_file("in/rows.csv", build_user_csv(0..5, 5));
    environment
        .run_command(&["check"])
        .assert_exit_code(1)
        .assert_output_contains("TLS to")
        .assert_output_contains("client certificate");

    let (certificate, key) = client_ca.issue_certificate("loader");
    environment.write_file("client.pem", certificate.pem());
    environment.write_file("client.key", key.serialize_pem());
    environment
        .write_config(&build_config(&url, "caFile = ca.pem, clientCertificate = client.pem, clientKey = client.key"));
    environment.run_once().assert_exit_code(0);
    assert_eq!(api.get_event_count(), 5);
}

#[test]
fn secret_variable_is_redacted_in_path_body_and_wrapper() {
    let api = MockApi::with_handler(|request| {
        MockResponse::from_status(400).with_body(format!("{} {}", request.path, request.get_body_text()))
    });
    let settings = r#"url = ${target.url}${HOOK_TOKEN}
                      body { k = ${BODY_KEY} }, batch.wrapper { key = ${KEY}, events = "{rows}" }"#;
    let environment = create_environment(&api, "/hook/", settings, &build_user_csv(0..1, 1));
    let environment = environment
        .with_env("HOOK_TOKEN", "hush-path")
        .with_env("BODY_KEY", "hush-body")
        .with_env("KEY", "hush-wrapper");
    for output in [
        environment.run_command(&["check"]),
        environment.run_command(&["preview"]).assert_exit_code(0),
        environment.run_once().assert_exit_code(3),
    ] {
        assert!(!(output.stdout.clone() + &output.stderr).contains("hush"), "{}{}", output.stdout, output.stderr);
    }
    let request = api.get_requests().pop().unwrap();
    assert_eq!(request.path, "/hook/hush-path");
    assert_eq!(request.get_body_text(), r#"{"key":"hush-wrapper","events":[{"k":"hush-body"}]}"#);
    assert!(!(environment.read_log() + &environment.list_dead_letters()[0].to_string()).contains("hush"));
}

#[test]
fn forbidden_response_refreshes_token_once() {
    let token_server = start_token_server(3600.0);
    let api = MockApi::with_handler(|request| {
        MockResponse::from_status(if parse_token_number(request) == 1 { 403 } else { 200 })
    });
    let environment =
        create_environment(&api, "/x", &build_oauth2_settings(&token_server, ""), &build_user_csv(0..50, 50));
    environment.run_once().assert_exit_code(0);
    assert_eq!((token_server.get_requests().len(), api.get_event_count()), (2, 50));

    api.set_handler(|_| MockResponse::from_status(403));
    environment.write_file("in/later.csv", build_user_csv(50..51, 1));
    let (earlier_count, _agent) = (api.get_requests().len(), environment.start_agent());
    wait_until("the held row is retried", || api.get_requests().len() >= earlier_count + 3);
    assert_eq!(token_server.get_requests().len(), 4, "expected one token at startup and one refresh");
}

#[test]
fn each_resource_is_sent_as_separate_parameter() {
    let (token_server, api) = (start_token_server(3600.0), MockApi::new());
    create_environment(
        &api,
        "/x",
        &build_oauth2_settings(&token_server, r#"resource = ["urn:a", "urn:b"]"#),
        &build_user_csv(0..1, 1),
    )
    .run_once()
    .assert_exit_code(0);
    let expected_form = "grant_type=client_credentials&scope=read+write&resource=urn%3Aa&resource=urn%3Ab";
    assert_eq!(token_server.get_requests()[0].get_body_text(), expected_form);
}

#[test]
fn html_response_from_token_url_is_reported() {
    let (token_server, api) =
        (MockApi::with_handler(|_| MockResponse::new_ok().with_body("<html>Sign in</html>")), MockApi::new());
    let environment =
        create_environment(&api, "/x", &build_oauth2_settings(&token_server, ""), &build_user_csv(0..1, 1));
    environment
        .run_command(&["check"])
        .assert_exit_code(1)
        .assert_output_contains("with an HTML page")
        .assert_output_contains("`tokenUrl`");
}
