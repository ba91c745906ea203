//! Databases whose text does not always convert to UTF-8, such as `SQL_ASCII` and `WIN1252`.
//!
//! The server aborts a query at the first value that it cannot convert. So each row is read as the bytes of its
//! record literal and converted here, where an invalid value affects only its own row.

use std::collections::HashMap;

use crate::clients::database::quote_text;
use crate::diagnostics::{Error, Result};
use crate::sources::sql::dialect::contract::{Connection, RowSink};
use crate::sources::sql::value::{RawValue, decode_hex};

const MAX_CHARACTER_BYTES: usize = 4;

/// Converts each candidate character of `{encoding}` on the server, so that values equal the server's own conversion.
/// The candidates are single bytes, pairs, and the EUC sequences that start with SS3 (143) and SS2 (142).
const CHARACTER_MAP_QUERY: &str = "
    DO $$
    DECLARE
        source_encoding name := {encoding};
        min_trail_byte int := CASE WHEN source_encoding LIKE 'EUC%' THEN 161 ELSE 64 END;
        code text;
        pairs text[] := '{}';
    BEGIN
        FOR code IN
            SELECT to_hex(a) FROM generate_series(128, 255) a
            UNION ALL
            SELECT to_hex(a * 256 + b) FROM generate_series(129, 254) a, generate_series(min_trail_byte, 254) b
            WHERE pg_encoding_max_length(pg_char_to_encoding(source_encoding)) > 1
            UNION ALL
            SELECT prefix || to_hex(a * 256 + b) FROM generate_series(161, 254) a, generate_series(161, 254) b, (
                SELECT '8f' WHERE source_encoding IN ('EUC_JP', 'EUC_JIS_2004') UNION ALL
                SELECT '8e' || to_hex(p) FROM generate_series(161, 167) p WHERE source_encoding = 'EUC_TW') s (prefix)
        LOOP
            BEGIN
                pairs := pairs || (code || ' ' || encode(convert(decode(code, 'hex'), source_encoding, 'UTF8'), 'hex'));
            EXCEPTION WHEN data_exception THEN
            END;
        END LOOP;
        PERFORM set_config('rowcast.characters', array_to_string(pairs, ','), true);
    END $$;
    SELECT unnest(string_to_array(current_setting('rowcast.characters'), ','))";

/// Converts text from the database's encoding to UTF-8.
pub struct Transcoder {
    pub encoding: String,
    /// The UTF-8 bytes of each non-ASCII character. `None` if the text is expected to be UTF-8 already.
    characters: Option<HashMap<Vec<u8>, Vec<u8>>>,
}

/// Returns the encoding of the stored text, or `None` if the server sends it without conversion or validation.
pub async fn query_encoding(connection: &mut dyn Connection, client_encoding: Option<&str>) -> Result<Option<String>> {
    let declared_encoding = client_encoding.unwrap_or("UTF8");
    let sql = format!(
        "SELECT getdatabaseencoding(), pg_encoding_to_char(pg_char_to_encoding({}))",
        quote_text(declared_encoding)
    );
    let [database_encoding, canonical_encoding] =
        connection.query_rows(&sql).await?.concat().try_into().unwrap_or_default();
    match database_encoding.as_str() {
        // Every byte of LATIN1 converts.
        "UTF8" | "LATIN1" => Ok(None),
        "SQL_ASCII" if canonical_encoding.is_empty() => Err(Error::new(
            format!("client_encoding={declared_encoding} is not an encoding"),
            "use a name such as LATIN1",
        )),
        "SQL_ASCII" => Ok(Some(canonical_encoding)),
        _ => Ok(Some(database_encoding)),
    }
}

/// A query with one `bytea` column, which holds each row of `sql` as a record literal.
pub fn wrap_query(sql: &str) -> String {
    // The line break ends any comment.
    format!("SELECT convert_to(rowcast_record::text, getdatabaseencoding()) FROM ({sql}\n) rowcast_record")
}

impl Transcoder {
    /// Queries the server's conversion table for `encoding`, which can take a second.
    pub async fn load_character_map(connection: &mut dyn Connection, encoding: String) -> Result<Self> {
        if ["UTF8", "SQL_ASCII"].contains(&encoding.as_str()) {
            return Ok(Self { encoding, characters: None });
        }
        let parse_pair = |row: &Vec<String>| {
            let (source, utf8) = row[0].split_once(' ')?;
            Some((decode_hex(source.as_bytes()).collect(), decode_hex(utf8.as_bytes()).collect()))
        };
        let rows = connection.query_rows(&CHARACTER_MAP_QUERY.replace("{encoding}", &quote_text(&encoding))).await?;
        Ok(Self { encoding, characters: Some(rows.iter().filter_map(parse_pair).collect()) })
    }

    /// Returns `None` if `bytes` has a character without a UTF-8 equivalent.
    fn convert_text<'a>(&self, mut bytes: &'a [u8], output: &'a mut Vec<u8>) -> Option<&'a [u8]> {
        let Some(characters) = self.characters.as_ref().filter(|_| !bytes.is_ascii()) else { return Some(bytes) };
        output.clear();
        while let [first_byte, ..] = bytes {
            let find_character = |length| Some((length, characters.get(bytes.get(..length)?)?.as_slice()));
            let (length, utf8) = if first_byte.is_ascii() {
                (1, &bytes[..1])
            } else {
                (1..=MAX_CHARACTER_BYTES).find_map(find_character)?
            };
            output.extend_from_slice(utf8);
            bytes = &bytes[length..];
        }
        Some(output)
    }
}

/// Splits each row of `wrap_query` into its values, and passes them to `sink`.
pub struct RecordSink<'a> {
    transcoder: &'a Transcoder,
    sink: &'a mut dyn RowSink,
    field: Vec<u8>,
    converted_field: Vec<u8>,
}

impl<'a> RecordSink<'a> {
    /// `sink` receives `RawValue::Invalid` for a value that `transcoder` cannot convert.
    pub fn new(transcoder: &'a Transcoder, sink: &'a mut dyn RowSink) -> Self {
        Self { transcoder, sink, field: Vec::new(), converted_field: Vec::new() }
    }
}

impl RowSink for RecordSink<'_> {
    /// Parses a record literal such as `(1,"a ""b""",)`. An empty field is NULL, and `"` and `\` are doubled in quotes.
    fn push_cell(&mut self, raw_value: RawValue) {
        let RawValue::Text([b'\\', b'x', digits @ ..]) = raw_value else {
            unreachable!("a record literal is never NULL")
        };
        let mut bytes = decode_hex(digits).skip(1).peekable();
        let (mut is_quoted, mut is_null) = (false, true);
        while let Some(byte) = bytes.next() {
            let ends_field = !is_quoted && matches!(byte, b',' | b')');
            match byte {
                _ if ends_field && is_null => self.sink.push_cell(RawValue::Null),
                _ if ends_field => {
                    let text = self.transcoder.convert_text(&self.field, &mut self.converted_field);
                    self.sink.push_cell(
                        text.map_or(RawValue::Invalid("it has bytes without a UTF-8 equivalent"), RawValue::Text),
                    );
                    self.field.clear();
                }
                b'"' | b'\\' if is_quoted && bytes.next_if_eq(&byte).is_some() => self.field.push(byte),
                b'"' => is_quoted = !is_quoted,
                _ => self.field.push(byte),
            }
            is_null = ends_field;
        }
    }

    fn end_row(&mut self) -> Result<()> {
        self.sink.end_row()
    }
}
