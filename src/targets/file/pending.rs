//! Tracks the rows that are acknowledged but not yet published. They are stored in temporary files at the destination,
//! so that another agent can publish them.
//!
//! Invariant: only the byte ranges recorded in `PendingOutput` are published.

use std::collections::HashSet;

use serde::{Deserialize, Serialize};

use super::layout::ColumnMapping;
use super::output_directory::OutputDirectory;
use crate::contracts::Request;
use crate::diagnostics::{Error, Result};
use crate::state::{WriteBatch, decode_json};

/// The store key of the listener's `PendingOutput`.
pub const PENDING_KEY: &str = "target/file";
/// The maximum number of output files for one name, when rows have different column sets.
pub const MAX_SCHEMA_COUNT: usize = 100;

/// The unpublished output of one listener. Part of the stored format.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct PendingOutput {
    /// Distinguishes this listener's temporary files from those of other listeners.
    #[serde(rename = "owner")]
    pub owner_id: String,
    /// The number of segments created since the last cleanup.
    #[serde(rename = "piecesMade")]
    pub segment_count: usize,
    #[serde(rename = "parts")]
    pub files: Vec<PendingFile>,
    /// Committed immediately before the first of `files` is renamed to its final name.
    #[serde(rename = "renaming")]
    pub rename_intent: Option<RenameIntent>,
    /// The segments whose file size is known to equal `end`, and which can therefore be appended to.
    #[serde(skip)]
    pub appendable_paths: HashSet<String>,
}

/// The unpublished rows of one output file.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct PendingFile {
    /// The file name, as rendered when the first row arrived.
    pub name: String,
    /// The zero-based index of `header` among the distinct headers for `name`.
    #[serde(rename = "shape")]
    pub schema_index: usize,
    /// Empty if the file has no header.
    pub header: Vec<String>,
    #[serde(rename = "rows")]
    pub row_count: u64,
    #[serde(rename = "pieces")]
    pub segments: Vec<Segment>,
}

/// The byte range of a temporary file that contains rows. It may be preceded by a header, and followed by uncommitted
/// rows that will be redelivered.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Segment {
    pub path: String,
    pub start: u64,
    pub end: u64,
}

/// A write-ahead record of a rename, from which recovery determines whether the rename occurred.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct RenameIntent {
    #[serde(rename = "folder")]
    pub directory: String,
    #[serde(rename = "from")]
    pub source_path: String,
    #[serde(rename = "to")]
    pub destination_path: String,
}

impl PendingOutput {
    /// Loads the stored value, or commits an empty one with a new `owner_id`.
    pub fn load_or_create(output_directory: &OutputDirectory) -> Result<Self> {
        if let Some(pending) = output_directory.load_value(PENDING_KEY)? {
            return Ok(pending);
        }
        let pending = Self { owner_id: format!("{:016x}", fastrand::u64(..)), ..Self::default() };
        pending.commit_state(output_directory, WriteBatch::default()).map(|()| pending)
    }

    /// Commits `self` atomically with `writes`.
    pub fn commit_state(&self, output_directory: &OutputDirectory, mut writes: WriteBatch) -> Result<()> {
        writes.put_json(PENDING_KEY, self);
        output_directory.commit_writes(writes)
    }

    /// Returns the path of this listener's temporary file `label`, relative to the output directory.
    pub fn get_temporary_path(&self, output_directory: &OutputDirectory, label: impl std::fmt::Display) -> String {
        output_directory.settings.temporary_name.render_path(&format!("rowcast-{}-{label}.tmp", self.owner_id))
    }

    /// Writes the rows of `request` durably. The inner error is the reason to dead-letter them.
    pub fn append_rows(&mut self, output_directory: &OutputDirectory, request: &Request) -> Result<Result<(), String>> {
        let layout = output_directory.settings.get_layout();
        let header: Vec<String> = match &request.route[..] {
            [] => Vec::new(),
            route => decode_json(b"of a row's columns", route)?,
        };
        let matching_file = self.files.iter().enumerate().find_map(|(index, pending_file)| {
            Some((index, ColumnMapping::from_headers(&header, &pending_file.header)?))
        });
        let (index, mapping) = matching_file.unwrap_or((self.files.len(), ColumnMapping::Identity));
        if index == MAX_SCHEMA_COUNT {
            return Ok(Err(format!("the rows have over {MAX_SCHEMA_COUNT} different sets of columns; set `columns`")));
        }
        if index == self.files.len() {
            let name = self
                .files
                .first()
                .map_or_else(|| output_directory.settings.name.render_path(""), |first_file| first_file.name.clone());
            self.files.push(PendingFile { name, schema_index: index, header, ..PendingFile::default() });
        }
        let mut rows = layout.join_lines(&request.bodies);
        if let ColumnMapping::Reordered(order) = mapping {
            let original_rows = std::mem::take(&mut rows);
            layout
                .reorder_columns(&original_rows[..], &order, &mut rows)
                .map_err(|error| Error::new(error, "report this bug"))?;
        }

        let path = self.get_temporary_path(output_directory, self.segment_count);
        let pending_file = &mut self.files[index];
        pending_file.row_count += request.bodies.len() as u64;
        if let Some(segment) =
            pending_file.segments.last_mut().filter(|segment| self.appendable_paths.contains(&segment.path))
            && output_directory.append_to_file(&segment.path, &mut &rows[..], segment.end + rows.len() as u64)?
        {
            segment.end += rows.len() as u64;
            return Ok(Ok(()));
        }
        let header_line = layout.encode_header(&pending_file.header);
        let (start, end) = (header_line.len() as u64, (header_line.len() + rows.len()) as u64);
        output_directory.create_file(
            &path,
            &pending_file.name,
            &mut std::io::Read::chain(&header_line[..], &rows[..]),
            end,
        )?;
        pending_file.segments.push(Segment { path: path.clone(), start, end });
        self.segment_count += 1;
        self.appendable_paths.insert(path);
        Ok(Ok(()))
    }
}
