//! Decodes XML. Each element at the record path is a row, and its attributes and descendants are the columns.

mod events;
mod field;
mod locate;
mod reader;
mod record;
mod tree;

pub use reader::open_reader;
