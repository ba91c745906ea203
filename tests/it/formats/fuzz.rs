//! Seeded fuzzing of the readers: no input causes a panic, and a resumed read yields the same rows.
//! `ROWCAST_FUZZ_ROUNDS=100` runs a hundred times as many seeds.

use std::sync::Once;
use std::sync::atomic::{AtomicUsize, Ordering};

use fastrand::Rng;
use rowcast::codecs::Position;
use rowcast::codecs::{CsvParser, LineEnd};

use super::reader_harness::ReaderHarness;
use super::round_trip::generate_table;
use super::write::{self, ZipParts};
use crate::support::get_seed_count;

/// Counts the panics outside test code since the first call. A workbook is read on its own thread, and its reader
/// converts a panic there to an ordinary error, so only a panic hook detects it independently of the error's text.
fn get_library_panic_count() -> usize {
    static PANIC_COUNT: AtomicUsize = AtomicUsize::new(0);
    static HOOK_INSTALLATION: Once = Once::new();
    HOOK_INSTALLATION.call_once(|| {
        let previous_hook = std::panic::take_hook();
        std::panic::set_hook(Box::new(move |panic| {
            if !panic.location().is_some_and(|location| location.file().starts_with("tests/")) {
                PANIC_COUNT.fetch_add(1, Ordering::SeqCst);
            }
            previous_hook(panic);
        }));
    });
    PANIC_COUNT.load(Ordering::SeqCst)
}

