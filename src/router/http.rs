//! The HTTP endpoints under `/cxs`. Successful responses match Unomi's.

use std::sync::Arc;

use axum::body::Body;
use axum::extract::{Path, Request, State};
use axum::http::StatusCode;
use axum::http::header::{CONTENT_DISPOSITION, CONTENT_LENGTH, CONTENT_TYPE};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use axum::{Extension, Json, Router, middleware};
use serde_json::Value;
use tokio_util::io::ReaderStream;

use super::api_errors::convert_to_bad_request;
use super::catalog::{self, Catalog};
use super::configuration::{Configuration, ConfigurationKind};
use super::service::ConfigurationService;
use super::settings::RouterSettings;
use super::{authentication, download, upload};
use crate::admin::ApiError;
use crate::diagnostics::convert_join_error;
use crate::state::ROUTER_NAMESPACE;

/// Allows for a client that posts back the executions that it read, with all their line errors.
const MAX_BODY_BYTES: usize = 8 << 20;

type RouteState = State<(Arc<ConfigurationService>, ConfigurationKind)>;
type SettingsExtension = Extension<Arc<RouterSettings>>;
type ApiResult<T = Response> = Result<T, ApiError>;

/// Returns the routes relative to `/cxs`, all of which require authentication.
pub fn build_routes(service: &Arc<ConfigurationService>) -> Router {
    let build_endpoints = |kind: ConfigurationKind, oneshot_handler| {
        let format_path = |suffix| format!("/{}Configuration{suffix}", kind.as_str());
        Router::new()
            .route(&format_path(""), get(list_configurations).post(save_configuration))
            .route(&format_path("/"), get(list_configurations).post(save_configuration))
            .route(&format_path("/{id}"), get(get_configuration).delete(delete_configuration))
            .route(&format_path("/oneshot"), oneshot_handler)
            .with_state((service.clone(), kind))
    };
    let fix = "use /cxs/importConfiguration or /cxs/exportConfiguration; send other requests to Unomi itself";
    build_endpoints(ConfigurationKind::Import, post(handle_import))
        .merge(build_endpoints(ConfigurationKind::Export, post(handle_export)))
        .fallback(async move || ApiError::new(StatusCode::NOT_FOUND, "there is no such endpoint", fix))
        .layer(middleware::from_fn_with_state(service.clone(), authentication::require_credentials))
}

/// Runs `operation` in its own task, so that a client disconnect does not cancel it.
async fn run_to_completion<T: Send + 'static>(
    operation: impl Future<Output = ApiResult<T>> + Send + 'static,
) -> ApiResult<T> {
    tokio::spawn(operation).await.map_err(convert_join_error)?
}

fn is_json(request: &Request) -> bool {
    let content_type = request.headers().get(CONTENT_TYPE).and_then(|value| value.to_str().ok()).unwrap_or_default();
    content_type
        .split(';')
        .next()
        .is_some_and(|content_type| content_type.trim().eq_ignore_ascii_case("application/json"))
}

/// Requires the JSON content type, which an HTML form cannot send, to prevent cross-site request forgery.
async fn read_configuration(kind: ConfigurationKind, request: Request) -> ApiResult<Configuration> {
    if !is_json(&request) {
        let fix = "send `Content-Type: application/json`";
        return Err(ApiError::new(StatusCode::UNSUPPORTED_MEDIA_TYPE, "the Content-Type is not JSON", fix));
    }
    let body = axum::body::to_bytes(request.into_body(), MAX_BODY_BYTES).await.map_err(|_| {
        let message = format!("the body is truncated, or larger than {} MiB", MAX_BODY_BYTES >> 20);
        ApiError::new(StatusCode::PAYLOAD_TOO_LARGE, message, "send one configuration, without its executions")
    })?;
    Configuration::parse(kind, &body).map_err(convert_to_bad_request)
}

async fn list_configurations(State((service, kind)): RouteState) -> ApiResult<Json<Vec<Value>>> {
    let mut documents = Vec::new();
    for configuration in Catalog::load_from_store(&service.supervisor.store)
        .await?
        .configurations
        .values()
        .filter(|configuration| configuration.kind == kind)
    {
        documents.push(service.render_configuration(configuration).await?);
    }
    Ok(Json(documents))
}

async fn get_configuration(State((service, kind)): RouteState, Path(id): Path<String>) -> ApiResult {
    let state = service.supervisor.store.get_listener_state(ROUTER_NAMESPACE);
    Ok(match catalog::find_configuration(&state, kind, &id).await? {
        Some(configuration) => Json(service.render_configuration(&configuration).await?).into_response(),
        None => StatusCode::NO_CONTENT.into_response(),
    })
}

async fn save_configuration(
    State((service, kind)): RouteState,
    Extension(settings): SettingsExtension,
    request: Request,
) -> ApiResult<Json<Value>> {
    let configuration = read_configuration(kind, request).await?;
    run_to_completion(async move { service.save_configuration(configuration, &settings).await.map(Json) }).await
}

async fn delete_configuration(
    State((service, kind)): RouteState,
    Extension(settings): SettingsExtension,
    Path(id): Path<String>,
) -> ApiResult<StatusCode> {
    run_to_completion(async move {
        service.delete_configuration(kind, &id, &settings).await.map(|()| StatusCode::NO_CONTENT)
    })
    .await
}

async fn handle_import(
    State((service, _)): RouteState,
    Extension(settings): SettingsExtension,
    request: Request,
) -> ApiResult<()> {
    if is_json(&request) {
        return Err(upload::build_malformed_error("it is JSON, which belongs at /cxs/exportConfiguration/oneshot"));
    }
    // `receive_upload` creates `uploadPath`, which by default is inside `stateDir`.
    service.supervisor.store.verify_files().await?;
    let (id, staged_upload) = upload::receive_upload(request, &settings).await?;
    run_to_completion(async move { service.import_upload(&id, staged_upload, &settings).await }).await
}

async fn handle_export(
    State((service, kind)): RouteState,
    Extension(settings): SettingsExtension,
    request: Request,
) -> ApiResult {
    let configuration = read_configuration(kind, request).await?;
    let (file, execution) = download::run_export(&service, &configuration, &settings).await?;
    service.record_download(&configuration.id, execution).await?;
    let (length, body) = match file {
        Some(file) => {
            let length = file.metadata().map_err(download::convert_io_error)?.len();
            (length, Body::from_stream(ReaderStream::with_capacity(tokio::fs::File::from_std(file), 64 << 10)))
        }
        None => (0, Body::empty()),
    };
    let content_disposition =
        chrono::Local::now().format("attachment; filename=Profiles_export_%Y-%m-%d-%H-%M.csv").to_string();
    let headers = [
        (CONTENT_TYPE, "text/csv; charset=UTF-8".to_owned()),
        (CONTENT_DISPOSITION, content_disposition),
        (CONTENT_LENGTH, length.to_string()),
    ];
    Ok((headers, body).into_response())
}
