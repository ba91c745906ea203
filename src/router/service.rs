//! Reconciles the supervisor's listeners with the configuration file and with the configurations posted to any agent.

use std::collections::{BTreeMap, HashMap};
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use axum::http::StatusCode;
use serde_json::{Value, json};

use super::api_errors::convert_to_bad_request;
use super::catalog::{self, Catalog};
use super::configuration::{Configuration, ConfigurationKind};
use super::encryption::Keyring;
use super::execution_recorder;
use super::history::{self, Execution};
use super::job::{self, Job};
use super::job_kind::JobKind;
use super::settings::RouterSettings;
use super::upload::{self, StagedUpload};
use crate::admin::ApiError;
use crate::agent::{AgentConfig, ListenerLock, ReloadSummary, Supervisor, delete_listener_state, find_file_conflict};
use crate::diagnostics::{Component, Error, Monitor, Result, text};
use crate::pipeline::ListenerConfig;
use crate::runtime::lock_mutex;
use crate::state::{self, KeyRange, ListenerRegistration, WriteBatch};

/// The interval at which an agent on a shared store checks for configurations posted to other agents.
const CATALOG_POLL_INTERVAL: Duration = Duration::from_secs(1);
const MAX_CONFIGURATION_COUNT: usize = 1000;

type ListenerCache = HashMap<String, (Job, Result<Arc<ListenerConfig>>)>;

/// Applies the configuration file and the router API's changes to the supervisor, one change at a time.
pub struct ConfigurationService {
    pub supervisor: Arc<Supervisor>,
    file_config: Mutex<(AgentConfig, Option<Arc<RouterSettings>>)>,
    /// The error that prevents a posted listener from running, by listener name.
    listener_errors: Mutex<BTreeMap<String, Error>>,
    /// Locked for the duration of every change.
    applied_state: tokio::sync::Mutex<AppliedState>,
}

/// The inputs from which the supervisor's current listeners were built.
#[derive(Default)]
struct AppliedState {
    catalog: Catalog,
    listener_cache: ListenerCache,
    /// Retains the secrets from before a reload, so that rotating a secret requires no further step.
    keyring: Keyring,
}

impl ConfigurationService {
    /// Starts no listener; `start_listeners` does.
    pub fn new(supervisor: Arc<Supervisor>, config: AgentConfig, settings: Option<Arc<RouterSettings>>) -> Arc<Self> {
        let file_config = Mutex::new((config, settings));
        Arc::new(Self { supervisor, file_config, listener_errors: Mutex::default(), applied_state: Default::default() })
    }

    /// Returns the configuration file as last loaded, without the posted listeners.
    pub(super) fn get_config(&self) -> AgentConfig {
        lock_mutex(&self.file_config).0.clone()
    }

    /// Returns `None` if the router API is disabled.
    pub fn get_settings(&self) -> Option<Arc<RouterSettings>> {
        lock_mutex(&self.file_config).1.clone()
    }

    /// Applies the initial listeners. A shared store may be unreachable, so its catalog is loaded in the background
    /// unless `is_single_run` is true.
    pub async fn start_listeners(self: &Arc<Self>, is_single_run: bool) -> Result<()> {
        let mut applied_state = self.applied_state.lock().await;
        if self.supervisor.store.cluster.is_some() && !is_single_run {
            tokio::spawn(poll_catalog(Arc::downgrade(self)));
        } else if self.supervisor.store.cluster.is_none() || self.get_settings().is_some() {
            applied_state.catalog = Catalog::load_from_store(&self.supervisor.store).await?;
        }
        self.apply_catalog(&mut applied_state).await;
        Ok(())
    }

    /// Replaces the configuration file's settings with `config`, and rebuilds all posted listeners.
    pub async fn reload_config(&self, config: AgentConfig, settings: Option<Arc<RouterSettings>>) -> ReloadSummary {
        let mut applied_state = self.applied_state.lock().await;
        *lock_mutex(&self.file_config) = (config, settings);
        applied_state.listener_cache.clear();
        self.apply_catalog(&mut applied_state).await
    }

    /// Whether a posted listener that should run cannot be started.
    pub fn has_listener_errors(&self) -> bool {
        !lock_mutex(&self.listener_errors).is_empty()
    }

