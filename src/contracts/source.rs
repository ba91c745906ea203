//! The contract of a source.
//!
//! A source sends rows to a `SourceSender`, followed by a checkpoint: the writes from which it can resume. Delivery
//! commits a checkpoint only when every earlier row has an outcome, so a source treats the rows that it has sent as
//! complete. After a restart it resumes from its last committed checkpoint, and delivery skips, by their ids, the later
//! rows that were already acknowledged.

use std::any::Any;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;

use super::context::Context;
use super::source_sender::{Checkpoint, SourceSender};
use super::transform_chain::TransformChain;
use crate::config::Section;
use crate::diagnostics::{Error, Report, Result};

/// Applies if neither the listener nor its source specifies an interval or a schedule.
pub const DEFAULT_POLL_INTERVAL: Duration = Duration::from_secs(5);

/// The new position that an `offsets` command requests.
pub enum PositionChange {
    /// A position in the source's own syntax.
    Explicit(String),
    /// The position of a listener without stored state.
    Initial,
}

/// A source's validated settings.
#[async_trait]
pub trait SourceConfig: Any + Send + Sync {
    /// Returns a short description without secrets, such as `files in /srv/inbox`.
    fn get_description(&self) -> String;

    /// Returns a persisted string that is equal for listeners with the same input, to detect a renamed listener.
    fn get_identity(&self) -> String;

    /// Returns the poll interval from the source's own settings, if they specify one.
    fn get_poll_interval(&self) -> Option<Duration> {
        None
    }

    /// False if the settings specify one poll at each start, and no schedule.
    fn is_recurring(&self) -> bool {
        true
    }

    /// True if every run returns the complete data set, and ends with `RunEnd::Snapshot`.
    fn is_export(&self) -> bool {
        false
    }

    /// True if the source would read rows from a local file at this path.
    fn is_input_file(&self, _file: &std::path::Path) -> bool {
        false
    }

    /// Loads the stored state. It is called again after an error.
    async fn open_source(&self, context: Context) -> Result<Box<dyn Source>>;

    /// Returns `None` unless unread input can be lost while the listener is paused. No `Source` is open meanwhile.
    async fn open_input_preserver(&self, _context: Context) -> Result<Option<Box<dyn InputPreserver>>> {
        Ok(None)
    }

    /// Tests the source without side effects. A returned error is reported as a failed check.
    async fn check_source(&self, chain: &Arc<TransformChain>, report: &mut Report) -> Result<()>;

    /// Sends real rows to `output`, without state or side effects, until they end or the future is dropped.
    async fn preview_rows(&self, chain: &Arc<TransformChain>, output: &SourceSender) -> Result<()>;

    /// Returns the checkpoint that moves the stored position, and a sentence that states how many rows this resends or
    /// skips. The listener is not running during the call.
    async fn prepare_position_change(&self, context: Context, change: PositionChange) -> Result<(Checkpoint, String)>;

    /// Returns a source that reads only this file and does not move it, for `send` and `preview --file`.
    fn create_file_source(&self, _path: &Path) -> Result<Arc<dyn SourceConfig>> {
        Err(Error::new("this listener does not read files", "specify a file listener"))
    }
}

/// An opened source, which keeps its read position between polls.
#[async_trait]
pub trait Source: Send {
    /// Sends new rows to `output`. It does not wait for delivery, so that one retried row blocks no others.
    /// After an error it is called again, and continues after the rows that it has sent. Shutdown drops the future at
    /// any await point, and only `close_source` is called after that.
    async fn poll_rows(&mut self, output: &SourceSender) -> Result<()>;

    /// Resolves when new input may be available before the poll interval has elapsed. Cancel safe.
    async fn wait_for_change(&mut self) {
        std::future::pending().await
    }

    /// Completes the actions that committed checkpoints started, such as archiving. Called after the last commit.
    async fn close_source(&mut self) -> Result<()> {
        Ok(())
    }
}

/// Saves a paused listener's input in its state, where the next `Source` finds it. It sends no row, and neither moves
/// nor deletes input.
#[async_trait]
pub trait InputPreserver: Send {
    /// Called whenever a poll would be due, and again after an error. The future may be dropped at any await point.
    async fn preserve_input(&mut self) -> Result<()>;

    /// Returns once nothing writes to the state any more.
    async fn close_preserver(&mut self);
}

/// A kind of source, which a listener selects by having one of `keys`.
pub struct SourceType {
    /// Completes "this listener has" in an error message.
    pub description: &'static str,
    pub keys: &'static [&'static str],
    /// Returns `None` after reporting a configuration error.
    pub parse: fn(&Section, &TransformChain) -> Option<Arc<dyn SourceConfig>>,
}
