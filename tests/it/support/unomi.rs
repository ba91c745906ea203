//! An Apache Unomi fixture, backed by a strict mock or a real server.
//!
//! With `ROWCAST_TEST_UNOMI=http://karaf:karaf@127.0.0.1:8181`, `Unomi::from_env` uses that server. Tests share it, so
//! each test uses email addresses in a unique domain. The data that tests create there is not deleted.

mod index;
mod server;

use std::sync::{Arc, Mutex, MutexGuard};

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value, json};
pub use server::UnomiServer;

use super::api::MockApi;
use super::http::{self, HttpResponse};
use super::wait_until;

pub struct Unomi {
    pub port: u16,
    /// The unique email domain of this test, such as `t1a2b3c4d.example`.
    pub domain: String,
    user: String,
    pub password: String,
    mock: Option<(MockApi, Arc<Mutex<UnomiServer>>)>,
}

impl Unomi {
    /// Uses the real server if `ROWCAST_TEST_UNOMI` is set, and otherwise starts the mock.
    pub fn from_env() -> Self {
        let Ok(url) = std::env::var("ROWCAST_TEST_UNOMI") else { return Self::start_mock() };
        let url = url::Url::parse(&url).ok().filter(|url| url.host_str() == Some("127.0.0.1"));
        let url = url.expect("ROWCAST_TEST_UNOMI should be http://USER:PASSWORD@127.0.0.1:PORT");
        Self::new(url.port().unwrap(), url.username(), url.password().unwrap(), None)
    }

    /// Always uses the mock, for tests that inspect requests or inject delays or faults.
    pub fn start_mock() -> Self {
        let (user, password) = ("karaf", "k4raf-secret");
        let server = Arc::new(Mutex::new(UnomiServer::new(build_basic_authorization(user, password))));
        let handler_server = server.clone();
        let api = MockApi::with_handler(move |request| handler_server.lock().unwrap().handle_request(request));
        Self::new(api.port, user, password, Some((api, server)))
    }

    fn new(port: u16, user: &str, password: &str, mock: Option<(MockApi, Arc<Mutex<UnomiServer>>)>) -> Self {
        let domain = format!("t{:08x}.example", fastrand::u32(..));
        Self { port, domain, user: user.into(), password: password.into(), mock }
    }

    /// Returns the `url`, `user` and `password` settings for this server.
    pub fn build_connection_settings(&self) -> String {
        format!("url = \"http://127.0.0.1:{}\"\n user = {}\n password = \"{}\"\n", self.port, self.user, self.password)
    }

    /// Returns a `target` block for this server that includes `settings`.
    pub fn build_target_block(&self, settings: &str) -> String {
        format!("target {{\n type = unomi\n {} {settings}\n}}\n", self.build_connection_settings())
    }

    /// Appends `domain` to each email address in `text`: `ann@` becomes `ann@t1a2b3c4d.example`.
    pub fn qualify_emails(&self, text: &str) -> String {
        text.replace('@', &format!("@{}", self.domain))
    }

    /// Sends an empty body if `body` is null.
    pub fn send_request(&self, request_line: &str, body: Value) -> HttpResponse {
        let authorization = build_basic_authorization(&self.user, &self.password);
        let headers = [("Authorization", authorization.as_str()), ("Content-Type", "application/json")];
        let body = if body.is_null() { String::new() } else { body.to_string() };
        HttpResponse::from_stream(http::send_request(self.port, request_line, &headers, &body))
    }

    pub fn register_property_type(&self, id: &str, value_type: &str, is_multivalued: bool) {
        let metadata = json!({ "id": id, "name": id });
        let (item_type, target) = ("propertyType", "profiles");
        let property = json!({
            "itemId": id, "itemType": item_type, "metadata": metadata,
            "target": target, "type": value_type, "multivalued": is_multivalued,
        });
        self.send_request("POST /cxs/profiles/properties", property).assert_status(200);
        wait_until("the property type is listed", || {
            self.send_request("GET /cxs/profiles/properties/targets/profiles", Value::Null)
                .body
                .contains(&format!("\"{id}\""))
        });
    }

