//! On a shared store, forwards a replay to the agent that runs the listener, so that its live rows are not stopped.

use std::collections::HashSet;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};
use tokio_util::sync::CancellationToken;

use super::supervisor::Supervisor;
use crate::diagnostics::{Error, Result};
use crate::pipeline::{ListenerConfig, ReplayReport};
use crate::state::{Cluster, MESSAGE_LIFETIME, Store};

const REQUEST_PREFIX: &str = "replay/request/";
/// The interval at which an agent polls for new requests.
const DISCOVERY_INTERVAL: Duration = Duration::from_secs(1);
/// The interval at which each side of a replay renews its message and reads the message of the other side.
const RENEWAL_INTERVAL: Duration = Duration::from_millis(250);

#[derive(Serialize, Deserialize)]
struct Request {
    id: u64,
    listener: String,
    fingerprint: u64,
    state: RequestState,
}

#[derive(PartialEq, Serialize, Deserialize)]
enum RequestState {
    New,
    /// An agent has responded, so no other may start the replay.
    Accepted,
    Cancelled,
}

#[derive(Serialize, Deserialize)]
enum Response {
    /// The agent's configuration has a different fingerprint.
    Declined,
    Running,
    Finished(Result<ReplayReport>),
}

impl Request {
    fn get_key(&self) -> String {
        format!("{REQUEST_PREFIX}{:016x}", self.id)
    }

    fn get_response_key(&self) -> String {
        format!("replay/response/{:016x}", self.id)
    }
}

/// Waits for the replay's report. Returns `None` if no agent runs the listener with `config`.
pub async fn forward_replay(
    store: &Store,
    config: &ListenerConfig,
    cancellation: &CancellationToken,
) -> Result<Option<ReplayReport>> {
    let (Some(cluster), listener) = (&store.cluster, config.get_name().to_owned()) else { return Ok(None) };
    if !cluster.get_cluster_status().await?.agents.iter().any(|agent| agent.listeners.contains(&listener)) {
        return Ok(None);
    }
    let mut request =
        Request { id: fastrand::u64(..), listener, fingerprint: config.fingerprint, state: RequestState::New };
    let (start_time, mut is_accepted) = (Instant::now(), false);
    let result = loop {
        request.state = match is_accepted {
            _ if cancellation.is_cancelled() => RequestState::Cancelled,
            true => RequestState::Accepted,
            false => RequestState::New,
        };
        cluster.write_message(&request.get_key(), &request).await?;
        tokio::time::sleep(RENEWAL_INTERVAL).await;
        match cluster.read_messages(&request.get_response_key()).await?.pop() {
            Some(Response::Running) => is_accepted = true,
            Some(Response::Finished(report)) => break report.map(Some),
            Some(Response::Declined) => break Ok(None),
            None if is_accepted => {
                let message = "the agent that ran the replay stopped responding";
                break Err(Error::new_transient(message, "run the replay again for the remaining dead letters"));
            }
            None if start_time.elapsed() > MESSAGE_LIFETIME => break Ok(None),
            None => {}
        }
    };
    request.state = RequestState::Cancelled;
    // If this write fails, the request expires.
    _ = cluster.write_message(&request.get_key(), &request).await;
    result
}

/// Serves the requests for the listeners that run on this agent, for as long as the supervisor exists.
pub async fn serve_replay_requests(supervisor: Weak<Supervisor>, cluster: Arc<dyn Cluster>) {
    let mut served_ids = HashSet::new();
    loop {
        tokio::time::sleep(DISCOVERY_INTERVAL).await;
        // The lease manager reports a store that is unreachable.
        let Ok(requests) = cluster.read_messages::<Request>(REQUEST_PREFIX).await else { continue };
        let Some(supervisor) = supervisor.upgrade() else { return };
        served_ids.retain(|id| requests.iter().any(|request| request.id == *id));
        for request in requests {
            if request.state == RequestState::New
                && cluster.is_running(&request.listener)
                && served_ids.insert(request.id)
            {
                tokio::spawn(serve_request(supervisor.clone(), cluster.clone(), request));
            }
        }
    }
}

/// A failed write is repeated while the replay runs. Otherwise the requester detects the missing response.
async fn serve_request(supervisor: Arc<Supervisor>, cluster: Arc<dyn Cluster>, request: Request) {
    let (request_key, response_key) = (request.get_key(), request.get_response_key());
    let run_replay = async {
        let mut replay = supervisor.start_replay(&request.listener, "the shared store")?;
        loop {
            if let Ok(report) = tokio::time::timeout(RENEWAL_INTERVAL, replay.wait_for_report()).await {
                return report;
            }
            _ = cluster.write_message(&response_key, &Response::Running).await;
            if let Ok(requests) = cluster.read_messages::<Request>(&request_key).await
                && requests.iter().all(|request| request.state == RequestState::Cancelled)
            {
                replay.cancellation.cancel();
            }
        }
    };
    let response = match supervisor.has_configuration(&request.listener, request.fingerprint) {
        true => Response::Finished(run_replay.await),
        false => Response::Declined,
    };
    _ = cluster.write_message(&response_key, &response).await;
}
