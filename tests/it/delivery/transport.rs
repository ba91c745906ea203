//! TLS, HTTP/2 and proxies.

use crate::support::api::MockApi;
use crate::support::rows::{self, assert_ids_delivered_once};
use crate::support::tls::CertificateAuthority;

/// Starts a TLS proxy for `api` with a certificate for `name` from a private CA. Returns its port and the CA's PEM.
fn start_tls_proxy(api: &MockApi, name: &str, protocol: &[u8]) -> (u16, String) {
    let authority = CertificateAuthority::new();
    (authority.start_tls_proxy(api.port, name, protocol, None), authority.to_pem())
}

#[test]
fn private_ca_is_trusted_only_with_ca_file() {
    let api = MockApi::new();
    let (port, authority) = start_tls_proxy(&api, "127.0.0.1", b"http/1.1");
    let build_target =
        |extra_settings: &str| format!("target {{ url = \"https://127.0.0.1:{port}/event\"\n{extra_settings} }}");
    let environment = rows::create_rows_environment(&build_target(""), 20, 20);
    environment.run_command(&["check"]).assert_exit_code(1).assert_output_contains("`caFile`");
    let agent = environment.start_agent();
    environment.wait_for_log("`caFile`");
    agent.stop_process();
    assert!(api.get_requests().is_empty() && environment.list_dead_letters().is_empty());

    environment.write_file("ca.pem", authority);
    environment.write_config(&rows::build_rows_listener(&build_target("caFile = ca.pem")));
    environment.run_command(&["check"]).assert_exit_code(0).assert_output_contains("over verified TLS");
    environment.run_once().assert_exit_code(0);
    assert_ids_delivered_once(&api, 0..20);
}

#[test]
fn certificate_with_mismatched_host_name_is_rejected() {
    let api = MockApi::new();
    let (port, authority) = start_tls_proxy(&api, "other.example", b"http/1.1");
    let environment = rows::create_rows_environment(
        &format!("target {{ url = \"https://127.0.0.1:{port}/\", caFile = ca.pem }}"),
        1,
        1,
    );
    environment.write_file("ca.pem", authority);
    environment.run_command(&["check"]).assert_exit_code(1).assert_output_contains("not valid for name");
}

#[test]
fn http2_is_used_when_server_supports_it() {
    let api = MockApi::new();
    let (port, authority) = start_tls_proxy(&api, "127.0.0.1", b"h2");
    let environment = rows::create_rows_environment(
        &format!("target {{ url = \"https://127.0.0.1:{port}/\", caFile = ca.pem }}"),
        99,
        9,
    );
    environment.write_file("ca.pem", authority);
    environment.run_once().assert_exit_code(0);
    assert_ids_delivered_once(&api, 0..99);
    assert!(
        api.get_requests().iter().all(|request| request.get_header("host").is_empty()),
        "HTTP/2 has no Host header"
    );
}

#[test]
fn requests_use_configured_proxy_and_credentials() {
    let (api, proxy) = (MockApi::new(), MockApi::new());
    let setting = format!("proxy = \"http://gate:keeper-pw@127.0.0.1:{}\"", proxy.port);
    rows::create_rows_environment(&api.build_target_block(&setting), 3, 3).run_once().assert_exit_code(0);
    assert_ids_delivered_once(&proxy, 0..3);
    assert_eq!(proxy.get_requests()[0].get_header("host"), format!("127.0.0.1:{}", api.port));
    assert_eq!(proxy.get_requests()[0].get_header("proxy-authorization"), "Basic Z2F0ZTprZWVwZXItcHc=");
    assert!(api.get_requests().is_empty());
}

#[test]
fn http_proxy_variable_applies_except_to_no_proxy_hosts() {
    for (exempt_hosts, expected_counts) in [("", (3, 0)), ("127.0.0.1", (0, 3))] {
        let (api, proxy) = (MockApi::new(), MockApi::new());
        rows::create_rows_environment(&api.build_target_block(""), 3, 3)
            .with_env("HTTP_PROXY", &proxy.get_base_url())
            .with_env("NO_PROXY", exempt_hosts)
            .run_once()
            .assert_exit_code(0);
        assert_eq!((proxy.get_event_count(), api.get_event_count()), expected_counts);
    }
}
