//! Tokens from a real Keystone. A request filter validates each with Keystone, as the FIWARE platform's proxy does.

use std::collections::HashSet;

use serde_json::{Value, json};

use super::{ID_MAPPER, create_environment};
use crate::support::api::{MockApi, MockResponse};
use crate::support::http::{self, HttpResponse};
use crate::support::orion::Orion;
use crate::support::rows::build_user_csv;
use crate::support::wait_until;

pub const PASSWORD: &str = "pass \"wörd\" 1";
const TOKENS_PATH: &str = "/v3/auth/tokens";

#[derive(Clone)]
pub struct Keystone {
    port: u16,
    admin_token: String,
}

impl Keystone {
    pub fn connect_as_admin() -> Self {
        let url =
            std::env::var("ROWCAST_TEST_KEYSTONE").expect("ROWCAST_TEST_KEYSTONE: see scripts/servers/keystone.sh");
        let url = url::Url::parse(&url).unwrap();
        let user = json!({"name": url.username(), "password": url.password(), "domain": {"id": "default"}});
        let identity = json!({"methods": ["password"], "password": {"user": user}});
        let body = json!({"auth": {"identity": identity, "scope": {"system": {"all": true}}}});
        let anonymous_client = Self { port: url.port().unwrap(), admin_token: String::new() };
        let admin_token = anonymous_client
            .send_request(&format!("POST {TOKENS_PATH}"), "", &body)
            .assert_status(201)
            .get_header("x-subject-token")
            .to_owned();
        Self { admin_token, ..anonymous_client }
    }

    pub fn get_url(&self) -> String {
        format!("http://127.0.0.1:{}", self.port)
    }

    fn send_request(&self, request_line: &str, subject_token: &str, body: &Value) -> HttpResponse {
        let headers = [
            ("X-Auth-Token", &*self.admin_token),
            ("X-Subject-Token", subject_token),
            ("Content-Type", "application/json"),
        ];
        let headers: Vec<_> = headers.into_iter().filter(|(_, value)| !value.is_empty()).collect();
        HttpResponse::from_stream(http::send_request(
            self.port,
            request_line,
            &headers,
            &if body.is_null() { String::new() } else { body.to_string() },
        ))
    }

    fn create_resource(&self, kind: &str, fields: Value) -> String {
        let response_body =
            self.send_request(&format!("POST /v3/{kind}s"), "", &json!({kind: fields})).assert_status(201).parse_json();
        response_body[kind]["id"].as_str().unwrap().to_owned()
    }

    /// Starts a fake broker that validates tokens, and whose service is a new domain. The user `loader` gets a role on
    /// that domain if `role_scope` is `domain`, and otherwise on its project `/parking`.
    pub fn start_protected_orion(&self, role_scope: &str) -> Orion {
        let mut orion = Orion::start_mock();
        orion.service = format!("city_{:08x}", fastrand::u32(..));
        let domain_id = self.create_resource("domain", json!({"name": orion.service}));
        let user =
            self.create_resource("user", json!({"name": "loader", "password": PASSWORD, "domain_id": domain_id}));
        let role = self.create_resource("role", json!({"name": orion.service}));
        let project_id = self.create_resource("project", json!({"name": "/parking", "domain_id": domain_id}));
        let scope_id = if role_scope == "domain" { domain_id } else { project_id };
        self.send_request(&format!("PUT /v3/{role_scope}s/{scope_id}/users/{user}/roles/{role}"), "", &Value::Null)
            .assert_status(204);
        let keystone = self.clone();
        orion.set_interceptor(move |request| {
            let build_rejection =
                |name| Some(MockResponse::from_status(401).with_body(json!({"name": name, "message": ""})));
            match keystone.send_request(
                &format!("GET {TOKENS_PATH}?nocatalog"),
                request.get_header("x-auth-token"),
                &Value::Null,
            ) {
                response if response.status != 200 => build_rejection("KEYSTONE_AUTHENTICATION_REJECTED"),
                response
                    if response.parse_json()["token"]["user"]["domain"]["name"]
                        == request.get_header("fiware-service") =>
                {
                    None
                }
                _ => build_rejection("TOKEN_DOES_NOT_MATCH_SERVICE"),
            }
        });
        orion
    }
}

