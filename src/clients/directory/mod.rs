//! File operations on a local directory, or on a directory of an FTP, FTPS or SFTP server.
//!
//! Every `Directory` method blocks, so it is called through `run_blocking`, never on the runtime's thread. Paths use
//! `/` as the separator and are relative to the directory, unless they begin with `/`. A transient error is caused by
//! the connection or the disk, and any other error by the path or the configuration.

pub mod camel;
mod certificate;
mod contract;
mod ftp;
mod ftp_listing;
mod host_key;
mod lease;
mod local;
mod location;
mod marker;
mod naming;
mod path;
mod registry;
mod remote;
mod session;
mod sftp;
mod template;
mod uri;

pub use contract::{Directory, EntryKind, FileMetadata, InterruptOnDrop, RemoveOutcome, WriterStatus};
pub use lease::get_writer_status;
pub use local::{LocalDirectory, check_write_access};
pub use location::{Location, ServerConfig, TrustPolicy, parse_host_and_port};
pub use marker::Marker;
pub use naming::{Destination, ERROR_FILE_SUFFIX, generate_candidate_paths};
pub use path::{canonicalize_path, has_suffix_ignore_case, join_path, normalize_path, split_path};
pub use registry::open_directory;
pub use remote::get_backup_path;
pub use template::Template;
pub use uri::Uri;
