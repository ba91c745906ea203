//! Runs a lookup as a step. The delivery `Dispatcher` schedules each attempt and classifies its failure.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Instant;

use async_trait::async_trait;
use futures_util::stream::FuturesUnordered;
use futures_util::{FutureExt, StreamExt};
use reqwest::{Method, Request};
use rustc_hash::FxHashMap;
use xxhash_rust::xxh3::{xxh3_64, xxh3_128_with_seed};

use super::action::{Lookup, LookupRequest};
use super::cache::{Cache, LookupResult, SharedResult};
use super::fields::FieldValues;
use super::queue::{PendingResult, ReorderQueue};
use crate::clients::http::RequestError;
use crate::contracts::{ColumnAccess, Item, RetryCause, SendOutcome, Stage, StepAction, StepBinder};
use crate::delivery::{DispatchBudget, DispatchDecision, Dispatcher, Job, QueuedRow};
use crate::diagnostics::{Component, Error, Monitor, Report, Result};
use crate::row::{Batch, ExclusionReason};

/// A lookup request has no side effects, so it never waits for a commit.
const UNLIMITED: DispatchBudget = DispatchBudget { max_row_count: usize::MAX, can_send_partial_batch: true };

/// Runs until `input` or `output` closes. Without a `monitor`, returns the first error instead of retrying.
async fn process_items(lookup: &Lookup, Stage { mut binder, mut input, output, monitor }: Stage) -> Result<()> {
    let client = lookup.get_client()?;
    let mut stage = LookupStage::new(lookup, monitor);
    let mut attempts = FuturesUnordered::new();
    let mut is_input_open = true;
    while is_input_open || !stage.queue.is_empty() {
        let now = Instant::now();
        while !stage.queue.has_backpressure()
            && let Some(job) = stage.dispatcher.take_next_job(now, UNLIMITED)
        {
            let request = stage.pending_requests[&job.rows[0].sequence].request.clone();
            attempts.push(lookup.send_request(&client, request).map(|(result, send_time)| (job, result, send_time)));
        }
        let wake_time = stage.dispatcher.get_wakeup_time(now);
        tokio::select! {
            biased;
            Some((job, result, send_time)) = attempts.next() => stage.handle_attempt_result(job, result, send_time)?,
            permit = output.reserve(), if stage.queue.is_ready() => match permit {
                Ok(permit) => permit.send(stage.queue.pop_item()),
                Err(_) => break,
            },
            item = input.recv(), if is_input_open && stage.queue.has_capacity() && stage.dispatcher.should_read_rows() => match item {
                Some(item) => stage.accept_item(item, &mut binder)?,
                None => is_input_open = false,
            },
            () = async { tokio::time::sleep_until(wake_time.unwrap_or(now).into()).await }, if wake_time.is_some() => {}
        }
    }
    Ok(())
}

struct PendingRequest {
    request: LookupRequest,
    /// `None` for a probe request, on which no row depends.
    shared_result: Option<SharedResult>,
}

struct LookupStage<'a> {
    lookup: &'a Lookup,
    monitor: Option<Arc<Monitor>>,
    queue: ReorderQueue,
    cache: Cache,
    dispatcher: Dispatcher,
    /// Keyed by the sequence number of the dispatcher's `QueuedRow`.
    pending_requests: FxHashMap<u64, PendingRequest>,
    last_sequence: u64,
    /// The last successful request. A row that repeatedly gets 500 is dead-lettered only while other requests succeed,
    /// so this request is resent when that row blocks a full queue.
    probe_request: Option<LookupRequest>,
    has_active_error: bool,
}

impl<'a> LookupStage<'a> {
    fn new(lookup: &'a Lookup, monitor: Option<Arc<Monitor>>) -> Self {
        Self {
            lookup,
            monitor,
            queue: ReorderQueue::default(),
            cache: Cache::new(lookup.cache),
            dispatcher: Dispatcher::new(&lookup.limits),
            pending_requests: FxHashMap::default(),
            last_sequence: 0,
            probe_request: None,
            has_active_error: false,
        }
    }

    fn accept_item(&mut self, mut item: Item, binder: &mut StepBinder) -> Result<()> {
        let layout = if let Item::Rows(batch) = &mut item { binder.bind_batch(batch) } else { None };
        match (item, layout) {
            (Item::Rows(mut batch), Some(layout)) => {
                let pending_results = self.enqueue_batch_requests(&mut batch)?;
                self.queue.push_pending_rows(batch, layout, pending_results);
            }
            (item, _) => self.queue.push_item(item),
        }
        Ok(())
    }

    fn enqueue_batch_requests(&mut self, batch: &mut Batch) -> Result<VecDeque<PendingResult>> {
        let url = self.lookup.url.bind_schema(&batch.schema)?;
        let headers = self.lookup.headers.bind_schema(&batch.schema)?;
        let (mut pending_results, now) = (VecDeque::with_capacity(batch.len()), Instant::now());
        for index in 0..batch.len() {
            let (row, mut header_values) = (batch.get_row(index), Vec::new());
            let rendered_url = row
                .get_exclusion_reason()
                .is_none()
                .then(|| headers.render_headers(row, &mut header_values).and_then(|()| url.render_url(row)));
            pending_results.push_back(match rendered_url {
                Some(Ok(url)) => self.get_or_enqueue_request(LookupRequest { url, headers: header_values }, now),
                Some(Err(cause)) => {
                    batch.exclude_row(index, ExclusionReason::Failed { reason: self.lookup.format_failure(&cause) });
                    PendingResult::Excluded
                }
                None => PendingResult::Excluded,
            });
        }
        Ok(pending_results)
    }

