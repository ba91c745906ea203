//! Parses an `auth` block, and authenticates requests by its scheme.

use std::sync::Arc;

use reqwest::header::{AUTHORIZATION, HeaderName, HeaderValue};
use reqwest::{Request, Response, StatusCode};

use super::oauth2::OAuth2;
use super::tokens::{Issuer, TokenCache};
use crate::clients::http::connection_budget::Client;
use crate::clients::http::error::RequestError;
use crate::clients::http::header::build_secret_header;
use crate::clients::http::response::parse_retry_after;
use crate::clients::http::settings::HttpSettings;
use crate::config::{Setting, build_basic_auth_header};
use crate::diagnostics::{Report, Result, Secret};
use crate::mapping::HeaderTemplates;

/// An authentication method. Clones share one token.
#[derive(Clone, Default)]
pub enum Auth {
    #[default]
    None,
    Header(HeaderName, HeaderValue),
    Query(String, Secret),
    Token(Arc<TokenCache>),
}

impl Auth {
    /// Parses an `auth` block. If there is none, `url_credentials` applies.
    pub fn parse(setting: &Setting, http: &HttpSettings, url_credentials: Option<HeaderValue>) -> Self {
        let Some(block) = setting.get_optional_section() else { return Self::from_authorization(url_credentials) };
        let kinds = ["basic", "bearer", "apiKey", "oauth2"].map(|kind| block.get(kind));
        if kinds.iter().filter(|kind| kind.is_set()).count() != 1 {
            setting.report_error(
                "needs exactly one of basic, bearer, apiKey and oauth2",
                "write `auth { bearer = ${TOKEN} }`",
            );
        }
        let [basic, bearer, api_key, oauth2] = &kinds;
        let oauth2 = OAuth2::parse(oauth2, http).map(Self::from_issuer);
        [parse_basic(basic), parse_bearer(bearer), parse_api_key(api_key), oauth2]
            .into_iter()
            .flatten()
            .next()
            .unwrap_or_default()
    }

    /// Sends `value` as the `Authorization` header, or no credentials if it is `None`.
    pub fn from_authorization(value: Option<HeaderValue>) -> Self {
        value.map_or(Self::None, |value| Self::Header(AUTHORIZATION, value))
    }

    /// Uses tokens from `issuer`. The first token is requested on first use.
    pub fn from_issuer(issuer: impl Issuer + 'static) -> Self {
        Self::Token(Arc::new(TokenCache::new(Box::new(issuer))))
    }

    /// Sends the request with its credentials, and once more with a new token if the token is rejected.
    /// Fails only if there is no response. `server` is the server's name for messages, without secrets.
    pub async fn send_request(
        &self,
        client: &Client,
        server: &str,
        mut request: Request,
    ) -> Result<Response, RequestError> {
        match self {
            Self::None => {}
            Self::Header(name, value) => _ = request.headers_mut().insert(name, value.clone()),
            Self::Query(name, key) => _ = request.url_mut().query_pairs_mut().append_pair(name, key.expose_secret()),
            // Boxed, so that the future of every other request does not include the renewal state.
            Self::Token(token_cache) => return Box::pin(send_with_token(token_cache, client, server, request)).await,
        }
        client.send_request(server, request).await
    }

    /// Requests a token if the method uses one. Other credentials cannot be tested without sending a row.
    pub async fn check_credentials(&self, report: &mut Report) -> Result<()> {
        let Self::Token(token_cache) = self else { return Ok(()) };
        token_cache.get_token(None).await?;
        report.add_success(format!("{} issued a token", token_cache.get_description()));
        Ok(())
    }
}

async fn send_with_token(
    token_cache: &TokenCache,
    client: &Client,
    server: &str,
    request: Request,
) -> Result<Response, RequestError> {
    let mut rejected_serial = None;
    loop {
        let token = token_cache.get_token(rejected_serial).await?;
        let mut request_copy = request.try_clone().expect("bodies are bytes, not streams");
        request_copy.headers_mut().insert(token.name, token.value);
        let response = client.send_request(server, request_copy).await?;
        let has_retry_after = || parse_retry_after(response.headers()).is_some();
        let is_rejected = match response.status() {
            StatusCode::UNAUTHORIZED => true,
            // With a `Retry-After`, a 403 is a rate limit.
            StatusCode::FORBIDDEN => !has_retry_after() && token_cache.allow_renewal_on_403(token.serial),
            status => {
                if status.is_success() {
                    token_cache.record_acceptance(token.serial);
                }
                false
            }
        };
        if !is_rejected || rejected_serial.replace(token.serial).is_some() {
            return Ok(response);
        }
        if has_retry_after() {
            token_cache.discard_token(token.serial);
            return Ok(response);
        }
    }
}

fn parse_secret_header(prefix: &str, setting: &Setting) -> Option<HeaderValue> {
    let value = build_secret_header(prefix, &setting.read_secret()?);
    if value.is_none() {
        setting.report_error("is empty or contains a control character", "set it to only the secret, on one line");
    }
    value
}

fn parse_basic(setting: &Setting) -> Option<Auth> {
    let block = setting.get_optional_section()?;
    let (user, password) = (block.get("user").require_value("user = loader"), block.get("password").read_secret());
    let name = user.get_text()?;
    if name.contains(':') {
        user.report_error(
            "contains a colon, which HTTP Basic does not allow",
            "move the text after the colon to `password`",
        );
    }
    // Some APIs take their key as the user, with no password.
    let password = password.filter(|password| !password.expose_secret().is_empty()).unwrap_or_else(|| {
        Secret::new(&name);
        Secret::default()
    });
    Some(Auth::Header(AUTHORIZATION, build_basic_auth_header(&name, &password)))
}

fn parse_bearer(setting: &Setting) -> Option<Auth> {
    Some(Auth::Header(AUTHORIZATION, parse_secret_header("Bearer ", setting)?))
}

fn parse_api_key(setting: &Setting) -> Option<Auth> {
    let block = setting.get_optional_section()?;
    let (header, query, value) = (block.get("header"), block.get("query"), block.get("value"));
    let value = value.require_value("value = ${API_KEY}");
    match (header.is_set(), query.is_set()) {
        (true, false) => {
            let name = HeaderTemplates::parse_name(&header.get_text()?, &header);
            name.zip(parse_secret_header("", &value)).map(|(name, value)| Auth::Header(name, value))
        }
        (false, true) => {
            let key = value.read_secret()?;
            Secret::new(url::form_urlencoded::byte_serialize(key.expose_secret().as_bytes()).collect::<String>());
            Some(Auth::Query(query.get_text()?, key))
        }
        _ => {
            setting.report_error(
                "needs exactly one of `header` and `query`",
                "set either `header = X-Api-Key` or `query = api_key`",
            );
            None
        }
    }
}
