//! Claims the files of a paused listener. It runs neither the reader nor the archiver.

use std::sync::Arc;

use async_trait::async_trait;
use tokio::task::JoinSet;

use super::protection;
use super::scan::Scanner;
use super::source_state::FileSourceState;
use crate::contracts::InputPreserver;
use crate::diagnostics::Result;

/// The `InputPreserver` implementation for files. Dropping it stops its workers and aborts its transfers.
pub struct FilePreserver {
    source: Arc<FileSourceState>,
    scanner: Arc<Scanner>,
    background_tasks: JoinSet<()>,
}

impl FilePreserver {
    /// Starts the background scans and the protection of claims.
    pub fn new(source: Arc<FileSourceState>) -> Self {
        let (scanner, mut background_tasks) = (Scanner::new(source.clone()), JoinSet::new());
        background_tasks.spawn(scanner.clone().run_background_scans());
        background_tasks.spawn(protection::protect_claims(source.clone()));
        Self { source, scanner, background_tasks }
    }
}

#[async_trait]
impl InputPreserver for FilePreserver {
    async fn preserve_input(&mut self) -> Result<()> {
        self.scanner.scan_directory().await?;
        if !self.source.settings.is_scheduled {
            return Ok(());
        }
        // With a `schedule`, no background scan claims a file that becomes stable after this scan.
        let is_awaited = self.scanner.create_wait_filter();
        loop {
            let Some(time) = self.scanner.state.lock().await.get_recheck_time(is_awaited) else { return Ok(()) };
            tokio::time::sleep_until(time.into()).await;
            self.scanner.scan_directory().await?;
        }
    }

    async fn close_preserver(&mut self) {
        self.background_tasks.abort_all();
        self.source.stop_workers().await;
        self.scanner.stop_watch().await;
        self.source.clear_backlog();
    }
}

impl Drop for FilePreserver {
    fn drop(&mut self) {
        self.source.request_stop();
        self.source.directory.interrupt_transfers();
    }
}
