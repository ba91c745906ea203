//! Builds the URLs of Orion and Keystone from their configured base URLs.

use reqwest::Url;

/// The fix for a response that does not come from Orion.
pub const URL_FIX: &str = "set the target's `url` to Orion's address, such as \"http://orion:1026\"";

/// Appends `version` and `resource` to `base_url`, which may already end in `version`.
pub fn build_api_url(mut base_url: Url, version: &str, resource: &str) -> Url {
    let prefix = base_url.path().trim_end_matches('/').trim_end_matches(version).to_owned();
    base_url.set_path(&format!("{prefix}{version}{resource}"));
    base_url
}
