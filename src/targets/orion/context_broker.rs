//! Implements `TargetConfig` and `Target` for the Orion Context Broker.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use async_trait::async_trait;
use bytes::Bytes;
use reqwest::header::{CONTENT_TYPE, HeaderName, HeaderValue};
use reqwest::{Method, Response, StatusCode, Url};
use tokio::sync::Mutex;

use super::api_url::{URL_FIX, build_api_url};
use super::keystone::Keystone;
use super::mapper::rules::{self, report_rule_violation};
use super::mapper::{EntityMapper, UnnumberedEntity};
use super::numbering::NumberAllocator;
use crate::clients::http::{Auth, Client, Framing, HttpSettings, RequestError, read_response};
use crate::config::{Section, create_placeholder_url, parse_url, redact_url, take_credentials};
use crate::contracts::{
    Context, Mapper, Request, RequestLimits, RetryCause, RowValidator, SendOutcome, Target, TargetConfig,
    get_max_uncommitted_rows,
};
use crate::diagnostics::{Error, Report, Result};
use crate::row::RowId;

const SERVICE: HeaderName = HeaderName::from_static("fiware-service");
const SERVICE_PATH: HeaderName = HeaderName::from_static("fiware-servicepath");
/// Orion's default for `-inReqPayloadMaxSize`.
const MAX_BODY_BYTES: usize = 1 << 20;

#[derive(Clone)]
struct OrionConfig {
    /// The URL without the path of the NGSIv2 operation.
    base_url: Url,
    service: Option<String>,
    service_path: String,
    auth: Auth,
    framing: Framing,
    http: HttpSettings,
    limits: RequestLimits,
    preview_count: Arc<AtomicU64>,
}

