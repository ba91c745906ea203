//! Reads the number formats of xls and xlsb cells, which calamine does not expose. Without them, 00501 would be sent
//! as 501. The record types and layouts are those of [MS-XLS] and [MS-XLSB].

use std::io::{self, Read};

use calamine::Dimensions;
use rustc_hash::FxHashMap;

use super::errors::{convert_error, create_corruption_error};
use super::memory_budget::MemoryBudget;
use super::number_format::{NumberFormat, NumberFormatMap};
use super::package::{Package, WorkbookPart};
use super::record_type::*;
use super::sheet::SheetMetadata;
use crate::codecs::limits;
use crate::diagnostics::Result;

/// Reads a little-endian value at `offset`. Returns `None` if `data` is too short.
pub fn read_u16(data: &[u8], offset: usize) -> Option<u16> {
    Some(u16::from_le_bytes(*data.get(offset..)?.first_chunk()?))
}

/// Reads a little-endian value at `offset`. Returns `None` if `data` is too short.
pub fn read_u32(data: &[u8], offset: usize) -> Option<u32> {
    Some(u32::from_le_bytes(*data.get(offset..)?.first_chunk()?))
}

fn decode_utf16(data: &[u8], unit_count: usize) -> String {
    let units = data.as_chunks().0.iter().take(unit_count).map(|&pair| u16::from_le_bytes(pair));
    String::from_utf16_lossy(&units.collect::<Vec<_>>())
}

/// The custom number formats of a workbook, and the number format of each cell style.
#[derive(Default)]
struct Styles {
    formats_by_id: FxHashMap<u16, NumberFormat>,
    formats_by_style: Vec<NumberFormat>,
}

impl Styles {
    fn add_style(&mut self, format_id: u16) {
        self.formats_by_style
            .push(self.formats_by_id.get(&format_id).copied().unwrap_or(NumberFormat::from_builtin_id(format_id)));
    }

    fn get_number_format(&self, style: impl Into<u32>) -> NumberFormat {
        self.formats_by_style.get(style.into() as usize).copied().unwrap_or_default()
    }
}

/// Yields the type and data of each record in the substream at the start of `stream`, excluding embedded charts.
pub fn iter_xls_records(mut stream: &[u8]) -> impl Iterator<Item = (u16, &[u8])> {
    let mut depth = 0;
    std::iter::from_fn(move || {
        loop {
            let (record_type, size) = (read_u16(stream, 0)?, read_u16(stream, 2)?);
            let data;
            (data, stream) = stream[4..].split_at_checked(size.into())?;
            depth += i32::from(record_type == XLS_BEGIN) - i32::from(record_type == XLS_END);
            if depth <= 1 {
                return (depth == 1).then_some((record_type, data));
            }
        }
    })
}

/// Returns the number formats of each sheet in the `Workbook` stream.
pub fn read_xls_number_formats(stream: &[u8]) -> Vec<NumberFormatMap> {
    let (mut styles, mut sheet_offsets) = (Styles::default(), Vec::new());
    let is_biff8 = read_u16(stream, 4) == Some(0x600);
    let mut read_global_record = |record_type, data: &[u8]| {
        match record_type {
            XLS_NUMBER_FORMAT => {
                let code = match is_biff8 && data.get(4)? & 1 == 1 {
                    true => decode_utf16(&data[5..], read_u16(data, 2)?.into()),
                    false => data.get(if is_biff8 { 5 } else { 3 }..)?.iter().map(|&byte| char::from(byte)).collect(),
                };
                styles.formats_by_id.insert(read_u16(data, 0)?, NumberFormat::from_code(&code));
            }
            XLS_CELL_STYLE => styles.add_style(read_u16(data, 2)?),
            XLS_SHEET => sheet_offsets.push(read_u32(data, 0)? as usize),
            _ => {}
        }
        Some(())
    };
    iter_xls_records(stream).for_each(|(record_type, data)| _ = read_global_record(record_type, data));
    let read_sheet_formats = |start: usize| {
        let mut number_formats = NumberFormatMap::default();
        for (record_type, data) in iter_xls_records(stream.get(start..).unwrap_or_default()) {
            let cell_count = match record_type {
                XLS_NUMBER_CELL | XLS_COMPACT_NUMBER_CELL | XLS_FORMULA_CELL => 1,
                XLS_COMPACT_NUMBER_CELLS => data.len().saturating_sub(6) / 6,
                _ => 0,
            };
            for index in 0..cell_count {
                if let (Some(row), Some(first_column), Some(style)) =
                    (read_u16(data, 0), read_u16(data, 2), read_u16(data, 4 + 6 * index))
                {
                    number_formats.set_format(
                        row.into(),
                        u32::from(first_column) + index as u32,
                        styles.get_number_format(style),
                    );
                }
            }
        }
        number_formats
    };
    sheet_offsets.into_iter().map(read_sheet_formats).collect()
}

