//! Lists the directory and claims its completely written files.
//!
//! Invariant: a scan never waits for delivery, so scans continue while a poll is blocked by backpressure.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::sync::{Mutex, Notify, Semaphore, SemaphorePermit};

use super::claimer::{FileClaimer, FileObservations, WaitReason};
use super::listing::{self, Listing, PathDiagnostic};
use super::reconcile::reconcile_listing;
use super::source_state::FileSourceState;
use super::watch::Watch;
use crate::clients::directory::FileMetadata;
use crate::diagnostics::{Error, Result, text};
use crate::runtime::run_blocking;

/// Limits concurrent local listings. Otherwise each listener with a simultaneous poll would keep a pool thread alive.
static LISTING_PERMITS: Semaphore = Semaphore::const_new(2);
/// After this timeout a listing runs without a permit, so that a hung mount does not block other listeners.
const LISTING_QUEUE_TIMEOUT: Duration = Duration::from_millis(500);
/// The kernel emits the close event just before it releases write access, and one listing can cover a burst of files.
const DEBOUNCE_DELAY: Duration = Duration::from_millis(10);
/// The maximum time for which a file is rechecked until its writer closes it.
const WRITER_TIMEOUT: Duration = Duration::from_secs(5);
const WRITER_CHECK_INTERVAL: Duration = Duration::from_millis(250);
/// A poll that is overdue by this period is considered blocked, and a background scan replaces its scan.
const POLL_GRACE_PERIOD: Duration = Duration::from_millis(250);
const FAILURE_DELAY: Duration = Duration::from_secs(10);
/// A file that waits this long for its writer or its marker is reported in the log and in `rowcast status`.
const WAIT_WARNING_THRESHOLD: Duration = Duration::from_secs(60);

/// Runs the scans of one listener, one at a time.
pub struct Scanner {
    source: Arc<FileSourceState>,
    /// Locked for the duration of a scan.
    pub state: Arc<Mutex<ScanState>>,
    scan_finished: Notify,
}

/// A listed file that cannot be claimed yet.
pub struct WaitingFile {
    pub path: String,
    pub wait_reason: WaitReason,
    pub waiting_since: Instant,
}

/// The results of the last scan, and the state that the next scan requires.
pub struct ScanState {
    pub waiting_files: Vec<WaitingFile>,
    /// The errors of the last listing, by path.
    pub errors: Vec<(String, Error)>,
    observations: FileObservations,
    /// The watch and the `file_id` of the watched directory, which may be deleted and created again.
    watch: Option<(u64, Option<Watch>)>,
    diagnostic_paths: HashSet<String>,
    listing_duration: Duration,
    finished_at: Instant,
    has_failed: bool,
}

impl Scanner {
    /// Starts no scan; the caller spawns `run_background_scans`.
    pub fn new(source: Arc<FileSourceState>) -> Arc<Self> {
        let state = ScanState {
            waiting_files: Vec::new(),
            errors: Vec::new(),
            observations: FileObservations::new(),
            watch: None,
            diagnostic_paths: HashSet::new(),
            listing_duration: Duration::ZERO,
            finished_at: Instant::now(),
            has_failed: false,
        };
        Arc::new(Self { source, state: Arc::new(Mutex::new(state)), scan_finished: Notify::new() })
    }

    /// Returns a predicate for the files that the run which has just scanned must wait for: those that the scan found,
    /// until the timeout for their writers has expired.
    pub fn create_wait_filter(&self) -> impl Fn(&WaitingFile) -> bool + Copy + use<> {
        let started_at = Instant::now();
        let stability_deadline = started_at + 2 * self.source.settings.settle_delay + WRITER_TIMEOUT;
        move |file| match file.wait_reason {
            WaitReason::Unstable(time) => file.waiting_since <= started_at && time <= stability_deadline,
            _ => file.waiting_since <= started_at && started_at.elapsed() < WRITER_TIMEOUT,
        }
    }

    /// Waits for any scan in progress, runs one scan, and wakes the workers.
    pub async fn scan_directory(&self) -> Result<()> {
        let (source, mut state) = (self.source.clone(), self.state.clone().lock_owned().await);
        let permit = match source.is_local() {
            true => {
                tokio::time::timeout(LISTING_QUEUE_TIMEOUT, LISTING_PERMITS.acquire()).await.ok().and_then(Result::ok)
            }
            false => None,
        };
        let outcome = run_blocking(move || {
            let Some(_worker_guard) = source.enter_worker() else { return source.ensure_running() };
            let outcome = state.scan_directory(&source, permit);
            (state.finished_at, state.has_failed) = (Instant::now(), outcome.is_err());
            source.directory.release_connection();
            source.notify_workers();
            outcome
        });
        let outcome = outcome.await;
        self.scan_finished.notify_one();
        outcome
    }