    async fn apply_catalog(&self, applied_state: &mut AppliedState) -> ReloadSummary {
        if let Err(error) = self.decrypt_catalog(applied_state).await {
            tracing::error!("the router's stored passwords were not encrypted with the current key: {error}");
        }
        let (config, mut previous_cache) = (self.get_config(), std::mem::take(&mut applied_state.listener_cache));
        let (mut listeners, mut listener_errors) = (Vec::new(), BTreeMap::new());
        for (settings, job) in self
            .get_settings()
            .iter()
            .flat_map(|settings| job::list_jobs(&applied_state.catalog).map(move |job| (settings, job)))
        {
            let name = job.get_listener_name();
            let build_result = match previous_cache.remove(&name).filter(|(previous_job, _)| *previous_job == job) {
                Some((_, build_result)) => build_result,
                None => {
                    job.build_recorded_listener(settings).inspect_err(|error| tracing::error!("cannot run {error}"))
                }
            };
            let conflict = build_result.as_ref().ok().and_then(|listener_config| {
                find_file_conflict(listener_config, config.listeners.iter().chain(&listeners))
            });
            match conflict
                .inspect(|error| tracing::error!("cannot run {name}: {error}"))
                .map_or_else(|| build_result.clone(), Err)
            {
                Ok(listener) => listeners.push(listener),
                Err(error) => _ = listener_errors.insert(name.clone(), error),
            }
            applied_state.listener_cache.insert(name, (job, build_result));
        }
        *lock_mutex(&self.listener_errors) = listener_errors;
        self.supervisor.apply_config(&config.with_listeners(listeners)).await
    }

    /// Also encrypts the passwords that are stored as plaintext or under a previous secret.
    async fn decrypt_catalog(&self, AppliedState { catalog, keyring, .. }: &mut AppliedState) -> Result<()> {
        let Some(settings) = self.get_settings() else { return Ok(()) };
        let has_new_secret = keyring.set_secrets(&settings.encryption_secrets);
        if catalog.decrypt_passwords(keyring).await? || (has_new_secret && !catalog.configurations.is_empty()) {
            catalog::encrypt_passwords(&*self.supervisor.store.backend, keyring).await?;
        }
        Ok(())
    }

    async fn refresh_catalog(&self, applied_state: &mut AppliedState) -> Result<()> {
        if catalog::load_revision(&self.supervisor.store).await? != applied_state.catalog.revision {
            applied_state.catalog = Catalog::load_from_store(&self.supervisor.store).await?;
            self.apply_catalog(applied_state).await;
        }
        Ok(())
    }

    /// Validates, stores and applies `configuration`. Returns its API representation.
    pub(super) async fn save_configuration(
        &self,
        mut configuration: Configuration,
        settings: &RouterSettings,
    ) -> Result<Value, ApiError> {
        let mut applied_state = self.applied_state.lock().await;
        self.refresh_catalog(&mut applied_state).await?;
        let previous_configuration = applied_state.catalog.get(configuration.kind, &configuration.id);
        let configurations = applied_state.catalog.configurations.values();
        if previous_configuration.is_none() && configurations.len() >= MAX_CONFIGURATION_COUNT {
            let message =
                format!("there are {} already", text::format_count(configurations.len() as u64, "configuration"));
            return Err(ApiError::new(StatusCode::CONFLICT, message, "delete those that are no longer used"));
        }
        let decrypted_configurations = previous_configuration
            .into_iter()
            .chain(configurations)
            .filter(|existing_configuration| existing_configuration.ensure_decrypted().is_ok());
        let previous_uris: Vec<&str> = decrypted_configurations
            .flat_map(|existing_configuration| existing_configuration.iter_uris().map(|(_, uri)| uri))
            .collect();
        let find_cause = |error| {
            previous_configuration
                .and_then(|previous_configuration| previous_configuration.ensure_decrypted().err())
                .unwrap_or(error)
        };
        configuration.restore_passwords(&previous_uris).map_err(find_cause).map_err(convert_to_bad_request)?;
        configuration.version =
            previous_configuration.map_or(0, |previous_configuration| previous_configuration.version) + 1;
        let configuration = Arc::new(configuration);
        job::validate_configuration(&configuration, settings).map_err(convert_to_bad_request)?;
        if configuration.kind == ConfigurationKind::Import && configuration.is_active() && configuration.is_recurrent()
        {
            let listener = Job { kind: JobKind::Import, configuration: configuration.clone() }
                .build_listener(settings)
                .map_err(convert_to_bad_request)?;
            let running_listeners: Vec<_> =
                self.supervisor.get_listeners().into_iter().map(|listener| listener.config).collect();
            find_file_conflict(&listener, &running_listeners).map(convert_to_bad_request).map_or(Ok(()), Err)?;
        }
        if previous_configuration.is_none() {
            self.finish_deletion(configuration.kind, &configuration.id, settings).await?;
        }
        catalog::save_configuration(&self.supervisor.store, &configuration, &mut applied_state.keyring).await?;
        tracing::info!(
            "the {} configuration {} was saved through the router API",
            configuration.kind.as_str(),
            configuration.id
        );
        self.refresh_catalog(&mut applied_state).await?;
        Ok(self.render_configuration(&configuration).await?)
    }

