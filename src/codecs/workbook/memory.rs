//! Estimates the memory that calamine will allocate for a workbook, before it opens the file.

use calamine::{Data, Style};
use quick_xml::events::Event;

use super::biff::{iter_xls_records, read_u16, read_u32, visit_xlsb_records};
use super::memory_budget::MemoryBudget;
use super::package::{Package, get_attribute};
use super::record_type::*;
use crate::diagnostics::Result;

/// The size of a cell of an xls or ods sheet: calamine's value, and the copy that it returns.
pub const CELL_BYTES: u64 = 2 * size_of::<Data>() as u64;
/// The size of a `String`, excluding its heap allocation.
pub const STRING_BYTES: u64 = size_of::<String>() as u64;
/// The estimated size of a font, a defined name, a relationship or a similar entry in a workbook table.
const ENTRY_BYTES: u64 = 128;

/// Reserves memory for the XML parts that calamine loads entirely. Each cell style has its own copy of its format code
/// and font name, and each sheet has its own copy of its path.
pub fn reserve_xml_metadata(package: &mut Package, budget: &mut MemoryBudget) -> Result<()> {
    const CONTENT: &str = "styles and names";
    let workbook = package.find_workbook_part()?;
    let parts = [workbook.get_relationships_path(), workbook.get_sibling_path("styles.xml"), workbook.path];
    let (mut is_cell_style, mut max_style_text_length, mut max_path_length) = (false, 0, 0);
    for part in parts.iter().filter(|part| !part.ends_with(".bin")) {
        budget.reserve_bytes(package.get_part_size(part), CONTENT)?;
        package.visit_xml_events(part, |event| {
            let Event::Start(element) = event else { return Ok(()) };
            let get_length = |name| get_attribute(&element, name).map_or(0, |value| value.len() as u64);
            let byte_count = match element.local_name().as_ref() {
                "cellXfs" => {
                    is_cell_style = true;
                    0
                }
                "xf" if is_cell_style => size_of::<Style>() as u64 + 2 * max_style_text_length,
                "numFmt" | "name" => {
                    max_style_text_length = max_style_text_length.max(get_length("formatCode")).max(get_length("val"));
                    ENTRY_BYTES
                }
                "Relationship" => {
                    max_path_length = max_path_length.max(get_length("Target"));
                    ENTRY_BYTES
                }
                "sheet" => ENTRY_BYTES + 2 * max_path_length,
                "font" | "fill" | "border" | "definedName" => ENTRY_BYTES,
                _ => 0,
            };
            budget.reserve_bytes(byte_count, CONTENT)
        })?;
    }
    Ok(())
}

/// Reserves memory for the binary parts that calamine loads entirely, and validates record sizes, which it does not.
pub fn reserve_xlsb_metadata(package: &mut Package, budget: &mut MemoryBudget) -> Result<()> {
    let mut parts = ["xl/sharedStrings.bin", "xl/styles.bin", "xl/workbook.bin"].map(String::from).to_vec();
    parts.extend(package.list_parts("xl/externallinks/").filter(|part| part.ends_with(".bin")));
    let mut max_sheet_name_length = 0;
    for (index, part) in parts.iter().enumerate() {
        let content = if index == 0 { "shared strings" } else { "styles and names" };
        visit_xlsb_records(package, part, |record_type, data| {
            let size = data.len() as u64;
            let byte_count = match record_type {
                XLSB_SHEET => {
                    max_sheet_name_length = size.max(max_sheet_name_length);
                    ENTRY_BYTES + 2 * size
                }
                // Each reference takes 12 bytes, and is expanded to the sheet's name.
                XLSB_SHEET_REFERENCES => size / 12 * (STRING_BYTES + max_sheet_name_length),
                XLSB_EXTERNAL_SHEETS => size / 4 * STRING_BYTES,
                // Cached cells of linked workbooks are not loaded.
                _ if index > 2 => 0,
                _ => STRING_BYTES + size,
            };
            budget.reserve_bytes(byte_count, content)
        })?;
    }
    Ok(())
}

