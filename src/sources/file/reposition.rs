//! Implements `rowcast offsets set` and `rowcast offsets reset` for the file source.

use super::claim::StoredClaim;
use super::content::{self, Hasher};
use super::registry::{DIGEST_PREFIX, RECORD_PREFIX, Record, SEND_RECORD_PREFIX, Stage};
use super::source_state::FileSourceState;
use super::{listing, read};
use crate::codecs::Position;
use crate::contracts::{Checkpoint, PositionChange};
use crate::diagnostics::{Error, Result, text};
use crate::state::{KeyRange, WriteBatch};

/// Returns the checkpoint that applies `change` and a description of its effect, without committing it.
pub fn change_position(source: &FileSourceState, change: PositionChange) -> Result<(Checkpoint, String)> {
    match change {
        PositionChange::Initial => reset_position(source),
        PositionChange::Explicit(value) => set_position(source, &value),
    }
}

fn reset_position(source: &FileSourceState) -> Result<(Checkpoint, String)> {
    let listing = listing::list_files(&source.settings, source.directory.as_ref())?.unwrap_or_default();
    let registry = source.lock_registry();
    let started_records = listing
        .files
        .iter()
        .filter_map(|file| registry.get_current_record(&file.path))
        .filter(|record| record.get_row_count() > 0);
    let (file_count, row_count) = started_records
        .fold((0, 0), |(file_count, row_count), record| (file_count + 1, row_count + record.get_row_count()));
    // Claims are retained, so their versions are read again from the start.
    let mut writes = WriteBatch::default();
    [RECORD_PREFIX, SEND_RECORD_PREFIX, DIGEST_PREFIX]
        .into_iter()
        .for_each(|prefix| writes.delete_range(KeyRange::from_prefix(prefix)));
    let effect_description = format!(
        "this resends {} of {} in the directory; to resend an archived file, move it back",
        text::format_count(row_count, "row"),
        text::format_count(file_count, "file")
    );
    Ok((Checkpoint::new(writes).with_position("the start"), effect_description))
}

/// `value` has the form `FILE:ROWS`.
fn set_position(source: &FileSourceState, value: &str) -> Result<(Checkpoint, String)> {
    let fix = "specify a file in the directory and the number of rows to skip, as in `users.csv:1200`";
    let parsed_position =
        value.rsplit_once(':').and_then(|(path, row_count)| Some((path, row_count.parse::<u64>().ok()?)));
    let (path, row_count) =
        parsed_position.ok_or_else(|| Error::new(format!("\"{value}\" is not a position in a file"), fix))?;
    let build_not_found_error =
        || Error::new(format!("there is no file {path} to read in {}", source.settings.location), fix);
    let listing = listing::list_files(&source.settings, source.directory.as_ref())?.unwrap_or_default();
    let metadata = listing.files.iter().find(|file| file.path == path).map(|file| file.metadata);
    let existing_record = source.lock_registry().get_current_record(path).cloned();
    let id = source.lock_registry().generate_id();
    let record = match (metadata, existing_record) {
        (Some(metadata), existing_record) => {
            let file = source.fetch_file(path, metadata.size)?.ok_or_else(build_not_found_error)?;
            let digest = Hasher::new(&file, &|| false)
                .hash_prefix(metadata.size)
                .map_err(|error| content::convert_read_error(path, &error))?;
            existing_record
                .filter(|existing_record| existing_record.digest == digest)
                .unwrap_or_else(|| Record::new(id, path.to_owned(), metadata, digest))
        }
        // The file no longer exists, but its claim is not yet delivered.
        (None, existing_record) => existing_record
            .filter(|existing_record| existing_record.stage == Stage::Reading)
            .ok_or_else(build_not_found_error)?,
    };
    let read_row_count = if record.id == id { 0 } else { record.get_row_count() };
    let record = Record { skip_count: Some(row_count), stage: Stage::Reading, position: Position::default(), ..record };
    let mut checkpoint = read::build_checkpoint(source, &record);
    StoredClaim::write_record(&record, &mut checkpoint.writes);
    let effect_description = match row_count.checked_sub(read_row_count) {
        Some(skipped_count) => format!("this skips up to {} of {path}", text::format_count(skipped_count, "row")),
        None => format!("this resends {} of {path}", text::format_count(read_row_count - row_count, "row")),
    };
    Ok((checkpoint, effect_description))
}
