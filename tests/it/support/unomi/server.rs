//! A mock of the profile and segment endpoints of Unomi 3.0, including its silent failures.

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::time::Duration;

use chrono::{DateTime, NaiveDate};
use serde_json::{Value, json};

use super::index::{SearchIndex, evaluate_condition};
use crate::support::api::{MockResponse, RecordedRequest};

type Interceptor = Box<dyn FnMut(&RecordedRequest) -> Option<MockResponse> + Send>;

#[derive(Default)]
pub struct UnomiServer {
    pub index: SearchIndex,
    /// The delay before each response.
    pub delay: Duration,
    /// If set, emulates Unomi 3.1, which requires an administrator to specify this tenant.
    pub tenant: Option<String>,
    /// Emulates a server on which the condition types are not installed.
    pub should_ignore_conditions: bool,
    /// The number of subsequent saves that are applied but whose connection closes during the response.
    pub lost_response_count: usize,
    /// The number of profile saves and deletions.
    pub write_count: usize,
    authorization: String,
    interceptor: Option<Interceptor>,
    profiles: HashMap<String, Value>,
    aliases: HashMap<String, String>,
    property_types: BTreeMap<String, Value>,
    segments: BTreeMap<String, Value>,
    scrolls: Vec<Option<Scroll>>,
}

struct Scroll {
    remaining_profiles: VecDeque<Value>,
    page_size: usize,
    total_count: usize,
}

const QUERY_FIELDS: &str = "text offset limit sortby condition forceRefresh scrollTimeValidity scrollIdentifier";
const PROFILE_FIELDS: &str = "itemId itemType scope version properties systemProperties segments scores consents";

fn has_only_fields(object: &Value, fields: &str) -> bool {
    object.as_object().is_some_and(|object| object.keys().all(|key| fields.split(' ').any(|field| field == key)))
}

impl UnomiServer {
    pub fn new(authorization: String) -> Self {
        let string_properties =
            ["firstName", "lastName", "city", "company", "phoneNumber", "twitterId"].map(|id| (id, "string"));
        let typed_properties = [("email", "email"), ("age", "integer"), ("kids", "integer"), ("birthDate", "date")];
        let build_property_type =
            |(id, value_type): (&str, &str)| (id.to_owned(), json!({ "metadata": { "id": id }, "type": value_type }));
        Self {
            authorization,
            property_types: string_properties.into_iter().chain(typed_properties).map(build_property_type).collect(),
            ..Self::default()
        }
    }

    /// A response from `interceptor` replaces the server's. Unomi reports a storage failure as status 204.
    pub fn set_interceptor(
        &mut self,
        interceptor: impl FnMut(&RecordedRequest) -> Option<MockResponse> + Send + 'static,
    ) {
        self.interceptor = Some(Box::new(interceptor));
    }

    /// Returns the stored profiles, regardless of the search index and the interceptor.
    pub fn iter_profiles(&self) -> impl Iterator<Item = &Value> {
        self.profiles.values()
    }

    /// Emulates a Unomi profile merge: deletes the profile `id`, and makes `id` an alias of `master_id`.
    pub fn merge_profile(&mut self, id: &str, master_id: &str) {
        self.delete_profile(id);
        self.aliases.insert(id.to_owned(), master_id.to_owned());
    }

    pub fn handle_request(&mut self, request: &RecordedRequest) -> MockResponse {
        let response = self.interceptor.as_mut().and_then(|interceptor| interceptor(request)).unwrap_or_else(|| {
            match self.route_request(request) {
                Ok(_) if request.path == "/cxs/profiles" && self.lost_response_count > 0 => {
                    self.lost_response_count -= 1;
                    MockResponse::new_ok().with_disconnect()
                }
                Ok(Some(body)) => {
                    MockResponse::new_ok().with_header("Content-Type", "application/json").with_body(body)
                }
                Ok(None) => MockResponse::from_status(204),
                Err(status) => MockResponse::from_status(status),
            }
        });
        if self.delay.is_zero() { response } else { response.with_delay(self.delay) }
    }

    fn route_request(&mut self, request: &RecordedRequest) -> Result<Option<Value>, u16> {
        let path = request.path.strip_prefix("/cxs/").ok_or(404u16)?;
        let is_other_tenant =
            self.tenant.as_ref().is_some_and(|tenant| tenant != request.get_header("x-unomi-tenant-id"));
        if request.get_header("authorization") != self.authorization || is_other_tenant {
            return Err(401);
        }
        let body: Value = match (request.method.as_str(), request.get_header("content-type")) {
            ("POST", "application/json") => serde_json::from_slice(&request.body).map_err(|_| 400u16)?,
            ("POST", _) => return Err(415),
            _ => Value::Null,
        };
        let decode_segment = |path_segment| percent_encoding::percent_decode_str(path_segment).decode_utf8_lossy();
        let path_segments: Vec<_> = path.split('/').map(decode_segment).collect();
        let get_id = || body["metadata"]["id"].as_str().map(str::to_owned).ok_or(500u16);
        Ok(match (request.method.as_str(), &path_segments.iter().map(AsRef::as_ref).collect::<Vec<&str>>()[..]) {
            ("POST", ["profiles", "search"]) if has_only_fields(&body, QUERY_FIELDS) => self.search_profiles(&body),
            ("POST", ["profiles"]) if has_only_fields(&body, PROFILE_FIELDS) && body["itemType"] == "profile" => {
                self.save_profile(body)
            }
            ("POST", ["profiles", "search"] | ["profiles"]) => return Err(400),
            ("POST", ["profiles", "properties"]) => Some(self.property_types.insert(get_id()?, body).is_none().into()),
            ("POST", ["segments"]) => self.segments.insert(get_id()?, body).and(None),
            ("GET", ["profiles", "properties", "targets", "profiles"]) => {
                Some(self.property_types.values().cloned().collect())
            }
            ("GET", ["profiles", id]) => self.profiles.get(self.aliases.get(*id).map_or(*id, String::as_str)).cloned(),
            ("GET", ["segments", id]) => self.segments.get(*id).cloned(),
            ("DELETE", ["profiles", id]) => {
                self.delete_profile(id);
                None
            }
            _ => return Err(404),
        })
    }

