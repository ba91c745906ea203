//! The steps that transform rows between the source and the mapping, registered in `registry`.

mod blocking_stage;
mod column_entries;
mod compute;
mod lookup;
pub mod registry;
mod split;
