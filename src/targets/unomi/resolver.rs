//! Finds the profile with a merging value, although the search index is eventually consistent.
//!
//! A new profile's id is derived from its merging value, so that it can be loaded before it is indexed, also after a
//! crash. A profile id allows impersonating that visitor, so the id also depends on a secret: 32 random bytes, stored
//! under `target/profile-id-secret`. A search hit is only a candidate: it matches if the loaded profile has the value.

use std::collections::VecDeque;
use std::sync::Mutex;

use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use super::mapper::{fold_merging_value, to_index_lowercase};
use crate::clients::http::RequestError;
use crate::clients::unomi::{Page, Profile, UnomiClient};
use crate::contracts::RetryCause;
use crate::diagnostics::{Result, text};
use crate::runtime::lock_mutex;
use crate::state::{ListenerState, load_or_create_secret};

/// The state key of the secret from which profile ids are derived.
pub const SECRET_KEY: &str = "target/profile-id-secret";
const MAX_SEARCH_HITS: usize = 10;
/// A derived id is occupied if its profile's value has changed. More collisions than this indicate a systematic cause.
const MAX_ID_ATTEMPTS: u32 = 100;
/// Evicting a deleted id too early only causes a retry.
const MAX_DELETED_IDS: usize = 16_384;

/// The result of resolving a merging value.
pub enum ProfileEntry {
    Occupied(Profile),
    /// The id for a new profile.
    Vacant(String),
}

/// Resolves values of the merging `property` to profiles.
pub struct ProfileResolver {
    api: UnomiClient,
    property: String,
    secret: Vec<u8>,
    /// The ids that this resolver deleted most recently, which the index may still list.
    deleted_ids: Mutex<VecDeque<String>>,
}

impl ProfileResolver {
    /// Loads the id secret from `state`, and creates it if necessary.
    pub async fn open_resolver(api: UnomiClient, property: String, state: &ListenerState) -> Result<Self> {
        Ok(Self {
            api,
            property,
            secret: load_or_create_secret(state, SECRET_KEY).await?,
            deleted_ids: Mutex::default(),
        })
    }

    /// `value` is a string or an integer. Rejects the row if several profiles have that value.
    pub async fn find_profile(&self, value: &Value) -> Result<ProfileEntry, RequestError> {
        let key = to_merging_key(value).unwrap_or_default();
        let page: Page = self.api.search_profiles(&self.build_query(value)).await?;
        if let Some(mismatch) = page.list.iter().find(|hit| !self.has_merging_value(hit, &key)) {
            let stored_value = mismatch.properties.get(&self.property).unwrap_or(&Value::Null).to_string();
            return Err(self.create_rejection(
                value,
                &format!("the search returned a profile with {}", text::truncate_text(&stored_value, 80)),
            ));
        }
        let mut matches: Vec<Profile> = Vec::new();
        for hit in &page.list {
            match self.api.load_profile(&hit.item_id).await? {
                Some(profile) if matches.iter().any(|existing_profile| existing_profile.item_id == profile.item_id) => {
                }
                Some(profile) => matches.extend(self.has_merging_value(&profile, &key).then_some(profile)),
                None if lock_mutex(&self.deleted_ids).iter().rev().any(|id| *id == hit.item_id) => {}
                // A failed read is indistinguishable from a deletion until the index is refreshed.
                None => {
                    return Err(self
                        .api
                        .create_retry_error(RetryCause::Unavailable, "load a profile that its search lists"));
                }
            }
        }
        if matches.len() > 1 || page.total_size > MAX_SEARCH_HITS as u64 {
            return Err(self.create_rejection(value, &format!("{} profiles have that value", page.total_size)));
        }
        if let Some(profile) = matches.pop() {
            return Ok(ProfileEntry::Occupied(profile));
        }
        for id in (0..MAX_ID_ATTEMPTS).map(|attempt| self.derive_profile_id(&key, attempt)) {
            match self.api.load_profile(&id).await? {
                Some(profile) if self.has_merging_value(&profile, &key) => return Ok(ProfileEntry::Occupied(profile)),
                Some(_) => {}
                None => return Ok(ProfileEntry::Vacant(id)),
            }
        }
        Err(self.create_rejection(value, "Unomi repeatedly changes that value in the profiles that are created for it"))
    }

    /// Deletes the `profile` that `find_profile` returned for `value`, and verifies the deletion.
    pub async fn delete_profile(&self, profile: Profile, value: &Value) -> Result<(), RequestError> {
        self.api.delete_profile(&profile.item_id).await?;
        {
            let mut deleted_ids = lock_mutex(&self.deleted_ids);
            if deleted_ids.len() == MAX_DELETED_IDS {
                deleted_ids.pop_front();
            }
            deleted_ids.push_back(profile.item_id);
        }
        match self.find_profile(value).await? {
            ProfileEntry::Vacant(_) => Ok(()),
            ProfileEntry::Occupied(_) => Err(self.api.create_retry_error(RetryCause::Unknown, "delete a profile")),
        }
    }

    fn build_query(&self, value: &Value) -> Value {
        let name = format!("properties.{}", self.property);
        let mut parameters = json!({ "propertyName": name, "comparisonOperator": "equals" });
        match value.as_str().map(to_index_lowercase) {
            // Unomi evaluates a value that begins with `script::` or `parameter::`, but only in lower case.
            Some(text) if text.contains("::") => parameters["propertyValue"] = text.to_ascii_uppercase().into(),
            Some(text) => parameters["propertyValue"] = text.into(),
            None => parameters["propertyValueInteger"] = value.clone(),
        }
        let condition = json!({ "type": "profilePropertyCondition", "parameterValues": parameters });
        json!({ "offset": 0, "limit": MAX_SEARCH_HITS, "condition": condition })
    }

    fn has_merging_value(&self, profile: &Profile, key: &str) -> bool {
        let stored_value = profile.properties.get(&self.property).unwrap_or(&Value::Null);
        let values = stored_value.as_array().map_or(std::slice::from_ref(stored_value), Vec::as_slice);
        values.iter().any(|value| to_merging_key(value).as_deref() == Some(key))
    }

    /// Formats the id as a random UUID, like Unomi's own ids.
    fn derive_profile_id(&self, key: &str, attempt: u32) -> String {
        let input = json!([self.property, key, attempt]).to_string();
        let hash = Sha256::new().chain_update(&self.secret).chain_update(input).finalize();
        uuid::Builder::from_random_bytes(*hash.first_chunk().expect("a hash is 32 bytes")).into_uuid().to_string()
    }

    fn create_rejection(&self, value: &Value, reason: &str) -> RequestError {
        let value = value.to_string();
        let response =
            format!("for {} = {}, {reason}, so nothing was changed", self.property, text::truncate_text(&value, 80));
        RequestError::Rejected { response, is_too_large: false }
    }
}

fn to_merging_key(value: &Value) -> Option<String> {
    match value {
        Value::String(text) => Some(fold_merging_value(text)),
        Value::Number(number) => Some(number.to_string()),
        _ => None,
    }
}
