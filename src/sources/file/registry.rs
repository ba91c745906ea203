//! The registry of file versions. The stored keys:
//!
//! | Key | Value |
//! |---|---|
//! | `source/claim/ID` | A `StoredClaim`, until its version has been archived. It is committed directly. |
//! | `source/file/ID` | A `Record`, until its file has been moved or deleted. While it is read, only checkpoints write it. |
//! | `source/replica/ID/OFFSET` | A chunk of a claim's content, when the state is shared. |
//! | `source/claimDirectory` | The name of the listener's directory in `stateDir/claims`. |
//! | `source/headers` | The most recent distinct CSV headers. |
//! | `source/sent/PATH-HASH/ID` | A `Record` of `rowcast send`, until the file is delivered. |
//! | `source/seen/DIGEST` | The name of a delivered file, while `duplicateFiles = skip`. |
//! | `source/archived/TIME/ID` | An `ArchivedFile`, while `archiveRetention` is set. |

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet, VecDeque};
use std::sync::Arc;
use std::time::{Duration, Instant};

use chrono::{DateTime, Utc};
use serde::{Deserialize, Serialize};

use super::content::{Digest, Fingerprint};
use crate::clients::directory::FileMetadata;
use crate::codecs::Position;
use crate::diagnostics::Error;
use crate::state::{KeyRange, WriteBatch};

/// The key prefix of the listener's `Record`s.
pub const RECORD_PREFIX: &str = "source/file/";
/// The key prefix of `StoredClaim`s.
pub const CLAIM_PREFIX: &str = "source/claim/";
/// The key prefix of the `Record`s of `rowcast send`.
pub const SEND_RECORD_PREFIX: &str = "source/sent/";
/// The key prefix of the content digests of delivered files.
pub const DIGEST_PREFIX: &str = "source/seen/";
/// The key prefix of the entries that `archiveRetention` expires.
pub const ARCHIVE_PREFIX: &str = "source/archived/";

/// One version of a file. Appended rows extend a version; any other change of content starts a new one.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Record {
    /// The claim time in nanoseconds. It is committed before any row is emitted, since the row ids contain it.
    pub id: u64,
    pub path: String,
    #[serde(rename = "stamp")]
    pub metadata: FileMetadata,
    /// The hash of the first `metadata.size` bytes.
    pub digest: Digest,
    pub position: Position,
    /// The number of leading rows to skip, set by `rowcast offsets set`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[serde(rename = "skip")]
    pub skip_count: Option<u64>,
    pub stage: Stage,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub missing_since: Option<DateTime<Utc>>,
    #[serde(default, skip_serializing_if = "Verification::is_complete")]
    pub verification: Verification,
    #[serde(skip)]
    pub claim: Claim,
    #[serde(skip)]
    pub fingerprint: Option<Arc<Fingerprint>>,
    #[serde(skip)]
    pub activity: Activity,
    /// True if the record was loaded from the store, in which case a move may be incomplete.
    #[serde(skip)]
    pub is_recovered: bool,
    /// True if the record was loaded in `Stage::Reading`, and no scan has compared it with its file since. The reader can
    /// finish it before that scan, which must still treat a restored copy of the file as this version.
    #[serde(skip)]
    pub is_awaiting_scan: bool,
}

/// The processing stage of a file version.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Stage {
    Reading,
    Delivered,
    #[serde(rename = "refused")]
    Rejected(Error),
    /// Delivered, and excluded from archiving.
    #[serde(rename = "kept")]
    Retained,
}

/// Whether the whole file at `path` has been compared with `digest`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Verification {
    #[default]
    #[serde(rename = "done")]
    Complete,
    /// Only samples were compared. See `Fingerprint`.
    Deferred,
    /// The next scan compares the whole file.
    Required,
}

impl Verification {
    fn is_complete(&self) -> bool {
        *self == Self::Complete
    }
}

/// The in-memory status of a record in the reader and the archiver.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Activity {
    pub is_queued: bool,
    pub is_being_read: bool,
    /// The number of final checkpoints that are emitted but not yet committed.
    pub uncommitted_count: u32,
    pub archive_at: Option<Instant>,
}

impl Record {
    /// Creates a record in the `Reading` stage, at the start of the file and without a claim.
    pub fn new(id: u64, path: String, metadata: FileMetadata, digest: Digest) -> Self {
        Self {
            id,
            path,
            metadata,
            digest,
            position: Position::default(),
            skip_count: None,
            stage: Stage::Reading,
            missing_since: None,
            verification: Verification::Complete,
            claim: Claim::default(),
            fingerprint: None,
            activity: Activity::default(),
            is_recovered: false,
            is_awaiting_scan: false,
        }
    }

    /// Returns the number of rows that have been read or skipped.
    pub fn get_row_count(&self) -> u64 {
        self.position.row_count.max(self.skip_count.unwrap_or(0))
    }

    /// Whether the record is not queued, being read, awaiting a commit, or scheduled for archiving.
    pub fn is_idle(&self) -> bool {
        self.activity == Activity::default()
    }

    /// Also true after the last row is read, until the final checkpoint is committed.
    pub fn has_undelivered_rows(&self) -> bool {
        self.stage == Stage::Reading || self.activity.uncommitted_count > 0
    }

    /// Whether the next scan must hash the whole file, even if its metadata is unchanged.
    pub fn needs_verification(&self) -> bool {
        match self.verification {
            Verification::Complete => false,
            Verification::Deferred => self.fingerprint.as_ref().is_none_or(|fingerprint| fingerprint.is_expired()),
            Verification::Required => true,
        }
    }
}

