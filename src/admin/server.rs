//! The admin HTTP server: its routes, and its limits on connections, header size and request duration.

use std::net::{Ipv4Addr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use axum::extract::State;
use axum::http::StatusCode;
use axum::routing::get;
use axum::{Json, Router, middleware};
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use serde_json::{Value, json};
use tokio::net::TcpListener;
use tokio::sync::RwLock;
use tokio::task::JoinSet;
use tokio_util::sync::CancellationToken;

use super::access_control::{self, ApiError};
use super::server_state::ServerState;
use super::settings::AdminSettings;
use super::throughput::ThroughputSampler;
use super::{api, metrics, page, token};
use crate::agent::{PageAddress, Supervisor};
use crate::diagnostics::{Error, Result};
use crate::runtime::descriptors;

/// Further connections remain in the kernel's backlog, where they use none of the listeners' file descriptors.
const MAX_CONNECTIONS: usize = 128;
const MAX_HEADER_BYTES: usize = 32 << 10;
const HEADER_TIMEOUT: Duration = Duration::from_secs(5);
/// Each connection serves one request, so this also bounds slow uploads and slow readers.
const REQUEST_TIMEOUT: Duration = Duration::from_secs(600);

/// Serves HTTP requests until it is dropped.
#[derive(Default)]
pub struct HttpServer {
    state: Option<Arc<ServerState>>,
    /// The bound socket and its routes, until `start_serving` is called.
    pending_socket: Option<(TcpListener, Router)>,
    tasks: JoinSet<()>,
}

impl HttpServer {
    /// Binds the socket and logs any error. If `settings` is `None`, returns a server that does not listen.
    pub async fn bind_if_configured(
        settings: Option<&AdminSettings>,
        supervisor: &Arc<Supervisor>,
        extra_routes: Router,
        stop: &CancellationToken,
    ) -> Result<Self> {
        let Some(settings) = settings else { return Ok(Self::default()) };
        Self::bind_server(settings, supervisor, extra_routes, stop)
            .await
            .inspect_err(|error| tracing::error!("{error}"))
    }

    async fn bind_server(
        settings: &AdminSettings,
        supervisor: &Arc<Supervisor>,
        extra_routes: Router,
        stop: &CancellationToken,
    ) -> Result<Self> {
        let (socket, address) = bind_socket(settings.listen_address).await?;
        let (token, token_file) = match &settings.token {
            Some(token) => (token.clone(), None),
            None => (
                token::load_or_generate_token(supervisor.store.get_directory())?,
                Some(supervisor.store.get_directory().join(token::TOKEN_FILE_NAME)),
            ),
        };
        let state = Arc::new(ServerState {
            supervisor: supervisor.clone(),
            sampler: ThroughputSampler::new(settings.stall_timeout),
            stop: stop.clone(),
            mutation_lock: RwLock::default(),
        });
        let router = page::build_routes()
            .route("/healthz", get(get_health))
            .route("/metrics", get(metrics::serve_metrics))
            .nest("/api", api::build_routes(token))
            .with_state(state.clone())
            .merge(extra_routes)
            .fallback(async || ApiError::new(StatusCode::NOT_FOUND, "there is no such page", "start at /"))
            .layer(middleware::from_fn_with_state(
                settings.allowed_hosts.clone().into(),
                access_control::reject_cross_site_requests,
            ));

        let page = PageAddress { url: format!("http://{address}/"), token_file };
        tracing::info!("{page}");
        _ = supervisor.page_address.set(page);
        let (mut tasks, sampler_state) = (JoinSet::new(), state.clone());
        tasks.spawn(async move { sampler_state.sampler.run_sampling_loop(&sampler_state.supervisor).await });
        Ok(Self { state: Some(state), pending_socket: Some((socket, router)), tasks })
    }

    /// Accepts connections from now on. Call it once the listeners are registered, or a request would not find them.
    pub fn start_serving(&mut self) {
        if let Some((socket, router)) = self.pending_socket.take() {
            self.tasks.spawn(accept_connections(socket, router));
        }
    }

    /// Waits until the running mutations, such as a deletion of dead letters, are committed, then closes the server.
    pub async fn shut_down_server(mut self) {
        if let Some(state) = &self.state {
            drop(state.mutation_lock.write().await);
        }
        self.tasks.shutdown().await;
    }
}

/// Returns the bound socket, and an address at which local clients can connect to it.
async fn bind_socket(listen_address: SocketAddr) -> Result<(TcpListener, SocketAddr)> {
    let convert_error = |error| {
        let fix = "set `admin.listen` to a free port on an address of this machine";
        Error::new(format!("the admin server cannot listen on {listen_address}: {error}"), fix)
    };
    let socket = TcpListener::bind(listen_address).await.map_err(convert_error)?;
    let mut address = socket.local_addr().map_err(convert_error)?;
    if address.ip().is_unspecified() {
        address.set_ip(Ipv4Addr::LOCALHOST.into());
    }
    Ok((socket, address))
}

async fn accept_connections(socket: TcpListener, router: Router) {
    let mut http = hyper::server::conn::http1::Builder::new();
    http.timer(TokioTimer::new()).header_read_timeout(HEADER_TIMEOUT).max_buf_size(MAX_HEADER_BYTES).keep_alive(false);
    let mut connections = JoinSet::new();
    let max_connections = MAX_CONNECTIONS.min(descriptors::get_admin_budget());
    loop {
        tokio::select! {
            Some(_) = connections.join_next() => {}
            accept_result = socket.accept(), if connections.len() < max_connections => match accept_result {
                Ok((stream, _)) => {
                    let request = http.serve_connection(TokioIo::new(stream), TowerToHyperService::new(router.clone()));
                    connections.spawn(tokio::time::timeout(REQUEST_TIMEOUT, request));
                }
                // The likely cause is file descriptor exhaustion, so an immediate retry would busy-loop.
                Err(_) => tokio::time::sleep(Duration::from_millis(100)).await,
            }
        }
    }
}

/// Returns the names of the stuck listeners without their errors, because an error can contain row data.
async fn get_health(State(state): State<Arc<ServerState>>) -> (StatusCode, Json<Value>) {
    let samples = state.sampler.collect_samples(&state.supervisor).await;
    let stuck_names: Vec<&str> =
        samples.iter().filter(|sample| sample.is_stuck).map(|stuck_sample| stuck_sample.status.name.as_str()).collect();
    let status_code = if stuck_names.is_empty() { StatusCode::OK } else { StatusCode::SERVICE_UNAVAILABLE };
    (status_code, Json(json!({ "healthy": stuck_names.is_empty(), "stuck": stuck_names })))
}