    /// Also deletes the history and the pause flag of its listeners, and their positions unless they have dead letters.
    pub(super) async fn delete_configuration(
        &self,
        kind: ConfigurationKind,
        id: &str,
        settings: &RouterSettings,
    ) -> Result<(), ApiError> {
        let (store, mut applied_state) = (&self.supervisor.store, self.applied_state.lock().await);
        self.refresh_catalog(&mut applied_state).await?;
        if applied_state.catalog.get(kind, id).is_none() {
            return Ok(());
        }
        let names = list_listener_names(kind, id);
        let _locks = self.lock_listeners(&names).await?;
        catalog::delete_configuration(store, kind, id).await?;
        crate::runtime::check_failpoint!("router.after_configuration_deletion");
        tracing::info!("the {} configuration {id} was deleted through the router API", kind.as_str());
        self.refresh_catalog(&mut applied_state).await?;
        Ok(self.delete_listener_data(kind, id, &names, settings).await?)
    }

    /// Completes a `delete_configuration` that was interrupted, so that a new configuration `id` inherits nothing.
    async fn finish_deletion(
        &self,
        kind: ConfigurationKind,
        id: &str,
        settings: &RouterSettings,
    ) -> Result<(), ApiError> {
        let mut names = Vec::new();
        for name in list_listener_names(kind, id) {
            if ListenerRegistration::load_registration(&self.supervisor.store.get_listener_state(&name))
                .await?
                .is_some()
            {
                names.push(name);
            }
        }
        let _locks = self.lock_listeners(&names).await?;
        Ok(self.delete_listener_data(kind, id, &names, settings).await?)
    }

    async fn lock_listeners(&self, names: &[String]) -> Result<Vec<ListenerLock>, ApiError> {
        let mut locks = Vec::new();
        for name in names {
            locks.push(
                self.supervisor.lock_listener(name).await.map_err(|error| ApiError(StatusCode::CONFLICT, error))?,
            );
        }
        Ok(locks)
    }

    /// Archives the uploads of the configuration `id`, and deletes the state of its locked listeners `names`.
    async fn delete_listener_data(
        &self,
        kind: ConfigurationKind,
        id: &str,
        names: &[String],
        settings: &RouterSettings,
    ) -> Result<()> {
        let store = &self.supervisor.store;
        if kind == ConfigurationKind::Import {
            upload::archive_remaining_uploads(settings, id).await?;
        }
        for name in names {
            let mut writes = WriteBatch::default();
            writes.delete_range(KeyRange::from_prefix(execution_recorder::HISTORY_PREFIX));
            store.get_listener_state(name).commit_writes(writes).await?;
            if let Some(cluster) = &store.cluster {
                cluster.set_paused(name, false).await?;
            }
            if let Err(error) = delete_listener_state(store, name).await {
                tracing::warn!("{error}");
            }
        }
        Ok(())
    }

