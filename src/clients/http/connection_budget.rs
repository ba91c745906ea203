//! Keeps the connections of all HTTP clients within the file descriptor budget.
//!
//! Each pool has its own quota, so an unresponsive target cannot block the others. Beyond its quota, a pool's requests
//! compete for a shared budget, so one busy target among many idle ones keeps its concurrency.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, LazyLock, OnceLock};
use std::task::{Context, Poll};

use futures_util::future::BoxFuture;
use reqwest::{ClientBuilder, Request, Response};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tower_service::Service;

use super::error::RequestError;
use crate::runtime::descriptors;

/// A request beyond the quota must be able to connect before the connect timeout.
const MIN_CONNECTION_ATTEMPTS: usize = 4;

static POOL_COUNT: AtomicUsize = AtomicUsize::new(0);
static ASSIGNED_QUOTA: AtomicUsize = AtomicUsize::new(0);
static SHARED_PERMITS: LazyLock<Arc<Semaphore>> =
    LazyLock::new(|| Arc::new(Semaphore::new(descriptors::get_shared_request_budget())));

/// One pool's part of the budget. It is created with the configuration and sized at first use, when all pools are known.
pub struct PoolQuota(OnceLock<usize>);

impl Default for PoolQuota {
    fn default() -> Self {
        POOL_COUNT.fetch_add(1, Relaxed);
        Self(OnceLock::new())
    }
}

impl Drop for PoolQuota {
    fn drop(&mut self) {
        POOL_COUNT.fetch_sub(1, Relaxed);
        ASSIGNED_QUOTA.fetch_sub(self.0.get().copied().unwrap_or(0), Relaxed);
    }
}

impl PoolQuota {
    fn get_size(&self) -> usize {
        *self.0.get_or_init(|| {
            let budget = descriptors::get_pool_budget();
            // Half of the unassigned budget is reserved for the pools that a reload or the router adds.
            let size = (budget / POOL_COUNT.load(Relaxed)).min(budget.saturating_sub(ASSIGNED_QUOTA.load(Relaxed)) / 2);
            ASSIGNED_QUOTA.fetch_add(size, Relaxed);
            size
        })
    }
}

/// An HTTP client whose requests wait for the budget.
#[derive(Clone)]
pub struct Client {
    client: reqwest::Client,
    pool_permits: Arc<Semaphore>,
    _quota: Arc<PoolQuota>,
}

impl Client {
    /// Limits the idle connections and concurrent connection attempts of `builder` according to `quota`.
    pub fn from_builder(builder: ClientBuilder, quota: Arc<PoolQuota>) -> reqwest::Result<Self> {
        let size = quota.get_size();
        // Without a pool, each connection attempt belongs to a request that holds a permit.
        let max_attempts = if size == 0 { Semaphore::MAX_PERMITS } else { size.max(MIN_CONNECTION_ATTEMPTS) };
        let permits = Arc::new(Semaphore::new(max_attempts));
        let layer = tower_layer::layer_fn(move |connector| LimitedConnector(Arc::new((connector, permits.clone()))));
        Ok(Self {
            client: builder.pool_max_idle_per_host(size).connector_layer(layer).build()?,
            pool_permits: Arc::new(Semaphore::new(size.max(1))),
            _quota: quota,
        })
    }

    /// The response holds a permit until it is dropped. The timeout starts after the wait for that permit.
    /// `server` is the server's name for messages, without secrets.
    pub async fn send_request(&self, server: &str, request: Request) -> Result<Response, RequestError> {
        let permit = match self.pool_permits.clone().try_acquire_owned() {
            Ok(permit) => permit,
            // Boxed, so that the future of every other request does not include the two waiters.
            Err(_) => Box::pin(self.wait_for_permit()).await,
        };
        let mut response =
            self.client.execute(request).await.map_err(|error| RequestError::from_transport_error(server, error))?;
        response.extensions_mut().insert(Arc::new(permit));
        Ok(response)
    }

    async fn wait_for_permit(&self) -> OwnedSemaphorePermit {
        let permit = tokio::select! {
            biased;
            permit = self.pool_permits.clone().acquire_owned() => permit,
            permit = SHARED_PERMITS.clone().acquire_owned() => permit,
        };
        permit.expect("the semaphores are never closed")
    }
}

/// hyper continues a connection attempt after its request was served by another connection, so against a server that
/// accepts slowly, the attempts outnumber the requests in flight.
///
/// The connector and its permits share one `Arc`, because each request clones this service several times, and the
/// inner connector is expensive to clone.
#[derive(Clone)]
struct LimitedConnector<S>(Arc<(S, Arc<Semaphore>)>);

impl<S, Destination> Service<Destination> for LimitedConnector<S>
where
    S: Service<Destination, Future: Send> + Clone + Send + 'static,
    Destination: Send + 'static,
{
    type Response = S::Response;
    type Error = S::Error;
    type Future = BoxFuture<'static, Result<S::Response, S::Error>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), S::Error>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, destination: Destination) -> Self::Future {
        let (mut connector, permits) = (*self.0).clone();
        Box::pin(async move {
            let _permit = permits.acquire().await;
            std::future::poll_fn(|context| connector.poll_ready(context)).await?;
            connector.call(destination).await
        })
    }
}