fn build_keystone_settings(url: &str, password: &str, extra_settings: &str) -> String {
    format!(
        "servicePath = /parking\nkeystone {{ url = \"{url}\", user = loader, password = {}\n{extra_settings} }}\n",
        json!(password)
    )
}

fn collect_used_tokens(orion: &Orion) -> HashSet<String> {
    orion.get_requests().iter().map(|request| request.get_header("x-auth-token").to_owned()).collect()
}

#[test]
fn revoked_token_is_refreshed_once_without_delivery_errors() {
    let keystone = Keystone::connect_as_admin();
    let orion = keystone.start_protected_orion("domain");
    let target = build_keystone_settings(&keystone.get_url(), PASSWORD, "") + "batch.size = 10, concurrency = 4";
    let environment = create_environment(&orion, &target, ID_MAPPER, &build_user_csv(0..40, 3));
    let agent = environment.start_agent();
    wait_until("the first file is delivered", || orion.get_entity_count() == 40);
    let first_token = collect_used_tokens(&orion).into_iter().next().unwrap();
    keystone.send_request(&format!("DELETE {TOKENS_PATH}"), &first_token, &Value::Null).assert_status(204);
    environment.write_file("in/later.csv", build_user_csv(40..80, 3));
    wait_until("the second file is delivered", || orion.get_entity_count() == 80);
    agent.stop_process();
    assert_eq!(collect_used_tokens(&orion).len(), 2);
    assert!(orion.get_requests().iter().any(|request| request.status == 401));
    assert!(!environment.read_log().contains("returned 401") && environment.list_dead_letters().is_empty());
}

#[test]
fn check_detects_wrong_password_and_scope() {
    let keystone = Keystone::connect_as_admin();
    let orion = keystone.start_protected_orion("project");
    let run_check = |path: &str, password, extra_settings| {
        let url = keystone.get_url() + path;
        create_environment(
            &orion,
            &build_keystone_settings(&url, password, extra_settings),
            ID_MAPPER,
            &build_user_csv(0..1, 1),
        )
        .run_command(&["check"])
    };
    let failed_check_output = run_check("", "not-the-password", "scope = project")
        .assert_exit_code(1)
        .assert_output_contains("cannot get a token")
        .assert_output_contains("401");
    assert!(!failed_check_output.get_combined_output().contains("not-the-password"));
    run_check("/v3", PASSWORD, "").assert_exit_code(1).assert_output_contains("`scope = project`");
    run_check("/v3/", PASSWORD, "scope = project")
        .assert_exit_code(0)
        .assert_output_contains("issued a token")
        .assert_output_contains("lists its entities");
    run_check(TOKENS_PATH, PASSWORD, "scope = none").assert_exit_code(0);
}

/// Real Keystone tokens are valid for an hour, so this test uses a mock, whose clock is skewed by years.
#[test]
fn token_is_refreshed_according_to_issued_lifetime() {
    let (orion, mut issued_count) = (Orion::start_mock(), 0);
    let keystone = MockApi::with_handler(move |_| {
        issued_count += 1;
        let timestamps =
            json!({"issued_at": "2099-01-01T10:00:00.000000Z", "expires_at": "2099-01-01T10:00:00.400000Z"});
        MockResponse::from_status(201)
            .with_header("X-Subject-Token", format!("token-{issued_count}"))
            .with_body(json!({"token": timestamps}))
    });
    let target = build_keystone_settings(&keystone.get_base_url(), PASSWORD, "") + "batch.size = 1, rateLimit = 20";
    create_environment(&orion, &target, ID_MAPPER, &build_user_csv(0..30, 3)).run_once().assert_exit_code(0);
    assert!(collect_used_tokens(&orion).len() >= 3, "{:?}", collect_used_tokens(&orion));
}
