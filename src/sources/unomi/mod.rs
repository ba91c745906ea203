//! The Unomi export source: reads every profile of a segment in each run. It stores no position, because a scroll
//! cannot be resumed: an interrupted run is abandoned, and the next run starts from the beginning.

mod columns;
mod export;
mod scroll;

pub use export::SOURCE_TYPE;
