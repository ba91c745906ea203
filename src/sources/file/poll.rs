//! The polling loop of the file source. Blocking operations run on pool threads, so an idle listener occupies no
//! thread.

use std::pin::pin;
use std::sync::Arc;
use std::time::{Duration, Instant};

use async_trait::async_trait;
use tokio::task::JoinSet;

use super::claimer::WaitReason;
use super::scan::Scanner;
use super::source_state::FileSourceState;
use super::{archive, protection, read, retention};
use crate::contracts::{Checkpoint, Item, Source, SourceSender};
use crate::diagnostics::{Error, Result, RowCounts, convert_join_error};
use crate::runtime::run_blocking;

const RETENTION_CHECK_INTERVAL: Duration = Duration::from_secs(60);
/// The number of times that a single run rescans for files that changed before they could be archived.
const MAX_RESCAN_COUNT: usize = 3;

/// The `Source` implementation for files. Dropping it stops its workers and aborts its transfers.
pub struct Poller {
    source: Arc<FileSourceState>,
    scanner: Arc<Scanner>,
    /// Started by the first poll.
    background_tasks: JoinSet<()>,
    /// True if a background scan has claimed files, in which case the next poll skips its own scan.
    has_background_claims: bool,
    /// The value of `FileRegistry::dequeued_count` at which this poll reaches `maxMessagesPerPoll`.
    read_limit: u64,
    last_retention_check_at: Option<Instant>,
    first_poll_at: Instant,
}

impl Poller {
    /// The first poll waits for `initialDelay`, except in a single run.
    pub fn new(source: Arc<FileSourceState>) -> Self {
        let delay = if source.context.is_single_run { Duration::ZERO } else { source.settings.initial_delay };
        Self {
            scanner: Scanner::new(source.clone()),
            source,
            background_tasks: JoinSet::new(),
            has_background_claims: false,
            read_limit: u64::MAX,
            last_retention_check_at: None,
            first_poll_at: Instant::now() + delay,
        }
    }

    fn start_background_tasks(&mut self) {
        if self.background_tasks.is_empty() && self.source.uses_claims() {
            self.background_tasks.spawn(self.scanner.clone().run_background_scans());
            self.background_tasks.spawn(protection::protect_claims(self.source.clone()));
            self.background_tasks.spawn(archive::run_archiver(self.source.clone()));
        }
    }

    /// Reads the files that are claimed by the end of one scan. Reading starts while the scan is in progress.
    async fn scan_and_read_files(&mut self, output: &SourceSender) -> Result<()> {
        let (source, scanner) = (self.source.clone(), self.scanner.clone());
        let needs_scan = !std::mem::take(&mut self.has_background_claims);
        // The scan runs in its own task, so that it completes and releases its lock even while reading is blocked.
        let mut scan = pin!(tokio::spawn(async move {
            if needs_scan {
                return (scanner.scan_directory().await, source.lock_registry().get_enqueued_count());
            }
            // Waits for the background scan, so that all its files belong to one run.
            let _state = scanner.state.lock().await;
            (Ok(()), source.lock_registry().get_enqueued_count())
        }));
        loop {
            tokio::select! {
                biased;
                result = &mut scan => {
                    let (outcome, dequeue_limit) = result.map_err(convert_join_error)?;
                    return self.read_files(output, dequeue_limit).await.and(outcome);
                }
                () = self.source.file_queued.notified() => {
                    let dequeue_limit = self.source.lock_registry().get_enqueued_count();
                    self.read_files(output, dequeue_limit).await?;
                }
            }
        }
    }

    async fn read_files(&self, output: &SourceSender, dequeue_limit: u64) -> Result<()> {
        let (source, output, dequeue_limit) = (self.source.clone(), output.clone(), dequeue_limit.min(self.read_limit));
        if source.lock_registry().dequeued_count >= dequeue_limit {
            return Ok(());
        }
        run_blocking(move || read::read_queued_files(&source, &output, dequeue_limit)).await
    }

    /// Scans until the files found by the first scan have been read, or the timeout for their writers has expired.
    async fn read_all_files(&mut self, output: &SourceSender) -> Result<()> {
        self.scan_and_read_files(output).await?;
        let is_awaited = self.scanner.create_wait_filter();
        loop {
            let state = self.scanner.state.lock().await;
            let needs_space = state.waiting_files.iter().any(|file| file.wait_reason == WaitReason::DiskSpace);
            let recheck_time = state.get_recheck_time(is_awaited);
            drop(state);
            if needs_space && self.source.lock_registry().dequeued_count < self.read_limit {
                self.archive_delivered_files(output).await?;
                tokio::time::sleep(Duration::from_secs(1)).await;
            } else if let Some(time) = recheck_time {
                output.send_item(Item::Flush).await?;
                tokio::time::sleep_until(time.into()).await;
            } else {
                return Ok(());
            }
            self.scan_and_read_files(output).await?;
        }
    }

