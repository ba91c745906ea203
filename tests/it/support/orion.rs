//! A strict mock of FIWARE Orion 4 in multi-service mode, which implements batch updates and entity listing.
//!
//! With `ROWCAST_TEST_ORION=http://127.0.0.1:1026`, `Orion::from_env` uses a new service on that real broker instead.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use chrono::{DateTime, Datelike, NaiveDateTime, SecondsFormat};
use serde_json::{Map, Value, json};

use super::api::{MockApi, MockResponse, RecordedRequest};
use super::http::{self, HttpResponse};

pub const MAX_BODY_BYTES: usize = 1_048_576;

/// The service, service path, entity id and entity type.
type EntityKey = (String, String, String, String);
type Attributes = Map<String, Value>;
type Interceptor = Box<dyn FnMut(&RecordedRequest) -> Option<MockResponse> + Send>;

#[derive(Default)]
struct Broker {
    entities: BTreeMap<EntityKey, Attributes>,
    write_count: usize,
    delay: Duration,
    unprocessable_ids: Vec<String>,
    interceptor: Option<Interceptor>,
}

pub struct Orion {
    pub port: u16,
    pub service: String,
    mock: Option<(MockApi, Arc<Mutex<Broker>>)>,
}

impl Orion {
    /// Uses the real broker if `ROWCAST_TEST_ORION` is set, and otherwise starts the mock.
    pub fn from_env() -> Self {
        let Ok(url) = std::env::var("ROWCAST_TEST_ORION") else { return Self::start_mock() };
        let port = url.trim_end_matches('/').strip_prefix("http://127.0.0.1:").and_then(|port| port.parse().ok());
        let port = port.expect("ROWCAST_TEST_ORION should be http://127.0.0.1:PORT");
        Self { port, service: format!("rowcast_{:08x}", fastrand::u32(..)), mock: None }
    }

    /// Always uses the mock, for tests that inspect requests or inject delays or faults.
    pub fn start_mock() -> Self {
        let broker = Arc::new(Mutex::new(Broker::default()));
        let handler_broker = broker.clone();
        let api = MockApi::with_handler(move |request| handler_broker.lock().unwrap().handle_request(request));
        Self { port: api.port, service: "city".into(), mock: Some((api, broker)) }
    }

    pub fn get_url(&self) -> String {
        format!("http://127.0.0.1:{}", self.port)
    }

    /// Returns a `target` block for this broker that includes `settings`.
    pub fn build_target_block(&self, settings: &str) -> String {
        format!(
            "target {{\n type = orion\n url = \"{}\"\n service = {}\n {settings}\n}}\n",
            self.get_url(),
            self.service
        )
    }

    pub fn send_request(&self, request_line: &str, headers: &[(&str, &str)], body: &str) -> HttpResponse {
        let default_headers = [("Fiware-Service", self.service.as_str()), ("Content-Type", "application/json")];
        let default_headers = default_headers[..if body.is_empty() { 1 } else { 2 }].iter().copied();
        let default_headers =
            default_headers.filter(|(name, _)| headers.iter().all(|(header_name, _)| header_name != name));
        HttpResponse::from_stream(http::send_request(
            self.port,
            request_line,
            &default_headers.chain(headers.iter().copied()).collect::<Vec<_>>(),
            body,
        ))
    }

    /// Returns the entities at the service path `path`, by id. Each attribute has `type`, `value` and `metadata`.
    pub fn get_entities(&self, path: &str) -> BTreeMap<String, Value> {
        let mut entities = Vec::new();
        match &self.mock {
            Some((_, broker)) => entities.extend(broker.lock().unwrap().list_entities(&self.service, path)),
            None => loop {
                let request_line = format!("GET /v2/entities?limit=1000&offset={}", entities.len());
                match self
                    .send_request(&request_line, &[("Fiware-ServicePath", path)], "")
                    .assert_status(200)
                    .parse_json()
                {
                    Value::Array(page) if !page.is_empty() => entities.extend(page),
                    _ => break,
                }
            },
        }
        entities.into_iter().map(|entity| (entity["id"].as_str().unwrap().to_owned(), entity)).collect()
    }

    fn get_mock(&self) -> &(MockApi, Arc<Mutex<Broker>>) {
        self.mock.as_ref().expect("this method requires `Orion::start_mock`")
    }

