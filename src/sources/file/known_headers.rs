//! Detects a CSV file that starts with a data row instead of a header, as the shell's `>>` creates after the file was
//! archived. The check applies only if no column is mapped by name; otherwise such a file is rejected for its missing
//! columns.

use serde::{Deserialize, Serialize};

use crate::diagnostics::{Error, Result, text};
use crate::row::fold_name;
use crate::state::{ListenerState, WriteBatch};

const HEADERS_KEY: &str = "source/headers";
/// More than one header is retained, since a directory can receive files with different schemas.
const MAX_HEADER_COUNT: usize = 16;

/// The normalized column names of recent headers, the most recently added last.
#[derive(Default, Serialize, Deserialize)]
pub struct KnownHeaders(Vec<Vec<String>>);

fn fold_names(header: &[String]) -> Vec<String> {
    header.iter().map(|name| fold_name(name)).collect()
}

impl KnownHeaders {
    /// Returns an empty list if no header is stored.
    pub async fn load_from_state(state: &ListenerState) -> Result<Self> {
        Ok(state.get_json(HEADERS_KEY).await?.unwrap_or_default())
    }

    /// If `header` is new, adds it, evicts the oldest beyond `MAX_HEADER_COUNT`, and adds the list to `writes`.
    pub fn add_header(&mut self, header: &[String], writes: &mut WriteBatch) {
        let names = fold_names(header);
        if !names.is_empty() && !self.0.contains(&names) {
            self.0.drain(..self.0.len().saturating_sub(MAX_HEADER_COUNT - 1));
            self.0.push(names);
            writes.put_json(HEADERS_KEY, self);
        }
    }

    /// Fails if `header` is unknown, and is either the file's only line or resembles a row of a known header.
    pub fn verify_header(&self, header: &[String], has_rows: bool) -> Result<()> {
        let names = fold_names(header);
        let Some(last_header) = self.0.last().filter(|_| !names.is_empty() && !self.0.contains(&names)) else {
            return Ok(());
        };
        let has_values =
            header[0].parse::<f64>().is_ok_and(f64::is_finite) || header.iter().any(|cell| cell.contains('@'));
        let is_row_of_header = |known_header: &Vec<String>| {
            known_header.len() == names.len() && !known_header.iter().any(|name| names.contains(name))
        };
        if has_rows && !(has_values && self.0.iter().any(is_row_of_header)) {
            return Ok(());
        }
        let (line_label, expected_header) = (if has_rows { "first" } else { "only" }, last_header.join(","));
        Err(Error::new(
            format!(
                "the file's {line_label} line differs from the listener's last header ({}), so it may be a row without a header",
                text::truncate_text(&expected_header, 200)
            ),
            "add the header line and put the file back; if the line is a new header, send the file with `rowcast send`",
        ))
    }
}
