//! Runs the `InputPreserver` of a paused listener.
//!
//! Invariant: it opens no target and commits no schedule checkpoint, so a run that was due during the pause is due when
//! the listener resumes.

use std::convert::Infallible;

use tokio_util::sync::CancellationToken;

use super::listener::Listener;
use super::registration::ensure_registration;
use super::schedule::PollTimer;
use crate::contracts::InputPreserver;
use crate::delivery::Backoff;
use crate::diagnostics::{Error, Result, convert_join_error};

const NOTE_SUBJECT: &str = "pause";

impl Listener {
    /// Runs until `shutdown` is cancelled, and restarts after any error or panic. Returns at once if the source has no
    /// input to preserve. The caller must have exclusive access to the listener's state.
    pub async fn run_paused(self, shutdown: CancellationToken) {
        let mut failure_count = 0;
        while !shutdown.is_cancelled() {
            let result = tokio::spawn(self.clone().run_preserver(shutdown.clone())).await;
            let Err(error) = result.unwrap_or_else(|panic| Err(convert_join_error(panic))) else { return };
            failure_count += 1;
            shutdown.run_until_cancelled(self.report_and_back_off(error, failure_count)).await;
        }
    }

    async fn run_preserver(self, shutdown: CancellationToken) -> Result<()> {
        // A listener that may not start, such as a renamed one, must not acquire state either.
        ensure_registration(&self).await?;
        let context = self.create_context(false);
        let Some(mut preserver) = self.config.source.open_input_preserver(context.clone()).await? else {
            return Ok(());
        };
        let preserve_future = async {
            let timer = self.config.schedule.start_timer(&context.state).await?;
            match self.preserve_on_schedule(preserver.as_mut(), timer).await {}
        };
        let result = shutdown.run_until_cancelled(preserve_future).await.unwrap_or(Ok(()));
        _ = tokio::time::timeout(self.stop_timeout, preserver.close_preserver()).await;
        result
    }

    async fn preserve_on_schedule(&self, preserver: &mut dyn InputPreserver, mut timer: PollTimer) -> Infallible {
        loop {
            self.monitor.remove_note(NOTE_SUBJECT);
            timer.wait_until_due().await;
            let mut failure_count = 0;
            while let Err(error) = preserver.preserve_input().await {
                failure_count += 1;
                self.report_and_back_off(error, failure_count).await;
            }
        }
    }

    /// Uses a note rather than an active error, because a paused listener counts as healthy.
    async fn report_and_back_off(&self, error: Error, failure_count: u32) {
        let backoff = Backoff::REPAIR.select_for_error(&error);
        let location = "input that is replaced during the pause cannot be preserved";
        self.monitor.set_note(NOTE_SUBJECT, error.with_location(location));
        tokio::time::sleep(backoff.compute_delay(failure_count)).await;
    }
}