    fn save_profile(&mut self, submitted_profile: Value) -> Option<Value> {
        let id = submitted_profile["itemId"].as_str()?.to_owned();
        let mut profile = match self.profiles.get(&id).cloned() {
            Some(mut profile) => {
                merge_json(&mut profile, &submitted_profile);
                profile
            }
            None => submitted_profile,
        };
        if !profile["properties"].as_object()?.iter().all(|(name, value)| self.can_index(name, value)) {
            return None;
        }
        let is_member = |segment: &Value| evaluate_condition(&profile, &segment["condition"]) == Some(true);
        let segments: Value =
            self.segments.iter().filter(|(_, segment)| is_member(segment)).map(|(id, _)| id.as_str()).collect();
        profile["segments"] = segments;
        self.write_count += 1;
        self.index.queue_write(&id, profile.clone());
        self.profiles.insert(id, profile.clone());
        Some(profile)
    }

    fn can_index(&self, name: &str, value: &Value) -> bool {
        let is_date = |text: &str| match text.len() {
            10 => text.parse::<NaiveDate>().is_ok(),
            _ => text.contains('T') && DateTime::parse_from_rfc3339(text).is_ok(),
        };
        match (self.property_types.get(name).and_then(|property| property["type"].as_str()), value) {
            (_, Value::Null) => true,
            (_, Value::Array(values)) => values.iter().all(|value| self.can_index(name, value)),
            (Some("integer"), _) => value.as_i64().is_some_and(|number| i32::try_from(number).is_ok()),
            (Some("long"), _) => value.is_i64(),
            (Some("boolean"), _) => value.is_boolean(),
            (Some("date"), _) => value.as_str().is_some_and(is_date),
            (Some("set"), _) => value.is_object(),
            _ => true,
        }
    }

    fn delete_profile(&mut self, id: &str) {
        self.write_count += 1;
        self.profiles.remove(id);
        self.aliases.retain(|_, master_id| master_id != id);
        self.index.queue_write(id, Value::Null);
    }

    fn search_profiles(&mut self, query: &Value) -> Option<Value> {
        let is_scrolling = query["scrollTimeValidity"].is_string();
        if let Some(identifier) = query["scrollIdentifier"].as_str() {
            return self.read_next_page(identifier.parse().ok().filter(|_| is_scrolling)?);
        }
        let profiles = self.index.search_profiles(if self.should_ignore_conditions {
            &Value::Null
        } else {
            &query["condition"]
        })?;
        let (total_count, offset) = (profiles.len(), query["offset"].as_u64().unwrap_or(0) as usize);
        let page_size = usize::try_from(query["limit"].as_i64().unwrap_or(10)).unwrap_or(total_count);
        if is_scrolling && total_count > 0 {
            self.scrolls.push(Some(Scroll { remaining_profiles: profiles.into(), page_size, total_count }));
            return self.read_next_page(self.scrolls.len() - 1);
        }
        Some(build_page(profiles.into_iter().skip(offset).take(page_size).collect(), total_count))
    }

    fn read_next_page(&mut self, identifier: usize) -> Option<Value> {
        let slot = self.scrolls.get_mut(identifier)?;
        let scroll = slot.as_mut()?;
        let mut page = build_page(
            scroll.remaining_profiles.drain(..scroll.page_size.min(scroll.remaining_profiles.len())).collect(),
            scroll.total_count,
        );
        page["scrollIdentifier"] = identifier.to_string().into();
        slot.take_if(|_| page["pageSize"] == 0);
        Some(page)
    }
}

fn build_page(profiles: Vec<Value>, total_count: usize) -> Value {
    let mut page =
        json!({ "offset": 0, "pageSize": profiles.len(), "totalSize": total_count, "totalSizeRelation": "EQUAL" });
    page["list"] = Value::Array(profiles);
    page
}

/// Keeps keys that `source` omits, merges objects recursively, replaces arrays, and removes keys whose value is null.
fn merge_json(destination: &mut Value, source: &Value) {
    for (key, value) in source.as_object().unwrap() {
        match value {
            Value::Null => _ = destination.as_object_mut().unwrap().shift_remove(key),
            Value::Object(_) if destination[key].is_object() => merge_json(&mut destination[key], value),
            _ => destination[key] = value.clone(),
        }
    }
}
