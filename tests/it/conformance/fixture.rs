//! The traits that a source, a target and a store implement to run in the conformance suite.

use crate::support::api::{MockResponse, RecordedRequest};
use crate::support::environment::TestEnvironment;

/// The text in the `note` of each row that a `Fault` selects. Latin-1 cannot encode it.
pub const FAULT_MARKER: &str = "ğ";

/// A row with the columns `id`, which is its key, and `note`.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Row {
    pub id: usize,
    pub note: String,
}

impl Row {
    pub fn new(id: usize, note: &str) -> Self {
        Self { id, note: note.to_owned() }
    }

    /// Parses a row that a target stored as text.
    pub fn from_cells(id: Option<&str>, note: Option<&str>) -> Self {
        Self::new(id.unwrap().parse().unwrap(), note.unwrap())
    }
}

/// A failure of the target.
#[derive(Clone, Copy, PartialEq)]
pub enum Fault {
    /// Every write fails with a transient error.
    Outage,
    /// A write that contains `FAULT_MARKER` fails with a transient error. Other writes may fail too.
    TransientError,
    /// Exactly the rows that contain `FAULT_MARKER` are rejected.
    Rejection,
}

/// Returns a handler for a mock server, which returns a response for each request that `fault` fails.
pub fn create_interceptor(fault: Option<Fault>) -> impl Fn(&RecordedRequest) -> Option<MockResponse> + Send + 'static {
    move |request| {
        let has_marker = request.get_body_text().contains(FAULT_MARKER);
        match fault? {
            Fault::Outage => Some(MockResponse::from_status(503)),
            Fault::TransientError => has_marker.then(|| MockResponse::from_status(503)),
            Fault::Rejection => has_marker.then(|| MockResponse::from_status(400)),
        }
    }
}

pub trait SourceFixture {
    /// Returns the listener settings that read this source, with a short poll interval.
    fn build_settings(&self) -> String;

    /// Adds `rows` to the source. A row with an existing `id` is a new version of that row.
    fn write_rows(&mut self, rows: &[Row]);

    /// Returns true if the source is documented to yield all of its rows in every run.
    fn is_snapshot(&self) -> bool {
        false
    }
}

pub trait TargetFixture {
    /// Returns the listener's `target` block, with an explicit `type`, and its mapper.
    fn build_settings(&self) -> String;

    /// Returns the stored rows. A target that stores several versions of a row lists them in write order.
    fn list_rows(&self) -> Vec<Row>;

    /// Returns the number of accepted row writes. A target that overwrites rows must override this.
    fn get_write_count(&self) -> usize {
        self.list_rows().len()
    }

    /// Starts `fault`, or restores the target if it is `None`. `Fault::Rejection` may change `build_settings`.
    fn set_fault(&mut self, fault: Option<Fault>);
}

pub trait StoreFixture {
    /// Returns the top-level settings that select this store.
    fn build_settings(&self) -> String;

    /// Returns true if a command in `environment` has created the store.
    fn has_state(&self, environment: &TestEnvironment) -> bool;
}
