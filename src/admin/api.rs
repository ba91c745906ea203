//! The `/api` routes, through which the status page and scripts inspect and control listeners.

use std::sync::Arc;

use axum::extract::rejection::QueryRejection;
use axum::extract::{FromRequestParts, Path, Query, State};
use axum::http::StatusCode;
use axum::http::request::Parts;
use axum::response::IntoResponse;
use axum::routing::{get, post};
use axum::{Json, Router, middleware};
use chrono::{DateTime, Utc};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::access_control::{self, ApiError};
use super::server_state::ServerState;
use super::throughput::ListenerSample;
use crate::diagnostics::{self, Error, Secret, convert_join_error, text};
use crate::pipeline::{Listener, ReplayReport};
use crate::state::{
    AgentStatus, ClusterStatus, DeadLetterMetadata, ReplaySummary, delete_all_dead_letters, read_dead_letter_page,
};

const DEFAULT_PAGE_SIZE: usize = 50;
const MAX_PAGE_SIZE: usize = 200;

type StateExtractor = State<Arc<ServerState>>;
type ApiResult<T = Value> = Result<Json<T>, ApiError>;

/// Returns the routes under `/api`. Each requires `token` as a bearer token.
pub fn build_routes(token: Secret) -> Router<Arc<ServerState>> {
    Router::new()
        .route("/listeners", get(list_listeners))
        .route("/listeners/{name}/pause", post(pause_listener))
        .route("/listeners/{name}/resume", post(resume_listener))
        .route("/listeners/{name}/poll", post(trigger_poll))
        .route("/listeners/{name}/dead-letters", get(list_dead_letters).delete(drop_dead_letters))
        .route("/listeners/{name}/dead-letters/replay", post(replay_dead_letters))
        .fallback(async || ApiError::new(StatusCode::NOT_FOUND, "unknown API endpoint", "start at /api/listeners"))
        .layer(middleware::from_fn_with_state(token, access_control::require_token))
}

/// Extracts the listener from the `{name}` path parameter.
struct ListenerExtractor(Listener);

impl FromRequestParts<Arc<ServerState>> for ListenerExtractor {
    type Rejection = ApiError;

    async fn from_request_parts(parts: &mut Parts, server_state: &Arc<ServerState>) -> Result<Self, ApiError> {
        let name =
            Path::<String>::from_request_parts(parts, server_state).await.map(|Path(name)| name).unwrap_or_default();
        server_state.supervisor.find_listener(&name).map(Self).ok_or_else(|| build_unknown_listener_error(&name))
    }
}

fn build_unknown_listener_error(name: &str) -> ApiError {
    let message = format!("there is no listener \"{}\"", text::truncate_text(name, 100));
    ApiError::new(StatusCode::NOT_FOUND, message, "use a name from /api/listeners, percent-encoded")
}

fn build_conflict_error(error: Error) -> ApiError {
    ApiError(StatusCode::CONFLICT, error)
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct ListenersResponse {
    version: &'static str,
    started_at: DateTime<Utc>,
    /// The reference time for computing ages, because the client's clock may be wrong.
    now: DateTime<Utc>,
    listeners: Vec<ListenerSample>,
    /// All agents of a shared store. Empty for a local store.
    agents: Vec<AgentStatus>,
}

async fn list_listeners(State(server_state): StateExtractor) -> Json<ListenersResponse> {
    let ClusterStatus { agents, listeners } = server_state.supervisor.get_cluster_status().await;
    Json(ListenersResponse {
        version: env!("CARGO_PKG_VERSION"),
        started_at: server_state.sampler.started_at,
        listeners: server_state.sampler.build_samples(listeners),
        agents,
        now: Utc::now(),
    })
}

/// Runs `mutation` to completion, even if the client disconnects.
async fn run_mutation<T: Send + 'static>(
    server_state: Arc<ServerState>,
    mutation: impl Future<Output = ApiResult<T>> + Send + 'static,
) -> ApiResult<T> {
    let task = tokio::spawn(async move {
        let _mutation_guard = server_state.mutation_lock.read().await;
        match server_state.stop.is_cancelled() {
            true => Err(Error::new_transient("the agent is stopping", "retry after it has restarted").into()),
            false => mutation.await,
        }
    });
    task.await.map_err(convert_join_error)?
}

fn is_paused(listener: &Listener) -> bool {
    listener.monitor.lock_status().state == diagnostics::State::Paused
}

async fn pause_listener(
    State(server_state): StateExtractor,
    ListenerExtractor(listener): ListenerExtractor,
) -> ApiResult {
    set_paused(server_state, listener, true).await
}

