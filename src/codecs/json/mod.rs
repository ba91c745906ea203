//! Decodes JSON and JSON Lines. Each object is a row, and each key is a column.

mod items;
mod locate;
mod object;
mod parser;
mod reader;
mod syntax;

pub use reader::open_reader;