    fn get_or_enqueue_request(&mut self, request: LookupRequest, now: Instant) -> PendingResult {
        let key = xxh3_128_with_seed(request.url.as_bytes(), xxh3_64(&request.headers));
        if let Some(shared_result) = self.cache.get(key, now) {
            return PendingResult::Shared(shared_result);
        }
        let shared_result = SharedResult::default();
        self.cache.insert(key, shared_result.clone());
        self.enqueue_request(PendingRequest { request, shared_result: Some(shared_result.clone()) });
        PendingResult::Owned(shared_result)
    }

    fn enqueue_request(&mut self, pending_request: PendingRequest) {
        self.last_sequence += 1;
        self.pending_requests.insert(self.last_sequence, pending_request);
        self.dispatcher.push(QueuedRow {
            sequence: self.last_sequence,
            key: self.last_sequence,
            route: 0,
            byte_count: 0,
        });
    }

    fn handle_attempt_result(
        &mut self,
        job: Job,
        result: Result<FieldValues, RequestError>,
        send_time: Instant,
    ) -> Result<()> {
        let (sequence, now) = (job.rows[0].sequence, Instant::now());
        let (outcome, fields) = result
            .map_or_else(|error| (SendOutcome::from(error), None), |fields| (SendOutcome::Delivered, Some(fields)));
        if matches!(outcome, SendOutcome::Retry { cause: RetryCause::ServerError | RetryCause::Deferred, .. })
            && !self.queue.has_capacity()
            && let Some(request) = self.probe_request.take()
        {
            self.enqueue_request(PendingRequest { request, shared_result: None });
        }
        match (self.dispatcher.apply_outcome(job, outcome, now - send_time, now), fields) {
            (_, Some(fields)) => self.probe_request = Some(self.complete_request(sequence, fields, now)),
            (DispatchDecision::DeadLettered { response: excerpt, .. }, _) => {
                self.complete_request(sequence, Err(excerpt.clone()), now);
                if let Some(hold_error) = self.dispatcher.get_rejection_hold_error(&excerpt) {
                    let fix = "the lookup's `url` or `headers` are likely wrong: correct them, reload or restart, \
                               and run `rowcast dead-letters replay`";
                    self.report_error(Error::new(hold_error.message, fix))?;
                }
            }
            (DispatchDecision::Retry(Some(error)), _) => self.report_error(error)?,
            _ => {}
        }
        if let Some(monitor) = self.monitor.as_ref().filter(|_| self.has_active_error && self.dispatcher.is_healthy()) {
            self.has_active_error = false;
            monitor.clear_error(Component::Steps);
        }
        Ok(())
    }

    fn complete_request(&mut self, sequence: u64, fields: FieldValues, completion_time: Instant) -> LookupRequest {
        let pending_request =
            self.pending_requests.remove(&sequence).expect("each dispatched sequence number has a pending request");
        if let Some(shared_result) = pending_request.shared_result {
            let result = shared_result.get_or_init(|| LookupResult {
                fields: fields.map_err(|cause| self.lookup.format_failure(&cause)),
                completion_time,
            });
            self.queue.record_result(result);
            self.cache.add_bytes(result.get_byte_size());
        }
        pending_request.request
    }

    fn report_error(&mut self, error: Error) -> Result<()> {
        let error = add_lookup_location(error);
        let Some(monitor) = &self.monitor else { return Err(error) };
        self.has_active_error = true;
        monitor.report_error(Component::Steps, error);
        Ok(())
    }
}

#[async_trait]
impl StepAction for Lookup {
    fn get_description(&self) -> String {
        format!("lookup {} at {}", self.fields.iter_names().collect::<Vec<_>>().join(", "), self.url.get_display_text())
    }

    fn list_column_accesses(&self) -> Vec<ColumnAccess> {
        let reads = self.url.get_column_names().iter().chain(self.headers.get_column_names());
        let reads = reads.map(|name| ColumnAccess::Read { name: name.clone(), is_optional: false });
        reads.chain(self.fields.iter_names().map(|name| ColumnAccess::Write(name.to_owned()))).collect()
    }

    async fn check_dependencies(&self, report: &mut Report) -> Result<()> {
        self.auth.check_credentials(report).await.map_err(add_lookup_location)?;
        let host = self.url.get_base_url().origin().ascii_serialization();
        // Any response is sufficient, because the complete URL requires a row.
        let request = Request::new(Method::OPTIONS, self.url.get_base_url().clone());
        self.get_client()?.send_request(&host, request).await.map_err(|error| add_lookup_location(error.into()))?;
        report.add_success(format!("the lookup's server {host} responds"));
        report.add_note(
            "no row was looked up, so its path, credentials and fields are untested; `rowcast preview` does that",
        );
        Ok(())
    }

    async fn run_stage(self: Arc<Self>, stage: Stage) -> Result<()> {
        process_items(&self, stage).await
    }
}

fn add_lookup_location(error: Error) -> Error {
    error.with_location("lookup")
}
