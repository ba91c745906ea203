//! Decodes files into rows. Readers use blocking I/O, so each must run on a dedicated thread.

mod classifier;
mod csv;
mod csv_dialect;
mod document;
mod expected_columns;
mod feature;
mod header;
mod input;
mod json;
mod labels;
mod limits;
mod options;
mod position;
mod profile;
mod record;
mod registry;
mod table;
mod text;
mod titles;
mod window;
mod workbook;
mod xml;
mod zip_archive;

pub use csv::CsvSplitter;
pub use csv_dialect::{CsvDialect, CsvParser, parse_separator};
pub use input::{Input, Reader};
pub use options::{Options, parse_encoding};
pub use position::Position;
pub use record::Record;
pub use registry::open_reader;
pub use window::LineEnd;