    fn lock_broker(&self) -> std::sync::MutexGuard<'_, Broker> {
        self.get_mock().1.lock().unwrap()
    }

    pub fn get_requests(&self) -> Vec<RecordedRequest> {
        self.get_mock().0.get_requests()
    }

    /// Returns the number of entities in all services and service paths.
    pub fn get_entity_count(&self) -> usize {
        self.lock_broker().entities.len()
    }

    /// Returns the number of entity writes, including duplicates.
    pub fn get_write_count(&self) -> usize {
        self.lock_broker().write_count
    }

    /// Delays each subsequent response by `delay`. The request is still applied immediately.
    pub fn set_delay(&self, delay: Duration) {
        self.lock_broker().delay = delay;
    }

    /// Makes the write of entity `id` fail after validation. The other entities of its batch are written.
    pub fn mark_entity_unprocessable(&self, id: &str) {
        self.lock_broker().unprocessable_ids.push(id.to_owned());
    }

    /// Simulates a proxy in front of the broker. A request is forwarded if `interceptor` returns `None`.
    pub fn set_interceptor(&self, interceptor: impl FnMut(&RecordedRequest) -> Option<MockResponse> + Send + 'static) {
        self.lock_broker().interceptor = Some(Box::new(interceptor));
    }
}

/// The HTTP status, and the `error` and `description` fields of the response body.
type ErrorResponse = (u16, &'static str, String);

fn require_condition(is_valid: bool, description: &str) -> Result<(), ErrorResponse> {
    if is_valid { Ok(()) } else { Err(create_bad_request_error(description)) }
}

fn create_bad_request_error(description: &str) -> ErrorResponse {
    (400, "BadRequest", description.to_owned())
}

impl Broker {
    fn handle_request(&mut self, request: &RecordedRequest) -> MockResponse {
        let intercepted_response = self.interceptor.as_mut().and_then(|interceptor| interceptor(request));
        let response = intercepted_response.map_or_else(|| self.route_request(request), Ok).unwrap_or_else(
            |(status, error, description)| {
                MockResponse::from_status(status).with_body(json!({"error": error, "description": description}))
            },
        );
        response.with_delay(self.delay)
    }

    fn route_request(&mut self, request: &RecordedRequest) -> Result<MockResponse, ErrorResponse> {
        let is_valid_name =
            |text: &str| text.len() <= 50 && text.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_');
        let (service, path) =
            (request.get_header("fiware-service").to_lowercase(), request.get_header("fiware-servicepath"));
        require_condition(is_valid_name(&service), "bad character or length in tenant name")?;
        require_condition(path.is_empty() || path.starts_with('/'), "only absolute service paths are allowed")?;
        let path = path.strip_suffix('/').unwrap_or(path);
        let levels: Vec<&str> = path.split('/').skip(1).collect();
        require_condition(levels.len() <= 10, "too many components in ServicePath")?;
        require_condition(
            levels.iter().all(|level| !level.is_empty() && is_valid_name(level)),
            "bad component in ServicePath",
        )?;
        let path = if path.is_empty() { "/" } else { path };
        match (request.method.as_str(), request.path.split('?').next()) {
            ("GET", Some("/v2/entities")) => {
                Ok(MockResponse::new_ok().with_body(json!(self.list_entities(&service, path).collect::<Vec<_>>())))
            }
            ("POST", Some("/v2/op/update")) => {
                self.apply_batch_update(&service, path, request).map(|()| MockResponse::from_status(204))
            }
            _ => Err(create_bad_request_error("service not found")),
        }
    }

    fn list_entities(&self, service: &str, path: &str) -> impl Iterator<Item = Value> {
        self.entities.iter().filter(move |(key, _)| key.0 == service && key.1 == path).map(|(key, attributes)| {
            let identity = [("id".to_owned(), json!(key.2)), ("type".to_owned(), json!(key.3))];
            Value::Object(identity.into_iter().chain(attributes.clone()).collect())
        })
    }

    /// Validates the complete batch, and then applies each entity separately, without a transaction.
    fn apply_batch_update(
        &mut self,
        service: &str,
        path: &str,
        request: &RecordedRequest,
    ) -> Result<(), ErrorResponse> {
        if request.get_header("content-length").is_empty() || request.body.is_empty() {
            return Err((411, "ContentLengthRequired", "Zero/No Content-Length in PUT/POST/PATCH request".into()));
        } else if request.body.len() > MAX_BODY_BYTES {
            return Err((413, "RequestEntityTooLarge", format!("payload size: {}", request.body.len())));
        } else if !request.get_header("content-type").starts_with("application/json") {
            return Err((415, "UnsupportedMediaType", "not supported content type".into()));
        }
        let body: Attributes = serde_json::from_slice(&request.body)
            .map_err(|_| (400, "ParseError", "Errors found in incoming JSON buffer".to_owned()))?;
        require_condition(
            body.keys().all(|key| key == "actionType" || key == "entities"),
            "unrecognized field in payload",
        )?;
        let action = body.get("actionType").and_then(Value::as_str).unwrap_or_default().to_lowercase().replace('_', "");
        require_condition(
            ["append", "appendstrict", "update", "replace", "delete"].contains(&&*action),
            "invalid action type",
        )?;
        let entities = body.get("entities").and_then(Value::as_array).filter(|entities| !entities.is_empty());
        let entities = entities.ok_or_else(|| create_bad_request_error("empty entities vector"))?;
        let entities: Vec<_> = entities.iter().map(parse_entity).collect::<Result<_, _>>()?;

        let (entity_count, mut absent_count, mut failed_ids) = (entities.len(), 0, Vec::new());
        for (id, entity_type, attributes) in entities {
            let key = |entity_type: &str| (service.to_owned(), path.to_owned(), id.to_owned(), entity_type.to_owned());
            let mut existing_types = self.entities.range(key("")..key("\u{7f}")).map(|(key, _)| key.3.as_str());
            let key = match (entity_type, existing_types.next(), existing_types.next()) {
                (None, Some(_), Some(_)) => {
                    return Err((409, "TooManyResults", "More than one matching entity".into()));
                }
                (entity_type, existing_type, _) => key(entity_type.or(existing_type).unwrap_or("Thing")),
            };
            let is_absent = !action.starts_with("append") && !self.entities.contains_key(&key);
            absent_count += usize::from(is_absent);
            if is_absent || self.unprocessable_ids.contains(&key.2) || !self.apply_action(&action, key, attributes) {
                failed_ids.push(id);
            }
        }
        match failed_ids.len() {
            0 => Ok(()),
            _ if absent_count == entity_count => {
                Err((404, "NotFound", "The requested entity has not been found".into()))
            }
            failed_count => Err((
                422,
                if failed_count == entity_count { "Unprocessable" } else { "PartialUpdate" },
                failed_ids.join(", "),
            )),
        }
    }

    fn apply_action(&mut self, action: &str, key: EntityKey, attributes: Attributes) -> bool {
        self.write_count += 1;
        if action == "delete" && attributes.is_empty() {
            return self.entities.remove(&key).is_some();
        }
        let (stored_attributes, mut is_fully_applied) = (self.entities.entry(key).or_default(), true);
        if action == "replace" {
            stored_attributes.clear();
        }
        for (name, attribute) in attributes {
            match (action, stored_attributes.contains_key(&name)) {
                ("appendstrict", true) | ("update" | "delete", false) => is_fully_applied = false,
                ("delete", true) => _ = stored_attributes.remove(&name),
                _ => _ = stored_attributes.insert(name, attribute),
            }
        }
        is_fully_applied
    }
}

const FORBIDDEN_CHARACTERS: [char; 8] = ['<', '>', '"', '\'', '=', ';', '(', ')'];

fn validate_identifier<'a>(text: Option<&'a str>, field_name: &str) -> Result<&'a str, ErrorResponse> {
    let is_valid = |text: &&str| {
        let is_allowed = |character: char| {
            ('!'..='~').contains(&character)
                && !FORBIDDEN_CHARACTERS.contains(&character)
                && !"&?/#".contains(character)
        };
        (1..=256).contains(&text.len()) && text.chars().all(is_allowed)
    };
    text.filter(is_valid)
        .ok_or_else(|| create_bad_request_error(&format!("Invalid characters or length in {field_name}")))
}

