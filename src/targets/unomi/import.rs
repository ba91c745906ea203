//! Implements `TargetConfig` and `Target` for the import of Unomi profiles.

use std::sync::{Arc, Once};
use std::time::{Duration, Instant};

use async_trait::async_trait;
use serde_json::{Value, json};
use tokio::sync::Mutex;

use super::mapper::{MappedProfile, OverwritePolicy, ProfileMapper};
use super::resolver::{self, ProfileEntry, ProfileResolver};
use super::types::PropertyTypes;
use crate::clients::http::RequestError;
use crate::clients::unomi::UnomiClient;
use crate::config::Section;
use crate::contracts::{Context, Mapper, Request, RequestLimits, SendOutcome, Target, TargetConfig};
use crate::diagnostics::{Monitor, Report, Result};

/// A property type that is changed in Unomi takes effect after at most this duration.
const TYPES_CACHE_TTL: Duration = Duration::from_secs(60);
/// A failed fetch is cached briefly, so that all waiting rows share its result.
const FAILURE_CACHE_TTL: Duration = Duration::from_millis(100);
const SKIP_MESSAGE: &str = "a row whose profile exists is skipped, since `overwriteExistingProfiles` is not true";

#[derive(Clone)]
struct UnomiConfig {
    api: UnomiClient,
    limits: RequestLimits,
    mapper: ProfileMapper,
}

/// The mapping is empty until `create_listener_config` parses it from a listener.
pub fn parse(target: &Section) -> Arc<dyn TargetConfig> {
    Arc::new(UnomiConfig {
        api: UnomiClient::parse(target),
        limits: RequestLimits::parse(target, 1),
        mapper: ProfileMapper::default(),
    })
}

async fn fetch_types(api: &UnomiClient, mapper: &ProfileMapper) -> Result<Arc<PropertyTypes>, RequestError> {
    PropertyTypes::from_mapping(mapper, &api.fetch_property_types().await?).map(Arc::new).map_err(RequestError::Hold)
}

#[async_trait]
impl TargetConfig for UnomiConfig {
    fn get_description(&self) -> String {
        self.api.description.clone()
    }

    fn get_request_limits(&self) -> &RequestLimits {
        &self.limits
    }

    fn create_listener_config(&self, listener: &Section) -> Option<Arc<dyn TargetConfig>> {
        Some(Arc::new(Self { mapper: ProfileMapper::parse(listener), ..self.clone() }))
    }

    fn create_mapper(&self, _: &Section) -> Box<dyn Mapper> {
        Box::new(self.mapper.clone())
    }

    fn get_secret_key(&self) -> Option<&'static str> {
        Some(resolver::SECRET_KEY)
    }

    async fn open_target(&self, context: &Context) -> Result<Arc<dyn Target>> {
        let mapper = self.mapper.clone();
        let resolver =
            ProfileResolver::open_resolver(self.api.clone(), mapper.merging_property.clone(), &context.state).await?;
        let (monitor, skip_message_once) = (context.monitor.clone(), Once::new());
        let import = ImportTarget {
            api: self.api.clone(),
            mapper,
            resolver,
            cached_types: Mutex::default(),
            monitor,
            skip_message_once,
        };
        // A `--once` run fails instead of holding on an error that requires operator action.
        if context.is_single_run
            && let Err(RequestError::Hold(error)) = import.get_types().await
        {
            return Err(error);
        }
        Ok(Arc::new(import))
    }

    async fn check_target(&self, report: &mut Report) -> Result<()> {
        self.api.search_profiles::<Value>(&json!({ "limit": 1 })).await?;
        report.add_success(format!("{} accepts the credentials, and searches its profiles", self.api.description));
        // The router's target has no mapping until one is posted.
        if self.mapper.get_property_names().next().is_none() {
            return Ok(());
        }
        fetch_types(&self.api, &self.mapper).await?;
        report.add_success("every mapped property has a type in Unomi");
        if self.mapper.overwrite == OverwritePolicy::Nothing {
            report.add_note(SKIP_MESSAGE);
        }
        report.add_note("no profile was written, so saving is untested");
        Ok(())
    }
}

