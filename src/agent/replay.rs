//! Replays that the supervisor owns, so that a reload or a shutdown ends them together with their listener.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::{mpsc, watch};
use tokio_util::sync::CancellationToken;

use super::registry::Task;
use super::remote_replay::forward_replay;
use super::supervisor::Supervisor;
use crate::delivery::ReplayInput;
use crate::diagnostics::{Error, Result, convert_join_error};
use crate::pipeline::{Listener, Replay, ReplayReport};

/// The maximum time for which a replay waits for the engine of a pipeline that is starting.
const ENGINE_START_TIMEOUT: Duration = Duration::from_secs(5);

/// Controls a running replay. Dropping the handle does not end the replay.
pub struct ReplayHandle {
    /// Ends the replay after its in-flight requests.
    pub cancellation: CancellationToken,
    report: watch::Receiver<Option<ReplayReport>>,
}

impl ReplayHandle {
    /// Fails if the replay's task ends without a report, as at shutdown. Cancellation-safe.
    pub async fn wait_for_report(&mut self) -> Result<ReplayReport> {
        let report = self.report.wait_for(Option::is_some).await.ok().and_then(|report| report.clone());
        report.ok_or_else(create_shutdown_error)
    }
}

fn create_shutdown_error() -> Error {
    Error::new_transient("the agent is stopping", "try again once it has started")
}

impl Supervisor {
    /// True if this agent runs the listener with the configuration that has this `fingerprint`.
    pub fn has_configuration(&self, name: &str, fingerprint: u64) -> bool {
        self.should_start_pipelines
            && self.find_listener(name).is_some_and(|listener| listener.config.fingerprint == fingerprint)
    }

    /// Replays the listener's dead letters with its current configuration. The log names `requester`.
    pub fn start_replay(self: &Arc<Self>, name: &str, requester: &'static str) -> Result<ReplayHandle> {
        let cancellation = CancellationToken::new();
        let listener = self.update_registry(|registry| {
            registry.check_availability(name)?;
            if registry.is_shutting_down {
                return Err(create_shutdown_error());
            }
            let listener = self.resolve_listener(registry, name).ok_or_else(|| {
                Error::new(format!("a reload removed the listener \"{name}\""), "add it to the configuration again")
            })?;
            registry.replays.insert(name.to_owned(), Task::new(cancellation.clone()));
            Ok(listener)
        })?;
        let (report_sender, report) = watch::channel(None);
        let (supervisor, handle) = (self.clone(), ReplayHandle { cancellation: cancellation.clone(), report });
        tokio::spawn(async move {
            // The inner task isolates a panic, so that the replay is always unregistered.
            let report = tokio::spawn(supervisor.clone().run_replay(listener.clone(), cancellation)).await;
            let report = report
                .unwrap_or_else(|panic| ReplayReport { error: Some(convert_join_error(panic)), ..Default::default() });
            listener.monitor.log_info(format_args!("replay through {requester}: {}", report.format_summary()));
            supervisor.update_registry(|registry| registry.replays.remove(listener.config.get_name()));
            report_sender.send_replace(Some(report));
        });
        Ok(handle)
    }

    async fn run_replay(self: Arc<Self>, listener: Listener, cancellation: CancellationToken) -> ReplayReport {
        let (name, replay) = (listener.config.get_name(), Replay::new(listener.clone(), cancellation.clone()));
        if !self.is_running(name) {
            match forward_replay(&self.store, &listener.config, &cancellation).await {
                Ok(Some(report)) => return report,
                Ok(None) => {}
                Err(error) => return replay.create_unstarted_report(Err(error)).await,
            }
        } else if let Some(engine) = cancellation.run_until_cancelled(find_engine(&listener)).await.flatten() {
            return replay.run_attached_replay(engine).await;
        }
        let lock = cancellation.run_until_cancelled(async {
            self.update_registry(|registry| registry.locked_listeners.insert(name.to_owned()));
            self.acquire_lock(name).await
        });
        match lock.await.transpose() {
            Ok(Some(_lock)) => {
                // The replay reads no source, so it must not report that a failing source has recovered.
                listener.monitor.lock_status().active_errors.clear();
                replay.run_exclusive_replay().await
            }
            Ok(None) => replay.create_unstarted_report(Ok(())).await,
            Err(error) => replay.create_unstarted_report(Err(error)).await,
        }
    }

    fn is_running(&self, name: &str) -> bool {
        self.registry.borrow().pipelines.get(name).is_some_and(|task| !task.is_paused)
            && self.store.cluster.as_ref().is_none_or(|cluster| cluster.is_running(name))
    }
}

/// Returns `None` if the target publishes files. Such a target must not be written while it publishes, and replayed
/// rows must not join a run that replaces the file.
async fn find_engine(listener: &Listener) -> Option<mpsc::Sender<ReplayInput>> {
    if listener.config.target.has_output_committer() || listener.config.buffer_role.has_output_committer() {
        return None;
    }
    tokio::time::timeout(ENGINE_START_TIMEOUT, listener.replay_port.wait_for_engine()).await.ok()
}