    /// Scans on request, when a waiting file is due, and when a poll is overdue. Never returns.
    pub async fn run_background_scans(self: Arc<Self>) {
        loop {
            let state = self.state.lock().await;
            let (deadline, debounce_delay) =
                (state.get_next_scan_time(&self.source), DEBOUNCE_DELAY.max(state.listing_duration));
            drop(state);
            let remaining_delay =
                deadline.map_or(Duration::MAX, |deadline| deadline.saturating_duration_since(Instant::now()));
            if !remaining_delay.is_zero() {
                tokio::select! {
                    // A single run repeats its own scan.
                    () = self.source.scan_requested.notified(), if !self.source.context.is_single_run => {}
                    () = self.scan_finished.notified() => continue,
                    () = tokio::time::sleep(remaining_delay) => continue,
                }
            }
            tokio::time::sleep(debounce_delay).await;
            // The next poll reports a failure.
            _ = self.scan_directory().await;
        }
    }

    /// Waits for any scan in progress, and removes the directory watch on a pool thread, since that blocks.
    pub async fn stop_watch(&self) {
        let watch = self.state.lock().await.watch.take();
        _ = tokio::task::spawn_blocking(move || drop(watch)).await;
    }
}

impl ScanState {
    fn scan_directory(&mut self, source: &FileSourceState, permit: Option<SemaphorePermit>) -> Result<()> {
        let (started_at, mutation_guard) = (Instant::now(), source.lock_mutations());
        let mut listing = self.list_files(source)?;
        reconcile_listing(source, &mut listing)?;
        drop((mutation_guard, permit));
        let listed_at = Instant::now();
        self.listing_duration = listed_at - started_at;
        source.lock_registry().unclaimed_count = listing.files.len();
        source.notify_workers();
        let claimer = FileClaimer { source, observations: &mut self.observations, listed_at };
        let waiting_files = claimer.claim_files(std::mem::take(&mut listing.files))?;
        source.context.monitor.lock_status().unread_file_count =
            (listing.unsupported_files.len() + listing.errors.len()) as u64;
        self.report_diagnostics(source, waiting_files, listing.get_diagnostics());
        self.errors = listing.errors;
        Ok(())
    }

    fn list_files(&mut self, source: &FileSourceState) -> Result<Listing> {
        let settings = &source.settings;
        self.update_watch(source);
        if let Some(listing) = listing::list_files(settings, source.directory.as_ref())? {
            return Ok(listing);
        }
        if !settings.should_create_directory || settings.single_file.is_some() {
            return Err(listing::build_not_found_error(settings));
        }
        source.directory.create_directory("")?;
        source.context.monitor.log_info(format_args!("created the directory {}", settings.location));
        // The listing follows the start of the watch, so that no new file is missed.
        self.update_watch(source);
        Ok(listing::list_files(settings, source.directory.as_ref())?.unwrap_or_default())
    }

    fn update_watch(&mut self, source: &FileSourceState) {
        let settings = &source.settings;
        let is_enabled = settings.should_watch && !settings.is_scheduled && !source.context.is_single_run;
        let Some(directory) = settings.location.get_local_path().filter(|_| is_enabled) else { return };
        let Ok(file_id) = directory.metadata().map(|metadata| FileMetadata::from(&metadata).file_id) else { return };
        if self.watch.as_ref().is_some_and(|(watched_id, _)| *watched_id == file_id) {
            return;
        }
        self.watch = None;
        // The poll reports an unreadable directory. The watch starts once the directory is readable.
        if directory.read_dir().is_err() {
            return;
        }
        let watch = Watch::start_watch(directory, settings.selection.is_recursive, &source.scan_requested).inspect_err(
            |error| {
                let message = format!("new files wait for `interval`, since the directory cannot be watched: {error}");
                let warning = Error::new(message, "raise the fs.inotify limits, or set `watch = false`");
                source.context.monitor.set_note("watch", warning);
            },
        );
        self.watch = Some((file_id, watch.ok()));
    }

