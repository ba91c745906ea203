//! Random tables round-trip through each format, when read from the start and when resumed from any row.

use csv::{QuoteStyle, Terminator, WriterBuilder};
use fastrand::Rng;
use rowcast::codecs::CsvParser;
use rowcast::codecs::Position;

use super::reader_harness::{ReadOutcome, ReaderHarness};
use super::write::{self, Cell, Table};
use crate::support::get_seed_count;

const FRAGMENTS: &[&str] = &[
    "a", "Zq", "0", "1.50", " ", ",", ";", "\t", "|", "\"", "\"\"", "\n", "\\", "é", "İ", "語", "🙂", "<&>", "{", "]",
    "'",
];

pub fn generate_table(rng: &mut Rng, rows: usize) -> Vec<Vec<Cell>> {
    let column_count = rng.usize(1..7);
    let build_header_cell = |column| Cell::Text(if column == 0 { "user".into() } else { format!("c{column}") });
    let mut generate_cell = |row, column| match rng.u8(..9) {
        _ if column == 0 => Cell::Text(format!("u{row}")),
        0 => Cell::Number(rng.i64(-99_999_999_999_999..99_999_999_999_999) as f64 / 10_f64.powi(rng.i32(0..18))),
        1 => Cell::PaddedNumber(rng.u32(..1_000_000) >> rng.u8(..20)),
        2 => Cell::Date(rng.u8(1..=31)),
        3 => Cell::Boolean(rng.bool()),
        _ => Cell::Text((0..rng.u8(..6)).map(|_| *rng.choice(FRAGMENTS).unwrap()).collect()),
    };
    let rows = (0..rows).map(|row| (0..column_count).map(|column| generate_cell(row, column)).collect());
    std::iter::once((0..column_count).map(build_header_cell).collect()).chain(rows).collect()
}

#[track_caller]
fn assert_matches_table(outcome: &ReadOutcome, table: &Table, should_trim: bool, seed: u64) {
    assert_eq!(outcome.error, None, "seed {seed}");
    let get_expected_text = |cell: &Cell| if should_trim { cell.to_text().trim().to_owned() } else { cell.to_text() };
    for (id, (row, cells)) in (0..).zip(outcome.rows.iter().zip(&table[1..])) {
        let expected: Vec<_> = table[0].iter().map(Cell::to_text).zip(cells.iter().map(get_expected_text)).collect();
        assert_eq!(
            (row.id, &row.cells, &row.exclusion_reason),
            (id, &expected, &None),
            "seed {seed}, {}",
            row.location
        );
    }
    assert_eq!(outcome.rows.len(), table.len() - 1, "seed {seed}");
}

/// `encode_table` returns a file's name and content. It makes the same random choices for every prefix of a table,
/// so the end position of a prefix's file is a valid position in the full file.
fn assert_round_trips(
    seed_count: usize,
    mut harness: ReaderHarness,
    encode_table: impl Fn(&Table, &mut Rng) -> (String, Vec<u8>),
) {
    for seed in 0..get_seed_count(seed_count) {
        let mut rng = Rng::with_seed(seed);
        let row_count = if seed % 20 == 0 { rng.usize(1001..2200) } else { rng.usize(1..130) };
        let table = generate_table(&mut rng, row_count);
        harness.options.should_trim = rng.bool();
        let (name, content) = encode_table(&table, &mut Rng::with_seed(!seed));
        let full_outcome = harness.read_file(&name, &content, &Position::default());
        assert_matches_table(&full_outcome, &table, harness.options.should_trim, seed);
        let (_, truncated_content) = encode_table(&table[..rng.usize(2..=table.len())], &mut Rng::with_seed(!seed));
        let random_position =
            harness.read_file(&name, &truncated_content, &Position::default()).positions.pop().unwrap();
        for position in full_outcome.positions.iter().chain([&random_position]) {
            harness.assert_resumes(&name, &content, &full_outcome, position, seed);
        }
    }
}

/// Encodes `text` in a random Unicode encoding, optionally with gzip. Returns the file's name and content.
fn encode_text_file(extension: &str, text: &str, rng: &mut Rng) -> (String, Vec<u8>) {
    let text_with_bom = format!("\u{feff}{text}");
    let content = match rng.u8(..5) {
        0 => write::encode_utf16(&text_with_bom, u16::to_le_bytes),
        1 => write::encode_utf16(&text_with_bom, u16::to_be_bytes),
        2 => text_with_bom.into(),
        _ => text.into(),
    };
    match rng.u8(..3) {
        0 => (format!("a.{extension}.gz"), write::compress_gzip(content)),
        _ => (format!("a.{extension}"), content),
    }
}

