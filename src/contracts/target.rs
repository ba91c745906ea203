//! The contract of a target. It makes one attempt and classifies the outcome; `delivery` handles retries, ordering and
//! dead letters.

use std::path::PathBuf;
use std::sync::Arc;

use async_trait::async_trait;
use bytes::Bytes;

use super::context::Context;
use super::mapper::Mapper;
use super::output_committer::OutputCommitter;
use super::request_limits::RequestLimits;
use super::send_outcome::SendOutcome;
use crate::config::Section;
use crate::diagnostics::{Report, Result};

/// Rows to send together, in order.
#[derive(Clone, Debug)]
pub struct Request {
    /// The prefix that the mapper wrote before each body, such as the rendered URL. All `bodies` share it.
    pub route: Bytes,
    pub bodies: Vec<Bytes>,
    /// Identical for every attempt with these rows, also across restarts.
    pub idempotency_key: u128,
    /// How many responses have listed these rows as failed items. The API completed those requests, and would replay
    /// their responses for the same key, so this count is part of the key that is sent.
    pub item_retry_count: u32,
}

/// Checks that a route and a body are what the target's own mapper can produce. An error is the cause.
pub type RowValidator = Box<dyn Fn(&[u8], &[u8]) -> Result<(), String> + Send + Sync>;

/// A target's validated settings.
#[async_trait]
pub trait TargetConfig: Send + Sync {
    /// Returns a short description without secrets.
    fn get_description(&self) -> String;

    /// Returns the concurrency, rate and batch size limits that delivery must apply.
    fn get_request_limits(&self) -> &RequestLimits;

    /// Returns a copy for one listener, if sending depends on that listener's keys. Called before `create_mapper`.
    fn create_listener_config(&self, _listener: &Section) -> Option<Arc<dyn TargetConfig>> {
        None
    }

    /// Parses this target's mapping from the keys of `listener`.
    fn create_mapper(&self, listener: &Section) -> Box<dyn Mapper>;

    /// Returns the configuration for a source whose runs are complete snapshots, if it differs: for example, one that
    /// replaces the output of the previous run.
    fn create_export_config(&self) -> Option<Arc<dyn TargetConfig>> {
        None
    }

    /// True if the target publishes complete runs, and so requires the end of each run to be marked.
    fn has_atomic_runs(&self) -> bool {
        false
    }

    /// True if the opened target has an `OutputCommitter`.
    fn has_output_committer(&self) -> bool {
        false
    }

    /// Returns the state key of the target's secret, if it has one. A buffer forwards that secret to every sender.
    fn get_secret_key(&self) -> Option<&'static str> {
        None
    }

    /// Returns the path of the local file that the target would currently write, if any.
    fn get_local_path(&self) -> Option<PathBuf> {
        None
    }

    /// Opens the target for one listener. A target's state keys begin with `target/`.
    async fn open_target(&self, context: &Context) -> Result<Arc<dyn Target>>;

    /// Tests the target without sending a row, and adds a note to `report` on what remains untested.
    async fn check_target(&self, report: &mut Report) -> Result<()>;

    /// Returns a validator for rows that were mapped elsewhere, such as in a buffer. The default accepts no route.
    fn build_row_validator(&self) -> RowValidator {
        Box::new(
            |route, _| if route.is_empty() { Ok(()) } else { Err("it has a route, but this target has none".into()) },
        )
    }

    /// Formats one encoded row for the `preview` command.
    fn format_preview(&self, _route: &[u8], body: &[u8]) -> Vec<u8> {
        body.to_vec()
    }
}

/// An opened target. Requests may be sent concurrently.
#[async_trait]
pub trait Target: Send + Sync {
    /// Makes one attempt. It always completes, because every network operation has a timeout.
    async fn send_request(&self, request: Request) -> SendOutcome;

    /// Returns `None` if rows are visible on delivery. A target that wraps another must delegate this method.
    fn get_output_committer(&self) -> Option<Arc<dyn OutputCommitter>> {
        None
    }
}
