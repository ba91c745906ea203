//! Reads dead letters as the input of a replay.

use std::collections::HashMap;
use std::ops::RangeInclusive;
use std::sync::Arc;

use crate::contracts::{Checkpoint, SourceSender, TransformChain};
use crate::diagnostics::Result;
use crate::row::{Batch, ExclusionReason, Numbering, Origin, RowId, RowMetadata, Schema};
use crate::state::{
    DeadLetterHeader, KeyRange, ListenerState, REPLAYED_CHILDREN_PREFIX, REPLAYED_ID_PREFIX, StoredDeadLetter,
    decode_dead_letter_number, decode_json, read_dead_letter_page,
};

const PAGE_SIZE: usize = 256;

/// Sends the dead letters numbered below `end_number` to `output`. Each checkpoint announces the dead letters whose
/// rows follow it, and marks the end of the previous ones' rows.
pub async fn read_dead_letters(
    state: &ListenerState,
    chain: &TransformChain,
    end_number: u64,
    output: SourceSender,
) -> Result<()> {
    let mut completed_children: HashMap<u64, Vec<RangeInclusive<RowId>>> = HashMap::new();
    let insert_children = |key: &[u8], value: &[u8]| {
        completed_children.insert(decode_dead_letter_number(key), decode_json(key, value)?);
        Ok(())
    };
    state.visit_entries(KeyRange::from_prefix(REPLAYED_CHILDREN_PREFIX), insert_children).await?;
    let mut next_number = 0;
    loop {
        let mut dead_letters = read_dead_letter_page(state, next_number, PAGE_SIZE).await?;
        dead_letters.retain(|entry| entry.number < end_number);
        let Some(last_entry) = dead_letters.last() else { return output.send_checkpoint(Checkpoint::default()).await };
        next_number = last_entry.number + 1;
        for group in dead_letters.chunk_by(can_share_batch) {
            let create_header = |entry: &StoredDeadLetter| DeadLetterHeader {
                number: entry.number,
                byte_count: entry.byte_count,
                ranks: entry.dead_letter.ranks.clone(),
                completed_children: completed_children.remove(&entry.number).into_iter().flatten().collect(),
            };
            let dead_letters = group.iter().map(create_header).collect();
            output.send_checkpoint(Checkpoint { dead_letters, ..Checkpoint::default() }).await?;
            output.send_rows(build_batch(chain, group)).await?;
        }
    }
}

fn build_batch(chain: &TransformChain, dead_letters: &[StoredDeadLetter]) -> Batch {
    let first_dead_letter = &dead_letters[0].dead_letter;
    let schema = Schema::new(first_dead_letter.cells.iter().map(|(column, ..)| column.clone()).collect());
    // If there are steps, they validate the schema, since a split's child has already passed through some of them.
    let schema_error = chain.steps.is_empty().then(|| chain.validate_schema(&schema).err()).flatten();
    let locations = dead_letters.iter().map(|entry| entry.dead_letter.location.clone()).collect();
    let origin = Origin { name: first_dead_letter.origin.clone(), numbering: Numbering::Listed(locations) };
    let mut batch = Batch::new(Arc::new(schema), Arc::new(origin));
    batch.lineage.split_number = first_dead_letter.split_number;
    for (index, StoredDeadLetter { number, dead_letter, .. }) in dead_letters.iter().enumerate() {
        dead_letter.cells.iter().for_each(|(_, kind, text)| batch.push(*kind, text));
        batch.end_row(REPLAYED_ID_PREFIX | RowId::from(*number), index as u64);
        let (version, file_row_number) = (dead_letter.version, dead_letter.file_row_number);
        batch.set_metadata(index, RowMetadata { version, dead_letter_number: Some(*number), file_row_number });
        if let Some(raw_text) = &dead_letter.raw_text {
            batch.exclude_row(
                index,
                ExclusionReason::Malformed { reason: dead_letter.reason.clone(), raw_text: raw_text.clone() },
            );
        } else if let Some(error) = &schema_error {
            batch.exclude_row(index, ExclusionReason::Failed { reason: error.to_string() });
        }
    }
    batch
}

fn can_share_batch(a: &StoredDeadLetter, b: &StoredDeadLetter) -> bool {
    let (a, b) = (&a.dead_letter, &b.dead_letter);
    a.origin == b.origin
        && a.split_number == b.split_number
        && a.cells.iter().map(|cell| &cell.0).eq(b.cells.iter().map(|cell| &cell.0))
}
