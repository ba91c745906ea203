//! The results of `rowcast check` for one listener.

use super::error::Error;

/// The result of one check.
#[derive(Debug)]
pub enum Finding {
    /// A check that passed.
    Success(String),
    /// Additional information, such as the delivery guarantee or what was not tested.
    Note(String),
    /// The listener will run, but should be improved.
    Warning(Error),
    /// The listener cannot run.
    Failure(Error),
}

/// The findings for one listener, in the order in which they were added.
#[derive(Debug, Default)]
pub struct Report {
    pub findings: Vec<Finding>,
}

impl Report {
    /// Records a check that passed.
    pub fn add_success(&mut self, text: impl Into<String>) {
        self.findings.push(Finding::Success(text.into()));
    }

    /// Records information that is neither a success nor an error.
    pub fn add_note(&mut self, text: impl Into<String>) {
        self.findings.push(Finding::Note(text.into()));
    }

    /// Records an error that does not prevent the listener from running.
    pub fn add_warning(&mut self, error: Error) {
        self.findings.push(Finding::Warning(error));
    }

    /// Records an error that prevents the listener from running.
    pub fn add_failure(&mut self, error: Error) {
        self.findings.push(Finding::Failure(error));
    }
}
