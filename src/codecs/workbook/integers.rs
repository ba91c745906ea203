//! Recovers the digits of integers that a 64-bit float cannot represent. xlsx and ods files store numbers as text, and
//! a library may write an 18-digit id, but calamine returns only the rounded float.

use std::io::BufRead;

use quick_xml::events::Event;

use super::errors::convert_error;
use super::package::{Package, get_attribute};
use crate::diagnostics::Result;

/// 2^53. Every smaller integer has a distinct `f64` representation.
pub const MIN_INEXACT_INTEGER: f64 = 9_007_199_254_740_992.0;

/// Returns the digits of `text`, or `None` unless it is an integer without an exponent.
pub fn extract_digits(text: &str) -> Option<Box<str>> {
    let text = text.trim();
    let text = text.strip_suffix(".0").unwrap_or(text);
    text.strip_prefix('-').unwrap_or(text).bytes().all(|byte| byte.is_ascii_digit()).then(|| text.into())
}

/// A second reader of an xlsx sheet, which advances only when calamine's reader encounters a large number.
pub struct LargeNumberReader<'a> {
    sheet_index: usize,
    /// Taken when `xml` is opened.
    package: Option<&'a mut Package>,
    xml: Option<quick_xml::Reader<Box<dyn BufRead + 'a>>>,
    buffer: Vec<u8>,
}

impl<'a> LargeNumberReader<'a> {
    /// Opens the sheet lazily, on the first call to `read_digits`.
    pub fn new(package: &'a mut Package, sheet_index: usize) -> Self {
        Self { sheet_index, package: Some(package), xml: None, buffer: Vec::new() }
    }

    /// Returns the stored digits of the next cell that equals `value`. Call it for every large number, in order.
    pub fn read_digits(&mut self, value: f64) -> Result<Option<Box<str>>> {
        if let Some(package) = self.package.take() {
            let path = find_sheet_part(package, self.sheet_index)?;
            self.xml = Some(package.open_xml(&path)?);
        }
        let Some(xml) = &mut self.xml else { return Ok(None) };
        let (mut is_number_cell, mut is_value) = (false, false);
        loop {
            self.buffer.clear();
            match xml.read_event_into(&mut self.buffer).map_err(convert_error)? {
                Event::Start(element) => {
                    if element.local_name().as_ref() == "c" {
                        is_number_cell = get_attribute(&element, "t").is_none_or(|cell_type| cell_type == "n");
                    }
                    is_value = is_number_cell && element.local_name().as_ref() == "v";
                }
                Event::Text(text) if is_value && text.trim().parse() == Ok(value) => return Ok(extract_digits(&text)),
                Event::Eof => return Ok(None),
                _ => {}
            }
        }
    }
}

fn find_sheet_part(package: &mut Package, sheet_index: usize) -> Result<String> {
    let (workbook, mut relationship_ids) = (package.find_workbook_part()?, Vec::new());
    package.visit_xml_events(&workbook.path, |event| {
        if let Event::Start(element) = event
            && element.local_name().as_ref() == "sheet"
        {
            let id = element.attributes().flatten().find(|attribute| attribute.key.local_name().as_ref() == "id");
            relationship_ids.push(id.map(|id| id.value.into_owned()).unwrap_or_default());
        }
        Ok(())
    })?;
    package.resolve_relationship(&workbook, relationship_ids.get(sheet_index).map_or("", String::as_str))
}