/// Errors are reported on the settings, and an invalid `url` is replaced by a placeholder.
pub fn parse(target: &Section) -> Arc<dyn TargetConfig> {
    let url = parse_url(&target.get("url").require_value("url = \"http://orion:1026\""));
    let mut base_url = url.unwrap_or_else(create_placeholder_url);
    let url_credentials = take_credentials(&mut base_url);
    let prefix = base_url.path().trim_end_matches('/').trim_end_matches("/op/update").to_owned();
    base_url.set_path(&prefix);

    let (service, path_setting, mut path) = (target.get("service"), target.get("servicePath"), Vec::new());
    let service =
        service.get_text().inspect(|name| report_rule_violation(&service, rules::validate_level("service", name)));
    report_rule_violation(
        &path_setting,
        rules::write_path(&mut path, "/", &path_setting.get_text().unwrap_or_default()),
    );
    let path = String::from_utf8_lossy(&path).into_owned();

    let http = HttpSettings::parse(target);
    if target.has_key("keystone") && target.has_key("auth") {
        target.get("auth").report_error("cannot be used with `keystone`", "keep one of the two");
    }
    let keystone = Keystone::parse(&target.get("keystone"), service.as_deref(), &path, &http).map(Auth::from_issuer);
    let auth = keystone.unwrap_or(Auth::parse(&target.get("auth"), &http, url_credentials));
    let framing = Framing::Array { prefix: br#"{"actionType":"append","entities":"#.to_vec(), suffix: b"}".to_vec() };
    let limits = framing.parse_limits(target, &target.get("batch").get_section(), MAX_BODY_BYTES);
    Arc::new(OrionConfig {
        base_url,
        service,
        service_path: path,
        auth,
        framing,
        http,
        limits,
        preview_count: Arc::default(),
    })
}

impl OrionConfig {
    fn build_request(&self, method: Method, url: Url, path: &[u8]) -> reqwest::Request {
        let to_header_value =
            |text| HeaderValue::from_bytes(text).expect("services and paths are letters, digits, _ and /");
        let mut request = reqwest::Request::new(method, url);
        request
            .headers_mut()
            .extend(self.service.as_ref().map(|service| (SERVICE, to_header_value(service.as_bytes()))));
        request.headers_mut().insert(SERVICE_PATH, to_header_value(path));
        request
    }
}

/// Classifies any `response` other than Orion's expected success status.
async fn classify_failure(display_url: &str, response: Response) -> RequestError {
    let status = response.status();
    if status.is_success() {
        return RequestError::Hold(Error::new(
            format!("{display_url} returned {status}, which is not an Orion response"),
            URL_FIX,
        ));
    }
    match RequestError::from_failed_response(display_url, response).await {
        RequestError::Rejected { response: excerpt, .. } if excerpt.contains("\"MISSING_HEADERS\"") => {
            RequestError::Hold(Error::new(
                format!("{display_url} returned {excerpt}"),
                "the proxy in front of Orion needs the target's `service` and `keystone`, so set both",
            ))
        }
        // Orion returns 400, not 404, for an unknown path.
        RequestError::Rejected { response: excerpt, .. } if excerpt.to_lowercase().contains("\"service not found") => {
            RequestError::Hold(Error::new(format!("{display_url} returned {excerpt}"), URL_FIX))
        }
        RequestError::Hold(error) if matches!(status.as_u16(), 401 | 403) => RequestError::Hold(Error::new(
            error.message,
            "check the target's `keystone` or `auth`, and that the user has a role on this service and service path",
        )),
        error => error,
    }
}

#[async_trait]
impl TargetConfig for OrionConfig {
    fn get_description(&self) -> String {
        let service = self.service.as_ref().map_or(String::new(), |service| format!("service {service}, "));
        format!("Orion at {} ({service}path {})", redact_url(&self.base_url).trim_end_matches('/'), self.service_path)
    }

    fn get_request_limits(&self) -> &RequestLimits {
        &self.limits
    }

    fn create_mapper(&self, listener: &Section) -> Box<dyn Mapper> {
        Box::new(EntityMapper::parse(listener, &self.service_path))
    }

    async fn open_target(&self, context: &Context) -> Result<Arc<dyn Target>> {
        let url = build_api_url(self.base_url.clone(), "/v2", "/op/update");
        let retained_row_count = 2 * get_max_uncommitted_rows(&self.limits) as u64;
        Ok(Arc::new(OrionTarget {
            config: self.clone(),
            client: self.http.get_client(&url)?,
            display_url: redact_url(&url),
            url,
            number_allocator: Mutex::new(NumberAllocator::load_pages(context.state.clone(), retained_row_count).await?),
        }))
    }

    async fn check_target(&self, report: &mut Report) -> Result<()> {
        self.auth.check_credentials(report).await?;
        let mut url = build_api_url(self.base_url.clone(), "/v2", "/entities");
        url.query_pairs_mut().append_pair("limit", "1").append_pair("attrs", "dateCreated");
        let (client, display_url) = (self.http.get_client(&url)?, redact_url(&url));
        let request = self.build_request(Method::GET, url, self.service_path.as_bytes());
        let response = self.auth.send_request(&client, &display_url, request).await?;
        match response.status() {
            StatusCode::OK => {
                let response = read_response(&display_url, response, MAX_BODY_BYTES).await;
                if !response.is_ok_and(|response| response.body.trim_ascii_start().starts_with(b"[")) {
                    return Err(Error::new(
                        format!("{display_url} responded, but not with a list of entities"),
                        URL_FIX,
                    ));
                }
                report.add_success(format!("{} lists its entities", self.get_description()));
            }
            // A user with only write permission cannot list entities.
            StatusCode::FORBIDDEN => report.add_warning(Error::from(classify_failure(&display_url, response).await)),
            _ => return Err(classify_failure(&display_url, response).await.into()),
        }
        report.add_note("no entity was written, so the permission to write is untested");
        Ok(())
    }

    fn build_row_validator(&self) -> RowValidator {
        let (base_path, framing) = (self.service_path.clone(), self.framing.clone());
        Box::new(move |route, body| {
            let relative_path = str::from_utf8(route).ok().and_then(|path| path.strip_prefix(&base_path));
            let mut expected_route = Vec::new();
            rules::write_path(&mut expected_route, &base_path, relative_path.unwrap_or_default())?;
            if route != expected_route {
                return Err(format!("its service path is not under the target's `servicePath` ({base_path})"));
            }
            framing.validate_body(
                UnnumberedEntity::from_body(body).map(|body| body.build_numbered_body(0)).as_deref().unwrap_or(body),
            )
        })
    }

    fn format_preview(&self, route: &[u8], body: &[u8]) -> Vec<u8> {
        let numbered_body = UnnumberedEntity::from_body(body)
            .map(|body| body.build_numbered_body(self.preview_count.fetch_add(1, Ordering::Relaxed)));
        [br#"{"servicePath":""#, route, br#"","entity":"#, numbered_body.as_deref().unwrap_or(body), b"}"].concat()
    }
}

struct OrionTarget {
    config: OrionConfig,
    client: Client,
    url: Url,
    display_url: String,
    number_allocator: Mutex<NumberAllocator>,
}

impl OrionTarget {
    async fn append_entities(&self, path: &[u8], entities: Vec<Bytes>) -> SendOutcome {
        let mut request = self.config.build_request(Method::POST, self.url.clone(), path);
        request.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static("application/json"));
        *request.body_mut() = Some(self.config.framing.join_bodies(entities).into());
        match self.config.auth.send_request(&self.client, &self.display_url, request).await {
            Ok(response) if response.status() == StatusCode::NO_CONTENT => SendOutcome::Delivered,
            Ok(response) if matches!(response.status().as_u16(), 401 | 403) => {
                classify_failure(&format!("{} (path {})", self.display_url, String::from_utf8_lossy(path)), response)
                    .await
                    .into()
            }
            // An append is idempotent, so a partially applied batch is bisected like a rejected one.
            Ok(response) => classify_failure(&self.display_url, response).await.into(),
            Err(error) => error.into(),
        }
    }
}

#[async_trait]
impl Target for OrionTarget {
    async fn send_request(&self, request: Request) -> SendOutcome {
        let Some(bodies) =
            request.bodies.iter().map(|body| UnnumberedEntity::from_body(body)).collect::<Option<Vec<_>>>()
        else {
            return self.append_entities(&request.route, request.bodies).await;
        };
        let rows: Vec<RowId> = bodies.iter().map(|body| body.row_id).collect();
        let numbers = match self.number_allocator.lock().await.assign_numbers(&rows).await {
            Ok(numbers) => numbers,
            Err(error) => return SendOutcome::Retry { cause: RetryCause::Unavailable, error, retry_after: None },
        };
        let entities =
            bodies.iter().zip(numbers).map(|(body, number)| body.build_numbered_body(number).into()).collect();
        let outcome = self.append_entities(&request.route, entities).await;
        if outcome == SendOutcome::Delivered || (rows.len() == 1 && matches!(outcome, SendOutcome::Rejected { .. })) {
            self.number_allocator.lock().await.acknowledge_rows(&rows);
        }
        outcome
    }
}