async fn resume_listener(
    State(server_state): StateExtractor,
    ListenerExtractor(listener): ListenerExtractor,
) -> ApiResult {
    set_paused(server_state, listener, false).await
}

async fn set_paused(server_state: Arc<ServerState>, listener: Listener, is_paused: bool) -> ApiResult {
    let supervisor = server_state.supervisor.clone();
    run_mutation(server_state, async move {
        supervisor.set_paused(listener.config.get_name(), is_paused).await.map_err(build_conflict_error)?;
        listener
            .monitor
            .log_info(format_args!("{} through the admin server", if is_paused { "paused" } else { "resumed" }));
        Ok(Json(json!({ "paused": is_paused })))
    })
    .await
}

async fn trigger_poll(ListenerExtractor(listener): ListenerExtractor) -> Result<(StatusCode, Json<Value>), ApiError> {
    if is_paused(&listener) {
        return Err(build_conflict_error(Error::new(
            format!("\"{}\" is paused", listener.config.get_name()),
            "resume it first",
        )));
    }
    if listener.monitor.lock_status().state == diagnostics::State::Standby {
        let message = format!("\"{}\" does not run on this agent", listener.config.get_name());
        return Err(build_conflict_error(Error::new(
            message,
            "send the request to the agent that runs it, or resume it if paused",
        )));
    }
    listener.poll_trigger.notify_one();
    Ok((StatusCode::ACCEPTED, Json(json!({ "polling": true }))))
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct PageQuery {
    #[serde(default)]
    from: u64,
    limit: Option<usize>,
}

async fn list_dead_letters(
    ListenerExtractor(listener): ListenerExtractor,
    query: Result<Query<PageQuery>, QueryRejection>,
) -> ApiResult {
    let query = query.ok().map(|Query(query)| (query.from, query.limit.unwrap_or(DEFAULT_PAGE_SIZE)));
    let Some((from, limit @ 1..=MAX_PAGE_SIZE)) = query else {
        let fix = format!("use `from`, a dead letter id, and `limit`, from 1 to {MAX_PAGE_SIZE}");
        return Err(ApiError::new(StatusCode::BAD_REQUEST, "the query is not valid", fix));
    };
    let name = listener.config.get_name();
    let state = listener.store.get_listener_state(name);
    let mut page = read_dead_letter_page(&state, from, limit + 1).await?;
    let next_id = page.get(limit).map(|entry| entry.number);
    page.truncate(limit);
    let page: Vec<Value> = page.iter().map(|entry| entry.dead_letter.to_json(name, entry.number)).collect();
    let total_count = DeadLetterMetadata::load_metadata(&state).await?.usage.row_count;
    Ok(Json(json!({ "total": total_count, "next": next_id, "letters": page })))
}

async fn drop_dead_letters(
    State(server_state): StateExtractor,
    ListenerExtractor(listener): ListenerExtractor,
) -> ApiResult {
    let supervisor = server_state.supervisor.clone();
    run_mutation(server_state, async move {
        let name = listener.config.get_name();
        let _lock = supervisor.lock_listener(name).await.map_err(build_conflict_error)?;
        let dropped_count = delete_all_dead_letters(&listener.store.get_listener_state(name)).await?;
        listener.monitor.lock_status().dead_letter_count = 0;
        listener.monitor.log_info(format_args!(
            "dropped {} through the admin server",
            text::format_count(dropped_count, "dead letter")
        ));
        Ok(Json(json!({ "dropped": dropped_count })))
    })
    .await
}

/// The body of a replay's response. With an error, the status is 502 and `what` and `fix` are present.
#[derive(Serialize)]
struct ReplayResponse {
    #[serde(flatten)]
    summary: ReplaySummary,
    #[serde(flatten)]
    error: Option<Error>,
}

async fn replay_dead_letters(
    State(server_state): StateExtractor,
    ListenerExtractor(listener): ListenerExtractor,
) -> Result<impl IntoResponse, ApiError> {
    let mut replay = server_state
        .supervisor
        .start_replay(listener.config.get_name(), "the admin server")
        .map_err(build_conflict_error)?;
    let ReplayReport { summary, error, .. } = replay.wait_for_report().await?;
    let status = if error.is_some() { StatusCode::BAD_GATEWAY } else { StatusCode::OK };
    let error = error.map(|error| error.with_location(format_args!("the replay ended early ({summary})")));
    Ok((status, Json(ReplayResponse { summary, error })))
}
