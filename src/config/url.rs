//! Parses and redacts URLs that may contain credentials.

use base64::Engine;
use reqwest::Url;
use reqwest::header::HeaderValue;

use super::section::Setting;
use crate::diagnostics::Secret;

/// Parses an `http` or `https` URL. It may contain secrets, so error messages do not include it.
pub fn parse_url(setting: &Setting) -> Option<Url> {
    parse_url_text(setting, &setting.get_text()?)
}

/// Like `parse_url`, for `text` that is derived from the value of `setting`.
pub fn parse_url_text(setting: &Setting, text: &str) -> Option<Url> {
    let fix = "write it in quotes, as in \"https://api.example/event\"";
    match Url::parse(text.trim()) {
        Ok(url) if matches!(url.scheme(), "http" | "https") => {
            if let Some(password) = url.password() {
                Secret::new(password);
                Secret::new(percent_encoding::percent_decode_str(password).decode_utf8_lossy());
            }
            for (_, value) in url.query_pairs().filter(|(name, _)| is_sensitive_name(name)) {
                Secret::new(value);
            }
            return Some(url);
        }
        Ok(_) => setting.report_error("must begin with https:// or http://", fix),
        Err(error) => setting.report_error(format!("is not a URL ({error})"), fix),
    }
    None
}

/// True if the parameter or header `name` suggests that its value is a secret.
pub fn is_sensitive_name(name: &str) -> bool {
    ["key", "token", "secret", "pass", "auth", "sig", "code"]
        .iter()
        .any(|keyword| name.to_lowercase().contains(keyword))
}

/// Formats `url` without credentials and query. Long path segments are masked, because they may be webhook secrets.
pub fn redact_url(url: &Url) -> String {
    let is_possible_secret = |segment: &str| segment.len() >= 20 && segment.contains(|c: char| c.is_ascii_digit());
    let path: Vec<&str> =
        url.path().split('/').map(|segment| if is_possible_secret(segment) { "***" } else { segment }).collect();
    format!("{}{}", url.origin().ascii_serialization(), path.join("/"))
}

/// Removes the user and password from `url`, and returns them as an `Authorization` value.
pub fn take_credentials(url: &mut Url) -> Option<HeaderValue> {
    let decode = |text: &str| percent_encoding::percent_decode_str(text).decode_utf8_lossy().into_owned();
    let (user, password) = (decode(url.username()), url.password().map(decode));
    url.set_username("").and(url.set_password(None)).ok()?;
    (!user.is_empty() || password.is_some())
        .then(|| build_basic_auth_header(&user, &Secret::new(password.unwrap_or_default())))
}

/// Returns a sensitive `Authorization` value for HTTP Basic, and registers the encoded form as a secret.
pub fn build_basic_auth_header(user: &str, password: &Secret) -> HeaderValue {
    let encoded_credentials =
        Secret::new(base64::prelude::BASE64_STANDARD.encode(format!("{user}:{}", password.expose_secret())));
    let mut value = HeaderValue::try_from(format!("Basic {}", encoded_credentials.expose_secret()))
        .expect("base64 is a valid header");
    value.set_sensitive(true);
    value
}

/// Returns a substitute for an invalid URL, in a configuration that will be rejected.
pub fn create_placeholder_url() -> Url {
    Url::parse("http://unset.invalid").expect("the placeholder URL is valid")
}
