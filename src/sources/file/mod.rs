//! The file source, which reads rows from the files in a local or remote directory.
//!
//! ```text
//! unstable -> claimed -> reading (position committed) -> delivered -> archived
//!                             \-> rejected: moved to the error directory, with an error file
//! ```
//!
//! `scan` lists the directory and claims the completely written files. A poll runs one scan, and reads the claimed
//! versions in order. Scans, `protection` and `archive` also run in the background, since a poll blocks on delivery.
//! All share the `registry`. During a `pause`, only scans and `protection` run.

mod archive;
mod claim;
mod claimer;
mod config;
mod content;
mod inspect;
mod known_headers;
mod listing;
mod overlap;
mod pause;
mod poll;
mod protection;
mod read;
mod reconcile;
mod registry;
mod replica;
mod reposition;
mod retention;
mod sample_paths;
mod scan;
mod selection;
mod settings;
mod sort_order;
mod source_state;
mod version;
mod watch;

pub use claim::find_claim_directory;
pub use config::{SOURCE_TYPE, get_file_scope};
pub use overlap::register_file_scopes;
