//! The `entity-mapper`: encodes a row as an NGSIv2 entity. The route of the row is the entity's service path.

mod attribute;
mod entity;
mod geo;
pub mod rules;

pub use entity::{EntityMapper, UnnumberedEntity};