    async fn archive_delivered_files(&self, output: &SourceSender) -> Result<()> {
        output.commit_checkpoint(Checkpoint::default()).await?;
        archive::archive_due_files(&self.source, None).await
    }

    /// Reads and archives all files, and then reads the rows that were appended in the meantime.
    async fn run_single_pass(&mut self, output: &SourceSender) -> Result<()> {
        for _ in 0..=MAX_RESCAN_COUNT {
            self.read_all_files(output).await?;
            self.archive_delivered_files(output).await?;
            let mut registry = self.source.lock_registry();
            if !std::mem::take(&mut registry.needs_scan) && registry.read_queue.is_empty() {
                break;
            }
        }
        let (state, monitor, mut outcome) = (self.scanner.state.lock().await, &self.source.context.monitor, Ok(()));
        for (path, error) in &state.errors {
            monitor.record_file_outcome(path, RowCounts::default(), Some(error.clone()));
        }
        for file in &state.waiting_files {
            let (path, reason) = (&file.path, file.get_reason(&self.source));
            match &file.wait_reason {
                WaitReason::Unreadable(error) => outcome = Err(error.clone()),
                _ if self.source.settings.single_file.is_some() => {
                    outcome = Err(Error::new(reason, "send it when its writer has closed it").with_location(path));
                }
                _ => monitor.log_info(format_args!("{path} is deferred to the next run, since {reason}")),
            }
        }
        outcome
    }

    async fn apply_retention(&mut self) {
        let Some(retention) = self.source.settings.retention else { return };
        if self
            .last_retention_check_at
            .is_some_and(|last_check_at| last_check_at.elapsed() < RETENTION_CHECK_INTERVAL.min(retention))
        {
            return;
        }
        self.last_retention_check_at = Some(Instant::now());
        let source = self.source.clone();
        match run_blocking(move || {
            source.enter_worker().map_or(Ok(()), |_worker_guard| retention::delete_expired_files(&source, retention))
        })
        .await
        {
            Ok(()) => self.source.context.monitor.remove_note("archiveRetention"),
            Err(error) => self.source.context.monitor.set_note("archiveRetention", error),
        }
    }

    /// Deletes the local files of fully replicated claims. The next agent to run the listener could not delete them,
    /// and reads the replicas instead.
    fn release_replicated_claims(&self) {
        for record in self.source.lock_registry().records.values_mut() {
            if record.claim.replica_size == record.metadata.size && record.metadata.size > 0 {
                self.source.claims.release_storage(std::mem::take(&mut record.claim.storage));
            }
        }
    }
}

#[async_trait]
impl Source for Poller {
    async fn poll_rows(&mut self, output: &SourceSender) -> Result<()> {
        tokio::time::sleep_until(self.first_poll_at.into()).await;
        self.start_background_tasks();
        let limit = self.source.settings.max_files_per_poll.filter(|_| !self.source.context.is_single_run);
        self.read_limit =
            limit.map_or(u64::MAX, |limit| self.source.lock_registry().dequeued_count.saturating_add(limit));
        if self.source.context.is_single_run {
            self.run_single_pass(output).await?;
        } else if self.source.settings.is_scheduled {
            self.read_all_files(output).await?;
        } else {
            self.scan_and_read_files(output).await?;
        }
        self.apply_retention().await;
        Ok(())
    }

    async fn wait_for_change(&mut self) {
        if self.source.lock_registry().dequeued_count >= self.read_limit {
            return std::future::pending().await;
        }
        while self.source.lock_registry().read_queue.is_empty() {
            self.source.file_queued.notified().await;
        }
        self.has_background_claims = true;
    }

    async fn close_source(&mut self) -> Result<()> {
        self.background_tasks.abort_all();
        self.source.stop_workers().await;
        self.scanner.stop_watch().await;
        let outcome = archive::archive_due_files(&self.source, None).await;
        self.release_replicated_claims();
        self.source.clear_backlog();
        outcome
    }
}

impl Drop for Poller {
    fn drop(&mut self) {
        self.source.request_stop();
        self.source.directory.interrupt_transfers();
    }
}