/// `generate_file` returns a file and may change the options. Over 5% of files must have rows, and over 5% errors.
fn run_fuzzer(
    seed_count: usize,
    mut harness: ReaderHarness,
    generate_file: impl Fn(&mut Rng, &mut ReaderHarness) -> (&'static str, Vec<u8>),
) {
    let seed_count = get_seed_count(seed_count);
    let initial_panic_count = get_library_panic_count();
    let (mut nonempty_count, mut failure_count) = (0, 0);
    for seed in 0..seed_count {
        let mut rng = Rng::with_seed(seed);
        let (name, content) = generate_file(&mut rng, &mut harness);
        let full_outcome = harness.read_file(name, &content, &Position::default());
        assert!((0..).zip(&full_outcome.rows).all(|(id, row)| row.id == id), "{name}, seed {seed}");
        if let Some(position) = full_outcome.positions.first() {
            harness.assert_resumes(name, &content, &full_outcome, position, seed);
        }
        assert_eq!(get_library_panic_count(), initial_panic_count, "a thread panicked: {name}, seed {seed}");
        nonempty_count += u64::from(!full_outcome.rows.is_empty());
        failure_count += u64::from(
            full_outcome.error.is_some() || full_outcome.rows.iter().any(|row| row.exclusion_reason.is_some()),
        );
    }
    assert!(
        nonempty_count > seed_count / 20 && failure_count > seed_count / 20,
        "of {seed_count} files, {nonempty_count} had rows, {failure_count} had errors"
    );
}

fn concatenate_fragments(rng: &mut Rng, fragments: &[&str], fragment_count: usize) -> Vec<u8> {
    (0..fragment_count).flat_map(|_| rng.choice(fragments).unwrap().bytes()).collect()
}

/// Replaces a byte, removes a byte or inserts one of `fragments`, at one to three random offsets.
fn mutate_content(rng: &mut Rng, content: &mut Vec<u8>, fragments: &[&str]) {
    for _ in 0..rng.u8(1..4) {
        let offset = rng.usize(..content.len());
        match rng.u8(..5) {
            0 => content[offset] = rng.u8(..),
            1 => content[offset] = rng.choice([0, 1, 0x7f, 0x80, 0xff]).unwrap(),
            2 => _ = content.remove(offset),
            _ => _ = content.splice(offset..offset, concatenate_fragments(rng, fragments, 1)),
        }
    }
}

const CSV_FRAGMENTS: &[&str] = &[
    "user", "a", "é", "1", ",", ",", ",", ";", "\t", "|", "\"", "\"", "\"\"", "\\", " ", "\n", "\n", "\r", "\r\n",
    "~~", "\u{feff}", "sep=", "Total",
];

fn generate_csv(rng: &mut Rng, harness: &mut ReaderHarness) -> (&'static str, Vec<u8>) {
    let options = &mut harness.options;
    options.parser = if rng.bool() { CsvParser::Rfc4180 } else { CsvParser::OpenCsv };
    options.line_end = if rng.u8(..8) == 0 { LineEnd::Exactly(b"~~"[..].into()) } else { LineEnd::Any };
    options.encoding = if rng.u8(..8) == 0 { encoding_rs::WINDOWS_1252 } else { encoding_rs::UTF_8 };
    (options.should_trim, options.has_header) = (rng.bool(), rng.u8(..8) > 0);
    (options.skip_lines, options.skip_footer) = (rng.u64(..8).saturating_sub(5), rng.usize(..8).saturating_sub(5));
    // Some files are longer than a batch, so that reading resumes among malformed rows.
    let fragment_count = if rng.u8(..50) == 0 { 12_000 } else { rng.usize(..60) };
    let mut content = [
        rng.choice(["", "user,a\n", "user;a;b\r\n"]).unwrap().into(),
        concatenate_fragments(rng, CSV_FRAGMENTS, fragment_count),
    ]
    .concat();
    if content.len() > 3 && rng.u8(..8) == 0 {
        mutate_content(rng, &mut content, CSV_FRAGMENTS);
    }
    ("a.csv", content)
}

#[test]
fn fuzzed_csv_with_name_mapping_resumes_without_panic() {
    run_fuzzer(800, ReaderHarness::new(""), generate_csv);
}

#[test]
fn fuzzed_csv_with_index_mapping_resumes_without_panic() {
    run_fuzzer(
        400,
        ReaderHarness::new("hasHeader = true\nevent-mapper.sessionId { type = index, value = 1 }"),
        generate_csv,
    );
}

#[test]
fn fuzzed_json_resumes_without_panic() {
    const JSON_FRAGMENTS: &[&str] = &[
        "{",
        "}",
        "[",
        "]",
        ",",
        ":",
        "\"",
        "\\",
        "null",
        "-1e",
        "\n",
        "\\ud800",
        "\"User\":1,",
        "\"new\":[],",
        "{}",
        "é",
    ];
    const SAMPLE_OBJECT: &str = r#"{"user":"u","a":{"b":[1.50,{"c":"x\"y"}],"d":null},"e":true,"f":"\u00e9 "}"#;
    let generate_file = |rng: &mut Rng, _: &mut ReaderHarness| {
        let objects = vec![SAMPLE_OBJECT; if rng.u8(..100) == 0 { 1100 } else { rng.usize(1..4) }];
        let (name, text) = match rng.u8(..3) {
            0 => ("a.jsonl", objects.join("\n")),
            1 => ("a.json", objects.join(" ")),
            _ => ("a.json", format!("[{}]", objects.join(",\n"))),
        };
        let mut content = text.into();
        mutate_content(rng, &mut content, JSON_FRAGMENTS);
        (name, content)
    };
    run_fuzzer(700, ReaderHarness::new(""), generate_file);
    let nested_mapping = r#"event-mapper.params { type = name, values { c = "a.b[1].c", d = "/a/d/x", e = e } }"#;
    run_fuzzer(700, ReaderHarness::new(nested_mapping), generate_file);
}

/// Mutates one of `parts` before compression, because the zip checksum would detect any later mutation.
fn zip_mutated_parts(rng: &mut Rng, mut parts: ZipParts, fragments: &[&str]) -> Vec<u8> {
    let part_index = rng.usize(2..parts.len());
    mutate_content(rng, &mut parts[part_index].1, fragments);
    write::create_zip(&parts)
}

#[test]
fn fuzzed_workbooks_resume_without_panic() {
    const BINARY_FRAGMENTS: &[&str] = &["\0", "\x01", "\x7f\x7f\x7f\x7f", "é"];
    const XML_FRAGMENTS: &[&str] = &[
        "0",
        "-",
        "e400",
        "ZZZZZZZ",
        "<f>1</f>",
        "<text:s text:c='9'/>",
        "<table:table-row>",
        "</table:table-cell>",
        " table:number-columns-repeated='18446744073709551615' ",
        " table:number-rows-repeated='4294967296' ",
        " table:formula='of:=1' ",
        " office:time-value='-P9DT1e30H1.5S' ",
    ];
    run_fuzzer(400, ReaderHarness::new(""), |rng, _| {
        let table = generate_table(rng, 4);
        match rng.u8(..4) {
            2 => (
                "a.xlsx",
                write::edit_first_sheet(&write::encode_xlsx(&[("Rows", &table)]), |xml| {
                    mutate_content(rng, xml, XML_FRAGMENTS)
                }),
            ),
            0 => ("a.xlsb", zip_mutated_parts(rng, write::build_xlsb_parts(&table), BINARY_FRAGMENTS)),
            1 => (
                "a.ods",
                zip_mutated_parts(rng, write::build_ods_parts(&write::encode_ods_rows(&table)), XML_FRAGMENTS),
            ),
            _ => {
                let mut stream = write::encode_xls_stream(&table);
                mutate_content(rng, &mut stream, BINARY_FRAGMENTS);
                ("a.xls", write::create_compound_file(&stream))
            }
        }
    });
}