fn parse_entity(entity: &Value) -> Result<(&str, Option<&str>, Attributes), ErrorResponse> {
    let id = validate_identifier(entity["id"].as_str(), "entity id")?;
    let entity_type =
        entity.get("type").map(|entity_type| validate_identifier(entity_type.as_str(), "entity type")).transpose()?;
    let mut attributes = Map::new();
    for (name, attribute) in
        entity.as_object().into_iter().flatten().filter(|(name, _)| *name != "id" && *name != "type")
    {
        attributes.insert(validate_identifier(Some(name), "attribute name")?.to_owned(), parse_attribute(attribute)?);
    }
    let locations = attributes
        .values()
        .filter(|parsed_attribute| parsed_attribute["type"] == "geo:json" && !parsed_attribute["value"].is_null());
    require_condition(locations.count() <= 1, "You cannot use more than one geo location attribute")?;
    Ok((id, entity_type, attributes))
}

/// Validates `attribute`, and returns it in the form that Orion stores.
fn parse_attribute(attribute: &Value) -> Result<Value, ErrorResponse> {
    let fields = attribute.as_object().ok_or_else(|| create_bad_request_error("attribute must be a JSON object"))?;
    require_condition(
        fields.keys().all(|key| ["type", "value", "metadata"].contains(&&**key)),
        "unrecognized property",
    )?;
    let (mut value, metadata) = (attribute["value"].clone(), fields.get("metadata").cloned().unwrap_or(json!({})));
    let default_type = match value {
        Value::Null => "None",
        Value::Bool(_) => "Boolean",
        Value::Number(_) => "Number",
        Value::String(_) => "Text",
        _ => "StructuredValue",
    };
    let value_type = fields
        .get("type")
        .map_or(Ok(default_type), |value_type| validate_identifier(value_type.as_str(), "attribute type"))?;
    for (name, item) in
        metadata.as_object().ok_or_else(|| create_bad_request_error("metadata must be a JSON object"))?
    {
        validate_identifier(Some(name), "metadata name")?;
        item.get("type").map(|value_type| validate_identifier(value_type.as_str(), "metadata type")).transpose()?;
    }
    let is_unrestricted = value_type == "TextUnrestricted" || metadata["TextUnrestricted"]["value"] == true;
    require_condition(is_unrestricted || !has_forbidden_character(&value), "Invalid characters in attribute value")?;
    require_condition(
        compute_depth(&value) <= 50,
        "attribute or metadata value has overpassed maximum nesting limit: 50",
    )?;
    // Orion executes `$` update operators. No row may produce one, so the mock rejects them to fail the test.
    let has_operator = value.as_object().is_some_and(|fields| fields.keys().any(|key| key.starts_with('$')));
    require_condition(!has_operator, "the mock does not support update operators")?;
    match (value_type, &value) {
        (_, Value::Null) => {}
        ("DateTime" | "ISO8601", _) => {
            value = value
                .as_str()
                .and_then(parse_time)
                .ok_or_else(|| create_bad_request_error("date has invalid format"))?
                .into();
        }
        ("geo:json", Value::Object(_)) if value["type"] == "GeometryCollection" => {
            return Err((500, "InternalServerError", "Database Error".into()));
        }
        ("geo:json", _) => require_condition(value.is_object(), "geo:json needs an object or null as value")?,
        (_, Value::Number(number)) if number.as_f64().unwrap().abs() > 9e15 => value = json!(number.as_f64()),
        _ => {}
    }
    Ok(json!({"type": value_type, "value": value, "metadata": metadata}))
}

