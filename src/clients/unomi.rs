//! A client of Unomi's REST API, for the import and the export.

use std::sync::Arc;
use std::time::{Duration, Instant};

use reqwest::header::{ACCEPT, CONTENT_TYPE, HeaderName, HeaderValue};
use reqwest::{Method, Request, Response, StatusCode, Url};
use serde::Deserialize;
use serde::de::{DeserializeOwned, IgnoredAny};
use serde_json::{Map, Value, json};
use tokio::sync::Mutex;

use super::http::{Auth, HttpSettings, RequestError, parse_retry_after, read_response};
use crate::config::{
    Section, build_basic_auth_header, create_placeholder_url, parse_url, redact_url, take_credentials,
};
use crate::contracts::RetryCause;
use crate::diagnostics::{Error, text};

const TENANT: HeaderName = HeaderName::from_static("x-unomi-tenant-id");
const JSON: HeaderValue = HeaderValue::from_static("application/json");
const MAX_RESPONSE_MB: usize = 64;
const TENANT_CHECK_INTERVAL: Duration = Duration::from_secs(60);
const URL_FIX: &str = "set `url` to Unomi's address, such as \"http://unomi:8181\"";

/// Clones share the connection pool and the result of the tenant check.
#[derive(Clone)]
pub struct UnomiClient {
    /// Ends in `/cxs`.
    base_url: Url,
    /// The server's name for messages, such as `Unomi at http://unomi:8181`.
    pub description: String,
    tenant: Option<HeaderValue>,
    tenant_verified_at: Arc<Mutex<Option<Instant>>>,
    auth: Auth,
    http: HttpSettings,
}

/// The fields of a Unomi profile that rowcast uses.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Profile<Properties = Map<String, Value>> {
    pub item_id: String,
    pub properties: Properties,
    pub segments: Option<Vec<String>>,
}

/// One page of profile search results.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Page<Properties = Map<String, Value>> {
    pub list: Vec<Profile<Properties>>,
    pub total_size: u64,
    pub total_size_relation: Option<String>,
    pub scroll_identifier: Option<String>,
}

/// The definition of a profile property that is registered in Unomi.
#[derive(Deserialize)]
pub struct PropertyType {
    pub metadata: Metadata,
    #[serde(rename = "type")]
    pub value_type: Option<String>,
    #[serde(rename = "multivalued")]
    pub is_multivalued: Option<bool>,
}

/// The metadata of a property type. `id` is the property's name.
#[derive(Deserialize)]
pub struct Metadata {
    pub id: String,
}

impl UnomiClient {
    /// Parses `url`, `user`, `password`, `tenant` and the connection settings.
    pub fn parse(section: &Section) -> Self {
        let url = parse_url(&section.get("url").require_value("url = \"http://unomi:8181\""));
        let mut base_url = url.unwrap_or_else(create_placeholder_url);
        let url_credentials = take_credentials(&mut base_url);
        let (mut user, mut password) = (section.get("user"), section.get("password"));
        if url_credentials.is_none() || user.is_set() || password.is_set() {
            user = user.require_value("user = karaf");
            password = password.require_value("password = ${UNOMI_PASSWORD}");
        }
        let basic_auth = user
            .get_text()
            .zip(password.read_secret())
            .map(|(user, password)| build_basic_auth_header(&user, &password));
        let prefix = base_url.path().trim_end_matches('/').trim_end_matches("/cxs").to_owned();
        base_url.set_path(&prefix);
        let description = format!("Unomi at {}", redact_url(&base_url).trim_end_matches('/'));
        base_url.set_path(&format!("{prefix}/cxs"));
        let tenant = section.get("tenant").parse("a tenant's id", |id| HeaderValue::from_str(id).ok());
        Self {
            base_url,
            description,
            tenant,
            tenant_verified_at: Arc::default(),
            auth: Auth::from_authorization(basic_auth.or(url_credentials)),
            http: HttpSettings::parse(section),
        }
    }