    fn build_domain_condition(&self) -> Value {
        let value = format!("@{}", self.domain);
        let parameters =
            json!({ "propertyName": "properties.email", "comparisonOperator": "endsWith", "propertyValue": value });
        json!({ "type": "profilePropertyCondition", "parameterValues": parameters })
    }

    /// Creates a segment that matches the profiles that this test saves afterwards, and returns its id.
    pub fn create_segment(&self) -> String {
        let id = self.domain.replace('.', "-");
        let metadata = json!({ "id": id, "name": id, "scope": "systemscope", "enabled": true });
        let segment = json!({ "itemId": id, "itemType": "segment", "metadata": metadata, "condition": self.build_domain_condition() });
        self.send_request("POST /cxs/segments", segment).assert_status(204);
        let probe_id = self.create_profile(json!({ "email": "probe@" }));
        wait_until("the segment applies", || {
            self.save_profile(&probe_id, json!({}))["segments"].to_string().contains(&id)
        });
        self.send_request(&format!("DELETE /cxs/profiles/{probe_id}"), Value::Null).assert_status(204);
        id
    }

    /// Creates a profile as an external client would, and returns its id. Applies `qualify_emails` to `properties`.
    pub fn create_profile(&self, properties: Value) -> String {
        let id = format!("p{:016x}", fastrand::u64(..));
        self.save_profile(&id, properties);
        id
    }

    pub fn save_profile(&self, id: &str, properties: Value) -> Value {
        let properties: Value = serde_json::from_str(&self.qualify_emails(&properties.to_string())).unwrap();
        let profile = json!({ "itemId": id, "itemType": "profile", "properties": properties });
        self.send_request("POST /cxs/profiles", profile).assert_status(200).parse_json()
    }

    fn search_profiles(&self, condition: Value) -> Vec<Value> {
        let page = self
            .send_request("POST /cxs/profiles/search", json!({ "limit": -1, "condition": condition }))
            .assert_status(200);
        serde_json::from_value(page.parse_json()["list"].take()).unwrap()
    }

    /// Waits until all previous writes are visible to searches.
    pub fn refresh_index(&self) {
        if self.mock.is_some() {
            return self.lock_server().index.refresh_index();
        }
        let marker = format!("marker-{}", fastrand::u64(..));
        self.create_profile(json!({ "company": marker }));
        let parameters =
            json!({ "propertyName": "properties.company", "comparisonOperator": "equals", "propertyValue": marker });
        let condition = json!({ "type": "profilePropertyCondition", "parameterValues": parameters });
        wait_until("the index is refreshed", || !self.search_profiles(condition.clone()).is_empty());
    }

    /// Returns this test's profiles, sorted by email address.
    pub fn list_profiles(&self) -> Vec<Value> {
        self.refresh_index();
        let mut profiles = self.search_profiles(self.build_domain_condition());
        profiles.sort_by_cached_key(|profile| profile["properties"].to_string().to_lowercase());
        profiles.sort_by_cached_key(|profile| profile["properties"]["email"].to_string().to_lowercase());
        profiles
    }

    /// Returns an array of each profile's properties, with `domain` removed from email addresses, as in `ann@`.
    pub fn list_profile_properties(&self) -> Value {
        let properties: Value = self.list_profiles().iter_mut().map(|profile| profile["properties"].take()).collect();
        serde_json::from_str(&properties.to_string().replace(&self.domain, "")).unwrap()
    }

    /// Locks the mock server, for access to its state, delays and faults.
    pub fn lock_server(&self) -> MutexGuard<'_, UnomiServer> {
        self.mock.as_ref().expect("this method requires `Unomi::start_mock`").1.lock().unwrap()
    }
}

fn build_basic_authorization(user: &str, password: &str) -> String {
    format!("Basic {}", BASE64_STANDARD.encode(format!("{user}:{password}")))
}
