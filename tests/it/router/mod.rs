//! The Unomi router's REST API, tested through HTTP requests like those of its clients.

mod access_control;
mod allowlist;
mod encryption;
mod examples;
mod exports;
mod imports;
mod shared_configs;
mod stored_state;
mod uploads;

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value, json};

use crate::files::fixtures::DirectoryFixture;
use crate::support::environment::{ChildProcess, TestEnvironment};
use crate::support::http::{self, AdminClient, HttpResponse, build_admin_block};
use crate::support::unomi::Unomi;
use crate::support::wait_until;

const PASSWORD: &str = "only-for-the-clients";
pub const IMPORTS_PATH: &str = "/cxs/importConfiguration";
const EXPORTS_PATH: &str = "/cxs/exportConfiguration";
const JSON_HEADER: (&str, &str) = ("Content-Type", "application/json");
pub const MULTIPART_HEADER: (&str, &str) = ("Content-Type", "multipart/form-data; boundary=cut-here");

/// Builds a `router` block for `unomi` that allows the directory `files`, with `settings` appended.
pub fn build_config(unomi: &Unomi, settings: &str) -> String {
    let credential_settings =
        format!("user = router\n password = {PASSWORD}\n unomi {{ {} }}", unomi.build_connection_settings());
    format!("{}router {{\n {credential_settings}\n folders = [files]\n {settings}\n}}\n", build_admin_block(""))
}

/// Builds the settings that allow posted configurations to use the server of `fixture`, and port 2 on its host.
fn build_allowlist_settings(fixture: &DirectoryFixture) -> String {
    let (port, known_hosts) = (fixture.get_port(), fixture.server_directory.join("known_hosts"));
    format!("hosts = [\"127.0.0.1:{port}\", \"127.0.0.1:2\"]\n keyFiles = [{known_hosts:?}]")
}

pub fn start_router(unomi: &Unomi, settings: &str) -> (TestEnvironment, ChildProcess, RouterClient) {
    let environment = TestEnvironment::new(&build_config(unomi, settings));
    let (agent, client) = RouterClient::start_agent(&environment);
    (environment, agent, client)
}

/// Builds an active import of `email,age` lines. Its type is `oneshot` if `source` is `None`.
pub fn build_import(id: &str, source: Option<&str>) -> Value {
    json!({
        "itemId": id, "itemType": "importConfig", "configType": if source.is_some() { "recurrent" } else { "oneshot" },
        "properties": { "source": source, "mapping": { "email": 0, "age": 1 } },
        "mergingProperty": "email", "overwriteExistingProfiles": true, "active": true,
    })
}

/// Builds an active export of `age,firstName` lines. Its type is `oneshot` if `destination` is `None`.
fn build_export(id: &str, segment: &str, destination: Option<&str>) -> Value {
    json!({
        "itemId": id, "configType": if destination.is_some() { "recurrent" } else { "oneshot" }, "active": true,
        "properties": {
            "destination": destination, "period": "2m30s", "segment": segment, "mapping": { "0": "age", "1": "firstName" },
        },
    })
}

pub fn with_field(mut configuration: Value, field: &str, value: impl Into<Value>) -> Value {
    configuration[field] = value.into();
    configuration
}

fn encode_basic_auth(credentials: &str) -> String {
    format!("Basic {}", BASE64_STANDARD.encode(credentials))
}

pub fn encode_multipart(parts: &[(&str, &str)]) -> String {
    let encode_part = |(name, content): &(&str, &str)| {
        format!(
            "--cut-here\r\nContent-Disposition: form-data; name=\"{name}\"; filename=\"../../x\"\r\n\r\n{content}\r\n"
        )
    };
    parts.iter().map(encode_part).collect::<String>() + "--cut-here--\r\n"
}

/// Returns the total, success and failure counts of `execution`.
fn extract_row_counts(execution: &Value) -> [u64; 3] {
    ["totalLinesNb", "successCount", "failureCount"].map(|field| execution[field].as_u64().unwrap())
}

#[track_caller]
fn assert_response_contains(response: HttpResponse, status: u16, text: &str) {
    let body = response.assert_status(status).body;
    assert!(body.contains(text), "expected {text:?} in {body}");
}

pub struct RouterClient(AdminClient);

impl RouterClient {
    pub fn start_agent(environment: &TestEnvironment) -> (ChildProcess, Self) {
        let agent = environment.start_agent();
        (agent, Self::connect_to_agent(environment))
    }

    pub fn connect_to_agent(environment: &TestEnvironment) -> Self {
        Self(AdminClient::from_environment(environment))
    }

    fn send_request(&self, request_line: &str, headers: &[(&str, &str)], body: &str) -> HttpResponse {
        HttpResponse::from_stream(self.start_request(request_line, headers, body))
    }

    pub fn start_request(&self, request_line: &str, headers: &[(&str, &str)], body: &str) -> std::net::TcpStream {
        let authorization = encode_basic_auth(&format!("router:{PASSWORD}"));
        http::send_request(self.0.port, request_line, &[headers, &[("Authorization", &authorization)]].concat(), body)
    }

    fn send_resource_request(&self, method: &str, path: &str, id: &str) -> HttpResponse {
        self.send_request(&format!("{method} {path}/{id}"), &[], "")
    }

    fn post_config(&self, path: &str, configuration: &Value) -> HttpResponse {
        self.send_request(&format!("POST {path}"), &[JSON_HEADER], &configuration.to_string())
    }

    #[track_caller]
    pub fn save_config(&self, path: &str, configuration: &Value) -> Value {
        self.post_config(path, configuration).assert_status(200).parse_json()
    }

    #[track_caller]
    pub fn get_config(&self, path: &str, id: &str) -> Value {
        self.send_resource_request("GET", path, id).assert_status(200).parse_json()
    }

    pub fn upload_file(&self, id: &str, content: &str) -> HttpResponse {
        let body = encode_multipart(&[("importConfigId", id), ("file", content)]);
        self.send_request(&format!("POST {IMPORTS_PATH}/oneshot"), &[MULTIPART_HEADER], &body)
    }

    /// Waits until the configuration `id` has at least `execution_count` executions, and returns it.
    #[track_caller]
    pub fn wait_for_executions(&self, execution_count: usize, path: &str, id: &str) -> Value {
        let mut stored_config = Value::Null;
        wait_until(&format!("{id} has {execution_count} executions"), || {
            stored_config = self.get_config(path, id);
            stored_config["executions"].as_array().unwrap().len() >= execution_count
        });
        stored_config
    }

    fn list_listener_names(&self) -> Vec<String> {
        let response_body = self.0.send_request("GET /api/listeners").assert_status(200).parse_json();
        response_body["listeners"]
            .as_array()
            .unwrap()
            .iter()
            .map(|listener| listener["name"].as_str().unwrap().into())
            .collect()
    }
}