    async fn send_request(
        &self,
        method: Method,
        path: &[&str],
        body: Option<&Value>,
    ) -> Result<Response, RequestError> {
        let mut url = self.base_url.clone();
        url.path_segments_mut().expect("an HTTP URL has a path").extend(path);
        let mut request = Request::new(method, url);
        request.headers_mut().insert(ACCEPT, JSON);
        request.headers_mut().extend(self.tenant.clone().map(|tenant| (TENANT, tenant)));
        if let Some(body) = body {
            request.headers_mut().insert(CONTENT_TYPE, JSON);
            *request.body_mut() = Some(serde_json::to_vec(body).expect("JSON values serialize").into());
        }
        let client = self.http.get_client(&self.base_url).map_err(RequestError::Hold)?;
        self.auth.send_request(&client, &self.description, request).await
    }

    /// For an unknown tenant, the Unomi 3.1 development builds use the system tenant, and Unomi 4 responds 400.
    /// A successful check is reused for `max_age`.
    async fn verify_tenant(&self, max_age: Duration) -> Result<(), RequestError> {
        let Some(tenant) = &self.tenant else { return Ok(()) };
        let mut verified_at = self.tenant_verified_at.lock().await;
        if verified_at.is_some_and(|time| time.elapsed() < max_age) {
            return Ok(());
        }
        *verified_at = None;
        let tenant = String::from_utf8_lossy(tenant.as_bytes());
        let mut response = self.send_request(Method::GET, &["tenants", &tenant], None).await?;
        let is_missing = response.status() == StatusCode::NOT_FOUND;
        if is_missing {
            // A server without tenants has no list of them either, and ignores the header.
            response = self.send_request(Method::GET, &["tenants"], None).await?;
        }
        let is_unknown = match response.status().as_u16() {
            400 => true,
            200..=299 => self.read_json::<IgnoredAny>(response).await.map(|_| is_missing)?,
            // A tenant's own key, which implies the tenant, may lack permission to read these resources.
            401 | 403 | 404 => false,
            _ => {
                let retry_after = parse_retry_after(response.headers());
                let error = RequestError::from_failed_response(&self.description, response).await.into();
                return Err(RequestError::Retry { cause: RetryCause::Unavailable, error, retry_after });
            }
        };
        if is_unknown {
            let message = format!("{} has no tenant \"{tenant}\"", self.description);
            return Err(RequestError::Hold(Error::new(message, "correct `tenant`, or create the tenant in Unomi")));
        }
        *verified_at = Some(Instant::now());
        Ok(())
    }

    /// Returns `None` for 204, which Unomi uses both for a missing item and for a storage failure.
    async fn request_json<T: DeserializeOwned>(
        &self,
        method: Method,
        path: &[&str],
        body: Option<&Value>,
    ) -> Result<Option<T>, RequestError> {
        self.verify_tenant(TENANT_CHECK_INTERVAL).await?;
        let response = self.send_request(method, path, body).await?;
        match response.status().as_u16() {
            // The tenant may have been deleted since the last check, which is not a row error.
            400 => self.verify_tenant(Duration::ZERO).await?,
            // A tenant check with rejected credentials is inconclusive.
            401 | 403 => *self.tenant_verified_at.lock().await = None,
            _ => {}
        }
        match response.status() {
            StatusCode::NO_CONTENT => Ok(None),
            status if status.is_success() => self.read_json(response).await.map(Some),
            status => {
                Err(match (RequestError::from_failed_response(&self.description, response).await, status.as_u16()) {
                    (RequestError::Hold(error), 401 | 403) => RequestError::Hold(Error::new(
                        error.message,
                        "correct Unomi's `user` and `password`; where Unomi has tenants, an administrator also needs `tenant`",
                    )),
                    (RequestError::Hold(error), 404 | 405) => RequestError::Hold(Error::new(error.message, URL_FIX)),
                    (error, _) => error,
                })
            }
        }
    }

