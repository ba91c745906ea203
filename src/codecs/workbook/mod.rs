//! Decodes workbooks with calamine. Its cell readers borrow their workbook, so both are owned by a dedicated thread,
//! which also isolates a panic caused by a corrupt file.

mod biff;
mod decoder;
mod errors;
mod integers;
mod memory;
mod memory_budget;
mod merged;
mod number_format;
mod ods;
mod package;
mod reader;
mod record_type;
mod sheet;
mod sheet_selection;
mod value;

pub use reader::open_reader;
