//! Runs the file readers in process, for tests that read thousands of files.

use std::io::Write;
use std::sync::Arc;

use rowcast::cli::Config;
use rowcast::codecs::{Input, Options, Position, open_reader};
use rowcast::contracts::TransformChain;
use rowcast::diagnostics::Error;
use rowcast::row::{ExclusionReason, ValueKind};

#[derive(Clone, Debug, PartialEq)]
pub struct ParsedRow {
    pub id: u128,
    pub location: String,
    /// Column names and values, excluding NULL cells.
    pub cells: Vec<(String, String)>,
    pub exclusion_reason: Option<ExclusionReason>,
}

#[derive(Debug, Default)]
pub struct ReadOutcome {
    pub rows: Vec<ParsedRow>,
    /// The reader's position after each batch.
    pub positions: Vec<Position>,
    pub error: Option<Error>,
    /// The number of cells in all batches, including NULL cells.
    pub cell_count: usize,
}

pub struct ReaderHarness {
    pub options: Options,
    pub temp_directory: std::path::PathBuf,
    chain: Arc<TransformChain>,
}

impl ReaderHarness {
    /// `settings` is appended to the listener configuration, to override the mapping.
    pub fn new(settings: &str) -> Self {
        let config =
            Config::from_file(&super::create_environment(settings).resolve_path("conf/application.conf")).ok().unwrap();
        Self {
            options: Options::default(),
            temp_directory: std::env::temp_dir(),
            chain: config.agent.listeners[0].chain.clone(),
        }
    }

    pub fn read_file(&self, name: &str, content: &[u8], start_position: &Position) -> ReadOutcome {
        let mut file = tempfile::tempfile().unwrap();
        file.write_all(content).unwrap();
        // Round-trip the position through JSON, as the state store does between runs.
        let start_position = serde_json::from_str(&serde_json::to_string(start_position).unwrap()).unwrap();
        let (length, temp_directory) = (content.len() as u64, self.temp_directory.clone());
        let mut outcome = ReadOutcome::default();
        outcome.error = self
            .read_batches(
                Input { file, length, name: name.into(), id: 0, start_position, temp_directory },
                &mut outcome,
            )
            .err();
        outcome
    }

    fn read_batches(&self, input: Input, outcome: &mut ReadOutcome) -> Result<(), Error> {
        let mut reader = open_reader(input, &self.options, &self.chain)?;
        while let Some(batch) = reader.read_batch()? {
            for row in batch.iter_rows() {
                let non_null_cells = row
                    .get_schema()
                    .columns
                    .iter()
                    .zip(row.iter_values())
                    .filter(|(_, value)| value.kind != ValueKind::Null);
                let cells =
                    non_null_cells.map(|(column, value)| (column.name.clone(), value.text.to_owned())).collect();
                outcome.rows.push(ParsedRow {
                    id: row.get_id(),
                    location: row.format_location(),
                    cells,
                    exclusion_reason: row.get_exclusion_reason().cloned(),
                });
            }
            outcome.cell_count += batch.len() * batch.schema.columns.len();
            outcome.positions.push(reader.get_position());
        }
        Ok(())
    }

    /// Asserts that reading from `position` yields the remaining values, ids and locations of `full_outcome`.
    #[track_caller]
    pub fn assert_resumes(
        &self,
        name: &str,
        content: &[u8],
        full_outcome: &ReadOutcome,
        position: &Position,
        seed: u64,
    ) {
        let resumed_outcome = self.read_file(name, content, position);
        assert_eq!(resumed_outcome.error, full_outcome.error, "{name}, seed {seed}, from {position:?}");
        let expected = &full_outcome.rows[position.row_count as usize..];
        for (row, expected) in resumed_outcome.rows.iter().zip(expected) {
            assert_eq!(row, expected, "{name}, seed {seed}, from {position:?}");
        }
        assert_eq!(resumed_outcome.rows.len(), expected.len(), "{name}, seed {seed}, from {position:?}");
    }
}