    async fn read_json<T: DeserializeOwned>(&self, response: Response) -> Result<T, RequestError> {
        let body = &read_response(&self.description, response, MAX_RESPONSE_MB << 20).await?.body;
        serde_json::from_slice(body).map_err(|error| {
            RequestError::Hold(match body.len() >= MAX_RESPONSE_MB << 20 {
                true => Error::new(
                    format!("{} returned a response larger than {MAX_RESPONSE_MB} MB", self.description),
                    "find the oversized profiles, and reduce their size",
                ),
                false => Error::new(
                    format!("{} returned a body that is not a Unomi response ({error})", self.description),
                    URL_FIX,
                ),
            })
        })
    }

    /// Returns the error for an `operation` that failed without an error response from Unomi.
    pub fn create_retry_error(&self, cause: RetryCause, operation: impl std::fmt::Display) -> RequestError {
        let fix = "no data is lost and rowcast retries; if the error persists, check Unomi's log and storage";
        RequestError::Retry {
            cause,
            error: Error::new_transient(format!("{} failed to {operation}", self.description), fix),
            retry_after: None,
        }
    }

    /// Returns all profile property types. A rejection results in `Hold`, because no row is involved.
    pub async fn fetch_property_types(&self) -> Result<Vec<PropertyType>, RequestError> {
        match self.request_json(Method::GET, &["profiles", "properties", "targets", "profiles"], None).await {
            Err(RequestError::Rejected { response: excerpt, .. }) => {
                Err(RequestError::Hold(Error::new(format!("{} returned {excerpt}", self.description), URL_FIX)))
            }
            types => types?.ok_or_else(|| self.create_retry_error(RetryCause::Unavailable, "list its property types")),
        }
    }

    /// Queries the search index, which is eventually consistent.
    pub async fn search_profiles<Properties: DeserializeOwned>(
        &self,
        query: &Value,
    ) -> Result<Page<Properties>, RequestError> {
        let page = self.request_json(Method::POST, &["profiles", "search"], Some(query)).await?;
        page.ok_or_else(|| self.create_retry_error(RetryCause::Unknown, "search its profiles"))
    }

    /// Returns false if Unomi responds 204 for the segment `id`.
    pub async fn has_segment(&self, id: &str) -> Result<bool, RequestError> {
        Ok(self.request_json::<IgnoredAny>(Method::GET, &["segments", id], None).await?.is_some())
    }

    /// Returns the current profile, which may not be indexed yet. An alias resolves to the profile that it refers to.
    pub async fn load_profile(&self, id: &str) -> Result<Option<Profile>, RequestError> {
        self.request_json(Method::GET, &["profiles", id], None).await
    }

    /// Creates the profile `id`, or merges `fields` into it if it exists.
    pub async fn save_profile(&self, id: &str, mut fields: Value) -> Result<(), RequestError> {
        (fields["itemId"], fields["itemType"]) = (json!(id), json!("profile"));
        let saved_profile: Option<Profile> = self.request_json(Method::POST, &["profiles"], Some(&fields)).await?;
        // A value that the index rejects causes the same empty response as an outage.
        saved_profile.map(drop).ok_or_else(|| self.create_retry_error(RetryCause::ServerError, "save a profile"))
    }

    /// Unomi's response is the same for success and failure, so the caller must verify the deletion.
    pub async fn delete_profile(&self, id: &str) -> Result<(), RequestError> {
        self.request_json::<IgnoredAny>(Method::DELETE, &["profiles", id], None).await.map(drop)
    }
}

/// Returns the error for the unknown property `name`. Its fix suggests a similar name from `registered_types`.
pub fn create_unregistered_error(name: &str, registered_types: &[PropertyType]) -> Error {
    let registration_fix = "register it in Unomi, with POST /cxs/profiles/properties";
    let fix =
        match text::find_closest_match(name, registered_types.iter().map(|property| property.metadata.id.as_str())) {
            Some(suggestion) => format!("map \"{suggestion}\" if that is the intended property, or {registration_fix}"),
            None => format!("{registration_fix}, or remove it from `mapping`"),
        };
    Error::new(format!("Unomi has no profile property \"{name}\""), fix)
}