/// The result of `fetch_types`, and its expiry time.
type CachedTypes = (Result<Arc<PropertyTypes>, RequestError>, Instant);

enum ImportResult {
    /// The profile now has the state that the row requests.
    Applied,
    /// The profile exists, and `OverwritePolicy::Nothing` leaves it unchanged.
    Skipped,
}

struct ImportTarget {
    api: UnomiClient,
    mapper: ProfileMapper,
    resolver: ProfileResolver,
    cached_types: Mutex<Option<CachedTypes>>,
    monitor: Arc<Monitor>,
    /// Ensures that `SKIP_MESSAGE` is logged only once.
    skip_message_once: Once,
}

impl ImportTarget {
    async fn get_types(&self) -> Result<Arc<PropertyTypes>, RequestError> {
        let mut cache = self.cached_types.lock().await;
        if let Some((types, _)) = cache.as_ref().filter(|(_, expiry_time)| Instant::now() < *expiry_time) {
            return types.clone();
        }
        let types = fetch_types(&self.api, &self.mapper).await;
        *cache =
            Some((types.clone(), Instant::now() + if types.is_ok() { TYPES_CACHE_TTL } else { FAILURE_CACHE_TTL }));
        types
    }

    /// Safe to retry after a failure at any point.
    async fn import_row(&self, body: &[u8]) -> Result<ImportResult, RequestError> {
        let create_rejection = |response| RequestError::Rejected { response, is_too_large: false };
        let MappedProfile { mut properties, should_delete } = self.mapper.parse_body(body).map_err(create_rejection)?;
        self.get_types()
            .await?
            .convert_properties(&mut properties, &self.mapper.multi_value)
            .map_err(create_rejection)?;
        let value = &mut properties[&self.mapper.merging_property];
        // A value that is stored with surrounding whitespace would never match a search.
        if let Value::String(text) = value {
            *text = text.trim().to_owned();
        }
        match self.resolver.find_profile(value).await? {
            ProfileEntry::Vacant(_) if should_delete => {}
            ProfileEntry::Occupied(profile) if should_delete => self.resolver.delete_profile(profile, value).await?,
            ProfileEntry::Vacant(id) => {
                properties.retain(|_, value| !value.is_null());
                self.api.save_profile(&id, json!({ "scope": "integration", "properties": properties })).await?;
            }
            ProfileEntry::Occupied(_) if self.mapper.overwrite == OverwritePolicy::Nothing => {
                self.skip_message_once.call_once(|| self.monitor.log_info(SKIP_MESSAGE));
                return Ok(ImportResult::Skipped);
            }
            ProfileEntry::Occupied(profile) => {
                properties.retain(|name, value| {
                    let stored_value = profile.properties.get(name).unwrap_or(&Value::Null);
                    // Overwriting a list of merging values would remove its other elements.
                    let is_shared_key = *name == self.mapper.merging_property && stored_value.is_array();
                    self.mapper.overwrite.should_overwrite(name) && value != stored_value && !is_shared_key
                });
                if properties.is_empty() {
                    return Ok(ImportResult::Applied);
                }
                // Unomi clears `segments` if the request omits it.
                let segments = profile.segments.unwrap_or_default();
                self.api
                    .save_profile(&profile.item_id, json!({ "properties": properties, "segments": segments }))
                    .await?;
            }
        }
        Ok(ImportResult::Applied)
    }
}

#[async_trait]
impl Target for ImportTarget {
    async fn send_request(&self, request: Request) -> SendOutcome {
        let mut is_all_skipped = true;
        for body in &request.bodies {
            match self.import_row(body).await {
                Ok(ImportResult::Applied) => is_all_skipped = false,
                Ok(ImportResult::Skipped) => {}
                Err(error) => return error.into(),
            }
        }
        if is_all_skipped { SendOutcome::Skipped } else { SendOutcome::Delivered }
    }
}