    fn report_diagnostics(
        &mut self,
        source: &FileSourceState,
        waiting_files: Vec<(String, WaitReason)>,
        mut diagnostics: Vec<PathDiagnostic>,
    ) {
        let (monitor, settle_delay, now) = (&source.context.monitor, source.settings.settle_delay, Instant::now());
        let previous_wait_times: HashMap<_, _> =
            self.waiting_files.drain(..).map(|file| (file.path, file.waiting_since)).collect();
        let mut new_unstable_paths = Vec::new();
        for (path, wait_reason) in waiting_files {
            let waiting_since = previous_wait_times.get(&path).copied();
            let file = WaitingFile { path, wait_reason, waiting_since: waiting_since.unwrap_or(now) };
            let path = &file.path;
            match &file.wait_reason {
                WaitReason::Unstable(_) if waiting_since.is_none() => new_unstable_paths.push(path.clone()),
                WaitReason::Unreadable(error) => diagnostics.push((path.clone(), error.to_string())),
                _ if now - file.waiting_since >= WAIT_WARNING_THRESHOLD.max(2 * settle_delay) => {
                    diagnostics.push((path.clone(), format!("{path} is waiting, since {}", file.get_reason(source))));
                }
                _ => {}
            }
            self.waiting_files.push(file);
        }
        if let Some(first_path) = new_unstable_paths.first() {
            let description = if new_unstable_paths.len() == 1 {
                first_path
            } else {
                &text::format_count(new_unstable_paths.len() as u64, "file")
            };
            monitor.log_info(format_args!(
                "waiting for {description} to stay unchanged for {}",
                text::format_duration(settle_delay)
            ));
        }
        let diagnostic_paths: HashSet<String> = diagnostics.iter().map(|(path, _)| path.clone()).collect();
        self.diagnostic_paths.difference(&diagnostic_paths).for_each(|path| monitor.remove_note(path));
        diagnostics.iter().for_each(|(path, diagnostic)| monitor.set_note(path, diagnostic));
        self.diagnostic_paths = diagnostic_paths;
    }

    /// Returns the earliest time at which a waiting file that satisfies `is_selected` must be rechecked.
    pub fn get_recheck_time(&self, is_selected: impl Fn(&WaitingFile) -> bool) -> Option<Instant> {
        let get_time = |file: &WaitingFile| match file.wait_reason {
            WaitReason::Unstable(time) => Some(time),
            WaitReason::Writer => Some(self.finished_at + WRITER_CHECK_INTERVAL.max(10 * self.listing_duration)),
            WaitReason::Marker | WaitReason::DiskSpace | WaitReason::Unreadable(_) => None,
        };
        self.waiting_files.iter().filter(|file| is_selected(file)).filter_map(get_time).min()
    }

    fn get_next_scan_time(&self, source: &FileSourceState) -> Option<Instant> {
        let settings = &source.settings;
        if self.has_failed {
            return (!settings.is_scheduled)
                .then(|| self.finished_at + settings.scan_interval.max(FAILURE_DELAY) + POLL_GRACE_PERIOD);
        }
        let overdue_time = self.finished_at + settings.scan_interval + POLL_GRACE_PERIOD;
        if settings.is_scheduled || source.context.is_single_run {
            // Between scheduled runs, no file is claimed unless a version is still being processed.
            return source.lock_registry().records.values().any(|record| !record.is_idle()).then_some(overdue_time);
        }
        // Closing a watched file triggers a scan, so a recheck is needed only if the close raced with a listing.
        let is_awaited = |file: &WaitingFile| {
            settings.should_watch
                && (file.wait_reason != WaitReason::Writer || file.waiting_since.elapsed() < WRITER_TIMEOUT)
        };
        Some(self.get_recheck_time(is_awaited).map_or(overdue_time, |time| time.min(overdue_time)))
    }
}

impl WaitingFile {
    /// Describes `wait_reason` as a clause for a log message.
    pub fn get_reason(&self, source: &FileSourceState) -> String {
        match (&self.wait_reason, &source.settings.selection.marker) {
            (WaitReason::Marker, Some(marker)) => format!("its marker {} does not exist", marker.get_path(&self.path)),
            (WaitReason::DiskSpace, _) => "the disk of stateDir has no space for more downloads".to_owned(),
            _ => "it is still being written".to_owned(),
        }
    }
}
