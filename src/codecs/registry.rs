//! Selects the reader of a file by its format.

use std::sync::Arc;

use super::input::{Input, Reader};
use super::options::{FORMATS, Format, Options};
use super::{csv, json, workbook, xml, zip_archive};
use crate::contracts::TransformChain;
use crate::diagnostics::{Error, Result};

/// Locates the header and validates it against `chain`, so that a file with the wrong columns is rejected entirely.
pub fn open_reader(input: Input, options: &Options, chain: &Arc<TransformChain>) -> Result<Box<dyn Reader>> {
    let (unbound_chain, chain) = (chain, &chain.select_file_steps(&input.name));
    match options.detect_format(&input.name) {
        Some(Format::Zip) => zip_archive::open_reader(input, options, unbound_chain, open_reader),
        Some(Format::Xml) => xml::open_reader(input, options, chain),
        Some(Format::Csv) => csv::open_reader(input, options, b',', chain),
        Some(Format::Tsv) => csv::open_reader(input, options, b'\t', chain),
        Some(Format::Json) => json::open_reader(input, options, false, chain),
        Some(Format::JsonLines) => json::open_reader(input, options, true, chain),
        Some(Format::Workbook) => workbook::open_reader(input, options, chain),
        None => {
            let extensions: Vec<&str> = FORMATS.iter().map(|(extension, _)| *extension).collect();
            Err(Error::new(
                "the format cannot be determined from the file name",
                format!("set `format`, or end the name in one of {}", extensions.join(", ")),
            ))
        }
    }
}
