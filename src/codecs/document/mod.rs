//! The reader for JSON and XML, whose records name their own fields. A format supplies a `RecordParser`.

mod buffer;
mod columns;
mod reader;

pub use buffer::RowBuffer;
pub use columns::ColumnSet;
pub use reader::{DocumentReader, ParsedRecord, RecordParser, Sample, create_ambiguity_error, parse_field_path};
