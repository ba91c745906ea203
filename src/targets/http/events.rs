//! The default target: Herogi's events API, or any API that accepts the same body.

use std::sync::Arc;

use super::endpoint::Endpoint;
use crate::clients::http::{Auth, Framing, HttpSettings};
use crate::config::{Section, build_basic_auth_header, create_placeholder_url, parse_url};
use crate::contracts::TargetConfig;

/// `appId` and `appSecret` take precedence over credentials in `url`. Errors are reported on the settings.
pub fn parse(target: &Section) -> Arc<dyn TargetConfig> {
    let url = target.get("url").require_value("url = \"https://stream.herogi.com/event\"");
    let default_endpoint = Endpoint::from_events_url(parse_url(&url).unwrap_or_else(create_placeholder_url));
    let (mut id, mut secret) = (target.get("appId"), target.get("appSecret"));
    if id.is_set() || secret.is_set() {
        (id, secret) = (id.require_value("appId = ${APP_ID}"), secret.require_value("appSecret = ${APP_SECRET}"));
    }
    let basic_auth = id.get_text().zip(secret.read_secret()).map(|(id, secret)| build_basic_auth_header(&id, &secret));
    let auth = Auth::from_authorization(basic_auth.or_else(|| default_endpoint.url.get_credentials()));
    let (framing, limits) = Framing::parse(target);
    Arc::new(
        Endpoint { auth, framing, limits, http: HttpSettings::parse(target), ..default_endpoint }
            .parse_response_policy(target),
    )
}

/// Returns a substitute for an invalid target, in a configuration that will be rejected.
pub fn create_placeholder() -> Arc<dyn TargetConfig> {
    Arc::new(Endpoint::from_events_url(create_placeholder_url()))
}