fn parse_time(text: &str) -> Option<String> {
    let timestamp_text = if text.len() == 10 { format!("{text}T00:00:00") } else { text.to_owned() };
    let zoned_time = DateTime::parse_from_rfc3339(&timestamp_text).map(|time| time.to_utc());
    let time = zoned_time.or_else(|_| timestamp_text.parse::<NaiveDateTime>().map(|time| time.and_utc())).ok()?;
    (text.len() <= 29 && !text.contains(' ') && time.year() >= 1900)
        .then(|| time.to_rfc3339_opts(SecondsFormat::Millis, true))
}

fn has_forbidden_character(value: &Value) -> bool {
    match value {
        Value::String(text) => text.contains(FORBIDDEN_CHARACTERS),
        Value::Array(items) => items.iter().any(has_forbidden_character),
        Value::Object(fields) => {
            fields.iter().any(|(key, value)| key.contains(FORBIDDEN_CHARACTERS) || has_forbidden_character(value))
        }
        _ => false,
    }
}

fn compute_depth(value: &Value) -> usize {
    match value {
        Value::Array(items) => 1 + items.iter().map(compute_depth).max().unwrap_or(0),
        Value::Object(fields) => 1 + fields.values().map(compute_depth).max().unwrap_or(0),
        _ => 0,
    }
}
