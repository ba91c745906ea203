//! Encodes a row as one line of the output file, without the terminator. The route is the header as a JSON array, if
//! the file has one.

use std::borrow::Cow;

use super::layout::Layout;
use crate::contracts::{EncodedRow, Encoder, Mapper, RequiredColumns, field};
use crate::diagnostics::{Error, Result, text};
use crate::mapping::{BodyTemplate, BoundBody};
use crate::row::{Row, Schema, typed};

/// All rows share one ordering key, which preserves the source order.
const ORDERING_KEY: Option<u64> = Some(0);

/// The `Mapper` of the file target, which produces CSV or JSON Lines.
#[derive(Clone, Default)]
pub struct LineMapper {
    pub is_json: bool,
    /// Pairs of an output name and a source column. If `None`, every column is written.
    pub columns: Option<Vec<(String, String)>>,
    pub has_header: bool,
    pub should_escape_formulas: bool,
    pub layout: Layout,
}

impl LineMapper {
    /// Returns the header derived from `columns`. It is empty if `columns` is `None` or `has_header` is false.
    pub fn get_configured_header(&self) -> Vec<String> {
        self.build_header(self.columns.iter().flatten().map(|(name, _)| name))
    }

    fn build_header<'a>(&self, names: impl Iterator<Item = &'a String>) -> Vec<String> {
        names.filter(|_| self.has_header).map(|name| self.escape_formula(name).into_owned()).collect()
    }

    /// Prefixes a formula with an apostrophe, which makes a spreadsheet treat the cell as text.
    #[inline]
    fn escape_formula<'a>(&self, cell: &'a str) -> Cow<'a, str> {
        if self.should_escape_formulas && is_formula(cell) { format!("'{cell}").into() } else { cell.into() }
    }

    fn format_encoding_error(&self, text: &str) -> String {
        format!("\"{}\" cannot be written in {}", text::truncate_text(text, 80), self.layout.charset.name())
    }
}

#[inline]
fn is_formula(cell: &str) -> bool {
    let mut characters = cell.trim_start().chars();
    match (characters.next(), characters.as_str()) {
        (_, "") => false,
        (Some('+' | '-'), remainder) if remainder.bytes().all(|byte| matches!(byte, b'0'..=b'9' | b'.' | b',')) => {
            false
        }
        (Some('+' | '-'), _) => typed::write_number(&mut Vec::new(), cell).is_none(),
        (first_character, _) => matches!(first_character, Some('=' | '@' | '＝' | '＠' | '＋' | '－')),
    }
}

impl Mapper for LineMapper {
    fn get_required_columns(&self) -> RequiredColumns {
        let names = self.columns.iter().flatten().map(|(_, column)| column.clone()).collect();
        RequiredColumns { names, sends_all_columns: self.columns.is_none(), ..RequiredColumns::default() }
    }

    fn bind_schema(&self, schema: &Schema) -> Result<Box<dyn Encoder>> {
        let find_column = |(name, column): &(String, String)| Ok((name.clone(), schema.find_column(column)?));
        let columns = match &self.columns {
            Some(configured_columns) => configured_columns.iter().map(find_column).collect::<Result<_>>()?,
            None => field::list_unqualified_columns(schema, &[])?,
        };
        if self.is_json {
            return Ok(Box::new(JsonEncoder(BodyTemplate::from_columns(columns, false))));
        }
        let header = self.build_header(columns.iter().map(|(name, _)| name));
        if let Some(name) = header.iter().find(|name| self.layout.charset.encode(name).2) {
            return Err(Error::new(self.format_encoding_error(name), "rename it with `columns`, or change `charset`"));
        }
        let route = if header.is_empty() { Vec::new() } else { serde_json::json!(header).to_string().into_bytes() };
        let columns = columns.into_iter().map(|(_, index)| index).collect();
        Ok(Box::new(CsvEncoder { mapper: self.clone(), route, columns }))
    }
}

struct CsvEncoder {
    mapper: LineMapper,
    route: Vec<u8>,
    columns: Vec<usize>,
}

impl Encoder for CsvEncoder {
    fn get_column_indexes(&self) -> Vec<usize> {
        self.columns.clone()
    }

    fn encode_row(&self, row: Row, buffer: &mut Vec<u8>) -> Result<EncodedRow, String> {
        let layout = &self.mapper.layout;
        buffer.extend_from_slice(&self.route);
        for &column in &self.columns {
            let text = self.mapper.escape_formula(row.read_value(column)?.text);
            let (cell, _, false) = layout.charset.encode(&text) else {
                return Err(self.mapper.format_encoding_error(&text));
            };
            layout.write_cell(buffer, &cell, self.columns.len());
        }
        if self.columns.is_empty() {
            return Err("it has no columns".to_owned());
        }
        buffer.pop();
        Ok(EncodedRow { key: ORDERING_KEY, route_length: self.route.len() })
    }
}

struct JsonEncoder(BoundBody);

impl Encoder for JsonEncoder {
    fn get_column_indexes(&self) -> Vec<usize> {
        self.0.get_column_indexes().collect()
    }

    fn encode_row(&self, row: Row, buffer: &mut Vec<u8>) -> Result<EncodedRow, String> {
        self.0.write_body(row, buffer).map(|()| EncodedRow { key: ORDERING_KEY, route_length: 0 })
    }
}
