//! The `profile-mapper`: encodes a row as the properties of a Unomi profile. Values remain strings, because the
//! server defines the property types.

mod key;
mod profile;

pub use key::{fold_merging_value, to_index_lowercase};
pub use profile::{MappedProfile, OverwritePolicy, ProfileMapper};
