//! Minimal xls and xlsb encoders, following [MS-XLS] and [MS-XLSB]. Each workbook has one sheet, `Rows`.

use std::io::{Cursor, Write};

use super::{APRIL_30_SERIAL, Cell, Table, ZipParts, create_zip, encode_utf16};

/// The number formats of styles 0, 1 and 2: general, `00000` and a date.
const NUMBER_FORMATS: [u16; 3] = [0, 164, 14];

enum StoredValue<'a> {
    Text(&'a str),
    Number(f64),
    Boolean(bool),
}

/// Returns the column index, style index and value of each non-empty cell in `row`.
fn list_stored_cells(row: &[Cell]) -> impl Iterator<Item = (u16, u16, StoredValue<'_>)> {
    (0..).zip(row).filter_map(|(column, cell)| match cell {
        Cell::Text(text) if text.is_empty() => None,
        Cell::Text(text) => Some((column, 0, StoredValue::Text(text))),
        Cell::Number(number) => Some((column, 0, StoredValue::Number(*number))),
        Cell::PaddedNumber(code) => Some((column, 1, StoredValue::Number(f64::from(*code)))),
        Cell::Date(day) => Some((column, 2, StoredValue::Number(APRIL_30_SERIAL + f64::from(*day)))),
        Cell::Boolean(boolean) => Some((column, 0, StoredValue::Boolean(*boolean))),
    })
}

fn encode_words(words: &[u16]) -> Vec<u8> {
    words.iter().flat_map(|word| word.to_le_bytes()).collect()
}

fn encode_xls_record(kind: u16, fields: &[&[u8]]) -> Vec<u8> {
    let data = fields.concat();
    [encode_words(&[kind, data.len() as u16]), data].concat()
}

fn encode_xls_string(text: &str) -> Vec<u8> {
    [encode_words(&[text.encode_utf16().count() as u16]), vec![1], encode_utf16(text, u16::to_le_bytes)].concat()
}

pub fn encode_xls_stream(table: &Table) -> Vec<u8> {
    create_xls_stream(table, &[], &[])
}

/// Appends `global_records` to the workbook globals, and `sheet_records` to the sheet's substream.
fn create_xls_stream(table: &Table, global_records: &[u8], sheet_records: &[u8]) -> Vec<u8> {
    let (encode_bof_record, eof_record) =
        (|kind| encode_xls_record(0x809, &[&encode_words(&[0x600, kind]), &[0; 12]]), encode_xls_record(0x0a, &[]));
    let mut stream = encode_bof_record(5);
    stream.extend(encode_xls_record(0x42, &[&encode_words(&[1200])]));
    stream.extend(encode_xls_record(0x41e, &[&encode_words(&[164]), &encode_xls_string("00000")]));
    stream.extend(
        NUMBER_FORMATS.iter().flat_map(|&format| encode_xls_record(0xe0, &[&encode_words(&[0, format]), &[0; 16]])),
    );
    stream.extend(global_records);
    let encode_sheet_record =
        |sheet_offset: usize| encode_xls_record(0x85, &[&(sheet_offset as u32).to_le_bytes(), b"\0\0\x04\0Rows"]);
    stream.extend(
        [
            encode_sheet_record(stream.len() + encode_sheet_record(0).len() + eof_record.len()),
            eof_record.clone(),
            encode_bof_record(0x10),
        ]
        .concat(),
    );
    for (row, cells) in table.iter().enumerate() {
        for (column, style, value) in list_stored_cells(cells) {
            let (kind, value) = match value {
                StoredValue::Text(text) => (0x204, encode_xls_string(text)),
                StoredValue::Number(number) => (0x203, number.to_le_bytes().into()),
                StoredValue::Boolean(boolean) => (0x205, vec![boolean.into(), 0]),
            };
            stream.extend(encode_xls_record(kind, &[&encode_words(&[row as u16, column, style]), &value]));
        }
    }
    [&stream, sheet_records, &eof_record].concat()
}

/// Each range is its first row, last row, first column and last column.
pub fn create_merged_xls(table: &Table, ranges: &[[u16; 4]]) -> Vec<u8> {
    let record =
        encode_xls_record(0xe5, &[&encode_words(&[ranges.len() as u16]), &encode_words(ranges.as_flattened())]);
    create_compound_file(&create_xls_stream(table, &[], &record))
}

/// Builds the column `user`, whose cells all refer to the second shared string. Both strings span two records.
pub fn create_shared_string_xls(string_length: u16, row_count: u16) -> Vec<u8> {
    let half_string = vec![b'x'; usize::from(string_length / 2)];
    let strings = [
        encode_xls_record(0xfc, &[&encode_words(&[2, 0, 2, 0, 2]), b"\0a"]),
        encode_xls_record(0x3c, &[b"\x01b\0", &encode_words(&[string_length]), &[0], &half_string]),
        encode_xls_record(0x3c, &[&[0], &half_string]),
    ];
    let cells: Vec<u8> =
        (1..=row_count).flat_map(|row| encode_xls_record(0xfd, &[&encode_words(&[row, 0, 0, 1, 0])])).collect();
    create_compound_file(&create_xls_stream(&super::build_text_table(&[&["user"]]), &strings.concat(), &cells))
}

