//! The target fixtures of the conformance suite.

use std::fs;
use std::os::unix::fs::symlink;

use serde_json::Value;

use super::fixture::{Fault, Row, TargetFixture, create_interceptor};
use crate::support::api::{MockApi, MockResponse};
use crate::support::orion::Orion;
use crate::support::unomi::Unomi;

fn set_api_fault(api: &MockApi, fault: Option<Fault>) {
    let intercept_request = create_interceptor(fault);
    api.set_handler(move |request| intercept_request(request).unwrap_or_else(MockResponse::new_ok));
}

fn parse_row(object: &Value) -> Row {
    Row::from_cells(object["id"].as_str(), object["note"].as_str())
}

pub struct EventsTarget(MockApi);

impl EventsTarget {
    pub fn new() -> Self {
        Self(MockApi::new())
    }
}

impl TargetFixture for EventsTarget {
    fn build_settings(&self) -> String {
        self.0.build_target_block("type = events")
            + "event-mapper {
                sessionId { type = name, value = id }
                scenarios { type = static, values = [welcome] }
                name { type = static, value = signup }
                params { type = name, values { id = id, note = note } }
            }"
    }

    fn list_rows(&self) -> Vec<Row> {
        self.0.get_accepted_events().iter().map(|event| parse_row(&event["data"])).collect()
    }

    fn set_fault(&mut self, fault: Option<Fault>) {
        set_api_fault(&self.0, fault);
    }
}

/// Sends each row to its own URL, which identifies the versions of a row from a source without row keys.
pub struct HttpTarget(MockApi);

impl HttpTarget {
    pub fn new() -> Self {
        Self(MockApi::new())
    }
}

impl TargetFixture for HttpTarget {
    fn build_settings(&self) -> String {
        let url = self.0.get_base_url() + "/rows/{id}";
        format!("target {{ type = http, method = PUT, url = {url:?}, body {{ note = \"{{note}}\" }} }}")
    }

    fn list_rows(&self) -> Vec<Row> {
        let accepted_requests = self.0.get_requests().into_iter().filter(|request| request.status == 200);
        accepted_requests
            .map(|request| {
                Row::from_cells(request.path.strip_prefix("/rows/"), request.parse_events()[0]["note"].as_str())
            })
            .collect()
    }

    fn set_fault(&mut self, fault: Option<Fault>) {
        set_api_fault(&self.0, fault);
    }
}

/// Appends to a CSV file in `volume/out`, through the symbolic link `mount`.
pub struct FileTarget {
    directory: tempfile::TempDir,
    charset: &'static str,
}

impl FileTarget {
    pub fn new() -> Self {
        let mut target = Self { directory: tempfile::tempdir().unwrap(), charset: "" };
        fs::create_dir_all(target.directory.path().join("volume/out")).unwrap();
        fs::write(target.directory.path().join("regular-file"), "").unwrap();
        target.set_fault(None);
        target
    }
}

impl TargetFixture for FileTarget {
    fn build_settings(&self) -> String {
        let uri = format!("file:{}/mount/out?fileName=r.csv&charset={}", self.directory.path().display(), self.charset);
        format!("target {{ type = file, destination = {uri:?}, columns = [id, note], hasHeader = false }}")
    }

    fn list_rows(&self) -> Vec<Row> {
        let text = fs::read_to_string(self.directory.path().join("volume/out/r.csv")).unwrap_or_default();
        text.lines().map(|line| line.split_once(',').unzip()).map(|(id, note)| Row::from_cells(id, note)).collect()
    }

    fn set_fault(&mut self, fault: Option<Fault>) {
        self.charset = if fault == Some(Fault::Rejection) { "ISO-8859-1" } else { "UTF-8" };
        let is_unavailable = matches!(fault, Some(Fault::Outage | Fault::TransientError));
        // The rename replaces the link atomically, so the agent cannot create a directory at its path.
        let temp_link = self.directory.path().join("temp-link");
        symlink(if is_unavailable { "regular-file" } else { "volume" }, &temp_link).unwrap();
        fs::rename(temp_link, self.directory.path().join("mount")).unwrap();
    }
}

pub struct OrionTarget(Orion);

impl OrionTarget {
    pub fn new() -> Self {
        Self(Orion::start_mock())
    }
}

impl TargetFixture for OrionTarget {
    fn build_settings(&self) -> String {
        self.0.build_target_block("batch.size = 10") + "entity-mapper.id { type = name, value = id }"
    }

    fn list_rows(&self) -> Vec<Row> {
        let entities = self.0.get_entities("/");
        entities.iter().map(|(id, entity)| Row::from_cells(Some(id), entity["note"]["value"].as_str())).collect()
    }

    fn get_write_count(&self) -> usize {
        self.0.get_write_count()
    }

    fn set_fault(&mut self, fault: Option<Fault>) {
        self.0.set_interceptor(create_interceptor(fault));
    }
}

pub struct UnomiTarget(Unomi);

impl UnomiTarget {
    pub fn new() -> Self {
        let unomi = Unomi::start_mock();
        ["id", "note"].into_iter().for_each(|name| unomi.register_property_type(name, "string", false));
        Self(unomi)
    }
}

impl TargetFixture for UnomiTarget {
    fn build_settings(&self) -> String {
        self.0.build_target_block("")
            + "profile-mapper { mapping { id = id, note = note }, mergingProperty = id, overwriteExistingProfiles = true }"
    }

    fn list_rows(&self) -> Vec<Row> {
        self.0.lock_server().iter_profiles().map(|profile| parse_row(&profile["properties"])).collect()
    }

    fn get_write_count(&self) -> usize {
        self.0.lock_server().write_count
    }

    fn set_fault(&mut self, fault: Option<Fault>) {
        self.0.lock_server().set_interceptor(create_interceptor(fault));
    }
}
