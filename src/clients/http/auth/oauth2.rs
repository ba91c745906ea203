//! OAuth 2.0's client credentials grant (RFC 6749, section 4.4).

use std::time::Duration;

use async_trait::async_trait;
use reqwest::header::AUTHORIZATION;
use serde_json::Value;
use url::form_urlencoded::{Serializer, byte_serialize};

use super::token_request::TokenRequest;
use super::tokens::{Issuer, TokenGrant};
use crate::clients::http::error::RequestError;
use crate::clients::http::header::build_secret_header;
use crate::clients::http::settings::HttpSettings;
use crate::config::{Setting, build_basic_auth_header, parse_url, take_credentials};
use crate::diagnostics::Secret;

/// An `Issuer` of bearer tokens.
pub struct OAuth2(TokenRequest);

impl OAuth2 {
    /// Returns `None` if `setting` is unset, or after reporting a missing or invalid key.
    pub fn parse(setting: &Setting, http: &HttpSettings) -> Option<Self> {
        let block = setting.get_optional_section()?;
        let url = parse_url(&block.get("tokenUrl").require_value("tokenUrl = \"https://login.example/token\""));
        let id = block.get("clientId").require_value("clientId = rowcast").get_text();
        let secret = block.get("clientSecret").require_value("clientSecret = ${CLIENT_SECRET}").read_secret();
        let has_body_credentials =
            block.get("clientAuth").parse_choice(&[("basic", false), ("body", true)]).unwrap_or(false);
        let mut form = Serializer::new(String::new());
        form.append_pair("grant_type", "client_credentials");
        for key in ["scope", "audience"] {
            if let Some(values) = block.get(key).get_text_list() {
                form.append_pair(key, &values.join(" "));
            }
        }
        // RFC 8707, section 2: each resource is a separate parameter.
        for resource in block.get("resource").get_text_list().unwrap_or_default() {
            form.append_pair("resource", &resource);
        }
        let (mut url, id, secret) = (url?, id?, secret?);
        take_credentials(&mut url);
        let encode = |text: &str| byte_serialize(text.as_bytes()).collect::<String>();
        let encoded_secret = Secret::new(encode(secret.expose_secret()));
        if has_body_credentials {
            form.append_pair("client_id", &id).append_pair("client_secret", secret.expose_secret());
        }
        Some(Self(TokenRequest {
            http: http.clone(),
            url,
            // Section 2.3.1: both parts are form-encoded before they are joined.
            authorization: (!has_body_credentials).then(|| build_basic_auth_header(&encode(&id), &encoded_secret)),
            content_type: "application/x-www-form-urlencoded",
            body: form.finish(),
            fix: "correct `tokenUrl`, `clientId`, `clientSecret` or `scope` in `auth.oauth2`; \
                  some servers need `clientAuth = body`",
        }))
    }
}

#[async_trait]
impl Issuer for OAuth2 {
    fn get_description(&self) -> String {
        self.0.get_description()
    }

    async fn issue_token(&self) -> Result<TokenGrant, RequestError> {
        let (_, body) = self.0.send_request().await?;
        let value =
            body["access_token"].as_str().and_then(|token| build_secret_header("Bearer ", &Secret::from_token(token)));
        // Some servers quote the number.
        let seconds = match &body["expires_in"] {
            Value::String(text) => text.parse().ok(),
            number => number.as_f64(),
        };
        let lifetime = seconds
            .and_then(|seconds| Duration::try_from_secs_f64(seconds).ok())
            .filter(|lifetime| !lifetime.is_zero());
        Ok(TokenGrant {
            name: AUTHORIZATION,
            value: value.ok_or_else(|| self.0.create_missing_field_error("access_token"))?,
            lifetime,
        })
    }
}