/// Reserves memory for an xls `Workbook` stream. Each cell gets its own copy of its shared string or shared formula.
/// The cells within the bounds of each sheet are limited by calamine itself.
pub fn reserve_xls_stream(stream: &[u8], budget: &mut MemoryBudget) -> Result<()> {
    const CELL_WITH_POSITION: u64 = CELL_BYTES / 2 + 8;
    budget.reserve_bytes(2 * stream.len() as u64, "records")?;
    let mut records = iter_xls_records(stream).skip_while(|&(record_type, _)| record_type != XLS_SHARED_STRINGS);
    let first_chunk = records.next().and_then(|(_, data)| data.get(8..));
    let continuations = records.take_while(|&(record_type, _)| record_type == XLS_CONTINUE).map(|(_, data)| data);
    let mut string_sizes = Vec::new();
    read_string_sizes(first_chunk.into_iter().chain(continuations), &mut string_sizes);
    budget.reserve_bytes(STRING_BYTES * string_sizes.len() as u64, "shared strings")?;
    let sheet_offsets = iter_xls_records(stream)
        .filter(|&(record_type, _)| record_type == XLS_SHEET)
        .filter_map(|(_, data)| read_u32(data, 0));
    for offset in sheet_offsets {
        budget.reserve_bytes(4 * ENTRY_BYTES, "sheets")?;
        let mut shared_formula_size = 0;
        for (record_type, data) in iter_xls_records(stream.get(offset as usize..).unwrap_or_default()) {
            let size = data.len() as u64;
            let byte_count = match record_type {
                XLS_SHARED_STRING_CELL => {
                    let string_size = read_u32(data, 6).and_then(|index| string_sizes.get(index as usize));
                    2 * string_size.map_or(0, |&size| u64::from(size))
                }
                XLS_COMPACT_NUMBER_CELLS => size / 6 * CELL_WITH_POSITION,
                XLS_SHARED_FORMULA | XLS_ARRAY_FORMULA => {
                    shared_formula_size = size;
                    size
                }
                // The token PtgExp refers to a shared formula. Formula text is longer than its tokens.
                XLS_FORMULA_CELL if data.get(22) == Some(&1) => 3 * shared_formula_size,
                _ => 2 * size,
            };
            budget.reserve_bytes(CELL_WITH_POSITION + byte_count, "cells")?;
        }
    }
    Ok(())
}

/// Appends the stored size of each string in a shared string table ([MS-XLS] 2.5.293). `chunks` are its records.
fn read_string_sizes<'a>(mut chunks: impl Iterator<Item = &'a [u8]>, sizes: &mut Vec<u32>) -> Option<()> {
    let mut data: &[u8] = &[];
    loop {
        while data.is_empty() {
            data = chunks.next()?;
        }
        let (mut character_count, mut flags) = (usize::from(read_u16(data, 0)?), *data.get(2)?);
        let (mut header_size, mut trailer_size) = (3, 0);
        if flags & 8 != 0 {
            trailer_size += 4 * usize::from(read_u16(data, header_size)?);
            header_size += 2;
        }
        if flags & 4 != 0 {
            trailer_size += read_u32(data, header_size)? as usize;
            header_size += 4;
        }
        sizes.push((character_count as u32) << (flags & 1));
        data = &data[header_size..];
        loop {
            let available_count = character_count.min(data.len() >> (flags & 1));
            (data, character_count) = (&data[available_count << (flags & 1)..], character_count - available_count);
            if character_count == 0 {
                break;
            }
            // A record that continues the characters repeats the flags.
            (flags, data) = chunks.next()?.split_first().map(|(&flags, remaining_data)| (flags, remaining_data))?;
        }
        while trailer_size > data.len() {
            (trailer_size, data) = (trailer_size - data.len(), chunks.next()?);
        }
        data = &data[trailer_size..];
    }
}
