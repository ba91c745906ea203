//! Dead letters: rows that could not be delivered, stored completely with their location and the reason.

mod index;
mod keys;
mod replay;
mod storage;

pub use index::{KeyRank, ResourceKeys, RowKeys, VersionIndex};
pub use keys::{DEAD_LETTER_METADATA_KEY, decode_dead_letter_number};
pub use replay::{DeadLetterHeader, REPLAYED_CHILDREN_PREFIX, REPLAYED_ID_PREFIX, ReplaySummary, is_replayed};
pub use storage::{
    DeadLetter, DeadLetterMetadata, DeadLetterUsage, StoredDeadLetter, delete_all_dead_letters, read_dead_letter_page,
};
