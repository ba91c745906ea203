//! The execution history that the router API reports for a configuration.

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::configuration::{Configuration, ConfigurationKind};
use crate::diagnostics::{Error, text};
use crate::state::DeadLetter;

/// The number of executions retained. This limit and `MAX_LINE_ERROR_COUNT` equal Unomi's.
pub const MAX_EXECUTION_COUNT: usize = 5;
const MAX_LINE_ERROR_COUNT: usize = 200;
/// Longer text is truncated. The dead letter contains the complete row and response.
const MAX_TEXT_LENGTH: usize = 500;

/// The summary of one imported file or one export. Part of the stored format.
#[derive(Serialize, Deserialize)]
pub struct Execution {
    #[serde(rename = "run")]
    pub run_id: u64,
    /// In milliseconds since the Unix epoch.
    #[serde(rename = "date")]
    pub started_at: i64,
    #[serde(rename = "rows")]
    row_count: u64,
    #[serde(rename = "failures")]
    failure_count: u64,
    /// The failed lines with the lowest line numbers, in ascending order.
    errors: Vec<LineError>,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct LineError {
    #[serde(rename = "lineNb")]
    line_number: u64,
    error_code: String,
    line_content: String,
    message: String,
}

impl Execution {
    /// Creates an execution without failures. `row_count` includes the rows that fail.
    pub fn new(run_id: u64, started_at: i64, row_count: u64) -> Self {
        Self { run_id, started_at, row_count, failure_count: 0, errors: Vec::new() }
    }

    /// Counts a failure, and stores its details if it is among the first `MAX_LINE_ERROR_COUNT` by line number.
    pub fn record_failed_row(&mut self, dead_letter: &DeadLetter, configuration: &Configuration) {
        self.failure_count += 1;
        let line_number = dead_letter.location.rsplit(' ').next().and_then(|number| number.parse().ok()).unwrap_or(0);
        // Dead letters are not written in line order.
        let index = self.errors.partition_point(|error| error.line_number <= line_number);
        if index < MAX_LINE_ERROR_COUNT {
            let line = dead_letter.raw_text.clone().unwrap_or_else(|| format_csv_line(dead_letter, configuration));
            let [line_content, message] = [line, dead_letter.format_reason()]
                .map(|text| text::truncate_text(&text, MAX_TEXT_LENGTH).into_owned());
            let error_code = get_error_code(dead_letter, &message).to_owned();
            self.errors.insert(index, LineError { line_number, error_code, line_content, message });
            self.errors.truncate(MAX_LINE_ERROR_COUNT);
        }
    }

    /// Limits `failure_count` to `row_count`. If `file_error` is set, the unread part of the file counts as one more
    /// failed line, with line number 0.
    pub fn finalize_counts(mut self, file_error: Option<&Error>) -> Self {
        self.failure_count = self.failure_count.min(self.row_count);
        if let Some(error) = file_error {
            (self.row_count, self.failure_count) = (self.row_count + 1, self.failure_count + 1);
            let (error_code, message) = ("FILE_REFUSED".to_owned(), error.to_string());
            self.errors.insert(0, LineError { line_number: 0, error_code, line_content: String::new(), message });
            self.errors.truncate(MAX_LINE_ERROR_COUNT);
        }
        self
    }

    /// Returns Unomi's status: `SUCCESS`, `WITH_ERRORS` if some rows failed, or `ERRORS` if all did.
    pub fn get_status(&self) -> &'static str {
        match self.failure_count {
            0 => "SUCCESS",
            failure_count if failure_count < self.row_count => "WITH_ERRORS",
            _ => "ERRORS",
        }
    }

    /// Returns the API representation, whose fields depend on `kind`.
    pub fn to_json(&self, kind: ConfigurationKind) -> Value {
        let success_count = self.row_count - self.failure_count;
        match kind {
            ConfigurationKind::Export => json!({ "date": self.started_at, "extractedProfiles": success_count }),
            ConfigurationKind::Import => json!({
                "date": self.started_at, "totalLinesNb": self.row_count, "successCount": success_count,
                "failureCount": self.failure_count, "errors": self.errors,
            }),
        }
    }
}

/// Returns the newest `MAX_EXECUTION_COUNT` executions, oldest first.
pub fn retain_newest(executions: impl IntoIterator<Item = Execution>) -> Vec<Execution> {
    let mut executions: Vec<Execution> = executions.into_iter().collect();
    executions.sort_by_key(|execution| (execution.started_at, execution.run_id));
    executions.split_off(executions.len().saturating_sub(MAX_EXECUTION_COUNT))
}

/// Returns Unomi's code for the equivalent error. Like Unomi, returns `message` if there is no code.
///
/// A stored dead letter has no error code, so this depends on the wording of the `unomi` target's reasons.
fn get_error_code<'a>(dead_letter: &DeadLetter, message: &'a str) -> &'a str {
    match dead_letter.format_reason() {
        _ if dead_letter.raw_text.is_some() => "MAPPING_COLUMN_MATCH",
        reason if reason.contains("\", which is not ") => "DATA_TYPE",
        reason if reason.starts_with("the merging property") => "EMPTY_LINE",
        _ => message,
    }
}

/// Formats the cells of `dead_letter` with the configuration's `columnSeparator`.
fn format_csv_line(dead_letter: &DeadLetter, configuration: &Configuration) -> String {
    let separator = match configuration.get_field("columnSeparator").as_str().map(str::as_bytes) {
        Some(&[separator]) => separator,
        _ => b'\t',
    };
    let mut writer = csv::WriterBuilder::new().delimiter(separator).from_writer(Vec::new());
    _ = writer.write_record(dead_letter.cells.iter().map(|(_, _, text)| text));
    String::from_utf8_lossy(&writer.into_inner().unwrap_or_default()).trim_end_matches('\n').to_owned()
}
