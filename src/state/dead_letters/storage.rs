//! The stored form of dead letters, and their paged listing and deletion.

use chrono::{DateTime, Utc};
use serde::{Deserialize, Serialize};

use super::index::KeyRank;
use super::keys::{DEAD_LETTER_METADATA_KEY, KEY_PREFIX, REPLAY_PREFIX, build_key, decode_dead_letter_number};
use super::replay::DeadLetterHeader;
use crate::diagnostics::Result;
use crate::row::{Column, ExclusionReason, Row, RowVersion, ValueKind};
use crate::state::backend::{self, decode_json};
use crate::state::listener_state::ListenerState;
use crate::state::write_batch::{KeyRange, WriteBatch};

/// A deletion takes log space before it frees any, so on a full disk only small commits succeed.
const MAX_DROP_COMMIT_BYTES: u64 = 128 << 10;

/// The number and the serialized size of a listener's dead letters.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct DeadLetterUsage {
    #[serde(rename = "rows")]
    pub row_count: u64,
    #[serde(rename = "bytes")]
    pub byte_count: u64,
}

/// The row as its source or a split produced it, so that a replay applies the steps and the mapping that are
/// configured at the time of the replay.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct DeadLetter {
    /// The name of its file or table.
    pub origin: String,
    #[serde(rename = "place")]
    pub location: String,
    #[serde(rename = "parkedAt")]
    pub creation_time: DateTime<Utc>,
    pub reason: String,
    /// The target's response, or `None` if the row failed before it was sent.
    #[serde(rename = "answer")]
    pub response: Option<String>,
    pub cells: Vec<(Column, ValueKind, String)>,
    /// The text of a row that could not be read as cells.
    #[serde(rename = "raw")]
    pub raw_text: Option<String>,
    /// The row is a child of the split with this number, and a replay resumes after it. It is 0 for a source's row.
    #[serde(default)]
    #[serde(rename = "splits")]
    pub split_number: usize,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub version: Option<RowVersion>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub file_row_number: Option<std::num::NonZeroU64>,
    /// Its rank under each of its keys in the `VersionIndex`.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub ranks: Vec<KeyRank>,
}

impl DeadLetter {
    /// Copies the values that `row` had before the steps changed them, and records the current time.
    pub fn from_row(row: Row, ranks: Vec<KeyRank>, reason: &str, response: Option<String>) -> Self {
        let (original_row, split_number) = row.get_original_row();
        let cells = original_row.get_schema().columns.iter().zip(original_row.iter_values());
        Self {
            origin: row.get_origin().name.clone(),
            location: row.format_location(),
            creation_time: Utc::now(),
            reason: reason.to_owned(),
            response,
            cells: cells.map(|(column, value)| (column.clone(), value.kind, value.text.to_owned())).collect(),
            raw_text: if let Some(ExclusionReason::Malformed { raw_text, .. }) = row.get_exclusion_reason() {
                Some(raw_text.clone())
            } else {
                None
            },
            split_number,
            version: row.get_metadata().version,
            file_row_number: row.get_file_row_number(),
            ranks,
        }
    }

    /// Returns `reason`, followed by the target's response if there is one.
    pub fn format_reason(&self) -> String {
        self.response.as_ref().map_or(self.reason.clone(), |response| format!("{}: {response}", self.reason))
    }

    /// Returns the format of `dead-letters list --json`.
    pub fn to_json(&self, listener: &str, number: u64) -> serde_json::Value {
        let mut row = serde_json::Map::new();
        for (index, (column, kind, text)) in self.cells.iter().enumerate() {
            let name = column.get_full_name();
            let name = if row.contains_key(&name) { format!("{name} ({index})") } else { name };
            row.insert(name, if *kind == ValueKind::Null { serde_json::Value::Null } else { text.as_str().into() });
        }
        serde_json::json!({
            "listener": listener, "id": number, "place": self.location, "parkedAt": self.creation_time,
            "reason": self.reason, "answer": self.response, "row": row, "raw": self.raw_text,
        })
    }
}