/// The in-memory index of one listener's file versions, and the queues of its workers.
#[derive(Default)]
pub struct FileRegistry {
    /// Keyed by `Record::id`.
    pub records: HashMap<u64, Record>,
    /// The id of the latest version of each path. Any other version is superseded.
    pub current_ids: HashMap<String, u64>,
    last_id: u64,
    pub read_queue: VecDeque<u64>,
    /// The number of ids that have been removed from `read_queue`.
    pub dequeued_count: u64,
    /// An entry is obsolete unless its time equals the record's `archive_at`.
    pub archive_queue: BTreeSet<(Instant, u64)>,
    /// The ids whose last archiving attempt failed.
    pub archive_failed_ids: HashSet<u64>,
    /// The ids of the claims that `protection` has not yet processed, each with the time at which it was added.
    pub unprotected_claims: BTreeMap<u64, Instant>,
    /// For each marker, the files that still need it.
    pub paths_by_marker: HashMap<String, HashSet<String>>,
    /// The digests of files whose last row is emitted but not yet committed, each with the file's path.
    pub uncommitted_digests: HashMap<Digest, String>,
    /// The paths of files whose last row is emitted but not yet committed, if the listener records executions.
    pub uncommitted_paths: HashSet<String>,
    /// False until a listing has populated `paths_by_marker` and detected the renamed files.
    pub has_listing: bool,
    /// True if a file was found to have changed, which only a scan can resolve.
    pub needs_scan: bool,
    /// The number of files that are listed but not yet claimed.
    pub unclaimed_count: usize,
    pub last_read_at: Option<Instant>,
}

impl FileRegistry {
    /// Returns the latest version of `path`, even if its file is missing.
    pub fn get_current_record(&self, path: &str) -> Option<&Record> {
        self.records.get(self.current_ids.get(path)?)
    }

    /// Returns false if a later version has superseded `record`.
    pub fn is_current(&self, record: &Record) -> bool {
        self.current_ids.get(&record.path) == Some(&record.id)
    }

    /// Makes `record` the current version of its path. The version that it supersedes is still read and archived.
    pub fn insert_record(&mut self, record: Record) {
        let id = record.id;
        self.last_id = self.last_id.max(id);
        let superseded_id = self.current_ids.insert(record.path.clone(), id);
        self.records.insert(id, record);
        if let Some(superseded_id) = superseded_id.filter(|other_id| *other_id != id) {
            self.resume_record(superseded_id);
        }
    }

    /// Removes the record from memory only. Its queue entries are skipped when they are dequeued.
    pub fn remove_record(&mut self, id: u64) -> Option<Record> {
        let record = self.records.remove(&id)?;
        if self.is_current(&record) {
            self.current_ids.remove(&record.path);
        }
        self.unprotected_claims.remove(&id);
        self.archive_failed_ids.remove(&id);
        Some(record)
    }

    /// Queues the record `id` for the reader or the archiver, depending on its stage.
    pub fn resume_record(&mut self, id: u64) {
        let Some(record) = self.records.get_mut(&id) else { return };
        if record.stage == Stage::Reading {
            record.activity.archive_at = None;
            if !std::mem::replace(&mut record.activity.is_queued, true) {
                self.read_queue.push_back(id);
            }
        } else if record.is_idle() {
            self.schedule_archiving(id, Duration::ZERO);
        }
    }

    /// Queues the record `id` for archiving after `delay`, replacing any earlier schedule.
    pub fn schedule_archiving(&mut self, id: u64, delay: Duration) {
        let Some(record) = self.records.get_mut(&id) else { return };
        self.archive_queue.insert((*record.activity.archive_at.insert(Instant::now() + delay), id));
    }

    /// Returns the value that `dequeued_count` will have when the current `read_queue` is drained.
    pub fn get_enqueued_count(&self) -> u64 {
        self.dequeued_count + self.read_queue.len() as u64
    }

    /// Returns an increasing id, so ids order the versions. Ids are derived from the clock, so they are unique without
    /// a stored counter.
    pub fn generate_id(&mut self) -> u64 {
        let now = Utc::now().timestamp_nanos_opt().unwrap_or_default().unsigned_abs();
        self.last_id = now.max(self.last_id + 1);
        self.last_id
    }
}

/// The locations at which the content of a file version is preserved.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Claim {
    pub storage: Storage,
    /// The number of content bytes that are replicated in the shared store.
    pub replica_size: u64,
}

/// The local storage of a claim. The first value of each variant is the name of a file in the claim directory.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Storage {
    /// The content is only in the input directory.
    #[default]
    None,
    /// A hard link, which survives renaming, replacing and deleting the file, but not overwriting it in place.
    Link(u64),
    Copy(u64),
    /// The name of a pack file, and the offset of the content in it.
    Packed(u64, u64),
}

impl Storage {
    /// Returns `None` if the claim has no file in the claim directory.
    pub fn get_file_name(self) -> Option<u64> {
        match self {
            Self::None => None,
            Self::Link(name) | Self::Copy(name) | Self::Packed(name, _) => Some(name),
        }
    }

    /// Whether the content is unaffected by writes to the original file.
    pub fn is_copy(self) -> bool {
        matches!(self, Self::Copy(_) | Self::Packed(..))
    }
}

/// Returns the store key of the `StoredClaim` of version `id`.
pub fn get_claim_key(id: u64) -> String {
    format!("{CLAIM_PREFIX}{id:016x}")
}

/// Returns the key prefix of the replica chunks of version `id`.
pub fn get_replica_prefix(id: u64) -> String {
    format!("source/replica/{id:016x}/")
}

/// Deletes the keys of the record's claim and of its replica.
pub fn delete_claim_keys(record: &Record, writes: &mut WriteBatch) {
    writes.delete_key(get_claim_key(record.id));
    if record.claim.replica_size > 0 {
        writes.delete_range(KeyRange::from_prefix(get_replica_prefix(record.id)));
    }
}