pub fn create_compound_file(stream: &[u8]) -> Vec<u8> {
    let mut file = cfb::CompoundFile::create_with_version(cfb::Version::V3, Cursor::new(Vec::new())).unwrap();
    file.create_stream("Workbook").unwrap().write_all(stream).unwrap();
    file.into_inner().into_inner()
}

pub fn encode_xls(table: &Table) -> Vec<u8> {
    create_compound_file(&encode_xls_stream(table))
}

fn encode_xlsb_record(kind: usize, fields: &[&[u8]]) -> Vec<u8> {
    let (data, mut record) = (fields.concat(), Vec::new());
    for mut number in [kind, data.len()] {
        while number >= 0x80 {
            record.push(number as u8 | 0x80);
            number >>= 7;
        }
        record.push(number as u8);
    }
    [record, data].concat()
}

fn encode_xlsb_string(text: &str) -> Vec<u8> {
    [encode_words(&[text.encode_utf16().count() as u16, 0]), encode_utf16(text, u16::to_le_bytes)].concat()
}

pub fn build_xlsb_parts(table: &Table) -> ZipParts {
    let encode_empty_record = |kind| encode_xlsb_record(kind, &[]);
    let sheet_record = encode_xlsb_record(
        156,
        &[&encode_words(&[0, 0, 1, 0]), &encode_xlsb_string("rId1"), &encode_xlsb_string("Rows")],
    );
    let workbook_records = [
        encode_empty_record(131),
        encode_empty_record(143),
        sheet_record,
        encode_empty_record(144),
        encode_xlsb_record(157, &[&[0; 26]]),
        encode_empty_record(132),
    ];
    let styles = [
        encode_empty_record(278),
        encode_xlsb_record(615, &[&encode_words(&[1, 0])]),
        encode_xlsb_record(44, &[&encode_words(&[164]), &encode_xlsb_string("00000")]),
        encode_empty_record(616),
        encode_xlsb_record(617, &[&encode_words(&[3, 0])]),
        NUMBER_FORMATS.map(|format| encode_xlsb_record(47, &[&encode_words(&[0, format]), &[0; 12]])).concat(),
        encode_empty_record(618),
        encode_empty_record(279),
    ];
    let bounds = encode_words(&[0, 0, table.len() as u16 - 1, 0, 0, 0, table[0].len() as u16 - 1, 0]);
    let mut sheet = [encode_empty_record(129), encode_xlsb_record(148, &[&bounds]), encode_empty_record(145)].concat();
    for (row, cells) in (0_u32..).zip(table) {
        sheet.extend(encode_xlsb_record(0, &[&row.to_le_bytes(), &[0; 13]]));
        for (column, style, value) in list_stored_cells(cells) {
            let (kind, value) = match value {
                StoredValue::Text(text) => (6, encode_xlsb_string(text)),
                StoredValue::Number(number) => (5, number.to_le_bytes().into()),
                StoredValue::Boolean(boolean) => (4, vec![boolean.into()]),
            };
            sheet.extend(encode_xlsb_record(kind, &[&encode_words(&[column, 0, style, 0]), &value]));
        }
    }
    let build_relationships = |kind: &str, target: &str| {
        let kind = format!("http://schemas.openxmlformats.org/officeDocument/2006/relationships/{kind}");
        format!("<Relationships><Relationship Id='rId1' Type='{kind}' Target='{target}'/></Relationships>").into()
    };
    vec![
        ("_rels/.rels", build_relationships("officeDocument", "xl/workbook.bin")),
        ("xl/_rels/workbook.bin.rels", build_relationships("worksheet", "worksheets/sheet1.bin")),
        ("xl/workbook.bin", workbook_records.concat()),
        ("xl/styles.bin", styles.concat()),
        ("xl/worksheets/sheet1.bin", [sheet, encode_empty_record(146), encode_empty_record(130)].concat()),
    ]
}

pub fn create_merged_xlsb(table: &Table, ranges: &[[u16; 4]]) -> Vec<u8> {
    let mut parts = build_xlsb_parts(table);
    let sheet = &mut parts.last_mut().unwrap().1;
    let create_record =
        |range: &[u16; 4]| encode_xlsb_record(176, &[&encode_words(range.map(|index| [index, 0]).as_flattened())]);
    let end_index = sheet.len() - encode_xlsb_record(130, &[]).len();
    sheet.splice(end_index..end_index, ranges.iter().flat_map(create_record));
    create_zip(&parts)
}

pub fn encode_xlsb(table: &Table) -> Vec<u8> {
    create_zip(&build_xlsb_parts(table))
}