/// Calls `callback` with the type and the data of each record of the xlsb part `name`.
pub fn visit_xlsb_records(
    package: &mut Package,
    name: &str,
    mut callback: impl FnMut(u32, &[u8]) -> Result<()>,
) -> Result<()> {
    let (mut part, mut data) = (package.open_part(name)?, Vec::new());
    loop {
        let (record_type, size) = match (read_varint(&mut part), read_varint(&mut part)) {
            (Ok(record_type), Ok(size)) => (record_type, size),
            (Err(error), _) | (_, Err(error)) if error.kind() == io::ErrorKind::UnexpectedEof => return Ok(()),
            (Err(error), _) | (_, Err(error)) => return Err(convert_error(error)),
        };
        // calamine would allocate the declared size before reading the record.
        if size as usize > limits::MAX_RECORD_BYTES {
            return Err(create_corruption_error(format_args!(
                "a record in {name} exceeds the limit of {} MiB",
                limits::MAX_RECORD_MIB
            )));
        }
        data.clear();
        part.by_ref().take(size.into()).read_to_end(&mut data).map_err(convert_error)?;
        callback(record_type, &data)?;
    }
}

fn read_varint(reader: &mut impl Read) -> io::Result<u32> {
    let (mut value, mut byte) = (0, [0]);
    for shift in [0, 7, 14, 21] {
        reader.read_exact(&mut byte)?;
        value |= u32::from(byte[0] & 0x7f) << shift;
        if byte[0] < 0x80 {
            break;
        }
    }
    Ok(value)
}

/// Returns the length-prefixed UTF-16 string at `offset`, and the offset after it.
fn read_wide_string(data: &[u8], offset: usize) -> Option<(String, usize)> {
    let unit_count = read_u32(data, offset)? as usize;
    Some((decode_utf16(data.get(offset + 4..)?, unit_count), unit_count.saturating_mul(2).saturating_add(offset + 4)))
}

/// Returns the metadata of each sheet. `sheet_names` yields `None` for a sheet without cells.
pub fn read_xlsb_metadata<'a>(
    package: &mut Package,
    sheet_names: impl Iterator<Item = Option<&'a str>>,
    budget: &mut MemoryBudget,
) -> Result<Vec<SheetMetadata>> {
    let (mut styles, mut is_cell_style, mut relationship_ids) = (Styles::default(), false, FxHashMap::default());
    let mut read_global_record = |record_type, data: &[u8]| {
        match record_type {
            XLSB_NUMBER_FORMAT => {
                _ = styles
                    .formats_by_id
                    .insert(read_u16(data, 0)?, NumberFormat::from_code(&read_wide_string(data, 2)?.0))
            }
            XLSB_STYLE if is_cell_style => styles.add_style(read_u16(data, 2)?),
            XLSB_BEGIN_CELL_STYLES | XLSB_END_CELL_STYLES => is_cell_style = record_type == XLSB_BEGIN_CELL_STYLES,
            XLSB_SHEET => {
                let (id, name_offset) = read_wide_string(data, 8)?;
                relationship_ids.insert(read_wide_string(data, name_offset)?.0, id);
            }
            _ => {}
        }
        Some(())
    };
    let workbook = WorkbookPart { path: "xl/workbook.bin".into() };
    for part in ["xl/styles.bin", &workbook.path] {
        visit_xlsb_records(package, part, |record_type, data| {
            read_global_record(record_type, data);
            Ok(())
        })?;
    }
    let read_sheet = |name: Option<&str>| match name.and_then(|name| relationship_ids.get(name)) {
        Some(id) => {
            let part = package.resolve_relationship(&workbook, id)?;
            read_xlsb_sheet(package, &part, &styles, budget)
        }
        None => Ok(SheetMetadata::default()),
    };
    sheet_names.map(read_sheet).collect()
}

fn read_xlsb_sheet(
    package: &mut Package,
    part: &str,
    styles: &Styles,
    budget: &mut MemoryBudget,
) -> Result<SheetMetadata> {
    let (mut metadata, mut row, mut next_column) = (SheetMetadata::default(), 0, 0);
    let mut read_record = |record_type, data: &[u8]| {
        let get_field = |index: usize| read_u32(data, 4 * index);
        // A short cell record omits its column index.
        let (column, style) = match record_type {
            XLSB_ROW => {
                (row, next_column) = (get_field(0)?, 0);
                return None;
            }
            XLSB_FIRST_CELL..=XLSB_LAST_CELL => (get_field(0)?, get_field(1)?),
            XLSB_FIRST_SHORT_CELL..=XLSB_LAST_SHORT_CELL => (next_column, get_field(0)?),
            XLSB_MERGED_RANGE => {
                let (start, end) = ((get_field(0)?, get_field(2)?), (get_field(1)?, get_field(3)?));
                metadata.merged_ranges.push(Dimensions { start, end });
                return None;
            }
            _ => return None,
        };
        next_column = column.saturating_add(1);
        metadata.number_formats.set_format(row, column, styles.get_number_format(style & 0xff_ffff));
        Some(())
    };
    visit_xlsb_records(package, part, |record_type, data| {
        read_record(record_type, data);
        if record_type == XLSB_MERGED_RANGE { budget.reserve_bytes(32, "merged cells") } else { Ok(()) }
    })?;
    Ok(metadata)
}
