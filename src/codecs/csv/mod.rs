//! Decodes CSV, TSV and other delimited text. `CsvSplitter` also parses text that is not in a file.

mod layout;
mod opencsv;
mod quoted_record;
mod reader;
mod rfc4180;
mod sniff;
mod split;

pub use reader::open_reader;
pub use split::CsvSplitter;
