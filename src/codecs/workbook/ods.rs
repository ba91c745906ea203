//! Scans an ods file before calamine loads it. calamine can expand a few repeated cells to gigabytes, and it discards
//! number formats.

use calamine::Dimensions;
use quick_xml::events::{BytesStart, Event};

use super::integers::{MIN_INEXACT_INTEGER, extract_digits};
use super::memory::{CELL_BYTES, STRING_BYTES};
use super::memory_budget::MemoryBudget;
use super::number_format::NumberFormat;
use super::package::{Package, get_attribute};
use super::sheet::SheetMetadata;
use crate::codecs::limits;
use crate::diagnostics::Result;

/// Returns the metadata of each sheet. Fails if the sheets exceed `budget`.
pub fn scan_metadata(package: &mut Package, budget: &mut MemoryBudget) -> Result<Vec<SheetMetadata>> {
    // Every cell is loaded, and a regular table compresses far better than the strings of an xlsx file.
    budget.raise_limit(2 * package.get_part_size("content.xml"));
    budget.reserve_bytes(package.get_part_size("meta.xml"), "properties")?;
    let mut scanner = MetadataScanner::default();
    package.visit_xml_events("content.xml", |event| {
        match event {
            Event::Start(element) => return scanner.start_element(&element, budget),
            Event::Text(text) if scanner.cell.is_in_text => scanner.cell.add_text(&text),
            Event::End(element) => return scanner.end_element(element.name().as_ref(), budget),
            _ => {}
        }
        Ok(())
    })?;
    Ok(scanner.sheets)
}

#[derive(Default)]
struct MetadataScanner {
    sheets: Vec<SheetMetadata>,
    row: u64,
    row_repeat_count: u64,
    column: u64,
    /// The number of the row's cells that calamine stores while parsing: all except trailing empty cells.
    stored_cell_count: u64,
    /// The bounds of the sheet's filled cells.
    height: u64,
    width: u64,
    cell: Cell,
}

#[derive(Default)]
struct Cell {
    repeat_count: u64,
    is_filled: bool,
    number: Option<f64>,
    digits: Option<Box<str>>,
    /// The row count and column count of the merged range that starts at this cell.
    span: (u64, u64),
    is_date: bool,
    is_uncalculated: bool,
    is_in_text: bool,
    /// A prefix of the displayed text.
    display_text: String,
    /// The total size of the cell's text, formula and string value.
    byte_count: u64,
}

impl Cell {
    fn add_text(&mut self, text: &str) {
        self.byte_count = self.byte_count.saturating_add(text.len() as u64);
        if self.display_text.len() < 100 {
            self.display_text.extend(text.chars().take(100));
        }
    }

    /// Infers the format from `display_text`, which is simpler than resolving three layers of styles.
    fn infer_number_format(&self) -> NumberFormat {
        let digits = self.display_text.trim_start_matches(|symbol: char| !symbol.is_ascii_digit());
        match self.number {
            _ if self.is_uncalculated => NumberFormat::Uncalculated,
            Some(number) if number.abs() < 1.0 => {
                create_padded_format(digits.bytes().take_while(|&byte| byte == b'0').count(), 0)
            }
            Some(number) => {
                let zero_count = digits.bytes().filter(u8::is_ascii_digit).take_while(|&byte| byte == b'0').count();
                let integer_part = (number.abs() as u64).to_string();
                let significant_digits: String = digits.chars().filter(char::is_ascii_digit).skip(zero_count).collect();
                // A number displayed in thousands, such as 0.5k, is not padded.
                let is_scaled = digits.starts_with("0.") || digits.starts_with("0,");
                if zero_count > 0 && !is_scaled && significant_digits.len() >= integer_part.len() {
                    create_padded_format(zero_count, integer_part.len())
                } else {
                    NumberFormat::General
                }
            }
            None if self.is_date && self.display_text.contains(':') => NumberFormat::Timestamp,
            None => NumberFormat::General,
        }
    }
}

fn create_padded_format(zero_count: usize, digit_count: usize) -> NumberFormat {
    if zero_count + digit_count > 1 {
        NumberFormat::Padded((zero_count + digit_count).min(64) as u8)
    } else {
        NumberFormat::General
    }
}

fn parse_count_attribute(element: &BytesStart, name: &str) -> u64 {
    get_attribute(element, name).and_then(|count| count.parse().ok()).unwrap_or(1)
}

