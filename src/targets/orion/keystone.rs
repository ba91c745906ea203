//! Obtains tokens from OpenStack Keystone v3, for an authenticating proxy in front of Orion.

use async_trait::async_trait;
use chrono::{DateTime, Utc};
use reqwest::header::HeaderName;
use serde_json::json;

use super::api_url::build_api_url;
use crate::clients::http::{HttpSettings, Issuer, RequestError, TokenGrant, TokenRequest, build_secret_header};
use crate::config::{Setting, parse_url, take_credentials};
use crate::diagnostics::Secret;

const AUTH_TOKEN: HeaderName = HeaderName::from_static("x-auth-token");

/// An `Issuer` of `X-Auth-Token` values, which uses password authentication.
pub struct Keystone(TokenRequest);

impl Keystone {
    /// On a FIWARE platform, the service is the domain and the service path is the project.
    pub fn parse(setting: &Setting, service: Option<&str>, path: &str, http: &HttpSettings) -> Option<Self> {
        let block = setting.get_optional_section()?;
        let url = parse_url(&block.get("url").require_value("url = \"http://keystone:5000\""));
        let user = block.get("user").require_value("user = loader").get_text();
        let password = block.get("password").require_value("password = ${PASSWORD}").read_secret();
        let domain = json!({ "name": block.get("domain").get_text().as_deref().or(service).unwrap_or("Default") });
        let domain_scope = Some(json!({ "domain": domain }));
        let project_scope = Some(json!({ "project": { "domain": domain, "name": path } }));
        let scope = block.get("scope").parse_choice(&[
            ("domain", domain_scope.clone()),
            ("project", project_scope),
            ("none", None),
        ]);
        let user = json!({ "domain": domain, "name": user?, "password": password?.expose_secret() });
        let mut auth = json!({ "identity": { "methods": ["password"], "password": { "user": user } } });
        if let Some(scope) = scope.unwrap_or(domain_scope) {
            auth["scope"] = scope;
        }
        let mut url = url?;
        take_credentials(&mut url);
        if !url.path().trim_end_matches('/').ends_with("/auth/tokens") {
            url = build_api_url(url, "/v3", "/auth/tokens");
        }
        url.query_pairs_mut().append_key_only("nocatalog");
        Some(Self(TokenRequest {
            http: http.clone(),
            url,
            authorization: None,
            content_type: "application/json",
            body: json!({ "auth": auth }).to_string(),
            fix: "correct `keystone`'s `url`, `user` and `password`; the user needs a role on the domain, \
                  or else `scope = project` or `scope = none`",
        }))
    }
}

#[async_trait]
impl Issuer for Keystone {
    fn get_description(&self) -> String {
        self.0.get_description()
    }

    async fn issue_token(&self) -> Result<TokenGrant, RequestError> {
        let (headers, body) = self.0.send_request().await?;
        let token = headers.get("x-subject-token").and_then(|token| token.to_str().ok());
        let value = token.and_then(|token| build_secret_header("", &Secret::from_token(token)));
        // Both timestamps come from Keystone, so clock skew does not affect the lifetime.
        let parse_time = |name: &str| body["token"][name].as_str()?.parse::<DateTime<Utc>>().ok();
        let lifetime = parse_time("expires_at")
            .and_then(|expiry_time| (expiry_time - parse_time("issued_at").unwrap_or_else(Utc::now)).to_std().ok());
        Ok(TokenGrant {
            name: AUTH_TOKEN,
            value: value.ok_or_else(|| self.0.create_missing_field_error("X-Subject-Token"))?,
            lifetime,
        })
    }
}
