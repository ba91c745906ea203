//! Parses the settings of an `http` target.

use std::sync::Arc;

use reqwest::Method;

use super::endpoint::Endpoint;
use super::request_mapper::{Body, RequestMapper};
use crate::clients::http::{Auth, Framing, HttpSettings};
use crate::config::{Section, create_placeholder_url};
use crate::contracts::{TargetConfig, WriteScope};
use crate::mapping::{BodyTemplate, HeaderTemplates, UrlTemplate};

/// Errors are reported on the settings, and invalid values are replaced by defaults.
pub fn parse(target: &Section) -> Arc<dyn TargetConfig> {
    let url = UrlTemplate::parse(&target.get("url").require_value("url = \"https://api.example/users/{id}\""));
    let url = url.unwrap_or_else(|| UrlTemplate::from_constant_url(create_placeholder_url()));
    let method = target.get("method").parse("an HTTP method, such as POST, PUT, PATCH, DELETE or GET", |name| {
        name.to_uppercase().parse().ok().filter(|method| method != Method::CONNECT)
    });
    let method = method.unwrap_or(Method::POST);
    let body = match BodyTemplate::parse(&target.get("body")) {
        Some(template) => Body::Template(template),
        None if [Method::GET, Method::HEAD, Method::DELETE].contains(&method) => Body::None,
        None => Body::AllColumns,
    };
    if matches!(body, Body::None) && target.has_key("batch") {
        target
            .get("batch")
            .report_error(format!("a {method} request has no body for the rows"), "add `body`, or remove `batch`");
    }
    let (headers, http) = (HeaderTemplates::parse(&target.get("headers")), HttpSettings::parse(target));
    let (framing, limits) = Framing::parse(target);
    let write_scope = get_write_scope(&method, &body).filter(|_| !target.has_key("batch"));
    let mapper = RequestMapper {
        url: url.clone(),
        headers: headers.clone(),
        body,
        should_omit_nulls: target.get("omitNulls").parse_boolean().unwrap_or(false),
        ordering_key: target.get("orderingKey").get_text_list().unwrap_or_default(),
        required_names: target.get("required").get_text_list().unwrap_or_default(),
        write_scope,
    };
    let endpoint = Endpoint {
        method,
        auth: Auth::parse(&target.get("auth"), &http, url.get_credentials()),
        should_gzip: target.get("gzip").parse_boolean().unwrap_or(false),
        mapper: Some(mapper),
        url,
        headers,
        framing,
        http,
        limits,
        response_policy: Arc::default(),
    };
    Arc::new(endpoint.parse_response_policy(target))
}

/// A DELETE with a body has no scope: the body selects what is deleted, so requests to one URL are distinct events.
fn get_write_scope(method: &Method, body: &Body) -> Option<WriteScope> {
    match (method.as_str(), body) {
        ("PUT", _) | ("DELETE", Body::None) => Some(WriteScope::Entire),
        // Even without a template, a value can name the field to set, as in the columns `id,field,value`.
        ("PATCH", _) => Some(WriteScope::Unknown),
        _ => None,
    }
}