impl MetadataScanner {
    fn start_element(&mut self, element: &BytesStart, budget: &mut MemoryBudget) -> Result<()> {
        match element.name().as_ref() {
            "table:table" => {
                budget.reserve_bytes(512, "sheets")?;
                (self.row, self.height, self.width) = (0, 0, 0);
                if get_attribute(element, "table:name").is_some() {
                    self.sheets.push(SheetMetadata::default());
                }
            }
            "table:table-row" => {
                self.row_repeat_count = parse_count_attribute(element, "table:number-rows-repeated");
                self.column = 0;
                self.stored_cell_count = 0;
            }
            "table:table-cell" | "table:covered-table-cell" => {
                let value_type = get_attribute(element, "office:value-type");
                let formula = get_attribute(element, "table:formula");
                let value = get_attribute(element, "office:value").unwrap_or_default();
                let number: Option<f64> = value.parse().ok();
                self.cell = Cell {
                    repeat_count: parse_count_attribute(element, "table:number-columns-repeated"),
                    is_filled: value_type.is_some() || formula.is_some() || number.is_some(),
                    number: number.filter(|_| value_type.as_deref() != Some("percentage")),
                    digits: number
                        .filter(|number| number.abs() >= MIN_INEXACT_INTEGER)
                        .and_then(|_| extract_digits(&value)),
                    span: (
                        parse_count_attribute(element, "table:number-rows-spanned"),
                        parse_count_attribute(element, "table:number-columns-spanned"),
                    ),
                    is_date: value_type.as_deref() == Some("date"),
                    is_uncalculated: value_type.is_none() && formula.is_some(),
                    byte_count: [formula, get_attribute(element, "office:string-value")]
                        .iter()
                        .flatten()
                        .map(|text| text.len() as u64)
                        .sum(),
                    ..Cell::default()
                };
            }
            "text:p" => (self.cell.is_in_text, self.cell.is_uncalculated) = (true, false),
            "text:s" => {
                self.cell.byte_count = self.cell.byte_count.saturating_add(parse_count_attribute(element, "text:c"))
            }
            _ => {}
        }
        Ok(())
    }

    fn end_element(&mut self, name: &str, budget: &mut MemoryBudget) -> Result<()> {
        match name {
            "text:p" => self.cell.is_in_text = false,
            "office:annotation" => self.cell.display_text.clear(),
            "table:table-row" => self.row = self.row.saturating_add(self.row_repeat_count),
            "table:table-cell" | "table:covered-table-cell" => return self.end_cell(budget),
            _ => {}
        }
        Ok(())
    }

    fn end_cell(&mut self, budget: &mut MemoryBudget) -> Result<()> {
        let columns = self.column..self.column.saturating_add(self.cell.repeat_count);
        self.column = columns.end;
        let stored_count =
            (if self.cell.is_filled { columns.end } else { columns.start }).min(limits::MAX_COLUMNS as u64);
        let added_count = stored_count - std::mem::replace(&mut self.stored_cell_count, stored_count);
        budget.reserve_bytes(added_count * (CELL_BYTES / 2 + STRING_BYTES), "cells")?;
        let Some(sheet) = self.sheets.last_mut().filter(|_| self.cell.is_filled) else { return Ok(()) };

        let (end, area) = (self.row.saturating_add(self.row_repeat_count), self.height.saturating_mul(self.width));
        (self.height, self.width) = (end.max(self.height), self.width.max(columns.end));
        let added_area = self.height.saturating_mul(self.width) - area;
        budget.reserve_bytes(added_area.saturating_mul(CELL_BYTES), "cells")?;
        let copy_count = self.cell.repeat_count.saturating_mul(self.row_repeat_count);
        let is_merged = self.cell.span != (1, 1);
        let metadata_bytes = 32 * u64::from(is_merged) + 96 * u64::from(self.cell.digits.is_some());
        let copy_bytes = self.cell.byte_count.saturating_mul(2).saturating_add(metadata_bytes);
        budget.reserve_bytes(copy_bytes.saturating_mul(copy_count), "cells")?;

        // A cell that is repeated zero times has no position.
        let columns = if copy_count == 0 {
            0..0
        } else {
            columns.start as u32..columns.end.min(limits::MAX_COLUMNS as u64) as u32
        };
        let number_format = self.cell.infer_number_format();
        let get_last_index = |first_index: u32, count: u64| {
            first_index.saturating_add(u32::try_from(count).unwrap_or(u32::MAX).max(1) - 1)
        };
        for column in columns {
            sheet.number_formats.set_format(self.row as u32, column, number_format);
            if number_format == NumberFormat::Uncalculated {
                sheet.number_formats.set_format(end as u32, column, NumberFormat::General);
            }
            for row in (self.row as u32..end as u32).take_while(|_| metadata_bytes > 0) {
                sheet.digits.extend(self.cell.digits.clone().map(|digits| ((row, column), digits)));
                let end = (get_last_index(row, self.cell.span.0), get_last_index(column, self.cell.span.1));
                sheet.merged_ranges.extend(is_merged.then_some(Dimensions { start: (row, column), end }));
            }
        }
        Ok(())
    }
}
