//! The contract of the state store, and the records that every listener keeps in it.
//!
//! Invariant: a commit is atomic, and survives power loss once it returns. Unreadable state is an error, and is never
//! treated as empty state.

mod acknowledged_ranges;
mod backend;
mod cluster;
mod dead_letters;
mod io_error;
mod lease;
mod listener_metadata;
mod listener_state;
mod namespace;
mod owner;
mod secret;
mod space;
mod store;
mod write_batch;

pub use acknowledged_ranges::{decode_acknowledged_ranges, encode_acknowledged_ranges};
pub use backend::{
    Entry, FORMAT_VERSION, Replacement, StateStore, create_corruption_error, create_newer_format_error, decode_json,
};
pub use cluster::{AgentStatus, Cluster, ClusterStatus, LeaseGuard, MESSAGE_LIFETIME, StatusProvider};
pub use dead_letters::{
    DEAD_LETTER_METADATA_KEY, DeadLetter, DeadLetterHeader, DeadLetterMetadata, DeadLetterUsage, KeyRank,
    REPLAYED_CHILDREN_PREFIX, REPLAYED_ID_PREFIX, ReplaySummary, ResourceKeys, RowKeys, StoredDeadLetter, VersionIndex,
    decode_dead_letter_number, delete_all_dead_letters, is_replayed, read_dead_letter_page,
};
pub use io_error::convert_io_error;
pub use lease::{Deadline, Lease, create_lease_lost_error, create_listener_locked_error};
pub use listener_metadata::{ListenerRegistration, REGISTRATION_KEY, Summary, load_stored_status, store_last_error};
pub use listener_state::ListenerState;
pub use namespace::{
    ACKNOWLEDGED_PREFIX, ROUTER_NAMESPACE, build_sender_namespace, get_reader_name, is_listener_namespace,
};
pub use owner::run_as_owner;
pub use secret::load_or_create_secret;
pub use space::{FreeSpace, ensure_free_space};
pub use store::{Store, TEMP_DIRECTORY};
pub use write_batch::{KeyRange, WriteBatch, WriteOperation};
