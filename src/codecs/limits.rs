//! The size limits above which a file is rejected, and their errors. docs/reference/limits.md lists them.

use crate::diagnostics::{Error, format_number};

/// One mebibyte, in bytes.
pub const MIB: usize = 1024 * 1024;

/// Applies to a CSV record, a JSON object or a sheet row.
pub const MAX_RECORD_MIB: usize = 16;
/// `MAX_RECORD_MIB` in bytes.
pub const MAX_RECORD_BYTES: usize = MAX_RECORD_MIB * MIB;

/// Equals the maximum column count of an Excel sheet.
pub const MAX_COLUMNS: usize = 16_384;

/// The upper bound of `skipFooter`, whose rows are buffered in memory.
pub const MAX_FOOTER_ROWS: usize = 1000;

/// Applies to JSON containers and XML elements.
pub const MAX_NESTING_DEPTH: usize = 128;

/// The maximum number of distinct element paths in an XML file.
pub const MAX_XML_PATHS: usize = 65_536;
/// The maximum length of one XML element path.
pub const MAX_XML_PATH_BYTES: usize = 1024;

/// The maximum number of distinct columns in one JSON or XML file, if all columns are sent.
pub const MAX_DOCUMENT_COLUMNS: usize = 4096;

/// The memory limit of a workbook, as a multiple of its file size. Real workbooks need up to about 25.
pub const WORKBOOK_MEMORY_RATIO: u64 = 50;
/// The lower bound of a workbook's memory limit, in bytes.
pub const MIN_WORKBOOK_MEMORY: u64 = 128 * MIB as u64;
/// The upper bound of a workbook's memory limit, in bytes.
pub const MAX_WORKBOOK_MEMORY: u64 = 1024 * MIB as u64;

/// calamine finds a sheet by a linear search, so the time to examine them all is quadratic.
pub const MAX_SHEETS: usize = 4096;

/// Real tables have compression ratios of 3 to 50, and deflate can reach about 1,000.
const MAX_INFLATION_RATIO: u64 = 250;
/// An inflated size up to this is accepted regardless of the ratio.
const MIN_INFLATION_LIMIT_BYTES: u64 = 64 * MIB as u64;

/// Returns the error for a record at `line` that exceeds `MAX_RECORD_BYTES`.
pub fn create_record_size_error(line: u64) -> Error {
    Error::new(
        format!("the record at line {line} is longer than the limit of {MAX_RECORD_MIB} MiB"),
        "check that the file has the expected `format` and line ends, or shorten the record",
    )
}

/// Returns the error for a value at `location` that exceeds `MAX_NESTING_DEPTH`.
pub fn create_nesting_error(location: impl std::fmt::Display) -> Error {
    Error::new(format!("{location} nests deeper than the limit of {MAX_NESTING_DEPTH} levels"), "flatten it")
}

/// Returns the error for a record at `location` that exceeds `MAX_COLUMNS`.
pub fn create_column_count_error(location: impl std::fmt::Display) -> Error {
    Error::new(
        format!("{location} has more than the limit of {} columns", format_number(MAX_COLUMNS as u64)),
        "check that the file has the expected `format` and line ends, or export fewer columns",
    )
}

/// Rejects a decompression bomb: `inflated_bytes` above both `MIN_INFLATION_LIMIT_BYTES` and the maximum ratio.
pub fn check_inflation(compressed_bytes: u64, inflated_bytes: u64) -> Result<(), Error> {
    if inflated_bytes <= MIN_INFLATION_LIMIT_BYTES.max(compressed_bytes.saturating_mul(MAX_INFLATION_RATIO)) {
        return Ok(());
    }
    Err(Error::new(
        format!("the file inflates past the limit of {MAX_INFLATION_RATIO} times its size"),
        "if the file is a valid table, supply it as uncompressed CSV",
    ))
}

/// Applies `check_inflation` to the sizes that `archive` declares. They can be false, so the caller must also count.
pub fn check_declared_inflation<R>(compressed_bytes: u64, archive: &zip::ZipArchive<R>) -> Result<(), Error> {
    let declared_bytes = archive.decompressed_size().map_or(0, |bytes| u64::try_from(bytes).unwrap_or(u64::MAX));
    check_inflation(compressed_bytes, declared_bytes)
}
