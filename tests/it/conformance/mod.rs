//! One behavioral suite that every source, every target and both stores pass.
//!
//! `behaviors` states each guarantee once, against the traits in `fixture`. `matrix` lists the combinations.

mod behaviors;
mod fixture;
mod matrix;
mod scenario;
mod sources;
mod stores;
mod targets;
