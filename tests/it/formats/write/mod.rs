//! Encodes a table in each file format, with a library where one exists.

mod binary;

use std::io::{Cursor, Read, Write};

pub use binary::{
    build_xlsb_parts, create_compound_file, create_merged_xls, create_merged_xlsb, create_shared_string_xls,
    encode_xls, encode_xls_stream, encode_xlsb,
};
use flate2::Compression;
use flate2::write::GzEncoder;
use zip::write::SimpleFileOptions;

#[derive(Clone, Debug)]
pub enum Cell {
    Text(String),
    Number(f64),
    /// A number in the format `00000`.
    PaddedNumber(u32),
    /// A date in May 2026, as the day of the month.
    Date(u8),
    Boolean(bool),
}

/// The header row, followed by the data rows.
pub type Table = [Vec<Cell>];

/// The serial number of 30 April 2026.
const APRIL_30_SERIAL: f64 = 46_142.0;

impl Cell {
    /// Returns the text that rowcast is expected to send for this cell.
    pub fn to_text(&self) -> String {
        match self {
            Self::Text(text) => text.clone(),
            Self::Number(number) => number.to_string(),
            Self::PaddedNumber(code) => format!("{code:05}"),
            Self::Date(day) => format!("2026-05-{day:02}"),
            Self::Boolean(boolean) => boolean.to_string(),
        }
    }
}

pub fn build_text_table(rows: &[&[&str]]) -> Vec<Vec<Cell>> {
    rows.iter().map(|row| row.iter().map(|&text| Cell::Text(text.into())).collect()).collect()
}

pub fn compress_gzip(content: impl AsRef<[u8]>) -> Vec<u8> {
    let mut encoder = GzEncoder::new(Vec::new(), Compression::default());
    encoder.write_all(content.as_ref()).unwrap();
    encoder.finish().unwrap()
}

pub fn encode_utf16(text: &str, encode_unit: fn(u16) -> [u8; 2]) -> Vec<u8> {
    text.encode_utf16().flat_map(encode_unit).collect()
}

/// The name and content of each member of a zip archive.
pub type ZipParts = Vec<(&'static str, Vec<u8>)>;

pub fn create_zip(parts: &ZipParts) -> Vec<u8> {
    let mut zip = zip::ZipWriter::new(Cursor::new(Vec::new()));
    for (name, content) in parts {
        zip.start_file(*name, SimpleFileOptions::default()).unwrap();
        zip.write_all(content).unwrap();
    }
    zip.finish().unwrap().into_inner()
}

pub fn encode_csv(table: &Table, dialect: &csv::WriterBuilder) -> String {
    let mut writer = dialect.from_writer(Vec::new());
    table.iter().for_each(|row| writer.write_record(row.iter().map(Cell::to_text)).unwrap());
    String::from_utf8(writer.into_inner().unwrap()).unwrap()
}

/// Encodes one JSON object for each row, with `whitespace` between the tokens of its fields.
pub fn encode_json_objects(table: &Table, whitespace: &str) -> Vec<String> {
    let quote_cell = |cell: &Cell| serde_json::to_string(&cell.to_text()).unwrap();
    let encode_field = |(name, cell): (&Cell, &Cell)| {
        let value = if matches!(cell, Cell::Number(_) | Cell::Boolean(_)) { cell.to_text() } else { quote_cell(cell) };
        format!("{whitespace}{}{whitespace}:{whitespace}{value}{whitespace}", quote_cell(name))
    };
    let encode_object =
        |row| format!("{{{}}}", table[0].iter().zip(row).map(encode_field).collect::<Vec<_>>().join(","));
    table[1..].iter().map(encode_object).collect()
}

/// Returns a copy of `xlsx` with `edit` applied to the XML of its first sheet.
pub fn edit_first_sheet(xlsx: &[u8], edit: impl FnOnce(&mut Vec<u8>)) -> Vec<u8> {
    edit_part(xlsx, "xl/worksheets/sheet1.xml", edit)
}

pub fn edit_part(xlsx: &[u8], part_name: &str, edit: impl FnOnce(&mut Vec<u8>)) -> Vec<u8> {
    let mut archive = zip::ZipArchive::new(Cursor::new(xlsx)).unwrap();
    let read_part = |name| {
        let mut content = Vec::new();
        archive.by_name(name).unwrap().read_to_end(&mut content).unwrap();
        (name, content)
    };
    let names = [
        "xl/worksheets/sheet1.xml",
        "_rels/.rels",
        "xl/_rels/workbook.xml.rels",
        "xl/workbook.xml",
        "xl/styles.xml",
        "xl/sharedStrings.xml",
    ];
    let mut parts = names.map(read_part).to_vec();
    edit(&mut parts.iter_mut().find(|(name, _)| *name == part_name).unwrap().1);
    create_zip(&parts)
}

pub fn encode_xlsx(sheets: &[(&str, &Table)]) -> Vec<u8> {
    let mut workbook = rust_xlsxwriter::Workbook::new();
    let [code, date_format] = ["00000", "dd/mm/yyyy"].map(|code| rust_xlsxwriter::Format::new().set_num_format(code));
    for (name, table) in sheets {
        let sheet = workbook.add_worksheet().set_name(*name).unwrap();
        for (row, cells) in (0..).zip(*table) {
            for (column, cell) in (0..).zip(cells) {
                match cell {
                    Cell::Text(text) => sheet.write(row, column, text),
                    Cell::Number(number) => sheet.write(row, column, *number),
                    Cell::PaddedNumber(number) => sheet.write_with_format(row, column, *number, &code),
                    Cell::Date(day) => {
                        sheet.write_with_format(row, column, APRIL_30_SERIAL + f64::from(*day), &date_format)
                    }
                    Cell::Boolean(boolean) => sheet.write(row, column, *boolean),
                }
                .unwrap();
            }
        }
    }
    workbook.save_to_buffer().unwrap()
}

pub fn encode_ods_rows(table: &Table) -> String {
    let encode_cell = |cell: &Cell| {
        let text = quick_xml::escape::escape(cell.to_text()).replace('\n', "</text:p><text:p>");
        let (kind, value) = match cell {
            Cell::Text(text) if text.is_empty() => return "<table:table-cell/>".to_owned(),
            Cell::Text(_) => ("string", String::new()),
            Cell::Number(number) => ("float", format!("office:value='{number}'")),
            Cell::PaddedNumber(code) => ("float", format!("office:value='{code}'")),
            Cell::Date(_) => ("date", format!("office:date-value='{text}'")),
            Cell::Boolean(_) => ("boolean", format!("office:boolean-value='{text}'")),
        };
        format!("<table:table-cell office:value-type='{kind}' {value}><text:p>{text}</text:p></table:table-cell>")
    };
    let encode_row = |row: &Vec<Cell>| {
        format!("<table:table-row>{}</table:table-row>", row.iter().map(encode_cell).collect::<String>())
    };
    table.iter().map(encode_row).collect()
}

pub fn build_ods_parts(rows: &str) -> ZipParts {
    let content = format!(
        "<office:document-content><office:body><office:spreadsheet><table:table table:name='Rows'>{rows}\
         </table:table></office:spreadsheet></office:body></office:document-content>"
    );
    vec![
        ("mimetype", b"application/vnd.oasis.opendocument.spreadsheet".into()),
        ("META-INF/manifest.xml", b"<manifest:manifest/>".into()),
        ("content.xml", content.into()),
    ]
}

pub fn encode_ods(table: &Table) -> Vec<u8> {
    create_zip(&build_ods_parts(&encode_ods_rows(table)))
}