#[test]
fn csv_and_tsv_tables_round_trip() {
    assert_round_trips(80, ReaderHarness::new(""), |table, rng| {
        let separator = *rng.choice(b",;\t|").unwrap();
        let mut dialect = WriterBuilder::new();
        dialect
            .delimiter(separator)
            .terminator(rng.choice([Terminator::CRLF, Terminator::Any(b'\n'), Terminator::Any(b'\r')]).unwrap())
            .quote_style(rng.choice([QuoteStyle::Necessary, QuoteStyle::Always, QuoteStyle::NonNumeric]).unwrap());
        let title = rng.choice(["", "", "Sign-ups, by day; May\n\n", "\n \n"]).unwrap();
        let text = format!("{title}{}", write::encode_csv(table, &dialect));
        let text = if rng.bool() { text.trim_end_matches(['\r', '\n']) } else { &text };
        encode_text_file(if separator == b'\t' { "tsv" } else { "csv" }, text, rng)
    });
}

#[test]
fn backslash_escaped_csv_tables_round_trip() {
    let mut harness = ReaderHarness::new("");
    harness.options.parser = CsvParser::OpenCsv;
    assert_round_trips(30, harness, |table, rng| {
        let quote_cell = |cell: &Cell| format!("\"{}\"", cell.to_text().replace('\\', "\\\\").replace('"', "\\\""));
        let text: String =
            table.iter().map(|row| row.iter().map(quote_cell).collect::<Vec<_>>().join(",") + "\n").collect();
        encode_text_file("csv", &text, rng)
    });
}

#[test]
fn json_tables_round_trip() {
    assert_round_trips(40, ReaderHarness::new(""), |table, rng| {
        let whitespace = rng.choice(["", " ", "\r\n\t"]).unwrap();
        let objects = write::encode_json_objects(table, whitespace);
        let array = format!(
            "{whitespace}[{whitespace}{}{whitespace}]{whitespace}",
            objects.join(&format!("{whitespace},{whitespace}"))
        );
        encode_text_file("json", &if rng.u8(..4) == 0 { objects.join(whitespace) } else { array }, rng)
    });
}

#[test]
fn wrapped_json_tables_round_trip() {
    assert_round_trips(20, ReaderHarness::new(""), |table, rng| {
        let whitespace = rng.choice(["", " ", "\r\n\t"]).unwrap();
        let objects = write::encode_json_objects(table, whitespace).join(",");
        let text = format!(
            "{{{whitespace}\"n\"{whitespace}:{whitespace}1,\"data\":{{\"rows\":{whitespace}[{objects}]{whitespace}}}{whitespace},\"links\":[{{\"a\":1}}]}}"
        );
        encode_text_file("json", &text, rng)
    });
}

#[test]
fn xml_tables_round_trip() {
    assert_round_trips(30, ReaderHarness::new(""), |table, rng| {
        let (whitespace, uses_cdata) = (rng.choice(["", "\r\n  "]).unwrap(), rng.bool());
        let format_field = |(name, cell): (&Cell, &Cell)| {
            let content = match cell.to_text() {
                text if uses_cdata => format!("<![CDATA[{text}]]>"),
                text => quick_xml::escape::escape(text).into_owned(),
            };
            format!("{whitespace}<{0}>{content}</{0}>", name.to_text())
        };
        let format_record = |row: &Vec<Cell>| {
            format!(
                "{whitespace}<row>{}{whitespace}</row>",
                table[0].iter().zip(row).map(format_field).collect::<String>()
            )
        };
        let records: String = table[1..].iter().map(format_record).collect();
        encode_text_file(
            "xml",
            &format!("<?xml version=\"1.0\"?>{whitespace}<export><rows>{records}</rows></export>"),
            rng,
        )
    });
}

#[test]
fn json_lines_tables_round_trip() {
    assert_round_trips(40, ReaderHarness::new(""), |table, rng| {
        let line_end = rng.choice(["\n", "\r\n", "\n\n"]).unwrap();
        let text = write::encode_json_objects(table, " ").join(line_end) + if rng.bool() { line_end } else { "" };
        encode_text_file("jsonl", &text, rng)
    });
}

#[test]
fn xlsx_tables_round_trip() {
    assert_round_trips(20, ReaderHarness::new(""), |table, _| {
        ("a.xlsx".into(), write::encode_xlsx(&[("Rows", table)]))
    });
}

#[test]
fn xlsb_tables_round_trip() {
    assert_round_trips(20, ReaderHarness::new(""), |table, _| ("a.xlsb".into(), write::encode_xlsb(table)));
}

#[test]
fn xls_tables_round_trip() {
    assert_round_trips(20, ReaderHarness::new(""), |table, _| ("a.xls".into(), write::encode_xls(table)));
}

#[test]
fn ods_tables_round_trip() {
    assert_round_trips(20, ReaderHarness::new(""), |table, _| ("a.ods".into(), write::encode_ods(table)));
}