/// The counters of a listener's dead letters. They are written in every commit that adds or removes a dead letter.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct DeadLetterMetadata {
    /// Numbers are never reused.
    #[serde(rename = "next")]
    pub next_number: u64,
    #[serde(flatten)]
    pub usage: DeadLetterUsage,
}

impl DeadLetterMetadata {
    /// Returns zero counters if the listener has never had a dead letter.
    pub async fn load_metadata(state: &ListenerState) -> Result<Self> {
        Ok(state.get_json(DEAD_LETTER_METADATA_KEY).await?.unwrap_or_default())
    }

    /// Appends `dead_letter` to `writes` under `next_number`. The caller must also write this metadata.
    pub fn add_dead_letter(&mut self, dead_letter: &DeadLetter, writes: &mut WriteBatch) {
        let value = serde_json::to_vec(dead_letter).expect("a dead letter always serializes");
        self.usage.row_count += 1;
        self.usage.byte_count += value.len() as u64;
        writes.put_value(build_key(self.next_number), value);
        self.next_number += 1;
    }

    /// Appends the deletion of a dead letter and its replay progress to `writes`.
    pub fn remove_dead_letter(&mut self, header: &DeadLetterHeader, writes: &mut WriteBatch) {
        writes.delete_key(build_key(header.number));
        header.delete_completed_children(writes);
        self.subtract_usage(DeadLetterUsage { row_count: 1, byte_count: header.byte_count });
    }

    fn subtract_usage(&mut self, removed_usage: DeadLetterUsage) {
        self.usage.row_count = self.usage.row_count.saturating_sub(removed_usage.row_count);
        self.usage.byte_count = self.usage.byte_count.saturating_sub(removed_usage.byte_count);
    }
}

/// A dead letter with the number in its key and its serialized size.
pub struct StoredDeadLetter {
    pub number: u64,
    pub byte_count: u64,
    pub dead_letter: DeadLetter,
}

/// Returns up to `limit` dead letters, oldest first, beginning at `start_number`.
pub async fn read_dead_letter_page(
    state: &ListenerState,
    start_number: u64,
    limit: usize,
) -> Result<Vec<StoredDeadLetter>> {
    let entries = state
        .scan_range(KeyRange { start: build_key(start_number), ..KeyRange::from_prefix(KEY_PREFIX) }, limit)
        .await?;
    let decode_entry = |(key, value): backend::Entry| {
        let number = decode_dead_letter_number(&key);
        Ok(StoredDeadLetter { number, byte_count: value.len() as u64, dead_letter: decode_json(&key, &value)? })
    };
    entries.into_iter().map(decode_entry).collect()
}

/// Deletes every dead letter, and returns their count. The listener must not be running.
pub async fn delete_all_dead_letters(state: &ListenerState) -> Result<u64> {
    let mut metadata = DeadLetterMetadata::load_metadata(state).await?;
    let row_count = metadata.usage.row_count;
    let (mut start_number, mut page_size) = (0, 16);
    loop {
        let mut dead_letters = read_dead_letter_page(state, start_number, page_size).await?;
        let mut page_bytes = 0;
        dead_letters.retain(|entry| {
            let is_within_limit = page_bytes < MAX_DROP_COMMIT_BYTES;
            page_bytes += entry.byte_count;
            is_within_limit
        });
        page_size = (2 * dead_letters.len()).min(1000);
        let Some(last_entry) = dead_letters.last() else { return Ok(row_count) };
        start_number = last_entry.number + 1;
        let mut writes = WriteBatch::default();
        for entry in &dead_letters {
            writes.delete_key(build_key(entry.number));
            metadata.subtract_usage(DeadLetterUsage { row_count: 1, byte_count: entry.byte_count });
        }
        if metadata.usage.row_count == 0 {
            writes.delete_range(KeyRange::from_prefix(REPLAY_PREFIX));
        }
        writes.put_json(DEAD_LETTER_METADATA_KEY, &metadata);
        state.commit_writes(writes).await?;
    }
}
