//! Runs a `oneshot` export on the regular pipeline, with a temporary state store.
//!
//! Invariant: the export completes before the first response byte is sent, so a client never receives a partial segment
//! as a complete one.

use std::fs::File;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use axum::http::StatusCode;
use chrono::Utc;
use tokio::sync::Semaphore;
use tokio_util::sync::CancellationToken;

use super::api_errors::convert_to_bad_request;
use super::configuration::Configuration;
use super::history::Execution;
use super::job;
use super::service::ConfigurationService;
use super::settings::RouterSettings;
use crate::admin::ApiError;
use crate::diagnostics::{Error, Monitor, Result};
use crate::pipeline::{Listener, RunMode};
use crate::runtime::run_blocking;
use crate::state::read_dead_letter_page;
use crate::stores::registry::open_store;
use crate::stores::settings::StoreSettings;

const EXPORT_FILE_NAME: &str = "profiles.csv";
/// Limits concurrent exports, since each occupies disk space for a whole segment and a scroll query in Unomi.
static EXPORT_PERMITS: Semaphore = Semaphore::const_new(2);
/// An error that persists for this long is returned to the waiting client.
const ERROR_TIMEOUT: Duration = Duration::from_secs(5);

/// Returns the exported file, already unlinked, or `None` if the export is empty. Dropping the future cancels the
/// export.
pub async fn run_export(
    service: &ConfigurationService,
    configuration: &Configuration,
    settings: &RouterSettings,
) -> Result<(Option<File>, Execution), ApiError> {
    let _permit = EXPORT_PERMITS.acquire().await;
    let started_at = Utc::now().timestamp_millis();
    let temp_directory =
        tempfile::tempdir_in(service.supervisor.store.get_temp_directory()).map_err(convert_io_error)?;
    let config = Arc::new(
        job::build_download_listener(configuration, settings, temp_directory.path(), EXPORT_FILE_NAME)
            .map_err(convert_to_bad_request)?,
    );
    let store_settings =
        StoreSettings { directory: temp_directory.path().join("state"), shared_store: None, loss_marker: None };
    let store = run_blocking(move || {
        open_store(&store_settings)?.ok_or_else(|| convert_io_error(io::ErrorKind::ResourceBusy.into()))
    })
    .await?;
    let listener =
        Listener::new(&config, &service.get_config().get_pipeline_settings(), &store, Monitor::new(config.get_name()));
    let shutdown = CancellationToken::new();
    let outcome = tokio::select! {
        outcome = listener.run_pipeline(RunMode::Once(config.source.clone()), &shutdown) => outcome,
        export_error = wait_for_persistent_error(&listener.monitor) => Err(export_error),
    };
    outcome.map_err(|export_error| ApiError(StatusCode::BAD_GATEWAY, export_error))?;
    if let Some(stored_dead_letter) =
        read_dead_letter_page(&store.get_listener_state(config.get_name()), 0, 1).await?.pop()
    {
        let message = format!(
            "{} cannot be exported: {}",
            stored_dead_letter.dead_letter.location,
            stored_dead_letter.dead_letter.format_reason()
        );
        return Err(ApiError::new(StatusCode::BAD_GATEWAY, message, "correct the profile, or omit that property"));
    }
    let file = match File::open(temp_directory.path().join(EXPORT_FILE_NAME)) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => None,
        open_result => Some(open_result.map_err(convert_io_error)?),
    };
    let row_count = listener.monitor.lock_status().counts.delivered_count;
    Ok((file, Execution::new(0, started_at, row_count)))
}

async fn wait_for_persistent_error(monitor: &Monitor) -> Error {
    loop {
        tokio::time::sleep(ERROR_TIMEOUT / 10).await;
        let status = monitor.lock_status();
        let mut errors = status.active_errors.iter();
        if let Some(active_error) = errors.find(|active_error| active_error.start_time + ERROR_TIMEOUT < Utc::now()) {
            return active_error.error.clone();
        }
    }
}

/// Converts an I/O error on the export's temporary files.
pub fn convert_io_error(error: io::Error) -> Error {
    Error::new(format!("the export cannot be stored in `stateDir`: {error}"), "ask the operator to check that disk")
}