    /// On success, the uploaded file is durable and its listener is recorded in the store.
    pub(super) async fn import_upload(
        &self,
        id: &str,
        staged_upload: StagedUpload,
        settings: &RouterSettings,
    ) -> Result<(), ApiError> {
        let mut applied_state = self.applied_state.lock().await;
        self.refresh_catalog(&mut applied_state).await?;
        let Some(configuration) = applied_state.catalog.get(ConfigurationKind::Import, id).cloned() else {
            let message = format!("there is no import configuration \"{}\"", text::truncate_text(id, 100));
            return Err(ApiError::new(
                StatusCode::NOT_FOUND,
                message,
                "save it first, and send its itemId as importConfigId",
            ));
        };
        let job = Job { kind: JobKind::Upload, configuration };
        job.build_listener(settings).map_err(convert_to_bad_request)?;
        if !applied_state.catalog.uploaded_ids.contains(id) {
            catalog::record_upload(&self.supervisor.store, id).await?;
            self.refresh_catalog(&mut applied_state).await?;
        }
        let file_name = staged_upload.persist_file(upload::get_upload_directory(settings, id)).await?;
        tracing::info!("{}: received {file_name}", job.get_listener_name());
        self.supervisor.find_listener(&job.get_listener_name()).inspect(|listener| listener.poll_trigger.notify_one());
        Ok(())
    }

    /// Adds a `oneshot` export to the history of the configuration `id`, if that exists.
    pub(super) async fn record_download(&self, id: &str, execution: Execution) -> Result<()> {
        let (store, _state_guard) = (&self.supervisor.store, self.applied_state.lock().await);
        match catalog::find_configuration(
            &store.get_listener_state(state::ROUTER_NAMESPACE),
            ConfigurationKind::Export,
            id,
        )
        .await?
        {
            Some(_) => catalog::record_download(store, id, execution).await,
            None => Ok(()),
        }
    }

    /// Returns the API representation of `configuration`, with its status and executions.
    pub(super) async fn render_configuration(&self, configuration: &Configuration) -> Result<Value> {
        let (store, mut document) = (&self.supervisor.store, configuration.to_json());
        let mut executions = if configuration.kind == ConfigurationKind::Export {
            catalog::load_downloads(store, &configuration.id).await?
        } else {
            Vec::new()
        };
        let (mut is_running, mut build_error, mut runtime_error) = (false, None, None);
        for job_kind in JobKind::list_for_configuration(configuration.kind) {
            let name = job_kind.get_listener_name(&configuration.id);
            let (mut job_executions, has_open_run) =
                execution_recorder::load_history(&store.get_listener_state(&name), configuration).await?;
            executions.append(&mut job_executions);
            is_running |= has_open_run && (*job_kind == JobKind::Upload || configuration.is_active());
            build_error = build_error.or(lock_mutex(&self.listener_errors).get(&name).cloned());
            let listener = self.supervisor.find_listener(&name);
            runtime_error = runtime_error
                .or(listener.and_then(|handle| Some(handle.monitor.lock_status().active_errors.last()?.error.clone())));
        }
        let executions = history::retain_newest(executions);
        if let Some(error) = build_error.as_ref().or(runtime_error.as_ref()) {
            document["systemMetadata"] = json!({ "problem": error.to_string() });
        }
        document["status"] = match build_error {
            Some(_) => "ERRORS".into(),
            None if is_running => "RUNNING".into(),
            None => executions.last().map(Execution::get_status).into(),
        };
        document["executions"] = executions.iter().map(|execution| execution.to_json(configuration.kind)).collect();
        Ok(document)
    }
}

async fn poll_catalog(service: Weak<ConfigurationService>) {
    let monitor = Monitor::new("router");
    while let Some(service) = service.upgrade() {
        // The revision is loaded without holding the lock, so that an unresponsive store does not block a reload.
        let applied_revision = service.applied_state.lock().await.catalog.revision.clone();
        let refresh_result = match service.get_settings() {
            None => Ok(()),
            Some(_) => match catalog::load_revision(&service.supervisor.store).await {
                Ok(latest_revision) if latest_revision != applied_revision => {
                    service.refresh_catalog(&mut *service.applied_state.lock().await).await
                }
                result => result.map(drop),
            },
        };
        match refresh_result {
            Ok(()) => monitor.clear_error(Component::Store),
            Err(error) => monitor.report_error(Component::Store, error),
        }
        drop(service);
        tokio::time::sleep(CATALOG_POLL_INTERVAL).await;
    }
}

fn list_listener_names(kind: ConfigurationKind, id: &str) -> Vec<String> {
    JobKind::list_for_configuration(kind).iter().map(|job_kind| job_kind.get_listener_name(id)).collect()
}
