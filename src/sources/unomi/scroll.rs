//! Reads a segment's profiles page by page.
//!
//! Invariant: a scroll ends without an error only if it returned all profiles of the segment, and no others.

use std::collections::HashMap;

use serde_json::value::RawValue;
use serde_json::{Value, json};

use crate::clients::unomi::{self, Page, UnomiClient};
use crate::diagnostics::{Error, Result, text};

const PAGE_SIZE: usize = 1000;
/// How long Unomi keeps the scroll between two pages.
const SCROLL_TIME_VALIDITY: &str = "10m";

/// Values remain raw JSON, so that numbers keep their exact digits.
type Properties = HashMap<String, Box<RawValue>>;
/// A profile whose property values are unparsed.
pub type Profile = unomi::Profile<Properties>;

/// A server-side cursor over the profiles of `segment`.
pub struct Scroll<'a> {
    api: &'a UnomiClient,
    segment: &'a str,
    first_page: Option<Vec<Profile>>,
    scroll_id: Option<String>,
    expected_count: u64,
    received_count: u64,
}

/// Verifies first that `segment` exists, because a search in an unknown segment does not fail.
async fn fetch_first_page(api: &UnomiClient, segment: &str, mut query: Value) -> Result<Page<Properties>> {
    if !api.has_segment(segment).await? {
        let message = format!("{} has no segment \"{segment}\"", api.description);
        return Err(Error::new(message, "set `segment` to one of the ids that GET /cxs/segments lists"));
    }
    let parameters = json!({ "segments": [segment], "matchType": "in" });
    query["condition"] = json!({ "type": "profileSegmentCondition", "parameterValues": parameters });
    Ok(api.search_profiles(&query).await?)
}

/// Returns the formatted size of `segment`, such as `1,200 profiles`.
pub async fn fetch_profile_count(api: &UnomiClient, segment: &str) -> Result<String> {
    let page = fetch_first_page(api, segment, json!({ "limit": 1 })).await?;
    let prefix = if page.total_size_relation.is_some_and(|relation| relation != "EQUAL") { "at least " } else { "" };
    Ok(format!("{prefix}{}", text::format_count(page.total_size, "profile")))
}

impl<'a> Scroll<'a> {
    /// Fetches the first page. Fails if `segment` does not exist.
    pub async fn start_scroll(api: &'a UnomiClient, segment: &'a str) -> Result<Self> {
        let page =
            fetch_first_page(api, segment, json!({ "limit": PAGE_SIZE, "scrollTimeValidity": SCROLL_TIME_VALIDITY }))
                .await?;
        let Page { list, scroll_identifier: scroll_id, total_size: expected_count, .. } = page;
        Ok(Self { api, segment, first_page: Some(list), scroll_id, expected_count, received_count: 0 })
    }

    /// Returns `None` after the last page. Fails if a profile is not in the segment, or if profiles are missing.
    pub async fn fetch_next_page(&mut self) -> Result<Option<Vec<Profile>>> {
        let profiles = match (self.first_page.take(), &self.scroll_id) {
            (Some(first_page), _) => first_page,
            (None, Some(scroll_id)) => {
                let query = json!({ "scrollIdentifier": scroll_id, "scrollTimeValidity": SCROLL_TIME_VALIDITY });
                let page = self.api.search_profiles(&query).await?;
                self.scroll_id = page.scroll_identifier.or(self.scroll_id.take());
                page.list
            }
            (None, None) => Vec::new(),
        };
        let is_member = |profile: &Profile| profile.segments.iter().flatten().any(|id| id == self.segment);
        if !profiles.iter().all(is_member) {
            let message =
                format!("{} returned a profile that is not in the segment \"{}\"", self.api.description, self.segment);
            return Err(Error::new(
                message,
                "check that its base plugin, which has profileSegmentCondition, is running",
            ));
        }
        self.received_count += profiles.len() as u64;
        if profiles.is_empty() && self.received_count < self.expected_count {
            let received_count = text::format_number(self.received_count);
            let expected_count = text::format_count(self.expected_count, "profile");
            let message =
                format!("{} returned only {received_count} of the segment's {expected_count}", self.api.description);
            return Err(Error::new_transient(
                message,
                "the export restarts; if the error persists, check Unomi's storage",
            ));
        }
        Ok(Some(profiles).filter(|profiles| !profiles.is_empty()))
    }
}
